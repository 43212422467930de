//! When a group's check runs, and how its soak leads to the termination of the instances that were kept.

use kops_model::duration;

use super::GroupRoll;
use crate::{
    decide::action::Action,
    event::Subject,
    state::{Checked, Ending},
    wait::{WaitFor, WaitKind},
};

impl GroupRoll<'_> {
    /// Whether `--check` must pass before another instance goes. A rerun begins with it if the group has
    /// new nodes already, since it may be what stopped the last run.
    pub(super) fn check_is_due(&self) -> bool {
        let context = self.context;
        let has_earlier_replacement = || {
            let mut replacements = self.group.instances.iter().filter(|it| context.is_replacement(it));
            context.plan.is_resumed && replacements.any(|it| context.plan.initial_instances.contains(&it.id))
        };
        context.plan.steering.check
            && match self.state.checked {
                Checked::Never => self.state.has_drained || has_earlier_replacement(),
                Checked::BeforeAnyDrain => self.state.has_drained,
                Checked::AfterDrain => false,
            }
    }

    pub(super) fn run_check(&self) -> Action {
        Action::RunCheck { group: self.group.name().clone(), after_drain: self.state.has_drained }
    }

    /// Whether the clock of its soak is running.
    pub(super) fn is_soaking(&self) -> bool {
        !self.is_stopping() && self.state.soak.as_ref().is_some_and(|soak| soak.is_counting())
    }

    /// After a stop, the kept instances stay. Whoever asked for it may want to go back to them.
    fn is_stopping(&self) -> bool {
        self.context.state.ending == Some(Ending::Stop)
    }

    /// The next step of a soak that is under way. `None` if none is.
    pub(super) fn continue_soak(&self) -> Result<Option<Action>, WaitFor> {
        let context = self.context;
        let (Some(length), Some(soak)) = (context.plan.soak(), &self.state.soak) else { return Ok(None) };
        if soak.has_passed || self.is_stopping() {
            return Ok(None);
        }
        if context.state.is_paused {
            return Err(WaitFor::resume());
        }
        context.check_soaks_well(self.group, soak)?;
        if context.plan.steering.check && soak.check_is_due(length) {
            return Ok(Some(self.run_check()));
        }
        if soak.healthy_for < length {
            return Err(WaitFor::new(
                WaitKind::Margin,
                format!("its soak of {} to end", duration::show(length)),
            ));
        }
        Ok(Some(Action::PassSoak(self.group.name().clone())))
    }

    /// For a group that is otherwise finished: begins its soak, or after that releases a kept instance.
    pub(super) fn begin_or_end_soak(&self) -> Result<Option<Action>, WaitFor> {
        let (context, group) = (self.context, self.group);
        if context.plan.soak().is_none() || self.is_stopping() {
            return Ok(None);
        }
        if self.state.soak.is_none() {
            return Ok(self.needs_soak().then(|| Action::BeginSoak(group.name().clone())));
        }
        let Some(kept) = group.instances.iter().find(|it| context.phase(it).is_kept()) else {
            return Ok(None);
        };
        if context.state.is_paused {
            return Err(WaitFor::resume());
        }
        Ok(Some(Action::Release(Subject::new(group, kept))))
    }

    /// An earlier run may have replaced the group's last instance, and then not lived to see its soak pass.
    fn needs_soak(&self) -> bool {
        let (plan, name) = (self.context.plan, self.group.name());
        let was_rolled_before =
            plan.record.groups.contains(name) && plan.group(name).is_some_and(|it| it.to_replace() == 0);
        let mut selected = plan.group(name).into_iter().flat_map(|planned| planned.selected());
        let has_begun_any = selected.any(|it| self.context.state.instance(&it.id).has_begun);
        has_begun_any || was_rolled_before && !plan.record.steered.soaked.contains(name)
    }
}
