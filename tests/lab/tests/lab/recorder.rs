//! The recorder reports each kind of violation, and none for a careful replacement.

use std::time::Duration;

use kops_lab::{Budget, EtcdFault, EventKind, Lab, Object};
use serde_json::{Value, json};

use crate::{FIRST, SECOND, assert_says, evict, path, terminate};

fn cordon(lab: &Lab, node: &str) {
    lab.patch(&format!("/api/v1/nodes/{node}"), json!({"spec": {"unschedulable": true}}));
}

#[test]
fn a_careful_replacement_does_no_harm() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.deploy("web", 4, Budget::MaxUnavailable(1));
    let old = &lab.instances("nodes")[0];
    lab.aws().with(|world| world.detach(old));
    lab.wait_until("the surge can take pods", Lab::TIMEOUT, || {
        let nodes = lab.ready_nodes("nodes");
        nodes.len() == 3 && nodes.iter().all(|node| lab.node(node).unwrap()["spec"]["taints"].is_null())
    });
    cordon(&lab, old);
    let leftovers = [format!("{old} has a cordon"), format!("{old} is detached and still runs")];
    assert_eq!(lab.recorder().leftovers(), leftovers);

    lab.wait_until("it is drained", Lab::TIMEOUT, || {
        let pods = lab.pods_on(old);
        for pod in pods.iter().filter(|pod| !pod.name().starts_with("kube-proxy")) {
            evict(&lab, pod);
        }
        pods.len() == 1
    });
    terminate(&lab, old);
    let recorder = lab.recorder();
    recorder.assert_no_violations();
    assert!(recorder.leftovers().is_empty());
    assert_eq!(recorder.nodes(EventKind::Terminated), [old.as_str()]);
    assert_eq!((recorder.most_draining_at_once(), recorder.lowest_ready("default", "web")), (1, 3));
}

#[test]
fn each_kind_of_harm_is_caught() {
    let lab = Lab::builder()
        .control_plane(3)
        .workers("nodes", 2)
        .target_group("nodes", Duration::ZERO)
        .outdated()
        .start();
    let recorder = lab.recorder();
    let harm = || recorder.violations().join("\n");
    recorder.expect_control_plane_first();
    lab.deploy("web", 2, Budget::MinAvailable(2));
    lab.delete(&path(&lab.pods("web")[0]));
    assert_says(&harm(), "budget default/web was broken");

    lab.wait_for_deployment("web");
    let pod = &lab.pods("web").into_iter().find(|pod| !pod.is_terminating()).unwrap();
    let originals = lab.instances("nodes");
    terminate(&lab, pod.node_name());
    for part in [
        "with pods on it",
        pod.name(),
        "in the load balancer",
        "1 of the required 2 nodes",
        "before the control plane",
    ] {
        assert_says(&harm(), part);
    }

    lab.wait_until("a replacement is launched", Lab::TIMEOUT, || lab.instances("nodes").len() == 2);
    terminate(&lab, lab.instances("nodes").iter().find(|id| !originals.contains(id)).unwrap());
    assert_says(&harm(), "launched after recording began");

    recorder.restart();
    cordon(&lab, originals.iter().find(|id| *id != pod.node_name()).unwrap());
    assert_says(&harm(), "was cordoned, which left nodes with");

    lab.fleet().set_etcd_fault(&lab.instances(FIRST)[0], Some(EtcdFault::Hidden));
    terminate(&lab, &lab.instances(SECOND)[0]);
    assert_says(&harm(), &format!("while the etcd member of {FIRST} was down"));
}

#[test]
fn harm_to_traffic_and_to_moved_workloads_is_caught() {
    let lab = Lab::builder().workers("nodes", 2).target_group("nodes", Lab::TIMEOUT).start();
    let (recorder, old) = (lab.recorder(), lab.instances("nodes"));
    let harm = || recorder.violations().join("\n");
    lab.deploy("web", 2, Budget::None);
    lab.fleet().set_failure_on_new_nodes("web", Some("CrashLoopBackOff"));
    lab.fleet().set_stuck_taint_of_new_nodes(Some(json!({"key": "stuck", "effect": "NoSchedule"})));
    lab.aws().with(|world| world.detach(&old[0]));
    assert_eq!(harm(), "");
    lab.aws().with(|world| {
        world.balancers.values_mut().for_each(|balancer| balancer.targets.retain(|id, _| old.contains(id)));
        world.detach(&old[1]);
    });
    assert_says(&harm(), "had 0 of the required 1 healthy targets");

    lab.wait_until("the surge is Ready", Lab::TIMEOUT, || lab.ready_nodes("nodes").len() == 4);
    old.iter().for_each(|node| cordon(&lab, node));
    assert_says(&harm(), "which left nodes with 0 of the required 2");

    lab.fleet().set_stuck_taint_of_new_nodes(None);
    let pod = lab.pods("web").remove(0);
    evict(&lab, &pod);
    assert_says(&harm(), &format!("{} was evicted while {} was in", pod.name(), pod.node_name()));

    let crashes = |pod: &Value| pod["status"].to_string().contains("CrashLoopBackOff");
    lab.wait_until("its successor crashes", Lab::TIMEOUT, || lab.pods("web").iter().any(crashes));
    recorder.timeline();
    // The recorder allows two seconds for noticing it.
    std::thread::sleep(Duration::from_millis(2100));
    terminate(&lab, pod.node_name());
    assert_says(&harm(), "while the moved pod default/web-");
}

#[test]
#[should_panic(expected = "nodes of nodes: 2, now 1")]
fn a_recovery_that_loses_a_node_is_caught() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.recorder().assert_keeps_capacity(|| cordon(&lab, &lab.instances("nodes")[0]));
}
