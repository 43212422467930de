//! The verdicts on feature gates, against the real API server and kubelet.
//!
//! With `KUBEBUILDER_ASSETS` set to the binaries of another release, this shows what the table lacks for that one.

use std::{collections::BTreeSet, path::Path, process::Command, thread};

use kops_lab::{Lab, Object};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::offline::upgrade;
use crate::plugin::Launch;

const TABLE: &str = include_str!("../../../shared/upgrade/src/rules/feature_gates.txt");
const UNRECOGNIZED: &str = "unrecognized feature gate";
const LOCKED: &str = "feature is locked";

/// The gates that have a finding with one of these ids.
fn gates_with(findings: &Value, ids: &[&str]) -> BTreeSet<String> {
    let found = findings.each().filter(|finding| ids.contains(&finding["id"].text()));
    found.map(|finding| finding["field"].text().rsplit('.').next().unwrap().to_owned()).collect()
}

/// The findings for a spec that gives every gate of the table this value.
fn findings(gates: &BTreeSet<String>, value: bool, kubernetes: &str) -> Value {
    let gates: Value = gates.iter().map(|gate| (gate, value.to_string())).collect();
    let spec = json!({"kubernetesVersion": kubernetes, "kubelet": {"featureGates": gates}});
    let cluster = json!({"apiVersion": "kops.k8s.io/v1alpha2", "kind": "Cluster", "metadata": {"name": "a.io"}, "spec": spec});
    upgrade(&cluster.to_string(), &format!("-f - --kops {kubernetes} -o json")).exits(1).json()["findings"]
        .take()
}

/// What a component says of these gates. Neither gets as far as starting: one lacks etcd, and one its file.
fn answer(program: &Path, gates: &str) -> String {
    let scratch = TempDir::new().unwrap();
    let mut command = Command::new(program);
    command.env_clear().current_dir(&scratch).arg(format!("--feature-gates={gates}"));
    if program.ends_with("kubelet") {
        command.arg("--config=missing");
    } else {
        command.args(["--advertise-address=192.0.2.1", "--bind-address=127.0.0.1", "--cert-dir=."]);
    }
    let ended = command.run().exits(1);
    ended.stderr + &ended.stdout
}

#[test]
fn the_table_agrees_with_the_real_api_server_and_kubelet() {
    let rows = TABLE.lines().filter(|row| !row.starts_with('#'));
    let all: BTreeSet<String> = rows.map(|row| row.split(' ').next().unwrap().into()).collect();
    let (kubernetes, metrics) = {
        let lab = Lab::builder().frozen(0).start();
        let version = lab.get("/version")["gitVersion"].text().to_owned();
        (version, String::from_utf8(lab.download("/metrics", "text/plain").to_vec()).unwrap())
    };
    let findings = [true, false].map(|value| (value, findings(&all, value, &kubernetes)));
    let unrecognized = gates_with(&findings[0].1, &["feature-gate-removed", "feature-gate-too-new"]);

    // A running API server lists every gate that it knows, which `--help` does not.
    let listed = metrics.lines().filter_map(|line| line.strip_prefix("kubernetes_feature_enabled{name=\""));
    let known: BTreeSet<String> = listed.map(|line| line.split('"').next().unwrap().into()).collect();
    assert_eq!(Vec::from_iter(known.symmetric_difference(&(&all - &unrecognized))), [""; 0]);

    // One run names only one refused gate, so each needs its own. Those that are accepted go together.
    let mut probes: Vec<_> =
        unrecognized.iter().map(|gate| (format!("{gate}=true"), Some(UNRECOGNIZED))).collect();
    for (value, findings) in &findings {
        let locked = gates_with(findings, &["feature-gate-locked"]);
        probes.extend(locked.iter().map(|gate| (format!("{gate}={value}"), Some(LOCKED))));
        let accepted: Vec<_> = known.difference(&locked).map(|gate| format!("{gate}={value}")).collect();
        probes.push((accepted.join(","), None));
    }
    assert!(probes.iter().filter(|(_, refusal)| *refusal == Some(LOCKED)).count() > 10);
    let bin = kops_lab::tools::kubernetes().unwrap();
    let check = |program: &str, is_asked: fn(&Option<&str>) -> bool| {
        for (gates, expected) in probes.iter().filter(|(_, expected)| is_asked(expected)) {
            let answer = answer(&bin.join(program), gates);
            let refusal = [UNRECOGNIZED, LOCKED].into_iter().find(|text| answer.contains(text));
            assert_eq!(refusal, *expected, "{program} with {gates}:\n{answer}");
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| check("kube-apiserver", |expected| *expected != Some(UNRECOGNIZED)));
        check("kubelet", |_| true);
    });
}
