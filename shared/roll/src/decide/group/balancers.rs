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
use crate::{
    blocker::Kind,
    decide::action::Action,
    event::Subject,
    wait::{WaitFor, WaitKind},
};

impl<'a> GroupRoll<'a> {
    /// Takes one waiting instance out of one load balancer, if any has a target to spare.
    pub(super) fn next_early_deregistration(&self) -> Option<Action> {
        let (context, group) = (self.context, self.group);
        if !self.is_wide_surge() || self.limits.max_surge < 2 || context.state.balancers.cannot_register {
            return None;
        }
        let action = context.balancers(group).find_map(|balancer| {
            let serving = context.serving_in(balancer, group)?;
            let proven =
                serving.iter().filter(|it| context.plan.is_selected(it) || context.can_take_over(group, it));
            if proven.count() <= group.desired().max(1) {
                return None;
            }
            // One that we had to put back stays, so that a flapping replacement cannot keep this going.
            let instance = serving.into_iter().find(|it| {
                self.awaits_its_drain(it)
                    && context.may_go_on_with(it)
                    && !context.state.registration(&it.id, balancer).left_early
            })?;
            let backends = context.snapshot.backends_of(balancer).ok()?.iter();
            let own = backends.filter(|it| it.id == instance.id && it.state != BackendState::Unused);
            Some(Action::DeregisterEarly(
                Subject::new(group, instance),
                balancer.clone(),
                own.cloned().collect(),
            ))
        });
        action.filter(|_| self.state.has_drained && context.new_nodes_are_tested(group))
    }

    /// Whether `balancer` has lost more targets than the roll may take, so that it needs the waiting ones back.
    pub(super) fn needs_old_targets_back(&self, balancer: &Balancer) -> bool {
        let fewest = self.group.desired().saturating_sub(self.context.allowed_missing_backends(self.group));
        self.is_wide_surge()
            && self.context.serving_in(balancer, self.group).is_some_and(|serving| serving.len() < fewest)
    }

    /// An instance that is out of a load balancer is not given up while that needs it back.
    pub(super) fn check_is_not_needed_back(&self, instance: &Instance) -> Result<(), WaitFor> {
        let context = self.context;
        if self.skip_health_checks || context.plan.policy.ignores(Kind::LastTarget) {
            return Ok(());
        }
        let needs_it = |balancer: &&Balancer| {
            self.could_serve(instance, balancer) && self.needs_old_targets_back(balancer)
        };
        WaitFor::check_none(context.balancers(self.group).filter(needs_it).map(|balancer| {
            WaitFor::new(WaitKind::LoadBalancer, format!("{balancer} to have more healthy targets"))
        }))
    }

    /// Whether `instance` is detached and well, and belongs in `balancer` until its drain.
    pub(super) fn could_serve(&self, instance: &Instance, balancer: &Balancer) -> bool {
        let state = self.context.state;
        self.awaits_its_drain(instance)
            && state.is_healthy(&instance.id)
            && !state.registration(&instance.id, balancer).was_out_before_roll()
    }

    /// A rerun may have narrower limits than the run that detached the instances.
    fn is_wide_surge(&self) -> bool {
        let (context, group) = (self.context, self.group);
        let is_planned = context.plan.group(group.name()).is_some_and(|planned| planned.limits.max_surge > 1);
        group.role() == Role::Node
            && context.deregisters(group)
            && context.plan.surge_detaches()
            && (is_planned || context.remaining(group).filter(|it| self.awaits_its_drain(it)).count() > 1)
    }

    /// Whether `instance` is detached, and its drain has not begun.
    fn awaits_its_drain(&self, instance: &Instance) -> bool {
        let context = self.context;
        context.plan.is_selected(instance)
            && context.surge_has_started(instance)
            && !context.phase(instance).is_being_removed()
    }
}
