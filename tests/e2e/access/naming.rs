//! Which cluster and which state store a command line means.

use kops_lab::Object;
use serde_json::json;

use super::{
    Environment,
    account::{Account, CLUSTER},
};
use crate::plugin::Launch;

const NAME: &str = "KOPS_CLUSTER_NAME";
const STORE: &str = "KOPS_STATE_STORE";

#[test]
fn the_name_comes_from_the_flag_the_environment_the_argument_or_the_context() {
    let account = Account::new();
    account.preview("").without(NAME).run().exits(2).says("--name is required");
    let context = |cluster| {
        let contexts = json!([{"name": "prod", "context": {"cluster": cluster}}]);
        account.write(".kube/config", &json!({"current-context": "prod", "contexts": contexts}).to_string());
    };
    context("other.example.test");
    for command in [
        account.preview(&format!("--name {CLUSTER}")).with(NAME, "other.example.test"),
        account.preview(""),
        account.preview(CLUSTER).without(NAME),
        account.preview(&format!("cluster {CLUSTER} --name {CLUSTER}")),
    ] {
        assert_eq!(command.run().exits(0).json()["cluster"], CLUSTER);
    }
    context(CLUSTER);
    account.preview("--context prd").without(NAME).run().exits(2).says(r#"did you mean "prod"?"#);
    let run = account.preview("").without(NAME).run().exits(0);
    assert_eq!(
        run.says(&format!("Using cluster from kubectl context: {CLUSTER}")).json()["cluster"],
        CLUSTER
    );
}

#[test]
fn names_that_differ_are_refused_before_any_call() {
    let account = Account::new();
    account.preview("b --name a").run().exits(2).says(r#"--name says "a" and the argument says "b""#);
    account
        .preview("b")
        .run()
        .exits(2)
        .says(&format!(r#"{NAME} says "{CLUSTER}" and the argument says "b""#));
    assert!(account.take_calls().is_empty());
}

#[test]
fn a_name_that_looks_like_a_subcommand_gets_a_note() {
    let account = Account::new();
    for (word, meant) in [("statsu", "`status`"), ("help", "`--help`")] {
        account.kubectl(&format!("kops-rolling-update {word}")).run().exits(2).says(meant);
    }
    assert!(!account.preview(CLUSTER).run().exits(0).stderr.contains("did you mean"));
}

#[test]
fn a_namespace_filters_nothing_and_is_never_taken_for_a_cluster_name() {
    let account = Account::new();
    account.preview("-n other.example.test").run().exits(2).says("use --name");
    assert!(account.take_calls().is_empty());
    account.preview("-n default").run().exits(0).says("--namespace changes nothing");
}

#[test]
fn the_store_comes_from_the_flag_the_environment_or_a_settings_file() {
    let account = Account::new();
    let reads = |command: std::process::Command, bucket: &str| {
        command.run().exits(2).says(&format!("s3://{bucket}/")).says("NoSuchBucket");
    };
    let settings = |path, bucket| account.write(path, &format!("kops_state_store: s3://{bucket}\n"));
    settings(".kops/config", "folder");
    reads(account.preview("").without(STORE), "folder");
    settings(".kops.yaml", "home");
    reads(account.preview("").with(STORE, ""), "home");
    let chosen = format!("--config {}", settings("chosen.yaml", "chosen").display());
    reads(account.preview(&chosen).without(STORE), "chosen");
    reads(account.preview(&chosen).with(STORE, "s3://variable"), "variable");
    reads(account.preview("--state s3://flag/"), "flag");
}

#[test]
fn the_aliases_and_switches_of_kops_mean_what_they_do_there() {
    let account = Account::new();
    account.add_group("more", 1);
    let groups = |args: &str| {
        let plan = account.preview(args).run().exits(0).json();
        plan["groups"].each().map(|group| group["name"].text()).collect::<Vec<_>>().join(" ")
    };
    for flag in ["instance-group", "instance-groups", "ig"] {
        assert_eq!(groups(&format!("--{flag} more")), "more");
    }
    for flag in ["instance-group-roles", "instance-group-role", "roles", "role"] {
        assert_eq!(groups(&format!("--{flag} Master,node")), "more nodes");
    }
    account.preview("--exit-code --force").run().exits(1);
    account.preview("--exit-code --force=false").run().exits(0);
    let switches =
        "--force --yes=false --interactive=false --fail-on-drain-error=false --fail-on-validate-error";
    assert_eq!(groups(&format!("{switches} --master-interval 1m30s --validate-count 2 -v 0")), "more nodes");
    assert!(account.aws.with(|world| world.writes().is_empty()));
}
