//! Critical pods and the workloads that should have them.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::{
    InstanceId, NodeName, Standing,
    pod::{Critical, Phase, Pod, Workload},
    snapshot::Snapshot,
};

use crate::{Failure, FollowUp, Report};

/// The workloads that have a dead record of a critical pod. It is no failure if they are whole again.
pub fn owners_of_dead_pods(snapshot: &Snapshot) -> BTreeSet<Workload> {
    let nodes = existing_nodes(snapshot);
    let critical = snapshot.pods().filter(|pod| pod.traits.critical.is_some());
    let dead = critical.filter(|pod| is_dead(pod, &nodes) && problem(pod, &nodes).is_some());
    dead.filter_map(|pod| pod.traits.owner.clone()).collect()
}

/// The Nodes that may still have a machine. One that is down and has no instance has outlived its own.
fn existing_nodes(snapshot: &Snapshot) -> BTreeSet<&NodeName> {
    let joined = snapshot.instances().filter_map(|(_, instance)| instance.node.as_ref());
    let strays = snapshot.unmatched_nodes.iter().filter(|node| node.is_ready());
    joined.chain(strays).map(|node| &node.name).collect()
}

fn has_lost_its_node(pod: &Pod, nodes: &BTreeSet<&NodeName>) -> bool {
    pod.node.as_ref().is_some_and(|node| !nodes.contains(node))
}

/// Whether the pod will never run again. Kubernetes keeps such a record until it is collected.
fn is_dead(pod: &Pod, nodes: &BTreeSet<&NodeName>) -> bool {
    pod.phase == Phase::Failed || has_lost_its_node(pod, nodes)
}

fn problem(pod: &Pod, nodes: &BTreeSet<&NodeName>) -> Option<String> {
    match pod.phase {
        Phase::Succeeded => None,
        Phase::Pending => Some("is pending".into()),
        Phase::Unknown => Some("is unknown phase".into()),
        _ if !pod.unready_containers.is_empty() => {
            Some(format!("is not ready ({})", pod.unready_containers.join(",")))
        }
        // The rest pass in kOps. They matter only as the sign of a workload that may lack a pod.
        _ if pod.traits.owner.is_none() => None,
        // A pod that its kubelet rejected has no containers to be unready.
        Phase::Failed => Some("has failed".into()),
        Phase::Running if pod.terminating && has_lost_its_node(pod, nodes) => {
            Some("is terminating on a node that is gone".into())
        }
        Phase::Running => None,
    }
}

pub(crate) fn check(
    snapshot: &Snapshot,
    follow_up: &FollowUp,
    tolerated: &BTreeSet<&InstanceId>,
    report: &mut Report,
) {
    let nodes = existing_nodes(snapshot);
    let hosts: BTreeMap<_, _> = snapshot
        .instances()
        .filter_map(|(group, instance)| Some((&instance.node.as_ref()?.name, (group, instance))))
        .collect();
    for pod in snapshot.pods() {
        let Some(critical) = pod.traits.critical else { continue };
        let Some(problem) = problem(pod, &nodes) else { continue };
        let is_replaced = match &pod.traits.owner {
            Some(owner) => is_dead(pod, &nodes) && follow_up.whole_workloads.contains(owner),
            // A static pod is only wanted for as long as its Node exists.
            None => pod.traits.mirror && has_lost_its_node(pod, &nodes),
        };
        if is_replaced {
            continue;
        }
        let host = pod.node.as_ref().and_then(|node| hosts.get(node));
        // Nothing is expected to run on a warm or leaving instance, except what was wrongly put there.
        let excused = host.is_some_and(|(_, instance)| {
            let idle = matches!(instance.standing, Standing::Warm | Standing::Leaving);
            tolerated.contains(&instance.id) || idle && (pod.stays_with_node() || pod.terminating)
        });
        if excused {
            continue;
        }
        let message = format!("{} pod \"{}\" {problem}", critical.class(), pod.name);
        let failure = Failure::new("Pod", pod, message).hint(pod.trouble.clone());
        report.failures.push(match host {
            Some((group, _)) if critical == Critical::Node => failure.of(group),
            _ => failure,
        });
    }
    for empty in snapshot.kube.iter().flat_map(|kube| &kube.empty_workloads) {
        let workload = &empty.workload;
        let message = format!(
            "{} {} \"{}\" has none of its {} pods",
            empty.critical.class(),
            workload.kind,
            workload.name,
            empty.wanted
        );
        let name = format!("{}/{}", workload.namespace, workload.name);
        report.failures.push(Failure::new("Workload", name, message).hint(empty.trouble.clone()));
    }
}
