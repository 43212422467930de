//! `kops-validate`, on frozen labs, where nothing changes by itself.

use kops_lab::{ApiState, EtcdFault, Lab, Role, aws::State};
use serde_json::json;

use super::transcript::Transcript;
use crate::{
    access::Environment,
    plugin::kubectl,
    roll::support::{CONTROL_PLANE, node_path},
    validate::set_condition,
};

const FORMATS: [&str; 3] = ["table", "json", "yaml"];

#[test]
fn validate_prints_its_golden_output() {
    let builder = Lab::builder().control_plane(3).workers("nodes", 3).group("bastions", Role::Bastion, 1);
    let lab = &builder.workers("short", 1).workers("suspended", 1).workers("deleted", 1).frozen(1).start();
    let validate = |args: &str| kubectl(lab, &format!("kops-validate {args}"));
    let mut transcript = Transcript::new();

    transcript.heading("Healthy");
    transcript.run_formats(&FORMATS, || validate(""));
    transcript.heading("Healthy, without the cloud");
    transcript.run_formats(&FORMATS, || validate("--no-cloud"));
    transcript.heading("Healthy, without a state store");
    transcript.run_formats(&FORMATS[..2], || validate("").without("KOPS_STATE_STORE"));

    transcript.heading("Warnings, and a warm instance");
    add_warnings(lab);
    transcript.run_formats(&FORMATS, || validate(""));

    transcript.heading("Failures");
    add_failures(lab);
    transcript.run_formats(&FORMATS, || validate(""));
    transcript.run(validate("--max-unready-nodes 3"));
    transcript.heading("Failures, without the cloud");
    transcript.run_formats(&FORMATS[..2], || validate("--no-cloud"));
    transcript.heading("Launch errors may not be read");
    lab.aws().with(|world| world.faults.denied.insert("autoscaling:DescribeScalingActivities".into()));
    transcript.run(validate(""));

    transcript.heading("The API is down");
    lab.front().set_api(ApiState::Refuse);
    transcript.run_formats(&FORMATS[..2], || validate(""));
    transcript.assert_matches("validate");
}

fn add_warnings(lab: &Lab) {
    let worker = &lab.instances("nodes")[0];
    lab.add_warm_node("nodes");
    lab.outdate("nodes");
    lab.patch(&node_path(&lab.instances(CONTROL_PLANE[0])[0]), json!({"spec": {"unschedulable": true}}));
    let taint = json!({"key": "kops.k8s.io/scheduled-for-update", "effect": "PreferNoSchedule"});
    lab.patch(&node_path(worker), json!({"spec": {"taints": [taint]}}));
    set_condition(lab, worker, "DiskPressure", "True");
    lab.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "ghost"}}));
}

fn add_failures(lab: &Lab) {
    let [unready, unjoined, stopped] = &lab.instances("nodes")[..] else { panic!("three workers") };
    set_condition(lab, unready, "Ready", "False");
    lab.delete(&node_path(unjoined));
    set_condition(lab, stopped, "Ready", "Unknown");
    let [short, suspended, deleted] = ["short", "suspended", "deleted"].map(|group| lab.asg(group));
    lab.aws().with(|world| {
        world.instance(stopped).state = State::Stopped;
        world.group(&short).launch_error = Some("We currently do not have sufficient capacity".into());
        world.group(&short).desired = 2;
        world.group(&suspended).suspended.insert("Launch".into());
        world.group(&suspended).desired = 2;
        world.group(&deleted).status = Some("Delete in progress".into());
    });
    lab.fleet().set_etcd_fault(&lab.instances(CONTROL_PLANE[1])[0], Some(EtcdFault::Hidden));
    let scheduler = format!("kube-scheduler-{}", lab.instances(CONTROL_PLANE[2])[0]);
    lab.delete(&format!("/api/v1/namespaces/kube-system/pods/{scheduler}?gracePeriodSeconds=0"));
    let containers = json!([{"name": "main", "image": "registry.test/agent:1"}]);
    lab.apply(json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent"},
        "spec": {"priorityClassName": "system-cluster-critical", "containers": containers},
    }));
}
