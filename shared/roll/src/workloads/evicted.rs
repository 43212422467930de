//! Tracks whether the workloads that drains have evicted have recovered.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::Duration,
};

use jiff::Timestamp;
use kops_model::{
    pod::{Pod, Workload},
    snapshot::Snapshot,
};
use tokio::time::Instant;

use super::{allowance::UnreadyAllowance, successors::Successors};
use crate::policy::WorkloadWait;

/// How long a controller gets to recreate a pod that is gone. After that, a workload with fewer pods than
/// before is taken to have been scaled down.
pub(super) const RECREATE_TIMEOUT: Duration = Duration::from_secs(10);

/// The workloads that have had a pod evicted, and may not have recovered.
#[derive(Debug, Clone, Default)]
pub(crate) struct EvictedWorkloads {
    recovering: BTreeMap<Workload, Recovery>,
    /// A stale reading may still show these pods as running.
    evicted_uids: BTreeSet<String>,
    from_dead_nodes: Successors,
}

/// One workload, from its first eviction until it has recovered.
#[derive(Debug, Clone)]
struct Recovery {
    /// Its pods before the first eviction.
    before: PodCounts,
    wait: WorkloadWait,
    /// When one of its pods was last seen leaving with no successor yet.
    last_loss: Instant,
    /// Set while it has not recovered. It completes "waiting for …".
    waiting_for: Option<String>,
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

/// The pods of one workload in one reading.
#[derive(Debug, Clone, Default)]
struct PodCounts {
    ready: usize,
    unready: usize,
    /// Of the unready pods, those without a Node.
    unscheduled: usize,
    /// Of those, the ones for which the scheduler has found no Node.
    unschedulable: usize,
    /// Of those, the ones that may fit once the drained Node is deleted.
    blocked_by_topology_spread: usize,
    leaving: usize,
    /// A pod that is not ready, with its reason. One without a Node is preferred.
    example: Option<String>,
}

impl PodCounts {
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
            // The scheduler counts a cordoned Node as an empty place that pods should spread to. Its message
            // is all that tells this cause from others.
            let is_spreading = pod.trouble.as_ref().is_some_and(|why| why.contains("topology spread"));
            self.blocked_by_topology_spread += usize::from(pod.unschedulable && is_spreading);
        }
    }

    /// The pods that the scheduler has not looked at yet.
    fn awaiting_scheduler(&self) -> usize {
        self.unscheduled.saturating_sub(self.unschedulable)
    }
}

impl Recovery {
    fn new(before: PodCounts, wait: WorkloadWait, now: Instant) -> Self {
        Self { before, wait, last_loss: now, waiting_for: None, placement: Placement::Undecided }
    }

    /// Updates it from the workload's `pods`. Returns whether it still needs watching.
    fn observe(&mut self, owner: &Workload, pods: PodCounts, now: Instant) -> bool {
        let before = &self.before;
        let has_all_pods = pods.ready + pods.unready >= before.ready.saturating_add(before.unready);
        if pods.leaving > 0 && !has_all_pods {
            self.last_loss = now;
        }
        let lost_pod_recently = now < self.last_loss + RECREATE_TIMEOUT;
        let awaits_controller = lost_pod_recently && !has_all_pods;
        self.placement = if awaits_controller || pods.awaiting_scheduler() > before.awaiting_scheduler() {
            Placement::Undecided
        } else if pods.unschedulable - pods.blocked_by_topology_spread > before.unscheduled {
            Placement::NoRoom
        } else {
            Placement::Done
        };
        let example = pods.example.map(|example| format!(" ({example})")).unwrap_or_default();
        let lacks_ready_pods =
            pods.ready < before.ready && (pods.unready > before.unready || awaits_controller);
        self.waiting_for = if pods.unscheduled > before.unscheduled {
            Some(format!("{owner} to be scheduled again{example}"))
        } else if self.wait == WorkloadWait::Ready && lacks_ready_pods {
            Some(format!("{owner} to be ready again{example}"))
        } else {
            None
        };
        self.waiting_for.is_some() || lost_pod_recently
    }
}

/// The workload to wait for once `pod` is evicted, and what to wait for.
fn wait_after_evicting(pod: &Pod, policy: WorkloadWait) -> Option<(&Workload, WorkloadWait)> {
    if pod.stays_with_node() || pod.is_finished() {
        return None;
    }
    let owner = pod.traits.owner.as_ref()?;
    let wait = match policy {
        // A Job's pods may never be ready.
        WorkloadWait::Scheduled | WorkloadWait::Ready if owner.kind == "Job" => WorkloadWait::Scheduled,
        // kOps waits for critical pods whatever its flags say, and so do we.
        _ if pod.traits.critical.is_some() && owner.kind != "Job" => WorkloadWait::Ready,
        WorkloadWait::None => return None,
        wait => wait,
    };
    Some((owner, wait))
}

impl EvictedWorkloads {
    /// Guesses what the earlier runs of this roll evicted: each workload that has a terminating pod, or an
    /// unready one that was created during `earlier_runs`.
    pub(crate) fn resume(
        &mut self,
        snapshot: &Snapshot,
        earlier_runs: &RangeInclusive<Timestamp>,
        policy: WorkloadWait,
        now: Instant,
    ) {
        let is_from_roll = |pod: &Pod| earlier_runs.contains(&pod.created);
        for pod in snapshot.pods().filter(|pod| pod.terminating || !pod.ready && is_from_roll(pod)) {
            let Some((owner, wait)) = wait_after_evicting(pod, policy) else { continue };
            self.recovering.entry(owner.clone()).or_insert_with(|| {
                let mut before = PodCounts::default();
                for pod in pods_of(snapshot, owner).filter(|pod| !is_from_roll(pod)) {
                    before.add(pod, false);
                }
                // How many were ready is unknown, so no count of ready pods is enough by itself.
                Recovery::new(PodCounts { ready: usize::MAX, ..before }, wait, now)
            });
        }
    }

    /// Stops waiting for the pods that `allowance` lets be unready.
    pub(crate) fn allow_unready(&mut self, allowance: &UnreadyAllowance) {
        for (owner, recovery) in &mut self.recovering {
            recovery.before.unready = recovery.before.unready.max(allowance.of(owner));
        }
    }

    /// Records that `pod` was evicted. `snapshot` is from before that.
    pub(crate) fn record_eviction(
        &mut self,
        snapshot: &Snapshot,
        pod: &Pod,
        policy: WorkloadWait,
        now: Instant,
    ) {
        self.record_possible_eviction(snapshot, pod, policy, now);
        if self.evicted_uids.insert(pod.uid.clone())
            && let Some((owner, WorkloadWait::Ready)) = wait_after_evicting(pod, policy)
        {
            self.from_dead_nodes.record_eviction(snapshot, owner, pod, now);
        }
    }

    /// Starts to watch the workload of `pod`, which may have been evicted.
    pub(crate) fn record_possible_eviction(
        &mut self,
        snapshot: &Snapshot,
        pod: &Pod,
        policy: WorkloadWait,
        now: Instant,
    ) {
        let Some((owner, wait)) = wait_after_evicting(pod, policy) else { return };
        let recovery = self.recovering.entry(owner.clone()).or_insert_with(|| {
            let mut before = PodCounts::default();
            for pod in pods_of(snapshot, owner) {
                before.add(pod, self.evicted_uids.contains(&pod.uid));
            }
            Recovery::new(before, wait, now)
        });
        recovery.last_loss = now;
        recovery.placement = Placement::Undecided;
        if wait == WorkloadWait::Ready && pod.ready {
            recovery.waiting_for = Some(format!("{owner} to be ready again"));
        }
    }

    pub(crate) fn was_evicted(&self, pod: &Pod) -> bool {
        self.evicted_uids.contains(&pod.uid)
    }

    pub(crate) fn observe(&mut self, snapshot: &Snapshot, now: Instant) {
        let kubelet_is_silent: BTreeMap<_, _> =
            snapshot.nodes().map(|node| (&node.name, node.ready_status() == "Unknown")).collect();
        // Waiting for such a pod to start or to stop could last for ever, so it is left out of the counts.
        let is_stuck = |pod: &Pod| {
            let only_a_finalizer_keeps_it = pod.terminating && pod.is_finished();
            let Some(node) = &pod.node else { return only_a_finalizer_keeps_it };
            let Some(is_silent) = kubelet_is_silent.get(node) else { return true };
            only_a_finalizer_keeps_it || pod.terminating && *is_silent
        };
        let mut counts: BTreeMap<_, _> =
            self.recovering.keys().map(|owner| (owner.clone(), PodCounts::default())).collect();
        for pod in snapshot.pods().filter(|pod| !is_stuck(pod)) {
            if let Some(counts) = pod.traits.owner.as_ref().and_then(|owner| counts.get_mut(owner)) {
                counts.add(pod, self.evicted_uids.contains(&pod.uid));
            }
        }
        self.recovering
            .retain(|owner, recovery| recovery.observe(owner, counts.remove(owner).unwrap_or_default(), now));
        self.from_dead_nodes.observe(snapshot, now);
    }

    /// What the first workload that has not recovered is waiting for.
    pub(crate) fn any_waiting_for(&self) -> Option<&str> {
        self.recovering.values().find_map(|recovery| recovery.waiting_for.as_deref())
    }

    /// What the end of the roll also waits for: the successors of pods that were on dead nodes.
    pub(crate) fn any_waiting_at_end_for(&self) -> Option<&str> {
        self.from_dead_nodes.any_waiting_for()
    }

    /// What `owner` is waiting for, if it has not recovered.
    pub(crate) fn waiting_for(&self, owner: &Workload) -> Option<&str> {
        self.recovering.get(owner)?.waiting_for.as_deref()
    }

    pub(crate) fn placement_of(&self, owner: &Workload) -> Placement {
        self.recovering.get(owner).map_or(Placement::Done, |recovery| recovery.placement)
    }

    /// The workloads that are being watched.
    pub(crate) fn owners(&self) -> impl Iterator<Item = &Workload> {
        self.recovering.keys()
    }

    /// Stops waiting for the workloads that have not recovered.
    pub(crate) fn give_up(&mut self) {
        self.recovering.retain(|_, recovery| recovery.waiting_for.is_none());
    }
}

pub(super) fn pods_of<'a>(snapshot: &'a Snapshot, owner: &'a Workload) -> impl Iterator<Item = &'a Pod> {
    snapshot.pods().filter(move |pod| pod.traits.owner.as_ref() == Some(owner)).map(|pod| &**pod)
}

#[cfg(test)]
mod tests {
    use kops_model::fixture::{self, Example};

    use super::*;

    #[test]
    fn a_resumed_roll_waits_only_for_pods_from_while_it_ran() {
        let (began, hour) = (Example::now(), Duration::from_hours(1));
        for (created, waits) in [(began + hour / 2, true), (began + hour * 2, false)] {
            let mut cluster = Example::default();
            cluster
                .kube
                .pods
                .push(Pod { node: None, ready: false, created, ..fixture::pod("web", "web-1", "") }.into());
            let (snapshot, mut workloads) = (cluster.snapshot(), EvictedWorkloads::default());
            workloads.resume(&snapshot, &(began..=began + hour), WorkloadWait::Scheduled, Instant::now());
            workloads.observe(&snapshot, Instant::now());
            assert_eq!(workloads.any_waiting_for().is_some(), waits);
        }
    }
}
