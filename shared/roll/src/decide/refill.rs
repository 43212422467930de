//! Decides when to ask for replacements, on a cloud that launches none by itself.

use std::time::Duration;

use kops_model::{Standing, cloud::Refill, snapshot::Group};

use crate::{context::Context, wait::WaitFor};

/// How long the instances of a refill get to show in a reading before we ask again.
const REFILL_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// The groups that this roll answers for, in this run or an earlier one, and that lack an instance.
fn short_groups<'a>(context: Context<'a>) -> impl Iterator<Item = &'a Group> {
    let plan = context.plan;
    context.snapshot.groups.iter().filter(move |group| {
        plan.cloud.refill == Refill::OnRequest
            && (plan.record.groups.contains(group.name())
                || plan.group(group.name()).is_some_and(|it| it.open))
            && group.attached().count() < group.desired()
    })
}

/// The groups to refill now. This comes before anything else, since a crash may have left the group short.
pub(crate) fn groups_to_refill<'a>(context: Context<'a>) -> impl Iterator<Item = &'a Group> {
    short_groups(context).filter(move |group| {
        // A refill counts the machines that exist, so it would launch nothing for one that is still going.
        let has_machine_going = group.instances.iter().any(|instance| instance.standing == Standing::Leaving);
        let last_refill = context.state.refills.get(group.name());
        !has_machine_going && last_refill.is_none_or(|at| context.now >= *at + REFILL_AGAIN_AFTER)
    })
}

/// Keeps a run from ending while a group is short, since nobody else would refill it.
pub(super) fn check_no_group_is_short(context: Context) -> Result<(), WaitFor> {
    match short_groups(context).next() {
        Some(group) => Err(context.wait_for_launch(group)),
        None => Ok(()),
    }
}
