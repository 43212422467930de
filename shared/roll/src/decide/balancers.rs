//! What a roll must leave in each load balancer.

use std::collections::BTreeSet;

use kops_model::{
    Group, Instance, InstanceId, Role, Standing, Unseen,
    fleet::{Balancer, Target, TargetState},
};

use super::{Scene, WaitKind, scene::Hold};
use crate::{
    blocker::Kind,
    event::Subject,
    memory::{CLOUD_LAG, TargetPhase},
    plan::is_lone_api_server,
    record::HealthyTargets,
};

/// A detached instance to put back into a load balancer.
pub(crate) struct Reregistration {
    pub(crate) subject: Subject,
    pub(crate) balancer: Balancer,
    pub(crate) targets: Vec<Target>,
}

fn healthy(targets: &[Target]) -> BTreeSet<&InstanceId> {
    targets.iter().filter(|target| target.state == TargetState::Healthy).map(|target| &target.id).collect()
}

impl<'a> Scene<'a> {
    /// Whether the group's instances are taken out of their load balancers before they are drained.
    pub(super) fn deregisters(&self, group: &Group) -> bool {
        !self.plan.policy.cloud_only
            && group.role() != Role::Bastion
            && !is_lone_api_server(self.snapshot, group)
    }

    /// The group's load balancers, less those that we may not read and were told to do without.
    pub(super) fn balancers(self, group: &'a Group) -> impl Iterator<Item = &'a Balancer> {
        group.balancers().iter().filter(move |balancer| !self.memory.denied_balancers.contains(balancer))
    }

    fn usual_targets(&self, balancer: &Balancer) -> HealthyTargets {
        self.memory.healthy_targets.get(&balancer.to_string()).copied().unwrap_or(HealthyTargets::All)
    }

    /// A load balancer in which all the group's nodes should be healthy, and `instance` is not.
    pub(super) fn balancer_that_rejects(
        &self,
        group: &'a Group,
        instance: &Instance,
    ) -> Option<&'a Balancer> {
        if !self.memory.is_active(group.name()) {
            return None;
        }
        self.balancers(group).find(|balancer| {
            self.usual_targets(balancer) == HealthyTargets::All && !self.is_healthy_in(balancer, instance)
        })
    }

    fn is_healthy_in(&self, balancer: &Balancer, instance: &Instance) -> bool {
        let is_it = |target: &Target| target.id == instance.id && target.state == TargetState::Healthy;
        self.snapshot.targets_of(balancer).is_ok_and(|targets| targets.iter().any(is_it))
    }

    /// Whether it serves traffic from any of its group's load balancers.
    pub(super) fn is_healthy_target(&self, group: &Group, instance: &Instance) -> bool {
        group.balancers().iter().any(|balancer| self.is_healthy_in(balancer, instance))
    }

    /// Why `instance` may not leave its load balancers, as it does when it is detached or drained.
    pub(super) fn balancer_hold(&self, group: &'a Group, instance: &Instance) -> Option<Hold> {
        self.balancers(group).find_map(|balancer| self.hold_in(balancer, group, instance))
    }

    fn hold_in(&self, balancer: &Balancer, group: &Group, instance: &Instance) -> Option<Hold> {
        if !self.deregisters(group) || self.plan.policy.ignores(Kind::LastTarget) {
            return None;
        }
        let hold = |message| Some((WaitKind::LoadBalancer, message));
        let mut others = match self.snapshot.targets_of(balancer) {
            Ok(targets) => healthy(targets),
            Err(Unseen) => return hold(format!("a reading of {balancer}")),
        };
        // One that was just put back may have become healthy since the reading.
        let phase = self.memory.registration(&instance.id, balancer).phase;
        if !others.remove(&instance.id) && !matches!(phase, TargetPhase::Registering(_)) {
            return None;
        }
        let attached: Vec<_> =
            self.snapshot.groups.iter().filter(|g| g.balancers().contains(balancer)).collect();
        for other in attached.iter().flat_map(|group| &group.instances) {
            if self.is_leaving(other, balancer) {
                others.remove(&other.id);
            }
        }
        if others.is_empty() {
            return hold(format!("{balancer} to have a healthy target besides {}", instance.id));
        }
        let healthy_in = |group: &Group| group.instances.iter().filter(|i| others.contains(&i.id)).count();
        let lacking = match self.usual_targets(balancer) {
            // What a group lacks before the roll has come to it is not our doing.
            HealthyTargets::All => (attached.iter().filter(|group| self.may_have_changed(group)))
                .map(|group| group.target().saturating_sub(healthy_in(group)))
                .sum(),
            // The pods that answer the health check move freely between the groups.
            HealthyTargets::Only(count) => {
                let usual = count.min(attached.iter().map(|group| group.target()).sum());
                usual.saturating_sub(attached.iter().map(|group| healthy_in(group)).sum())
            }
        };
        let allowed = self.plan.group(group.name()).map_or(0, |plan| plan.limits.max_unavailable).max(1);
        let waived = self.memory.groups.get(group.name()).is_some_and(|memory| memory.waived);
        if lacking > allowed && !waived {
            let id = &instance.id;
            return hold(format!(
                "{balancer} to have more healthy targets (without {id} it would lack {lacking})"
            ));
        }
        None
    }

    fn may_have_changed(&self, group: &Group) -> bool {
        self.memory.groups.contains_key(group.name())
            || self.plan.is_resumed && self.plan.record.groups.contains(group.name())
    }

    /// Whether `instance` is on its way out of `balancer`, however healthy a stale reading shows it.
    fn is_leaving(&self, instance: &Instance, balancer: &Balancer) -> bool {
        if self.is_going(instance) || instance.standing == Standing::Leaving {
            return true;
        }
        if !self.memory.tagged.contains(&instance.id) {
            return false;
        }
        match self.memory.registration(&instance.id, balancer).phase {
            TargetPhase::Back => false,
            // If it still shows after its pool has stopped listing it, an earlier run has put it back.
            TargetPhase::Untouched => {
                let is_listed_by_pool = !instance.lifecycle.is_empty();
                is_listed_by_pool || self.just_began()
            }
            TargetPhase::Detaching
            | TargetPhase::Deregistering
            | TargetPhase::Out
            | TargetPhase::Registering(_) => true,
        }
    }

    /// Whether this run began so recently that an earlier run's last writes may not show yet.
    pub(super) fn just_began(&self) -> bool {
        self.memory.began.is_none_or(|began| self.now < began + CLOUD_LAG)
    }

    /// The group's detached instances that can fill the load balancers which keep `next` from being detached.
    pub(super) fn reregistrations(&self, group: &'a Group, next: &Instance) -> Vec<Reregistration> {
        let mut found = Vec::new();
        for balancer in self.balancers(group).filter(|balancer| self.hold_in(balancer, group, next).is_some())
        {
            let Ok(peers) = self.snapshot.targets_of(balancer) else { continue };
            for instance in
                self.targets(group).filter(|i| self.memory.detached.contains(&i.id) && !self.is_going(i))
            {
                let registration = self.memory.registration(&instance.id, balancer);
                if registration.phase == TargetPhase::Out
                    && !registration.never_was_in()
                    && self.is_healthy(instance)
                {
                    let targets = registration.targets_to_restore(&instance.id, peers);
                    found.push(Reregistration {
                        subject: Subject::of(group, instance),
                        balancer: balancer.clone(),
                        targets,
                    });
                }
            }
        }
        found
    }
}
