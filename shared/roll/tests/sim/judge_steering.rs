//! The part of the judge that looks at soaks, checks, rollbacks, pauses and limits.

use kops_model::{Role, cloud::BackendState};
use kops_roll::report::DetailedEvent;

use crate::{
    cloud::CloudKind,
    faults::Op,
    judge::millis,
    world::{Vm, World},
};

impl World {
    fn record(&self) -> serde_json::Value {
        serde_json::from_str(self.lease.as_ref().and_then(|lease| lease.record.as_deref()).unwrap_or("{}"))
            .unwrap()
    }

    /// Whether the stored record has `vm` among those that are `kept` or `rejected`.
    pub fn record_lists(&self, list: &str, vm: &Vm) -> bool {
        self.record()["steered"][list].get(vm.id.as_str()).is_some()
    }

    /// Also true once `--rollback-on-failure` has turned a roll into one.
    pub fn is_rolling_back(&self) -> bool {
        self.steering.rollback || self.progress.as_ref().is_some_and(|it| it.contains(r#""task":"rollback""#))
    }

    pub fn may_leave_instances(&self) -> bool {
        self.steering.limit.is_some() || self.steering.until.is_some() || self.request.is_some()
    }

    /// Whether the flags ask for the drained instances of `group` to be kept.
    pub fn soak_keeps(&self, group: usize) -> bool {
        let own = &self.groups[group];
        self.steering.soak.is_some_and(|soak| !soak.is_zero())
            && matches!(own.role, Role::Node | Role::ApiServer)
            && !own.karpenter
            && !self.policy.cloud_only
            && self.cloud != CloudKind::RefillsOnRequest
    }

    /// Judges a step by which a run may set out on an instance, before that is sent.
    pub fn judge_beginning(&mut self, run: usize, index: usize) {
        if self.is_rolling_back() {
            return self.vms[index].was_rejected = true;
        }
        let vm = &self.vms[index];
        let is_in_record =
            self.record()["surging"].as_array().is_some_and(|ids| ids.iter().any(|id| id == vm.id.as_str()));
        if !vm.was_begun && !vm.tagged && !vm.was_rejected {
            // A first step may have been decided before the request, and have failed before it was sent.
            let retries =
                ["outage", "server error", "stall"].iter().any(|it| self.faults.struck.contains(*it));
            let is_held = self.request_seen_at.is_some_and(|at| self.now > at + self.blind_spot());
            assert!(!is_held || retries || is_in_record, "12: {} is begun after {:?}", vm.id, self.request);
            let begun = self.begun_by.iter().filter(|by| **by == run).count();
            assert!(self.steering.limit.is_none_or(|limit| begun < limit), "12: {} is beyond --limit", vm.id);
            self.begun_by.push(run);
        }
        self.vms[index].was_begun = true;
    }

    /// Judges the termination of an instance that runs.
    pub fn judge_soak_and_check(&self, index: usize) {
        let vm = &self.vms[index];
        let is_worth_keeping = vm.node.is_some() && vm.silent_since.is_none() && !vm.was_rejected;
        if !is_worth_keeping {
            return;
        }
        let in_group = |it: usize| self.vms[it].group == vm.group && !self.vms[it].was_rejected;
        let evictions =
            self.writes.iter().filter(|it| matches!(it.op, Op::Cordon | Op::Evict) && in_group(it.vm));
        // A pod that tolerates the cordon may be evicted once more, just before its node goes.
        let mut drains = evictions.filter(|it| it.op == Op::Cordon || !self.vms[it.vm].was_kept);
        let first_drain = drains.clone().next().map_or(self.now, |write| write.at);
        let last_drain = drains.next_back().map_or(self.now, |write| write.at);
        let checked_since = |since| self.checks.iter().any(|(at, group)| *group == vm.group && *at >= since);
        if let Some(soak) = self.steering.soak.filter(|_| self.soak_keeps(vm.group)).map(millis) {
            assert!(self.now >= last_drain + soak, "13: {} goes before the soak is over", vm.id);
            assert!(!self.steering.check || checked_since(last_drain + soak), "13: {} goes unchecked", vm.id);
        } else if self.steering.check && vm.is_detached() && vm.is_ready() {
            assert!(checked_since(first_drain), "13: {} goes before the first check", vm.id);
        }
    }

    pub fn judge_rollback(&self, op: Op, index: usize) {
        let (vm, id) = (&self.vms[index], &self.vms[index].id);
        assert!(matches!(op, Op::Cordon | Op::Deregister | Op::Evict), "14: a rollback makes {op:?} on {id}");
        assert!(vm.launched >= 0, "14: {op:?} on the old instance {id}");
        assert!(self.record_lists("rejected", vm), "6: {op:?} on {id} is not on record");
        let others = || self.vms.iter().filter(|other| other.group == vm.group && other.id != *id);
        let floor =
            self.least_target(vm.group, self.now).saturating_sub(self.unavailable_in_rollback(vm.group));
        if op == Op::Cordon && self.is_capacity(vm) {
            let left = others().filter(|other| self.is_capacity(other) || self.just_lost(other)).count();
            assert!(left >= floor.max(1), "2, 11: without {id}, {left} nodes are left");
        }
        if op == Op::Deregister && vm.target == Some(BackendState::Healthy) {
            let serves = |it: &&Vm| {
                it.target == Some(BackendState::Healthy) && !it.deregistration_due || self.just_lost(it)
            };
            let healthy = others().filter(serves).count();
            assert!(
                healthy >= floor.saturating_sub(1).max(1),
                "9: without {id}, {healthy} targets are healthy"
            );
        }
        assert!(op != Op::Evict || vm.is_cordoned(), "4: {id} is not cordoned");
    }

    /// A rollback has no soak, which would raise the surge.
    fn unavailable_in_rollback(&self, group: usize) -> usize {
        let (own, flags) = (&self.groups[group], &self.policy.overrides);
        let has_no_surge = match flags.max_surge.or(own.settings.max_surge) {
            None => self.cloud != CloudKind::Detaches,
            Some(amount) => amount == "0".parse().unwrap(),
        };
        self.limits(group).1.max(usize::from(has_no_surge))
    }

    pub fn judge_event(&mut self, event: &DetailedEvent) {
        let (DetailedEvent::Kept(replacement) | DetailedEvent::Replaced(replacement)) = event else { return };
        let old = self.find(replacement.old.instance.as_str());
        self.vms[old].was_kept |= matches!(event, DetailedEvent::Kept(_));
        if let Some(new) = replacement.new_instance.as_ref().map(|id| &self.vms[self.find(id.as_str())]) {
            assert!(new.group == self.vms[old].group && !new.due, "{} is no replacement", new.id);
        }
    }

    /// `status` and validate name what the record keeps, and whatever is detached.
    pub fn judge_kept_are_known(&self) {
        for vm in self.vms.iter().filter(|vm| vm.was_kept && vm.is_alive()) {
            let has_rejoined = vm.surge_lost_at.is_some() && !Self::is_draining(vm);
            let could_not_save =
                !self.faults.struck.is_disjoint(&["outage".into(), "server error".into()].into());
            assert!(
                self.record_lists("kept", vm) || has_rejoined || could_not_save && vm.is_detached(),
                "13: the kept instance {} is forgotten",
                vm.id
            );
        }
    }
}
