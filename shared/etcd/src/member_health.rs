//! Whether each etcd member serves.
//!
//! etcd-manager's pods have no probes, so Ready only says that the manager runs. Each API server talks
//! to the member on its own machine and to no other, which makes its `/readyz` the real evidence.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use futures::future::join_all;
use kops_model::{
    GroupName, KubeView, NodeName, Probe, Role, Skipped, Standing,
    cloud::Power,
    pod::Pod,
    snapshot::{Group, Instance, Snapshot},
    spec::Specs,
};

/// The `k8s-app` label of an API server's pod.
pub const API_SERVER: &str = "kube-apiserver";
/// The static pods that every control-plane node must have besides etcd's.
pub const STATIC_PODS: [&str; 3] = [API_SERVER, "kube-controller-manager", "kube-scheduler"];
/// What the `k8s-app` label of an etcd-manager pod starts with. The etcd cluster's name follows.
pub const MANAGER_PREFIX: &str = "etcd-manager-";

/// Why a member does not serve, or cannot be shown to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Down {
    /// Its group has no running instance.
    NoInstance,
    /// Its instance has no Node.
    NotJoined,
    /// Its Node is not ready, so its pods' status means nothing.
    NodeUnready,
    /// The static pod with this `k8s-app` label is absent.
    PodMissing(String),
    /// The static pod with this `k8s-app` label is not ready.
    PodUnready(String),
    /// Its API server was not asked.
    NotAsked,
    /// Its API server gave this answer, or could not be asked and nothing may stand in.
    ProbeFailed(String),
}

impl fmt::Display for Down {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoInstance => f.write_str("it has no running instance"),
            Self::NotJoined => f.write_str("its instance has not joined"),
            Self::NodeUnready => f.write_str("its node is not ready"),
            Self::PodMissing(app) => write!(f, "its {app} pod is missing"),
            Self::PodUnready(app) => write!(f, "its {app} pod is not ready"),
            Self::NotAsked => f.write_str("its API server has not been asked yet"),
            Self::ProbeFailed(answer) => {
                write!(f, "its API server is not ready or cannot be checked: {answer}")
            }
        }
    }
}

/// The groups that should each hold one member of every etcd cluster.
pub fn groups(snapshot: &Snapshot) -> impl Iterator<Item = &Group> {
    let clusters = &snapshot.specs.cluster.spec.etcd_clusters;
    snapshot.groups.iter().filter(move |group| {
        let listed = clusters.iter().flat_map(|c| &c.etcd_members).any(|m| &m.instance_group == group.name());
        listed || group.role() == Role::ControlPlane && (group.desired() > 0 || !group.instances.is_empty())
    })
}

/// The etcd clusters that `group` has a member of: those in the spec, or without one, those seen anywhere.
pub fn clusters_of<'a>(snapshot: &'a Snapshot, group: &Group) -> BTreeSet<&'a str> {
    clusters_with_member_in(group.name(), &snapshot.specs, snapshot.pods())
}

pub(crate) fn clusters_with_member_in<'a>(
    group: &GroupName,
    specs: &'a Specs,
    pods: impl Iterator<Item = &'a Arc<Pod>>,
) -> BTreeSet<&'a str> {
    let clusters = &specs.cluster.spec.etcd_clusters;
    if clusters.is_empty() {
        let seen = pods.filter_map(|pod| pod.system_app()?.strip_prefix(MANAGER_PREFIX));
        return seen.chain(["main"]).collect();
    }
    let hosted = clusters.iter().filter(|c| c.etcd_members.iter().any(|m| m.instance_group == *group));
    hosted.map(|cluster| cluster.name.as_str()).collect()
}

/// Whether `instance` runs and is meant to go on running.
pub fn is_live(instance: &Instance) -> bool {
    instance.power == Power::Running && !matches!(instance.standing, Standing::Leaving | Standing::Warm)
}

/// The pod with the label `k8s-app=<app>` on `node`. Of several, a ready one.
pub fn static_pod<'a>(snapshot: &'a Snapshot, node: &NodeName, app: &str) -> Option<&'a Pod> {
    static_pod_among(snapshot.pods(), node, app)
}

pub(crate) fn static_pod_among<'a>(
    pods: impl Iterator<Item = &'a Arc<Pod>>,
    node: &NodeName,
    app: &str,
) -> Option<&'a Pod> {
    // The label comes first because replicas share it, which makes it much the quicker test in a large cluster.
    let found = pods.filter(|pod| pod.system_app() == Some(app) && pod.node.as_ref() == Some(node));
    found.max_by_key(|pod| pod.ready).map(|pod| &**pod)
}

/// The API servers that are worth asking, as Node and pod name. One on a dead machine would only hang.
pub fn probe_candidates(snapshot: &Snapshot) -> Vec<(NodeName, String)> {
    let live = groups(snapshot).flat_map(|group| &group.instances).filter(|instance| is_live(instance));
    let nodes = live.filter_map(|instance| instance.node.as_ref()).filter(|node| node.is_ready());
    nodes
        .filter_map(|node| {
            let pod = static_pod(snapshot, &node.name, API_SERVER).filter(|pod| pod.ready)?;
            Some((node.name.clone(), pod.name.clone()))
        })
        .collect()
}

/// What each of the [`probe_candidates`] answers to `probe`. They are asked at once.
pub async fn probe_all(
    snapshot: &Snapshot,
    probe: impl AsyncFn(&NodeName, &str) -> Probe,
) -> BTreeMap<NodeName, Probe> {
    let candidates = probe_candidates(snapshot);
    let answers = join_all(candidates.iter().map(|(node, pod)| probe(node, pod))).await;
    candidates.into_iter().map(|(node, _)| node).zip(answers).collect()
}

/// Why the members on `instance` do not serve, or `None` if they do. Where the probe found that it is
/// closed to us, the pods' readiness decides.
pub fn why_down(snapshot: &Snapshot, group: &Group, instance: &Instance) -> Option<Down> {
    if !is_live(instance) {
        return Some(Down::NoInstance);
    }
    let Some(node) = &instance.node else { return Some(Down::NotJoined) };
    if !node.is_ready() {
        return Some(Down::NodeUnready);
    }
    let managers = clusters_of(snapshot, group).into_iter().map(|name| format!("{MANAGER_PREFIX}{name}"));
    for app in managers.chain([API_SERVER.to_owned()]) {
        match static_pod(snapshot, &node.name, &app) {
            None => return Some(Down::PodMissing(app)),
            Some(pod) if !pod.ready => return Some(Down::PodUnready(app)),
            Some(_) => {}
        }
    }
    match snapshot.kube.as_ref().and_then(|kube| kube.probes.get(&node.name)) {
        Some(Probe::Passed | Probe::Closed(_)) => None,
        Some(Probe::Failed(answer)) => Some(Down::ProbeFailed(answer.clone())),
        None => Some(Down::NotAsked),
    }
}

/// Why no instance of `group` serves, or `None` if one does.
pub fn why_group_down(snapshot: &Snapshot, group: &Group) -> Option<Down> {
    let live = group.instances.iter().filter(|instance| is_live(instance));
    let downs: Option<Vec<_>> = live.map(|instance| why_down(snapshot, group, instance)).collect();
    Some(downs?.pop().unwrap_or(Down::NoInstance))
}

/// Why API servers could not be asked one by one, if the pod proxy was closed for any of them.
pub(crate) fn closed_proxy(kube: &KubeView) -> Option<&str> {
    kube.probes.values().find_map(|probe| match probe {
        Probe::Closed(reason) => Some(reason.as_str()),
        Probe::Passed | Probe::Failed(_) => None,
    })
}

/// The check that is skipped if the pod proxy was closed.
pub fn closed_proxy_note(snapshot: &Snapshot) -> Option<Skipped> {
    let reason = format!("{}; the readiness of its pods decides", closed_proxy(snapshot.kube.as_ref()?)?);
    Some(Skipped::new("etcd through each API server", reason))
}

#[cfg(test)]
mod tests {
    use kops_model::fixture::Example;

    use super::*;

    fn after(change: impl FnOnce(&mut Example)) -> Option<Down> {
        let mut cluster = Example::default().control_plane(1);
        change(&mut cluster);
        let snapshot = cluster.snapshot();
        why_group_down(&snapshot, &snapshot.groups[0])
    }

    fn probed(probe: Probe) -> Option<Down> {
        after(|cluster| _ = cluster.kube.probes.insert("cp0-0".into(), probe))
    }

    #[test]
    fn ready_pods_are_not_enough_when_the_api_server_says_otherwise() {
        assert_eq!(probed(Probe::Passed), None);
        assert_eq!(probed(Probe::Failed("etcd".into())), Some(Down::ProbeFailed("etcd".into())));
        assert_eq!(after(|cluster| cluster.kube.probes.clear()), Some(Down::NotAsked));
    }

    #[test]
    fn pod_readiness_decides_where_the_proxy_is_closed() {
        assert_eq!(probed(Probe::Closed("403".into())), None);
        let down = after(|cluster| cluster.pod("etcd-manager-main-cp0-0").ready = false);
        assert_eq!(down, Some(Down::PodUnready("etcd-manager-main".into())));
    }

    #[test]
    fn ready_pods_on_a_terminating_instance_do_not_serve() {
        assert_eq!(
            after(|cluster| cluster.machine("cp0-0").power = Power::ShuttingDown),
            Some(Down::NoInstance)
        );
    }
}
