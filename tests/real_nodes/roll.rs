//! Rolls of real workers.

use std::{fs, thread::sleep, time::Duration};

use kops_lab::{EventKind, Lab, Object, real_nodes::Traffic};
use serde_json::json;

use crate::{
    app::{CONTROL_PLANE, deploy_script, deploy_web, real_lab},
    plugin::{Launch, kubectl},
};

/// Three workers behind a load balancer, with traffic to a pod on each.
fn under_traffic() -> (Lab, Traffic) {
    let lab = real_lab().workers("nodes", 3).target_group("nodes", Duration::from_secs(3)).start();
    deploy_web(&lab, 3);
    let traffic = lab.send_traffic("web", &lab.instances(CONTROL_PLANE)[0], "nodes");
    (lab, traffic)
}

#[track_caller]
fn assert_replaced(lab: &Lab, old: &[String]) {
    lab.recorder().assert_no_violations();
    let mut terminated = lab.recorder().nodes(EventKind::Terminated);
    terminated.sort();
    assert_eq!(terminated, old);
    assert_eq!(lab.recorder().leftovers(), [""; 0]);
    kubectl(lab, "kops-validate").run().exits(0);
}

pub fn a_roll_under_traffic_drops_no_request() {
    let (lab, traffic) = under_traffic();
    let old = lab.instances("nodes");
    lab.outdate("nodes");

    kubectl(&lab, "kops-rolling-update --yes").run().exits(0).says("3 instance(s) replaced");
    // Requests that still went to the last old node would be dropped only now.
    sleep(Duration::from_secs(3));
    let tally = traffic.stop();
    println!("{tally}");
    assert_eq!(tally.dropped, 0);
    assert!(tally.sent > 1000);
    assert_replaced(&lab, &old);
}

pub fn a_power_cut_without_a_drain_drops_requests() {
    let (lab, traffic) = under_traffic();
    let node = lab.pods("web")[0].node_name().to_owned();

    lab.aws().with(|world| world.lose(&node));
    lab.wait_until("its Node is gone", Lab::TIMEOUT, || lab.node(&node).is_none());
    let tally = traffic.stop();
    println!("{tally}");
    for way in ["the Service", "the load balancer"] {
        assert!(tally.causes.keys().any(|cause| cause.contains(way)), "{way} dropped none");
    }
}

pub fn an_app_that_crashes_at_once_on_new_nodes_stops_the_roll() {
    assert_stops_for_a_crash_after(0);
}

/// It has no readiness probe, so it is Ready between its crashes.
pub fn an_app_that_crashes_after_it_was_ready_on_new_nodes_stops_the_roll() {
    assert_stops_for_a_crash_after(6);
}

fn assert_stops_for_a_crash_after(seconds: u32) {
    let lab = real_lab().workers("nodes", 2).start();
    let script = format!(
        "trap exit TERM; [ $(cat /etc/lab/template-version) = 1 ] || {{ sleep {seconds}; exit 1; }}; sleep 9999 & wait"
    );
    deploy_script(&lab, "fragile", 2, &script, |_| {});
    let old = lab.instances("nodes");
    lab.outdate("nodes");

    let stopped = kubectl(&lab, "kops-rolling-update --yes --validation-timeout 45s").run().exits(1);
    let failing = lab.pods("fragile").into_iter().find(|pod| !old.iter().any(|id| id == pod.node_name()));
    stopped.says(failing.unwrap().name());
    lab.recorder().assert_no_violations();
    assert_eq!(lab.recorder().nodes(EventKind::Terminated), [""; 0]);
    assert!(old.iter().all(|id| lab.node(id).is_some_and(|node| node.is_ready() && !node.is_cordoned())));
    assert!(lab.recorder().lowest_ready("default", "fragile") >= 1);
}

/// The application runs on the second template until a file appears, which it does during the soak.
pub fn a_soak_keeps_the_old_nodes_and_a_rollback_makes_the_app_whole() {
    let lab = real_lab().workers("nodes", 2).target_group("nodes", Duration::from_secs(1)).start();
    let script = "trap exit TERM; while [ ! -e /var/log/broken ]; do sleep 1; done; exit 1";
    deploy_script(&lab, "fragile", 2, script, |_| {});
    lab.delete("/apis/policy/v1/namespaces/default/poddisruptionbudgets/fragile");
    let old = lab.instances("nodes");
    lab.outdate("nodes");

    let soaking =
        kubectl(&lab, "kops-rolling-update --yes --soak 30m --min-ready 2s --validation-timeout 60s").start();
    lab.wait_until("it soaks", Duration::from_mins(4), || soaking.so_far("stderr").contains("soaking for"));
    let (new, launched) = (lab.instances("nodes"), lab.aws().with(|world| world.instances.len()));
    new.iter().for_each(|id| fs::write(lab.real_nodes().logs(id).join("broken"), "").unwrap());
    lab.wait_until("it sees the crash", Lab::TIMEOUT, || {
        soaking.so_far("stderr").contains("fails on the new node")
    });

    kubectl(&lab, "kops-rolling-update rollback --yes --min-ready 2s").run().exits(0);
    soaking.wait().exits(1);
    let pods = lab.pods("fragile");
    assert!(
        pods.len() == 2
            && pods.iter().all(|pod| pod.is_ready() && old.iter().any(|id| id == pod.node_name()))
    );
    assert_eq!(lab.recorder().nodes(EventKind::Terminated), [""; 0]);
    assert_eq!(lab.aws().with(|world| world.instances.len()), launched);

    lab.outdate("nodes");
    lab.recorder().restart();
    kubectl(&lab, "kops-rolling-update --yes --min-ready 2s").run().exits(0);
    let mut replaced = [old, new].concat();
    replaced.sort();
    assert_replaced(&lab, &replaced);
    assert_eq!(lab.instances("nodes").len(), 2);
}

pub fn a_node_with_a_dead_kubelet_is_replaced() {
    let lab = real_lab().workers("nodes", 2).start();
    deploy_web(&lab, 2);
    let dns = lab.list("/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-dns");
    let dead = dns[0].node_name().to_owned();
    lab.fleet().set_kubelet_dead(&dead, true);
    lab.wait_until("its Node is not Ready", Lab::TIMEOUT, || !lab.node(&dead).unwrap().is_ready());
    kubectl(&lab, "kops-validate").run().exits(1).prints(&dead);

    kubectl(&lab, &format!("kops-rolling-update --yes --instance {dead} --dead-after 20s")).run().exits(0);
    // The cluster validates at once only if the roll has waited for the CoreDNS pod's successor.
    assert_replaced(&lab, &[dead]);
    lab.wait_for_deployment("web");
}

pub fn a_long_grace_period_is_honoured() {
    let lab = real_lab().workers("nodes", 1).start();
    // It needs longer than Kubernetes' default of 30 s.
    let script = "trap 'sleep 45; echo flushed >/var/log/slow.log; exit' TERM; sleep 9999 & wait";
    deploy_script(&lab, "slow", 1, script, |pod| pod["terminationGracePeriodSeconds"] = json!(120));
    let old = lab.instances("nodes");
    lab.outdate("nodes");

    kubectl(&lab, "kops-rolling-update --yes").run().exits(0);
    assert_eq!(fs::read_to_string(lab.real_nodes().logs(&old[0]).join("slow.log")).unwrap(), "flushed\n");
    assert_replaced(&lab, &old);
}
