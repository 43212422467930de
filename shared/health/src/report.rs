//! The result of a health check. It serializes to the same JSON as in kOps.

use std::{collections::BTreeMap, fmt::Display};

use kops_model::{GroupName, NodeName, Skipped, snapshot::Group, spec::GroupSpec, taints::SPEC_TAINTS};
use serde::Serialize;

/// What one health check found. The cluster is healthy if there are no failures.
///
/// Empty lists are left out of the JSON, as in kOps.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Report {
    /// What makes the cluster unhealthy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<Failure>,
    /// The Nodes of the cluster's instances.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeStatus>,
    /// Problems that do not make the cluster unhealthy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
    /// The checks that could not be made, each with the reason.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
}

impl Report {
    /// Sorts every list, so that the same cluster always gives the same output.
    pub fn sort(&mut self) {
        self.failures.sort_by(|a, b| (a.kind, &a.name, &a.message).cmp(&(b.kind, &b.name, &b.message)));
        self.nodes.sort_by(|a, b| a.name.cmp(&b.name));
        self.warnings.sort();
        self.skipped.sort();
    }

    pub(crate) fn warn(&mut self, kind: &'static str, name: impl Display, message: String) {
        self.warnings.push(Warning { kind, name: name.to_string(), message });
    }
}

/// One reason why a cluster is unhealthy.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    /// What kind of thing failed, such as `Node`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// The thing that failed: a Node's name, an instance id, or a pod's `namespace/name`, for example.
    pub name: String,
    /// What is wrong, in kOps' words if kOps has this failure too.
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    instance_group: Option<GroupObject>,
    /// The cause, where it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

/// kOps prints the whole InstanceGroup inside a failure.
#[derive(Debug, Clone, PartialEq, Serialize)]
struct GroupObject {
    metadata: GroupMetadata,
    spec: GroupSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
struct GroupMetadata {
    name: GroupName,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<String, String>,
}

impl Failure {
    pub(crate) fn new(kind: &'static str, name: impl Display, message: String) -> Self {
        Self { kind, name: name.to_string(), message, instance_group: None, hint: None }
    }

    pub(crate) fn in_group(self, group: &Group) -> Self {
        let mut metadata = GroupMetadata { name: group.name().clone(), labels: group.spec.labels.clone() };
        metadata.labels.remove(SPEC_TAINTS);
        Self { instance_group: Some(GroupObject { metadata, spec: group.spec.spec.clone() }), ..self }
    }

    pub(crate) fn with_hint(self, hint: Option<String>) -> Self {
        Self { hint, ..self }
    }

    /// The instance group that the failure is confined to. `None` if it concerns the whole cluster.
    pub fn group(&self) -> Option<&GroupName> {
        self.instance_group.as_ref().map(|group| &group.metadata.name)
    }

    /// The last line of the message, followed by the hint in parentheses.
    pub fn summary(&self) -> String {
        let message = self.message.lines().last().unwrap_or_default();
        self.hint.as_ref().map_or_else(|| message.to_owned(), |hint| format!("{message} ({hint})"))
    }
}

/// A problem that does not make the cluster unhealthy.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Warning {
    /// What kind of warning it is, such as `Cordoned`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// The Node, instance, group or field that the warning is about.
    pub name: String,
    /// The problem, as one line for the user.
    pub message: String,
}

/// A row of the node table.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct NodeStatus {
    /// The Node's `metadata.name`.
    pub name: NodeName,
    /// The label `topology.kubernetes.io/zone`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// The role of the Node's instance group, such as `control-plane`.
    pub role: &'static str,
    /// The label `kubernetes.io/hostname`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    /// The status of the `Ready` condition: `True`, `False` or `Unknown`.
    pub status: String,
    /// Whether the Node's instance is in a warm pool.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub warm: bool,
}
