//! Finds the Nodes that run the configuration which the roll is bringing in.

use std::collections::BTreeMap;

use kops_model::{GroupName, NodeName, snapshot::Snapshot};

use crate::plan::Plan;

/// New nodes that are so alike that a pod which runs on one should run on any of them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Batch {
    /// Those that this roll launched in a group.
    Launched(GroupName),
    /// Those of a group that were up to date before the roll. A launch today may still differ from them.
    Earlier(GroupName),
    /// Nodes that have just joined, and whose instances the cloud does not show yet.
    Unmatched,
}

/// The new nodes, each with its batch.
pub(super) fn new_hosts<'a>(snapshot: &'a Snapshot, plan: &Plan) -> BTreeMap<&'a NodeName, Batch> {
    let mut hosts = BTreeMap::new();
    for node in &snapshot.unmatched_nodes {
        if node.is_ready() && !plan.initial_nodes.contains(&node.name) {
            hosts.insert(&node.name, Batch::Unmatched);
        }
    }
    for (group, instance) in snapshot.instances() {
        if let Some(node) = instance.node_name()
            && plan.has_new_config(group, instance)
        {
            let batch = if plan.launched_during_roll(instance) { Batch::Launched } else { Batch::Earlier };
            hosts.insert(node, batch(group.name().clone()));
        }
    }
    hosts
}
