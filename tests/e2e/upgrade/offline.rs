//! From files, with an empty environment: no home, no kubeconfig and no credentials.

use std::{fs, process::Command};

use kops_lab::Object;
use serde_json::Value;
use tempfile::TempDir;

use super::with_id;
use crate::plugin::{Ended, Launch, folder};

/// A cluster whose cloud controller is pinned to Kubernetes 1.`minor`.
fn cluster(minor: u64) -> String {
    format!(
        "apiVersion: kops.k8s.io/v1alpha2
kind: Cluster
metadata: {{name: a.example.com}}
spec:
  cloudProvider: aws
  kubernetesVersion: 1.34.3
  api: {{dns: {{}}}}
  iam: {{legacy: false}}
  cloudControllerManager: {{image: 'registry.k8s.io/provider-aws/cloud-controller-manager:v1.{minor}.0'}}
"
    )
}

/// Runs the check with `content` both in `cluster.yaml` and on stdin.
pub(super) fn upgrade(content: &str, args: &str) -> Ended {
    let scratch = TempDir::new().unwrap();
    let file = scratch.path().join("cluster.yaml");
    fs::write(&file, content).unwrap();
    let mut command = Command::new(folder().join("kubectl-kops_validate"));
    command.env_clear().current_dir(&scratch).stdin(fs::File::open(file).unwrap());
    command.arg("upgrade").args(args.split_whitespace());
    command.run()
}

const FILE: &str = "-f cluster.yaml --kops 1.34";
const PIN: &str = "cloud-controller-pinned";

#[test]
fn a_valid_file_passes_and_lists_the_live_checks_under_one_reason() {
    let report = upgrade(&cluster(34), &format!("{FILE} -o json")).exits(0).json();
    let reason = |id: &str| report["skipped"].each().find(|it| it["check"] == id).unwrap()["reason"].text();
    assert_eq!(["kubelet-skew", "removed-api", "nlb-leftover"].map(reason), ["needs the live cluster"; 3]);
}

#[test]
fn stdin_and_each_output_give_the_same_finding() {
    let run = |args: &str| upgrade(&cluster(32), args).exits(1);
    let report = run(&format!("{FILE} -o json")).json();
    assert_eq!(with_id(&report["findings"], PIN)[0]["severity"], "error");
    assert_eq!(run("-f - --kops 1.34 -o json").json(), report);
    assert_eq!(serde_yaml::from_str::<Value>(&run(&format!("{FILE} -o yaml")).stdout).unwrap(), report);
    run(FILE).prints(&format!("ERROR   {PIN}")).prints("v1.34.x");
    run(&format!("{FILE} -o markdown")).prints(&format!("| error | [{PIN}](https://"));
}

#[test]
fn a_warning_fails_only_on_request() {
    upgrade(&cluster(33), FILE).exits(0).prints(&format!("WARNING {PIN}"));
    upgrade(&cluster(33), &format!("{FILE} --fail-on warning")).exits(1);
}

#[test]
fn a_waived_rule_is_still_named_and_a_misspelt_one_is_refused() {
    upgrade(&cluster(32), &format!("{FILE} --ignore {PIN}")).exits(0).prints(&format!("Ignored: {PIN}"));
    upgrade(&cluster(32), &format!("{FILE} --ignore {PIN}d")).exits(2).says(&format!("did you mean {PIN}?"));
}

#[test]
fn input_that_cannot_be_checked_exits_2_with_its_cause_and_no_report() {
    let oversized = cluster(34) + &"#".repeat(16 << 20);
    for (content, args, causes) in [
        (cluster(34), "-f cluster.yaml --kops 1.99", ["1.99", "newer than these rules"]),
        (oversized, FILE, ["cluster.yaml", "16 MiB"]),
        (cluster(34) + "  a: b: c\n", FILE, ["cluster.yaml", "line 10"]),
    ] {
        assert_eq!(upgrade(&content, args).exits(2).says(causes[0]).says(causes[1]).stdout, "");
    }
}

#[test]
fn the_path_to_a_new_kops_takes_an_old_kubernetes_along_and_reports_what_that_breaks() {
    let spec = cluster(22).replace("1.34.3", "1.22.17") + "  networking: {weave: {}}\n";
    let report = upgrade(&spec, "-f cluster.yaml --kops 1.30 -o json").exits(1).json();
    let pair = |step: &Value| format!("{} {}", step["kops"].text(), step["kubernetes"].text());
    let pairs: Vec<_> = report["path"].each().map(pair).collect();
    assert_eq!(pairs, ["1.23 1.23", "1.24 1.24", "1.30 1.25"]);
    assert!(report["path"][0]["fix"].each().any(|id| id == "weave"), "{report:#}");
    assert_eq!(with_id(&report["findings"], "weave").len(), 1);
}

#[test]
fn a_cluster_s_name_stays_text_in_commands_and_in_markdown() {
    let spec = cluster(34).replace("a.example.com", "'a; $(id) <img src=x>'");
    let run = upgrade(&spec, "-f cluster.yaml --kops 1.35 -o markdown").exits(0);
    run.prints("kubectl kops-rolling-update reconcile 'a; $(id) <img src=x>' --yes")
        .prints("## Upgrading a; $(id) &lt;img src=x>");
}

#[test]
fn a_folder_gives_the_result_of_its_files() {
    let run = |input: &str| upgrade(&cluster(32), &format!("-f {input} --kops 1.34 -o json")).exits(1).json();
    assert_eq!(run("."), run("cluster.yaml"));
}
