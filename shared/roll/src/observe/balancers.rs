//! Follows the selected instances out of their load balancers, and back in.

use std::{collections::BTreeSet, time::Duration};

use kops_model::{
    Standing,
    cloud::{Backend, BackendState, Balancer},
    duration,
    snapshot::{Group, Instance, Reason, Snapshot},
};
use tokio::time::Instant;

use crate::{
    plan::Plan,
    record::HealthyBackends,
    state::{Registration, RegistrationPhase, RollState},
};

/// How long a registration may take to show before we ask for it again.
const REGISTER_AGAIN_AFTER: Duration = Duration::from_secs(30);

impl RollState {
    pub(super) fn observe_balancers(
        &mut self,
        snapshot: &Snapshot,
        group: &Group,
        plan: &Plan,
        now: Instant,
    ) {
        for balancer in group.balancers() {
            let Ok(backends) = snapshot.backends_of(balancer) else { continue };
            if !self.balancers.usually_healthy.contains_key(&balancer.to_string()) {
                let usual = self.usually_healthy(snapshot, balancer, plan, backends);
                self.balancers.usually_healthy.insert(balancer.to_string(), usual);
            }
            for instance in group.instances.iter().filter(|instance| plan.is_selected(instance)) {
                let roll_may_have_taken_it_out = instance.reasons.contains(&Reason::HalfDrained)
                    || plan.surge_detaches() && instance.is_marked_for_surge();
                let registration = (self.instance_mut(&instance.id).registrations.entry(balancer.clone()))
                    .or_insert_with(|| Registration::new(!roll_may_have_taken_it_out));
                registration.record_ports(&instance.id, backends);
                let is_registered = registration.is_on_all_ports(&instance.id, backends);
                registration.phase = match (registration.phase, is_registered) {
                    (RegistrationPhase::Out | RegistrationPhase::Registering(_), true) => {
                        RegistrationPhase::Back
                    }
                    (phase, true) => phase,
                    (phase @ RegistrationPhase::Registering(at), false)
                        if now < at + REGISTER_AGAIN_AFTER =>
                    {
                        phase
                    }
                    (_, false) => RegistrationPhase::Out,
                };
            }
        }
    }

    /// We expect every node to be healthy in its load balancer, unless that rejects a healthy, old node.
    fn usually_healthy(
        &self,
        snapshot: &Snapshot,
        balancer: &Balancer,
        plan: &Plan,
        backends: &[Backend],
    ) -> HealthyBackends {
        let healthy: BTreeSet<_> = backends
            .iter()
            .filter(|backend| backend.state == BackendState::Healthy)
            .map(|it| &it.id)
            .collect();
        let is_healthy_and_old = |instance: &Instance| {
            let age = instance.launched.map(|at| duration::since(at, snapshot.taken));
            let is_old = !plan.launched_during_roll(instance) && age > Some(plan.policy.validation_timeout);
            instance.standing == Standing::InService
                && (plan.is_selected(instance) || is_old)
                && !self.surge(&instance.id).is_reserved()
                && self.is_healthy(&instance.id)
                && instance.node.as_ref().is_none_or(|node| !node.unschedulable)
        };
        let groups = snapshot.groups.iter().filter(|group| group.balancers().contains(balancer));
        let members: Vec<_> = groups.flat_map(Group::attached).collect();
        if members.iter().any(|instance| is_healthy_and_old(instance) && !healthy.contains(&instance.id)) {
            HealthyBackends::Only(members.iter().filter(|instance| healthy.contains(&instance.id)).count())
        } else {
            HealthyBackends::All
        }
    }
}
