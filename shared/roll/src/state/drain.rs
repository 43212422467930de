//! What a run knows of one drain.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kops_model::{
    cloud::Balancer,
    pod::{Pod, Workload},
};
use tokio::time::Instant;

/// How soon a refused eviction is tried again once its budget allows disruptions. This doubles while the
/// refusals go on, since then something else is refusing, such as an admission webhook.
const QUICK_RETRY: Duration = Duration::from_millis(250);
/// How soon it is tried again otherwise. `kubectl drain` waits as long.
const SLOW_RETRY: Duration = Duration::from_secs(5);
/// How many pods that arrive after the cordon are evicted. A controller that gives each pod a new owner,
/// as a CronJob does, could otherwise keep a drain going for ever.
const MAX_LATE_EVICTIONS: usize = 10;

/// An instance's drain, from its cordon to its termination.
#[derive(Debug, Clone, Default)]
pub(crate) struct Drain {
    /// Whether the instance had a Node to cordon when the drain began.
    pub(crate) had_node: bool,
    /// Whether we found it under way. We then do not know what it has evicted so far.
    pub(crate) adopted: bool,
    /// The UIDs of the pods on the Node, from a consistent read after the cordon. Absent until that read.
    pub(crate) initial_pods: Option<BTreeSet<String>>,
    /// The workloads that have had a pod evicted from the Node.
    pub(crate) evicted_owners: BTreeSet<Workload>,
    /// The same for pods without a controller, as `namespace/name`.
    pub(crate) evicted_bare_pods: BTreeSet<String>,
    /// How many of its evictions were of pods that arrived after the cordon.
    pub(crate) late_evictions: usize,
    /// The pods whose last eviction was refused, by UID.
    pub(crate) refusals: BTreeMap<String, Refusal>,
    /// For each ready pod that came back, whether a dry run of its eviction passed.
    pub(crate) dry_runs: BTreeMap<String, bool>,
    /// When we last deregistered the instance from each load balancer.
    pub(crate) deregistered: BTreeMap<Balancer, Instant>,
    /// Since when it has had no pod to wait for.
    pub(crate) empty_since: Option<Instant>,
    pub(crate) given_up: BTreeSet<GivenUp>,
    /// We have deleted the Node, so only the termination is left.
    pub(crate) node_is_deleted: bool,
}

/// An eviction that was refused, or that failed in a way that may pass.
#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) at: Instant,
    pub(crate) why: String,
    /// How often it was refused again since the drain's last accepted eviction.
    pub(crate) repeats: u32,
}

/// A part of a drain that failed or timed out, and that the flags let us go on without.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum GivenUp {
    Cordon,
    /// Evicting the pod with this UID.
    Eviction(String),
    /// Waiting for pods to leave. Each still gets one attempt at eviction.
    Pods,
    Balancers,
    Volumes,
    /// Waiting for evicted workloads to get a Node and start.
    Workloads,
}

impl Refusal {
    pub(crate) fn retry_at(&self, budget_allows_it: bool) -> Instant {
        let quick = QUICK_RETRY * 2_u32.pow(self.repeats.min(5));
        self.at + if budget_allows_it { quick.min(SLOW_RETRY) } else { SLOW_RETRY }
    }
}

impl Drain {
    pub(crate) fn gave_up(&self, part: &GivenUp) -> bool {
        self.given_up.contains(part)
    }

    fn arrived_after_cordon(&self, pod: &Pod) -> bool {
        self.initial_pods.as_ref().is_some_and(|initial| !initial.contains(&pod.uid))
    }

    /// Whether `pod` is the successor of one that we have evicted from this Node. A pod that tolerates the
    /// cordon or names its Node is put straight back, so evicting it again would never end.
    pub(crate) fn came_back(&self, pod: &Pod) -> bool {
        if !self.arrived_after_cordon(pod) || pod.stays_with_node() {
            return false;
        }
        let was_evicted_before = match &pod.traits.owner {
            Some(owner) => self.evicted_owners.contains(owner),
            None => self.evicted_bare_pods.contains(&pod.to_string()),
        };
        was_evicted_before || self.late_evictions >= MAX_LATE_EVICTIONS
    }

    pub(crate) fn record_refusal(&mut self, pod: &Pod, why: String, at: Instant) {
        let repeats = self.refusals.get(&pod.uid).map_or(0, |last| last.repeats + 1);
        self.refusals.insert(pod.uid.clone(), Refusal { at, why, repeats });
    }

    pub(crate) fn record_eviction(&mut self, pod: &Pod) {
        self.refusals.remove(&pod.uid);
        // The others may have been refused only because this pod used up their budget.
        for refusal in self.refusals.values_mut() {
            refusal.repeats = 0;
        }
        self.late_evictions += usize::from(self.arrived_after_cordon(pod));
        match &pod.traits.owner {
            Some(owner) => self.evicted_owners.insert(owner.clone()),
            None => self.evicted_bare_pods.insert(pod.to_string()),
        };
    }
}
