//! Tracks the successors of the pods that drains have evicted from dead nodes.
//!
//! Kubernetes marks the pods of a dead node as not ready, so their workloads look as if they had been
//! unwell before the roll, and no drain waits for them. That is right, since a successor may need another
//! dead node to go first. But the roll should not end while one is still starting.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::{
    pod::{Phase, Pod, Workload},
    snapshot::Snapshot,
};
use tokio::time::Instant;

use super::evicted::{RECREATE_TIMEOUT, pods_of};

/// The workloads that still owe a ready pod for one that was on a dead node.
#[derive(Debug, Clone, Default)]
pub(super) struct Successors(BTreeMap<Workload, Awaited>);

#[derive(Debug, Clone)]
struct Awaited {
    /// The UIDs of the workload's pods at the first eviction. Any other pod is a successor.
    earlier_pods: BTreeSet<String>,
    /// How many successors should become ready.
    count: usize,
    last_eviction: Instant,
    /// It completes "waiting for …".
    waiting_for: String,
}

impl Successors {
    /// Awaits a successor for the evicted `pod`, if it ran well until its node died.
    pub(super) fn record_eviction(&mut self, snapshot: &Snapshot, owner: &Workload, pod: &Pod, now: Instant) {
        // A pod's containers stay as the kubelet last reported them.
        let ran_well = pod.phase == Phase::Running && pod.unready_containers.is_empty();
        if pod.ready || !ran_well || !is_on_dead_node(snapshot, pod) {
            return;
        }
        let awaited = self.0.entry(owner.clone()).or_insert_with(|| Awaited {
            earlier_pods: pods_of(snapshot, owner).map(|pod| pod.uid.clone()).collect(),
            count: 0,
            last_eviction: now,
            waiting_for: format!("{owner} to be ready again"),
        });
        awaited.count += 1;
        awaited.last_eviction = now;
    }

    /// Forgets each workload that has enough ready successors, or none that may yet become ready.
    pub(super) fn observe(&mut self, snapshot: &Snapshot, now: Instant) {
        self.0.retain(|owner, awaited| {
            let (ready, unready): (Vec<_>, Vec<_>) = pods_of(snapshot, owner)
                .filter(|pod| !awaited.earlier_pods.contains(&pod.uid))
                .filter(|pod| !pod.terminating && !pod.is_finished() && !is_on_dead_node(snapshot, pod))
                .partition(|pod| pod.ready);
            if let Some(pod) = unready.first() {
                awaited.waiting_for = format!("{owner} to be ready again ({})", pod.describe());
            }
            let awaits_controller = now < awaited.last_eviction + RECREATE_TIMEOUT;
            ready.len() < awaited.count && (!unready.is_empty() || awaits_controller)
        });
    }

    /// What the first of them is waiting for.
    pub(super) fn any_waiting_for(&self) -> Option<&str> {
        self.0.values().next().map(|awaited| awaited.waiting_for.as_str())
    }
}

fn is_on_dead_node(snapshot: &Snapshot, pod: &Pod) -> bool {
    snapshot.nodes().any(|node| Some(&node.name) == pod.node.as_ref() && node.ready_status() == "Unknown")
}
