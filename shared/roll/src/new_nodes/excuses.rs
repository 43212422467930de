//! The pods that are unready through no fault of the new nodes.

use std::{collections::BTreeMap, time::Duration};

use kops_model::{
    NodeName, Snapshot, duration,
    pod::{Critical, Pod, Workload},
};
use tokio::time::Instant;

use super::service_of;

/// A pod that is not ready at a greater age than this is unwell, and not just starting.
const USUAL_START: Duration = Duration::from_mins(2);
/// How long a workload must be wholly ready to lose its excuse.
const LAPSE: Duration = Duration::from_secs(30);
/// The excuses are kept in an annotation, and those are limited to 256 KiB.
const MOST_WORKLOADS: usize = 500;

/// For each workload, how many of its pods may be unready: those that were before the roll, or that fail
/// on old nodes.
#[derive(Debug, Clone, Default)]
pub(crate) struct Excuses {
    counts: BTreeMap<String, usize>,
    last_unready: BTreeMap<String, Instant>,
}

impl Excuses {
    /// The excuses that an earlier run saved.
    pub(crate) fn saved(counts: &BTreeMap<String, usize>) -> Self {
        Self { counts: counts.clone(), last_unready: BTreeMap::new() }
    }

    /// Excuses the pods that are unwell before the roll has changed anything.
    pub(crate) fn before_the_roll(snapshot: &Snapshot) -> Self {
        let is_unwell = |pod: &Pod| match pod.node {
            Some(_) => pod.is_failing() || duration::since(pod.created, snapshot.taken) > USUAL_START,
            // A pod without a Node can hold up a roll only if it is critical.
            None => pod.traits.critical.is_some(),
        };
        let mut excuses = Self::default();
        excuses.raise(&count_unready(snapshot, is_unwell));
        excuses
    }

    /// Excuses the pods that fail on nodes which are `old`, and forgets the workloads that have recovered.
    pub(crate) fn observe(&mut self, snapshot: &Snapshot, is_old: impl Fn(&NodeName) -> bool, now: Instant) {
        // A critical workload that breaks during the roll stops it wherever it runs, as in kOps.
        let is_excusable =
            |pod: &Pod| pod.stays_with_node() || pod.traits.critical != Some(Critical::Cluster);
        let fails_on_old_node = |pod: &Pod| pod.is_failing() && pod.node.as_ref().is_some_and(&is_old);
        self.raise(&count_unready(snapshot, |pod| fails_on_old_node(pod) && is_excusable(pod)));
        if self.counts.is_empty() {
            return;
        }
        let unready = count_unready(snapshot, |_| true);
        self.counts.retain(|workload, _| {
            let last = self.last_unready.entry(workload.clone()).or_insert(now);
            if unready.contains_key(workload) {
                *last = now;
            }
            now < *last + LAPSE
        });
    }

    fn raise(&mut self, counts: &BTreeMap<String, usize>) {
        for (workload, count) in counts {
            if self.counts.len() < MOST_WORKLOADS {
                let excused = self.counts.entry(workload.clone()).or_default();
                *excused = (*excused).max(*count);
            }
        }
    }

    /// How many pods of `workload` are excused.
    pub(crate) fn of(&self, workload: &Workload) -> usize {
        self.counts.get(&workload.to_string()).copied().unwrap_or_default()
    }

    pub(crate) fn to_save(&self) -> BTreeMap<String, usize> {
        self.counts.clone()
    }
}

/// For each workload, how many of its pods are not ready and are `counted`.
fn count_unready(snapshot: &Snapshot, counted: impl Fn(&Pod) -> bool) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    let unready = snapshot.pods().filter(|pod| !pod.ready && pod.is_active() && counted(pod));
    for workload in unready.filter_map(|pod| service_of(pod)) {
        *counts.entry(workload.to_string()).or_default() += 1;
    }
    counts
}
