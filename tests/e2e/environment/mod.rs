//! The plugins among proxies, credential plugins, odd files, other clouds, terminals and tracing.

mod clouds;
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

/// One frozen lab serves every check that needs no roll.
#[test]
fn validate_works_wherever_kubectl_does() {
    let lab = Lab::builder().workers("nodes", 1).frozen(1).start();
    network::the_api_is_reached_through_a_proxy(&lab);
    network::aws_is_reached_through_a_proxy_and_trusted_by_a_bundle(&lab);
    network::a_token_that_expires_while_waiting_is_renewed(&lab);
    variants::a_kubeconfig_may_be_in_any_form_and_in_several_files(&lab);
    terminal::level_1_logs_the_choices_and_level_2_the_requests(&lab);
    terminal::a_closed_pipe_leaves_the_exit_code_to_the_verdict(&lab);
    terminal::control_characters_from_the_cluster_are_shown_and_not_sent(&lab);
    clouds::each_command_names_another_cloud_and_what_still_works(&lab);
}

/// Sets the worker's only condition.
fn set_ready(lab: &Lab, status: &str, message: &str) {
    let condition = json!({"type": "Ready", "status": status, "reason": "Kubelet", "message": message});
    let path = format!("/api/v1/nodes/{}/status", lab.instances("nodes")[0]);
    lab.patch(&path, json!({"status": {"conditions": [condition]}}));
}
