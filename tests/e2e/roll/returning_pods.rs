//! Pods that come straight back to the node that they were evicted from.

use kops_lab::{Budget, Lab, Object};
use serde_json::json;

use super::support::*;
use crate::plugin::{Ended, Launch, roll};

/// One outdated worker, to which two replicas of `pinned` return, under `minAvailable: 1`.
fn lab_with_two_pinned_replicas() -> Lab {
    let lab = Lab::builder().workers("nodes", 1).start();
    lab.deploy_with("pinned", 2, Budget::MinAvailable(1), |pod| {
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": lab.instances("nodes")[0]});
    });
    lab.wait_for_deployment("pinned");
    lab.outdate("nodes");
    lab
}

fn evictions(lab: &Lab) -> usize {
    let writes = lab.front().writes();
    writes.iter().filter(|write| write.status < 300 && write.path.contains("/pods/pinned-")).count()
}

#[track_caller]
fn assert_the_node_was_kept(lab: &Lab, failed: Ended) {
    assert_eq!(terminated(lab), [""; 0]);
    assert!(evictions(lab) <= 2, "{} evictions", evictions(lab));
    assert!(lab.pods("pinned").iter().any(|pod| failed.stderr.contains(pod.name())), "{}", failed.stderr);
    failed.exits(1).says("--fail-on-drain-error=false");
    lab.recorder().assert_no_violations();
}

#[test]
fn a_pod_that_names_its_node_is_evicted_once_and_ends_with_it() {
    let lab = Lab::builder().workers("nodes", 1).start();
    let old = lab.instances("nodes");
    lab.deploy_with("pinned", 1, Budget::None, |pod| pod["spec"]["nodeName"] = json!(old[0]));
    lab.wait_for_deployment("pinned");
    lab.outdate("nodes");

    roll(&lab, "--drain-timeout 60s").run().exits(0);

    assert_eq!(evictions(&lab), 1);
    assert_replaced(&lab, &["nodes"], &old);
}

#[test]
fn pods_that_came_back_keep_their_node_if_their_budget_cannot_spare_them() {
    let lab = lab_with_two_pinned_replicas();
    let failed = roll(&lab, "--drain-timeout 20s").run();
    assert_the_node_was_kept(&lab, failed);
}

#[test]
fn pods_that_came_back_keep_their_node_if_budgets_may_not_be_listed() {
    let lab = lab_with_two_pinned_replicas();
    let mut command = roll(&lab, "--drain-timeout 20s");
    command.env("KUBECONFIG", kubeconfig_with_the_rights_of_kops(&lab));
    assert_the_node_was_kept(&lab, command.run());
}
