//! The plugins among proxies, credential plugins, odd files, other clouds, terminals and tracing.

mod clouds;
mod help;
#[cfg(target_os = "linux")]
mod layout;
mod network;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
mod pty;
mod terminal;
mod trace_reader;
mod traces;
mod variants;
mod yaml_limits;

use kops_lab::Lab;
use serde_json::json;

/// Sets the worker's only condition.
fn set_ready(lab: &Lab, status: &str, message: &str) {
    let condition = json!({"type": "Ready", "status": status, "reason": "Kubelet", "message": message});
    let path = format!("/api/v1/nodes/{}/status", lab.instances("nodes")[0]);
    lab.patch(&path, json!({"status": {"conditions": [condition]}}));
}
