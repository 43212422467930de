//! Warns of outdated instances, leftovers of a roll, cordons, resource pressure and Nodes with no instance.

use kops_model::{
    Standing,
    marks::Mark,
    node::Node,
    snapshot::{Reason, Snapshot},
};

use crate::{Report, Roll};

const PRESSURES: [&str; 3] = ["DiskPressure", "MemoryPressure", "PIDPressure"];

/// Whether a roll, ours or kOps', has marked `node`.
pub fn has_marks_of_a_roll(node: &Node) -> bool {
    node.has_mark(Mark::Taint) || !node.marks().is_empty()
}

/// Whether a Node or an instance shows that a roll is running or unfinished. Its Lease tells which.
pub fn shows_a_roll(snapshot: &Snapshot) -> bool {
    let mut instances = snapshot.instances().map(|(_, it)| it).filter(|it| it.standing != Standing::Leaving);
    instances
        .any(|it| it.standing == Standing::Detached || it.node.as_deref().is_some_and(has_marks_of_a_roll))
}

pub(crate) fn check(snapshot: &Snapshot, roll: Option<&Roll>, report: &mut Report) {
    if let Some(roll) = roll {
        let holder =
            roll.holder.as_ref().map(|holder| format!(", and {holder} has the lock")).unwrap_or_default();
        let message =
            format!("a roll {}{holder}; see `kubectl kops-rolling-update status`", roll.description);
        report.warn("Roll", roll.state, message);
    }
    for group in &snapshot.groups {
        let outdated = |reason: &Reason| matches!(reason, Reason::Outdated(_) | Reason::Annotated);
        let count = group.instances.iter().filter(|instance| instance.reasons.iter().any(outdated)).count();
        if count > 0 {
            let message = format!("{count} of {} instances need a rolling update", group.instances.len());
            report.warn("Outdated", group.name(), message);
        }
        for instance in &group.instances {
            if roll.is_some_and(|roll| roll.kept.contains(&instance.id))
                && instance.standing != Standing::Leaving
            {
                let message =
                    format!("a roll keeps this old instance of {} running, as a way back", group.name());
                report.warn("Kept", &instance.id, message);
            } else if instance.standing == Standing::Detached {
                let message =
                    format!("a roll detached this instance from {} and has not ended it", group.name());
                report.warn("Leftover", &instance.id, message);
            }
            if let Some(node) = &instance.node
                && !matches!(instance.standing, Standing::Warm | Standing::Leaving)
            {
                check_node(node, roll, report);
            }
        }
    }
    for node in &snapshot.unmatched_nodes {
        report.warn("NoInstance", &node.name, "no instance of any instance group has this Node".into());
    }
}

fn check_node(node: &Node, roll: Option<&Roll>, report: &mut Report) {
    if has_marks_of_a_roll(node) {
        let description = roll.map_or("is still running or was abandoned", |roll| roll.description);
        report.warn("Leftover", &node.name, format!("marked by a roll that {description}"));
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
