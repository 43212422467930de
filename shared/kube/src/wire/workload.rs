//! Deployments, DaemonSets and the like, read for their images and for how many pods they have.

use kops_model::{
    node::Condition,
    pod::{Critical, EmptyWorkload, SystemImage, Workload, is_from_kops},
};
use serde::Deserialize;

use super::{Image, Meta};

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
    containers: Vec<Image>,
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
    /// Its images, if it is in `kube-system` and not scaled to zero.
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

    /// Whether it has all the ready pods that it wants, or as a Job has completed.
    pub fn is_whole(&self, kind: &str) -> bool {
        let Self { metadata, spec, status } = self;
        let is_current = status.observed_generation >= metadata.generation;
        match kind {
            "Job" => status.conditions.iter().any(|it| it.kind == "Complete" && it.status == "True"),
            "DaemonSet" => is_current && status.number_ready >= status.desired_number_scheduled,
            _ => is_current && status.ready_replicas >= spec.replicas.unwrap_or(1),
        }
    }

    /// The finding, if it is critical, wants pods and has none.
    pub fn if_empty(self, kind: &str) -> Option<EmptyWorkload> {
        let Self { metadata, spec, status } = self;
        let critical = Critical::from_class(&spec.template.spec.priority_class_name)?;
        let wanted = spec.replicas.unwrap_or(status.desired_number_scheduled);
        let empty = status.replicas == 0 && status.current_number_scheduled == 0;
        let failure = status.conditions.iter().find(|it| it.kind == "ReplicaFailure" && it.status == "True");
        (wanted > 0 && empty && metadata.deletion_timestamp.is_none()).then(|| EmptyWorkload {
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
    fn a_workload_is_whole_only_on_a_current_status_with_every_pod_ready() {
        let is_whole = |kind: &str, status: Value| {
            let object = json!({"metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": status});
            serde_json::from_value::<WireWorkload>(object).unwrap().is_whole(kind)
        };
        assert!(is_whole("Deployment", json!({"observedGeneration": 2, "readyReplicas": 2})));
        assert!(!is_whole("Deployment", json!({"observedGeneration": 2, "replicas": 2, "readyReplicas": 1})));
        assert!(!is_whole("Deployment", json!({"observedGeneration": 1, "readyReplicas": 2})));
        let daemons =
            |ready| json!({"observedGeneration": 2, "desiredNumberScheduled": 3, "numberReady": ready});
        assert!(is_whole("DaemonSet", daemons(3)) && !is_whole("DaemonSet", daemons(2)));
        assert!(!is_whole("DaemonSet", json!({})));
        assert!(is_whole("Job", json!({"conditions": [{"type": "Complete", "status": "True"}]})));
        assert!(!is_whole("Job", json!({"conditions": [{"type": "Failed", "status": "True"}]})));
    }

    #[test]
    fn only_a_critical_workload_that_wants_pods_and_has_none_is_empty() {
        let wanted = |class: &str, replicas: Option<u32>, status: Value| {
            let spec = json!({"replicas": replicas, "template": {"spec": {"priorityClassName": class}}});
            let workload: WireWorkload =
                serde_json::from_value(json!({"spec": spec, "status": status})).unwrap();
            workload.if_empty("").map(|empty| empty.wanted)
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
