//! Each way for a cluster to be unhealthy, on a control plane whose controllers react.

use kops_lab::{EtcdFault, Lab, Object, annotation};
use serde_json::{Value, json};

use super::{column, validate};

const WORKERS: &str = "nodes";
const AGENT: &str = "/api/v1/namespaces/default/pods/agent";

fn lab() -> Lab {
    Lab::builder().workers(WORKERS, 2).start()
}

#[track_caller]
fn assert_recovers(lab: &Lab) {
    validate(lab, "--wait 90s --interval 200ms").exits(0);
}

/// Validates until the kubelets and controllers have caught up and this failure shows, and returns it.
#[track_caller]
fn wait_for_failure(lab: &Lab, kind: &str, name: &str, message: &str, hint: &str) -> Value {
    let mut found = None;
    lab.wait_until(&format!("{kind} {name} fails with: {message} ({hint})"), Lab::TIMEOUT, || {
        let run = validate(lab, "-o json");
        let is_it = |it: &&Value| {
            it["type"] == kind
                && it["name"] == name
                && it["message"] == message
                && it["hint"].text().contains(hint)
        };
        found = run.json()["failures"].each().find(is_it).cloned();
        match found {
            Some(_) => _ = run.exits(1).says("Error: validation failed: cluster not yet healthy"),
            None => eprintln!("{}", run.json()["failures"]),
        }
        found.is_some()
    });
    found.unwrap()
}

fn critical_pod(class: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent", "labels": {"app": "agent"}},
        "spec": {"priorityClassName": class, "containers": [{"name": "main", "image": "registry.test/agent:1"}]},
    })
}

fn remove_agent(lab: &Lab) {
    lab.delete(AGENT);
    lab.wait_until("the pod is gone", Lab::TIMEOUT, || lab.find(AGENT).is_none());
}

#[test]
fn a_pod_that_cannot_be_scheduled_comes_with_the_schedulers_message() {
    let lab = &lab();
    let mut pod = critical_pod("system-cluster-critical");
    pod["spec"]["nodeSelector"] = json!({"disk": "tape"});
    lab.apply(pod);
    let message = r#"system-cluster-critical pod "agent" is pending"#;
    let failure = wait_for_failure(lab, "Pod", "default/agent", message, "0/3 nodes are available");
    assert_eq!(failure.get("instanceGroup"), None);
    remove_agent(lab);
    assert_recovers(lab);
}

#[test]
fn a_pod_that_is_pending_or_unready_comes_with_its_reason() {
    let lab = &lab();
    let mut pod = critical_pod("system-node-critical");
    pod["metadata"]["annotations"] = json!({annotation::WAITING: "ImagePullBackOff"});
    lab.apply(pod);
    let message = r#"system-node-critical pod "agent" is pending"#;
    let failure = wait_for_failure(lab, "Pod", "default/agent", message, "ImagePullBackOff");
    assert_eq!(failure["instanceGroup"].name(), WORKERS);

    lab.patch(AGENT, json!({"metadata": {"annotations": {annotation::WAITING: "CrashLoopBackOff"}}}));
    let message = r#"system-node-critical pod "agent" is not ready (main)"#;
    wait_for_failure(lab, "Pod", "default/agent", message, "CrashLoopBackOff");
    remove_agent(lab);
    assert_recovers(lab);
}

#[test]
fn a_critical_workload_without_pods_fails() {
    let lab = &lab();
    let mut pod = critical_pod("system-cluster-critical");
    // Admission refuses a pod whose runtime class does not exist.
    pod["spec"]["runtimeClassName"] = json!("absent");
    lab.apply(json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "agent"},
        "spec": {
            "replicas": 2, "selector": {"matchLabels": {"app": "agent"}},
            "template": {"metadata": {"labels": {"app": "agent"}}, "spec": pod["spec"]},
        },
    }));
    let message = r#"system-cluster-critical Deployment "agent" has none of its 2 pods"#;
    wait_for_failure(lab, "Workload", "default/agent", message, "absent");
    lab.delete("/apis/apps/v1/namespaces/default/deployments/agent");
    assert_recovers(lab);
}

#[test]
fn a_missing_static_pod_fails_its_node() {
    let lab = &lab();
    let node = &lab.instances("control-plane-us-east-1a")[0];
    lab.fleet().drop_static_pod(node, "kube-scheduler", true);
    let message = format!(r#"control-plane node "{node}" is missing kube-scheduler pod"#);
    assert_eq!(
        wait_for_failure(lab, "Node", node, &message, "")["instanceGroup"]["spec"]["role"],
        "ControlPlane"
    );
    lab.fleet().drop_static_pod(node, "kube-scheduler", false);
    assert_recovers(lab);
}

#[test]
fn an_etcd_member_that_is_down_fails_though_its_pods_are_ready() {
    let lab = &Lab::builder().control_plane(3).workers(WORKERS, 2).start();
    let node = &lab.instances("control-plane-us-east-1c")[0];
    lab.fleet().set_etcd_fault(node, Some(EtcdFault::Hidden));
    let message = format!(r#"etcd member on node "{node}" is not serving"#);
    wait_for_failure(lab, "Etcd", node, &message, "its API server is not ready");
    assert!(lab.pods_on(node).iter().all(Value::is_ready));
    lab.fleet().set_etcd_fault(node, None);
    assert_recovers(lab);
}

#[test]
fn a_group_that_the_cloud_lacks_fails() {
    let lab = &lab();
    let asg = lab.asg(WORKERS);
    lab.aws().with(|world| world.group(&asg).status = Some("Delete in progress".into()));
    let message = r#"InstanceGroup "nodes" is missing from the cloud provider"#;
    wait_for_failure(lab, "InstanceGroup", WORKERS, message, &asg);
    lab.aws().with(|world| world.group(&asg).status = None);
    assert_recovers(lab);
}

#[test]
fn an_unready_node_fails() {
    let lab = &lab();
    let node = &lab.instances(WORKERS)[0];
    lab.fleet().set_unready(node, true);
    let message = format!(r#"node "{node}" of role "node" is not ready"#);
    wait_for_failure(lab, "Node", node, &message, "container runtime is down");
    let table = validate(lab, "").exits(1).prints("\nVALIDATION ERRORS\nKIND\t").prints(&message).stdout;
    assert!(table.ends_with("\n\nValidation Failed\n"), "{table}");
    let report = validate(lab, "--max-unready-nodes 1 --wait 90s --interval 200ms -o json").exits(0).json();
    assert_eq!(
        column(&report["warnings"], "message"),
        [format!("Tolerating 1 non-ready worker node(s): {node}")]
    );
    lab.fleet().set_unready(node, false);
    assert_recovers(lab);
}

#[test]
fn a_machine_that_has_not_joined_fails_unless_it_is_tolerated() {
    let lab = &lab();
    let (asg, old) = (lab.asg(WORKERS), lab.instances(WORKERS));
    lab.fleet().block_group_from_joining(WORKERS, true);
    lab.aws().with(|world| world.group(&asg).desired = 4);
    lab.wait_until("two more have launched", Lab::TIMEOUT, || lab.instances(WORKERS).len() == 4);
    for id in lab.instances(WORKERS).iter().filter(|id| !old.contains(id)) {
        wait_for_failure(
            lab,
            "Machine",
            id,
            &format!(r#"machine "{id}" has not yet joined cluster"#),
            "without joining",
        );
    }
    validate(lab, "--max-unready-nodes 1").exits(1);
    validate(lab, "--max-unready-nodes 2 --wait 90s --interval 200ms")
        .exits(0)
        .prints("Tolerating 2 non-ready");
    lab.fleet().block_group_from_joining(WORKERS, false);
    assert_recovers(lab);
}
