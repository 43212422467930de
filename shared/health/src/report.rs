//! Findings, in the shape of kOps' JSON.

use std::{collections::BTreeMap, fmt::Display};

use kops_model::{GroupName, NodeName, Skipped, snapshot::Group, spec::GroupSpec, taints::SPEC_TAINTS};
use serde::Serialize;

/// What one look at a cluster found. Empty lists are left out of its JSON, as in kOps.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Report {
    /// What makes the cluster unhealthy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<Failure>,
    /// The Nodes of the cluster's instances.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeStatus>,
    /// What deserves a look, and leaves the verdict alone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
    /// The checks that were not made.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
}

impl Report {
    /// Puts every list in its stable order.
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
    /// Which one.
    pub name: String,
    /// How.
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    instance_group: Option<GroupObject>,
    /// The cause, where it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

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

    pub(crate) fn of(self, group: &Group) -> Self {
        let mut metadata = GroupMetadata { name: group.name().clone(), labels: group.spec.labels.clone() };
        metadata.labels.remove(SPEC_TAINTS);
        Self { instance_group: Some(GroupObject { metadata, spec: group.spec.spec.clone() }), ..self }
    }

    pub(crate) fn hint(self, hint: Option<String>) -> Self {
        Self { hint, ..self }
    }

    /// The instance group that it belongs to.
    pub fn group(&self) -> Option<&GroupName> {
        self.instance_group.as_ref().map(|group| &group.metadata.name)
    }

    /// Its message on one line, followed by its hint.
    pub fn summary(&self) -> String {
        let message = self.message.lines().last().unwrap_or_default();
        self.hint.as_ref().map_or_else(|| message.to_owned(), |hint| format!("{message} ({hint})"))
    }
}

/// Something that deserves a look.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Warning {
    /// What kind of warning it is, such as `Cordoned`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// What it is about.
    pub name: String,
    /// What was seen.
    pub message: String,
}

/// A row of the node table.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct NodeStatus {
    /// The Node.
    pub name: NodeName,
    /// Its zone label.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// Its group's role.
    pub role: &'static str,
    /// Its hostname label.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    /// The status of its `Ready` condition.
    pub status: String,
    /// Whether its instance is in a warm pool.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub warm: bool,
}
