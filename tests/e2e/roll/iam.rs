//! The shipped IAM policy, compared with the calls that rolls make.

use std::{collections::BTreeSet, time::Duration};

use kops_lab::{Lab, Object, Store, aws::Call};
use serde_json::{Value, json};

use super::support::*;
use crate::plugin::{Launch, kubectl, roll};

const PARTITIONS: [&str; 3] = ["aws", "aws-cn", "aws-us-gov"];

fn statements() -> Vec<Value> {
    let policy = include_str!("../../../plugins/rolling-update/deploy/iam-policy.json");
    let policy = policy.replace("CLUSTER_NAME", Lab::CLUSTER).replace("STATE_BUCKET", Store::BUCKET);
    serde_json::from_str::<Value>(&policy).unwrap()["Statement"].each().cloned().collect()
}

/// Whether `text` fits a pattern in which `*` stands for anything.
fn fits(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(head).is_some_and(|rest| (0..=rest.len()).any(|skip| fits(tail, &rest[skip..])))
}

fn any_fits(patterns: &Value, text: &str) -> bool {
    patterns.each().any(|pattern| fits(pattern.text(), text))
}

/// An ARN of the kind that AWS checks for this call.
fn resource(call: &Call, partition: &str) -> String {
    let param = |name: &str| call.params.get(name).cloned();
    let arn = |path: &str| format!("arn:{partition}:{}:{}:123456789012:{path}", call.service, call.region);
    match (call.service.as_str(), call.iam_action().as_str()) {
        (_, "s3:ListBucket") => format!("arn:{partition}:s3:::{}", call.params["Bucket"]),
        ("s3", _) => format!("arn:{partition}:s3:::{}/{}", call.params["Bucket"], call.params["Key"]),
        _ if call.action.starts_with("Describe") => "*".into(),
        ("ec2", _) => arn("instance/i-1"),
        ("autoscaling", _) => arn("autoScalingGroup:1:autoScalingGroupName/nodes"),
        _ => param("TargetGroupArn").unwrap_or_else(|| arn("loadbalancer/nodes")),
    }
}

fn allows(statement: &Value, call: &Call) -> bool {
    let holds = |patterns: &Value, param: &str| {
        patterns.is_null() || call.params.get(param).is_some_and(|value| any_fits(patterns, value))
    };
    any_fits(&statement["Action"], &call.iam_action())
        && PARTITIONS.iter().all(|partition| any_fits(&statement["Resource"], &resource(call, partition)))
        && holds(&statement["Condition"]["StringLike"]["s3:prefix"], "prefix")
        && holds(&statement["Condition"]["ForAllValues:StringEquals"]["aws:TagKeys"], "Tag.1.Key")
}

/// The same call to a store that is not at the top of its bucket.
fn under_a_prefix(call: &Call) -> Call {
    let mut call = call.clone();
    for (name, value) in &mut call.params {
        if call.service == "s3" && matches!(name.as_str(), "Key" | "prefix") {
            value.insert_str(0, "teams/shop/");
        }
    }
    call
}

fn assert_allowed(calls: &[Call]) {
    let statements = statements();
    // The policy leaves out etcd's key on purpose. The plan then says that it could not ask etcd itself.
    let is_for_key =
        |call: &&Call| call.params.get("Key").is_some_and(|key| key.contains("/etcd-clients-ca/"));
    for call in
        calls.iter().filter(|call| !is_for_key(call)).flat_map(|call| [call.clone(), under_a_prefix(call)])
    {
        assert!(statements.iter().any(|statement| allows(statement, &call)), "not allowed: {call:?}");
    }
}

/// The policy allows listing only below a prefix, so S3 answers 403 for a key that is missing.
#[test]
fn the_stored_etcd_checks_run_under_the_policy() {
    let lab = Lab::builder().workers("nodes", 1).outdated().start();
    lab.aws().with(|world| world.hides_missing_keys = true);
    let backup = "backups/etcd/main/2025-01-01T00:00:00Z-000001";
    lab.store().write(&format!("{backup}/_etcd_backup.meta"), r#"{"etcdVersion": "3.5.21"}"#);
    lab.store().write(&format!("{backup}/etcd.backup.gz"), "data");

    let plan = kubectl(&lab, "kops-rolling-update -o json").run().exits(0).json();
    assert!(!plan["skipped"].to_string().contains("s3:"), "{}", plan["skipped"]);
    let calls = lab.aws().with(|world| world.calls.clone());
    let answered = |file: &str, status| {
        let is_for_file = |call: &Call| call.params.get("Key").is_some_and(|key| key.ends_with(file));
        calls.iter().any(|call| is_for_file(call) && call.status == status)
    };
    assert!(answered("etcd-cluster-spec", 403) && answered("_etcd_backup.meta", 200));
    assert_allowed(&calls);
}

#[test]
fn the_policy_keeps_keys_secrets_and_other_clusters_out_of_reach() {
    let secrets = [
        "pki/private/kubernetes-ca/keyset.yaml",
        "secrets/admin",
        "backups/etcd/main/2025-01-01T00:00:00Z-000001/etcd.backup.gz",
    ];
    for statement in statements() {
        let actions = || statement["Action"].each().map(Object::text);
        if actions().all(|action| action.starts_with("s3:")) {
            let arns = secrets.map(|path| format!("arn:aws:s3:::{}/{}/{path}", Store::BUCKET, Lab::CLUSTER));
            assert!(!arns.iter().any(|arn| any_fits(&statement["Resource"], arn)), "{statement}");
        } else if !actions().all(|action| action.contains(":Describe")) {
            let tag = &statement["Condition"]["StringEquals"]["aws:ResourceTag/KubernetesCluster"];
            assert_eq!(tag, Lab::CLUSTER, "{statement}");
        }
    }
}

#[test]
fn the_policy_allows_every_call_of_a_failed_a_finished_and_an_aborted_roll_and_no_other_action() {
    let builder = Lab::builder().workers("nodes", 2).target_group("nodes", Duration::from_millis(300));
    let builder = builder.workers("hooked", 1).group_rolling_update("hooked", json!({"maxSurge": 0}));
    let lab = builder.outdated().start();
    add_classic_balancer(&lab, "nodes");
    lab.add_warm_node("nodes");
    let hooked = lab.asg("hooked");
    lab.aws()
        .with(|world| world.group(&hooked).termination_hook = Some(("hook".into(), Duration::from_hours(1))));
    for file in [
        "control/etcd-cluster-spec",
        "control/etcd-cluster-created",
        "2025-01-01T00:00:00Z-000001/_etcd_backup.meta",
    ] {
        lab.store().write(&format!("backups/etcd/main/{file}"), r#"{"etcdVersion": "3.5.21"}"#);
    }

    lab.aws().with(|world| world.faults.denied.insert("autoscaling:DetachInstances".into()));
    roll(&lab, "--ig nodes").run().exits(1).says("autoscaling:DetachInstances");
    lab.aws().with(|world| world.faults.denied.clear());
    kubectl(&lab, "kops-rolling-update abort --yes").run().exits(0);
    lab.fleet().block_group_from_joining("nodes", true);
    roll(&lab, "--ig nodes --validation-timeout 8s").run().exits(1).says("console output");
    lab.fleet().block_group_from_joining("nodes", false);
    roll(&lab, "").run().exits(0);

    let (statements, calls) = (statements(), lab.aws().with(|world| world.calls.clone()));
    assert_allowed(&calls);
    let allowed = statements.iter().flat_map(|statement| statement["Action"].each());
    let allowed: BTreeSet<_> = allowed.map(|action| action.text().to_owned()).collect();
    assert_eq!(allowed, calls.iter().map(Call::iam_action).collect());
}
