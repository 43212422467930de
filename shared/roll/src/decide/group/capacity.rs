//! Whether a group has enough ready nodes to spare one.

use kops_model::snapshot::Instance;

use super::GroupRoll;
use crate::{
    decide::queue::Availability,
    state::Replacements,
    wait::{WaitFor, WaitKind},
};

/// Which of the selected nodes count as capacity, as long as their drain has not begun.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OldNodes {
    CountIfHealthy,
    /// Degraded ones count too. Otherwise a roll could never replace nodes that are all degraded by
    /// something which only the new image fixes.
    CountIfSchedulable,
}

impl GroupRoll<'_> {
    /// The fewest ready, schedulable nodes that we may leave the group with.
    pub(super) fn min_available(&self) -> usize {
        self.group.desired().saturating_sub(self.limits.max_unavailable)
    }

    /// Checks that the group can do without one more instance that has this `availability`.
    pub(super) fn check_group_can_spare(&self, availability: Availability) -> Result<(), WaitFor> {
        // An unschedulable instance adds nothing to capacity, so the count below would let all of them go
        // at once. A group without a pool has no desired size to count against. In both cases, and while
        // there is no canary, we wait for the previous replacement instead.
        if !availability.is_schedulable() || self.group.pool.is_none() || self.awaits_canary {
            self.check_replacements_ready()?;
        }
        if availability.is_schedulable() && self.min_available() > 0 {
            let old_nodes = if availability == Availability::Degraded {
                OldNodes::CountIfSchedulable
            } else {
                OldNodes::CountIfHealthy
            };
            // The instance is itself among those counted, so one more than the minimum is needed.
            self.check_capacity(self.min_available() + 1, old_nodes)?;
        }
        Ok(())
    }

    /// Checks that at least `needed` of the group's nodes can run pods.
    pub(super) fn check_capacity(&self, needed: usize, old_nodes: OldNodes) -> Result<(), WaitFor> {
        let (context, group) = (self.context, self.group);
        let counts = |instance: &Instance| {
            let availability = Availability::of(context, group, instance);
            if !context.plan.is_selected(instance) {
                return availability == Availability::Healthy && context.can_take_over(group, instance);
            }
            let is_enough = match old_nodes {
                OldNodes::CountIfHealthy => availability == Availability::Healthy,
                OldNodes::CountIfSchedulable => availability.is_schedulable(),
            };
            is_enough && !context.phase(instance).is_being_removed()
        };
        if self.skip_health_checks || group.instances.iter().filter(|it| counts(it)).count() >= needed {
            return Ok(());
        }
        // The check has failed. What follows only finds the best way to say why.
        if context.is_at_desired_size(group) {
            let lacking =
                context.members(group).filter(|it| !counts(it) && !context.phase(it).is_being_removed());
            WaitFor::check_none(lacking.map(|instance| self.why_not_capacity(instance)))?;
        }
        Err(context.wait_for_launch(group))
    }

    fn why_not_capacity(&self, instance: &Instance) -> WaitFor {
        let context = self.context;
        if let Err(reason) = context.check_can_take_over(self.group, instance) {
            return reason;
        }
        let why = match context.plan.blocking_taint(context.snapshot, self.group, instance) {
            Some(taint) => format!("cannot take pods because of its taint {taint}"),
            None => "is cordoned or being removed".into(),
        };
        WaitFor::new(WaitKind::Boot, format!("{}, which {why}", instance.id))
    }

    /// Checks that every instance which has left the group so far has a ready replacement.
    pub(super) fn check_replacements_ready(&self) -> Result<(), WaitFor> {
        if self.skip_health_checks {
            return Ok(());
        }
        match &self.state.replacements {
            Replacements::Launching => Err(self.context.wait_for_launch(self.group)),
            Replacements::Launched { unready } => {
                let awaited = self.group.instances.iter().filter(|instance| unready.contains(&instance.id));
                WaitFor::check_none(
                    awaited.filter_map(|it| self.context.check_can_take_over(self.group, it).err()),
                )
            }
        }
    }

    /// Fails if a replacement that was ready no longer is, and the group is below its minimum without it.
    /// Drains that began with a surge then pause, so that their nodes can be put back. Drains without a surge
    /// never relied on a replacement, and go on. So do all with `--fail-on-validate-error=false`.
    pub(super) fn check_replacements_still_ready(&self) -> Result<(), WaitFor> {
        let (context, group) = (self.context, self.group);
        if !context.plan.policy.fail_on_validate_error
            || context.state.drains().next().is_none()
            || self.check_capacity(self.min_available(), OldNodes::CountIfSchedulable).is_ok()
        {
            return Ok(());
        }
        if !context.is_at_desired_size(group) {
            return Err(context.wait_for_launch(group));
        }
        let mut replacements = context.members(group).filter(|instance| context.is_replacement(instance));
        replacements.try_for_each(|instance| context.check_can_take_over(group, instance))
    }
}
