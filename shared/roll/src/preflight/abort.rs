//! Keeps an abort from terminating a detached instance that the cluster still needs.

use std::collections::BTreeMap;

use kops_model::{Standing, snapshot::Snapshot};

use crate::{
    plan::{Plan, Warning},
    workloads::NewNodes,
};

/// Takes such instances out of the selection, and returns a warning for each.
pub(super) fn keep_needed_instances(plan: &mut Plan, snapshot: &Snapshot) -> Vec<Warning> {
    let failure_on_new_nodes = NewNodes::failure_in(snapshot, plan);
    let mut kept = BTreeMap::new();
    for (group, instance) in plan.instances_to_replace(snapshot) {
        if instance.standing != Standing::Detached || plan.record.has_deleted_node_of(instance) {
            continue;
        }
        let tainted_node = group.attached().find_map(|other| {
            let taint = plan.blocking_taint(snapshot, group, other)?;
            Some(format!("{} has the taint {taint}", other.id))
        });
        let soak = plan.record.keeps(&instance.id).then(|| {
            "its soak or check has not passed; a roll with --soak 0 terminates it all the same".to_owned()
        });
        if let Some(why) = failure_on_new_nodes.clone().or(tainted_node).or(soak) {
            kept.insert(instance.id.clone(), why);
        }
    }
    plan.deselect(|id| kept.contains_key(id));
    let warnings = kept.iter().map(|(id, why)| Warning {
        kind: "kept",
        name: id.to_string(),
        message: format!("it is detached and stays in service, since {why}"),
    });
    warnings.collect()
}
