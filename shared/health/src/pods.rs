//! Checks the pods of the two critical priority classes, and the workloads that should have such pods.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::{
    InstanceId, NodeName, Standing,
    pod::{Critical, Phase, Pod, Workload},
    snapshot::{Instance, Snapshot},
};

use crate::{Failure, FollowUp, Report};

/// The workloads that own a critical pod which will never run again. Such a pod is not a failure if its
/// workload has replaced it, which the caller finds out for [`FollowUp::whole_workloads`].
pub fn owners_of_dead_pods(snapshot: &Snapshot) -> BTreeSet<Workload> {
    let nodes = existing_nodes(snapshot);
    let critical = snapshot.pods().filter(|pod| pod.traits.critical.is_some());
    let dead = critical.filter(|pod| is_dead(pod, &nodes) && problem(pod, &nodes).is_some());
    dead.filter_map(|pod| pod.traits.owner.clone()).collect()
}

/// The Nodes whose machine may still exist. An unready Node that matches no instance is left out, because
/// its machine is gone and only the Node object remains.
fn existing_nodes(snapshot: &Snapshot) -> BTreeSet<&NodeName> {
    let joined = snapshot.instances().filter_map(|(_, instance)| instance.node.as_ref());
    let unmatched = snapshot.unmatched_nodes.iter().filter(|node| node.is_ready());
    joined.chain(unmatched).map(|node| &node.name).collect()
}

fn has_lost_its_node(pod: &Pod, nodes: &BTreeSet<&NodeName>) -> bool {
    pod.node.as_ref().is_some_and(|node| !nodes.contains(node))
}

/// Whether the pod will never run again. Its object stays until Kubernetes garbage-collects it.
fn is_dead(pod: &Pod, nodes: &BTreeSet<&NodeName>) -> bool {
    pod.phase == Phase::Failed || has_lost_its_node(pod, nodes)
}

/// What is wrong with the pod, as the end of a sentence that starts with its name.
fn problem(pod: &Pod, nodes: &BTreeSet<&NodeName>) -> Option<String> {
    match pod.phase {
        Phase::Succeeded => None,
        Phase::Pending => Some("is pending".into()),
        Phase::Unknown => Some("is unknown phase".into()),
        _ if !pod.unready_containers.is_empty() => {
            Some(format!("is not ready ({})", pod.unready_containers.join(",")))
        }
        // kOps accepts the cases below. We report them only for a pod with an owner, which may now be
        // one pod short.
        _ if pod.traits.owner.is_none() => None,
        // A pod that the kubelet rejected has no container statuses, so it did not match above.
        Phase::Failed => Some("has failed".into()),
        Phase::Running if pod.terminating && has_lost_its_node(pod, nodes) => {
            Some("is terminating on a node that is gone".into())
        }
        Phase::Running => None,
    }
}

/// Whether the pod is dead and nothing is missing because of it.
fn is_harmless_leftover(pod: &Pod, nodes: &BTreeSet<&NodeName>, follow_up: &FollowUp) -> bool {
    match &pod.traits.owner {
        Some(owner) => is_dead(pod, nodes) && follow_up.whole_workloads.contains(owner),
        // A static pod is needed only while its Node exists.
        None => pod.traits.mirror && has_lost_its_node(pod, nodes),
    }
}

/// Whether the pod is not expected to work because its instance is warm or leaving. An ordinary pod that
/// was scheduled there still counts, since its workload needs it.
fn is_out_of_service(pod: &Pod, instance: &Instance) -> bool {
    matches!(instance.standing, Standing::Warm | Standing::Leaving)
        && (pod.stays_with_node() || pod.terminating)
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
        if is_harmless_leftover(pod, &nodes, follow_up) {
            continue;
        }
        let host = pod.node.as_ref().and_then(|node| hosts.get(node));
        if let Some((_, instance)) = host
            && (tolerated.contains(&instance.id) || is_out_of_service(pod, instance))
        {
            continue;
        }
        let message = format!("{} pod \"{}\" {problem}", critical.class(), pod.name);
        let failure = Failure::new("Pod", pod, message).with_hint(pod.trouble.clone());
        // A node-critical pod affects only its own Node. A cluster-critical one affects every group.
        report.failures.push(match host {
            Some((group, _)) if critical == Critical::Node => failure.in_group(group),
            _ => failure,
        });
    }
    check_empty_workloads(snapshot, report);
}

/// A workload with no pods at all has no pod that could fail the check above.
fn check_empty_workloads(snapshot: &Snapshot, report: &mut Report) {
    for empty in snapshot.kube.iter().flat_map(|kube| &kube.empty_workloads) {
        let Workload { kind, namespace, name } = &empty.workload;
        let message =
            format!("{} {kind} \"{name}\" has none of its {} pods", empty.critical.class(), empty.wanted);
        let failure = Failure::new("Workload", format!("{namespace}/{name}"), message);
        report.failures.push(failure.with_hint(empty.trouble.clone()));
    }
}
