//! Decides when to ask for replacements, on a cloud that launches none by itself.

use std::time::Duration;

use kops_model::{
    Standing,
    cloud::Refill,
    snapshot::{Group, Instance},
};

use crate::{context::Context, plan::lacks_a_machine, wait::WaitFor};

/// How long the instances of a refill get to show in a reading before we ask again.
const REFILL_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// The groups that this roll must refill: those that it rolls, or that an earlier run of it did.
fn own_groups<'a>(context: Context<'a>) -> impl Iterator<Item = &'a Group> {
    let plan = context.plan;
    context.snapshot.groups.iter().filter(move |group| {
        let is_open = plan.group(group.name()).is_some_and(|planned| planned.open);
        plan.cloud.refill == Refill::OnRequest && (is_open || plan.record.groups.contains(group.name()))
    })
}

/// The groups to refill now. This comes before anything else, since a crash may have left a group short.
pub(crate) fn groups_to_refill<'a>(context: Context<'a>) -> impl Iterator<Item = &'a Group> {
    own_groups(context).filter(move |group| {
        // A refill counts the machines that exist, so it would launch nothing for one that is still going.
        let has_machine_going = group.instances.iter().any(|instance| instance.standing == Standing::Leaving);
        let last_refill = context.state.refills.get(group.name());
        let was_just_refilled = last_refill.is_some_and(|at| context.now < *at + REFILL_AGAIN_AFTER);
        lacks_a_machine(group, |_| true) && !has_machine_going && !was_just_refilled
    })
}

/// Fails while `group` is waiting for a refill, even if a stale reading still shows what we terminated.
pub(super) fn check_is_refilled<'a>(context: Context<'a>, group: &'a Group) -> Result<(), WaitFor> {
    let is_there = |instance: &Instance| !context.phase(instance).termination_was_requested();
    if context.plan.cloud.refill == Refill::OnRequest && lacks_a_machine(group, is_there) {
        return Err(context.wait_for_launch(group));
    }
    Ok(())
}

/// Keeps a run from ending while a group is short, since nobody else would refill it.
pub(super) fn check_no_group_is_short(context: Context) -> Result<(), WaitFor> {
    own_groups(context).try_for_each(|group| check_is_refilled(context, group))
}
