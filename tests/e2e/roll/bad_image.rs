//! New nodes that join and are Ready, but on which the applications cannot run.

use std::time::Duration;

use kops_lab::{Budget, EventKind, Lab, Object};
use serde_json::json;

use super::support::*;
use crate::plugin::{Launch, kubectl, roll};

/// Long enough for a replacement to boot on a busy machine.
const VALIDATION_TIMEOUT: &str = "--validation-timeout 20s";

/// Three outdated workers with a pod of `web` each. It has no budget, and waits with `reason` on new nodes.
fn lab_where_web_fails(reason: &str) -> Lab {
    let lab = Lab::builder().workers("nodes", 3).start();
    deploy_one_per_node(&lab, "web", 3);
    lab.fleet().set_failure_on_new_nodes("web", Some(reason));
    lab.outdate("nodes");
    lab
}

#[track_caller]
fn assert_all_still_serve(lab: &Lab, old: &[String]) {
    assert_eq!(terminated(lab), [""; 0]);
    assert!(old.iter().all(|node| !lab.node(node).unwrap().is_cordoned()));
    lab.recorder().assert_no_violations();
}

#[test]
fn an_app_that_crashes_on_new_nodes_stops_the_roll_at_the_first_drain_and_a_rerun_too() {
    let lab = lab_where_web_fails("CrashLoopBackOff");
    let old = lab.instances("nodes");

    let failed = roll(&lab, VALIDATION_TIMEOUT).run().exits(1).says("CrashLoopBackOff");

    let crashing = lab.pods("web").into_iter().find(|pod| !pod.is_ready()).unwrap();
    failed.says(crashing.name());
    assert_all_still_serve(&lab, &old);
    assert_eq!(lab.recorder().nodes(EventKind::Cordoned).len(), 1);

    lab.recorder()
        .assert_keeps_capacity(|| roll(&lab, VALIDATION_TIMEOUT).run().exits(1).says("CrashLoopBackOff"));
    assert_all_still_serve(&lab, &old);
    assert_eq!(lab.recorder().lowest_ready("default", "web"), 2);
}

#[test]
fn abort_keeps_the_old_node_while_a_moved_app_cannot_pull_its_image() {
    let lab = lab_where_web_fails("ImagePullBackOff");
    let old = lab.instances("nodes");
    roll(&lab, VALIDATION_TIMEOUT).run().exits(1).says("ImagePullBackOff");
    let status = kubectl(&lab, "kops-rolling-update status").run().exits(0).stdout;
    assert!(!status.to_lowercase().contains("undo"), "{status}");

    lab.recorder().assert_keeps_capacity(|| abort(&lab, VALIDATION_TIMEOUT).run().exits(1));

    assert_all_still_serve(&lab, &old);
    assert_eq!(lab.recorder().lowest_ready("default", "web"), 2);
}

#[test]
fn an_app_with_all_its_pods_on_the_first_node_loses_only_one_to_a_bad_image() {
    let lab = Lab::builder().workers("nodes", 1).start();
    lab.deploy("web", 3, Budget::None);
    lab.fleet().set_failure_on_new_nodes("web", Some("CrashLoopBackOff"));
    lab.outdate("nodes");
    let old = lab.instances("nodes");

    roll(&lab, VALIDATION_TIMEOUT).run().exits(1).says("CrashLoopBackOff");

    assert_all_still_serve(&lab, &old);
    assert_eq!(lab.recorder().lowest_ready("default", "web"), 2);
}

#[test]
fn a_taint_that_stays_on_new_nodes_is_named_and_costs_no_old_node() {
    const KEY: &str = "storage.example.com/agent-not-ready";
    let lab = Lab::builder().workers("nodes", 1).start();
    lab.fleet().set_stuck_taint_of_new_nodes(Some(json!({"key": KEY, "effect": "NoExecute"})));
    lab.outdate("nodes");
    let old = lab.instances("nodes");

    roll(&lab, VALIDATION_TIMEOUT).run().exits(1).says(KEY);
    assert_eq!(lab.recorder().nodes(EventKind::Cordoned), [""; 0]);
    assert_all_still_serve(&lab, &old);
}

#[test]
fn a_taint_that_the_spec_asks_for_is_fine_once_the_start_up_taints_have_cleared() {
    let builder = Lab::builder().workers("nodes", 1).workers("other", 1);
    let lab = builder.startup_taints(Duration::from_secs(3)).start();
    let taints = json!(["dedicated=batch:NoSchedule"]);
    lab.store().edit("instancegroup/nodes", |group| group["spec"]["taints"] = taints);
    let taint = json!({"key": "dedicated", "value": "batch", "effect": "NoSchedule"});
    lab.fleet().set_stuck_taint_of_new_nodes(Some(taint));
    lab.outdate("nodes");
    let old = lab.instances("nodes");

    roll(&lab, "").run().exits(0);

    assert_replaced(&lab, &["nodes"], &old);
}

#[test]
fn groups_that_drain_together_risk_one_pod_of_an_app_between_them() {
    let groups = ["a", "b", "c"];
    let lab = groups.iter().fold(Lab::builder(), |lab, group| lab.workers(group, 1)).start();
    lab.deploy_with("web", 3, Budget::None, |pod| {
        pod["metadata"]["annotations"][kops_lab::annotation::START_MS] = json!("6000");
    });
    lab.wait_for_deployment("web");
    lab.fleet().set_failure_on_new_nodes("web", Some("CrashLoopBackOff"));
    groups.iter().for_each(|group| lab.outdate(group));

    roll(&lab, &format!("{VALIDATION_TIMEOUT} --max-parallel-groups 3 --max-draining 3")).run().exits(1);

    assert_eq!(lab.recorder().lowest_ready("default", "web"), 2);
}
