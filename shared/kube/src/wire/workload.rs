//! Deployments, DaemonSets and the like, read for their images and for how many pods they have.

use kops_model::{
    node::Condition,
    pod::{Critical, EmptyWorkload, SystemImage, Workload, is_from_kops},
};
use serde::Deserialize;

use super::common::{Container, Meta};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireWorkload {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    replicas: Option<u32>,
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    priority_class_name: String,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    replicas: u32,
    ready_replicas: u32,
    number_ready: u32,
    desired_number_scheduled: u32,
    current_number_scheduled: u32,
    conditions: Vec<Condition>,
}

impl WireWorkload {
    /// The workload's images, if it is in `kube-system` and not scaled to zero.
    pub fn system_images(&self, kind: &str) -> Vec<SystemImage> {
        let Meta { namespace, name, labels, .. } = &self.metadata;
        if namespace != "kube-system" || self.spec.replicas == Some(0) {
            return Vec::new();
        }
        let workload = Workload { kind: kind.into(), namespace: namespace.clone(), name: name.clone() };
        let from_kops = is_from_kops(|key| labels.get(key).map(String::as_str));
        let images = self.spec.template.spec.containers.iter().map(|it| it.image.clone());
        images.map(|image| SystemImage { workload: workload.clone(), image, from_kops }).collect()
    }

    /// Whether all the desired pods are ready. For a Job, whether it has completed.
    pub fn is_fully_ready(&self, kind: &str) -> bool {
        let Self { metadata, spec, status } = self;
        let is_current = status.observed_generation >= metadata.generation;
        match kind {
            "Job" => status.conditions.iter().any(|it| it.kind == "Complete" && it.status == "True"),
            "DaemonSet" => is_current && status.number_ready >= status.desired_number_scheduled,
            _ => is_current && status.ready_replicas >= spec.replicas.unwrap_or(1),
        }
    }

    /// `None` unless the workload is critical, should have pods and has none.
    pub fn into_empty_workload(self, kind: &str) -> Option<EmptyWorkload> {
        let Self { metadata, spec, status } = self;
        let critical = Critical::from_class(&spec.template.spec.priority_class_name)?;
        let wanted = spec.replicas.unwrap_or(status.desired_number_scheduled);
        let has_pods = status.replicas > 0 || status.current_number_scheduled > 0;
        if wanted == 0 || has_pods || metadata.deletion_timestamp.is_some() {
            return None;
        }
        let failure = status.conditions.iter().find(|it| it.kind == "ReplicaFailure" && it.status == "True");
        Some(EmptyWorkload {
            workload: Workload { kind: kind.into(), namespace: metadata.namespace, name: metadata.name },
            critical,
            wanted,
            trouble: failure.and_then(Condition::explanation),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_workload_is_fully_ready_only_on_a_current_status_with_every_pod_ready() {
        let is_fully_ready = |kind: &str, status: Value| {
            let object = json!({"metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": status});
            serde_json::from_value::<WireWorkload>(object).unwrap().is_fully_ready(kind)
        };
        assert!(is_fully_ready("Deployment", json!({"observedGeneration": 2, "readyReplicas": 2})));
        assert!(!is_fully_ready(
            "Deployment",
            json!({"observedGeneration": 2, "replicas": 2, "readyReplicas": 1})
        ));
        assert!(!is_fully_ready("Deployment", json!({"observedGeneration": 1, "readyReplicas": 2})));
        let daemons =
            |ready| json!({"observedGeneration": 2, "desiredNumberScheduled": 3, "numberReady": ready});
        assert!(is_fully_ready("DaemonSet", daemons(3)) && !is_fully_ready("DaemonSet", daemons(2)));
        assert!(!is_fully_ready("DaemonSet", json!({})));
        assert!(is_fully_ready("Job", json!({"conditions": [{"type": "Complete", "status": "True"}]})));
        assert!(!is_fully_ready("Job", json!({"conditions": [{"type": "Failed", "status": "True"}]})));
    }

    #[test]
    fn only_a_critical_workload_that_wants_pods_and_has_none_is_empty() {
        let wanted = |class: &str, replicas: Option<u32>, status: Value| {
            let spec = json!({"replicas": replicas, "template": {"spec": {"priorityClassName": class}}});
            let workload: WireWorkload =
                serde_json::from_value(json!({"spec": spec, "status": status})).unwrap();
            workload.into_empty_workload("").map(|empty| empty.wanted)
        };
        let critical = "system-node-critical";
        assert_eq!(wanted(critical, Some(2), json!({})), Some(2));
        assert_eq!(wanted(critical, None, json!({"desiredNumberScheduled": 3})), Some(3));
        assert_eq!(
            wanted(critical, None, json!({"desiredNumberScheduled": 3, "currentNumberScheduled": 1})),
            None
        );
        assert_eq!(wanted(critical, Some(2), json!({"replicas": 1})), None);
        assert_eq!(wanted(critical, Some(0), json!({})), None);
        assert_eq!(wanted("", Some(2), json!({})), None);
    }
}
