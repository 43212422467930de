//! Lets the old instances of a wide surge wait out their deregistration delay together.
//!
//! A detached instance leaves a load balancer ahead of its drain once that has enough targets without it. It
//! is not cordoned, so its drain begins in its turn and after every check. The cleanup of any run puts
//! detached instances back, so none of this is stored.

use kops_model::{
    Role,
    cloud::{BackendState, Balancer},
    snapshot::Instance,
};

use super::GroupRoll;
use crate::{decide::action::Action, event::Subject};

impl<'a> GroupRoll<'a> {
    /// Takes one waiting instance out of one load balancer, if any has a target to spare.
    pub(super) fn next_early_deregistration(&self) -> Option<Action> {
        let (context, group) = (self.context, self.group);
        // The first drain tests the new nodes. Until it has ended, they do not get all the traffic.
        let trusts_new_nodes = self.state.has_drained && context.check_no_failure_on_new_nodes().is_ok();
        if !self.is_wide_surge()
            || self.limits.max_surge < 2
            || !trusts_new_nodes
            || context.state.balancers.cannot_register
        {
            return None;
        }
        context.balancers(group).find_map(|balancer| {
            let serving = context.serving_in(balancer, group)?;
            let proven =
                serving.iter().filter(|it| context.plan.is_selected(it) || context.can_take_over(group, it));
            if proven.count() <= group.desired() {
                return None;
            }
            // One that we had to put back stays, so that a flapping replacement cannot keep this going.
            let instance = serving.into_iter().find(|it| {
                self.awaits_its_drain(it) && !context.state.registration(&it.id, balancer).left_early
            })?;
            let backends = context.snapshot.backends_of(balancer).ok()?.iter();
            let own = backends.filter(|it| it.id == instance.id && it.state != BackendState::Unused);
            Some(Action::DeregisterEarly(
                Subject::new(group, instance),
                balancer.clone(),
                own.cloned().collect(),
            ))
        })
    }

    /// Whether `balancer` has lost more targets than the roll may take, so that it needs the waiting ones back.
    pub(super) fn needs_old_targets_back(&self, balancer: &Balancer) -> bool {
        let fewest = self.group.desired().saturating_sub(self.context.allowed_missing_backends(self.group));
        self.is_wide_surge()
            && self.state.has_drained
            && self.context.serving_in(balancer, self.group).is_some_and(|serving| serving.len() < fewest)
    }

    fn is_wide_surge(&self) -> bool {
        let (context, group) = (self.context, self.group);
        group.role() == Role::Node
            && context.deregisters(group)
            && context.plan.surge_detaches()
            && context.plan.group(group.name()).is_some_and(|planned| planned.limits.max_surge > 1)
    }

    /// Whether `instance` is detached, and its drain has not begun.
    pub(super) fn awaits_its_drain(&self, instance: &Instance) -> bool {
        let context = self.context;
        context.plan.is_selected(instance)
            && context.surge_has_started(instance)
            && !context.phase(instance).is_being_removed()
    }
}
