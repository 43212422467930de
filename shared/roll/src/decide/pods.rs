//! Which pods a drain waits for, and which of them it evicts next.

use std::{collections::BTreeSet, sync::Arc};

use kops_model::{Group, Instance, Unseen, budget::Budget, pod::Pod};

use super::{Scene, Step, WaitKind, scene::Hold};
use crate::{
    WorkloadWait,
    event::Subject,
    memory::{Drain, GivenUp},
    new_nodes::Start,
    workloads::Placement,
};

impl<'a> Scene<'a> {
    /// The pods that must be gone before `instance` is terminated.
    pub(crate) fn awaited_pods(&self, instance: &'a Instance, drain: &Drain) -> Vec<&'a Arc<Pod>> {
        let given_up = drain.given_up.contains(&GivenUp::Pods);
        let will_not_wait = given_up || self.memory.is_dead(&instance.id, self.plan, self.now);
        let awaited = |pod: &&Arc<Pod>| {
            // Its containers have ended, and only a finalizer keeps the object.
            let only_a_record = pod.terminating && pod.is_finished();
            if pod.stays_with_node()
                || only_a_record
                || drain.given_up.contains(&GivenUp::Eviction(pod.uid.clone()))
            {
                return false;
            }
            if self.came_back(pod, drain) {
                return !will_not_wait && self.why_pod_must_survive(instance, pod, drain).is_some();
            }
            let asked = self.is_evicted(pod) || drain.refusals.contains_key(&pod.uid);
            !(asked && will_not_wait)
        };
        self.pods_on(instance).filter(awaited).collect()
    }

    fn is_evicted(&self, pod: &Pod) -> bool {
        pod.terminating || self.memory.workloads.was_evicted(pod)
    }

    fn is_own(&self, pod: &Pod) -> bool {
        self.plan.policy.own_pod.as_ref().is_some_and(|own| own.uid == pod.uid)
    }

    /// Whether `pod` came back to the drained node. As with `kubectl drain` it is not evicted again, and
    /// ends with the node. kOps' own EBS controller does this.
    pub(crate) fn came_back(&self, pod: &Pod, drain: &Drain) -> bool {
        drain.came_back(pod) && !self.is_own(pod) && !self.memory.workloads.was_evicted(pod)
    }

    /// Why a pod that came back may not end with its node. No API server checks that against its budget,
    /// so we must.
    fn why_pod_must_survive(&self, instance: &Instance, pod: &Pod, drain: &Drain) -> Option<String> {
        if !pod.ready || !pod.is_active() {
            return None;
        }
        // A termination spends nothing of a budget, so instances that go together must share what it allows.
        // Those with a lower id get their share first, or two drains would wait for each other.
        let goes_with_it = |other: &Instance| {
            let (id, memory) = (&other.id, self.memory);
            *id == instance.id
                || *id < instance.id && memory.drains.contains_key(id)
                || memory.ending.contains(id)
        };
        let ending: Vec<_> = (self.snapshot.instances())
            .filter(|(_, other)| goes_with_it(other))
            .flat_map(|(_, other)| self.pods_on(other))
            .filter(|other| other.ready && other.is_active())
            .collect();
        let dry_run = drain.dry_runs.get(&pod.uid).copied();
        match self.snapshot.budgets_covering(pod) {
            Ok(budgets) => {
                // The budgets come from a cache, so the API server's own answer overrules them.
                let affords = |budget: &Budget| {
                    let lost = ending.iter().filter(|other| budget.covers(other)).count();
                    let allowed = budget.status.map_or(0, |status| status.disruptions_allowed);
                    lost as i64 <= allowed.into() && dry_run != Some(false)
                };
                let budget = budgets.into_iter().find(|budget| !affords(budget))?;
                Some(format!(
                    "budget {budget} to afford the loss of pod {pod}, which came back after its eviction"
                ))
            }
            // A dry run vouches for one pod only. Any other in its namespace may be under the same budget.
            Err(Unseen) => {
                let neighbours = ending.iter().filter(|other| {
                    other.traits.namespace == pod.traits.namespace && !other.stays_with_node()
                });
                let vouched_for = dry_run == Some(true) && neighbours.count() == 1;
                (!vouched_for).then(|| {
                    format!("pod {pod} to leave, since it came back after its eviction and its budgets may not be listed")
                })
            }
        }
    }

    /// The next evictions from `instance`, of which `pods` are left. Critical pods go last, since the
    /// others may need them to stop cleanly. Our own pod goes after those.
    pub(super) fn evictions(
        &self,
        group: &'a Group,
        instance: &Instance,
        drain: &Drain,
        pods: &[&Arc<Pod>],
    ) -> Result<Step, Hold> {
        let subject = Subject::of(group, instance);
        let rank = |pod: &Pod| (self.came_back(pod, drain), self.is_own(pod), pod.traits.critical.is_some());
        let lowest = pods.iter().map(|pod| rank(pod)).min();
        let turn: Vec<_> = pods.iter().copied().filter(|pod| Some(rank(pod)) == lowest).collect();
        if let [own] = turn[..]
            && self.is_own(own)
        {
            if self.targets(group).any(|other| other.id != instance.id && self.is_going(other)) {
                return Err((WaitKind::Turn, "the group's other drains".into()));
            }
            return Ok(Step::HandOver(subject, own.clone()));
        }
        let (mut due, mut holds, mut owners) = (Vec::new(), Vec::new(), BTreeSet::new());
        for pod in turn {
            if self.came_back(pod, drain) {
                holds.extend(
                    self.why_pod_must_survive(instance, pod, drain).map(|why| (WaitKind::Budget, why)),
                );
            } else if self.is_evicted(pod) {
                let unready = instance.node.as_ref().is_some_and(|node| !node.is_ready());
                let doubt = if unready { ", which it may never do on a Node that is not ready" } else { "" };
                holds.push((WaitKind::Pods, format!("pod {pod} to stop{doubt}")));
            } else if let Some(hold) =
                self.pace_hold(group, pod, drain).or_else(|| self.refusal_hold(pod, drain))
            {
                holds.push(hold);
            } else if !self.goes_one_at_a_time(group, pod, drain) || owners.insert(&pod.traits.owner) {
                due.push(Arc::clone(pod));
            }
        }
        match holds.into_iter().min() {
            Some(hold) if due.is_empty() => Err(hold),
            _ => Ok(Step::Evict(subject, due)),
        }
    }

    /// Whether the replicas of `pod` leave one by one: always with `--wait-for-workloads ready`, and
    /// in a trial until one of them is ready on a new node.
    fn goes_one_at_a_time(&self, group: &'a Group, pod: &Pod, drain: &Drain) -> bool {
        let Some(owner) = &pod.traits.owner else { return false };
        if !pod.ready
            || drain.given_up.contains(&GivenUp::Pods)
            || drain.given_up.contains(&GivenUp::Workloads)
        {
            return false;
        }
        let on_trial =
            self.memory.trials.get(group.name()).is_some_and(|trial| trial.workloads.contains(owner));
        let runs_on_new_node =
            matches!(self.memory.new_nodes.start_of(owner), Some(Start::JustReady | Start::Proven));
        let has_new_node = || group.instances.iter().any(|instance| self.plan.is_new(group, instance));
        self.plan.policy.wait_for_workloads == WorkloadWait::Ready
            || on_trial && !runs_on_new_node && has_new_node()
    }

    /// Why `pod` waits for the replica that left before it.
    fn pace_hold(&self, group: &'a Group, pod: &Pod, drain: &Drain) -> Option<Hold> {
        let owner = pod.traits.owner.as_ref()?;
        if !self.goes_one_at_a_time(group, pod, drain) {
            return None;
        }
        let workloads = &self.memory.workloads;
        let message = match (workloads.lag_of(owner), self.memory.new_nodes.start_of(owner)) {
            (Some(lag), _) if self.plan.policy.wait_for_workloads == WorkloadWait::Ready => lag.to_owned(),
            (_, Some(Start::NotReady(pod))) => format!("{owner} to be ready on a new node ({pod})"),
            _ if workloads.placement_of(owner) == Placement::Undecided => {
                format!("{owner} to be scheduled again")
            }
            _ => return self.room_hold(group, drain),
        };
        Some((WaitKind::Workload, message))
    }

    /// The workload that was evicted by `drain` and fits on no other node, in a group where terminating
    /// the drained node would not make room.
    pub(super) fn room_hold(&self, group: &'a Group, drain: &Drain) -> Option<Hold> {
        // Karpenter launches for pods that lack room. A scaling group launches only for a missing instance.
        let launch_is_due = self.targets(group).any(|instance| {
            self.is_going(instance)
                && instance.standing.is_attached()
                && !self.memory.detached.contains(&instance.id)
        });
        if group.pool.is_some() && launch_is_due || self.plan.policy.wait_for_workloads == WorkloadWait::None
        {
            return None;
        }
        let workloads = &self.memory.workloads;
        let mut left_here =
            workloads.owners().filter(|owner| drain.adopted || drain.evicted_owners.contains(owner));
        let owner = left_here.find(|owner| workloads.placement_of(owner) == Placement::NoRoom)?;
        Some((WaitKind::Workload, workloads.lag_of(owner)?.to_owned()))
    }

    /// Why an eviction that was refused is not worth repeating yet.
    fn refusal_hold(&self, pod: &Pod, drain: &Drain) -> Option<Hold> {
        let refusal = drain.refusals.get(&pod.uid)?;
        let budget = self.snapshot.budgets_covering(pod).ok().and_then(|budgets| budgets.first().copied());
        if self.now >= refusal.retry_at(budget.is_some_and(Budget::is_open)) {
            return None;
        }
        let message = match budget {
            // A budget that is open is not what refuses, though at first our cache may only lag.
            Some(budget) if !budget.is_open() || refusal.repeats == 0 => {
                format!("budget {budget} to allow the eviction of pod {pod}")
            }
            _ => format!("the eviction of pod {pod} to be accepted ({})", refusal.why),
        };
        Some((WaitKind::Budget, message))
    }
}
