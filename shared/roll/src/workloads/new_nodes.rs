//! Tracks whether workloads start on the new nodes, and whether they fail there.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kops_model::{
    GroupName, NodeName,
    pod::{Phase, Pod, Workload},
    snapshot::Snapshot,
};
use tokio::time::Instant;

use super::{
    allowance::UnreadyAllowance,
    long_running_owner,
    new_hosts::{Batch, new_hosts},
    revisions::{MovedRevisions, revision},
};
use crate::{plan::Plan, policy::WorkloadWait};

/// How long a pod that has failed must be ready before we believe it. A container without a readiness
/// probe is ready for a moment between its crashes.
const RECOVERY_TIME: Duration = Duration::from_secs(30);
/// How long a moved workload may fail before the roll stops. Pods often crash once or twice on a fresh
/// node, and the kubelet limits its rate of image pulls.
const FAILURE_TIMEOUT: Duration = Duration::from_mins(2);
/// How many failing workloads the Lease remembers.
const MAX_SAVED_FAILURES: usize = 100;

/// What we have seen of one pod on a new node.
#[derive(Debug, Clone, Default)]
struct PodHistory {
    ready_since: Option<Instant>,
    /// When it was last seen failing, and why. Cleared once it has recovered.
    failure: Option<(Instant, String)>,
}

/// How far a workload's pods have come on one batch of new nodes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Start {
    /// None is ready. The text names one, with its reason.
    NotReady(String),
    /// One is ready, but has not been for `--min-ready` yet.
    JustReady,
    /// One has been ready for `--min-ready`.
    Ready,
}

/// A workload that ran on old nodes and fails on a new one.
#[derive(Debug, Clone)]
struct Failure {
    /// The workload, the pod and its reason, as a sentence.
    message: String,
    /// Every revision that fails.
    revisions: BTreeSet<String>,
    /// When [`FAILURE_TIMEOUT`] began to run. Absent while something else may explain the failure.
    counting_since: Option<Instant>,
    /// Whether a pod is failing in the latest reading, and is not just between two crashes.
    is_current: bool,
}

/// The pods of one workload in one reading.
#[derive(Default)]
struct WorkloadPods<'a> {
    /// On new nodes, those that have failed and not recovered.
    failed: Vec<(&'a Pod, String)>,
    /// On any node.
    unready: usize,
    /// On nodes that are not new.
    failing_elsewhere: usize,
    /// Whether a pod of a moved revision is starting on a new node.
    is_starting: bool,
    starts: BTreeMap<Batch, Start>,
}

/// What the run knows of the pods on new nodes.
#[derive(Debug, Clone, Default)]
pub(crate) struct NewNodes {
    pub(crate) moved: MovedRevisions,
    /// By UID. It holds only the pods that are not ready, have failed, or are on trial.
    pods: BTreeMap<String, PodHistory>,
    starts: BTreeMap<Workload, BTreeMap<Batch, Start>>,
    failure: Option<Failure>,
    has_observed: bool,
}

impl NewNodes {
    /// The workload that fails on the new nodes, judged by one reading alone.
    pub(crate) fn failure_in(snapshot: &Snapshot, plan: &Plan) -> Option<String> {
        let mut new_nodes =
            Self { moved: MovedRevisions::by_earlier_runs(snapshot, plan), ..Self::default() };
        let allowance = UnreadyAllowance::saved(&plan.record.baseline.unready_pods);
        new_nodes.observe(snapshot, plan, &allowance, &BTreeSet::new(), Instant::now());
        new_nodes.failure.map(|failure| failure.message)
    }

    /// Continues from the earlier runs of this roll. What they saw failing counts as failing until it has
    /// recovered, since a pod that is ready now may be between two crashes.
    pub(crate) fn resume(snapshot: &Snapshot, plan: &Plan, now: Instant) -> Self {
        let mut new_nodes =
            Self { moved: MovedRevisions::by_earlier_runs(snapshot, plan), ..Self::default() };
        let hosts = new_hosts(snapshot, plan);
        for pod in
            snapshot.pods().filter(|pod| pod.node.as_ref().is_some_and(|node| hosts.contains_key(node)))
        {
            if revision(pod).is_some_and(|revision| plan.record.failing.contains(&revision)) {
                new_nodes.moved.add(pod);
                let failure = Some((now, "it failed in the last run".into()));
                new_nodes.pods.insert(pod.uid.clone(), PodHistory { ready_since: None, failure });
            }
        }
        new_nodes
    }

    /// `on_trial` are the workloads that a drain is waiting to see ready on a new node.
    pub(crate) fn observe(
        &mut self,
        snapshot: &Snapshot,
        plan: &Plan,
        allowance: &UnreadyAllowance,
        on_trial: &BTreeSet<&Workload>,
        now: Instant,
    ) {
        if plan.policy.wait_for_workloads == WorkloadWait::None {
            return;
        }
        let counts = self.count(snapshot, plan, on_trial, now);
        let (mut failures, mut another_is_starting) = (Vec::new(), false);
        self.starts.clear();
        for (workload, mut count) in counts {
            let allowed = allowance.of(workload);
            // A DaemonSet that already failed on old nodes fails on each new one too, which is no news.
            let is_worse = match workload.kind.as_str() {
                "DaemonSet" => allowed == 0,
                _ => count.failed.len() + count.failing_elsewhere > allowed,
            };
            count.failed.retain(|(pod, _)| is_worse && self.ran_on_old_nodes(pod, snapshot, plan));
            if count.unready <= allowed {
                count.starts.retain(|_, start| !matches!(start, Start::NotReady(_)));
            }
            another_is_starting |= count.is_starting && count.failed.is_empty() && count.unready > allowed;
            failures.extend(count.failed.into_iter().map(|(pod, reason)| (workload, pod, reason)));
            self.starts.insert(workload.clone(), count.starts);
        }
        let earlier = self.failure.take().and_then(|failure| failure.counting_since);
        // The message names a pod that was evicted rather than a DaemonSet's, and one that is failing now.
        let worst =
            failures.iter().min_by_key(|(_, pod, _)| (pod.stays_with_node(), pod.ready, !pod.is_failing()));
        self.failure = worst.map(|(workload, pod, reason)| {
            let node = pod.node.clone().unwrap_or_default();
            // It may be crashing only because another evicted workload, such as its database, is still
            // starting. And if only a DaemonSet fails, nothing was evicted, so waiting costs nothing.
            let may_recover = another_is_starting || pod.stays_with_node();
            Failure {
                message: format!("{workload} fails on the new node {node} (pod {}: {reason})", pod.name),
                revisions: failures.iter().filter_map(|(_, pod, _)| revision(pod)).collect(),
                counting_since: if may_recover { None } else { earlier.or(Some(now)) },
                is_current: pod.is_failing() || pod.is_finished(),
            }
        });
        self.has_observed = true;
    }

    /// Brings each pod's history up to date, and sorts the pods that matter by workload.
    fn count<'a>(
        &mut self,
        snapshot: &'a Snapshot,
        plan: &Plan,
        on_trial: &BTreeSet<&Workload>,
        now: Instant,
    ) -> BTreeMap<&'a Workload, WorkloadPods<'a>> {
        let hosts = new_hosts(snapshot, plan);
        let recovery = RECOVERY_TIME.min(plan.policy.validation_timeout / 2);
        let (mut earlier, mut counts) = (std::mem::take(&mut self.pods), BTreeMap::<_, WorkloadPods>::new());
        for pod in snapshot.pods().filter(|pod| !pod.terminating && pod.phase != Phase::Succeeded) {
            let (Some(workload), Some(node)) = (long_running_owner(pod), &pod.node) else { continue };
            let seen_before = earlier.remove(&pod.uid);
            if pod.ready && seen_before.is_none() && !on_trial.contains(workload) {
                continue;
            }
            let count = counts.entry(workload).or_default();
            count.unready += usize::from(!pod.ready && pod.is_active());
            let Some(batch) = hosts.get(node) else {
                count.failing_elsewhere += usize::from(pod.is_failing());
                continue;
            };
            // A pod that the kubelet rejects or evicts is left as a record, and its controller makes another.
            let just_died = pod.is_finished()
                && seen_before.is_none()
                && self.has_observed
                && !pod.has_custom_controller();
            let mut history = seen_before.unwrap_or_default();
            if pod.is_failing() || just_died {
                history.failure = Some((now, pod.trouble.clone().unwrap_or_else(|| "it has failed".into())));
            }
            history.ready_since = if pod.ready { history.ready_since.or(Some(now)) } else { None };
            let stable_since = match &history.failure {
                Some((failed, _)) if pod.is_finished() => Some(*failed),
                _ => history.ready_since,
            };
            if stable_since.is_some_and(|since| now >= since + recovery) {
                history.failure = None;
            }
            count.failed.extend(history.failure.as_ref().map(|(_, reason)| (&**pod, reason.clone())));
            if pod.is_active() {
                count.is_starting |= !pod.ready && !pod.stays_with_node() && self.moved.contains(pod);
                let start = match history.ready_since {
                    Some(since) if now >= since + plan.policy.min_ready => Start::Ready,
                    Some(_) => Start::JustReady,
                    None => Start::NotReady(pod.describe()),
                };
                if count.starts.get(batch).is_none_or(|best| *best < start) {
                    count.starts.insert(batch.clone(), start);
                }
            }
            if !pod.ready || history.failure.is_some() || on_trial.contains(workload) {
                self.pods.insert(pod.uid.clone(), history);
            }
        }
        counts
    }

    /// Whether the revision of `pod` is ready on a selected node, or was until we drained that node.
    fn ran_on_old_nodes(&self, pod: &Pod, snapshot: &Snapshot, plan: &Plan) -> bool {
        let Some(wanted) = revision(pod) else { return false };
        let is_selected = |name: &NodeName| {
            plan.instances_to_replace(snapshot)
                .any(|(_, old)| old.node.as_ref().is_some_and(|node| node.name == *name))
        };
        self.moved.contains(pod)
            || snapshot.pods().any(|other| {
                other.ready
                    && other.traits.owner == pod.traits.owner
                    && revision(other).as_ref() == Some(&wanted)
                    && other.node.as_ref().is_some_and(is_selected)
            })
    }

    /// The workload that ran on old nodes and fails on a new one, with its pod and the reason.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|failure| failure.message.as_str())
    }

    /// The revisions that fail, for the Lease.
    pub(crate) fn failing_revisions(&self) -> BTreeSet<String> {
        self.failure.iter().flat_map(|failure| &failure.revisions).take(MAX_SAVED_FAILURES).cloned().collect()
    }

    /// Whether [`Self::failure`] has lasted too long to be waited out.
    pub(crate) fn has_failed_for_good(&self, plan: &Plan, now: Instant) -> bool {
        let limit = FAILURE_TIMEOUT.min(plan.policy.validation_timeout);
        self.failure.as_ref().is_some_and(|failure| {
            failure.is_current && failure.counting_since.is_some_and(|since| now >= since + limit)
        })
    }

    /// How far `workload` has come in the batch where it is furthest behind. `None` if it has no pod on a
    /// new node.
    pub(crate) fn start_of(&self, workload: &Workload) -> Option<&Start> {
        self.starts.get(workload)?.values().min()
    }

    /// Whether `workload` has been ready for `--min-ready` on a node that the roll launched in `group`.
    pub(crate) fn is_ready_in(&self, workload: &Workload, group: &GroupName) -> bool {
        self.starts.get(workload).and_then(|starts| starts.get(&Batch::Launched(group.clone())))
            == Some(&Start::Ready)
    }

    /// The moments at which a pod will have been ready for `min_ready`.
    pub(crate) fn ready_deadlines(&self, min_ready: Duration) -> impl Iterator<Item = Instant> {
        self.pods.values().filter_map(move |history| Some(history.ready_since? + min_ready))
    }
}
