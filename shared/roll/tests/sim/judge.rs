//! Judges each write against the true state, with no logic of the product's. Numbers are the invariants'.
//!
//! One allowance is made for what no reader could have seen. A change that was *not* made by a roll (a
//! lost instance, a cordon, a larger size) may be overlooked for [`World::blind_spot`]. A roll's own
//! writes, an earlier run's too, are never excused.

use std::collections::BTreeSet;

use kops_model::{Role, cloud::BackendState, lease::Lease, spec::Amount};

use crate::{
    cloud::CloudKind,
    faults::Op,
    kube::{CORDON, EXCLUDE, NEEDS_UPDATE, NO_SCALE_DOWN, RECORD, TAINT, bears},
    world::{CURRENT, Ms, SECOND, Vm, World},
};

fn disrupts(op: Op) -> bool {
    use Op::*;
    matches!(op, Tag | Detach | Cordon | Deregister | Evict | DeleteNode | Terminate | TerminateInPool)
}

pub fn millis(duration: std::time::Duration) -> Ms {
    duration.as_millis() as Ms
}

impl World {
    /// Works out what the operator's flags select.
    pub fn select(&mut self) {
        let selection = &self.policy.selection;
        for vm in self.vms.iter_mut().filter(|vm| vm.is_alive()) {
            let group = &self.groups[vm.group];
            let outdated = vm.version != CURRENT
                || vm.tagged
                || !self.policy.cloud_only && vm.node.as_ref().is_some_and(|node| bears(node, NEEDS_UPDATE));
            let is_too_old = self.steering.older_than.is_some_and(|age| self.now - vm.launched > millis(age));
            vm.due = (selection.groups.is_empty() || selection.groups.contains(group.name.as_str()))
                && group.settings.drain_and_terminate != Some(false)
                && match selection.instances.is_empty() {
                    _ if selection.abort => vm.is_detached(),
                    true => selection.force || outdated || is_too_old,
                    false => selection.instances.contains(vm.id.as_str()),
                };
            vm.selected = vm.due;
        }
    }

    /// `--force` selects whatever runs when its roll begins: with the first record, or one after its end.
    pub fn select_forced(&mut self, written: &Lease) {
        let begins =
            written.record.is_some() && self.lease.as_ref().is_none_or(|lease| lease.record.is_none());
        let over = !self.vms.iter().any(|vm| vm.due && vm.is_alive());
        if self.policy.selection.force && begins && (!std::mem::replace(&mut self.forced, true) || over) {
            self.vms.iter_mut().for_each(|vm| vm.selected = true);
        }
    }

    /// The cloud's lag, the 3 s for which a reading may be acted on, and the requests that read and write.
    pub fn blind_spot(&self) -> Ms {
        self.delays.cloud + 3 * SECOND + 12 * self.delays.request
    }

    pub fn just_lost(&self, vm: &Vm) -> bool {
        !vm.ended && vm.lost_at.is_some_and(|at| self.now <= at + self.blind_spot())
    }

    pub fn is_draining(vm: &Vm) -> bool {
        let record = vm.node.as_ref().and_then(|node| node.annotations.get(RECORD));
        vm.is_alive() && record.is_some_and(|record| record.contains("drain"))
    }

    /// Without Kubernetes, an instance in service is all that can be known to be capacity.
    pub fn is_capacity(&self, vm: &Vm) -> bool {
        let nodeless = self.policy.cloud_only || self.groups[vm.group].role == Role::Bastion;
        vm.runs()
            && vm.lifecycle != Some("Standby")
            && (nodeless || !vm.has_leftover_node)
            && (nodeless || vm.is_ready() && !vm.is_cordoned() && !vm.is_tainted())
    }

    /// A group's surge and unavailable limits. A percentage is of the most that the group has had.
    pub fn limits(&self, group: usize) -> (usize, usize) {
        let (own, flags) = (&self.groups[group], &self.policy.overrides);
        let most = own.past_targets.iter().map(|(_, target)| *target).fold(own.target, usize::max);
        let surge = match flags.max_surge.or(own.settings.max_surge) {
            _ if own.role == Role::ControlPlane || own.karpenter || self.policy.cloud_only => 0,
            _ if self.cloud == CloudKind::RefillsOnRequest => 0,
            None => usize::from(self.cloud == CloudKind::Detaches),
            Some(Amount::Count(count)) => count as usize,
            Some(Amount::Percent(share)) => (own.most_members * share as usize).div_ceil(100),
        };
        let surge = surge.max(usize::from(self.soak_keeps(group)));
        let unavailable = match flags.max_unavailable.or(own.settings.max_unavailable) {
            _ if own.role == Role::ControlPlane => 1,
            None | Some(Amount::Count(0)) => usize::from(surge == 0),
            Some(Amount::Count(count)) => count as usize,
            Some(Amount::Percent(share)) if own.karpenter => (own.most_members * share as usize / 100).max(1),
            Some(Amount::Percent(share)) => (most * share as usize / 100).max(1),
        };
        (surge, unavailable)
    }

    pub fn judge_sending(&self, run: usize, op: Op) {
        assert!(
            !(disrupts(op) && self.faults.told_no.contains_key(&run) && self.policy.fail_on_drain_error),
            "8: {op:?} after a lasting failure"
        );
    }

    pub fn judge(&self, run: usize, op: Op, index: usize) {
        let (vm, holder) = (&self.vms[index], self.lease.as_ref().and_then(|lease| lease.holder.as_deref()));
        let id = &vm.id;
        assert!(
            self.policy.cloud_only || holder == Some(&format!("run-{run}")),
            "lock: {op:?} while {holder:?} holds it"
        );
        assert!(op != Op::Untag || !vm.is_detached(), "6: {id} is detached and would never be found again");
        if !disrupts(op) {
            return;
        }
        if self.is_rolling_back() {
            return self.judge_rollback(op, index);
        }
        assert!(vm.selected, "5: {op:?} on {id}, which is not selected");
        let ends = matches!(op, Op::Terminate | Op::TerminateInPool);
        if ends {
            // Asking again is sound only for a run that was not told of its success.
            let again = self.writes.iter().any(|w| w.run == run && w.vm == index && w.op == op);
            assert!(
                !again || self.faults.struck.contains(&format!("lost reply to {op:?}")),
                "5: {id} is terminated twice"
            );
        }
        if !vm.is_alive() || vm.is_warm() {
            return;
        }
        // A Node that is deleted takes its pods with it, so that counts as the end of the instance.
        let ends = ends || op == Op::DeleteNode;
        if ends && !vm.node_was_deleted {
            self.judge_drained(index);
            self.judge_soak_and_check(index);
        }
        assert!(!(ends && vm.termination_protected), "5: {id} is protected from termination");
        let restores = self.role(index) == Role::ControlPlane && self.queued_restore.is_some();
        assert!(!restores, "3: {op:?} {id} while a restore is queued");
        let has_a_reason = vm.is_cordoned()
            || vm.lifecycle == Some("Standby")
            || !self.groups[vm.group].suspended.is_empty();
        assert!(
            op != Op::TerminateInPool || has_a_reason,
            "1: a lifecycle hook would keep {id} running undrained"
        );
        if ends || op == Op::Cordon {
            self.judge_capacity(run, vm);
            self.judge_moved_workloads(index, op);
        }
        if op == Op::Cordon {
            assert_eq!(self.failed_hook, None, "11: {id} is cordoned while a hook that failed is owed");
        }
        if op == Op::Evict {
            self.judge_eviction(index);
        }
        if ends || matches!(op, Op::Cordon | Op::Detach) {
            self.judge_control_plane(index, op);
        }
        let leaves_balancer = op == Op::Deregister || op == Op::Detach && self.cloud == CloudKind::Detaches;
        if leaves_balancer && vm.target == Some(BackendState::Healthy) {
            let mut others = self.vms.iter().filter(|other| other.group == vm.group && other.id != vm.id);
            let spared =
                others.any(|other| other.target == Some(BackendState::Healthy) || self.just_lost(other));
            assert!(
                spared || self.role(index) == Role::Bastion,
                "9: {id} is its target group's last healthy target"
            );
            self.judge_balancer(index);
        }
        assert!(
            op != Op::Evict || vm.is_cordoned() || !self.policy.fail_on_drain_error,
            "4: {id} is not cordoned"
        );
        self.judge_caps(run, op, index);
    }

    fn is_marked_for_surge(&self, vm: &Vm) -> bool {
        if self.cloud == CloudKind::Detaches {
            return vm.tagged;
        }
        let record = self.lease.as_ref().and_then(|lease| lease.record.as_deref()).unwrap_or("{}");
        let record: serde_json::Value = serde_json::from_str(record).unwrap();
        record["surging"].as_array().is_some_and(|ids| ids.iter().any(|id| id == vm.id.as_str()))
    }

    /// Judges what the roll tells a provider about an instance that it removes.
    pub fn judge_removal(&self, index: usize, surged: bool) {
        let (vm, id) = (&self.vms[index], &self.vms[index].id);
        if !vm.is_alive() {
            return;
        }
        // The roll believes in a surge for 10 s after the last reading that showed it.
        let surge_just_ended =
            vm.surge_lost_at.is_some_and(|at| self.now <= at + self.blind_spot() + 25 * SECOND);
        assert!(
            surged == vm.is_detached() || surge_just_ended,
            "6: the pool of {id} would end at the wrong size"
        );
        let gives_its_name = self.cloud == CloudKind::Grows && !surged && !self.policy.cloud_only;
        assert!(!gives_its_name || vm.node.is_none(), "the replacement of {id} would inherit its Node");
    }

    /// Only etcd's members may be refilled without the lock, since their loss can take the lock's API away.
    pub fn judge_refill(&self, run: usize, group: usize) {
        let holder = self.lease.as_ref().and_then(|lease| lease.holder.as_deref());
        let needs_lock = !self.policy.cloud_only && self.groups[group].role != Role::ControlPlane;
        assert!(
            !needs_lock || holder == Some(&format!("run-{run}")),
            "lock: a refill while {holder:?} holds it"
        );
    }

    fn judge_drained(&self, index: usize) {
        let (vm, policy) = (&self.vms[index], &self.policy);
        let id = &vm.id;
        if policy.cloud_only || self.role(index) == Role::Bastion || !policy.fail_on_drain_error {
            return;
        }
        if vm.node.is_none() {
            return assert!(
                self.now - vm.launched > millis(policy.validation_timeout),
                "1: {id} may yet join"
            );
        }
        if vm.silent_since.is_some_and(|since| self.now - since >= millis(policy.dead_after)) {
            return;
        }
        assert!(vm.is_cordoned(), "1: {id} is terminated without a cordon");
        assert!(self.pods_to_move(index) == 0, "1, 4: {id} is terminated with pods on it");
        for (app, own) in self.apps.iter().enumerate() {
            let lost =
                self.pods.iter().filter(|pod| pod.app == Some(app) && pod.vm == Some(index) && pod.pod.ready);
            let lost = lost.filter(|pod| !pod.pod.terminating).count();
            let kept = own.budgets.iter().all(|least| lost == 0 || self.healthy(app) >= least + lost);
            assert!(kept, "4: terminating {id} breaks the budget of {}", own.name);
        }
        let members = self.groups.iter().filter(|group| group.role == Role::ControlPlane).count();
        let is_the_api = self.role(index) == Role::ControlPlane && members == 1;
        assert!(
            vm.target.is_none() || is_the_api,
            "1: {id} is terminated while {:?} in its target group",
            vm.target
        );
    }

    /// Leaves out a pod that came back to a cordoned node.
    fn pods_to_move(&self, vm: usize) -> usize {
        let cordoned = self.writes.iter().find(|write| write.vm == vm && write.op == Op::Cordon);
        let here = self.pods.iter().filter(|pod| pod.vm == Some(vm));
        here.filter(|pod| {
            pod.app.map(|app| &self.apps[app]).is_some_and(|app| {
                let came_back =
                    cordoned.is_some_and(|write| pod.pod.created >= crate::world::timestamp(write.at));
                !((app.tolerates_cordon || app.pinned_to.is_some()) && came_back)
            })
        })
        .count()
    }

    /// Whether only the group's new nodes can be what it lacks.
    fn was_spared(&self, vm: &Vm) -> bool {
        let mut others = self.vms.iter().filter(|other| other.group == vm.group && other.id != vm.id);
        others.all(|other| other.is_new() || !other.is_alive() || self.is_capacity(other))
    }

    fn judge_capacity(&self, run: usize, vm: &Vm) {
        let (group, policy) = (&self.groups[vm.group], &self.policy);
        let timed = policy.cloud_only && policy.node_interval.or(policy.control_plane_interval).is_some();
        // A drained node could still be put back, so it is given up only when it is terminated.
        let surged =
            Self::is_draining(vm) && vm.is_detached() && vm.is_ready() && policy.fail_on_validate_error;
        if !(self.is_capacity(vm) || surged && !self.groups[vm.group].karpenter && self.was_spared(vm))
            || timed
        {
            return;
        }
        let others = self.vms.iter().filter(|other| other.group == vm.group && other.id != vm.id);
        let unavailable = self.limits(vm.group).1;
        if group.karpenter {
            let going = others.filter(|other| Self::is_draining(other)).count();
            return assert!(going < unavailable, "2: {} goes beside {going} others", vm.id);
        }
        let left = others.filter(|other| self.is_capacity(other) || self.just_lost(other)).count();
        let target = self.least_target(vm.group, self.now);
        // Without `--fail-on-validate-error`, one instance may go after each timeout.
        let last = self
            .writes
            .iter()
            .rfind(|w| w.run == run && w.op == Op::Cordon && self.vms[w.vm].group == vm.group);
        let waived = !policy.fail_on_validate_error
            && self.now - last.map_or(0, |write| write.at) > millis(policy.validation_timeout);
        assert!(
            left + unavailable >= target || waived,
            "2, 9: without {}, {left} of {target} nodes are left",
            vm.id
        );
    }

    fn judge_control_plane(&self, index: usize, op: Op) {
        let (vm, role) = (&self.vms[index], self.role(index));
        let hosts =
            (0..self.groups.len()).filter(|g| self.groups[*g].role == Role::ControlPlane && *g != vm.group);
        let is_dead_member = role == Role::ControlPlane && self.policy.cloud_only && !vm.has_volumes;
        if role == Role::Bastion || self.policy.control_plane_interval.is_some() || is_dead_member {
            return;
        }
        for group in hosts {
            let (name, id) = (&self.groups[group].name, &vm.id);
            let mut members = self.vms.iter().filter(|other| other.group == group);
            if role == Role::ControlPlane {
                let serves =
                    |other: &Vm| other.serves || self.policy.cloud_only && other.has_volumes && other.runs();
                assert!(
                    members.clone().any(|o| serves(o) || self.just_lost(o)),
                    "3: {op:?} {id} while {name} is down"
                );
                let yields = !vm.serves;
                assert!(yields || !members.any(Self::is_draining), "3: {op:?} {id} while {name} drains");
            } else {
                assert!(!members.any(|other| other.due && other.is_alive()), "3: {op:?} {id} before {name}");
            }
        }
    }

    fn judge_caps(&self, run: usize, op: Op, index: usize) {
        let (vm, policy) = (&self.vms[index], &self.policy);
        if op == Op::Detach && !vm.is_detached() {
            assert!(self.is_marked_for_surge(vm), "6: the surge of {} starts without its mark", vm.id);
            // One that the cloud has recreated during its surge is left to the next run.
            let counts =
                |it: &&Vm| it.is_detached() && it.is_alive() && (it.due || it.name == it.id.as_str());
            let is_kept = |it: &Vm| self.soak_keeps(vm.group) && Self::is_draining(it);
            let extra =
                self.vms.iter().filter(|it| it.group == vm.group && !is_kept(it)).filter(counts).count();
            assert!(
                extra < self.limits(vm.group).0 || is_kept(vm),
                "surge: {} is detached beside {extra} others",
                vm.id
            );
        }
        if op == Op::Cordon && vm.silent_since.is_none() {
            let evicting = |other: &usize| {
                let other_vm = &self.vms[*other];
                *other != index
                    && Self::is_draining(other_vm)
                    && other_vm.silent_since.is_none()
                    && self.pods_to_move(*other) > 0
            };
            let own_limits = (0..self.groups.len()).map(|group| self.limits(group)).map(|(s, u)| s + u);
            let cap = policy.max_draining.or(own_limits.max()).unwrap();
            assert!(
                (0..self.vms.len()).filter(evicting).count() < cap,
                "--max-draining: {} is one too many",
                vm.id
            );
        }
        if self.role(index) == Role::Node {
            let touched = self
                .writes
                .iter()
                .filter(|w| w.run == run && disrupts(w.op) && self.role(w.vm) == Role::Node);
            let mut open: BTreeSet<_> = touched.map(|write| self.vms[write.vm].group).collect();
            open.retain(|group| {
                let is_left = |other: &Vm| other.was_begun || !self.may_leave_instances();
                self.vms.iter().any(|it| it.group == *group && it.due && it.is_alive() && is_left(it))
            });
            open.insert(vm.group);
            assert!(
                open.len() <= policy.max_parallel_groups,
                "--max-parallel-groups: {open:?} roll together"
            );
        }
    }

    pub fn judge_marks(&self, vm: usize) {
        let vm = &self.vms[vm];
        let kept = |mark: &&str| vm.node.as_ref().is_none_or(|node| bears(node, mark));
        assert!(vm.foreign_marks.iter().all(kept), "7: {} lost one of {:?}", vm.id, vm.foreign_marks);
    }

    /// The marks that rolls have left on surviving nodes.
    pub fn marks_left(&self) -> Vec<String> {
        let nodes = self.vms.iter().filter(|vm| vm.is_alive()).filter_map(|vm| Some((vm, vm.node.as_ref()?)));
        let marks =
            nodes.flat_map(|pair| [RECORD, TAINT, CORDON, EXCLUDE, NO_SCALE_DOWN].map(|mark| (pair, mark)));
        let ours = marks.filter(|((vm, node), mark)| bears(node, mark) && !vm.foreign_marks.contains(mark));
        ours.map(|((vm, _), mark)| format!("{} {mark}", vm.id)).collect()
    }

    /// What must hold once a run has said that it is done, and the cloud has come to rest.
    pub fn judge_finished(&self) {
        assert_eq!(self.marks_left(), [""; 0], "6: marks are left");
        for vm in self.vms.iter().filter(|vm| vm.is_alive()) {
            assert!(!vm.due && !vm.tagged, "6: {} is still there", vm.id);
        }
        let hooked = self.policy.after_replace && !self.policy.cloud_only;
        for vm in self.vms.iter().filter(|vm| hooked && vm.ended && vm.launched < 0 && vm.lost_at.is_none()) {
            assert!(vm.hooks_passed > 0, "6: --after-replace never passed for {}", vm.id);
        }
        for (index, group) in self.groups.iter().enumerate().filter(|(_, group)| !group.karpenter) {
            let size = self.vms.iter().filter(|vm| vm.group == index && vm.runs()).count();
            assert_eq!(size, group.target, "6, 7: the size of {}", group.name);
        }
    }
}
