//! Checks that each group has its desired size, and that each instance has a Ready Node.

use std::collections::BTreeSet;

use kops_model::{
    InstanceId, Role, Standing,
    cloud::Power,
    duration,
    node::Node,
    snapshot::{Group, Instance, Snapshot},
};

use crate::{Failure, NodeStatus, Report, usable::Unusable};

/// The workers that are down and are not reported as failures. If more than `max_unready` are down, none
/// is tolerated.
pub(crate) fn tolerated_workers<'a>(
    snapshot: &'a Snapshot,
    unusable: &Unusable,
    max_unready: usize,
    report: &mut Report,
) -> BTreeSet<&'a InstanceId> {
    let workers = snapshot.groups.iter().filter(|group| group.role() == Role::Node).flat_map(Group::attached);
    let is_up = |worker: &Instance| {
        worker.node.as_ref().is_some_and(|node| node.is_ready()) && !unusable.contains_key(&worker.id)
    };
    let down: Vec<_> = workers.filter(|worker| !is_up(worker)).collect();
    if snapshot.kube.is_none() || down.is_empty() || down.len() > max_unready {
        return BTreeSet::new();
    }
    let mut names: Vec<_> = down.iter().map(|worker| node_name_or_id(worker)).collect();
    names.sort_unstable();
    let message = format!("Tolerating {} non-ready worker node(s): {}", down.len(), names.join(", "));
    report.warn("Tolerated", "workers", message);
    down.into_iter().map(|instance| &instance.id).collect()
}

fn node_name_or_id(instance: &Instance) -> &str {
    instance.node.as_ref().map_or(instance.id.as_str(), |node| node.name.as_str())
}

/// Adds the failures of groups and instances, and fills the report's table of Nodes.
pub(crate) fn check(
    snapshot: &Snapshot,
    unusable: &Unusable,
    tolerated: &BTreeSet<&InstanceId>,
    report: &mut Report,
) {
    for group in &snapshot.groups {
        if let Some(cloud) = snapshot.cloud
            && !group.spec.is_karpenter()
            && let Some(failure) = size_failure(snapshot, group, cloud.pool_noun)
        {
            report.failures.push(failure.in_group(group));
        }
        if snapshot.kube.is_none() || group.role() == Role::Bastion {
            continue;
        }
        for instance in group.instances.iter().filter(|instance| instance.standing != Standing::Leaving) {
            if let Some(node) = &instance.node {
                report.nodes.push(node_status(group, instance, node));
            }
            if instance.standing == Standing::Warm || tolerated.contains(&instance.id) {
                continue;
            }
            let unready = readiness_failure(snapshot, group, instance);
            if let Some(failure) = unready.or_else(|| unusable.get(&instance.id).cloned()) {
                report.failures.push(failure.in_group(group));
            }
        }
    }
}

fn node_status(group: &Group, instance: &Instance, node: &Node) -> NodeStatus {
    NodeStatus {
        name: node.name.clone(),
        zone: node.labels.get("topology.kubernetes.io/zone").cloned(),
        role: group.role().lower(),
        hostname: node.labels.get("kubernetes.io/hostname").cloned(),
        status: node.ready_status().to_owned(),
        warm: instance.standing == Standing::Warm,
    }
}

/// The failure of a group that the cloud does not have, or that has fewer instances than it should.
fn size_failure(snapshot: &Snapshot, group: &Group, pool_noun: &str) -> Option<Failure> {
    let name = group.name();
    if group.pool.is_none() {
        let hint =
            format!("found no {pool_noun} {}; `kops update cluster --yes` creates it", group.pool_name);
        let message = format!("InstanceGroup \"{name}\" is missing from the cloud provider");
        return Some(Failure::new("InstanceGroup", name, message).with_hint(Some(hint)));
    }
    let (actual, desired) = (group.attached().count(), group.desired());
    if actual >= desired {
        return None;
    }
    let hint = match snapshot.launch_errors.get(name) {
        Some(error) => Some(format!("its latest launch failed: {error}")),
        None => group.suspended_launcher().map(|launcher| format!("its {launcher} is suspended")),
    };
    let message = format!("InstanceGroup \"{name}\" did not have enough nodes {actual} vs {desired}");
    Some(Failure::new("InstanceGroup", name, message).with_hint(hint))
}

/// The failure of an instance that has not joined the cluster, or whose Node is not Ready.
fn readiness_failure(snapshot: &Snapshot, group: &Group, instance: &Instance) -> Option<Failure> {
    let stopped = (instance.power == Power::Stopped).then(|| "its instance is stopped".to_owned());
    match &instance.node {
        None if instance.standing == Standing::Detached => None,
        None => {
            let age =
                instance.launched.map(|at| duration::show_measured(duration::since(at, snapshot.taken)));
            let hint = stopped.or(age.map(|age| format!("up for {age} without joining")));
            let message = format!("machine \"{}\" has not yet joined cluster", instance.id);
            Some(Failure::new("Machine", &instance.id, message).with_hint(hint))
        }
        Some(node) if node.is_ready() => None,
        Some(node) => {
            let message = format!("node \"{}\" of role \"{}\" is not ready", node.name, group.role().lower());
            Some(Failure::new("Node", &node.name, message).with_hint(stopped.or(node.why_unready())))
        }
    }
}
