//! Launches replacements before the old instances are drained, up to `maxSurge` of them.
//!
//! A surge takes two actions. The instance is first marked, so that a crash cannot leave an extra instance
//! that no later run knows of. Then the cloud is asked for the replacement.

use kops_model::{
    Standing,
    cloud::{Backend, Balancer},
    snapshot::Instance,
};

use super::GroupRoll;
use crate::{
    decide::{
        action::Action,
        queue::{self, Candidate},
    },
    event::Subject,
    state::RegistrationPhase,
    wait::{WaitFor, WaitKind},
};

/// What the group's surge does next.
pub(super) enum SurgeStep {
    Take(Action),
    /// `maxSurge` has room for an instance, but that must wait.
    Blocked(WaitFor),
    /// `maxSurge` is used up, or no instance is left that could use it.
    Nothing,
}

/// A detached instance to put back into a load balancer.
pub(crate) struct Reregistration {
    pub(crate) subject: Subject,
    pub(crate) balancer: Balancer,
    pub(crate) backends: Vec<Backend>,
}

impl<'a> GroupRoll<'a> {
    /// Whether `candidate` could use a surge and has none yet.
    pub(super) fn wants_surge(&self, candidate: Candidate) -> bool {
        self.limits.max_surge > 0
            && !candidate.availability.has_no_kubelet()
            && candidate.instance.standing == Standing::InService
            && !self.context.surge_has_started(candidate.instance)
    }

    fn next_to_surge(&self, queue: &[Candidate<'a>]) -> Option<&'a Instance> {
        queue.iter().find(|candidate| self.wants_surge(**candidate)).map(|candidate| candidate.instance)
    }

    pub(super) fn next_surge_step(&self, queue: &[Candidate<'a>]) -> SurgeStep {
        match self.continue_surge() {
            SurgeStep::Nothing => self.begin_surge(queue),
            step => step,
        }
    }

    /// Marks the next instance, if `maxSurge` has room.
    fn begin_surge(&self, queue: &[Candidate<'a>]) -> SurgeStep {
        let (context, group) = (self.context, self.group);
        let surging =
            context.remaining(group).filter(|instance| context.holds_surge_slot(group, instance)).count();
        if surging >= self.limits.max_surge {
            return SurgeStep::Nothing;
        }
        let Some(instance) = self.next_to_surge(queue) else { return SurgeStep::Nothing };
        match self.check_may_mark(instance, surging) {
            Ok(()) => SurgeStep::Take(Action::MarkForSurge(Subject::new(group, instance))),
            Err(reason) => SurgeStep::Blocked(reason),
        }
    }

    fn check_may_mark(&self, instance: &Instance, surging: usize) -> Result<(), WaitFor> {
        let (context, group) = (self.context, self.group);
        if context.is_working(group, instance) {
            context.check_no_failure_on_new_nodes()?;
        }
        // The replacements for a surge that is under way are not ready yet, and a wide surge does not wait for them.
        if surging == 0 {
            self.check_replacements_ready()?;
        }
        if context.plan.surge_detaches() {
            context.check_may_leave_balancers(group, instance)?;
        }
        Ok(())
    }

    /// Asks for the replacement of an instance that is marked.
    pub(super) fn continue_surge(&self) -> SurgeStep {
        let (context, group) = (self.context, self.group);
        let marked = context.remaining(group).find(|instance| {
            context.surge_awaits_start(group, instance) && !context.phase(instance).is_being_removed()
        });
        let Some(instance) = marked else { return SurgeStep::Nothing };
        match self.check_may_start(instance) {
            Ok(()) => SurgeStep::Take(Action::StartSurge(Subject::new(group, instance))),
            Err(reason) => SurgeStep::Blocked(reason),
        }
    }

    fn check_may_start(&self, instance: &Instance) -> Result<(), WaitFor> {
        // Growing a pool disturbs nothing, and the mark is saved in the Lease before any action is taken.
        if !self.context.plan.surge_detaches() {
            return Ok(());
        }
        // A detached instance can be found only by its mark. If we crashed before the cloud showed that, the
        // next run would not see the instance at all.
        if !instance.is_marked_for_surge() {
            return Err(WaitFor::new(WaitKind::Launch, format!("the tag on {} to show", instance.id)));
        }
        self.context.check_may_leave_balancers(self.group, instance)
    }

    /// A detach takes an instance out of its load balancers, and those can usually spare only one. So that
    /// a wide surge can go on, we put the detached instances back. We do the same if replacements fail there.
    pub(in crate::decide) fn reregistrations(&self) -> Vec<Reregistration> {
        let (context, group) = (self.context, self.group);
        if !context.plan.surge_detaches() || context.state.balancers.cannot_register {
            return Vec::new();
        }
        let mut found = Vec::new();
        for balancer in context.balancers(group) {
            let Ok(peers) = context.snapshot.backends_of(balancer) else { continue };
            let (is_short, holds_up_surge) =
                (self.needs_old_targets_back(balancer), self.holds_up_surge(balancer));
            for instance in context.remaining(group).filter(|it| self.could_serve(it, balancer)) {
                let registration = context.state.registration(&instance.id, balancer);
                if (is_short || holds_up_surge && !registration.left_early)
                    && registration.phase == RegistrationPhase::Out
                {
                    found.push(Reregistration {
                        subject: Subject::new(group, instance),
                        balancer: balancer.clone(),
                        backends: registration.backends_to_restore(&instance.id, peers),
                    });
                }
            }
        }
        found
    }

    /// Whether `maxSurge` has room for another instance, and `balancer` cannot spare it.
    fn holds_up_surge(&self, balancer: &Balancer) -> bool {
        let (context, group) = (self.context, self.group);
        let detached = context.remaining(group).filter(|it| context.surge_has_started(it)).count();
        self.limits.max_surge > detached.max(1)
            && (self.next_to_surge(&queue::candidates(context, group)))
                .is_some_and(|next| context.check_may_leave(balancer, group, next).is_err())
    }
}
