//! The workloads that were ready on a node which the roll has drained.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use kops_model::{Snapshot, duration, pod::Pod};

use super::{new_hosts, service_of};
use crate::Plan;

/// How many revisions the Lease remembers, which is more than one node has pods. Those that moved earlier
/// have had their time to fail.
const MOST_REMEMBERED: usize = 300;
/// How far our clock may be from the API server's.
const CLOCK_SLACK: Duration = Duration::from_mins(15);

/// Names one version of a workload's pod template. A new version that someone deploys during the roll may
/// well crash, but that says nothing about the nodes.
pub(super) fn revision(pod: &Pod) -> Option<String> {
    let labels = &pod.traits.labels;
    let hash = labels.get("pod-template-hash").or(labels.get("controller-revision-hash"));
    Some(format!("{}@{}", service_of(pod)?, hash.map_or("", String::as_str)))
}

/// A set of revisions.
#[derive(Debug, Clone, Default)]
pub(crate) struct Moved {
    all: BTreeSet<String>,
    latest: VecDeque<String>,
}

impl Moved {
    /// What the earlier runs of this roll have moved.
    pub(super) fn by_earlier_runs(snapshot: &Snapshot, plan: &Plan) -> Self {
        let mut moved = Self::default();
        plan.record.moved.iter().for_each(|revision| moved.add_revision(revision.clone()));
        // The first release kept no list, so whatever came to a new node while it ran counts.
        if let Some(active) = plan.resumes()
            && plan.record.is_of_first_release()
        {
            let hosts = new_hosts(snapshot, plan);
            let arrived = snapshot.pods().filter(|pod| {
                pod.node.as_ref().is_some_and(|node| hosts.contains_key(node))
                    && duration::since(pod.created, *active.start()) <= CLOCK_SLACK
                    && duration::since(*active.end(), pod.created) <= CLOCK_SLACK
            });
            arrived.for_each(|pod| moved.add(pod));
        }
        moved
    }

    pub(crate) fn add(&mut self, pod: &Pod) {
        revision(pod).into_iter().for_each(|revision| self.add_revision(revision));
    }

    fn add_revision(&mut self, revision: String) {
        self.latest.retain(|other| *other != revision);
        self.latest.push_back(revision.clone());
        if self.latest.len() > MOST_REMEMBERED {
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
