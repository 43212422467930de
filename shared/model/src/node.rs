//! A Kubernetes Node, reduced to the fields that the plugins read.

pub(crate) mod membership;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{InstanceId, NodeName, Role, version::Version};

/// The label that names a Node's instance group. Many clusters do not have it.
pub const GROUP_LABEL: &str = "kops.k8s.io/instancegroup";
/// The annotation by which kOps' addons, or an operator, ask for a Node's replacement.
pub const NEEDS_UPDATE: &str = "kops.k8s.io/needs-update";
/// The label that takes a Node out of Service load balancers.
pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// A controller that takes Nodes out of the cluster, and the signs that it leaves on them.
struct RemovingController {
    name: &'static str,
    taints: &'static [&'static str],
    /// What it writes in [`EXCLUDE_LABEL`] when it cordons a Node.
    exclude_label: Option<&'static str>,
}

const REMOVING_CONTROLLERS: [RemovingController; 3] = [
    RemovingController {
        name: "cluster-autoscaler",
        taints: &["ToBeDeletedByClusterAutoscaler"],
        exclude_label: None,
    },
    RemovingController {
        name: "Karpenter",
        taints: &["karpenter.sh/disrupted", "karpenter.sh/disruption"],
        exclude_label: Some("karpenter"),
    },
    RemovingController {
        name: "the node termination handler",
        taints: &[
            "aws-node-termination-handler/spot-itn",
            "aws-node-termination-handler/scheduled-maintenance",
            "aws-node-termination-handler/asg-lifecycle-termination",
        ],
        exclude_label: Some("aws-node-termination-handler"),
    },
];

/// A Kubernetes Node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    /// `metadata.name`. A later machine may get the same one.
    pub name: NodeName,
    /// `metadata.uid`, which tells apart two Nodes that had one name.
    pub uid: String,
    /// The version that a write must match.
    pub resource_version: String,
    /// `spec.providerID`. Empty until the kubelet or the cloud controller has set it.
    pub provider_id: String,
    /// `metadata.labels`.
    pub labels: BTreeMap<String, String>,
    /// `metadata.annotations`.
    pub annotations: BTreeMap<String, String>,
    /// `spec.taints`.
    pub taints: Vec<Taint>,
    /// Whether it is cordoned.
    pub unschedulable: bool,
    /// `status.conditions`.
    pub conditions: Vec<Condition>,
    /// The names in `status.volumesAttached`.
    pub volumes: Vec<String>,
    /// The software that it runs.
    pub info: NodeInfo,
}

/// `status.nodeInfo`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct NodeInfo {
    pub kubelet_version: String,
    pub container_runtime_version: String,
    pub os_image: String,
}

/// A taint, with every field, since a patch writes the whole list back.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Taint {
    pub key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

/// A condition of a Node or a pod.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    /// Its reason and message as one phrase, if it has either.
    pub fn explanation(&self) -> Option<String> {
        explain(&self.reason, &self.message)
    }
}

/// Kubernetes' usual pair of reason and message as one phrase, if either is set.
pub fn explain(reason: &str, message: &str) -> Option<String> {
    match (reason, message) {
        ("", "") => None,
        (text, "") | ("", text) => Some(text.to_owned()),
        _ => Some(format!("{reason}: {message}")),
    }
}

/// The instance behind a Node. One that has yet to get its provider id is found by its name, which on AWS
/// begins with the instance's id.
pub fn instance_behind(provider_id: &str, name: &str) -> InstanceId {
    instance_in(provider_id).unwrap_or_else(|| name.split('.').next().unwrap_or(name).into())
}

fn instance_in(provider_id: &str) -> Option<InstanceId> {
    let (parent, id) = provider_id.rsplit_once('/')?;
    if id.is_empty() {
        return None;
    }
    // Azure numbers the machines of each scale set from 0, and names them `<set>_<number>`.
    if let Some((_, path)) = parent.to_ascii_lowercase().split_once("/virtualmachinescalesets/") {
        let set = path.split('/').next().unwrap_or(path);
        return Some(format!("{set}_{id}").into());
    }
    Some(id.into())
}

impl Node {
    /// The instance that its provider id names.
    pub fn instance(&self) -> Option<InstanceId> {
        instance_in(&self.provider_id)
    }

    /// The instance group in its label. Without that label, the name of its role.
    pub fn group(&self) -> &str {
        self.labels.get(GROUP_LABEL).map_or(self.role().lower(), String::as_str)
    }

    /// The version of its runtime, if that is containerd.
    pub fn containerd(&self) -> Option<Version> {
        Version::of_package(self.info.container_runtime_version.strip_prefix("containerd://")?)
    }

    /// Its condition of type `kind`, such as `Ready`.
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// The status of its `Ready` condition: `True`, `False` or `Unknown`.
    pub fn ready_status(&self) -> &str {
        self.condition("Ready").map_or("Unknown", |ready| &ready.status)
    }

    /// Whether it is Ready and its network is not known to be down.
    pub fn is_ready(&self) -> bool {
        self.ready_status() == "True" && self.network_down().is_none()
    }

    /// The reason and message of the condition that keeps it from being ready.
    pub fn why_unready(&self) -> Option<String> {
        let unready = self.condition("Ready").filter(|ready| ready.status != "True");
        unready.or(self.network_down()).and_then(Condition::explanation)
    }

    fn network_down(&self) -> Option<&Condition> {
        self.condition("NetworkUnavailable").filter(|condition| condition.status == "True")
    }

    /// Whether it has a taint with this key.
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// The controller that is taking it out of the cluster, if one is.
    pub fn removed_by(&self) -> Option<&'static str> {
        for taint in &self.taints {
            if let Some(controller) =
                REMOVING_CONTROLLERS.iter().find(|it| it.taints.contains(&taint.key.as_str()))
            {
                return Some(controller.name);
            }
        }
        // With kOps' defaults the termination handler sets no taint, and neither does an old Karpenter. Both
        // cordon the Node and put their name in a label. That label stays if someone uncordons the Node.
        if !self.unschedulable {
            return None;
        }
        let label = self.labels.get(EXCLUDE_LABEL)?;
        let controller = REMOVING_CONTROLLERS.iter().find(|it| it.exclude_label == Some(label))?;
        Some(controller.name)
    }

    /// The role that its labels give it.
    pub fn role(&self) -> Role {
        let labelled = |role: &str| self.labels.contains_key(&format!("node-role.kubernetes.io/{role}"));
        if labelled("control-plane") || labelled("master") {
            Role::ControlPlane
        } else if labelled("api-server") {
            Role::ApiServer
        } else {
            Role::Node
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn machines_of_two_azure_scale_sets_are_told_apart() {
        let azure = "azure:///subscriptions/s/resourceGroups/r/providers/Microsoft.Compute";
        let ids = [
            format!("{azure}/virtualMachineScaleSets/nodes.a.test/virtualMachines/0"),
            format!("{azure}/virtualmachinescalesets/cp.masters.a.test/virtualmachines/0"),
            "aws:///eu-west-1a/i-1".into(),
            "gce://project/zone/nodes-x1".into(),
        ];
        let found = ids.map(|id| instance_behind(&id, "name").to_string());
        assert_eq!(found, ["nodes.a.test_0", "cp.masters.a.test_0", "i-1", "nodes-x1"]);
    }

    #[test]
    fn a_cordon_with_a_controllers_name_in_the_label_is_a_removal() {
        let removed_by = |unschedulable, value: &str| {
            let labels = [(EXCLUDE_LABEL.into(), value.into())].into();
            Node { unschedulable, labels, ..Node::default() }.removed_by()
        };
        assert_eq!(removed_by(true, "aws-node-termination-handler"), Some("the node termination handler"));
        assert_eq!(removed_by(true, "karpenter"), Some("Karpenter"));
        assert_eq!(removed_by(false, "aws-node-termination-handler"), None);
        assert_eq!(removed_by(true, ""), None);
        assert_eq!(removed_by(true, "true"), None);
    }
}
