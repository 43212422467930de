//! What cannot be used gets one message and exit 2, and nothing is changed.

use std::process::Command;

use kops_lab::{Lab, Role, aws::GroupSetup};

use super::{
    Environment,
    account::{Account, CLUSTER, empty_aws},
};
use crate::{
    labs::small_frozen_lab,
    plugin::{Launch, kubectl, roll},
    roll::support::assert_nothing_changed,
};

const VALIDATE: &str = "kops-validate";
const ROLL: &str = "kops-rolling-update --cloudonly --force --yes";

#[track_caller]
fn assert_refused(command: Command, phrases: &[&str]) {
    let run = phrases.iter().fold(command.run().exits(2), |run, phrase| run.says(phrase));
    eprintln!("{}", run.stderr);
    let errors = run.stderr.lines().filter(|line| line.to_lowercase().starts_with("error: "));
    assert_eq!(errors.count(), 1, "{}", run.stderr);
}

#[track_caller]
fn assert_both_refuse(account: &Account, args: &str, phrases: &[&str]) {
    for plugin in [VALIDATE, ROLL] {
        assert_refused(account.kubectl(&format!("{plugin} {args}")), phrases);
    }
    assert!(account.aws.with(|world| world.writes().is_empty()));
}

#[test]
fn a_broken_spec_is_named_with_the_place_of_the_mistake() {
    let account = Account::new();
    account.store_group("nodes", "role: Node, minSize: few");
    assert_both_refuse(&account, "", &["s3://state/shop.example.test/instancegroup/nodes", "minSize", "few"]);
    account.store("config", "kind: Cluster\nspec:\n\tcloudProvider: aws\n");
    assert_both_refuse(&account, "", &["s3://state/shop.example.test/config", "line 3", "a tab"]);
}

#[test]
fn an_unknown_cluster_comes_with_the_nearest_name() {
    let suggestion = format!("did you mean {CLUSTER:?}?");
    assert_both_refuse(&Account::new(), "--name shop.exmple.test", &["not found in s3://state", &suggestion]);
}

#[test]
fn another_cloud_and_its_store_point_to_what_still_works() {
    let account = Account::new();
    assert_both_refuse(
        &account,
        "--state azureblob://state",
        &["azureblob:// stores are not supported", "--no-cloud"],
    );
    account.store_cluster("azure");
    assert_both_refuse(
        &account,
        "",
        &["it runs on azure, and only AWS, GCE, Hetzner and OpenStack are supported", "--no-cloud"],
    );
}

#[test]
fn a_bad_flag_is_named_with_its_value() {
    let account = Account::new();
    for (plugin, args, phrases) in [
        (ROLL, "--instance-group node", [r#""node""#, r#"did you mean "nodes""#]),
        (ROLL, "--instance-group-roles worker", ["worker", "--instance-group-roles"]),
        (ROLL, "--drain-timeout 5", ["'5'", "--drain-timeout"]),
        (VALIDATE, "--wait 10minutes", ["10minutes", "--wait"]),
        (VALIDATE, "-o xml", ["xml", "table, json, yaml"]),
    ] {
        assert_refused(account.kubectl(&format!("{plugin} {args}")), &phrases);
    }
    assert!(account.aws.with(|world| world.writes().is_empty()));
}

#[test]
fn missing_aws_credentials_are_said_once() {
    let account = Account::new();
    let command = account.kubectl(VALIDATE).without("AWS_ACCESS_KEY_ID").without("AWS_SECRET_ACCESS_KEY");
    let run = command.run().exits(2);
    assert_eq!(run.stderr.matches("no AWS credentials found").count(), 1, "{}", run.stderr);
}

#[test]
fn a_denied_call_is_named_and_changes_nothing() {
    let lab = Lab::builder().workers("nodes", 2).outdated().frozen(1).start();
    let deny = |right: &str| lab.aws().with(|world| world.faults.denied = [right.to_owned()].into());
    for right in
        ["s3:GetObject", "s3:ListBucket", "autoscaling:DescribeAutoScalingGroups", "ec2:DescribeInstances"]
    {
        deny(right);
        assert_refused(kubectl(&lab, VALIDATE), &[right, "IAM policy"]);
        assert_refused(roll(&lab, ""), &[right, "IAM policy"]);
    }
    deny("ec2:TerminateInstances");
    assert_refused(roll(&lab, ""), &["ec2:TerminateInstances", "IAM policy"]);
    assert_nothing_changed(&lab);
}

#[test]
fn the_context_of_another_cluster_is_refused() {
    let lab = small_frozen_lab();
    let other = "other.example.test";
    lab.aws().with(|world| {
        let asg = world.add_group(GroupSetup::new(other, "nodes", Role::Node, 2));
        world.outdate(&asg);
    });
    let args = format!("--name {other} --context {}", Lab::CLUSTER);
    for command in [kubectl(&lab, &format!("{VALIDATE} {args}")), roll(&lab, &args)] {
        assert_refused(command.without("KOPS_STATE_STORE"), &["belongs to another cluster", "--context"]);
    }
    assert_nothing_changed(&lab);
}

#[test]
fn the_wrong_aws_account_is_not_blamed_on_the_context() {
    let lab = small_frozen_lab();
    let elsewhere = empty_aws();
    let command = kubectl(&lab, VALIDATE).with("AWS_ENDPOINT_URL", elsewhere.url());
    assert_refused(
        command.with("AWS_ENDPOINT_URL_S3", lab.aws().url()),
        &["no Auto Scaling group", "AWS account"],
    );
}
