//! The front keeps RBAC real, answers for etcd members, and simulates outages.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use kops_lab::{ApiState, EtcdFault, Lab, Object};

use crate::{FIRST, SECOND, assert_says, kubectl, terminate};

fn readyz(lab: &Lab, node: &str, flags: &[&str]) -> u16 {
    let path = format!("/api/v1/namespaces/kube-system/pods/kube-apiserver-{node}:3990/proxy/readyz");
    kubectl(lab, &[&["get", "--raw", &path], flags].concat());
    lab.front().requests().last().expect("a request").status
}

#[test]
fn the_pod_proxy_tells_whether_a_member_serves() {
    let lab = Lab::builder().control_plane(3).start();
    let node = &lab.instances(FIRST)[0];
    assert_eq!(readyz(&lab, node, &[]), 200);

    let nobody = lab.service_account_kubeconfig("default", "nobody");
    assert_eq!(readyz(&lab, node, &["--kubeconfig", nobody.to_str().unwrap()]), 403);
    assert_eq!(lab.front().requests().last().unwrap().user, "system:serviceaccount:default:nobody");

    lab.fleet().set_etcd_fault(node, Some(EtcdFault::Hidden));
    assert_eq!(readyz(&lab, node, &[]), 500);
    assert!(lab.pods_on(node).iter().all(Object::is_ready));

    lab.front().set_readyz_proxy(false);
    assert_eq!(readyz(&lab, node, &[]), 400);

    lab.fleet().set_etcd_fault(&lab.instances(SECOND)[0], Some(EtcdFault::Visible));
    assert_says(&kubectl(&lab, &["get", "--raw", "/readyz"]), "refused");
}

#[test]
fn a_lone_control_plane_is_down_while_it_is_replaced() {
    let lab = Lab::builder().tidy().workers("nodes", 1).start();
    lab.fleet().block_group_from_joining(FIRST, true);
    terminate(&lab, &lab.instances(FIRST)[0]);
    assert_says(&kubectl(&lab, &["get", "--raw", "/readyz"]), "refused");
    lab.fleet().block_group_from_joining(FIRST, false);
    lab.wait_until("the new member serves", Lab::TIMEOUT, || lab.fleet().members_down().is_empty());
    assert_eq!(kubectl(&lab, &["get", "--raw", "/readyz"]), "ok");
    lab.recorder().assert_no_violations();
}

#[test]
fn outages_reach_new_and_open_connections() {
    let lab = Lab::builder().frozen(0).start();
    let front = lab.front();
    let mut watch = lab.kubectl(lab.home());
    watch.args(["get", "--raw", "/api/v1/nodes?watch=true"]).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut watch = kops_lab::spawn(watch).unwrap();
    let mut event = String::new();
    BufReader::new(watch.stdout.as_mut().unwrap()).read_line(&mut event).unwrap();
    assert_eq!(
        front.requests().last().map(|watch| (watch.bytes, &*watch.user)),
        Some((event.len(), Lab::ADMIN))
    );
    assert_says(&event, "ADDED");
    front.cut_connections();
    assert!(!watch.wait().unwrap().success());

    let probe = |flag: &str| kubectl(&lab, &["get", "--raw", "/readyz", flag]);
    for (state, symptoms) in [
        (ApiState::Refuse, &["refused"][..]),
        // Either of kubectl's two timers may fire first.
        (ApiState::Hang, &["Timeout", "context deadline exceeded"]),
        (ApiState::ServerErrors, &["Error from server"]),
    ] {
        front.set_api(state);
        let said = probe("--request-timeout=2s");
        assert!(symptoms.iter().any(|symptom| said.contains(symptom)), "none of {symptoms:?} is in {said:?}");
    }
    front.set_api(ApiState::Reset);
    assert_says(&kubectl(&lab, &["delete", "--raw", "/api/v1/nodes/none"]), "reset by peer");

    front.set_api(ApiState::Up);
    front.move_api();
    assert_says(&probe("--request-timeout=30s"), "refused");
    let moved = format!("--server={}", front.url());
    assert_eq!(probe(&moved), "ok");

    let control = front.clone();
    front.after_request(move |_| control.set_api(ApiState::Refuse));
    let node = &lab.instances(FIRST)[0];
    let answer = kubectl(&lab, &["delete", "--raw", &format!("/api/v1/nodes/{node}"), &moved]);
    assert_says(&answer, "reset by peer");
    assert!(lab.node(node).is_none());
}
