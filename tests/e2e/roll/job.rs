//! The shipped Job and RBAC on the real API server. The test stands in for the kubelet that runs the Job's pods.

use kops_lab::{Budget, Lab, Object};
use serde_json::{Value, json};

use super::support::*;
use crate::plugin::{Ended, Launch, SHORT_DELAYS, column, kubectl};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/plugins/rolling-update/deploy");
const NAME: &str = "kops-rolling-update";
const JOB: &str = "/apis/batch/v1/namespaces/kube-system/jobs/kops-rolling-update";

fn apply(lab: &Lab, file: &str) {
    let mut command = kubectl(lab, "apply --validate=strict --warnings-as-errors -f");
    command.arg(format!("{DEPLOY}/{file}"));
    command.run().exits(0);
}

fn next_pod(lab: &Lab) -> Value {
    let running = || lab.pods(NAME).into_iter().find(|pod| pod.is_ready() && !pod.is_terminating());
    lab.wait_until("the Job has a pod", Lab::TIMEOUT, || running().is_some());
    running().unwrap()
}

/// Runs the pod's container, with its arguments, its downward API and a token of its service account.
fn run(lab: &Lab, pod: &Value) -> Ended {
    let container = &pod["spec"]["containers"][0];
    let mut command = kubectl(lab, "kops-rolling-update -o json");
    command.args(container["args"].each().map(Object::text)).args(SHORT_DELAYS);
    for variable in container["env"].each() {
        if let Some(field) = variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            command.env(variable["name"].text(), field.split('.').fold(pod, |value, key| &value[key]).text());
        }
    }
    let account = pod["spec"]["serviceAccountName"].text();
    command.env("KUBECONFIG", lab.service_account_kubeconfig(pod.namespace(), account));
    command.run()
}

fn report_exit(lab: &Lab, pod: &Value, code: i32) {
    let mut container = pod["status"]["containerStatuses"][0].clone();
    container["state"] = json!({"running": null, "terminated": {"exitCode": code}});
    container["ready"] = json!(false);
    let path = format!("/api/v1/namespaces/{}/pods/{}/status", pod.namespace(), pod.name());
    lab.patch(&path, json!({"status": {"phase": "Failed", "containerStatuses": [container]}}));
}

#[test]
fn the_job_evicts_itself_and_its_next_pod_finishes_under_the_shipped_rbac() {
    let lab = Lab::builder().workers("nodes", 2).outdated().start();
    lab.deploy("web", 2, Budget::MaxUnavailable(1));
    let groups = [CONTROL_PLANE[0], "nodes"];
    let old = instances(&lab, &groups);
    apply(&lab, "rbac.yaml");
    apply(&lab, "job.yaml");

    let first = next_pod(&lab);
    let handed_over = run(&lab, &first).exits(3);
    assert_eq!(handed_over.events().last().unwrap()["outcome"], "handed-over");
    assert_eq!(column(&handed_over.events()[0]["skipped"], "check"), ["etcd's leader, size and alarms"]);
    assert!(lab.node(first.node_name()).unwrap().is_cordoned());
    assert_eq!(terminated(&lab), sorted(old.iter().filter(|id| *id != first.node_name())));
    assert_eq!(lock_holder(&lab), None);
    report_exit(&lab, &first, 3);

    let second = next_pod(&lab);
    run(&lab, &second).exits(0);
    assert_replaced(&lab, &groups, &old);
    let mut requests = lab.front().requests();
    requests.retain(|request| request.user != Lab::ADMIN);
    assert!(
        requests.iter().all(|request| request.user == format!("system:serviceaccount:kube-system:{NAME}"))
    );
    let denied = requests.iter().filter(|it| it.status == 403 && !it.path.contains("/portforward"));
    assert_eq!(sorted(denied.map(|it| &it.path)), [""; 0]);
    assert_eq!(lab.get(JOB)["status"]["failed"], Value::Null, "the hand-over counts as no failure");

    report_exit(&lab, &second, 1);
    lab.wait_until("the Job fails", Lab::TIMEOUT, || {
        lab.get(JOB)["status"]["conditions"].each().any(|it| it["reason"] == "PodFailurePolicy")
    });
}
