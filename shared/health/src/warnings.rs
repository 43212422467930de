//! Warns of outdated instances, leftovers of a roll, cordons, resource pressure and Nodes with no instance.

use kops_model::{
    Standing,
    marks::Mark,
    node::Node,
    snapshot::{Reason, Snapshot},
};

use crate::Report;

const PRESSURES: [&str; 3] = ["DiskPressure", "MemoryPressure", "PIDPressure"];

pub(crate) fn check(snapshot: &Snapshot, report: &mut Report) {
    for group in &snapshot.groups {
        let outdated = |reason: &Reason| matches!(reason, Reason::Outdated(_) | Reason::Annotated);
        let count = group.instances.iter().filter(|instance| instance.reasons.iter().any(outdated)).count();
        if count > 0 {
            let message = format!("{count} of {} instances need a rolling update", group.instances.len());
            report.warn("Outdated", group.name(), message);
        }
        for instance in &group.instances {
            if instance.standing == Standing::Detached {
                let message =
                    format!("a roll detached this instance from {} and has not ended it", group.name());
                report.warn("Leftover", &instance.id, message);
            }
            if let Some(node) = &instance.node
                && !matches!(instance.standing, Standing::Warm | Standing::Leaving)
            {
                check_node(node, report);
            }
        }
    }
    for node in &snapshot.unmatched_nodes {
        report.warn("NoInstance", &node.name, "no instance of any instance group has this Node".into());
    }
}

fn check_node(node: &Node, report: &mut Report) {
    if node.has_mark(Mark::Taint) || !node.marks().is_empty() {
        report.warn("Leftover", &node.name, "marked by a roll that is still running or was abandoned".into());
    }
    if node.unschedulable {
        report.warn("Cordoned", &node.name, "no new pods are scheduled on it".into());
    }
    let conditions = PRESSURES.iter().filter_map(|kind| node.condition(kind));
    for condition in conditions.filter(|condition| condition.status == "True") {
        let detail = condition.explanation().map(|text| format!(" ({text})")).unwrap_or_default();
        report.warn("Pressure", &node.name, format!("{}{detail}", condition.kind));
    }
}
