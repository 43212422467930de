//! What `reconcile` asks of the machines between its steps.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kops_cli::Error;
use kops_cluster::Connection;
use kops_health::skew;
use kops_model::{
    InstanceId, KubeView, Standing,
    snapshot::{Group, Instance, Snapshot},
    version::Version,
};
use kops_provider::Reading;
use kops_roll::steering::Stage;

/// The instances, and unless `cloud_only` the Nodes and the control plane's pods.
pub(super) async fn read(connection: &Connection, cloud_only: bool) -> Result<Snapshot, Error> {
    let read_api = async {
        if cloud_only {
            return Ok(None);
        }
        let client = connection.client().await?;
        let (nodes, pods) = tokio::try_join!(client.nodes(), client.control_plane_pods())?;
        Ok(Some(KubeView { nodes, pods, ..KubeView::default() }))
    };
    let read_cloud = async { connection.cloud().await?.fleet(Reading::Fresh).await };
    let (fleet, kube) = tokio::try_join!(read_cloud, read_api)?;
    let snapshot = Snapshot::new(connection.specs().await?, Some(&fleet), kube, Timestamp::now());
    snapshot.check_identity()?;
    Ok(snapshot)
}

/// What keeps the workers from being updated to `target`. It completes the sentence "waiting for …".
///
/// No API server may be older than a worker's kubelet. And kOps holds the workers at the version of the
/// oldest control-plane Node, also if that Node's machine is long gone.
pub(super) fn why_workers_must_wait(snapshot: &Snapshot, target: &Version) -> Option<String> {
    let control_plane = || remaining(snapshot).filter(|(group, _)| Stage::is_control_plane(group.role()));
    // Without a Node, only the cloud can tell that an instance has the new version.
    for (_, instance) in control_plane().filter(|(_, it)| it.node.is_none() && it.standing != Standing::Warm)
    {
        if instance.is_outdated() || instance.outdated_is_unknown.is_some() {
            return Some(format!("the old control-plane instance {} to be replaced", instance.id));
        }
    }
    let kube = snapshot.kube.as_ref()?;
    let nodes: Vec<_> = kube.nodes.iter().filter(|node| Stage::is_control_plane(node.role())).collect();
    if nodes.is_empty() {
        return Some("a control-plane Node".into());
    }
    for node in nodes {
        let name = &node.name;
        let Ok(kubelet) = node.info.kubelet_version.parse::<Version>() else {
            return Some(format!("the control-plane Node {name} to tell its version"));
        };
        let instance = control_plane().map(|(_, it)| it).find(|it| it.node_name() == Some(name));
        let api_server = skew::api_servers(std::slice::from_ref(node), &kube.pods).pop();
        // The spec may pin the API server's image to another patch.
        let oldest = api_server.filter(|it| it.minor() < kubelet.minor()).unwrap_or(kubelet.clone());
        match instance {
            None if kubelet.precedes(target) => {
                return Some(format!("the old control-plane Node {name}, at {kubelet}, to be deleted"));
            }
            Some(_) if oldest.precedes(target) => {
                return Some(format!("the control-plane Node {name}, at {oldest}, to run {target}"));
            }
            _ => {}
        }
    }
    None
}

/// The control-plane instances that run a Kubernetes before `target`. Without a Node, they run `running`.
pub(super) fn old_control_plane<'a>(
    snapshot: &'a Snapshot,
    running: &'a Version,
    target: &'a Version,
) -> impl Iterator<Item = &'a Instance> {
    let control_plane = remaining(snapshot).filter(|(group, _)| Stage::is_control_plane(group.role()));
    control_plane.map(|(_, instance)| instance).filter(|instance| match &instance.node {
        Some(node) => node.info.kubelet_version.parse::<Version>().is_ok_and(|it| it.precedes(target)),
        None => instance.standing != Standing::Warm && (running.precedes(target) || instance.is_outdated()),
    })
}

/// The instances that need an update. The cloud may still list those in `replaced`, which are left out.
pub(super) fn outdated<'a>(
    snapshot: &'a Snapshot,
    replaced: &'a BTreeSet<InstanceId>,
) -> impl Iterator<Item = (&'a Group, &'a Instance)> {
    remaining(snapshot).filter(|(_, instance)| instance.needs_update() && !replaced.contains(&instance.id))
}

fn remaining(snapshot: &Snapshot) -> impl Iterator<Item = (&Group, &Instance)> {
    snapshot.instances().filter(|(_, instance)| instance.standing != Standing::Leaving)
}

#[cfg(test)]
mod tests {
    use kops_model::fixture::Example;

    use super::*;

    fn why_wait(kubelet: &str, change: impl FnOnce(&mut Example)) -> Option<String> {
        let mut cluster = Example::default().control_plane(1);
        cluster.node("cp0-0").info.kubelet_version = kubelet.into();
        change(&mut cluster);
        why_workers_must_wait(&cluster.snapshot(), &"1.34.3".parse().unwrap())
    }

    #[test]
    fn workers_wait_for_an_older_patch_and_for_what_cannot_be_told() {
        assert_eq!(why_wait("v1.34.3", |_| {}), None);
        assert_eq!(
            why_wait("v1.34.2", |_| {}).unwrap(),
            "the control-plane Node cp0-0, at 1.34.2, to run 1.34.3"
        );
        assert!(why_wait("", |_| {}).unwrap().ends_with("to tell its version"));
        assert_eq!(why_wait("v1.34.3", |it| it.remove_node("cp0-0")).unwrap(), "a control-plane Node");
    }
}
