//! Pods as the API sends them, and the sharing of what replicas have in common.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex, PoisonError},
};

use jiff::Timestamp;
use kops_model::{
    NodeName,
    node::{Condition, explain},
    pod::{Critical, Phase, Pod, Traits, Workload},
};
use serde::{Deserialize, de::IgnoredAny};

use super::{Image, Resource};

/// Well above the 5,000 Nodes that a cluster can have at one time.
const MOST_NODE_NAMES: usize = 16_384;

/// Hands out one copy of equal traits and Node names.
#[derive(Default)]
pub struct Interner(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    traits: HashSet<Arc<Traits>>,
    /// The size at which traits that no pod uses are next dropped.
    sweep_at: usize,
    nodes: HashSet<NodeName>,
}

impl Interner {
    fn share(&self, traits: Traits, node: Option<NodeName>) -> (Arc<Traits>, Option<NodeName>) {
        let seen = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if seen.traits.len() >= seen.sweep_at {
            seen.traits.retain(|traits| Arc::strong_count(traits) > 1);
            seen.sweep_at = 2 * seen.traits.len() + 256;
        }
        if seen.nodes.len() >= MOST_NODE_NAMES {
            seen.nodes.clear();
        }
        (one_copy(&mut seen.traits, Arc::new(traits)), node.map(|node| one_copy(&mut seen.nodes, node)))
    }
}

fn one_copy<T: Clone + Eq + std::hash::Hash>(known: &mut HashSet<T>, value: T) -> T {
    known.get(&value).cloned().unwrap_or_else(|| {
        known.insert(value.clone());
        value
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WirePod {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Meta {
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
    containers: Vec<Image>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    empty_dir: Option<EmptyDir>,
    persistent_volume_claim: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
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
    init_container_statuses: Vec<Container>,
    container_statuses: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    ready: bool,
    state: State,
}

#[derive(Default, Deserialize)]
struct State {
    waiting: Option<Stop>,
    terminated: Option<Stop>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stop {
    reason: String,
    message: String,
    exit_code: i64,
}

impl Toleration {
    fn allows_cordon(&self) -> bool {
        let exists = self.operator == "Exists";
        let key = match self.key.as_str() {
            "" => exists,
            key => key == "node.kubernetes.io/unschedulable" && (exists || self.value.is_empty()),
        };
        key && matches!(self.effect.as_str(), "" | "NoSchedule")
    }
}

impl Status {
    fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind && condition.status == status)
    }

    fn trouble(&self) -> Option<String> {
        let scheduler = self.condition("PodScheduled", "False").and_then(|unscheduled| {
            Some(unscheduled.message.clone())
                .filter(|text| !text.is_empty())
                .or_else(|| unscheduled.explanation())
        });
        let containers = || {
            let states =
                self.init_container_statuses.iter().chain(&self.container_statuses).map(|it| &it.state);
            let stops = states.filter_map(|state| {
                state.waiting.as_ref().or(state.terminated.as_ref().filter(|end| end.exit_code != 0))
            });
            // A container that only waits its turn says less than the one that it waits for.
            let telling = stops.min_by_key(|stop| stop.reason == "PodInitializing")?;
            explain(&telling.reason, &telling.message)
        };
        // The pod's own reason, such as `Evicted`, is why its containers stopped.
        let text = scheduler.or_else(|| explain(&self.reason, &self.message)).or_else(containers)?;
        Some(crate::failure::one_line(&text))
    }
}

impl Meta {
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
    /// Whether it is critical, has not succeeded, and is being deleted or not running with every container ready.
    pub fn may_fail_validation(&self) -> bool {
        let Status { phase, container_statuses, .. } = &self.status;
        let well = *phase == Phase::Running
            && container_statuses.iter().all(|container| container.ready)
            && self.metadata.deletion_timestamp.is_none();
        Critical::from_class(&self.spec.priority_class_name).is_some() && *phase != Phase::Succeeded && !well
    }

    /// The Node that it is bound to.
    pub fn node(&self) -> Option<&NodeName> {
        self.spec.node_name.as_ref()
    }
}

impl Resource for WirePod {
    type Model = Pod;
    const PLURAL: &str = "pods";
    const PATH: &str = "/api/v1/pods";

    fn key(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    fn version(&self) -> &str {
        &self.metadata.resource_version
    }

    fn convert(self, interner: &Interner) -> Arc<Pod> {
        let Self { metadata, spec, status } = self;
        let notes = &metadata.annotations;
        let mirror = notes.mirror.is_some();
        let do_not_disrupt = match (notes.do_not_disrupt.as_deref(), notes.safe_to_evict.as_deref()) {
            (Some("true"), _) => Some("karpenter.sh/do-not-disrupt"),
            (_, Some("false")) => Some("cluster-autoscaler.kubernetes.io/safe-to-evict"),
            _ => None,
        };
        let traits = Traits {
            owner: metadata.workload().filter(|_| !mirror),
            namespace: metadata.namespace,
            labels: metadata.labels,
            critical: Critical::from_class(&spec.priority_class_name),
            mirror,
            static_image: spec.containers.into_iter().next().filter(|_| mirror).map(|it| it.image),
            local_data: spec
                .volumes
                .iter()
                .filter_map(|it| it.empty_dir.as_ref())
                .any(|dir| dir.medium.is_empty()),
            claims: spec
                .volumes
                .iter()
                .any(|it| it.persistent_volume_claim.is_some() || it.ephemeral.is_some()),
            tolerates_cordon: spec.tolerations.iter().any(Toleration::allows_cordon),
            do_not_disrupt,
        };
        let (traits, node) = interner.share(traits, spec.node_name);
        let ready = status.condition("Ready", "True").is_some();
        Arc::new(Pod {
            name: metadata.name,
            uid: metadata.uid,
            created: metadata.creation_timestamp.unwrap_or_default(),
            node,
            traits,
            phase: status.phase,
            ready,
            terminating: metadata.deletion_timestamp.is_some(),
            unschedulable: status
                .condition("PodScheduled", "False")
                .is_some_and(|it| it.reason == "Unschedulable"),
            trouble: if ready { None } else { status.trouble() },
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
    use crate::wire::tests::convert;

    #[test]
    fn the_bookmark_that_a_watch_gets_each_minute_is_read() {
        let bookmark = r#"{"metadata":{"resourceVersion":"7"},"spec":{"containers":null},"status":{}}"#;
        assert_eq!(serde_json::from_str::<WirePod>(bookmark).unwrap().version(), "7");
    }

    #[test]
    fn the_owner_is_the_workload_that_people_know() {
        let owner = |api: &str, kind: &str, name: &str, annotations: Value| {
            let pod = convert::<WirePod>(json!({"metadata": {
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
    fn trouble_names_the_container_that_holds_the_rest_up() {
        let waiting = |reason: &str, message: &str| json!({"name": "c", "state": {"waiting": {"reason": reason, "message": message}}});
        let pod = convert::<WirePod>(json!({"status": {
            "initContainerStatuses": [{"state": {"terminated": {"reason": "Completed"}}}, waiting("ImagePullBackOff", "no")],
            "containerStatuses": [waiting("PodInitializing", "")],
        }}));
        assert_eq!(pod.trouble.as_deref(), Some("ImagePullBackOff: no"));
        assert_eq!(pod.unready_containers, ["c"]);
        let unscheduled =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "full"});
        let pod = convert::<WirePod>(json!({"status": {"conditions": [unscheduled]}}));
        assert!(pod.unschedulable && pod.trouble.as_deref() == Some("full"));
    }

    #[test]
    fn tolerations_and_volumes_are_read_as_kubernetes_reads_them() {
        let traits = |spec: Value| convert::<WirePod>(json!({"spec": spec})).traits.clone();
        let tolerates = |toleration: Value| traits(json!({"tolerations": [toleration]})).tolerates_cordon;
        assert!(tolerates(json!({"operator": "Exists"})));
        assert!(tolerates(json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"})));
        assert!(!tolerates(json!({"operator": "Exists", "effect": "NoExecute"})));
        assert!(!tolerates(json!({"key": "gpu", "operator": "Exists"})));
        assert!(traits(json!({"volumes": [{"emptyDir": {}}]})).local_data);
        assert!(!traits(json!({"volumes": [{"emptyDir": {"medium": "Memory"}}]})).local_data);
    }

    #[test]
    fn traits_are_shared_while_in_use_and_then_forgotten() {
        let interner = Interner::default();
        let share = |n: u32| interner.share(Traits { namespace: n.to_string(), ..Traits::default() }, None).0;
        let kept = share(0);
        (1..2000).for_each(|n| drop(share(n)));
        assert!(Arc::ptr_eq(&kept, &share(0)));
        assert!(interner.0.lock().unwrap().traits.len() < 300);
    }
}
