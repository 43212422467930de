//! The Nodes that pods can move to: those that exist, and those that the groups would launch.

use std::collections::BTreeMap;

use kops_model::{
    NodeName, Role, Standing,
    marks::Mark,
    node::{GROUP_LABEL, Node, Taint},
    scheduling::{Label, NodeRequirement},
    snapshot::{Group, Snapshot},
    spec::GroupDetails,
};

use super::{Details, pods::MovingPod};
use crate::{plan::Plan, preflight::warnings::drained_nodes};

/// How the keys begin of labels that the kubelet, kOps, the cloud or a well-known agent gives a new Node.
const AUTOMATIC_LABELS: [&str; 13] = [
    "beta.kubernetes.io/",
    "failure-domain.",
    "feature.node.kubernetes.io/",
    "k8s.io/",
    "karpenter.",
    "kops.k8s.io/",
    "kubernetes.io/",
    "node-role.kops.k8s.io/",
    "node-role.kubernetes.io/master",
    "node-role.kubernetes.io/spot-worker",
    "node.kubernetes.io/",
    "nvidia.com/",
    "topology.",
];

pub(super) struct Places<'a> {
    pub(super) plan: &'a Plan,
    pub(super) snapshot: &'a Snapshot,
    /// The Nodes that the plan drains.
    pub(super) drained: BTreeMap<&'a NodeName, &'a Node>,
    /// The Nodes that take pods now, drained ones too.
    pub(super) open: Vec<&'a Node>,
    /// One for each group that can have a Node.
    pub(super) next: Vec<NextNode<'a>>,
}

/// What is known of the Node that a group would launch.
pub(super) struct NextNode<'a> {
    pub(super) group: &'a Group,
    /// The zones that it may be in. Empty if they are not known.
    pub(super) zones: Vec<&'a str>,
    details: Option<&'a GroupDetails>,
    taints: Vec<Taint>,
    may_reuse_name: bool,
}

impl<'a> Places<'a> {
    pub(super) fn new(plan: &'a Plan, snapshot: &'a Snapshot, details: &'a Details) -> Self {
        let mut open: BTreeMap<_, _> = snapshot.nodes().map(|node| (&node.name, &**node)).collect();
        for (_, instance) in snapshot.instances().filter(|(_, it)| it.standing == Standing::Leaving) {
            instance.node_name().and_then(|name| open.remove(name));
        }
        // The roll lifts the cordon that an earlier run has left on a Node which stays.
        let is_uncordoned_by_us =
            |node: &Node| node.marks().contains(&Mark::Cordon) && !node.marks().contains(&Mark::Drain);
        let takes_pods = |node: &&Node| {
            node.is_ready()
                && node.removed_by().is_none()
                && (!node.unschedulable || is_uncordoned_by_us(node))
        };
        let can_have_nodes = |group: &&Group| {
            group.role() != Role::Bastion
                && (group.spec.is_karpenter() || group.pool.as_ref().is_some_and(|pool| pool.max > 0))
        };
        let next = snapshot.groups.iter().filter(can_have_nodes).map(|group| NextNode {
            group,
            zones: zones_of(snapshot, group).unwrap_or_default(),
            details: details.get(group.name()).filter(|_| !group.spec.is_karpenter()),
            taints: lasting_taints(snapshot, group),
            may_reuse_name: plan.cloud.reuses_names,
        });
        Self {
            plan,
            snapshot,
            drained: drained_nodes(plan, snapshot),
            open: open.into_values().filter(takes_pods).collect(),
            next: next.collect(),
        }
    }

    pub(super) fn is_drained(&self, node: &Node) -> bool {
        self.drained.contains_key(&node.name)
    }
}

fn zones_of<'a>(snapshot: &'a Snapshot, group: &Group) -> Option<Vec<&'a str>> {
    let mut zones = Vec::new();
    for name in &group.spec.spec.subnets {
        let subnet = snapshot.specs.cluster.spec.subnets.iter().find(|subnet| subnet.name == *name)?;
        let zone = subnet.zone.as_deref().filter(|zone| !zone.is_empty())?;
        if !zones.contains(&zone) {
            zones.push(zone);
        }
    }
    Some(zones)
}

/// The taints that the group's Nodes are meant to have.
fn lasting_taints(snapshot: &Snapshot, group: &Group) -> Vec<Taint> {
    let Some(node) = group.instances.iter().find_map(|it| it.node.as_deref()) else { return Vec::new() };
    let is_meant = |taint: &&Taint| {
        !taint.marks_a_fault() && snapshot.unexpected_taints(group, node).all(|other| other != *taint)
    };
    node.taints.iter().filter(is_meant).cloned().collect()
}

impl NextNode<'_> {
    /// Whether the pod's successor may run on it, if it is launched in `zone`.
    pub(super) fn may_take(&self, pod: &MovingPod<'_>, zone: Option<&str>) -> bool {
        self.may_meet(&pod.needs.nodes, zone)
            && pod.volumes.iter().all(|volume| self.may_meet(&volume.nodes, zone))
            && self.taints.iter().all(|taint| pod.needs.tolerates(taint))
    }

    fn may_meet(&self, requirement: &NodeRequirement, zone: Option<&str>) -> bool {
        requirement.may_allow(&|key| self.label(key, zone))
    }

    fn label<'a>(&'a self, key: &str, zone: Option<&'a str>) -> Label<'a> {
        if matches!(key, NodeRequirement::NAME | "kubernetes.io/hostname") {
            // No rule can name a Node that does not exist yet.
            return if self.may_reuse_name { Label::Unknown } else { Label::Is("a new name") };
        }
        if let Some(value) = self.details.and_then(|details| details.node_labels.get(key)) {
            return Label::Is(value);
        }
        let only_for = |role| if self.group.role() == role { Label::Is("") } else { Label::Absent };
        let is_automatic = AUTOMATIC_LABELS.iter().any(|start| key.starts_with(start));
        match key {
            GROUP_LABEL => Label::Is(self.group.name().as_str()),
            "node-role.kubernetes.io/node" => only_for(Role::Node),
            "node-role.kubernetes.io/control-plane" => only_for(Role::ControlPlane),
            "node-role.kubernetes.io/api-server" if self.group.role() == Role::ControlPlane => Label::Unknown,
            "node-role.kubernetes.io/api-server" => only_for(Role::ApiServer),
            "node.kubernetes.io/instance-type" | "beta.kubernetes.io/instance-type" => {
                self.machine_type().map_or(Label::Unknown, Label::Is)
            }
            // Each storage driver has a key of its own for the zone.
            _ if is_automatic && key.ends_with("/zone") => zone.map_or(Label::Unknown, Label::Is),
            _ if is_automatic || self.details.is_none() => Label::Unknown,
            _ => Label::Absent,
        }
    }

    /// The type, if the group has only one.
    fn machine_type(&self) -> Option<&str> {
        self.details.filter(|details| !details.has_mixed_types)?;
        self.group.spec.spec.machine_type.as_deref().filter(|name| !name.is_empty() && !name.contains(','))
    }
}
