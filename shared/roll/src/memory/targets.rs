//! What a run remembers of the selected instances' places in their load balancers.

use std::{collections::BTreeSet, time::Duration};

use kops_model::{
    Group, Instance, InstanceId, Reason, Snapshot, Standing, duration,
    fleet::{Balancer, Target, TargetState},
};
use tokio::time::Instant;

use super::{Health, Memory};
use crate::{Plan, record::HealthyTargets};

/// How long a registration may take to show before we ask for it again.
const REGISTER_AGAIN: Duration = Duration::from_secs(30);

/// One instance in one load balancer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Registration {
    /// Every port that we have seen it registered on.
    ports: BTreeSet<Option<u16>>,
    /// Whether we first looked for it before any roll had detached or drained the instance.
    seen_before_any_change: bool,
    pub(crate) phase: TargetPhase,
}

/// What we know of a registration beyond the latest reading, which may be stale.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum TargetPhase {
    /// This run has done nothing to it.
    #[default]
    Untouched,
    /// We have detached the instance. The cloud deregisters it a little later, and that has not shown yet.
    Detaching,
    /// We have deregistered it, and that has not shown yet.
    Deregistering,
    /// It is draining, or is not registered.
    Out,
    /// We registered it again at this time, and that has not shown yet.
    Registering(Instant),
    /// It was out, and is registered again.
    Back,
}

impl Registration {
    /// Whether we have seen the instance in the load balancer at all.
    pub(crate) fn was_seen(&self) -> bool {
        !self.ports.is_empty()
    }

    /// Whether it was out before the roll touched it, so that it is not ours to put in.
    pub(crate) fn never_was_in(&self) -> bool {
        self.seen_before_any_change && !self.was_seen()
    }

    /// Whether `targets` have the instance on every port that it had, and not draining.
    pub(crate) fn is_on_all_ports(&self, id: &InstanceId, targets: &[Target]) -> bool {
        let registered = |port: &Option<u16>| {
            targets.iter().any(|t| t.id == *id && t.port == *port && t.state != TargetState::Draining)
        };
        self.was_seen() && self.ports.iter().all(registered)
    }

    pub(crate) fn note_ports(&mut self, id: &InstanceId, targets: &[Target]) {
        self.ports.extend(targets.iter().filter(|target| target.id == *id).map(|target| target.port));
    }

    /// The targets that put the instance back. If it left before this run began, it gets the ports that
    /// all the others in `peers` have, or else the load balancer's own.
    pub(crate) fn targets_to_restore(&self, id: &InstanceId, peers: &[Target]) -> Vec<Target> {
        let mut ports = self.ports.clone();
        if ports.is_empty() {
            let everyone_has = |port: &Option<u16>| {
                peers.iter().all(|t| peers.iter().any(|u| u.id == t.id && u.port == *port))
            };
            let seen: BTreeSet<_> = peers.iter().map(|target| target.port).collect();
            ports = seen.into_iter().filter(everyone_has).collect();
        }
        if ports.is_empty() {
            ports.insert(None);
        }
        ports.into_iter().map(|port| Target { id: id.clone(), port, state: TargetState::Unhealthy }).collect()
    }
}

impl Memory {
    pub(crate) fn registration(&self, id: &InstanceId, balancer: &Balancer) -> Registration {
        self.registrations.get(&(id.clone(), balancer.clone())).cloned().unwrap_or_default()
    }

    pub(crate) fn set_target_phase(&mut self, id: &InstanceId, balancer: &Balancer, phase: TargetPhase) {
        self.registrations.entry((id.clone(), balancer.clone())).or_default().phase = phase;
    }

    pub(super) fn observe_targets(&mut self, snapshot: &Snapshot, group: &Group, plan: &Plan, now: Instant) {
        for balancer in group.balancers() {
            let Ok(targets) = snapshot.targets_of(balancer) else { continue };
            if !self.healthy_targets.contains_key(&balancer.to_string()) {
                let usual = self.usual_healthy_targets(snapshot, balancer, plan, targets);
                self.healthy_targets.insert(balancer.to_string(), usual);
            }
            for instance in group.instances.iter().filter(|instance| plan.targets.contains(&instance.id)) {
                let own =
                    self.registrations.entry((instance.id.clone(), balancer.clone())).or_insert_with(|| {
                        let drained = instance.reasons.contains(&Reason::HalfDrained);
                        let untouched = !drained && !instance.reasons.contains(&Reason::Detached);
                        Registration { seen_before_any_change: untouched, ..Registration::default() }
                    });
                own.note_ports(&instance.id, targets);
                own.phase = match (own.phase, own.is_on_all_ports(&instance.id, targets)) {
                    (TargetPhase::Out | TargetPhase::Registering(_), true) => TargetPhase::Back,
                    (phase, true) => phase,
                    (TargetPhase::Registering(at), false) if now < at + REGISTER_AGAIN => own.phase,
                    (_, false) => TargetPhase::Out,
                };
            }
        }
    }

    /// A load balancer is meant to have every node of its groups, unless it rejects a good, old one.
    fn usual_healthy_targets(
        &self,
        snapshot: &Snapshot,
        balancer: &Balancer,
        plan: &Plan,
        targets: &[Target],
    ) -> HealthyTargets {
        let healthy: BTreeSet<_> = targets
            .iter()
            .filter(|target| target.state == TargetState::Healthy)
            .map(|target| &target.id)
            .collect();
        let is_good_and_old = |instance: &Instance| {
            let age = instance.launched.map(|at| duration::since(at, snapshot.taken));
            let settled = !plan.launched(instance) && age > Some(plan.policy.validation_timeout);
            instance.standing == Standing::InService
                && (plan.targets.contains(&instance.id) || settled)
                && !self.tagged.contains(&instance.id)
                && matches!(self.health.get(&instance.id), Some(Health::Since(_)))
                && instance.node.as_ref().is_none_or(|node| !node.unschedulable)
        };
        let groups = snapshot.groups.iter().filter(|group| group.balancers().contains(balancer));
        let members: Vec<_> = groups.flat_map(Group::attached).collect();
        if members.iter().any(|instance| is_good_and_old(instance) && !healthy.contains(&instance.id)) {
            HealthyTargets::Only(members.iter().filter(|instance| healthy.contains(&instance.id)).count())
        } else {
            HealthyTargets::All
        }
    }
}
