//! `--wait`, `--count` and `--interval`.

use std::fs;

use kops_lab::{ApiState, Lab, aws::Reachability};

use super::{column, set_condition, validate};
use crate::{
    labs::small_frozen_lab,
    plugin::{Launch, Running, kubectl},
};

fn wait_for_retry(lab: &Lab, run: &Running, text: &str) {
    let is_retry = |line: &str| line.contains("(will retry)") && line.contains(text);
    lab.wait_until(&format!("it retries {text}"), Lab::TIMEOUT, || {
        run.so_far("stderr").lines().any(is_retry)
    });
}

#[test]
fn count_asks_for_passes_in_a_row() {
    let lab = &small_frozen_lab();
    let node_lists =
        || lab.front().requests().iter().filter(|it| it.path.starts_with("/api/v1/nodes")).count();
    let before = node_lists();
    validate(lab, "--wait 4m --count 3 --interval 10ms").exits(0).says("passed validation 2 of 3");
    assert_eq!(node_lists() - before, 3);
}

#[test]
fn errors_of_set_up_and_failures_are_retried_and_one_document_is_printed() {
    let lab = &small_frozen_lab();
    let (node, config) = (&lab.instances("nodes")[0], lab.store().read("config").unwrap());
    lab.store().write("config", "spec: [");
    set_condition(lab, node, "Ready", "False");
    let run = kubectl(lab, "kops-validate --wait 4m --interval 100ms -o json").start();
    wait_for_retry(lab, &run, "lab.example.test/config");
    lab.store().write("config", &config);
    wait_for_retry(lab, &run, "is not ready");
    set_condition(lab, node, "Ready", "True");
    assert_eq!(column(&run.wait().exits(0).json()["nodes"], "status"), ["True", "True"]);
}

#[test]
fn a_kubeconfig_that_is_exported_meanwhile_is_used() {
    let lab = &small_frozen_lab();
    let late = lab.home().join("late");
    let mut command = kubectl(lab, "kops-validate --use-kubeconfig --wait 90s --interval 100ms");
    command.env("KUBECONFIG", &late);
    let run = command.start();
    wait_for_retry(lab, &run, "kubectl has no context for it");
    fs::copy(lab.kubeconfig(), late).unwrap();
    run.wait().exits(0);
}

#[test]
fn the_deadline_holds_while_a_call_hangs() {
    let lab = &small_frozen_lab();
    let cut_short = "wait time exceeded during validation: the cluster had not answered after 1s";
    lab.front().set_api(ApiState::Hang);
    validate(lab, "--wait 1s").exits(2).says(cut_short);
    lab.front().set_api(ApiState::Up);
    lab.aws().set_reachability(Reachability::Hang);
    validate(lab, "--wait 1s").exits(2).says(cut_short);
}

#[test]
fn a_failure_that_outlasts_the_deadline_exits_1() {
    let lab = &small_frozen_lab();
    let node = &lab.instances("nodes")[0];
    set_condition(lab, node, "Ready", "False");
    // On a busy machine not even one validation may finish in time, which is exit 2.
    let mut runs = ["2s", "10s", "60s"].iter().map(|wait| validate(lab, &format!("--wait {wait} -o json")));
    let run = runs.find(|run| run.code != Some(2)).unwrap().exits(1).says("wait time exceeded");
    assert_eq!(column(&run.json()["failures"], "name"), [node]);
}
