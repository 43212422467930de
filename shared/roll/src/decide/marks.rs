//! Decides which of a group's Nodes get a taint or an annotation.

use kops_model::{
    Role, Standing,
    marks::Mark,
    snapshot::{Group, Instance},
};

use super::action::Action;
use crate::{context::Context, event::Subject};

/// The marks that the group's Nodes should have and do not.
pub(super) fn due<'a>(context: Context<'a>, group: &'a Group) -> Vec<Action> {
    let plan = context.plan;
    let will_evict_pods = group.role() == Role::Node
        && !plan.only_taints(group.name())
        && context.remaining(group).any(|instance| instance.standing != Standing::Warm);
    let mark_for = |instance: &Instance| {
        let (node, state) = (instance.node.as_ref()?, context.state.instance(&instance.id));
        if matches!(instance.standing, Standing::Warm | Standing::Leaving) || state.phase.is_being_removed() {
            return None;
        }
        let subject = || Subject::new(group, instance);
        if plan.is_selected(instance) {
            let needs_taint = !state.node_is_prepared && !node.unschedulable && !node.has_mark(Mark::Taint);
            return needs_taint.then(|| Action::Taint(subject()));
        }
        // We never give these marks to an instance that is not selected.
        let has_old_marks = || node.marks().iter().any(|mark| *mark != Mark::NoScaleDown);
        if plan.cloud.reuses_names
            && context.is_replacement(instance)
            && !state.inherited_marks_removed
            && !plan.record.rejects(&instance.id)
            && has_old_marks()
        {
            return Some(Action::RemoveInheritedMarks(subject()));
        }
        // A new node is empty until a drain fills it, so cluster-autoscaler would take it for unneeded.
        let is_new = !plan.initial_instances.contains(&instance.id) || context.is_recently_launched(instance);
        let needs_annotation =
            is_new && will_evict_pods && !state.node_is_prepared && !node.has_mark(Mark::NoScaleDown);
        needs_annotation.then(|| Action::DisableScaleDown(subject()))
    };
    group.instances.iter().filter_map(mark_for).collect()
}
