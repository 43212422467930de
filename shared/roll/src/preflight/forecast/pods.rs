//! Joins pods with what they need, and with their volumes.

use std::collections::BTreeMap;

use kops_model::{
    NodeName,
    node::Node,
    pod::Pod,
    scheduling::{BoundVolume, PodNeeds, Scheduling},
};

use crate::plan::Plan;

pub(super) struct Pods<'a> {
    plan: &'a Plan,
    scheduling: &'a Scheduling,
    by_claim: BTreeMap<&'a str, &'a BoundVolume>,
}

/// A pod that a drain evicts, and that its controller then starts again.
pub(super) struct MovingPod<'a> {
    pub(super) pod: &'a Pod,
    pub(super) from: &'a Node,
    pub(super) needs: &'a PodNeeds,
    /// Its volumes that only some Nodes can reach.
    pub(super) volumes: Vec<&'a BoundVolume>,
}

impl<'a> Pods<'a> {
    pub(super) fn new(plan: &'a Plan, scheduling: &'a Scheduling, volumes: &'a [BoundVolume]) -> Self {
        let mut by_claim = BTreeMap::new();
        for volume in volumes {
            by_claim.insert(volume.claim.as_str(), volume);
        }
        Self { plan, scheduling, by_claim }
    }

    /// Every pod, with what it needs.
    pub(super) fn all(&self) -> impl Iterator<Item = (&'a Pod, &'a PodNeeds)> {
        self.scheduling.pods.iter().map(|(pod, needs)| (&**pod, &**needs))
    }

    pub(super) fn moving_off(&self, drained: &BTreeMap<&'a NodeName, &'a Node>) -> Vec<MovingPod<'a>> {
        let is_own = |pod: &Pod| self.plan.policy.own_pod.as_ref().is_some_and(|own| own.uid == pod.uid);
        let moves = |pod: &Pod| {
            pod.is_active() && !pod.stays_with_node() && pod.traits.owner.is_some() && !is_own(pod)
        };
        let moving = self.all().filter(|(pod, _)| moves(pod)).filter_map(|(pod, needs)| {
            let from = drained.get(pod.node.as_ref()?)?;
            let volumes = needs.claims.iter().filter_map(|claim| self.by_claim.get(claim.as_str()).copied());
            let volumes = volumes.filter(|volume| !volume.nodes.is_empty()).collect();
            Some(MovingPod { pod, from, needs, volumes })
        });
        moving.collect()
    }
}

impl MovingPod<'_> {
    /// Whether the labels and taints of `node` let the pod's successor run there.
    pub(super) fn may_run_on(&self, node: &Node) -> bool {
        // The caller judges a cordon, which may be the roll's own.
        let mut taints = node.taints.iter().filter(|it| it.key != "node.kubernetes.io/unschedulable");
        self.needs.nodes.allows(node)
            && self.volumes.iter().all(|volume| volume.nodes.allows(node))
            && taints.all(|taint| self.needs.tolerates(taint))
    }

    /// The same for all pods that need the same, so that an answer for one can be kept for the others.
    pub(super) fn needs_id(&self) -> usize {
        std::ptr::from_ref(self.needs).addr()
    }
}
