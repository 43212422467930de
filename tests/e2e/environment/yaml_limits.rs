//! YAML that is past a limit is refused, however it reaches a plugin.

use std::fs::{self, File};

use crate::{
    access::{Environment, account::Account},
    plugin::Launch,
};

const REFUSAL: &str = "nested deeper than the limit of 64";

/// The quoted brackets would make this look flat to anything that only counts brackets.
fn too_deep() -> String {
    format!("a: {}{}\n", "[\"]\",".repeat(60_000), "]".repeat(60_000))
}

/// Gives `command` the text as a file, and then on stdin.
#[track_caller]
fn assert_file_and_stdin_are_refused(command: &str) {
    let account = Account::new();
    let path = account.write("deep.yaml", &too_deep());
    account
        .kubectl(&format!("{command} -f {}", path.display()))
        .run()
        .exits(2)
        .says("deep.yaml")
        .says(REFUSAL);
    let mut from_stdin = account.kubectl(&format!("{command} -f -"));
    from_stdin.stdin(File::open(path).unwrap());
    from_stdin.run().exits(2).says("stdin").says(REFUSAL);
}

#[track_caller]
fn assert_stored_spec_is_refused(path: &str) {
    let account = Account::new();
    account.store(path, &too_deep());
    account.preview("").run().exits(2).says(path).says(REFUSAL);
}

#[test]
fn specs_to_check_for_an_upgrade_are_refused() {
    assert_file_and_stdin_are_refused("kops-validate upgrade --kops 1.37");
}

#[test]
fn a_manifest_to_rewrite_is_refused() {
    assert_file_and_stdin_are_refused("kops-etcd-manager migrate");
}

#[test]
fn a_stored_cluster_is_refused() {
    assert_stored_spec_is_refused("config");
}

#[test]
fn a_stored_instance_group_is_refused() {
    assert_stored_spec_is_refused("instancegroup/nodes");
}

#[test]
fn a_settings_file_is_refused() {
    let account = Account::new();
    account.write(".kops.yaml", &too_deep());
    account.preview("").without("KOPS_STATE_STORE").run().exits(2).says(".kops.yaml").says(REFUSAL);
}

#[test]
fn a_stored_manifest_is_left_out_of_a_dump() {
    let account = Account::new();
    // On another cloud and without a kubeconfig, the dump finds no machine to visit.
    account.store_cluster("metal");
    account.store("manifests/static/deep.yaml", &too_deep());
    let out = tempfile::tempdir().unwrap();
    let bundle = out.path().join("bundle");
    account.kubectl(&format!("kops-toolbox dump --use-kubeconfig --dir {}", bundle.display())).run();
    assert!(fs::read_to_string(bundle.join("index.json")).unwrap().contains(REFUSAL));
    assert!(!bundle.join("kops/manifests/static/deep.yaml").exists());
}
