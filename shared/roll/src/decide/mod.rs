//! Decides what a roll does next. These are plain functions of a reading: no client, clock or `async`.
//!
//! This file picks the groups whose turn it is. In each of them, `group` picks the next instance to surge or
//! to cordon, and `drain` takes each cordoned instance on to its termination.

mod action;
mod drain;
mod group;
mod marks;
mod queue;
mod refill;
mod rollback;

use kops_model::{Role, snapshot::Group};

use self::group::GroupRoll;
pub(crate) use self::{
    action::{Action, Decision},
    group::Reregistration,
    refill::groups_to_refill,
};
#[allow(deprecated, reason = "their released paths")]
pub use crate::compat::{Next, Step, next};
pub use crate::wait::{Wait, WaitKind};
use crate::{context::Context, event::Subject, plan, wait::WaitFor};

/// Returns the actions that may be taken now, and what everything else is waiting for.
///
/// The state must have observed the snapshot. Each action is safe by itself. After one that
/// [needs a consistent read](Action::needs_consistent_read), the others may not be, so decide again.
pub(crate) fn decide(context: Context) -> Decision {
    if context.plan.steering.rollback {
        return rollback::decide(context);
    }
    if let Some(group) = groups_to_refill(context).next() {
        return Decision::act(Action::Refill(group.name().clone()));
    }
    if let Some(subject) = context.state.after_replace.overdue.first() {
        return decide_overdue_hook(context, subject);
    }
    let groups = current_groups(context);
    if groups.is_empty() {
        if context.state.is_paused && context.state.ending.is_none() {
            return Decision::wait(context.health_wait(None, WaitFor::resume()));
        }
        return match check_roll_is_done(context) {
            Ok(()) => Decision::default(),
            Err(reason) => Decision::wait(context.health_wait(None, reason)),
        };
    }
    let mut decision = Decision::default();
    for group in groups {
        match GroupRoll::new(context, group) {
            Some(roll) => roll.add_to(&mut decision),
            None => decision.actions.push(Action::BeginGroup(group.name().clone())),
        }
    }
    decision
}

/// The detached instances that should go back into a load balancer, so that the next surge can start.
pub(crate) fn reregistrations(context: Context) -> Vec<Reregistration> {
    if context.plan.steering.rollback {
        return Vec::new();
    }
    let rolls = current_groups(context).into_iter().filter_map(|group| GroupRoll::new(context, group));
    rolls.flat_map(|roll| roll.reregistrations()).collect()
}

/// An earlier run terminated `subject` and did not get `--after-replace` to pass. The hook runs as soon as
/// the replacement is ready, and nothing else happens until it has passed.
fn decide_overdue_hook(context: Context, subject: &Subject) -> Decision {
    let check_replacements = |group: &'_ Group| {
        if group.attached().count() < group.desired() {
            return Err(WaitFor::new(WaitKind::Launch, format!("the replacement of {subject} to launch")));
        }
        let mut replacements = group.attached().filter(|instance| context.is_replacement(instance));
        replacements.try_for_each(|instance| context.check_can_take_over(group, instance))
    };
    if !context.state.skip_cluster_checks
        && let Some(group) = context.snapshot.group(&subject.group)
        && let Err(reason) = check_replacements(group)
    {
        return Decision::wait(context.health_wait(None, reason));
    }
    Decision::act(Action::ReportReplaced(subject.clone()))
}

/// The last checks, once every group is finished.
fn check_roll_is_done(context: Context) -> Result<(), WaitFor> {
    let (plan, skip_checks) = (context.plan, context.state.skip_cluster_checks);
    if !skip_checks {
        refill::check_no_group_is_short(context)?;
    }
    // An abort that drains nothing has evicted nothing, and should put the nodes back at once.
    if plan.policy.is_abort() && plan.to_replace() == 0 {
        return Ok(());
    }
    if skip_checks {
        return context.check_no_failure_on_new_nodes();
    }
    // `--cloudonly` has waited for each of its own replacements. It is used when other members are dead.
    if plan.rolls_control_plane() && !plan.policy.cloud_only {
        context.check_all_etcd_members()?;
    }
    context.check_no_failure_on_new_nodes()?;
    context.check_workloads_recovered()?;
    context.check_pods_from_dead_nodes_recovered()
}

/// The groups whose turn it is. Roles go in the order of [`Role`]: bastions, then the control plane,
/// then API servers, and workers last. A role begins only when every group of the roles before it is finished.
fn current_groups<'a>(context: Context<'a>) -> Vec<&'a Group> {
    let (plan, state) = (context.plan, context.state);
    let open = || plan.groups.iter().filter(|it| it.open).filter_map(|it| context.snapshot.group(&it.name));
    let mut groups: Vec<_> = open().filter(|group| !state.is_finished(group.name())).collect();
    let mut first_role = groups.iter().map(|group| group.role()).min();
    if state.begins_nothing() {
        // A group that has not begun still gets its turn for what an earlier run left in flight. It does not
        // overtake the instances of an earlier role, even if this run will not replace those.
        groups.retain(|group| {
            state.is_rolling(group.name()) || context.remaining(group).any(|it| context.may_go_on_with(it))
        });
        let is_left = |it: &&Group| !plan.only_taints(it.name()) && context.remaining(it).next().is_some();
        first_role = groups.iter().copied().chain(open().filter(is_left)).map(Group::role).min();
    }
    let Some(role) = first_role else { return groups };
    groups.retain(|group| group.role() == role);

    let has_drain = |group: &Group| group.instances.iter().any(|it| state.drain(&it.id).is_some());
    let has_begun = |group: &Group| state.is_rolling(group.name());
    // In these keys `false` sorts first, so each line names what makes a group go later.
    if role == Role::ControlPlane {
        // Finish the member that is being replaced. Then take one that is down, since no other may go while it is.
        groups.sort_by_key(|group| {
            let awaits_replacement =
                state.groups.get(group.name()).is_some_and(|it| !it.awaiting_replacement.is_empty());
            let is_being_replaced = has_drain(group) || awaits_replacement;
            (!is_being_replaced, context.has_serving_etcd_member(group), !has_begun(group))
        });
    } else {
        // Finish what this run began, then what an earlier run began, before touching another group.
        groups.sort_by_key(|group| {
            let has_instances_left = context.remaining(group).next().is_some();
            (!has_begun(group), !has_drain(group), has_instances_left)
        });
    }
    groups.truncate(plan::groups_at_once(role, &plan.policy));
    groups
}

#[cfg(test)]
mod tests;
