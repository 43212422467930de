//! Nodes that are Ready and cannot take pods, because of a cordon or a taint.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::{
    InstanceId, NodeName, Role,
    marks::Mark,
    node::{GROUP_LABEL, Node, Taint},
    pod::{Phase, Pod},
    snapshot::{Group, Instance, Snapshot},
};

use crate::{Failure, FollowUp, Report};

/// Every pod that has a request or a limit tolerates this taint.
const MEMORY_PRESSURE: &str = "node.kubernetes.io/memory-pressure";
/// The label of a Node that Karpenter launched.
const NODE_POOL: &str = "karpenter.sh/nodepool";

/// The failure of each instance whose Node is Ready and leaves its group short.
pub(crate) type Unusable<'a> = BTreeMap<&'a InstanceId, Failure>;

/// The workers that are unusable unless they run workload pods. Those pods belong in the snapshot.
pub fn nodes_that_may_be_dedicated(snapshot: &Snapshot) -> BTreeSet<NodeName> {
    let mut nodes = BTreeSet::new();
    for group in snapshot.groups.iter().filter(|group| group.role() == Role::Node) {
        for (_, node) in ready_nodes(group) {
            let taints = telling_taints(snapshot, group, node);
            if !taints.is_empty() && !taints.iter().any(|it| it.marks_a_fault()) && !is_leaving(group, node) {
                nodes.insert(node.name.clone());
            }
        }
    }
    nodes
}

/// Finds the unusable Nodes, and warns of the taints that fail nothing.
pub(crate) fn check<'a>(snapshot: &'a Snapshot, follow_up: &FollowUp, report: &mut Report) -> Unusable<'a> {
    let workload_pods = snapshot.pods().filter(|pod| is_workload(pod));
    let mut in_use: BTreeSet<_> = workload_pods.filter_map(|pod| pod.node.as_ref()).collect();
    in_use.extend(&follow_up.unread_nodes);

    let mut unusable = Unusable::new();
    for group in &snapshot.groups {
        let blocked: Vec<_> = ready_nodes(group)
            .filter_map(|(instance, node)| {
                Some((instance, node, obstacle(snapshot, group, node, in_use.contains(&node.name))?))
            })
            .collect();
        let usable = ready_nodes(group).count() - blocked.len();
        let wanted = if group.pool.is_some() { group.desired() } else { group.attached().count() };
        let is_worker = group.role() == Role::Node;
        if !is_worker || usable < wanted {
            for (instance, node, obstacle) in blocked {
                let (name, role) = (&node.name, group.role().lower());
                let message = format!("node \"{name}\" of role \"{role}\" cannot take pods: {obstacle}");
                let hint = is_worker.then(|| format!("{usable} of its group's {wanted} nodes can"));
                unusable.insert(&instance.id, Failure::new("Node", name, message).hint(hint));
            }
        }
        for (_, node) in ready_nodes(group).filter(|(instance, _)| !unusable.contains_key(&instance.id)) {
            for taint in telling_taints(snapshot, group, node) {
                let message = format!("only pods that tolerate {taint} are scheduled on it");
                report.warn("Tainted", &node.name, message);
            }
        }
    }
    unusable
}

/// The Ready Nodes of the instances that count towards the group's size.
fn ready_nodes(group: &Group) -> impl Iterator<Item = (&Instance, &Node)> {
    let joined = group.attached().filter_map(|instance| Some((instance, instance.node.as_deref()?)));
    joined.filter(|(_, node)| node.is_ready())
}

/// What keeps pods off `node`, unless that is as it should be.
fn obstacle(snapshot: &Snapshot, group: &Group, node: &Node, runs_workloads: bool) -> Option<String> {
    if is_leaving(group, node) {
        return None;
    }
    let taints = telling_taints(snapshot, group, node);
    if let Some(taint) = taints.iter().find(|taint| taint.marks_a_fault()) {
        return Some(format!("it has the taint {taint}"));
    }
    // The control plane runs on static pods, which need no scheduler. Karpenter's groups have no size to
    // fall short of, since it launches a Node for any pod that finds no room.
    if group.role() != Role::Node || group.spec.is_karpenter() || node.labels.contains_key(NODE_POOL) {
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

/// Whether the Node is meant to go. Without a scaling group to ask, any Node that a roll drains may be
/// one that the roll has detached and replaced.
fn is_leaving(group: &Group, node: &Node) -> bool {
    let is_being_rolled = node.unschedulable && (node.bears(Mark::Taint) || !node.marks().is_empty());
    node.removed_by().is_some() || group.pool.is_none() && is_being_rolled
}

/// The unexpected taints of `node`. Where its group's spec is not known, any taint that does not mark a
/// fault may be in that spec.
fn telling_taints<'a>(snapshot: &'a Snapshot, group: &'a Group, node: &'a Node) -> Vec<&'a Taint> {
    let taints = snapshot.unexpected_taints(group, node).filter(|taint| taint.key != MEMORY_PRESSURE);
    taints.filter(|taint| taint.marks_a_fault() || spec_is_known(snapshot, group, node)).collect()
}

fn spec_is_known(snapshot: &Snapshot, group: &Group, node: &Node) -> bool {
    let stored = &snapshot.specs.groups;
    // Without the cloud or a label, the choice among several groups was only the likeliest one.
    let is_sure_of_group = snapshot.cloud.is_some()
        || node.labels.contains_key(GROUP_LABEL)
        || stored.iter().filter(|spec| spec.spec.role == group.role()).count() == 1;
    is_sure_of_group && stored.iter().any(|spec| spec.name == *group.name())
}

/// Whether the pod shows that its Node is in use. Daemons run anywhere, as do the critical add-ons that
/// tolerate every taint.
fn is_workload(pod: &Pod) -> bool {
    let runs_anywhere = pod.stays_with_node() || pod.traits.critical.is_some() && pod.traits.tolerates_cordon;
    pod.phase == Phase::Running && !pod.terminating && !runs_anywhere
}
