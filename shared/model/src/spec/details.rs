//! What the specs say beyond the fields of [`Specs`](super::Specs).

use std::collections::BTreeMap;

use serde_json::Value;

use super::Role;
use crate::GroupName;

/// The stored Cluster and its InstanceGroups, whole.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct SpecDocuments {
    /// The Cluster. `Null` without a state store.
    pub cluster: Value,
    /// The InstanceGroups.
    pub groups: BTreeMap<GroupName, Value>,
}

/// Further fields of a group's spec.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct GroupDetails {
    /// The labels that the specs give its Nodes, without those that kOps adds.
    pub node_labels: BTreeMap<String, String>,
    /// `taints`, each as `key=value:effect`.
    pub taints: Vec<String>,
    /// `rootVolumeSize`, in GiB.
    pub root_volume_size: Option<u64>,
    /// Whether it has a `mixedInstancesPolicy`, whose types take the place of `machineType`.
    pub has_mixed_types: bool,
}

impl GroupDetails {
    /// Reads them from a stored Cluster and one of its InstanceGroups.
    pub fn read(cluster: &Value, group: &Value, role: Role) -> Self {
        let spec = &group["spec"];
        let kubelet = if role == Role::ControlPlane { "masterKubelet" } else { "kubelet" };
        let mut details = Self {
            root_volume_size: spec["rootVolumeSize"].as_u64().filter(|size| *size > 0),
            has_mixed_types: !spec["mixedInstancesPolicy"].is_null(),
            ..Self::default()
        };
        // As in kOps, a later one wins.
        for owner in [&cluster["spec"][kubelet], &spec["kubelet"], spec] {
            for (key, value) in owner["nodeLabels"].as_object().into_iter().flatten() {
                details.node_labels.insert(key.clone(), text(value));
            }
        }
        details.taints.extend(spec["taints"].as_array().into_iter().flatten().map(text));
        details
    }
}

/// A scalar as text. YAML reads an unquoted `true` or `1` as something else.
pub(super) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn node_labels_come_from_three_places() {
        let cluster = json!({"spec": {
            "kubelet": {"nodeLabels": {"a": "cluster", "b": "cluster"}},
            "masterKubelet": {"nodeLabels": {"m": ""}},
        }});
        let group = json!({"spec": {"kubelet": {"nodeLabels": {"b": "kubelet", "c": "kubelet"}}, "nodeLabels": {"c": true}}});
        let labels = |role| json!(GroupDetails::read(&cluster, &group, role).node_labels);
        assert_eq!(labels(Role::Node), json!({"a": "cluster", "b": "kubelet", "c": "true"}));
        assert_eq!(labels(Role::ControlPlane), json!({"m": "", "b": "kubelet", "c": "true"}));
    }
}
