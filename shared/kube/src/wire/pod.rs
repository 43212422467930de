//! Pods as the API sends them.

use std::{collections::BTreeMap, mem, sync::Arc};

use jiff::Timestamp;
use kops_model::{
    NodeName,
    node::{Condition, explain},
    pod::{Critical, Phase, Pod, PodTemplate, Workload},
    scheduling::{PodNeeds, Toleration},
};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    common::Resource,
    interner::Interner,
    needs::{Affinity, PodContainer, Quantities, Requirements, pod_requests},
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WirePod {
    metadata: PodMeta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMeta {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    creation_timestamp: Option<Timestamp>,
    deletion_timestamp: Option<IgnoredAny>,
    labels: BTreeMap<String, String>,
    annotations: Annotations,
    owner_references: Vec<Owner>,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<IgnoredAny>,
    #[serde(rename = "karpenter.sh/do-not-disrupt")]
    do_not_disrupt: Option<String>,
    #[serde(rename = "cluster-autoscaler.kubernetes.io/safe-to-evict")]
    safe_to_evict: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Owner {
    api_version: String,
    kind: String,
    name: String,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<NodeName>,
    priority_class_name: String,
    tolerations: Vec<Toleration>,
    volumes: Vec<Volume>,
    #[serde(deserialize_with = "kops_model::yaml::or_default")]
    containers: Vec<PodContainer>,
    init_containers: Vec<PodContainer>,
    resources: Requirements,
    overhead: Quantities,
    node_selector: BTreeMap<String, String>,
    affinity: Affinity,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    #[serde(default)]
    name: String,
    empty_dir: Option<EmptyDir>,
    persistent_volume_claim: Option<Claim>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Claim {
    claim_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EmptyDir {
    medium: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: Phase,
    reason: String,
    message: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    ready: bool,
    state: ContainerState,
}

#[derive(Default, Deserialize)]
struct ContainerState {
    waiting: Option<StateDetail>,
    terminated: Option<StateDetail>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StateDetail {
    reason: String,
    message: String,
    exit_code: i64,
}

impl Status {
    fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind && condition.status == status)
    }

    /// The most specific reason why the pod is not ready, on one line.
    fn unready_reason(&self) -> Option<String> {
        // The pod's own reason, such as `Evicted`, comes before the containers' because it caused theirs.
        let reason = self
            .scheduling_failure()
            .or_else(|| explain(&self.reason, &self.message))
            .or_else(|| self.container_failure())?;
        Some(crate::error::one_line(&reason))
    }

    fn scheduling_failure(&self) -> Option<String> {
        let condition = self.condition("PodScheduled", "False")?;
        if condition.message.is_empty() { condition.explanation() } else { Some(condition.message.clone()) }
    }

    fn container_failure(&self) -> Option<String> {
        let containers = self.init_container_statuses.iter().chain(&self.container_statuses);
        let details = containers.filter_map(|ContainerStatus { state, .. }| {
            state.waiting.as_ref().or(state.terminated.as_ref().filter(|detail| detail.exit_code != 0))
        });
        // `PodInitializing` only means that a container waits for an init container, so it ranks last.
        let detail = details.min_by_key(|detail| detail.reason == "PodInitializing")?;
        explain(&detail.reason, &detail.message)
    }
}

impl PodMeta {
    /// The pod's controller. A ReplicaSet is reported as the Deployment that it belongs to.
    fn workload(&self) -> Option<Workload> {
        let owner = self.owner_references.iter().find(|owner| owner.controller)?;
        let built_in = owner.api_version == "apps/v1";
        let hash = self.labels.get("pod-template-hash");
        let deployment = hash.and_then(|hash| owner.name.strip_suffix(hash.as_str())?.strip_suffix('-'));
        let (kind, name) = match (owner.kind.as_str(), deployment) {
            ("ReplicaSet", Some(name)) if built_in => ("Deployment".into(), name),
            // A drain leaves DaemonSet pods in place, which is right only for Kubernetes' own.
            ("DaemonSet", _) if !built_in => (
                format!("DaemonSet.{}", owner.api_version.split('/').next().unwrap_or_default()),
                &*owner.name,
            ),
            (kind, _) => (kind.into(), &*owner.name),
        };
        Some(Workload { kind, namespace: self.namespace.clone(), name: name.into() })
    }
}

impl WirePod {
    /// Whether the pod is critical, has not succeeded, and is terminating or not fully ready.
    pub fn may_fail_validation(&self) -> bool {
        let Status { phase, container_statuses, .. } = &self.status;
        let is_healthy = *phase == Phase::Running
            && container_statuses.iter().all(|container| container.ready)
            && self.metadata.deletion_timestamp.is_none();
        Critical::from_class(&self.spec.priority_class_name).is_some()
            && *phase != Phase::Succeeded
            && !is_healthy
    }

    pub fn node_name(&self) -> Option<&NodeName> {
        self.spec.node_name.as_ref()
    }
}

impl Resource for WirePod {
    type Model = Pod;
    type Extra = Arc<PodNeeds>;
    const PLURAL: &str = "pods";
    const PATH: &str = "/api/v1/pods";

    fn key(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    fn take_extra(&mut self, interner: &Interner) -> Arc<PodNeeds> {
        let Self { metadata, spec, .. } = self;
        let mut needs = PodNeeds::default();
        needs.requests =
            pod_requests(&spec.containers, &spec.init_containers, &spec.resources, &spec.overhead);
        // A DaemonSet's pod never moves, and its affinity names its Node, so no two could share a copy.
        if !metadata.owner_references.iter().any(|it| it.kind == "DaemonSet" && it.api_version == "apps/v1") {
            let required = mem::take(&mut spec.affinity.node_affinity.required);
            needs.nodes = required.with_labels(mem::take(&mut spec.node_selector));
            needs.tolerations.clone_from(&spec.tolerations);
        }
        for volume in &spec.volumes {
            if let Some(claim) = &volume.persistent_volume_claim {
                needs.claims.push(format!("{}/{}", metadata.namespace, claim.claim_name));
            } else if volume.ephemeral.is_some() {
                needs.ephemeral_volumes.push(volume.name.clone());
            }
        }
        interner.intern_needs(needs)
    }

    fn into_model(self, interner: &Interner) -> Arc<Pod> {
        let Self { metadata, spec, status } = self;
        let annotations = &metadata.annotations;
        let mirror = annotations.mirror.is_some();
        let do_not_disrupt =
            match (annotations.do_not_disrupt.as_deref(), annotations.safe_to_evict.as_deref()) {
                (Some("true"), _) => Some("karpenter.sh/do-not-disrupt"),
                (_, Some("false")) => Some("cluster-autoscaler.kubernetes.io/safe-to-evict"),
                _ => None,
            };
        let template = PodTemplate {
            owner: if mirror { None } else { metadata.workload() },
            namespace: metadata.namespace,
            labels: metadata.labels,
            critical: Critical::from_class(&spec.priority_class_name),
            mirror,
            static_image: if mirror {
                spec.containers.into_iter().next().map(|container| container.image)
            } else {
                None
            },
            local_data: spec
                .volumes
                .iter()
                .filter_map(|it| it.empty_dir.as_ref())
                .any(|dir| dir.medium.is_empty()),
            claims: spec
                .volumes
                .iter()
                .any(|it| it.persistent_volume_claim.is_some() || it.ephemeral.is_some()),
            tolerates_cordon: spec.tolerations.iter().any(Toleration::tolerates_cordon),
            do_not_disrupt,
        };
        let (template, node) = interner.intern(template, spec.node_name);
        let ready = status.condition("Ready", "True").is_some();
        Arc::new(Pod {
            name: metadata.name,
            uid: metadata.uid,
            created: metadata.creation_timestamp.unwrap_or_default(),
            node,
            traits: template,
            phase: status.phase,
            ready,
            terminating: metadata.deletion_timestamp.is_some(),
            unschedulable: status
                .condition("PodScheduled", "False")
                .is_some_and(|it| it.reason == "Unschedulable"),
            trouble: if ready { None } else { status.unready_reason() },
            unready_containers: status
                .container_statuses
                .into_iter()
                .filter(|it| !it.ready)
                .map(|it| it.name)
                .collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::common::model_from_json;

    #[test]
    fn the_bookmark_that_a_watch_gets_each_minute_is_read() {
        let bookmark = r#"{"metadata":{"resourceVersion":"7"},"spec":{"containers":null},"status":{}}"#;
        assert_eq!(serde_json::from_str::<WirePod>(bookmark).unwrap().resource_version(), "7");
    }

    #[test]
    fn the_owner_is_the_workload_that_people_know() {
        let owner = |api: &str, kind: &str, name: &str, annotations: Value| {
            let pod = model_from_json::<WirePod>(json!({"metadata": {
                "namespace": "a", "labels": {"pod-template-hash": "5d"}, "annotations": annotations,
                "ownerReferences": [{"kind": "Other"}, {"apiVersion": api, "kind": kind, "name": name, "controller": true}],
            }}));
            pod.traits.owner.as_ref().map(Workload::to_string).unwrap_or_default()
        };
        assert_eq!(owner("apps/v1", "ReplicaSet", "web-5d", json!({})), "Deployment a/web");
        assert_eq!(owner("apps/v1", "ReplicaSet", "web", json!({})), "ReplicaSet a/web");
        assert_eq!(owner("apps/v1", "DaemonSet", "cni", json!({})), "DaemonSet a/cni");
        assert_eq!(owner("x.io/v1", "DaemonSet", "cni", json!({})), "DaemonSet.x.io a/cni");
        assert_eq!(owner("v1", "Node", "n", json!({"kubernetes.io/config.mirror": "1"})), "");
    }

    #[test]
    fn the_reason_comes_from_the_container_that_the_others_wait_for() {
        let waiting = |reason: &str, message: &str| json!({"name": "c", "state": {"waiting": {"reason": reason, "message": message}}});
        let pod = model_from_json::<WirePod>(json!({"status": {
            "initContainerStatuses": [{"state": {"terminated": {"reason": "Completed"}}}, waiting("ImagePullBackOff", "no")],
            "containerStatuses": [waiting("PodInitializing", "")],
        }}));
        assert_eq!(pod.trouble.as_deref(), Some("ImagePullBackOff: no"));
        assert_eq!(pod.unready_containers, ["c"]);
        let unscheduled =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "full"});
        let pod = model_from_json::<WirePod>(json!({"status": {"conditions": [unscheduled]}}));
        assert!(pod.unschedulable && pod.trouble.as_deref() == Some("full"));
    }

    fn needs(spec: Value) -> Arc<PodNeeds> {
        let pod = json!({"metadata": {"namespace": "a"}, "spec": spec});
        serde_json::from_value::<WirePod>(pod).unwrap().take_extra(&Interner::default())
    }

    #[test]
    fn requests_add_up_as_in_the_scheduler() {
        let plain = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu, "memory": "1"}}});
        let sidecar = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu}}, "restartPolicy": "Always"});
        for (mut spec, millicores) in [
            (json!({}), 300),
            (json!({"initContainers": [plain("250m"), plain("250m")]}), 300),
            (json!({"initContainers": [plain("1")]}), 1000),
            (json!({"initContainers": [sidecar("50m")]}), 350),
            (json!({"initContainers": [sidecar("50m"), plain("1")]}), 1050),
            (json!({"initContainers": [plain("1"), sidecar("50m")]}), 1000),
            (json!({"initContainers": [plain("1")], "overhead": {"cpu": "10m"}}), 1010),
            (json!({"resources": {"requests": {"cpu": "2"}}, "overhead": {"cpu": "10m"}}), 2010),
        ] {
            spec["containers"] = json!([plain("100m"), plain("200m")]);
            let requests = &needs(spec.clone()).requests;
            let amounts = ["cpu", "memory", "pods"].map(|name| requests.get(name));
            assert_eq!(amounts, [millicores, 2000, 1000], "{spec}");
        }
    }

    #[test]
    fn only_what_a_pod_requires_limits_its_nodes() {
        let terms = json!([{"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}]);
        let needs = needs(json!({
            "nodeSelector": {"disk": "ssd"},
            "affinity": {"nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms},
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}],
            }},
            "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}, {"name": "tmp", "ephemeral": {}}],
        }));
        assert_eq!(needs.nodes.to_string(), "disk=ssd, gpu");
        assert_eq!([&needs.claims[..], &needs.ephemeral_volumes[..]], [["a/data"], ["tmp"]]);
    }

    #[test]
    fn tolerations_and_volumes_are_read_as_kubernetes_reads_them() {
        let template = |spec: Value| model_from_json::<WirePod>(json!({"spec": spec})).traits.clone();
        let tolerates = |toleration: Value| template(json!({"tolerations": [toleration]})).tolerates_cordon;
        assert!(tolerates(json!({"operator": "Exists"})));
        assert!(tolerates(json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"})));
        assert!(!tolerates(json!({"operator": "Exists", "effect": "NoExecute"})));
        assert!(!tolerates(json!({"key": "gpu", "operator": "Exists"})));
        assert!(template(json!({"volumes": [{"emptyDir": {}}]})).local_data);
        assert!(!template(json!({"volumes": [{"emptyDir": {"medium": "Memory"}}]})).local_data);
    }
}
