//! The part of the judge that looks for harm to traffic and workloads, and at what a run leaves behind.

use kops_model::{InstanceId, Role, cloud::BackendState};
use kops_roll::{
    WorkloadWait,
    event::{Outcome, Summary},
};

use crate::{
    cloud::CloudKind,
    faults::Op,
    world::{Defect, Ms, SECOND, Vm, World},
};

/// The cluster as a run found it.
pub struct Found {
    at: Ms,
    capacity: Vec<usize>,
    /// The instances that were out of their load balancer, with no mark to show that a roll took them out.
    out: Vec<InstanceId>,
}

impl World {
    fn is_registered(vm: &Vm) -> bool {
        matches!(vm.target, Some(BackendState::Healthy | BackendState::Unhealthy)) && !vm.deregistration_due
    }

    /// The smallest size that a reader may still believe the group to have.
    pub fn least_target(&self, group: usize, since: Ms) -> usize {
        let own = &self.groups[group];
        let recent = own.past_targets.iter().filter(|(until, _)| since <= until + self.blind_spot());
        recent.map(|(_, target)| *target).fold(own.target, usize::min)
    }

    pub fn judge_balancer(&self, index: usize) {
        let vm = &self.vms[index];
        if self.role(index) == Role::Bastion || !self.policy.fail_on_validate_error || vm.deregistration_due {
            return;
        }
        let others = self.vms.iter().filter(|other| other.group == vm.group && other.id != vm.id);
        // A balancer that was short before the roll is not the roll's doing.
        if others.clone().any(|other| other.defect == Some(Defect::FailsHealthCheck) && !other.is_new()) {
            return;
        }
        let serves = |other: &&Vm| other.target == Some(BackendState::Healthy) && !other.deregistration_due;
        let healthy = others.filter(|other| serves(other) || self.just_lost(other)).count();
        let (wanted, allowed) = (self.least_target(vm.group, self.now), self.limits(vm.group).1.max(1));
        assert!(
            healthy + allowed >= wanted,
            "9: without {}, {healthy} of {wanted} targets are healthy",
            vm.id
        );
    }

    /// Nothing irreversible may rest on a reading that was held up.
    pub fn judge_age(&self, op: Op, read_at: Ms) {
        let age = self.now - read_at;
        let irreversible = matches!(op, Op::Detach | Op::DeleteNode | Op::Terminate | Op::TerminateInPool);
        let limit = 5 * SECOND + 20 * self.delays.request;
        assert!(!irreversible || age <= limit, "1: {op:?} on a reading that is {age} ms old");
    }

    pub fn judge_eviction(&self, index: usize) {
        let vm = &self.vms[index];
        let needs_traffic_gone =
            self.policy.fail_on_drain_error && vm.silent_since.is_none() && self.role(index) == Role::Node;
        assert!(vm.target.is_none() || !needs_traffic_gone, "1: {} is drained while it gets traffic", vm.id);
        let runs = 1 + self.writes.iter().map(|write| write.run).max().unwrap_or_default();
        for app in &self.apps {
            let evictions = app.evicted_from.iter().filter(|from| **from == index).count();
            assert!(evictions <= (runs + 1) * app.replicas, "4: {} is evicted in a loop", app.name);
        }
    }

    /// Judges the cordon or the termination of an instance.
    pub fn judge_moved_workloads(&self, index: usize, op: Op) {
        let (vm, policy) = (&self.vms[index], &self.policy);
        let is_a_loss = vm.is_ready()
            && vm.silent_since.is_none()
            && vm.defect.is_none()
            && self.role(index) == Role::Node;
        if !is_a_loss || policy.cloud_only || policy.wait_for_workloads == WorkloadWait::None {
            return;
        }
        let lag = self.blind_spot() + self.delays.cache;
        let on_new_nodes = |app: usize| {
            let pods = self.pods.iter().filter(move |pod| pod.app == Some(app) && !pod.pod.terminating);
            pods.filter(|pod| pod.vm.is_some_and(|host| self.vms[host].is_new() && self.vms[host].runs()))
        };
        for (app, own) in self.apps.iter().enumerate().filter(|(_, app)| !app.evicted_from.is_empty()) {
            let crashed = on_new_nodes(app).any(|pod| pod.first_crash.is_some_and(|at| self.now > at + lag));
            assert!(!crashed, "10: {op:?} {} while {} crashes on new nodes", vm.id, own.name);
            let first =
                !self.vms.iter().any(|other| other.group == vm.group && other.ended && other.launched < 0);
            let landed: Vec<_> =
                on_new_nodes(app).filter(|pod| self.vms[pod.vm.unwrap()].defect.is_some()).collect();
            let unproven = !landed.is_empty() && on_new_nodes(app).all(|pod| !pod.pod.ready);
            let kept = op != Op::Cordon
                && first
                && own.evicted_from.contains(&index)
                && policy.fail_on_validate_error;
            assert!(!(kept && unproven), "10: {} goes before {} is ready on a new node", vm.id, own.name);
        }
        let homeless = self.pods.iter().find(|pod| {
            pod.pod.node.is_none() && pod.app.is_some_and(|app| self.apps[app].evicted_from.contains(&index))
        });
        let stuck = self.vms.iter().any(|other| other.group == vm.group && other.defect.is_some());
        if let (Some(pod), true) = (homeless, op != Op::Cordon && vm.is_detached() && stuck) {
            assert!(
                !policy.fail_on_validate_error,
                "9: {} goes although {} fits nowhere else",
                vm.id, pod.pod.name
            );
        }
    }

    fn capacity(&self, group: usize) -> usize {
        self.vms.iter().filter(|vm| vm.group == group && self.is_capacity(vm)).count()
    }

    pub fn found(&self) -> Found {
        let shows_why = |vm: &Vm| Self::is_draining(vm) || vm.tagged && self.cloud == CloudKind::Detaches;
        let out = self.vms.iter().filter(|vm| !Self::is_registered(vm) && !shows_why(vm));
        let capacity = (0..self.groups.len()).map(|group| self.capacity(group)).collect();
        Found { at: self.now, capacity, out: out.map(|vm| vm.id.clone()).collect() }
    }

    /// What must hold when a run ends before it is done: the survivors are back in service, or its
    /// notes say which are not, and it has spent no more than `maxUnavailable` of what it found.
    pub fn judge_unfinished(&self, run: usize, found: &Found, summary: &Summary) {
        let (policy, notes) = (&self.policy, summary.notes.join("\n"));
        let is_last_writer = self.writes.last().is_some_and(|write| write.run == run);
        let cleaned_up = matches!(summary.outcome, Outcome::Failed | Outcome::Stopped) && !summary.lock_lost;
        if !is_last_writer || !cleaned_up || policy.cloud_only || notes.contains("`abort --yes`") {
            return;
        }
        for vm in self.vms.iter().filter(|vm| vm.runs() && vm.lost_at.is_none() && vm.silent_since.is_none())
        {
            let told = |what: &str| {
                summary.notes.iter().any(|note| note.contains(vm.id.as_str()) && note.contains(what))
            };
            let stays_kept =
                vm.was_kept && summary.outcome == Outcome::Stopped && self.record_lists("kept", vm);
            if stays_kept
                || self.record_lists("rejected", vm)
                || told("stays cordoned")
                || told("its Node is deleted")
            {
                continue;
            }
            assert!(!Self::is_draining(vm), "11: {} is left cordoned", vm.id);
            let balanced = self.groups[vm.group].balancer.is_some() && !found.out.contains(&vm.id);
            assert!(
                !balanced || Self::is_registered(vm) || told("register-targets"),
                "11: {} is left out of its balancer",
                vm.id
            );
        }
        for (group, own) in self.groups.iter().enumerate().filter(|(_, group)| !group.karpenter) {
            let excused = self.vms.iter().filter(|vm| {
                let lost = vm.lost_at.is_some_and(|at| at + self.blind_spot() >= found.at);
                vm.group == group && (lost || notes.contains(&format!("{} is drained and may be", vm.id)))
            });
            let floor = self.least_target(group, found.at).saturating_sub(self.limits(group).1);
            let (left, least) = (self.capacity(group) + excused.count(), found.capacity[group].min(floor));
            assert!(
                left >= least || !policy.fail_on_validate_error,
                "11: {} is left with {left} of {least} nodes",
                own.name
            );
        }
    }
}
