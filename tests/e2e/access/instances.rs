//! Every kind of group and instance is found, as a roll's preview shows.

use std::collections::BTreeSet;

use kops_lab::{
    Object, Role,
    aws::{GroupSetup, Launch as Source, Version},
};
use serde_json::Value;

use super::account::{Account, CLUSTER};
use crate::plugin::Launch;

/// For each of a group's instances, its first reason to be replaced. Sorted.
fn reasons(plan: &Value, group: &str) -> Vec<String> {
    let group = plan["groups"].each().find(|it| it["name"] == group).unwrap();
    let first = |it: &Value| {
        assert_eq!(it["needsUpdate"], it["reasons"].each().len() > 0);
        it["reasons"][0].text().to_owned()
    };
    let mut reasons: Vec<_> = group["instances"].each().map(first).collect();
    reasons.sort();
    reasons
}

#[test]
fn an_instance_is_outdated_by_what_its_group_would_launch_now() {
    let account = Account::new();
    let newer = "launch template version 1, now 2";
    let cases = [
        ("latest", Source::Template(Version::Latest), newer),
        ("default", Source::Template(Version::Default), newer),
        ("pinned", Source::Template(Version::Number(1)), newer),
        ("mixed", Source::Mixed(Version::Latest), newer),
        ("legacy", Source::Configuration("old".into()), "launched from old, now legacy.shop.example.test-3"),
    ];
    for (group, source, reason) in cases {
        let asg = account.add_group(group, 1);
        account.aws.with(|world| {
            world.group(&asg).launch = source.clone();
            if let Source::Configuration(name) = &source {
                let id = world.members(&asg).remove(0);
                world.instance(&id).launch_configuration = Some(name.clone());
                world.templates.get_mut(&asg).unwrap().latest = 2;
            }
        });
        assert_eq!(reasons(&account.preview("").run().exits(0).json(), group), [""], "{group}");
        account.aws.with(|world| world.outdate(&asg));
        assert_eq!(reasons(&account.preview("").run().exits(0).json(), group), [reason], "{group}");
    }
}

#[test]
fn a_newer_version_outdates_nothing_in_a_group_that_launches_the_default() {
    let account = Account::new();
    let asg = account.add_group("steady", 1);
    account.aws.with(|world| {
        world.group(&asg).launch = Source::Template(Version::Default);
        world.templates.get_mut(&asg).unwrap().latest = 7;
    });
    assert_eq!(reasons(&account.preview("--exit-code").run().exits(0).json(), "steady"), [""]);
}

#[test]
fn warm_detached_and_karpenter_instances_are_found_on_pages_of_any_size() {
    let account = Account::new();
    let (warm, surged) = (account.add_group("warm", 1), account.add_group("surged", 2));
    account.store_group("burst", "role: Node, manager: Karpenter");
    account.aws.with(|world| {
        world.add_warm(&warm);
        world.add_warm(&warm);
        world.outdate(&warm);
        world.group(&surged).suspended.insert("Launch".into());
        let id = world.members(&surged).remove(0);
        world.timing.stale = Default::default();
        world.detach(&id);
        world.add_karpenter_instance(CLUSTER, "burst");
        world.add_karpenter_instance("other.example.test", "burst");
    });
    let plan = account.preview("").run().exits(0).json();
    assert_eq!(reasons(&plan, "warm"), ["launch template version 1, now 2"; 3]);
    assert_eq!(reasons(&plan, "surged"), ["", "detached by an earlier roll"]);
    assert_eq!(reasons(&plan, "burst"), [""]);

    account.take_calls();
    account.aws.with(|world| world.faults.page_size = Some(1));
    assert_eq!(account.preview("").run().exits(0).json()["groups"], plan["groups"]);
    let continued = account.take_calls().into_iter().filter(|call| {
        call.params.contains_key("NextToken") || call.params.contains_key("continuation-token")
    });
    let paged: BTreeSet<_> = continued.map(|call| call.action).collect();
    let lists = [
        "DescribeAutoScalingGroups",
        "DescribeInstances",
        "DescribeLaunchTemplates",
        "DescribeWarmPool",
        "ListObjectsV2",
    ];
    assert_eq!(Vec::from_iter(paged), lists);
}

#[test]
fn a_karpenter_instance_is_outdated_by_a_newer_version_of_kops_template() {
    let account = Account::new();
    account.store_group("burst", "role: Node, manager: Karpenter");
    account.aws.with(|world| {
        let template = world.add_karpenter_template(CLUSTER, "burst");
        world.add_karpenter_instance(CLUSTER, "burst");
        // From kOps 1.34 Karpenter launches from its own templates, whatever became of kOps'.
        let own = world.add_karpenter_instance(CLUSTER, "burst");
        world.instance(&own).tags.insert("karpenter.k8s.aws/ec2nodeclass".into(), "burst".into());
        world.outdate(&template);
        world.add_karpenter_instance(CLUSTER, "burst");
    });
    let plan = account.preview("").run().exits(0).json();
    assert_eq!(reasons(&plan, "burst"), ["", "", "launch template version 1, now 2"]);
}

#[test]
fn a_group_with_weights_wants_instances_and_not_units() {
    let account = Account::new();
    let asg = account.add_group("heavy", 2);
    account.aws.with(|world| world.set_weight(&asg, 4));
    let plan = account.preview("").run().exits(0).json();
    assert_eq!(plan["groups"].each().find(|it| it["name"] == "heavy").unwrap()["target"], 2, "{plan}");
}

#[test]
fn another_team_s_group_with_the_cluster_s_tag_and_no_template_stops_nothing() {
    let account = Account::new();
    account.aws.with(|world| {
        let theirs = world.add_group(GroupSetup::new("elsewhere", "batch", Role::Node, 1));
        world.group(&theirs).tags.insert("KubernetesCluster".into(), CLUSTER.into());
        world.add_warm(&theirs);
        world.templates.remove(&theirs);
        world.faults.denied.insert("autoscaling:DescribeWarmPool".into());
    });
    assert_eq!(reasons(&account.preview("").run().exits(0).json(), "nodes"), ["", ""]);
}

#[test]
fn a_preview_of_many_groups_reads_only_a_few_launch_templates() {
    let account = Account::new();
    let groups: Vec<_> = (0..9).map(|n| account.add_group(&format!("more-{n}"), 1)).collect();
    let templates_read = || {
        let plan = account.preview("").run().exits(0).json();
        assert!(plan["skipped"].each().any(|it| it["check"] == "launch templates"), "{plan}");
        account.take_calls().iter().filter(|call| call.action == "DescribeLaunchTemplateVersions").count()
    };
    assert_eq!(templates_read(), 0);
    account.aws.with(|world| groups.iter().for_each(|asg| world.outdate(asg)));
    assert_eq!(templates_read(), 4);
}
