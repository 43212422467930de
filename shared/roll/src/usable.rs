//! Whether a Ready Node can take the pods that a drain moves.

use std::collections::BTreeSet;

use kops_model::{Group, Instance, Snapshot, node::Taint};

use crate::{Plan, plan::GroupPlan};

/// The keys of the unexpected taints that every ready, selected Node of `group` has. Some controller
/// must set those, and the group's pods must tolerate them.
pub(crate) fn taints_of_old_nodes(snapshot: &Snapshot, group: &Group, plan: &GroupPlan) -> BTreeSet<String> {
    let selected: BTreeSet<_> = plan.selected().map(|instance| &instance.id).collect();
    let old = group.instances.iter().filter(|instance| selected.contains(&instance.id));
    let nodes = old.filter_map(|instance| instance.node.as_ref()).filter(|node| node.is_ready());
    let keys = nodes.map(|node| -> BTreeSet<_> {
        snapshot.unexpected_taints(group, node).map(|taint| taint.key.clone()).collect()
    });
    keys.reduce(|common, next| &common & &next).unwrap_or_default()
}

/// The taint that keeps the group's pods off the Node of `instance`, if there is one.
pub(crate) fn blocking_taint<'a>(
    snapshot: &'a Snapshot,
    plan: &Plan,
    group: &'a Group,
    instance: &'a Instance,
) -> Option<&'a Taint> {
    let node = instance.node.as_ref()?;
    let all_old_nodes_have = |taint: &Taint| {
        plan.record.baseline.taints.get(group.name()).is_some_and(|keys| keys.contains(&taint.key))
    };
    // Someone set this node aside for certain workloads before the roll, and it runs them. A pod that
    // tolerates everything is no evidence of that.
    let is_dedicated = || {
        let mut pods = snapshot.pods().filter(|pod| pod.node.as_ref() == Some(&node.name));
        !plan.launched(instance)
            && pods.any(|pod| pod.ready && !pod.stays_with_node() && !pod.traits.tolerates_cordon)
    };
    snapshot
        .unexpected_taints(group, node)
        .find(|taint| taint.marks_a_fault() || !(all_old_nodes_have(taint) || is_dedicated()))
}
