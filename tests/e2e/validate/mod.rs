//! `kubectl kops-validate` against a real control plane.

mod certificates;
mod diagnosis;
mod edge_cases;
mod failures;
mod outages;
mod probes;
mod report;
mod scale;
mod sources;
mod waiting;

use kops_lab::Lab;
use serde_json::json;

use crate::plugin::{Ended, Launch, column, kubectl};

fn validate(lab: &Lab, args: &str) -> Ended {
    kubectl(lab, &format!("kops-validate {args}")).run()
}

/// Does a kubelet's work in a frozen lab, where no one else writes a Node's status.
pub fn set_condition(lab: &Lab, node: &str, kind: &str, status: &str) {
    let mut conditions = lab.node(node).unwrap()["status"]["conditions"].take();
    let condition = conditions.as_array_mut().unwrap().iter_mut().find(|it| it["type"] == kind).unwrap();
    condition["status"] = json!(status);
    lab.patch(&format!("/api/v1/nodes/{node}/status"), json!({"status": {"conditions": conditions}}));
}
