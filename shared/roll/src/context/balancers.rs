//! Whether the load balancers have enough healthy backends for the roll to go on.

use std::collections::BTreeSet;

use kops_model::{
    InstanceId, Role, Standing,
    cloud::{Backend, BackendState, Balancer, Membership},
    snapshot::{Group, Instance},
};

use super::Context;
use crate::{
    blocker::Kind,
    plan::has_only_api_server,
    record::HealthyBackends,
    state::RegistrationPhase,
    wait::{WaitFor, WaitKind},
};

impl<'a> Context<'a> {
    /// Whether the group's instances are taken out of their load balancers before they are drained.
    pub(crate) fn deregisters(&self, group: &Group) -> bool {
        !self.plan.policy.cloud_only
            && group.role() != Role::Bastion
            && !has_only_api_server(self.snapshot, group)
    }

    /// The group's load balancers, except those that we may not read and were told to go on without.
    pub(crate) fn balancers(self, group: &'a Group) -> impl Iterator<Item = &'a Balancer> {
        group.balancers().iter().filter(move |balancer| !self.state.balancers.unreadable.contains(balancer))
    }

    fn usually_healthy(&self, balancer: &Balancer) -> HealthyBackends {
        let usual = self.state.balancers.usually_healthy.get(&balancer.to_string());
        usual.copied().unwrap_or(HealthyBackends::All)
    }

    fn is_healthy_in(&self, balancer: &Balancer, instance: &Instance) -> bool {
        let is_it = |backend: &Backend| backend.id == instance.id && backend.state == BackendState::Healthy;
        self.snapshot.backends_of(balancer).is_ok_and(|backends| backends.iter().any(is_it))
    }

    pub(crate) fn gets_traffic(&self, group: &Group, instance: &Instance) -> bool {
        group.balancers().iter().any(|balancer| self.is_healthy_in(balancer, instance))
    }

    /// Checks that `instance` is healthy in each load balancer in which all the group's nodes should be.
    pub(super) fn check_healthy_in_balancers(
        &self,
        group: &'a Group,
        instance: &Instance,
    ) -> Result<(), WaitFor> {
        // We read the load balancers only of the groups that are being rolled.
        if !self.state.is_rolling(group.name()) {
            return Ok(());
        }
        for balancer in self.balancers(group) {
            if self.usually_healthy(balancer) == HealthyBackends::All
                && !self.is_healthy_in(balancer, instance)
            {
                let message = format!("{} to be healthy in {balancer}", instance.id);
                return Err(WaitFor::new(WaitKind::LoadBalancer, message));
            }
        }
        Ok(())
    }

    /// Checks that each of the group's load balancers can do without `instance`.
    pub(crate) fn check_may_leave_balancers(
        &self,
        group: &'a Group,
        instance: &Instance,
    ) -> Result<(), WaitFor> {
        self.balancers(group).try_for_each(|balancer| self.check_may_leave(balancer, group, instance))
    }

    /// Checks that without `instance`, `balancer` keeps a healthy backend, and lacks no more of them than
    /// `maxUnavailable` allows.
    pub(crate) fn check_may_leave(
        &self,
        balancer: &Balancer,
        group: &Group,
        instance: &Instance,
    ) -> Result<(), WaitFor> {
        if !self.deregisters(group) || self.plan.policy.ignores(Kind::LastTarget) {
            return Ok(());
        }
        let (id, wait_for) = (&instance.id, |message| Err(WaitFor::new(WaitKind::LoadBalancer, message)));
        let Ok(backends) = self.snapshot.backends_of(balancer) else {
            return wait_for(format!("a reading of {balancer}"));
        };
        let healthy = backends.iter().filter(|backend| backend.state == BackendState::Healthy);
        let mut others: BTreeSet<_> = healthy.map(|backend| &backend.id).collect();
        let was_healthy = others.remove(id);
        // One that we have just registered again may have become healthy since the reading.
        let is_returning =
            matches!(self.state.registration(id, balancer).phase, RegistrationPhase::Registering(_));
        if !was_healthy && !is_returning {
            return Ok(());
        }
        let groups: Vec<_> =
            self.snapshot.groups.iter().filter(|it| it.balancers().contains(balancer)).collect();
        for other in groups.iter().flat_map(|group| &group.instances) {
            if self.is_leaving_balancer(other, balancer) {
                others.remove(&other.id);
            }
        }
        if others.is_empty() {
            return wait_for(format!("{balancer} to have a healthy target besides {id}"));
        }
        let missing = self.missing_backends(balancer, &groups, &others);
        let skip = self.state.groups.get(group.name()).is_some_and(|group| group.skip_health_checks);
        if missing > self.allowed_missing_backends(group) && !skip {
            return wait_for(format!(
                "{balancer} to have more healthy targets (without {id} it would lack {missing})"
            ));
        }
        Ok(())
    }

    /// How many backends the roll of `group` may leave a load balancer short of.
    pub(crate) fn allowed_missing_backends(&self, group: &Group) -> usize {
        self.plan.group(group.name()).map_or(0, |plan| plan.limits.max_unavailable).max(1)
    }

    /// The instances of `group` that are healthy in `balancer` and are not leaving it. `None` if it has not
    /// been read, or if only some nodes ever serve it.
    pub(crate) fn serving_in(&self, balancer: &Balancer, group: &'a Group) -> Option<Vec<&'a Instance>> {
        let backends = self.snapshot.backends_of(balancer).ok()?;
        let healthy: BTreeSet<_> =
            backends.iter().filter(|it| it.state == BackendState::Healthy).map(|it| &it.id).collect();
        let serves = |it: &&Instance| healthy.contains(&it.id) && !self.is_leaving_balancer(it, balancer);
        (self.usually_healthy(balancer) == HealthyBackends::All)
            .then(|| group.instances.iter().filter(serves).collect())
    }

    /// How many backends fewer than usual `balancer` has, if only `healthy` are. `groups` are those behind it.
    fn missing_backends(
        &self,
        balancer: &Balancer,
        groups: &[&Group],
        healthy: &BTreeSet<&InstanceId>,
    ) -> usize {
        let healthy_in = |group: &Group| group.instances.iter().filter(|it| healthy.contains(&it.id)).count();
        match self.usually_healthy(balancer) {
            // What a group lacks before the roll has touched it is not our doing.
            HealthyBackends::All => (groups.iter().filter(|group| self.roll_has_touched(group)))
                .map(|group| group.desired().saturating_sub(healthy_in(group)))
                .sum(),
            // The pods that answer the health check move freely between the groups, so only the sum counts.
            HealthyBackends::Only(count) => {
                let usual = count.min(groups.iter().map(|group| group.desired()).sum());
                usual.saturating_sub(groups.iter().map(|group| healthy_in(group)).sum())
            }
        }
    }

    fn roll_has_touched(&self, group: &Group) -> bool {
        self.state.groups.contains_key(group.name())
            || self.plan.is_resumed && self.plan.record.groups.contains(group.name())
    }

    /// Whether `instance` is on its way out of `balancer`, however healthy a stale reading shows it.
    fn is_leaving_balancer(&self, instance: &Instance, balancer: &Balancer) -> bool {
        if self.phase(instance).is_being_removed() || instance.standing == Standing::Leaving {
            return true;
        }
        if !self.plan.surge_detaches() || !self.state.surge(&instance.id).is_reserved() {
            return false;
        }
        match self.state.registration(&instance.id, balancer).phase {
            RegistrationPhase::Back => false,
            // If it is still registered after its pool has let go of it, an earlier run has put it back.
            RegistrationPhase::Untouched => {
                instance.membership != Membership::Unlisted || self.run_just_began()
            }
            RegistrationPhase::Detaching
            | RegistrationPhase::Deregistering
            | RegistrationPhase::Out
            | RegistrationPhase::Registering(_) => true,
        }
    }
}
