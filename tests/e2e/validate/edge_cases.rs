//! Nodes that take no pods, dead pods, missing labels and reads that fail.

use kops_lab::{Budget, Lab, Object, Reply};
use serde_json::{Value, json};

use super::{column, validate};
use crate::labs::small_frozen_lab;

const WAIT_FOR_PASS: &str = "--wait 90s --interval 200ms -o json";

fn healthy_lab() -> Lab {
    let lab = Lab::builder().workers("nodes", 2).start();
    validate(&lab, WAIT_FOR_PASS).exits(0);
    lab
}

fn set_spec(lab: &Lab, node: &str, spec: Value) {
    lab.patch(&format!("/api/v1/nodes/{node}"), json!({"spec": spec}));
}

#[test]
fn a_cordoned_worker_fails_unless_it_is_tolerated() {
    let lab = &Lab::builder().workers("nodes", 2).frozen(1).start();
    let node = &lab.instances("nodes")[0];
    set_spec(lab, node, json!({"unschedulable": true}));
    let message = format!(r#"node "{node}" of role "node" cannot take pods: it is cordoned"#);
    assert_eq!(column(&validate(lab, "-o json").exits(1).json()["failures"], "message"), [message]);
    validate(lab, "--max-unready-nodes 1").exits(0).prints("Tolerating 1");
}

#[test]
fn a_hand_set_taint_fails_until_a_workload_runs_there() {
    let lab = &healthy_lab();
    let is_workload = |pod: &Value| pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet";
    let node = lab.instances("nodes").remove(0);
    set_spec(lab, &node, json!({"taints": [{"key": "team", "value": "db", "effect": "NoSchedule"}]}));
    for pod in lab.pods_on(&node).into_iter().filter(is_workload) {
        lab.delete(&format!("/api/v1/namespaces/{}/pods/{}", pod.namespace(), pod.name()));
    }
    lab.wait_until("its add-ons have moved", Lab::TIMEOUT, || !lab.pods_on(&node).iter().any(is_workload));
    validate(lab, &format!("--max-unready-nodes 1 {WAIT_FOR_PASS}")).exits(0);
    validate(lab, "").exits(1).prints("it has the taint team=db:NoSchedule");

    lab.deploy_with("db", 1, Budget::None, |template| {
        template["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
        template["spec"]["tolerations"] = json!([{"key": "team", "operator": "Exists"}]);
    });
    lab.wait_for_deployment("db");
    let report = validate(lab, WAIT_FOR_PASS).exits(0).json();
    assert_eq!(column(&report["warnings"], "type"), ["Tainted"]);

    lab.front().intercept(|path, _| path.contains("spec.nodeName").then(|| Reply::Failure(500, "no".into())));
    validate(lab, "").exits(2).says("HTTP 500");
}

#[test]
fn a_dead_pod_fails_only_if_its_workload_cannot_be_confirmed_healthy() {
    let lab = &healthy_lab();
    lab.deploy_with("dns", 1, Budget::None, |template| {
        template["spec"]["priorityClassName"] = json!("system-cluster-critical");
    });
    lab.wait_for_deployment("dns");
    let pod = lab.pods("dns").remove(0);
    let path = format!("/api/v1/namespaces/default/pods/{}", pod.name());
    let mut containers = pod["status"]["containerStatuses"].clone();
    containers[0]["ready"] = json!(false);
    let evicted = json!({"phase": "Failed", "reason": "Evicted", "containerStatuses": containers});
    lab.patch(&format!("{path}/status"), json!({"status": evicted}));
    lab.wait_until("it is replaced", Lab::TIMEOUT, || lab.pods("dns").len() == 2);
    validate(lab, WAIT_FOR_PASS).exits(0);

    lab.front().intercept(|path, _| path.contains("/deployments").then(|| Reply::Failure(403, "no".into())));
    let report = validate(lab, "-o json").exits(1).json();
    assert_eq!(column(&report["failures"], "name"), [format!("default/{}", pod.name())]);
    assert!(column(&report["skipped"], "check").contains(&"workloads of dead pods"));
}

#[test]
fn workload_lists_that_fail_are_skipped() {
    let lab = &small_frozen_lab();
    lab.front()
        .intercept(|path, _| path.starts_with("/apis/apps/").then(|| Reply::Failure(500, "no".into())));
    let report = validate(lab, "-o json").exits(0).json();
    assert_eq!(column(&report["skipped"], "check"), ["critical workloads without pods"]);
}

#[test]
fn nodes_without_a_group_label_get_the_same_verdicts() {
    let lab = Lab::builder().control_plane(3).workers("a", 1).workers("b", 1).frozen(1).start();
    for node in lab.list("/api/v1/nodes") {
        let unlabel = json!({"metadata": {"labels": {"kops.k8s.io/instancegroup": null}}});
        lab.patch(&format!("/api/v1/nodes/{}", node.name()), unlabel);
    }
    let without_cloud = format!("--no-cloud --state {} -o json", lab.store().url());
    validate(&lab, &without_cloud).exits(0);

    let node = &lab.instances("control-plane-us-east-1b")[0];
    let path = format!("/api/v1/nodes/{node}");
    let old_runtime = json!({"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://1.7.28"}}});
    lab.patch(&format!("{path}/status"), old_runtime);
    let report = validate(&lab, "upgrade --kops 1.37 -o json").exits(1).json();
    let field = format!("Node/{node}");
    let of_node =
        |id: &str| report["findings"].each().filter(|it| it["id"] == id && it["field"] == *field).count();
    assert_eq!(of_node("image-volume-node"), 1, "{report}");

    lab.delete(&path);
    let report = validate(&lab, &without_cloud).exits(1).json();
    assert_eq!(column(&report["failures"], "name"), ["control-plane-us-east-1b"]);
}
