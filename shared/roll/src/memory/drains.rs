//! What a run remembers of each drain, and how a reading changes that.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kops_model::{
    Group, GroupName, Instance, InstanceId, Snapshot, Standing,
    fleet::Balancer,
    marks::Mark,
    pod::{Pod, Workload},
};
use tokio::time::Instant;

use super::Memory;
use crate::{
    Plan, WorkloadWait,
    decide::Scene,
    event::{Event, Subject},
    new_nodes::service_of,
};

/// How soon a refused eviction is tried again when its budget is seen to open. It doubles while the
/// refusals go on, since then something else is refusing, such as an admission webhook.
const QUICK_RETRY: Duration = Duration::from_millis(250);
/// How soon it is tried again otherwise. `kubectl drain` waits as long.
const SLOW_RETRY: Duration = Duration::from_secs(5);
/// How many pods that arrive after the cordon are evicted. Something that makes each pod under a new
/// owner, as a CronJob does, would otherwise keep a drain going for ever.
const MOST_LATE_EVICTIONS: usize = 10;

/// An instance between its cordon and its termination.
#[derive(Debug, Clone, Default)]
pub(crate) struct Drain {
    /// Whether the instance had a Node to cordon when it began.
    pub(crate) had_node: bool,
    /// Whether an earlier run began it, so that we do not know what it has evicted.
    pub(crate) adopted: bool,
    /// The UIDs of the pods that a consistent read found on it after the cordon.
    pub(crate) first_pods: Option<BTreeSet<String>>,
    /// The workloads that have had a pod evicted from it.
    pub(crate) evicted_owners: BTreeSet<Workload>,
    /// The same for pods without a controller, as `namespace/name`.
    pub(crate) evicted_names: BTreeSet<String>,
    /// How many of its evictions were of pods that arrived after the cordon.
    pub(crate) late_evictions: usize,
    /// By the pod's UID.
    pub(crate) refusals: BTreeMap<String, Refusal>,
    /// For each ready pod that came back, whether a dry run of its eviction passed.
    pub(crate) dry_runs: BTreeMap<String, bool>,
    pub(crate) deregistered: BTreeMap<Balancer, Instant>,
    /// Since when it has had no pod to wait for.
    pub(crate) emptied: Option<Instant>,
    pub(crate) given_up: BTreeSet<GivenUp>,
}

/// An eviction that was refused, or that failed in a way that may pass.
#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) at: Instant,
    pub(crate) why: String,
    /// How often it was refused since the drain's last accepted eviction.
    pub(crate) repeats: u32,
}

/// A part of a drain that failed or ran out of time, and that the policy lets us do without.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum GivenUp {
    Cordon,
    /// Evicting the pod with this UID.
    Eviction(String),
    /// Waiting for pods. Each still gets one eviction.
    Pods,
    Balancers,
    Volumes,
    /// Waiting for moved workloads to get a Node and start.
    Workloads,
}

/// The test of a group's new nodes: its first drained node is kept until its workloads run on them.
#[derive(Debug, Clone, Default)]
pub(crate) struct Trial {
    /// The instance that is kept meanwhile.
    pub(crate) instance: Option<InstanceId>,
    /// The workloads that were ready on it, or that an earlier run moved.
    pub(crate) workloads: BTreeSet<Workload>,
    /// A moved workload has run on a new node of the group. From then on slow starts hold nothing up.
    pub(crate) passed: bool,
}

impl Refusal {
    pub(crate) fn retry_at(&self, budget_is_open: bool) -> Instant {
        let quick = QUICK_RETRY * 2_u32.pow(self.repeats.min(5));
        self.at + if budget_is_open { quick.min(SLOW_RETRY) } else { SLOW_RETRY }
    }
}

impl Drain {
    fn is_late(&self, pod: &Pod) -> bool {
        self.first_pods.as_ref().is_some_and(|first| !first.contains(&pod.uid))
    }

    /// Whether `pod` stands in for one that we have evicted from this node. A pod that tolerates the
    /// cordon or names its node is put straight back, and evicting it again would never end.
    pub(crate) fn came_back(&self, pod: &Pod) -> bool {
        if !self.is_late(pod) || pod.stays_with_node() {
            return false;
        }
        let evicted_before = match &pod.traits.owner {
            Some(owner) => self.evicted_owners.contains(owner),
            None => self.evicted_names.contains(&pod.to_string()),
        };
        evicted_before || self.late_evictions >= MOST_LATE_EVICTIONS
    }

    pub(crate) fn note_refusal(&mut self, pod: &Pod, why: String, at: Instant) {
        let repeats = self.refusals.get(&pod.uid).map_or(0, |last| last.repeats + 1);
        self.refusals.insert(pod.uid.clone(), Refusal { at, why, repeats });
    }

    pub(crate) fn note_eviction(&mut self, pod: &Pod) {
        self.refusals.remove(&pod.uid);
        // The others may only have lost the race for a budget.
        self.refusals.values_mut().for_each(|refusal| refusal.repeats = 0);
        self.late_evictions += usize::from(self.is_late(pod));
        match &pod.traits.owner {
            Some(owner) => self.evicted_owners.insert(owner.clone()),
            None => self.evicted_names.insert(pod.to_string()),
        };
    }
}

impl Memory {
    pub(super) fn observe_drains(
        &mut self,
        snapshot: &Snapshot,
        consistent: bool,
        plan: &Plan,
        now: Instant,
    ) -> Vec<Event> {
        let mut events = Vec::new();
        for (group, instance) in
            plan.going(snapshot).filter(|(_, instance)| instance.standing != Standing::Warm)
        {
            self.observe_cordon(group, instance, consistent);
            let Some(drain) = self.drains.get(&instance.id) else { continue };
            if drain.first_pods.is_none() {
                self.note_first_pods(snapshot, plan, group, instance);
            }
            let scene = Scene { snapshot, memory: self, plan, now };
            let empty = scene.awaited_pods(instance, &self.drains[&instance.id]).is_empty();
            let Some(drain) = self.drains.get_mut(&instance.id) else { continue };
            if empty && drain.emptied.is_none() && drain.had_node {
                events.push(Event::Drained(Subject::of(group, instance)));
            }
            drain.emptied = empty.then(|| drain.emptied.unwrap_or(now));
        }
        events
    }

    /// Begins or ends a drain because of a cordon that we did not see being set or lifted.
    fn observe_cordon(&mut self, group: &Group, instance: &Instance, consistent: bool) {
        let (id, Some(node)) = (&instance.id, &instance.node) else { return };
        let begun = node.bears(Mark::Drain);
        match self.drains.get(id) {
            // An earlier run began it, or the reply to our cordon was lost.
            None if consistent && begun && node.unschedulable && !self.ended.contains(id) => {
                self.drains.insert(id.clone(), Drain { had_node: true, adopted: true, ..Drain::default() });
                self.groups.get_mut(group.name()).into_iter().for_each(|group| group.waived = false);
            }
            // Someone uncordoned it, or it joined after all. It must pass the gates afresh.
            Some(drain)
                if !drain.given_up.contains(&GivenUp::Cordon)
                    && (!drain.had_node || !node.unschedulable && (consistent || begun)) =>
            {
                self.drains.remove(id);
            }
            _ => {}
        }
    }

    /// The first reading after a cordon always has that node's pods from a consistent read.
    fn note_first_pods(&mut self, snapshot: &Snapshot, plan: &Plan, group: &Group, instance: &Instance) {
        let node = instance.node.as_ref().map(|node| &node.name);
        let pods: Vec<_> =
            snapshot.pods().filter(|pod| node.is_some() && pod.node.as_ref() == node).collect();
        if let Some(drain) = self.drains.get_mut(&instance.id) {
            drain.first_pods = Some(pods.iter().map(|pod| pod.uid.clone()).collect());
        }
        if plan.policy.wait_for_workloads == WorkloadWait::None {
            return;
        }
        let trial = self.trials.entry(group.name().clone()).or_default();
        for pod in pods.into_iter().filter(|pod| pod.ready) {
            self.new_nodes.moved.add(pod);
            if !trial.passed && !pod.stays_with_node() {
                trial.workloads.extend(service_of(pod).cloned());
            }
        }
        if !trial.workloads.is_empty() && node.is_some() {
            trial.instance = Some(instance.id.clone());
        }
    }

    /// Closes the trial that kept `ended`. If none of its workloads landed on the group's new nodes,
    /// those are still untested, and the next drain is a trial too.
    pub(super) fn end_trial(&mut self, group: &GroupName, ended: &InstanceId) {
        let Some(trial) = self.trials.get_mut(group) else { return };
        if trial.instance.as_ref() == Some(ended) {
            let passed = trial.workloads.iter().any(|workload| self.new_nodes.is_proven_in(workload, group));
            *trial = Trial { passed, ..Trial::default() };
        }
    }
}
