//! The plan's blockers, compared with what Kubernetes and the load balancers then do.

use std::time::Duration;

use kops_lab::{Budget, EventKind, Lab, Object};
use serde_json::json;

use super::support::*;
use crate::plugin::{Launch, kubectl, roll};

const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

#[test]
fn budgets_that_can_never_allow_an_eviction_block_the_roll_and_keep_their_pod() {
    let lab = Lab::builder().workers("nodes", 1).start();
    lab.deploy("lone", 1, Budget::MinAvailable(1));
    lab.outdate("nodes");
    let pod = lab.pods("lone").remove(0);
    let name = format!("default/{}", pod.name());
    let assert_blocked = |kind: &str, budgets: &str| {
        let blocker = only_blocker(&kubectl(&lab, "kops-rolling-update -o json").run().exits(0));
        assert_eq!(json!([blocker["kind"], blocker["name"]]), json!([kind, name]));
        assert!(blocker["message"].text().contains(budgets), "{blocker}");
        roll(&lab, "").run().exits(1).says(&name).says(budgets).says("Nothing was changed.");
    };

    assert_blocked("budget", "budget default/lone ");
    assert_nothing_changed(&lab);
    roll(&lab, "--ignore-blocker budget --drain-timeout 3s").run().exits(1).says(&name).says("waited 3s");

    lab.patch(&format!("{BUDGETS}/lone"), json!({"spec": {"minAvailable": 0}}));
    let spec = json!({"minAvailable": 0, "selector": {"matchLabels": {"app": "lone"}}});
    lab.post(BUDGETS, json!({"metadata": {"name": "second"}, "spec": spec}));
    assert_blocked("two-budgets", "default/lone and default/second");
    roll(&lab, "--ignore-blocker two-budgets").run().exits(1).says("more than one PodDisruptionBudget");
    let failed = lab.front().writes().iter().filter(|request| request.status == 500).count();
    assert_eq!(failed, 1, "the eviction is not repeated");

    lab.recorder().assert_no_violations();
    assert!(!lab.recorder().timeline().iter().any(|event| event.kind == EventKind::PodLeaving(name.clone())));
    assert_eq!(terminated(&lab), [""; 0]);
    assert_eq!(lab.recorder().leftovers(), [format!("{} is detached and still runs", pod.node_name())]);
}

#[test]
fn the_last_target_of_a_target_group_blocks_the_roll_of_its_own_group_only() {
    let delay = Duration::from_secs(3);
    let builder = Lab::builder().workers("pair", 2).workers("lone", 1);
    let lab = builder.target_group("pair", delay).target_group("lone", delay).start();
    ["pair", "lone"].iter().for_each(|group| lab.outdate(group));
    let old = lab.instances("pair");

    let blocker = only_blocker(&kubectl(&lab, "kops-rolling-update -o json").run().exits(0));
    assert_eq!(json!([blocker["kind"], blocker["name"]]), json!(["last-target", lab.instances("lone")[0]]));
    roll(&lab, "").run().exits(1).says("last-target");
    assert_nothing_changed(&lab);

    roll(&lab, "--ig pair").run().exits(0);
    assert_replaced(&lab, &["pair"], &old);
    assert!(lab.aws().with(|world| world.balancers.values().all(|balancer| balancer.lowest_healthy >= 1)));
}

#[test]
fn a_queued_restore_blocks_the_control_plane_and_not_the_workers() {
    let lab = Lab::builder().workers("nodes", 1).outdated().etcd_manifests().start();
    let backup = lab.store().back_up("main", Duration::from_hours(48), "3.5.21");
    let command = json!({"timestamp": "1766000000000000000", "restoreBackup": {"backup": backup}});
    let path = "backups/etcd/main/control/2025-12-17T19:33:20Z-000000/_command.json";
    lab.store().write(path, &command.to_string());

    let blocker = only_blocker(&kubectl(&lab, "kops-rolling-update -o json").run().exits(0));
    assert_eq!(blocker["kind"], "queued-restore");
    roll(&lab, "").run().exits(1).says(&backup).says(path);
    assert_nothing_changed(&lab);
    let workers = kubectl(&lab, "kops-rolling-update --ig nodes -o json").run().exits(0).json();
    assert_eq!(workers["blockers"], json!([]));
}

#[test]
fn a_node_that_the_termination_handler_drains_does_not_block_as_cordoned() {
    let lab = Lab::builder().workers("nodes", 2).start();
    let [leaving, selected] = &lab.instances("nodes")[..] else { panic!("two instances") };
    let plan = || kubectl(&lab, &format!("kops-rolling-update --instance {selected} -o json")).run().exits(0);
    lab.patch(&node_path(leaving), json!({"spec": {"unschedulable": true}}));
    assert_eq!(only_blocker(&plan())["kind"], "cordoned");

    let label =
        json!({"node.kubernetes.io/exclude-from-external-load-balancers": "aws-node-termination-handler"});
    lab.patch(&node_path(leaving), json!({"metadata": {"labels": label}}));
    assert_eq!(plan().json()["blockers"], json!([]));
}
