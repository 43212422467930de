//! Checks the simulated kubelets, on which most tests rely, against real ones.

use kops_lab::{Builder, Lab, Object, annotation};
use serde_json::{Value, json};

use crate::app::{deploy_script, real_lab};

const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/namespaces/default/pods";

/// The states that an object has gone through since `version`, without repeats.
fn history(lab: &Lab, path: &str, version: &Value, name: &str, state: fn(&Value) -> String) -> Vec<String> {
    let query = format!("watch=true&timeoutSeconds=1&resourceVersion={}", version.text());
    let events =
        lab.download(&format!("{path}?{query}&fieldSelector=metadata.name%3D{name}"), "application/json");
    let events = serde_json::Deserializer::from_slice(&events).into_iter::<Value>().map(Result::unwrap);
    let mut states: Vec<_> = events
        .map(|event| if event["type"] == "DELETED" { "gone".into() } else { state(&event["object"]) })
        .collect();
    states.dedup();
    states
}

fn node_state(node: &Value) -> String {
    let ready = node["status"]["conditions"].each().find(|condition| condition["type"] == "Ready");
    format!("Ready={}", ready.map_or("", |ready| ready["status"].text()))
}

fn pod_state(pod: &Value) -> String {
    let ready = if pod.is_ready() { ", ready" } else { "" };
    let terminating = if pod.is_terminating() { ", terminating" } else { "" };
    format!("{}{ready}{terminating}", pod["status"]["phase"].text())
}

/// The lives of a pod that stops when asked, of one that outlasts its grace period, and of a Node.
fn lives(builder: Builder) -> Vec<Vec<String>> {
    let lab = builder.workers("nodes", 1).start();
    let mut lives = Vec::new();
    for (app, on_term, stop_ms) in [("willing", "exit 0", "100"), ("stubborn", "", "9999000")] {
        let version = lab.get(PODS)["metadata"]["resourceVersion"].take();
        deploy_script(&lab, app, 1, &format!("trap '{on_term}' TERM; sleep 9999 & wait"), |pod| {
            pod["terminationGracePeriodSeconds"] = json!(3);
        });
        let name = lab.pods(app)[0].name().to_owned();
        let path = format!("{PODS}/{name}");
        lab.patch(&path, json!({"metadata": {"annotations": {annotation::STOP_MS: stop_ms}}}));
        lab.delete(&path);
        lab.wait_until("the pod is gone", Lab::TIMEOUT, || lab.find(&path).is_none());
        lives.push(history(&lab, PODS, &version, &name, pod_state));
    }

    let (version, asg) = (lab.get(NODES)["metadata"]["resourceVersion"].take(), lab.asg("nodes"));
    let old = lab.instances("nodes");
    lab.aws().with(|world| world.group(&asg).desired = 2);
    lab.wait_until("a new Node is Ready", Lab::TIMEOUT, || lab.ready_nodes("nodes").len() == 2);
    let new = lab.instances("nodes").into_iter().find(|id| !old.contains(id)).unwrap();
    lab.aws().with(|world| world.lose(&new));
    lab.wait_until("its Node is gone", Lab::TIMEOUT, || lab.node(&new).is_none());
    lives.push(history(&lab, NODES, &version, &new, node_state));
    lives
}

pub fn simulated_kubelets_report_what_real_ones_do() {
    let real = lives(real_lab());
    assert_eq!(lives(Lab::builder().lingering_nodes()), real);
    assert_eq!(real[2], ["Ready=False", "Ready=True", "Ready=Unknown", "gone"]);
}
