//! How workloads fare on the new nodes: whether they start there, and whether they fail there.

mod excuses;
mod moved;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kops_model::{
    GroupName, NodeName, Snapshot,
    pod::{Phase, Pod, Workload},
};
use tokio::time::Instant;

pub(crate) use self::excuses::Excuses;
use self::moved::{Moved, revision};
use crate::{Plan, WorkloadWait};

/// How long a pod that has failed must be ready before we believe it. A container without a readiness
/// probe is ready for a moment between its crashes.
const RECOVERY: Duration = Duration::from_secs(30);
/// How long a moved workload may fail before the roll stops. Pods often crash once or twice on a fresh
/// node, and the kubelet limits its rate of image pulls.
const FAILURE_LIMIT: Duration = Duration::from_mins(2);
/// How many failing workloads the Lease remembers.
const MOST_FAILING: usize = 100;

/// The workload of a pod that is meant to keep running. A Job's pods are not.
pub(crate) fn service_of(pod: &Pod) -> Option<&Workload> {
    pod.traits.owner.as_ref().filter(|owner| owner.kind != "Job")
}

/// What we have seen of one pod on a new node.
#[derive(Debug, Clone, Default)]
struct History {
    ready_since: Option<Instant>,
    /// When it was last seen failing, and why. Cleared once it has recovered.
    failure: Option<(Instant, String)>,
}

/// New nodes that can vouch for each other.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Batch {
    /// Those that this roll launched in a group.
    Launched(GroupName),
    /// Those of a group that were up to date before the roll. A launch today may still differ from them.
    Earlier(GroupName),
    /// Nodes that have just joined, and whose instances the cloud does not show yet.
    Unmatched,
}

/// How far a workload's pods have come on one batch of new nodes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Start {
    /// None is ready. The text names one, with its reason.
    NotReady(String),
    /// One is ready, since less than `--min-ready`.
    JustReady,
    Proven,
}

#[derive(Debug, Clone)]
struct Failure {
    /// The workload, the pod and its reason, as a sentence.
    message: String,
    /// Every revision that fails.
    revisions: BTreeSet<String>,
    /// Since when it has failed with nothing left to wait for. Absent while it may yet recover.
    hopeless_since: Option<Instant>,
    /// Whether a pod is failing in the latest reading, and is not just between two crashes.
    is_current: bool,
}

/// The pods of one workload in one reading.
#[derive(Default)]
struct Count<'a> {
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
    pub(crate) moved: Moved,
    /// By UID. It holds only the pods that are not ready, have failed, or are on trial.
    pods: BTreeMap<String, History>,
    starts: BTreeMap<Workload, BTreeMap<Batch, Start>>,
    failure: Option<Failure>,
    has_observed: bool,
}

impl NewNodes {
    /// Why the new nodes are bad, judged by one reading alone.
    pub(crate) fn failure_in(snapshot: &Snapshot, plan: &Plan) -> Option<String> {
        let mut new_nodes = Self { moved: Moved::by_earlier_runs(snapshot, plan), ..Self::default() };
        let excuses = Excuses::saved(&plan.record.baseline.unready_pods);
        new_nodes.observe(snapshot, plan, &excuses, &BTreeSet::new(), Instant::now());
        new_nodes.failure.map(|failure| failure.message)
    }

    /// Takes over from the earlier runs of this roll. What they saw failing counts as failing until it has
    /// recovered, since a pod that is ready now may be between two crashes.
    pub(crate) fn resume(snapshot: &Snapshot, plan: &Plan, now: Instant) -> Self {
        let mut new_nodes = Self { moved: Moved::by_earlier_runs(snapshot, plan), ..Self::default() };
        let hosts = new_hosts(snapshot, plan);
        for pod in
            snapshot.pods().filter(|pod| pod.node.as_ref().is_some_and(|node| hosts.contains_key(node)))
        {
            if revision(pod).is_some_and(|revision| plan.record.failing.contains(&revision)) {
                new_nodes.moved.add(pod);
                let failure = Some((now, "it failed in the last run".into()));
                new_nodes.pods.insert(pod.uid.clone(), History { ready_since: None, failure });
            }
        }
        new_nodes
    }

    /// Takes in a reading. `on_trial` are the workloads whose start is awaited.
    pub(crate) fn observe(
        &mut self,
        snapshot: &Snapshot,
        plan: &Plan,
        excuses: &Excuses,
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
            let excused = excuses.of(workload);
            // A DaemonSet that fails anywhere else gains a failing pod with each node.
            let worse = match workload.kind.as_str() {
                "DaemonSet" => excused == 0,
                _ => count.failed.len() + count.failing_elsewhere > excused,
            };
            count.failed.retain(|(pod, _)| worse && self.ran_on_old_nodes(pod, snapshot, plan));
            if count.unready <= excused {
                count.starts.retain(|_, start| !matches!(start, Start::NotReady(_)));
            }
            another_is_starting |= count.is_starting && count.failed.is_empty() && count.unready > excused;
            failures.extend(count.failed.into_iter().map(|(pod, reason)| (workload, pod, reason)));
            self.starts.insert(workload.clone(), count.starts);
        }
        let earlier = self.failure.take().and_then(|failure| failure.hopeless_since);
        let worst =
            failures.iter().min_by_key(|(_, pod, _)| (pod.stays_with_node(), pod.ready, !pod.is_failing()));
        self.failure = worst.map(|(workload, pod, reason)| {
            let node = pod.node.clone().unwrap_or_default();
            // It may be crashing only for want of another moved workload, such as its database. And
            // while only a DaemonSet fails, nothing has been moved and waiting costs nothing.
            let may_recover = another_is_starting || pod.stays_with_node();
            Failure {
                message: format!("{workload} fails on the new node {node} (pod {}: {reason})", pod.name),
                revisions: failures.iter().filter_map(|(_, pod, _)| revision(pod)).collect(),
                hopeless_since: if may_recover { None } else { earlier.or(Some(now)) },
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
    ) -> BTreeMap<&'a Workload, Count<'a>> {
        let hosts = new_hosts(snapshot, plan);
        let recovery = RECOVERY.min(plan.policy.validation_timeout / 2);
        let (mut earlier, mut counts) = (std::mem::take(&mut self.pods), BTreeMap::<_, Count>::new());
        for pod in snapshot.pods().filter(|pod| !pod.terminating && pod.phase != Phase::Succeeded) {
            let (Some(workload), Some(node)) = (service_of(pod), &pod.node) else { continue };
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
            let calm_since = match &history.failure {
                Some((failed, _)) if pod.is_finished() => Some(*failed),
                _ => history.ready_since,
            };
            if calm_since.is_some_and(|since| now >= since + recovery) {
                history.failure = None;
            }
            count.failed.extend(history.failure.as_ref().map(|(_, reason)| (&**pod, reason.clone())));
            if pod.is_active() {
                count.is_starting |= !pod.ready && !pod.stays_with_node() && self.moved.contains(pod);
                let start = match history.ready_since {
                    Some(since) if now >= since + plan.policy.min_ready => Start::Proven,
                    Some(_) => Start::JustReady,
                    None => Start::NotReady(pod.describe()),
                };
                let best = count.starts.remove(batch).into_iter().chain([start]).max();
                count.starts.extend(best.map(|start| (batch.clone(), start)));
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
            plan.going(snapshot).any(|(_, old)| old.node.as_ref().is_some_and(|node| node.name == *name))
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
        self.failure.iter().flat_map(|failure| &failure.revisions).take(MOST_FAILING).cloned().collect()
    }

    /// Whether [`Self::failure`] has lasted too long to be waited out.
    pub(crate) fn has_failed_for_good(&self, plan: &Plan, now: Instant) -> bool {
        let limit = FAILURE_LIMIT.min(plan.policy.validation_timeout);
        self.failure.as_ref().is_some_and(|failure| {
            failure.is_current && failure.hopeless_since.is_some_and(|since| now >= since + limit)
        })
    }

    /// How far `workload` has come in the batch where it is furthest behind. `None` if it has no pod on a
    /// new node.
    pub(crate) fn start_of(&self, workload: &Workload) -> Option<&Start> {
        self.starts.get(workload)?.values().min()
    }

    /// Whether `workload` has been ready for `--min-ready` on a node that the roll launched in `group`.
    pub(crate) fn is_proven_in(&self, workload: &Workload, group: &GroupName) -> bool {
        self.starts.get(workload).and_then(|starts| starts.get(&Batch::Launched(group.clone())))
            == Some(&Start::Proven)
    }

    /// The moments at which a pod will have been ready for `margin`.
    pub(crate) fn alarms(&self, margin: Duration) -> impl Iterator<Item = Instant> {
        self.pods.values().filter_map(move |history| Some(history.ready_since? + margin))
    }
}

/// The new nodes, each with its batch.
fn new_hosts<'a>(snapshot: &'a Snapshot, plan: &Plan) -> BTreeMap<&'a NodeName, Batch> {
    let unmatched =
        snapshot.strays.iter().filter(|node| !plan.known_nodes.contains(&node.name) && node.is_ready());
    let mut hosts: BTreeMap<_, _> = unmatched.map(|node| (&node.name, Batch::Unmatched)).collect();
    for (group, instance) in snapshot.instances().filter(|(group, instance)| plan.is_new(group, instance)) {
        let batch = if plan.launched(instance) { Batch::Launched } else { Batch::Earlier };
        hosts.extend(instance.node.as_ref().map(|node| (&node.name, batch(group.name().clone()))));
    }
    hosts
}
