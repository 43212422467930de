//! What decides where a pod can run: its requests, the Nodes that it selects, and its volumes.

mod requirement;
mod resources;

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;

pub use self::{
    requirement::{Label, NodeRequirement},
    resources::{Resources, parse_quantity},
};
use crate::{NodeName, node::Taint, pod::Pod};

/// The pods and Nodes of one reading, as the scheduler sees them.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Scheduling {
    /// Every pod, with what it needs.
    pub pods: Vec<(Arc<Pod>, Arc<PodNeeds>)>,
    /// Each Node's `status.allocatable`.
    pub allocatable: BTreeMap<NodeName, Resources>,
}

/// What a pod needs of a Node. The replicas of a workload share one copy.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PodNeeds {
    /// What the scheduler reserves for it, including one of the Node's `pods`.
    pub requests: Resources,
    /// Its `nodeSelector` and required node affinity.
    pub nodes: NodeRequirement,
    /// `spec.tolerations`.
    pub tolerations: Vec<Toleration>,
    /// The persistent volume claims that it mounts, as `namespace/name`.
    pub claims: Vec<String>,
    /// The names of its generic ephemeral volumes. Each has a claim `<pod>-<name>`, which ends with the pod.
    pub ephemeral_volumes: Vec<String>,
}

impl PodNeeds {
    /// Whether the scheduler may put the pod on a Node with this taint.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        taint.effect == "PreferNoSchedule" || self.tolerations.iter().any(|it| it.tolerates(taint))
    }
}

/// An entry of a pod's `spec.tolerations`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

impl Toleration {
    /// Whether it lets a pod onto a cordoned Node.
    pub fn tolerates_cordon(&self) -> bool {
        self.matches("node.kubernetes.io/unschedulable", "", "NoSchedule")
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        self.matches(&taint.key, taint.value.as_deref().unwrap_or_default(), &taint.effect)
    }

    fn matches(&self, key: &str, value: &str, effect: &str) -> bool {
        let matches_taint = match self.operator.as_str() {
            "Exists" => self.key.is_empty() || self.key == key,
            "" | "Equal" => self.key == key && self.value == value,
            // Newer operators compare numbers. Taking them as met raises no false alarm.
            _ => self.key == key,
        };
        matches_taint && (self.effect.is_empty() || self.effect == effect)
    }
}

/// A PersistentVolume that is bound to a claim.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct BoundVolume {
    /// `metadata.name`.
    pub name: String,
    /// Its claim, as `namespace/name`.
    pub claim: String,
    /// Whether it is a path on a node: a `local` or `hostPath` volume.
    pub is_node_path: bool,
    /// Whether its access modes let several nodes mount it.
    pub is_for_many_nodes: bool,
    /// The Nodes that can reach it.
    pub nodes: NodeRequirement,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn tolerations_follow_kubernetes() {
        let tolerates = |toleration: Value, effect: &str| {
            let needs = PodNeeds {
                tolerations: vec![serde_json::from_value(toleration).unwrap()],
                ..PodNeeds::default()
            };
            needs.tolerates(&Taint {
                key: "team".into(),
                value: Some("a".into()),
                effect: effect.into(),
                ..Taint::default()
            })
        };
        assert!(tolerates(json!({"operator": "Exists"}), "NoExecute"));
        assert!(tolerates(json!({"key": "team", "value": "a"}), "NoSchedule"));
        assert!(tolerates(json!({"key": "other"}), "PreferNoSchedule"));
        assert!(!tolerates(json!({"key": "team", "value": "b"}), "NoSchedule"));
        assert!(!tolerates(json!({"key": "other", "operator": "Exists"}), "NoSchedule"));
        assert!(!tolerates(json!({"operator": "Exists", "effect": "NoExecute"}), "NoSchedule"));
    }
}
