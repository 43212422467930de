//! Finds the taints that keep a Ready Node from taking the pods that a drain evicts.

use std::collections::BTreeSet;

use kops_model::{
    node::Taint,
    snapshot::{Group, Instance, Snapshot},
};

use super::{GroupPlan, Plan};

/// The keys of the taints that the spec does not ask for, and that every ready, selected Node of `group`
/// has all the same. Some controller must set those, and the group's pods must tolerate them.
pub(super) fn common_to_selected_nodes(
    snapshot: &Snapshot,
    group: &Group,
    plan: &GroupPlan,
) -> BTreeSet<String> {
    let selected: BTreeSet<_> = plan.selected().map(|instance| &instance.id).collect();
    let instances = group.instances.iter().filter(|instance| selected.contains(&instance.id));
    let nodes = instances.filter_map(|instance| instance.node.as_ref()).filter(|node| node.is_ready());
    let keys = nodes.map(|node| -> BTreeSet<_> {
        snapshot.unexpected_taints(group, node).map(|taint| taint.key.clone()).collect()
    });
    keys.reduce(|common, next| &common & &next).unwrap_or_default()
}

impl Plan {
    /// The taint that keeps the group's pods off the Node of `instance`, if there is one.
    pub(crate) fn blocking_taint<'a>(
        &self,
        snapshot: &'a Snapshot,
        group: &'a Group,
        instance: &'a Instance,
    ) -> Option<&'a Taint> {
        let node = instance.node.as_ref()?;
        let all_old_nodes_have = |taint: &Taint| {
            self.record.baseline.taints.get(group.name()).is_some_and(|keys| keys.contains(&taint.key))
        };
        // Someone may have tainted an old node to dedicate it to certain workloads. It still counts as
        // capacity if it runs one. A pod that tolerates every taint does not show that.
        let is_dedicated = || {
            let mut pods = snapshot.pods().filter(|pod| pod.node.as_ref() == Some(&node.name));
            !self.launched_during_roll(instance)
                && pods.any(|pod| pod.ready && !pod.stays_with_node() && !pod.traits.tolerates_cordon)
        };
        snapshot
            .unexpected_taints(group, node)
            .find(|taint| taint.marks_a_fault() || !(all_old_nodes_have(taint) || is_dedicated()))
    }
}
