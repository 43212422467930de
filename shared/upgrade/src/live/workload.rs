//! What the rules keep of a Deployment, DaemonSet, StatefulSet or CronJob.

use kops_model::pod::{Workload, is_from_kops};
use serde_json::Value;

/// A workload in the cluster, with the parts of its pod template that rules read.
#[derive(Debug, Clone, Default)]
pub(crate) struct LiveWorkload {
    /// The kind, namespace and name.
    pub(crate) id: Workload,
    /// Whether this is one of kOps' add-ons, which the upgrade itself replaces.
    pub(crate) from_kops: bool,
    pub(crate) scaled_to_zero: bool,
    pub(crate) images: Vec<String>,
    /// The keys of the labels that a Node must have to run the pods. There is one list for each node
    /// affinity term, and a Node has to satisfy any one of the lists.
    pub(crate) required_node_labels: Vec<Vec<String>>,
    /// The keys of the `NoSchedule` taints that the pods tolerate. An empty key stands for all taints.
    pub(crate) tolerated_taints: Vec<String>,
    /// Whether the pods have tolerations in an annotation, as before Kubernetes 1.6.
    pub(crate) has_alpha_tolerations: bool,
    pub(crate) mounts_nfs: bool,
}

impl LiveWorkload {
    pub(crate) fn parse(kind: &str, object: &Value) -> Self {
        let metadata = &object["metadata"];
        let template =
            object.pointer("/spec/jobTemplate/spec/template").unwrap_or(&object["spec"]["template"]);
        let pod = &template["spec"];
        Self {
            id: Workload {
                kind: kind.into(),
                namespace: text(&metadata["namespace"]),
                name: text(&metadata["name"]),
            },
            from_kops: is_from_kops(|key| metadata["labels"][key].as_str()),
            scaled_to_zero: object["spec"]["replicas"] == 0,
            images: items(&pod["containers"]).map(|container| text(&container["image"])).collect(),
            required_node_labels: required_node_labels(pod),
            tolerated_taints: items(&pod["tolerations"])
                .filter(|toleration| matches!(toleration["effect"].as_str(), None | Some("" | "NoSchedule")))
                .map(|toleration| text(&toleration["key"]))
                .collect(),
            has_alpha_tolerations:
                template["metadata"]["annotations"]["scheduler.alpha.kubernetes.io/tolerations"].is_string(),
            mounts_nfs: items(&pod["volumes"]).any(|volume| volume["nfs"].is_object()),
        }
    }
}

/// The `nodeSelector` applies whichever affinity term matches, so its keys are added to every term's.
fn required_node_labels(pod: &Value) -> Vec<Vec<String>> {
    let selector_keys: Vec<_> =
        pod["nodeSelector"].as_object().into_iter().flat_map(|labels| labels.keys().cloned()).collect();
    let affinity = &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let mut alternatives = Vec::new();
    for term in items(&affinity["nodeSelectorTerms"]) {
        let term_keys = items(&term["matchExpressions"])
            .filter(|expression| matches!(expression["operator"].as_str(), Some("In" | "Exists")))
            .map(|expression| text(&expression["key"]));
        alternatives.push(term_keys.chain(selector_keys.iter().cloned()).collect());
    }
    if alternatives.is_empty() {
        alternatives.push(selector_keys);
    }
    alternatives
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
