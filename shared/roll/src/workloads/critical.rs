//! Finds cluster-critical workloads that are unhealthy, whether or not the roll has evicted them.
//!
//! kOps stops for any of them. We go on past one that was broken before the roll began, since the roll
//! may be what fixes it. But we never evict its last ready pod.

use std::collections::BTreeMap;

use kops_model::{
    NodeName,
    pod::{Critical, Pod},
    snapshot::Snapshot,
};

use super::{allowance::UnreadyAllowance, long_running_owner};

/// What a drain must wait for because of the critical workloads in one reading.
#[derive(Debug, Clone, Default)]
pub(crate) struct CriticalWorkloads {
    /// Set if one has more unready pods than before the roll. It holds up every drain.
    worse: Option<String>,
    /// The Nodes that have all the ready pods of a workload whose other pods are unready.
    last_ready: BTreeMap<NodeName, String>,
}

impl CriticalWorkloads {
    pub(crate) fn of(snapshot: &Snapshot, allowance: &UnreadyAllowance) -> Self {
        // A pod that names a Node which is gone will never start, and no node that we keep would help it.
        let is_orphan = |pod: &Pod| {
            !pod.ready
                && pod.node.as_ref().is_some_and(|name| snapshot.nodes().all(|node| node.name != *name))
        };
        let mut pods = BTreeMap::<_, Vec<&Pod>>::new();
        for pod in snapshot.pods().filter(|pod| pod.traits.critical == Some(Critical::Cluster)) {
            if let Some(workload) = long_running_owner(pod)
                && pod.is_active()
                && !pod.stays_with_node()
                && !is_orphan(pod)
            {
                pods.entry(workload).or_default().push(pod);
            }
        }
        let mut found = Self::default();
        for (workload, pods) in pods {
            let (ready, unready): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| pod.ready);
            let Some(example) = unready.first().map(|pod| pod.describe()) else { continue };
            if unready.len() > allowance.of(workload) {
                found.worse = Some(format!("the critical {workload} to be ready ({example})"));
            }
            if let Some(node) = ready.first().and_then(|pod| pod.node.as_ref())
                && ready.iter().all(|pod| pod.node.as_ref() == Some(node))
            {
                let message = format!(
                    "the critical {workload} to have a ready pod besides those on {node} ({example})"
                );
                found.last_ready.insert(node.clone(), message);
            }
        }
        found
    }

    /// What to wait for, if one has more unready pods than before the roll.
    pub(crate) fn worse(&self) -> Option<&str> {
        self.worse.as_deref()
    }

    /// What a drain of `node` must wait for, if anything.
    pub(crate) fn waiting_for(&self, node: &NodeName) -> Option<&str> {
        self.worse.as_deref().or(self.last_ready.get(node).map(String::as_str))
    }
}
