//! Kubernetes' version skew policy, in minors.
//!
//! kube-proxy is not compared with its kubelet: if both suit the API servers, they suit each other.

use std::{collections::BTreeSet, fmt, sync::Arc};

use kops_etcd::member_health::API_SERVER;
use kops_model::{Role, node::Node, pod::Pod, snapshot::Snapshot, version::Version};

use crate::Report;

/// The group that a Node's labels name, or else its role.
pub fn group_of(node: &Node) -> &str {
    node.group()
}

/// The version of each API server. Where its pod does not tell, its kubelet's, which kOps installs with it.
pub fn api_servers(nodes: &[Arc<Node>], pods: &[Arc<Pod>]) -> Vec<Version> {
    let version = |node: &Arc<Node>| {
        let pod = pods
            .iter()
            .find(|pod| pod.system_app() == Some(API_SERVER) && pod.node.as_ref() == Some(&node.name));
        let tagged = pod.and_then(|pod| Version::of_image(pod.traits.static_image.as_ref()?));
        tagged.filter(|version| version.major() == 1).or_else(|| node.info.kubelet_version.parse().ok())
    };
    nodes.iter().filter(|node| node.role() != Role::Node).filter_map(version).collect()
}

/// One minor of the kubelet or of kube-proxy in one group.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Agent {
    /// The group.
    pub group: String,
    /// The minor.
    pub minor: u64,
    /// Whether it has an API server on its own machine, and talks to that one.
    pub serves_api: bool,
}

impl Agent {
    /// The one that runs `version` on `node`.
    pub fn on(node: &Node, version: &Version) -> Self {
        Self { group: node.group().into(), minor: version.minor(), serves_api: node.role() != Role::Node }
    }
}

/// The kubelets, once for each group and minor.
pub fn kubelets(nodes: &[Arc<Node>]) -> BTreeSet<Agent> {
    nodes.iter().filter_map(|node| Some(Agent::on(node, &node.info.kubelet_version.parse().ok()?))).collect()
}

/// The minors that the API servers run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// The lowest.
    pub oldest: u64,
    /// The highest.
    pub newest: u64,
}

impl Span {
    /// The span of these servers, if there are any.
    pub fn of(servers: &[Version]) -> Option<Self> {
        let minors = || servers.iter().map(Version::minor);
        Some(Self { oldest: minors().min()?, newest: minors().max()? })
    }

    /// The span once a server runs `minor` as well.
    pub fn with(self, minor: u64) -> Self {
        Self { oldest: self.oldest.min(minor), newest: self.newest.max(minor) }
    }

    /// Whether the servers are too far apart.
    pub fn is_too_wide(self) -> bool {
        self.newest - self.oldest > 1
    }

    /// How `agent` breaks the policy, if it does.
    pub fn judge(self, agent: &Agent) -> Option<Skew> {
        let ceiling = if agent.serves_api { self.newest } else { self.oldest };
        let allowed = if agent.minor < 25 { 2 } else { 3 };
        if agent.minor > ceiling {
            Some(Skew::Ahead { server: ceiling })
        } else {
            (agent.minor + allowed < self.newest).then_some(Skew::Behind { server: self.newest, allowed })
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { oldest, newest } = self;
        if oldest == newest { write!(f, "1.{oldest}") } else { write!(f, "1.{oldest} to 1.{newest}") }
    }
}

/// How a kubelet or kube-proxy breaks the policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Skew {
    /// It is newer than an API server.
    Ahead {
        /// That server's minor.
        server: u64,
    },
    /// It is too far behind one.
    Behind {
        /// That server's minor.
        server: u64,
        /// By how many minors it may trail.
        allowed: u64,
    },
}

impl fmt::Display for Skew {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ahead { server } => write!(f, "newer than an API server at 1.{server}"),
            Self::Behind { server, allowed } => {
                write!(f, "more than {allowed} minors behind an API server at 1.{server}")
            }
        }
    }
}

/// Warns of present skew, and returns what the API servers run.
pub(crate) fn check(snapshot: &Snapshot, report: &mut Report) -> Option<Span> {
    let kube = snapshot.kube.as_ref()?;
    let span = Span::of(&api_servers(&kube.nodes, &kube.pods))?;
    if span.is_too_wide() {
        report.warn("Skew", API_SERVER, format!("API servers run {span}, more than one minor apart"));
    }
    let mut agents = kubelets(&snapshot.unmatched_nodes);
    for (group, instance) in snapshot.instances() {
        // The snapshot knows the group of a Node that has no label for it.
        let found = kubelets(instance.node.as_slice()).into_iter();
        agents.extend(found.map(|agent| Agent { group: group.name().to_string(), ..agent }));
    }
    for kubelet in agents {
        if let Some(skew) = span.judge(&kubelet) {
            report.warn("Skew", &kubelet.group, format!("kubelet 1.{} is {skew}", kubelet.minor));
        }
    }
    Some(span)
}

#[cfg(test)]
mod tests {
    use kops_model::{
        KubeView,
        fixture::{node, static_pod},
    };

    use super::*;

    fn warnings(servers: &[u64], workers: &[u64]) -> Vec<String> {
        let all = servers.iter().map(|it| ("cp", Role::ControlPlane, it));
        let nodes =
            all.chain(workers.iter().map(|it| ("nodes", Role::Node, it))).map(|(group, role, minor)| {
                let mut node = node("n", group, role);
                node.info.kubelet_version = format!("v1.{minor}.2");
                Arc::new(node)
            });
        let mut report = Report::default();
        let kube = KubeView { nodes: nodes.collect(), ..KubeView::default() };
        check(&Snapshot::new(Arc::default(), None, Some(kube), Default::default()), &mut report);
        report.warnings.iter().map(|it| format!("{}: {}", it.name, it.message)).collect()
    }

    #[test]
    fn a_control_plane_in_mid_roll_is_within_the_policy() {
        assert_eq!(warnings(&[33, 34], &[31, 33]), [""; 0]);
        assert_eq!(
            warnings(&[32, 34], &[32]),
            ["kube-apiserver: API servers run 1.32 to 1.34, more than one minor apart"]
        );
    }

    #[test]
    fn skew_is_reported_once_for_each_group_and_minor() {
        assert_eq!(
            warnings(&[33, 34], &[30, 30, 34, 34]),
            [
                "nodes: kubelet 1.30 is more than 3 minors behind an API server at 1.34",
                "nodes: kubelet 1.34 is newer than an API server at 1.33"
            ]
        );
    }

    #[test]
    fn a_kubelet_before_1_25_may_trail_by_two_only() {
        assert_eq!(
            [(26, 24), (27, 24), (28, 25)].map(|(api, old)| warnings(&[api], &[old]).len()),
            [0, 1, 0]
        );
    }

    #[test]
    fn an_api_servers_image_counts_before_its_kubelet() {
        let (mut node, mut pod) = (node("n", "cp", Role::ControlPlane), static_pod(API_SERVER, "n"));
        node.info.kubelet_version = "v1.33.0".into();
        Arc::make_mut(&mut pod.traits).static_image = Some("kube-apiserver:v1.34.1".into());
        assert_eq!(api_servers(&[node.into()], &[pod.into()])[0].minor(), 34);
    }
}
