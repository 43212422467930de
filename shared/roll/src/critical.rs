//! Cluster-critical workloads that are unwell, whether or not the roll has moved them.
//!
//! kOps stops for any of them. We let a roll go on past one that was broken before it began, since the
//! roll may be its cure, but never take its last ready pod.

use std::collections::BTreeMap;

use kops_model::{
    NodeName, Snapshot,
    pod::{Critical, Pod},
};

use crate::new_nodes::{Excuses, service_of};

/// What the critical workloads in one reading keep a drain waiting for.
#[derive(Debug, Clone, Default)]
pub(crate) struct CriticalWorkloads {
    /// One that has more unready pods than before the roll.
    worse: Option<String>,
    /// By Node, one that has unready pods and all its ready pods there.
    last_ready: BTreeMap<NodeName, String>,
}

impl CriticalWorkloads {
    pub(crate) fn of(snapshot: &Snapshot, excuses: &Excuses) -> Self {
        // A pod that names a Node which is gone will never start, and no node that we keep would help it.
        let is_orphan = |pod: &Pod| {
            let mut nodes = snapshot.kube.iter().flat_map(|kube| &kube.nodes);
            !pod.ready && pod.node.as_ref().is_some_and(|name| nodes.all(|node| node.name != *name))
        };
        let mut pods = BTreeMap::<_, Vec<&Pod>>::new();
        for pod in snapshot.pods().filter(|pod| pod.traits.critical == Some(Critical::Cluster)) {
            if let Some(workload) = service_of(pod)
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
            if unready.len() > excuses.of(workload) {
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

    /// What a drain of `node` waits for.
    pub(crate) fn hold(&self, node: &NodeName) -> Option<&str> {
        self.worse.as_deref().or(self.last_ready.get(node).map(String::as_str))
    }
}
