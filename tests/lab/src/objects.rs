//! The Nodes, Leases, static pods and statuses that kubelets write on a kOps cluster.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::builder::KopsTraits;
use crate::tools::KUBERNETES_VERSION;
use crate::{Machine, Object, Role};

pub(crate) const GROUP_LABEL: &str = "kops.k8s.io/instancegroup";
pub(crate) const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub(crate) const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
pub(crate) const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
pub(crate) const UNINITIALIZED_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub(crate) const NODES: &str = "/api/v1/nodes";
pub(crate) const PODS: &str = "/api/v1/pods";
pub(crate) const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";
pub(crate) const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

/// The taints that the cloud controller and the network plugin lift once they have set a new Node up.
pub(crate) fn startup_taints() -> [Value; 2] {
    [
        json!({"key": UNINITIALIZED_TAINT, "value": "true", "effect": "NoSchedule"}),
        json!({"key": "node.cilium.io/agent-not-ready", "effect": "NoSchedule"}),
    ]
}

pub(crate) fn needs_eviction(pod: &Value) -> bool {
    !pod.is_finished()
        && pod["metadata"]["annotations"][MIRROR_ANNOTATION].is_null()
        && !pod["metadata"]["ownerReferences"].each().any(|owner| owner["kind"] == "DaemonSet")
}

/// The key of a role's label, and of its taint if it has one.
pub(crate) fn role_label(role: Role) -> &'static str {
    match role {
        Role::ControlPlane => CONTROL_PLANE_LABEL,
        Role::ApiServer => "node-role.kubernetes.io/api-server",
        Role::Node | Role::Bastion => "node-role.kubernetes.io/node",
    }
}

pub(crate) fn node(machine: &Machine, ready: Value, traits: KopsTraits) -> Value {
    let Machine { id, zone, .. } = machine;
    let role = role_label(machine.role);
    let capacity = json!({"cpu": "2", "memory": "3931572Ki", "pods": "110", "ephemeral-storage": "128Gi"});
    let calm = |kind: &str| json!({"type": kind, "status": "False", "lastTransitionTime": now()});
    let mut node = json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": id, "labels": {
            role: "",
            "kubernetes.io/hostname": id, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
            "node.kubernetes.io/instance-type": "t3.medium",
            "topology.kubernetes.io/zone": zone,
            "topology.kubernetes.io/region": zone.trim_end_matches(char::is_alphabetic).trim_end_matches('-'),
        }},
        "spec": {"providerID": format!("aws:///{zone}/{id}")},
        "status": {
            "capacity": capacity, "allocatable": capacity,
            "addresses": [{"type": "InternalIP", "address": machine.address}, {"type": "Hostname", "address": id}],
            "conditions": [calm("MemoryPressure"), calm("DiskPressure"), calm("PIDPressure"), ready],
            "nodeInfo": {
                "kubeletVersion": format!("v{KUBERNETES_VERSION}"),
                "containerRuntimeVersion": "containerd://2.1.4",
                "osImage": "Ubuntu 24.04.3 LTS", "kernelVersion": "6.14.0-1015-aws",
                "operatingSystem": "linux", "architecture": "amd64",
            },
        },
    });
    if let Some(cloud) = traits.cloud {
        node["spec"]["providerID"] = cloud.provider_id(machine).into();
    }
    if traits.group_labels {
        node["metadata"]["labels"][GROUP_LABEL] = json!(machine.group);
    }
    if machine.role != Role::Node {
        node["spec"]["taints"] = json!([{"key": role, "effect": "NoSchedule"}]);
    }
    if machine.role == Role::ControlPlane {
        node["metadata"]["labels"][EXCLUDE_LABEL] = json!("");
    }
    node
}

/// A Node's `Ready` condition; `None` is what the controller writes for a silent kubelet.
pub(crate) fn node_ready(ready: Option<bool>) -> Value {
    let (status, reason, message) = match ready {
        Some(true) => ("True", "KubeletReady", "kubelet is posting ready status"),
        Some(false) => ("False", "KubeletNotReady", "container runtime is down"),
        None => ("Unknown", "NodeStatusUnknown", "Kubelet stopped posting node status."),
    };
    json!({
        "type": "Ready", "status": status, "reason": reason, "message": message,
        "lastHeartbeatTime": now(), "lastTransitionTime": now(),
    })
}

fn owned_by(node: &Value) -> Value {
    let uid = &node["metadata"]["uid"];
    json!([{"apiVersion": "v1", "kind": "Node", "name": node.name(), "uid": uid, "controller": true}])
}

pub(crate) fn lease(node: &Value) -> Value {
    json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": node.name(), "ownerReferences": owned_by(node)},
        "spec": {
            "holderIdentity": node.name(), "leaseDurationSeconds": 40,
            "renewTime": format!("{:.6}", Timestamp::now()),
        },
    })
}

/// The `k8s-app` of each static pod that a role runs.
pub(crate) fn static_apps(role: Role) -> &'static [&'static str] {
    match role {
        Role::ControlPlane => &[
            "etcd-manager-main",
            "etcd-manager-events",
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
        ],
        Role::ApiServer => &["kube-apiserver"],
        Role::Node | Role::Bastion => &[],
    }
}

pub(crate) fn static_pod(app: &str, node: &Value) -> Value {
    let container = if app.starts_with("etcd-manager") {
        json!({"name": "etcd-manager", "image": "registry.k8s.io/etcd/etcd-manager-slim:v3.0.20250917"})
    } else {
        let version = node["status"]["nodeInfo"]["kubeletVersion"].text();
        json!({"name": app, "image": format!("registry.k8s.io/{app}:{version}")})
    };
    let hash = node["metadata"]["uid"].text().replace('-', "");
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": format!("{app}-{}", node.name()), "namespace": "kube-system",
            "labels": {"k8s-app": app}, "ownerReferences": owned_by(node),
            "annotations": {
                MIRROR_ANNOTATION: hash, "kubernetes.io/config.hash": hash, "kubernetes.io/config.source": "file",
            },
        },
        "spec": {
            "nodeName": node.name(), "hostNetwork": true, "priorityClassName": "system-cluster-critical",
            "tolerations": [{"operator": "Exists"}], "containers": [container],
        },
    })
}

/// What a pod's containers are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Containers<'a> {
    Waiting(&'a str),
    Running { ready: bool },
    Ended { was_killed: bool },
}

impl<'a> Containers<'a> {
    /// What the pod's status says, if a kubelet has written one.
    pub fn reported(pod: &'a Value) -> Option<Self> {
        let state = &pod["status"]["containerStatuses"].get(0)?["state"];
        Some(
            state["waiting"]["reason"]
                .as_str()
                .map_or(Self::Running { ready: pod.is_ready() }, Self::Waiting),
        )
    }

    /// The status patch that says so.
    pub fn status(self, pod: &Value, machine: &Machine) -> Value {
        let (phase, state, restarts) = match self {
            Self::Waiting(reason @ "CrashLoopBackOff") => {
                ("Running", json!({"waiting": {"reason": reason}}), 5)
            }
            Self::Waiting(reason) => ("Pending", json!({"waiting": {"reason": reason}}), 0),
            Self::Running { .. } => ("Running", json!({"running": {"startedAt": now()}}), 0),
            Self::Ended { was_killed: false } => {
                ("Succeeded", json!({"terminated": {"reason": "Completed", "exitCode": 0}}), 0)
            }
            Self::Ended { was_killed: true } => {
                ("Failed", json!({"terminated": {"reason": "Error", "exitCode": 137}}), 0)
            }
        };
        let ready = self == Self::Running { ready: true };
        let condition = |kind: &str, holds: bool| json!({"type": kind, "status": if holds { "True" } else { "False" }, "lastTransitionTime": now()});
        let containers = pod["spec"]["containers"].each().map(|container| {
            json!({
                "name": container["name"], "image": container["image"], "imageID": container["image"],
                "ready": ready, "started": matches!(self, Self::Running { .. }), "restartCount": restarts,
                "state": state,
            })
        });
        json!({"status": {
            "phase": phase, "hostIP": machine.address,
            "startTime": pod["status"]["startTime"].as_str().map_or_else(now, String::from),
            "conditions": [
                condition("PodScheduled", true), condition("Initialized", true),
                condition("ContainersReady", ready), condition("Ready", ready),
            ],
            "containerStatuses": containers.collect::<Vec<_>>(),
        }})
    }
}
