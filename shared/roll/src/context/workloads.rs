//! Whether the workloads that drains have evicted are well enough for the roll to go on.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::{duration, pod::Pod, snapshot::Group};

use super::Context;
use crate::{
    policy::WorkloadWait,
    state::Drain,
    wait::{WaitFor, WaitKind},
    workloads::{Placement, Start, UnreadyAllowance, long_running_owner},
};

impl<'a> Context<'a> {
    /// Checks that every evicted workload has recovered as far as `--wait-for-workloads` asks.
    pub(crate) fn check_workloads_recovered(&self) -> Result<(), WaitFor> {
        match self.state.evicted.any_waiting_for() {
            Some(message) => Err(WaitFor::new(WaitKind::Workload, message)),
            None => Ok(()),
        }
    }

    /// Checks that no workload has more unready pods than its `allowance`, among those that `should_be_ready`.
    pub(crate) fn check_pods_are_ready(
        &self,
        should_be_ready: &dyn Fn(&Pod) -> bool,
        allowance: &UnreadyAllowance,
    ) -> Result<(), WaitFor> {
        let mut unready = BTreeMap::<_, usize>::new();
        for pod in self.snapshot.pods().filter(|pod| !pod.ready && pod.is_active() && !pod.stays_with_node())
        {
            let Some(workload) = long_running_owner(pod).filter(|_| should_be_ready(pod)) else { continue };
            let count = unready.entry(workload).or_default();
            *count += 1;
            if *count > allowance.of(workload) {
                return Err(WaitFor::new(
                    WaitKind::Workload,
                    format!("{workload} to be ready ({})", pod.describe()),
                ));
            }
        }
        Ok(())
    }

    /// Checks that the pods evicted from dead nodes have ready successors. Only critical pods count, unless
    /// `--wait-for-workloads` is `ready`.
    pub(crate) fn check_pods_from_dead_nodes_recovered(&self) -> Result<(), WaitFor> {
        let message = self.state.evicted.any_waiting_at_end_for();
        WaitFor::check_none(message.map(|message| WaitFor::new(WaitKind::Workload, message)))
    }

    /// Checks that no workload which ran on old nodes is failing on new ones. While one is, we give up no
    /// old node that still works.
    pub(crate) fn check_no_failure_on_new_nodes(&self) -> Result<(), WaitFor> {
        match self.state.new_nodes.failure() {
            Some(failure) => Err(WaitFor::new(WaitKind::Workload, format!("a recovery, since {failure}"))),
            None => Ok(()),
        }
    }

    /// Checks that each workload of the group's [`Trial`](crate::state::Trial) that has landed on a new node
    /// is ready there.
    pub(crate) fn check_trial(&self, group: &Group) -> Result<(), WaitFor> {
        let Some(trial) = self.state.trials.get(group.name()) else { return Ok(()) };
        WaitFor::check_none(trial.workloads.iter().filter_map(|workload| {
            let message = match self.state.new_nodes.start_of(workload)? {
                Start::NotReady(pod) => format!("{workload} to be ready on a new node ({pod})"),
                Start::JustReady => {
                    let min_ready = duration::show(self.plan.policy.min_ready);
                    format!("the moved workloads to stay ready on a new node for {min_ready}")
                }
                Start::Ready => return None,
            };
            Some(WaitFor::new(WaitKind::Workload, message))
        }))
    }

    /// Whether the group's new nodes have passed their trial, or no old node has a workload to try on them.
    pub(crate) fn new_nodes_are_tested(&self, group: &'a Group) -> bool {
        let has_nothing_to_try = || {
            let nodes: BTreeSet<_> =
                self.remaining(group).filter_map(|instance| instance.node_name()).collect();
            let mut movable = self
                .snapshot
                .pods()
                .filter(|pod| !pod.stays_with_node() && long_running_owner(pod).is_some());
            !movable.any(|pod| pod.node.as_ref().is_some_and(|node| nodes.contains(node)))
        };
        self.state.new_nodes.failure().is_none()
            && (self.plan.policy.wait_for_workloads == WorkloadWait::None
                || self.state.trials.get(group.name()).is_some_and(|trial| trial.passed)
                || has_nothing_to_try())
    }

    /// Checks that the pods which `drain` evicted fit on other nodes, or will once their node is replaced.
    pub(crate) fn check_room_for_evicted_pods(&self, group: &'a Group, drain: &Drain) -> Result<(), WaitFor> {
        // Without a surge, a pool launches the replacement only after the termination, so waiting for room
        // would never end. Karpenter has no pool, and launches as soon as pods lack room.
        let termination_will_make_room = group.pool.is_some()
            && self.remaining(group).any(|instance| {
                self.phase(instance).is_being_removed()
                    && instance.standing.is_attached()
                    && !self.surge_has_started(instance)
            });
        if termination_will_make_room || self.plan.policy.wait_for_workloads == WorkloadWait::None {
            return Ok(());
        }
        let evicted = &self.state.evicted;
        let mut from_this_node =
            evicted.owners().filter(|owner| drain.adopted || drain.evicted_owners.contains(owner));
        let without_room = from_this_node.find(|owner| evicted.placement_of(owner) == Placement::NoRoom);
        match without_room.and_then(|owner| evicted.waiting_for(owner)) {
            Some(message) => Err(WaitFor::new(WaitKind::Workload, message)),
            None => Ok(()),
        }
    }
}
