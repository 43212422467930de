//! Deployments, budgets, and the add-ons that every kOps cluster has.

use serde_json::{Value, json};

use crate::builder::Shape;
use crate::objects::CONTROL_PLANE_LABEL;
use crate::real_nodes;

/// The PodDisruptionBudget that goes with a Deployment, under the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// No budget.
    None,
    /// `minAvailable`
    MinAvailable(usize),
    /// `maxUnavailable`
    MaxUnavailable(usize),
    /// `maxUnavailable`, in percent.
    MaxUnavailablePercent(usize),
}

impl Budget {
    pub(crate) fn covering(self, deployment: &Value) -> Option<Value> {
        let (key, limit) = match self {
            Self::None => return None,
            Self::MinAvailable(count) => ("minAvailable", json!(count)),
            Self::MaxUnavailable(count) => ("maxUnavailable", json!(count)),
            Self::MaxUnavailablePercent(share) => ("maxUnavailable", json!(format!("{share}%"))),
        };
        Some(json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": deployment["metadata"],
            "spec": {"selector": deployment["spec"]["selector"], key: limit},
        }))
    }
}

fn workload(kind: &str, namespace: &str, name: &str, labels: Value) -> Value {
    json!({
        "apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "namespace": namespace},
        "spec": {"selector": {"matchLabels": labels}, "template": {
            "metadata": {"labels": labels},
            "spec": {"containers": [{"name": name, "image": format!("registry.test/{name}:1")}]},
        }},
    })
}

/// A Deployment labelled `app=<name>` whose pods prefer separate nodes.
pub(crate) fn deployment(namespace: &str, name: &str, replicas: usize) -> Value {
    let mut deployment = workload("Deployment", namespace, name, json!({"app": name}));
    deployment["spec"]["replicas"] = json!(replicas);
    deployment["spec"]["template"]["spec"]["topologySpreadConstraints"] = json!([{
        "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": deployment["spec"]["selector"],
    }]);
    deployment
}

/// kOps puts it in the pod templates of its add-ons.
const MANAGED_BY_LABEL: &str = "kops.k8s.io/managed-by";
pub(crate) const DAEMON: &str = "kube-proxy";
const DNS: &str = "coredns";
pub(crate) const DNS_REPLICAS: usize = 2;

pub(crate) fn add_ons(has_workers: bool, shape: Shape) -> Vec<Value> {
    let mut daemon = workload("DaemonSet", "kube-system", DAEMON, json!({"app": DAEMON, "k8s-app": DAEMON}));
    let pod = &mut daemon["spec"]["template"]["spec"];
    pod["priorityClassName"] = json!("system-node-critical");
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    if shape == Shape::RealNodes {
        real_nodes::run_real_kube_proxy(pod);
    }

    let mut dns = deployment("kube-system", DNS, DNS_REPLICAS);
    let pod = &mut dns["spec"]["template"];
    pod["metadata"]["labels"][MANAGED_BY_LABEL] = json!("kops");
    pod["metadata"]["labels"]["k8s-app"] = json!("kube-dns");
    pod["spec"]["priorityClassName"] = json!("system-cluster-critical");
    if !has_workers {
        pod["spec"]["tolerations"] = json!([{"key": CONTROL_PLANE_LABEL, "operator": "Exists"}]);
    }
    Budget::MaxUnavailablePercent(50).covering(&dns).into_iter().chain([daemon, dns]).collect()
}

pub(crate) const SINGLE_REPLICA_ADD_ONS: usize = 2;

/// Two of kOps' add-ons that have one replica. The disk controller tolerates even a cordon, so after an
/// eviction it may come straight back.
pub(crate) fn single_replica_add_ons(has_workers: bool) -> Vec<Value> {
    let [mut scaler, mut disks] = ["coredns-autoscaler", "ebs-csi-controller"].map(|name| {
        let mut add_on = deployment("kube-system", name, 1);
        add_on["spec"]["template"]["metadata"]["labels"][MANAGED_BY_LABEL] = json!("kops");
        add_on["spec"]["template"]["spec"]["priorityClassName"] = json!("system-cluster-critical");
        add_on
    });
    let tolerated = if has_workers { "CriticalAddonsOnly" } else { CONTROL_PLANE_LABEL };
    scaler["spec"]["template"]["spec"]["tolerations"] = json!([{"key": tolerated, "operator": "Exists"}]);
    let pod = &mut disks["spec"]["template"]["spec"];
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    pod["nodeSelector"] = json!({CONTROL_PLANE_LABEL: ""});
    Budget::MaxUnavailable(1).covering(&disks).into_iter().chain([scaler, disks]).collect()
}
