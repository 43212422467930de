//! Takes a cordoned instance out of its load balancers.

use std::time::Duration;

use kops_model::cloud::{Backend, BackendState, Balancer};

use super::DrainStep;
use crate::{
    decide::action::Action,
    state::{GivenUp, RegistrationPhase},
    wait::{Wait, WaitFor, WaitKind},
};

/// How long a deregistration may take to show before we ask for it again.
const DEREGISTER_AGAIN_AFTER: Duration = Duration::from_secs(30);
/// The clouds let a load balancer drain connections for an hour at most.
const CONNECTION_DRAINING_TIMEOUT: Duration = Duration::from_mins(65);

/// Where the instance is in one load balancer.
enum Presence {
    /// It gets new connections on these backends.
    Registered(Vec<Backend>),
    /// It is deregistered, and its open connections are still being served.
    Draining,
    /// There is no reading that we can trust.
    Unknown,
    Gone,
}

impl DrainStep<'_> {
    /// The request that takes the instance out of the next load balancer, if one is needed.
    pub(super) fn next_deregistration(&self) -> Result<Option<Action>, Wait> {
        for balancer in self.balancers_to_leave() {
            let Presence::Registered(backends) = self.presence(balancer) else { continue };
            match self.drain.deregistered.get(balancer) {
                Some(at) if self.context.now < *at + DEREGISTER_AGAIN_AFTER => continue,
                Some(_) => {}
                // This was checked before the cordon too, but that may have been in an earlier run.
                None => (self.context.check_may_leave_balancers(self.group, self.instance))
                    .map_err(|reason| self.health_wait(reason))?,
            }
            return Ok(Some(Action::Deregister(self.subject(), balancer.clone(), backends)));
        }
        Ok(None)
    }

    pub(super) fn check_out_of_balancers(&self) -> Result<(), Wait> {
        for balancer in self.balancers_to_leave() {
            let timeout = match self.presence(balancer) {
                Presence::Gone => continue,
                Presence::Draining => CONNECTION_DRAINING_TIMEOUT,
                Presence::Registered(_) | Presence::Unknown => self.context.plan.policy.outage_timeout(),
            };
            let reason = WaitFor::new(WaitKind::LoadBalancer, format!("{balancer} to let go of it"));
            return Err(self.wait(reason, Some(timeout)));
        }
        Ok(())
    }

    fn balancers_to_leave(&self) -> Vec<&Balancer> {
        if !self.context.deregisters(self.group) || self.drain.gave_up(&GivenUp::Balancers) {
            return Vec::new();
        }
        self.context.balancers(self.group).collect()
    }

    fn presence(&self, balancer: &Balancer) -> Presence {
        let Ok(all) = self.context.snapshot.backends_of(balancer) else { return Presence::Unknown };
        let own = all.iter().filter(|it| it.id == self.instance.id && it.state != BackendState::Unused);
        let (draining, registered): (Vec<_>, Vec<_>) =
            own.cloned().partition(|it| it.state == BackendState::Draining);
        if !registered.is_empty() {
            Presence::Registered(registered)
        } else if self.may_be_registered_unseen(balancer) {
            Presence::Unknown
        } else if !draining.is_empty() {
            Presence::Draining
        } else {
            Presence::Gone
        }
    }

    /// Whether we, or the cleanup of the last run, may have put the instance back too recently for that to show.
    fn may_be_registered_unseen(&self, balancer: &Balancer) -> bool {
        let context = self.context;
        let registration = context.state.registration(&self.instance.id, balancer);
        let we_saw_it_leave = registration.was_seen() && self.drain.deregistered.contains_key(balancer);
        matches!(registration.phase, RegistrationPhase::Registering(_))
            || context.plan.is_resumed && context.run_just_began() && !we_saw_it_leave
    }
}
