//! Counts the pods that are unready through no fault of the new nodes.

use std::{collections::BTreeMap, time::Duration};

use kops_model::{
    NodeName, duration,
    pod::{Critical, Pod, Workload},
    snapshot::Snapshot,
};
use tokio::time::Instant;

use super::long_running_owner;

/// A pod that is still not ready at this age is unhealthy, and not just starting.
const MAX_START_TIME: Duration = Duration::from_mins(2);
/// How long all pods of a workload must be ready before it loses its allowance.
const EXPIRY: Duration = Duration::from_secs(30);
/// The allowance is kept in an annotation, and those are limited to 256 KiB.
const MAX_WORKLOADS: usize = 500;

/// For each workload, how many of its pods may be unready without holding up the roll: those that were
/// unready before it began, and those that fail on old nodes.
#[derive(Debug, Clone, Default)]
pub(crate) struct UnreadyAllowance {
    counts: BTreeMap<String, usize>,
    last_unready: BTreeMap<String, Instant>,
}

impl UnreadyAllowance {
    /// The allowance that an earlier run saved.
    pub(crate) fn saved(counts: &BTreeMap<String, usize>) -> Self {
        Self { counts: counts.clone(), last_unready: BTreeMap::new() }
    }

    /// Allows for the pods that are unhealthy before the roll has changed anything.
    pub(crate) fn before_the_roll(snapshot: &Snapshot) -> Self {
        let is_unhealthy = |pod: &Pod| match pod.node {
            Some(_) => pod.is_failing() || duration::since(pod.created, snapshot.taken) > MAX_START_TIME,
            // A pod without a Node can hold up a roll only if it is critical.
            None => pod.traits.critical.is_some(),
        };
        let mut allowance = Self::default();
        allowance.raise(&count_unready(snapshot, is_unhealthy));
        allowance
    }

    /// Allows for the pods that fail on old nodes, and forgets the workloads that have recovered.
    pub(crate) fn observe(&mut self, snapshot: &Snapshot, is_old: impl Fn(&NodeName) -> bool, now: Instant) {
        // A critical workload that breaks during the roll stops it wherever it runs, as in kOps.
        let may_be_allowed =
            |pod: &Pod| pod.stays_with_node() || pod.traits.critical != Some(Critical::Cluster);
        let fails_on_old_node = |pod: &Pod| pod.is_failing() && pod.node.as_ref().is_some_and(&is_old);
        self.raise(&count_unready(snapshot, |pod| fails_on_old_node(pod) && may_be_allowed(pod)));
        if self.counts.is_empty() {
            return;
        }
        let unready = count_unready(snapshot, |_| true);
        self.counts.retain(|workload, _| {
            let last = self.last_unready.entry(workload.clone()).or_insert(now);
            if unready.contains_key(workload) {
                *last = now;
            }
            now < *last + EXPIRY
        });
    }

    fn raise(&mut self, counts: &BTreeMap<String, usize>) {
        for (workload, count) in counts {
            if self.counts.len() < MAX_WORKLOADS {
                let allowed = self.counts.entry(workload.clone()).or_default();
                *allowed = (*allowed).max(*count);
            }
        }
    }

    /// How many pods of `workload` may be unready.
    pub(crate) fn of(&self, workload: &Workload) -> usize {
        self.counts.get(&workload.to_string()).copied().unwrap_or_default()
    }

    pub(crate) fn to_save(&self) -> BTreeMap<String, usize> {
        self.counts.clone()
    }
}

/// For each workload, how many of its pods are not ready and pass `counted`.
fn count_unready(snapshot: &Snapshot, counted: impl Fn(&Pod) -> bool) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    let unready = snapshot.pods().filter(|pod| !pod.ready && pod.is_active() && counted(pod));
    for workload in unready.filter_map(|pod| long_running_owner(pod)) {
        *counts.entry(workload.to_string()).or_default() += 1;
    }
    counts
}
