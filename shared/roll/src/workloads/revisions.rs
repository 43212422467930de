//! Remembers the revisions of workloads that were ready on a node which the roll has drained.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use kops_model::{duration, pod::Pod, snapshot::Snapshot};

use super::{long_running_owner, new_hosts::new_hosts};
use crate::plan::Plan;

/// How many revisions the Lease remembers, which is more than one node has pods. Those that moved earlier
/// have had their time to fail.
const MAX_SAVED: usize = 300;
/// How far our clock may be from the API server's.
const MAX_CLOCK_SKEW: Duration = Duration::from_mins(15);

/// Names one version of a workload's pod template. A new version that someone deploys during the roll may
/// well crash, but that says nothing about the nodes.
pub(super) fn revision(pod: &Pod) -> Option<String> {
    let labels = &pod.traits.labels;
    let hash = labels.get("pod-template-hash").or(labels.get("controller-revision-hash"));
    Some(format!("{}@{}", long_running_owner(pod)?, hash.map_or("", String::as_str)))
}

/// The revisions that are known to have worked on old nodes. If one fails on a new node, that node is suspect.
#[derive(Debug, Clone, Default)]
pub(crate) struct MovedRevisions {
    all: BTreeSet<String>,
    /// The part that the Lease keeps, oldest first.
    latest: VecDeque<String>,
}

impl MovedRevisions {
    /// What the earlier runs of this roll have moved.
    pub(super) fn by_earlier_runs(snapshot: &Snapshot, plan: &Plan) -> Self {
        let mut moved = Self::default();
        for revision in &plan.record.moved {
            moved.add_revision(revision.clone());
        }
        // The first release kept no list, so whatever came to a new node while it ran counts.
        if let Some(period) = plan.earlier_runs()
            && plan.record.is_of_first_release()
        {
            let hosts = new_hosts(snapshot, plan);
            let arrived = snapshot.pods().filter(|pod| {
                pod.node.as_ref().is_some_and(|node| hosts.contains_key(node))
                    && duration::since(pod.created, *period.start()) <= MAX_CLOCK_SKEW
                    && duration::since(*period.end(), pod.created) <= MAX_CLOCK_SKEW
            });
            arrived.for_each(|pod| moved.add(pod));
        }
        moved
    }

    pub(crate) fn add(&mut self, pod: &Pod) {
        if let Some(revision) = revision(pod) {
            self.add_revision(revision);
        }
    }

    fn add_revision(&mut self, revision: String) {
        self.latest.retain(|other| *other != revision);
        self.latest.push_back(revision.clone());
        if self.latest.len() > MAX_SAVED {
            self.latest.pop_front();
        }
        self.all.insert(revision);
    }

    pub(crate) fn contains(&self, pod: &Pod) -> bool {
        revision(pod).is_some_and(|revision| self.all.contains(&revision))
    }

    /// The revisions for the Lease, oldest first.
    pub(crate) fn latest(&self) -> Vec<String> {
        self.latest.iter().cloned().collect()
    }
}
