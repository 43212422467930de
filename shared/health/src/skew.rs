//! Kubernetes' version skew policy. A bare number is a minor version: `33` stands for 1.33.
//!
//! kube-proxy is not compared with its kubelet. If both are within the policy for the API servers, they are
//! also close enough to each other.

use std::{collections::BTreeSet, fmt, sync::Arc};

use kops_etcd::member_health::API_SERVER;
use kops_model::{Role, node::Node, pod::Pod, snapshot::Snapshot, version::Version};

use crate::Report;

/// The group that a Node's labels name, or else its role.
pub fn group_of(node: &Node) -> &str {
    node.group()
}

/// The version of each API server, from its pod's image tag. Without such a tag the kubelet's version is
/// used, since kOps installs both together.
pub fn api_servers(nodes: &[Arc<Node>], pods: &[Arc<Pod>]) -> Vec<Version> {
    let version = |node: &Arc<Node>| {
        let pod = pods
            .iter()
            .find(|pod| pod.system_app() == Some(API_SERVER) && pod.node.as_ref() == Some(&node.name));
        let from_image = pod.and_then(|pod| Version::of_image(pod.traits.static_image.as_ref()?));
        from_image.filter(|version| version.major() == 1).or_else(|| node.info.kubelet_version.parse().ok())
    };
    nodes.iter().filter(|node| node.role() != Role::Node).filter_map(version).collect()
}

/// The kubelets, or the kube-proxies, of one instance group that run the same minor version.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Agent {
    /// The name of the instance group.
    pub group: String,
    /// The Kubernetes minor version that they run.
    pub minor: u64,
    /// Whether each has an API server on its own machine. It then talks only to that server.
    pub serves_api: bool,
}

impl Agent {
    /// The kubelet or kube-proxy that runs `version` on `node`.
    pub fn on(node: &Node, version: &Version) -> Self {
        Self { group: node.group().into(), minor: version.minor(), serves_api: node.role() != Role::Node }
    }
}

/// The kubelets, once for each group and minor.
pub fn kubelets(nodes: &[Arc<Node>]) -> BTreeSet<Agent> {
    nodes.iter().filter_map(|node| Some(Agent::on(node, &node.info.kubelet_version.parse().ok()?))).collect()
}

/// The range of minor versions that the API servers run. During an upgrade there are two.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// The minor version of the oldest API server.
    pub oldest: u64,
    /// The minor version of the newest API server.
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

    /// Whether the API servers are more than one minor version apart, which the policy forbids.
    pub fn is_too_wide(self) -> bool {
        self.newest - self.oldest > 1
    }

    /// How `agent` breaks the policy, if it does.
    pub fn judge(self, agent: &Agent) -> Option<Skew> {
        let newest_allowed = if agent.serves_api { self.newest } else { self.oldest };
        let allowed = if agent.minor < 25 { 2 } else { 3 };
        if agent.minor > newest_allowed {
            Some(Skew::Ahead { server: newest_allowed })
        } else if agent.minor + allowed < self.newest {
            Some(Skew::Behind { server: self.newest, allowed })
        } else {
            None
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
    /// It is too far behind the newest API server.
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

/// Warns of each breach of the policy, and returns the versions that the API servers run.
pub(crate) fn check(snapshot: &Snapshot, report: &mut Report) -> Option<Span> {
    let kube = snapshot.kube.as_ref()?;
    let span = Span::of(&api_servers(&kube.nodes, &kube.pods))?;
    if span.is_too_wide() {
        report.warn("Skew", API_SERVER, format!("API servers run {span}, more than one minor apart"));
    }
    let mut agents = kubelets(&snapshot.unmatched_nodes);
    for (group, instance) in snapshot.instances() {
        // The group's name is taken from the snapshot, because the Node may have no label for it.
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
