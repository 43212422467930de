//! Groups, their instances and their Nodes.

use std::collections::BTreeSet;

use kops_model::{
    InstanceId, Role, Standing,
    cloud::Power,
    duration,
    snapshot::{Group, Instance, Snapshot},
};

use crate::{Failure, NodeStatus, Report, usable::Unusable};

/// The workers whose failures `--max-unready-nodes` forgives: all that are down, or none if too many are.
pub(crate) fn tolerated<'a>(
    snapshot: &'a Snapshot,
    unusable: &Unusable,
    most: usize,
    report: &mut Report,
) -> BTreeSet<&'a InstanceId> {
    let workers = snapshot.groups.iter().filter(|group| group.role() == Role::Node).flat_map(Group::attached);
    let is_up = |worker: &Instance| {
        worker.node.as_ref().is_some_and(|node| node.is_ready()) && !unusable.contains_key(&worker.id)
    };
    let down: Vec<_> = workers.filter(|worker| !is_up(worker)).collect();
    if snapshot.kube.is_none() || down.is_empty() || down.len() > most {
        return BTreeSet::new();
    }
    let mut names: Vec<_> =
        down.iter().map(|i| i.node.as_ref().map_or(i.id.as_str(), |n| n.name.as_str())).collect();
    names.sort_unstable();
    let message = format!("Tolerating {} non-ready worker node(s): {}", down.len(), names.join(", "));
    report.warn("Tolerated", "workers", message);
    down.into_iter().map(|instance| &instance.id).collect()
}

pub(crate) fn check(
    snapshot: &Snapshot,
    unusable: &Unusable,
    tolerated: &BTreeSet<&InstanceId>,
    report: &mut Report,
) {
    for group in &snapshot.groups {
        if let Some(cloud) = snapshot.cloud
            && !group.spec.is_karpenter()
        {
            report
                .failures
                .extend(size_failure(snapshot, group, cloud.pool_noun).map(|failure| failure.of(group)));
        }
        if snapshot.kube.is_none() || group.role() == Role::Bastion {
            continue;
        }
        for instance in group.instances.iter().filter(|instance| instance.standing != Standing::Leaving) {
            report.nodes.extend(instance.node.as_ref().map(|node| NodeStatus {
                name: node.name.clone(),
                zone: node.labels.get("topology.kubernetes.io/zone").cloned(),
                role: group.role().lower(),
                hostname: node.labels.get("kubernetes.io/hostname").cloned(),
                status: node.ready_status().to_owned(),
                warm: instance.standing == Standing::Warm,
            }));
            if instance.standing != Standing::Warm && !tolerated.contains(&instance.id) {
                let failure =
                    instance_failure(snapshot, group, instance).or(unusable.get(&instance.id).cloned());
                report.failures.extend(failure.map(|failure| failure.of(group)));
            }
        }
    }
}

fn size_failure(snapshot: &Snapshot, group: &Group, pool_noun: &str) -> Option<Failure> {
    let name = group.name();
    if group.pool.is_none() {
        let wanted = &group.pool_name;
        let hint = format!("found no {pool_noun} {wanted}; `kops update cluster --yes` creates it");
        let message = format!("InstanceGroup \"{name}\" is missing from the cloud provider");
        return Some(Failure::new("InstanceGroup", name, message).hint(Some(hint)));
    }
    let (has, target) = (group.attached().count(), group.desired());
    let hint = match snapshot.launch_errors.get(name) {
        Some(error) => Some(format!("its latest launch failed: {error}")),
        None => group.suspended_launcher().map(|launcher| format!("its {launcher} is suspended")),
    };
    let message = format!("InstanceGroup \"{name}\" did not have enough nodes {has} vs {target}");
    (has < target).then(|| Failure::new("InstanceGroup", name, message).hint(hint))
}

fn instance_failure(snapshot: &Snapshot, group: &Group, instance: &Instance) -> Option<Failure> {
    let stopped = (instance.power == Power::Stopped).then(|| "its instance is stopped".to_owned());
    match &instance.node {
        None if instance.standing == Standing::Detached => None,
        None => {
            let up = instance.launched.map(|at| duration::show(duration::since(at, snapshot.taken)));
            let hint = stopped.or(up.map(|up| format!("up for {up} without joining")));
            let message = format!("machine \"{}\" has not yet joined cluster", instance.id);
            Some(Failure::new("Machine", &instance.id, message).hint(hint))
        }
        Some(node) if node.is_ready() => None,
        Some(node) => {
            let message = format!("node \"{}\" of role \"{}\" is not ready", node.name, group.role().lower());
            Some(Failure::new("Node", &node.name, message).hint(stopped.or(node.why_unready())))
        }
    }
}
