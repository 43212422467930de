//! Validation with fewer sources or rights than it could use, and with a large cluster.

use std::collections::BTreeSet;

use kops_lab::{Lab, Object};
use serde_json::json;

use super::{column, set_condition, validate};
use crate::plugin::{Launch, kubectl};

fn lab() -> Lab {
    Lab::builder().workers("nodes", 2).frozen(1).start()
}

#[test]
fn without_the_cloud_a_kubeconfig_is_enough() {
    let lab = &lab();
    let run = || {
        let mut command = kubectl(lab, "kops-validate --no-cloud -o json");
        let unneeded =
            |name: &&str| name.starts_with("KOPS_") || name.contains("_KEY") || *name == "AWS_REGION";
        lab.env().into_keys().filter(unneeded).for_each(|name| _ = command.env_remove(name));
        command.run()
    };
    let report = run().exits(0).json();
    assert_eq!(
        column(&report["skipped"], "check"),
        ["cloud", "etcd's leader, size and alarms", "state store"]
    );
    assert_eq!(report["nodes"].each().count(), 3);

    let node = &lab.instances("nodes")[0];
    set_condition(lab, node, "Ready", "False");
    assert_eq!(column(&run().exits(1).json()["failures"], "name"), [node]);
    assert!(lab.aws().with(|world| world.calls.is_empty()));
}

#[test]
fn without_a_store_groups_come_from_tags() {
    let lab = &lab();
    let mut command = kubectl(lab, "kops-validate");
    command.env_remove("KOPS_STATE_STORE").env_remove("AWS_REGION");
    command
        .run()
        .exits(0)
        .prints("\nnodes\t\t\t\tNode\t\t\t\t2\t2\t")
        .prints("\nSKIPPED\n")
        .prints("\nstate store\t");
    let calls = lab.aws().with(|world| world.calls.clone());
    assert!(calls.iter().all(|call| call.service != "s3" && call.region == Lab::REGION), "{calls:?}");
}

#[test]
fn the_rights_of_kops_are_enough() {
    let lab = &lab();
    let (version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "reader"}));
    let rules = json!([{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list"]}]);
    lab.apply(json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": rules}));
    lab.apply(json!({
        "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"kind": "ClusterRole", "name": "reader"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "reader"}],
    }));
    let kubeconfig = lab.service_account_kubeconfig("default", "reader");
    let args = format!("--kubeconfig {} -o json", kubeconfig.display());
    // The API server takes a moment to honour a new binding.
    let report = validate(lab, &format!("{args} --wait 90s --interval 100ms")).exits(0).json();
    let in_kubernetes = [
        "critical workloads without pods",
        "etcd through each API server",
        "etcd's leader, size and alarms",
        "whether etcd stores writes",
    ];
    assert_eq!(column(&report["skipped"], "check"), in_kubernetes);

    let asg = lab.asg("nodes");
    lab.aws().with(|world| {
        world.faults.denied.insert("autoscaling:DescribeScalingActivities".into());
        world.group(&asg).launch_error = Some("no capacity".into());
        world.group(&asg).desired = 3;
    });
    let report = validate(lab, &args).exits(1).json();
    let mut expected = Vec::from(in_kubernetes);
    expected.insert(3, "launch errors");
    assert_eq!(column(&report["skipped"], "check"), expected);
    let answered = lab.aws().with(|world| world.calls.clone()).into_iter().filter(|call| call.status == 200);
    let used: BTreeSet<_> = answered.map(|call| call.iam_action()).collect();
    let of_kops = [
        "autoscaling:DescribeAutoScalingGroups",
        "ec2:DescribeInstances",
        "ec2:DescribeLaunchTemplates",
        "s3:GetObject",
        "s3:ListBucket",
    ];
    assert_eq!(Vec::from_iter(used), of_kops);
}

#[test]
fn three_hundred_nodes_take_a_few_reads_while_every_third_call_is_throttled() {
    let groups = (0..30).fold(Lab::builder(), |lab, n| lab.workers(&format!("nodes-{n}"), 10));
    let lab = groups.frozen(1).start();
    lab.aws().with(|world| world.faults.throttle_every = Some(3));
    assert_eq!(validate(&lab, "-o json").exits(0).json()["nodes"].each().count(), 301);

    let calls = lab.aws().with(|world| world.calls.clone());
    let (answered, throttled): (Vec<_>, Vec<_>) =
        calls.iter().partition(|call| matches!(call.status, 200 | 404));
    let (store, cloud): (Vec<_>, Vec<_>) = answered.into_iter().partition(|call| call.service == "s3");
    let (keys, store): (Vec<_>, Vec<_>) =
        store.into_iter().partition(|call| call.params.values().any(|value| value.contains("/pki/")));
    assert_eq!(throttled.len(), calls.len() / 3);
    assert_eq!(store.len(), 2 + 31, "the cluster, the listing and each group");
    assert!(keys.len() <= 16, "each CA is read once: {keys:?}");
    assert_eq!(cloud.len(), 3, "groups, instances and templates: {cloud:?}");
    assert!(lab.front().requests().len() < 12, "{:?}", lab.front().requests());
}
