//! Chooses the pods that a drain evicts next.

use std::{collections::BTreeSet, sync::Arc};

use kops_model::{budget::Budget, pod::Pod};

use super::DrainStep;
use crate::{
    decide::action::Action,
    policy::WorkloadWait,
    state::GivenUp,
    wait::{WaitFor, WaitKind},
    workloads::{Placement, Start},
};

/// A node's pods leave in waves, sorted by these fields in turn. In each, `false` goes before `true`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Wave {
    /// Such a pod is not evicted, only waited for.
    came_back: bool,
    /// Evicting it ends this process.
    is_own_pod: bool,
    /// Other pods may need a critical one, such as a CSI controller, in order to stop cleanly.
    is_critical: bool,
}

impl DrainStep<'_> {
    /// The next evictions, given the `pods` that are left on the node.
    pub(super) fn next_evictions(&self, pods: &[&Arc<Pod>]) -> Result<Action, WaitFor> {
        let context = self.context;
        let wave_of = |pod: &Pod| Wave {
            came_back: context.came_back(pod, self.drain),
            is_own_pod: context.is_own_pod(pod),
            is_critical: pod.traits.critical.is_some(),
        };
        let first_wave = pods.iter().map(|pod| wave_of(pod)).min();
        let wave: Vec<_> = pods.iter().copied().filter(|pod| Some(wave_of(pod)) == first_wave).collect();
        if let [pod] = wave[..]
            && context.is_own_pod(pod)
        {
            return self.evict_own_pod(pod);
        }

        let (mut to_evict, mut reasons, mut paced_owners) = (Vec::new(), Vec::new(), BTreeSet::new());
        for pod in wave {
            if context.came_back(pod, self.drain) {
                reasons.extend(context.check_may_die_with_node(self.instance, pod, self.drain).err());
            } else if let Err(reason) = self.check_may_evict(pod) {
                reasons.push(reason);
            } else if !self.replicas_leave_one_by_one(pod) || paced_owners.insert(&pod.traits.owner) {
                to_evict.push(Arc::clone(pod));
            }
        }
        if to_evict.is_empty() {
            WaitFor::check_none(reasons)?;
        }
        Ok(Action::Evict(self.subject(), to_evict))
    }

    fn evict_own_pod(&self, pod: &Arc<Pod>) -> Result<Action, WaitFor> {
        let mut others = self.context.remaining(self.group).filter(|other| other.id != self.instance.id);
        if others.any(|other| self.context.phase(other).is_being_removed()) {
            return Err(WaitFor::new(WaitKind::Turn, "the group's other drains"));
        }
        Ok(Action::EvictOwnPod(self.subject(), pod.clone()))
    }

    fn check_may_evict(&self, pod: &Pod) -> Result<(), WaitFor> {
        if self.context.is_evicted(pod) {
            let node_is_unready = self.instance.node.as_ref().is_some_and(|node| !node.is_ready());
            let caveat =
                if node_is_unready { ", which it may never do on a Node that is not ready" } else { "" };
            return Err(WaitFor::new(WaitKind::Pods, format!("pod {pod} to stop{caveat}")));
        }
        if self.replicas_leave_one_by_one(pod) {
            self.check_previous_replica(pod)?;
        }
        self.check_retry_is_due(pod)
    }

    /// Always with `--wait-for-workloads ready`. Also during a trial, until one replica is ready on a new
    /// node, so that a bad image costs the workload one replica at most.
    fn replicas_leave_one_by_one(&self, pod: &Pod) -> bool {
        let (state, plan, group) = (self.context.state, self.context.plan, self.group);
        let Some(owner) = &pod.traits.owner else { return false };
        if !pod.ready || self.drain.gave_up(&GivenUp::Pods) || self.drain.gave_up(&GivenUp::Workloads) {
            return false;
        }
        if plan.policy.wait_for_workloads == WorkloadWait::Ready {
            return true;
        }
        let is_on_trial = state.trials.get(group.name()).is_some_and(|trial| trial.workloads.contains(owner));
        let runs_on_new_node =
            matches!(state.new_nodes.start_of(owner), Some(Start::JustReady | Start::Ready));
        is_on_trial && !runs_on_new_node && group.instances.iter().any(|it| plan.has_new_config(group, it))
    }

    /// Checks that the replica which was evicted before `pod` has a successor that runs.
    fn check_previous_replica(&self, pod: &Pod) -> Result<(), WaitFor> {
        let (state, policy) = (self.context.state, &self.context.plan.policy);
        let Some(owner) = &pod.traits.owner else { return Ok(()) };
        let wait_for = |message: &str| Err(WaitFor::new(WaitKind::Workload, message));
        if policy.wait_for_workloads == WorkloadWait::Ready
            && let Some(message) = state.evicted.waiting_for(owner)
        {
            return wait_for(message);
        }
        if let Some(Start::NotReady(successor)) = state.new_nodes.start_of(owner) {
            return wait_for(&format!("{owner} to be ready on a new node ({successor})"));
        }
        if state.evicted.placement_of(owner) == Placement::Undecided {
            return wait_for(&format!("{owner} to be scheduled again"));
        }
        self.context.check_room_for_evicted_pods(self.group, self.drain)
    }

    /// Fails while it is too soon to repeat an eviction that was refused.
    fn check_retry_is_due(&self, pod: &Pod) -> Result<(), WaitFor> {
        let Some(refusal) = self.drain.refusals.get(&pod.uid) else { return Ok(()) };
        let budget =
            self.context.snapshot.budgets_covering(pod).ok().and_then(|budgets| budgets.first().copied());
        if self.context.now >= refusal.retry_at(budget.is_some_and(Budget::is_open)) {
            return Ok(());
        }
        let message = match budget {
            // After the first refusal our cache may just be behind. If refusals go on while the budget
            // allows disruptions, something else is refusing.
            Some(budget) if !budget.is_open() || refusal.repeats == 0 => {
                format!("budget {budget} to allow the eviction of pod {pod}")
            }
            _ => format!("the eviction of pod {pod} to be accepted ({})", refusal.why),
        };
        Err(WaitFor::new(WaitKind::Budget, message))
    }
}
