//! Watches the cluster from outside, and records each violation of a safety rule.

mod capacity;
mod checker;
mod limits;
mod moves;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::Value;

use crate::objects::{CONTROL_PLANE_LABEL, EXCLUDE_LABEL, NODES, PODS};
use crate::{Locked, Object, or_panic};
pub(crate) use checker::{Checker, Termination};

const RECOVERY_TIMEOUT: Duration = Duration::from_secs(20);
const TAINT: &str = "kops.k8s.io/scheduled-for-update";
const ANNOTATIONS: [&str; 2] = ["kops-plugins/marks", "cluster-autoscaler.kubernetes.io/scale-down-disabled"];

/// Something that happened to a node.
#[derive(Clone, Debug)]
pub struct Event {
    /// Since recording began.
    pub at: Duration,
    /// The node or instance.
    pub node: String,
    /// What happened.
    pub kind: EventKind,
}

/// What can happen to a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// It registered as Ready, or recovered.
    Ready,
    /// It stopped being Ready.
    Unready,
    /// It got kOps' taint.
    Tainted,
    /// It was marked unschedulable.
    Cordoned,
    /// That mark was removed.
    Uncordoned,
    /// This pod, as `namespace/name`, was evicted or deleted.
    PodLeaving(String),
    /// A call ended its instance.
    Terminated,
    /// The cloud ended its instance: a spot loss or a scale-in.
    Lost,
    /// The Node object was deleted.
    Deleted,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:7.2}s {} {:?}", self.at.as_secs_f64(), self.node, self.kind)
    }
}

/// All that is forgotten on a restart.
#[derive(Default)]
struct Record {
    began: Option<Instant>,
    originals: BTreeSet<String>,
    violations: Vec<String>,
    timeline: Vec<Event>,
    most_draining: usize,
    most_evicting: usize,
    /// By namespace and app.
    lowest_ready: BTreeMap<(String, String), usize>,
}

#[derive(Clone, Copy, Default)]
struct Rules {
    control_plane_first: bool,
    unavailable: Option<usize>,
}

/// Records from the moment the lab is healthy. Its answers include all that happened before the question.
///
/// These are violations:
/// - A healthy pod was removed, and left fewer than its budget requires.
/// - A control-plane instance was terminated while another etcd member did not serve.
/// - An instance was terminated with pods on it other than DaemonSet, mirror and finished pods, or while
///   in a load balancer. Bastions, warm and never-joined instances and dead kubelets are exempt, and so is
///   a pod that came back after an eviction, if its budget can spare it. A lone control-plane node may
///   stay in its load balancer.
/// - A cordon or termination took a group's nodes that can take pods, detached ones included, below its
///   desired size minus the `maxUnavailable` in the store. A taint that the spec lacks keeps pods away.
/// - A call left a load balancer short of more than one healthy target, or `maxUnavailable` if that is more.
/// - A pod was evicted from a cordoned node that was registered with a load balancer, or still draining.
/// - An instance was terminated while a moved workload crashed, or could not pull its image, on a new node.
/// - An instance was terminated that was not there when recording began.
/// - On request, a worker was disrupted before the control plane was done.
///
/// It cannot tell who acted: after arranging a cordon or the like, call [`Recorder::restart`].
/// What the cloud takes away by itself is never a violation.
#[derive(Clone)]
pub struct Recorder(pub(crate) Arc<Checker>);

impl Recorder {
    /// Forgets what has been recorded, and takes the instances there are now as the original ones.
    pub fn restart(&self) {
        self.catch_up();
        let originals = (self.0.machines)().into_iter().map(|machine| machine.id).collect();
        *self.0.moves.locked() = moves::Moves::default();
        *self.0.record.locked() = Record { began: Some(Instant::now()), originals, ..Record::default() };
    }

    /// Also counts it as a violation if a worker is cordoned or terminated while a control-plane instance is
    /// outdated or an etcd member does not serve.
    pub fn expect_control_plane_first(&self) {
        self.0.rules.locked().control_plane_first = true;
    }

    /// Lets every group be this many nodes short, for a run whose flags override the store.
    pub fn allow_unavailable(&self, nodes: usize) {
        self.0.rules.locked().unavailable = Some(nodes);
    }

    /// Each violation so far, as a sentence.
    pub fn violations(&self) -> Vec<String> {
        let (violations, began) = self.read(|record| (record.violations.clone(), record.began));
        [violations, self.0.balancer_violations(began)].concat()
    }

    /// Runs a recovery, such as a rerun or `abort`, and panics if it leaves less capacity than it found:
    /// Nodes that take pods in any group, ready pods of any app, or healthy targets of any load balancer.
    /// Pods and targets get some time to pass their checks.
    #[track_caller]
    pub fn assert_keeps_capacity<R>(&self, recovery: impl FnOnce() -> R) -> R {
        let losses = |before: &BTreeMap<String, usize>, now: BTreeMap<String, usize>| -> Vec<String> {
            let now = |what: &String| now.get(what).copied().unwrap_or(0);
            let lost = before.iter().filter(|(what, count)| now(what) < **count);
            lost.map(|(what, count)| format!("{what}: {count}, now {}", now(what))).collect()
        };
        self.catch_up();
        let (nodes, others) = (self.0.usable_nodes(), self.0.ready_pods_and_targets());
        let result = recovery();
        self.catch_up();
        let mut lost = losses(&nodes, self.0.usable_nodes());
        let began = Instant::now();
        while began.elapsed() < RECOVERY_TIMEOUT
            && !losses(&others, self.0.ready_pods_and_targets()).is_empty()
        {
            std::thread::sleep(Duration::from_millis(50));
        }
        lost.extend(losses(&others, self.0.ready_pods_and_targets()));
        assert!(lost.is_empty(), "capacity was lost:\n{}", lost.join("\n"));
        result
    }

    /// Panics, with the timeline, if there is a violation.
    #[track_caller]
    pub fn assert_no_violations(&self) {
        let violations = self.violations();
        let timeline: Vec<_> = self.timeline().iter().map(Event::to_string).collect();
        assert!(
            violations.is_empty(),
            "harm was done:\n{}\n\n{}",
            violations.join("\n"),
            timeline.join("\n")
        );
    }

    /// What a finished or stopped roll must not leave behind, whoever put it there: its taint, cordon,
    /// label and annotations on surviving Nodes, and detached instances that still run.
    pub fn leftovers(&self) -> Vec<String> {
        let nodes = or_panic(self.0.runtime.block_on(self.0.client.list(NODES)));
        let mut found = Vec::new();
        for node in nodes.iter().filter(|node| self.0.is_alive(node.name())) {
            let (labels, annotations) = (&node["metadata"]["labels"], &node["metadata"]["annotations"]);
            let marks = [
                (TAINT, is_tainted(node)),
                ("a cordon", node.is_cordoned()),
                (EXCLUDE_LABEL, labels[EXCLUDE_LABEL].is_string() && labels[CONTROL_PLANE_LABEL].is_null()),
            ];
            let marks = marks.into_iter().chain(ANNOTATIONS.map(|key| (key, annotations[key].is_string())));
            found.extend(
                marks.filter(|(_, is_set)| *is_set).map(|(mark, _)| format!("{} has {mark}", node.name())),
            );
        }
        self.0.store.aws.with(|world| {
            let detached = world
                .instances
                .values()
                .filter(|it| it.lifecycle.starts_with("Detach") && it.ended.is_none());
            found.extend(detached.map(|instance| format!("{} is detached and still runs", instance.id)));
        });
        found
    }

    /// The most nodes that were cordoned, and not yet terminated, at one time.
    pub fn most_draining_at_once(&self) -> usize {
        self.read(|record| record.most_draining)
    }

    /// The most cordoned nodes that had Terminating pods at one time.
    pub fn most_evicting_at_once(&self) -> usize {
        self.read(|record| record.most_evicting)
    }

    /// The fewest Ready pods labelled `app=<app>` after any of them went, or now if that is fewer.
    pub fn lowest_ready(&self, namespace: &str, app: &str) -> usize {
        let lowest = self.read(|record| record.lowest_ready.get(&(namespace.into(), app.into())).copied());
        self.0.ready_pods(namespace, app).min(lowest.unwrap_or(usize::MAX))
    }

    /// What happened, in the order it was seen.
    pub fn timeline(&self) -> Vec<Event> {
        self.read(|record| record.timeline.clone())
    }

    /// The nodes to which this happened, in order: `nodes(EventKind::Terminated)`.
    pub fn nodes(&self, kind: EventKind) -> Vec<String> {
        self.timeline().into_iter().filter(|event| event.kind == kind).map(|event| event.node).collect()
    }

    pub(crate) async fn wait_for_termination_checks(&self) {
        let _ = self.0.pending_termination_checks.subscribe().wait_for(|&open| open == 0).await;
    }

    fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> T {
        self.catch_up();
        read(&self.0.record.locked())
    }

    fn catch_up(&self) {
        let checker = &self.0;
        let caught_up = async {
            let (nodes, pods) = (checker.client.list(NODES).await?, checker.client.list(PODS).await?);
            while !(checker.nodes.has_seen(&nodes) && checker.pods.has_seen(&pods)) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            self.wait_for_termination_checks().await;
            Ok(())
        };
        or_panic(checker.runtime.block_on(async {
            tokio::time::timeout(Duration::from_secs(120), caught_up)
                .await
                .context("the recorder fell behind")?
        }));
    }
}

fn is_tainted(node: &Value) -> bool {
    node["spec"]["taints"].each().any(|taint| taint["key"] == TAINT)
}
