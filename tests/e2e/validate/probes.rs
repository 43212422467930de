//! API servers that cannot be asked whether they are ready.

use std::sync::atomic::{AtomicUsize, Ordering};

use jiff::{SignedDuration, Timestamp};
use kops_lab::{Lab, Object, Reply};
use serde_json::{Value, json};

use super::{column, validate};
use crate::plugin::{Launch, kubectl, roll};

const PODS: &str = "/api/v1/namespaces/kube-system/pods";
const NO_ROUTE: &str = "error trying to reach service: dial tcp 127.0.0.1:3990: connect: no route to host";

/// Writes the API server's pod anew, with or without kOps' readiness probe.
fn set_readiness_probe(lab: &Lab, node: &str, probe: Value) {
    let path = format!("{PODS}/kube-apiserver-{node}");
    let mut pod = lab.get(&path);
    lab.request("DELETE", &path, json!({"gracePeriodSeconds": 0}));
    pod["metadata"]["resourceVersion"] = Value::Null;
    pod["spec"]["containers"][0]["readinessProbe"] = probe;
    let status = pod["status"].take();
    lab.post(PODS, pod);
    lab.patch(&format!("{path}/status"), json!({"status": status}));
}

fn renew_lease(lab: &Lab, node: &str, seconds_ago: i64) {
    let at = Timestamp::now() - SignedDuration::from_secs(seconds_ago);
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
    lab.patch(&path, json!({"spec": {"renewTime": format!("{at:.6}")}}));
}

fn answer_probes(lab: &Lab, reply: Reply) {
    lab.front().intercept(move |path, _| path.ends_with("/proxy/readyz").then(|| reply.clone()));
}

#[test]
fn an_unreachable_api_server_passes_only_with_a_readiness_probe_and_a_fresh_lease() {
    let lab = Lab::builder().workers("nodes", 1).frozen(1).outdated().start();
    let node = &lab.instances("control-plane-us-east-1a")[0];
    let fails = |hint: &str| {
        let report = validate(&lab, "-o json").exits(1).json();
        assert_eq!(column(&report["failures"], "type"), ["Etcd"]);
        assert!(report["failures"][0]["hint"].text().contains(hint), "{report}");
    };

    answer_probes(&lab, Reply::Failure(503, NO_ROUTE.into()));
    set_readiness_probe(&lab, node, Value::Null);
    fails("open port 3990");
    set_readiness_probe(
        &lab,
        node,
        json!({"httpGet": {"host": "127.0.0.1", "path": "/healthz", "port": 3990}}),
    );
    renew_lease(&lab, node, 60);
    fails("its Node's Lease was last renewed");

    for reply in [Reply::Silence, Reply::Failure(503, NO_ROUTE.into())] {
        answer_probes(&lab, reply);
        renew_lease(&lab, node, 0);
        let report = validate(&lab, "-o json").exits(0).json();
        assert_eq!(column(&report["skipped"], "check"), ["etcd through each API server"]);
        assert!(report["skipped"][0]["reason"].text().contains("kOps' readiness probe"), "{report}");
    }
    renew_lease(&lab, node, 0);
    kubectl(&lab, "kops-rolling-update").run().exits(0).prints("was not reached");

    // The first probe passes and the second is denied, so there are never two passes in a row.
    let probes = AtomicUsize::new(0);
    lab.front().intercept(move |path, _| {
        let is_later_probe = path.ends_with("/proxy/readyz") && probes.fetch_add(1, Ordering::SeqCst) > 0;
        is_later_probe.then(|| Reply::Failure(403, "forbidden".into()))
    });
    renew_lease(&lab, node, 0);
    validate(&lab, "--count 2 --interval 100ms").exits(1).prints("the probe was allowed before");
}

#[test]
fn the_control_plane_is_rolled_though_the_port_drops_packets() {
    let lab = Lab::builder().control_plane(3).workers("nodes", 1).start();
    let groups = ["a", "b", "c"].map(|zone| format!("control-plane-us-east-1{zone}"));
    groups.iter().for_each(|group| lab.outdate(group));
    let old = groups.each_ref().map(|group| lab.instances(group));
    // The lab's kubelets write no readiness probe. Only a pod that they report as Ready is asked about.
    let container = json!({"name": "kube-apiserver", "readinessProbe": {"httpGet": {"path": "/healthz"}}});
    let ready = json!({"type": "Ready", "status": "True"});
    let pods = json!({"items": [{"spec": {"containers": [container]}, "status": {"conditions": [ready]}}]});
    lab.front().intercept(move |path, _| {
        if path.ends_with("/proxy/readyz") {
            return Some(Reply::Silence);
        }
        path.contains("metadata.name%3Dkube-apiserver-").then(|| Reply::Json(pods.clone()))
    });
    roll(&lab, "").run().exits(0);
    assert!(groups.iter().zip(old).all(|(group, old)| lab.instances(group) != old));
    lab.recorder().assert_no_violations();
}
