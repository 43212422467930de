//! The cheap listing of pods finds what the full one does.

use std::{sync::Arc, thread};

use jiff::Timestamp;
use kops_kube::{Client, Kubeconfig, Overrides};
use kops_lab::Lab;
use kops_model::{KubeView, snapshot::Snapshot};
use serde_json::{Value, json};

use super::{column, validate};
use crate::labs::small_frozen_lab;

const CRITICAL: &str = "system-cluster-critical";

#[test]
fn the_cheap_listing_finds_what_the_full_one_does_in_pods_of_every_shape() {
    let lab = Lab::builder().workers("nodes", 1).frozen(3).start();
    lab.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "other"}}));
    let node = &lab.instances("nodes")[0];
    let create = |id: &str, mut spec: Value, status: Value| {
        spec["nodeName"] = json!(node);
        let path = create(&lab, id, spec);
        lab.patch(&format!("{path}/status"), json!({"status": status}));
        path
    };
    let running = |name: &str, ready: bool| state(name, ready, json!({"running": {}}));
    let waiting = |name: &str, reason: &str| state(name, false, json!({"waiting": {"reason": reason}}));
    let ended = |name: &str, reason: &str, code: u8| {
        state(name, false, json!({"terminated": {"reason": reason, "exitCode": code}}))
    };
    let status = |phase: &str, init: &[Value], containers: &[Value]| {
        let condition =
            |kind, holds: bool| json!({"type": kind, "status": if holds { "True" } else { "False" }});
        let ready = containers.iter().all(|container| container["ready"] == true);
        json!({
            "phase": phase, "initContainerStatuses": init, "containerStatuses": containers,
            "conditions": [condition("Initialized", phase != "Pending"), condition("Ready", ready)],
        })
    };
    let (up, down) = (&[running("main", true)], &[running("main", false)]);
    let unstarted = &[waiting("main", "PodInitializing")];

    let init = || json!({"initContainers": [container("setup")]});
    create("default/init-done", init(), status("Running", &[ended("setup", "Completed", 0)], up));
    create("default/init-running", init(), status("Pending", &[running("setup", false)], unstarted));
    create(
        "default/init-crashing",
        init(),
        status("Pending", &[waiting("setup", "CrashLoopBackOff")], unstarted),
    );

    let sidecar = || json!({"initContainers": [{"name": "proxy", "image": "i", "restartPolicy": "Always"}]});
    create("default/sidecar-up", sidecar(), status("Running", &[running("proxy", true)], up));
    create("default/sidecar-down", sidecar(), status("Running", &[running("proxy", false)], up));
    create("default/sidecar-alone", sidecar(), status("Running", &[running("proxy", true)], down));

    let gate = || json!({"readinessGates": [{"conditionType": "example.test/registered"}]});
    let mut gated = status("Running", &[], up);
    gated["conditions"][1]["status"] = json!("False");
    create("default/gate-shut", gate(), gated);
    create("default/gate-and-unready", gate(), status("Running", &[], down));

    let once = || json!({"restartPolicy": "Never"});
    create("default/completed", once(), status("Succeeded", &[], &[ended("main", "Completed", 0)]));
    create("default/failed", once(), status("Failed", &[], &[ended("main", "Error", 1)]));
    create("default/evicted", once(), json!({"phase": "Failed", "reason": "Evicted"}));
    create("default/lost", json!({}), status("Unknown", &[], up));
    let pair = json!({"restartPolicy": "Never", "containers": [container("job"), container("main")]});
    create(
        "default/half-done",
        pair,
        status("Running", &[], &[ended("job", "Completed", 0), running("main", true)]),
    );

    // No kubelet is here to finish a deletion.
    lab.delete(&create("default/terminating-up", json!({}), status("Running", &[], up)));
    lab.delete(&create("default/terminating-down", json!({}), status("Running", &[], down)));

    for (id, class, containers) in [
        ("default/one-down", CRITICAL, up),
        ("other/one-down", CRITICAL, down),
        ("default/both-down", CRITICAL, down),
        ("other/both-down", CRITICAL, down),
        ("default/ordinary-down", "", down),
        ("other/ordinary-down", CRITICAL, up),
    ] {
        create(id, json!({"priorityClassName": class}), status("Running", &[], containers));
    }

    // As in kOps, only the phase and the main containers count: no sidecar, and no gate.
    let expected = [
        ("default/both-down", "is not ready (main)"),
        ("default/failed", "is not ready (main)"),
        ("default/gate-and-unready", "is not ready (main)"),
        ("default/half-done", "is not ready (job)"),
        ("default/init-crashing", "is pending"),
        ("default/init-running", "is pending"),
        ("default/lost", "is unknown phase"),
        ("default/sidecar-alone", "is not ready (main)"),
        ("default/terminating-down", "is not ready (main)"),
        ("other/both-down", "is not ready (main)"),
        ("other/one-down", "is not ready (main)"),
    ];
    let requests = assert_found(&lab, &expected.map(|(id, problem)| (id.to_owned(), problem)));
    assert!(!requests.iter().any(|path| lists_all_pods_whole(path)), "{requests:#?}");
}

#[test]
fn five_thousand_pending_pods_hide_no_critical_one_and_cost_one_more_list() {
    const PODS: usize = 5000;
    const WRITERS: usize = 4;
    let lab = &small_frozen_lab();
    let id = |n: usize| format!("default/pending-{n:04}");
    let is_critical = |n: &usize| n % 10 == 9;
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            scope.spawn(move || {
                for n in (writer..PODS).step_by(WRITERS) {
                    create(
                        lab,
                        &id(n),
                        json!({"priorityClassName": if is_critical(&n) { CRITICAL } else { "" }}),
                    );
                }
            });
        }
    });

    let expected: Vec<_> = (0..PODS).filter(is_critical).map(|n| (id(n), "is pending")).collect();
    let requests = assert_found(lab, &expected);
    assert_eq!(requests.iter().filter(|path| lists_all_pods_whole(path)).count(), 1, "{requests:#?}");
    assert!(!requests.iter().any(|path| path.contains("metadata.name")), "{requests:#?}");
}

/// Asserts that both listings and the plugin fail exactly these pods, and returns the cheap one's requests.
fn assert_found(lab: &Lab, expected: &[(String, &str)]) -> Vec<String> {
    // Both listings read the API server's cache, which must first have caught up with the test.
    let version =
        |query: &str| lab.get(&format!("/api/v1/pods?{query}"))["metadata"]["resourceVersion"].take();
    let last = create(lab, "default/last", json!({"priorityClassName": ""}));
    let written = lab.get(&last)["metadata"]["resourceVersion"].take();
    lab.wait_until("the cache has every pod", Lab::TIMEOUT, || {
        version("resourceVersion=0&fieldSelector=metadata.name%3Dlast") == written
    });

    let before = lab.front().requests().len();
    let (cheap, requests, full) = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let flags = Overrides { kubeconfig: Some(lab.kubeconfig()), ..Overrides::default() };
        let client = Client::from_kubeconfig(&Kubeconfig::load(&flags).unwrap(), None, &flags).await.unwrap();
        let cheap = client.pods_for_validation().await.unwrap();
        let requests = lab.front().requests().split_off(before);
        (cheap, requests, client.pods_for_validation_in_full().await.unwrap())
    });
    assert_eq!(cheap, full);

    let kube = KubeView { pods: cheap, ..KubeView::default() };
    let snapshot = Snapshot::new(Arc::default(), None, Some(kube), Timestamp::now());
    let failures = kops_health::check_with(&snapshot, &Default::default(), 0)
        .failures
        .into_iter()
        .filter(|it| it.kind == "Pod");
    let found: Vec<_> = failures.map(|failure| (failure.name, failure.message)).collect();
    let expected = expected.iter().map(|(id, problem)| {
        (id.clone(), format!("{CRITICAL} pod \"{}\" {problem}", id.split_once('/').unwrap().1))
    });
    assert_eq!(found, expected.collect::<Vec<_>>());

    let report = validate(lab, "-o json").exits(1).json();
    assert_eq!(column(&report["failures"], "name"), found.iter().map(|(id, _)| id).collect::<Vec<_>>());
    requests.into_iter().map(|request| request.path).collect()
}

fn lists_all_pods_whole(path: &str) -> bool {
    path.starts_with("/api/v1/pods?")
        && !path.contains("includeObject=None")
        && !path.contains("metadata.name")
}

/// Creates the pod `namespace/name` and returns its path. Unless `spec` differs, it is critical and has
/// the one container `main`.
fn create(lab: &Lab, id: &str, spec: Value) -> String {
    let (namespace, name) = id.split_once('/').unwrap();
    let mut whole = json!({"priorityClassName": CRITICAL, "containers": [container("main")]});
    whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    lab.post(&pods, json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": whole}));
    format!("{pods}/{name}")
}

fn container(name: &str) -> Value {
    json!({"name": name, "image": "i"})
}

fn state(name: &str, ready: bool, state: Value) -> Value {
    let started = state["running"].is_object();
    json!({"name": name, "image": "i", "imageID": "i", "restartCount": 0, "ready": ready, "started": started, "state": state})
}
