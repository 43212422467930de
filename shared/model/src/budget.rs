//! Pod disruption budgets, and which pods they cover.

use std::{collections::BTreeMap, fmt};

use serde::Deserialize;

use crate::{pod::Pod, yaml::or_default};

/// The fields of a PodDisruptionBudget that tell whether an eviction will be allowed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Budget {
    /// `metadata.namespace`. A budget covers only pods in its own namespace.
    pub namespace: String,
    /// `metadata.name`.
    pub name: String,
    /// An empty selector covers every pod in the namespace, and an absent one covers none.
    pub selector: Option<Selector>,
    /// Whether unready pods may always be evicted.
    pub always_allow_unready: bool,
    /// Its status, unless the controller has yet to observe the current spec.
    pub status: Option<BudgetStatus>,
}

/// What a budget's controller last counted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct BudgetStatus {
    pub disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
    pub expected_pods: i32,
}

/// A Kubernetes label selector. All of its requirements must hold.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    /// Labels that must have these values.
    #[serde(deserialize_with = "or_default")]
    pub match_labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    match_expressions: Vec<Requirement>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    #[serde(deserialize_with = "or_default")]
    values: Vec<String>,
}

impl Selector {
    fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let is_met = |rule: &Requirement| {
            let value = labels.get(&rule.key);
            let listed = value.is_some_and(|value| rule.values.contains(value));
            match rule.operator.as_str() {
                "In" => listed,
                "NotIn" => !listed,
                "Exists" => value.is_some(),
                "DoesNotExist" => value.is_none(),
                _ => false,
            }
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(is_met)
    }
}

impl Budget {
    /// Whether `pod` is in its namespace and matches its selector.
    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace == pod.traits.namespace
            && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.traits.labels))
    }

    /// Whether it allows an eviction now.
    pub fn is_open(&self) -> bool {
        self.status.is_some_and(|status| status.disruptions_allowed > 0)
    }

    /// Whether it would refuse to let `pod` go even if all its pods were healthy.
    pub fn never_releases(&self, pod: &Pod) -> bool {
        let needs_every_pod =
            self.status.is_some_and(|s| s.desired_healthy >= s.expected_pods && s.disruptions_allowed <= 0);
        needs_every_pod && (pod.ready || !self.always_allow_unready)
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(selector: &str) -> bool {
        let selector = serde_json::from_str(selector).unwrap();
        Budget { namespace: "default".into(), selector, ..Budget::default() }
            .covers(&crate::fixture::pod("web", "web-1", "n"))
    }

    #[test]
    fn selectors_follow_kubernetes() {
        assert!(covers("{}"));
        assert!(!covers("null"));
        assert!(covers(r#"{"matchLabels": {"app": "web"}}"#));
        assert!(!covers(r#"{"matchLabels": {"app": "db"}}"#));
        assert!(covers(r#"{"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["a"]}]}"#));
        assert!(!covers(r#"{"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}"#));
    }
}
