//! Whether the workloads that drains have moved are back on their feet.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::Duration,
};

use jiff::Timestamp;
use kops_model::{
    Snapshot,
    pod::{Pod, Workload},
};
use tokio::time::Instant;

use crate::{WorkloadWait, new_nodes::Excuses};

/// How long a controller gets to create the successor of a pod that is gone. After that, a workload
/// with fewer pods than before is taken to have been scaled down.
const SUCCESSOR_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default)]
struct Tally {
    ready: usize,
    unready: usize,
    /// Without a Node.
    unscheduled: usize,
    /// Of those, the ones for which the scheduler has found no Node.
    unschedulable: usize,
    /// Of those, the ones that may fit once the drained Node is deleted.
    held_by_spreading: usize,
    leaving: usize,
    /// A pod that is not ready, with its reason. One without a Node comes first.
    example: Option<String>,
}

impl Tally {
    fn add(&mut self, pod: &Pod, evicted: bool) {
        if evicted || pod.terminating {
            self.leaving += 1;
        } else if pod.ready {
            self.ready += 1;
        } else if !pod.is_finished() {
            if self.unscheduled == 0 || pod.unschedulable {
                self.example = Some(pod.describe());
            }
            self.unready += 1;
            self.unscheduled += usize::from(pod.node.is_none());
            self.unschedulable += usize::from(pod.unschedulable);
            // The scheduler counts a cordoned Node as an empty place that pods should spread to.
            let spreading = pod.trouble.as_ref().is_some_and(|why| why.contains("topology spread"));
            self.held_by_spreading += usize::from(pod.unschedulable && spreading);
        }
    }
}

#[derive(Debug, Clone)]
struct Moved {
    before: Tally,
    wait: WorkloadWait,
    /// When one of its pods was last seen leaving.
    stirred: Instant,
    lag: Option<String>,
    placement: Placement,
}

/// Where the successors of a workload's evicted pods are.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Placement {
    /// Its controller or the scheduler has yet to act.
    Undecided,
    /// The scheduler has found no Node for one.
    NoRoom,
    /// Each has a Node, or can get one only after the drained Node is gone.
    Done,
}

/// The workloads that were moved and may not have recovered.
#[derive(Debug, Clone, Default)]
pub(crate) struct Workloads {
    moved: BTreeMap<Workload, Moved>,
    evicted: BTreeSet<String>,
}

/// kOps waits for critical pods whatever else it does, and so do we. A Job's pods are never "ready".
fn wait_for(pod: &Pod, policy: WorkloadWait) -> Option<(&Workload, WorkloadWait)> {
    let owner = pod.traits.owner.as_ref().filter(|_| !pod.stays_with_node() && !pod.is_finished())?;
    match policy {
        _ if owner.kind == "Job" => {
            (policy != WorkloadWait::None).then_some((owner, WorkloadWait::Scheduled))
        }
        _ if pod.traits.critical.is_some() => Some((owner, WorkloadWait::Ready)),
        WorkloadWait::None => None,
        wait => Some((owner, wait)),
    }
}

impl Workloads {
    /// An earlier run's memory is lost, so any workload with a pod that is leaving, or that has been
    /// down since a time within the roll, is taken to have been moved by it.
    pub(crate) fn resume(
        &mut self,
        snapshot: &Snapshot,
        active: &RangeInclusive<Timestamp>,
        policy: WorkloadWait,
        now: Instant,
    ) {
        for pod in
            snapshot.pods().filter(|pod| pod.terminating || !pod.ready && active.contains(&pod.created))
        {
            let Some((owner, wait)) = wait_for(pod, policy) else { continue };
            self.moved.entry(owner.clone()).or_insert_with(|| {
                let mut before = Tally::default();
                pods_of(snapshot, owner)
                    .filter(|pod| !active.contains(&pod.created))
                    .for_each(|pod| before.add(pod, false));
                let before = Tally { ready: usize::MAX, ..before };
                Moved { before, wait, stirred: now, lag: None, placement: Placement::Undecided }
            });
        }
    }

    /// Does not wait for more pods of a workload than were well before the roll.
    pub(crate) fn excuse(&mut self, excuses: &Excuses) {
        for (owner, moved) in &mut self.moved {
            moved.before.unready = moved.before.unready.max(excuses.of(owner));
        }
    }

    /// Notes that `pod` was evicted. `snapshot` is from before that.
    pub(crate) fn evicted(&mut self, snapshot: &Snapshot, pod: &Pod, policy: WorkloadWait, now: Instant) {
        self.watch(snapshot, pod, policy, now);
        self.evicted.insert(pod.uid.clone());
    }

    /// Notes that `pod` may have been evicted.
    pub(crate) fn watch(&mut self, snapshot: &Snapshot, pod: &Pod, policy: WorkloadWait, now: Instant) {
        if let Some((owner, wait)) = wait_for(pod, policy) {
            let moved = self.moved.entry(owner.clone()).or_insert_with(|| {
                let mut before = Tally::default();
                pods_of(snapshot, owner).for_each(|pod| before.add(pod, self.evicted.contains(&pod.uid)));
                Moved { before, wait, stirred: now, lag: None, placement: Placement::Undecided }
            });
            (moved.stirred, moved.placement) = (now, Placement::Undecided);
            if wait == WorkloadWait::Ready && pod.ready {
                moved.lag = Some(format!("{owner} to be ready again"));
            }
        }
    }

    pub(crate) fn was_evicted(&self, pod: &Pod) -> bool {
        self.evicted.contains(&pod.uid)
    }

    pub(crate) fn observe(&mut self, snapshot: &Snapshot, now: Instant) {
        let mut tallies: BTreeMap<_, _> =
            self.moved.keys().map(|owner| (owner.clone(), Tally::default())).collect();
        let nodes = snapshot.kube.iter().flat_map(|kube| &kube.nodes);
        let is_silent: BTreeMap<_, _> =
            nodes.map(|node| (&node.name, node.ready_status() == "Unknown")).collect();
        let stuck = |pod: &Pod| match pod.node.as_ref().map(|node| is_silent.get(node)) {
            // It names a Node that is gone, so it will never start.
            Some(None) => true,
            // A pod that only a finalizer or a dead kubelet keeps may never go, so it promises no successor.
            Some(Some(silent)) => pod.terminating && (pod.is_finished() || *silent),
            None => pod.terminating && pod.is_finished(),
        };
        for pod in snapshot.pods().filter(|pod| !stuck(pod)) {
            if let Some(tally) = pod.traits.owner.as_ref().and_then(|owner| tallies.get_mut(owner)) {
                tally.add(pod, self.evicted.contains(&pod.uid));
            }
        }
        self.moved.retain(|owner, moved| {
            let tally = tallies.remove(owner).unwrap_or_default();
            let before = &moved.before;
            let has_successors = tally.ready + tally.unready >= before.ready.saturating_add(before.unready);
            if tally.leaving > 0 && !has_successors {
                moved.stirred = now;
            }
            let stirring = now < moved.stirred + SUCCESSOR_GRACE;
            let unjudged = |tally: &Tally| tally.unscheduled.saturating_sub(tally.unschedulable);
            moved.placement = if stirring && !has_successors || unjudged(&tally) > unjudged(before) {
                Placement::Undecided
            } else if tally.unschedulable - tally.held_by_spreading > before.unscheduled {
                Placement::NoRoom
            } else {
                Placement::Done
            };
            let detail = tally.example.map(|example| format!(" ({example})")).unwrap_or_default();
            let short =
                tally.ready < before.ready && (tally.unready > before.unready || stirring && !has_successors);
            moved.lag = if tally.unscheduled > before.unscheduled {
                Some(format!("{owner} to be scheduled again{detail}"))
            } else {
                (moved.wait == WorkloadWait::Ready && short)
                    .then(|| format!("{owner} to be ready again{detail}"))
            };
            moved.lag.is_some() || stirring
        });
    }

    /// What some moved workload is still waiting for.
    pub(crate) fn lag(&self) -> Option<&str> {
        self.moved.values().find_map(|moved| moved.lag.as_deref())
    }

    /// What this workload is still waiting for.
    pub(crate) fn lag_of(&self, owner: &Workload) -> Option<&str> {
        self.moved.get(owner)?.lag.as_deref()
    }

    pub(crate) fn placement_of(&self, owner: &Workload) -> Placement {
        self.moved.get(owner).map_or(Placement::Done, |moved| moved.placement)
    }

    /// The workloads that are being watched.
    pub(crate) fn owners(&self) -> impl Iterator<Item = &Workload> {
        self.moved.keys()
    }

    /// Gives up on the workloads that have not recovered.
    pub(crate) fn forgive(&mut self) {
        self.moved.retain(|_, moved| moved.lag.is_none());
    }
}

fn pods_of<'a>(snapshot: &'a Snapshot, owner: &'a Workload) -> impl Iterator<Item = &'a Pod> {
    snapshot.pods().filter(move |pod| pod.traits.owner.as_ref() == Some(owner)).map(|pod| &**pod)
}
