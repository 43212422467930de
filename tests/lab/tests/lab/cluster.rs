//! Nodes and pods follow their instances and their faults.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use kops_lab::{Budget, Lab, Machine, Moto, Object, Power, Role, Timing, annotation};
use serde_json::json;

use crate::{FIRST, assert_says, ec2, evict, kubectl, path, terminate};

#[test]
fn a_lab_starts_healthy_and_replaces_a_terminated_instance() {
    let lab = Lab::builder().control_plane(3).workers("nodes", 2).group("bastions", Role::Bastion, 1).start();
    assert_eq!(kubectl(&lab, &["get", "nodes"]).matches(" Ready ").count(), 5);
    let pods = lab.list("/api/v1/pods");
    assert_eq!(pods.iter().filter(|pod| pod.is_ready()).count(), 3 * 5 + 5 + 2 + 2);
    assert_says(&lab.store().read(&format!("instancegroup/{FIRST}")).unwrap(), "role: Master");

    let old = &lab.instances("nodes")[0];
    terminate(&lab, old);
    lab.wait_until("a new Node has taken its place", Lab::TIMEOUT, || {
        let ready = lab.ready_nodes("nodes");
        ready.len() == 2 && ready == lab.instances("nodes") && lab.pods_on(old).is_empty()
    });
    assert!(lab.node(old).is_none());
}

#[test]
fn eviction_honours_budgets_and_pods_follow_their_annotations() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.deploy("web", 2, Budget::MinAvailable(2));
    assert_eq!(evict(&lab, &lab.pods("web")[0]), 429);

    let waiting = json!({"metadata": {"annotations": {annotation::WAITING: "ImagePullBackOff"}}});
    let pod = path(&lab.patch(&path(&lab.pods("web")[0]), waiting));
    lab.wait_until("it waits", Lab::TIMEOUT, || {
        lab.get(&pod)["status"]["containerStatuses"][0]["state"]["waiting"]["reason"] == "ImagePullBackOff"
    });

    lab.deploy_with("db", 1, Budget::None, |pod| {
        pod["metadata"]["annotations"][annotation::VOLUME_DETACH_MS] = json!("3000");
    });
    lab.wait_for_deployment("db");
    let db = &lab.pods("db")[0];
    let is_attached =
        || lab.node(db.node_name()).unwrap()["status"]["volumesAttached"].to_string().contains(db.name());
    assert_eq!(evict(&lab, db), 201);
    lab.wait_until("the pod is gone", Lab::TIMEOUT, || lab.find(&path(db)).is_none());
    assert!(is_attached());
    lab.wait_until("its volume detaches", Lab::TIMEOUT, || !is_attached());
    lab.recorder().assert_no_violations();
}

#[test]
fn broken_nodes_look_broken_until_they_are_repaired() {
    let timing = Timing { node_grace: Duration::from_secs(5), ..Timing::default() };
    let lab = Lab::builder().workers("nodes", 3).never_joined("nodes").timing(timing).start();
    let [absent, unready, dead] = &lab.instances("nodes")[..] else { panic!("three instances") };
    assert!(lab.node(absent).is_none());
    assert!(!lab.node(&lab.add_warm_node("nodes")).unwrap().is_ready());

    let master = &lab.instances(FIRST)[0];
    lab.fleet().drop_static_pod(master, "kube-scheduler", true);
    lab.fleet().set_unready(unready, true);
    lab.fleet().set_kubelet_dead(dead, true);
    let stuck = path(&lab.pods_on(dead)[0]);
    lab.delete(&stuck);
    lab.wait_until("all is broken", Lab::TIMEOUT, || {
        lab.ready_nodes("nodes").is_empty() && lab.pods_on(master).len() == 6
    });
    assert!(lab.get(&stuck).is_terminating());

    lab.fleet().block_from_joining(absent, false);
    lab.fleet().set_unready(unready, false);
    lab.fleet().set_kubelet_dead(dead, false);
    lab.wait_until("all is mended", Lab::TIMEOUT, || {
        lab.ready_nodes("nodes").len() == 3 && lab.find(&stuck).is_none()
    });
}

#[test]
fn a_new_node_has_no_group_label_and_loses_its_start_up_taints_but_not_a_stuck_one() {
    let lab = Lab::builder().workers("nodes", 1).startup_taints(Duration::from_secs(3)).start();
    let (old, asg) = (lab.instances("nodes"), lab.asg("nodes"));
    lab.fleet().set_stuck_taint_of_new_nodes(Some(json!({"key": "stuck", "effect": "NoExecute"})));
    lab.aws().with(|world| world.group(&asg).desired = 2);
    lab.wait_until("it has joined", Lab::TIMEOUT, || lab.ready_nodes("nodes").len() == 2);
    let new = lab.instances("nodes").into_iter().find(|id| !old.contains(id)).unwrap();
    let taints = || lab.node(&new).unwrap()["spec"]["taints"].take();
    assert_says(&taints().to_string(), "node.cilium.io/agent-not-ready");
    assert!(lab.node(&new).unwrap()["metadata"]["labels"]["kops.k8s.io/instancegroup"].is_null());

    lab.wait_until("one taint is left", Lab::TIMEOUT, || taints().each().len() == 1);
    assert_eq!(taints()[0]["key"], "stuck");
    lab.fleet().set_stuck_taint_of_new_nodes(None);
    lab.wait_until("none is left", Lab::TIMEOUT, || taints().is_null());
}

#[test]
fn the_termination_hook_lets_go_of_a_drained_node_and_holds_an_instance_that_has_none() {
    let lab = Lab::builder().workers("nodes", 3).never_joined("nodes").start();
    let [absent, joined, _] = &lab.instances("nodes")[..] else { panic!("three instances") };
    for id in [absent, joined] {
        let action = "Action=TerminateInstanceInAutoScalingGroup&ShouldDecrementDesiredCapacity=false";
        assert_eq!(lab.aws().call(&format!("Version=2011-01-01&{action}&InstanceId={id}")).0, 200);
    }
    lab.wait_until("it is gone", Lab::TIMEOUT, || lab.node(joined).is_none());
    let held = lab.aws().with(|world| world.instance(absent).clone());
    assert_eq!((held.lifecycle.as_str(), held.is_running()), ("Terminating:Wait", true));
}

#[test]
fn a_frozen_lab_has_its_nodes_and_pods() {
    let lab = Lab::builder().workers("a", 5).workers("b", 5).frozen(4).local_store().start();
    assert_eq!(lab.ready_nodes("b"), lab.instances("b"));
    assert!(lab.list("/api/v1/nodes").iter().all(|node| !node["spec"].to_string().contains("not-ready")));
    assert_eq!(lab.list("/api/v1/pods").iter().filter(|pod| pod.is_ready()).count(), 10 * 4 + 6);
    assert_says(&lab.store().read("config").unwrap(), "configBase: file://");
}

#[test]
fn kubelets_can_follow_another_cloud() {
    let machine = |id: &str, group: &str, role| Machine {
        id: id.into(),
        group: group.into(),
        role,
        zone: "us-east-1a".into(),
        address: "127.20.0.10".into(),
        power: Power::Running,
        seeded: true,
    };
    let cloud = Arc::new(Mutex::new(vec![
        machine("i-1", FIRST, Role::ControlPlane),
        machine("i-2", "nodes", Role::Node),
    ]));
    let listed = cloud.clone();
    let lab = Lab::builder().workers("nodes", 1).machines(move || listed.lock().unwrap().clone()).start();
    cloud.lock().unwrap()[1] = machine("i-3", "nodes", Role::Node);
    lab.wait_until("the Node is replaced", Lab::TIMEOUT, || lab.ready_nodes("nodes") == ["i-3"]);
    assert_says(&lab.recorder().violations().join("\n"), "i-2 was terminated with pods");
}

#[test]
fn moto_answers() {
    assert_says(&ec2(Moto::start(&[]).url(), "Action=DescribeRegions"), "us-east-1");
}
