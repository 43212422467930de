//! Finds the unusable Nodes: those that are Ready but cannot take pods, because of a cordon or a taint.
//!
//! A taint that is not in the group's spec may be a mistake, or may reserve the Node for certain pods. If
//! workload pods run on such a Node, it is taken to be dedicated to them, and counts as usable.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::{
    InstanceId, NodeName, Role,
    marks::Mark,
    node::{GROUP_LABEL, Node, Taint},
    pod::{Phase, Pod},
    snapshot::{Group, Instance, Snapshot},
};

use crate::{Failure, FollowUp, Report};

/// This taint is ignored, because every pod that has a request or a limit tolerates it.
const MEMORY_PRESSURE: &str = "node.kubernetes.io/memory-pressure";
/// The label of a Node that Karpenter launched.
const KARPENTER_LABEL: &str = "karpenter.sh/nodepool";

/// The failure of each instance whose Node is unusable. A worker is listed only if its group is left with
/// fewer usable Nodes than it should have.
pub(crate) type Unusable<'a> = BTreeMap<&'a InstanceId, Failure>;

/// The tainted workers that count as usable only if they run workload pods. The caller must add their pods
/// to the snapshot, or else list them in [`FollowUp::unread_nodes`].
pub fn nodes_that_may_be_dedicated(snapshot: &Snapshot) -> BTreeSet<NodeName> {
    let mut nodes = BTreeSet::new();
    for group in snapshot.groups.iter().filter(|group| group.role() == Role::Node) {
        for (_, node) in ready_nodes(group) {
            let taints = reportable_taints(snapshot, group, node);
            let is_broken = taints.iter().any(|taint| taint.marks_a_fault());
            if !taints.is_empty() && !is_broken && !is_leaving(group, node) {
                nodes.insert(node.name.clone());
            }
        }
    }
    nodes
}

/// Returns the failures of the unusable Nodes, and adds a warning for each unexpected taint on another Node.
pub(crate) fn check<'a>(snapshot: &'a Snapshot, follow_up: &FollowUp, report: &mut Report) -> Unusable<'a> {
    let workload_pods = snapshot.pods().filter(|pod| is_workload(pod));
    let mut in_use: BTreeSet<_> = workload_pods.filter_map(|pod| pod.node.as_ref()).collect();
    in_use.extend(&follow_up.unread_nodes);

    let mut unusable = Unusable::new();
    for group in &snapshot.groups {
        unusable.extend(group_failures(snapshot, group, &in_use));
        for (_, node) in ready_nodes(group).filter(|(instance, _)| !unusable.contains_key(&instance.id)) {
            for taint in reportable_taints(snapshot, group, node) {
                let message = format!("only pods that tolerate {taint} are scheduled on it");
                report.warn("Tainted", &node.name, message);
            }
        }
    }
    unusable
}

fn group_failures<'a>(snapshot: &Snapshot, group: &'a Group, in_use: &BTreeSet<&NodeName>) -> Unusable<'a> {
    let mut failures = Unusable::new();
    for (instance, node) in ready_nodes(group) {
        if let Some(why) = why_unusable(snapshot, group, node, in_use.contains(&node.name)) {
            let (name, role) = (&node.name, group.role().lower());
            let message = format!("node \"{name}\" of role \"{role}\" cannot take pods: {why}");
            failures.insert(&instance.id, Failure::new("Node", name, message));
        }
    }
    if group.role() != Role::Node {
        return failures;
    }
    let usable = ready_nodes(group).count() - failures.len();
    let desired = if group.pool.is_some() { group.desired() } else { group.attached().count() };
    if usable >= desired {
        return Unusable::new();
    }
    for failure in failures.values_mut() {
        failure.hint = Some(format!("{usable} of its group's {desired} nodes can"));
    }
    failures
}

/// The Ready Nodes of the instances that count towards the group's size.
fn ready_nodes(group: &Group) -> impl Iterator<Item = (&Instance, &Node)> {
    let joined = group.attached().filter_map(|instance| Some((instance, instance.node.as_deref()?)));
    joined.filter(|(_, node)| node.is_ready())
}

/// Why `node` cannot take pods. `None` if it can, or if it is not expected to.
fn why_unusable(snapshot: &Snapshot, group: &Group, node: &Node, runs_workloads: bool) -> Option<String> {
    if is_leaving(group, node) {
        return None;
    }
    let taints = reportable_taints(snapshot, group, node);
    if let Some(taint) = taints.iter().find(|taint| taint.marks_a_fault()) {
        return Some(format!("it has the taint {taint}"));
    }
    // A cordon does not harm the control plane, whose static pods need no scheduler. Nor does it harm a
    // Karpenter group, since Karpenter launches another Node for any pod that finds no room.
    if group.role() != Role::Node || group.spec.is_karpenter() || node.labels.contains_key(KARPENTER_LABEL) {
        return None;
    }
    if node.unschedulable {
        return Some("it is cordoned".into());
    }
    if runs_workloads {
        return None;
    }
    let taint = taints.first()?;
    Some(format!("it has the taint {taint}, which its group's spec lacks, and runs no workload"))
}

/// Whether the Node is being removed on purpose. If the group's pool was not read from the cloud, any Node
/// that a roll has cordoned counts, because the roll may already have detached and replaced it.
fn is_leaving(group: &Group, node: &Node) -> bool {
    let is_being_rolled = node.unschedulable && (node.has_mark(Mark::Taint) || !node.marks().is_empty());
    node.removed_by().is_some() || (group.pool.is_none() && is_being_rolled)
}

/// The taints of `node` that are certainly not intended. If its group's spec is unknown, that spec might
/// ask for any taint, so only those that mark a broken Node are returned.
fn reportable_taints<'a>(snapshot: &'a Snapshot, group: &'a Group, node: &'a Node) -> Vec<&'a Taint> {
    let taints = snapshot.unexpected_taints(group, node).filter(|taint| taint.key != MEMORY_PRESSURE);
    taints.filter(|taint| taint.marks_a_fault() || spec_is_known(snapshot, group, node)).collect()
}

fn spec_is_known(snapshot: &Snapshot, group: &Group, node: &Node) -> bool {
    let stored = &snapshot.specs.groups;
    // Without the cloud or a label, the Node's group is a guess unless only one group has its role.
    let is_sure_of_group = snapshot.cloud.is_some()
        || node.labels.contains_key(GROUP_LABEL)
        || stored.iter().filter(|spec| spec.spec.role == group.role()).count() == 1;
    is_sure_of_group && stored.iter().any(|spec| spec.name == *group.name())
}

/// Whether the pod shows that its Node is in use. DaemonSet pods, static pods and critical add-ons that
/// tolerate every taint do not, because they run on any Node.
fn is_workload(pod: &Pod) -> bool {
    let runs_anywhere =
        pod.stays_with_node() || (pod.traits.critical.is_some() && pod.traits.tolerates_cordon);
    pod.phase == Phase::Running && !pod.terminating && !runs_anywhere
}
