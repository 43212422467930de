//! Follows workloads as drains move them: which pods came back, and which fail where they landed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::Object;
use crate::objects::Containers;

const FAILURES: [&str; 3] = ["CrashLoopBackOff", "ErrImagePull", "ImagePullBackOff"];
/// A roll may not have seen a failure that is younger than this, so that is no violation.
const TIME_TO_NOTICE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Moves {
    /// By node and owner, the pods that were there when the first of them was removed.
    original_pods: BTreeMap<(String, String), BTreeSet<String>>,
    /// The owners that lost a healthy pod.
    moved: BTreeSet<String>,
    /// When each pod began to fail.
    failing_since: BTreeMap<String, Instant>,
}

impl Moves {
    pub fn removed(&mut self, pod: &Value, pods_on_node: &[Arc<Value>]) {
        let Some(owner) = owner(pod) else { return };
        let present = || pods_on_node.iter().map(|pod| uid(pod).to_owned()).collect();
        self.original_pods.entry((pod.node_name().into(), owner.into())).or_insert_with(present);
        if pod.is_ready() {
            self.moved.insert(owner.into());
        }
    }

    pub fn saw(&mut self, pod: &Value) {
        // A real kubelet shows a crashed container as terminated for most of its back-off.
        let has_crashed = pod["status"]["containerStatuses"][0]["state"]["terminated"]["reason"] == "Error";
        let waits =
            matches!(Containers::reported(pod), Some(Containers::Waiting(why)) if FAILURES.contains(&why));
        if has_crashed || waits {
            self.failing_since.entry(uid(pod).into()).or_insert_with(Instant::now);
        } else {
            self.failing_since.remove(uid(pod));
        }
    }

    /// Whether its owner put it on a node from which one of its pods had been removed.
    pub fn came_back(&self, pod: &Value) -> bool {
        let Some(owner) = owner(pod) else { return false };
        let original_pods = self.original_pods.get(&(pod.node_name().into(), owner.into()));
        original_pods.is_some_and(|original_pods| !original_pods.contains(uid(pod)))
    }

    /// Whether it belongs to a moved workload, and has been failing for long enough to be noticed.
    pub fn fails_after_move(&self, pod: &Value) -> bool {
        owner(pod).is_some_and(|owner| self.moved.contains(owner))
            && self.failing_since.get(uid(pod)).is_some_and(|since| since.elapsed() > TIME_TO_NOTICE)
    }
}

fn uid(pod: &Value) -> &str {
    pod["metadata"]["uid"].text()
}

fn owner(pod: &Value) -> Option<&str> {
    pod["metadata"]["ownerReferences"][0]["uid"].as_str()
}
