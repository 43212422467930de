//! Add-ons that lose their groups when kOps updates the control plane alone.

use std::fs;

use kops_lab::Lab;
use serde_json::json;

use super::{NEW, OLD, StandIn, before_upgrade, set_kubernetes_in_spec, up_to_date};
use crate::{labs::small_frozen_lab, plugin::Launch};

fn enable(lab: &Lab, add_on: &str) {
    lab.store().edit("config", |config| config["spec"][add_on] = json!({"enabled": true}));
}

#[test]
fn karpenter_groups_are_never_left_out_of_an_update_that_would_prune_them() {
    let lab = &small_frozen_lab();
    let mut kops = StandIn::install(lab, ("1.36.2", OLD), "1.36.2");
    set_kubernetes_in_spec(lab, NEW);
    enable(lab, "karpenter");
    lab.store().edit("instancegroup/nodes", |group| group["spec"]["manager"] = json!("Karpenter"));

    let args = format!("--yes --name {} --ignore karpenter-iam", Lab::CLUSTER);
    let mut running = kops.reconcile(&args).start();
    kops.hold(&mut running, "all").end(1, "");
    kops.finish(running).exits(1);
    assert_eq!(kops.kinds, ["all"]);

    // We mint a certificate, but kOps would not see the control plane's version.
    fs::remove_file(lab.kubeconfig()).unwrap();
    kops.run(&args).exits(1).says("it must see the Nodes");
    assert_eq!(kops.kinds, ["all"]);
}

#[test]
fn the_autoscaler_loses_its_groups_only_for_a_new_kubernetes_and_the_operator_is_told() {
    let lab = &small_frozen_lab();
    let mut kops = up_to_date(lab);
    enable(lab, "clusterAutoscaler");
    kops.run("--yes").exits(0);
    assert_eq!(kops.kinds, ["all", "all", "prune"]);

    fs::remove_dir_all(lab.home().join("kops bin")).unwrap();
    let mut kops = before_upgrade(lab);
    kops.run("").exits(0).prints("Warning: kOps takes every group from cluster-autoscaler");
    let mut running = kops.reconcile("--yes -o json").start();
    kops.hold(&mut running, "control-plane").end(1, "");
    let ended = kops.finish(running).exits(1).says("cluster-autoscaler has no groups to scale");
    assert_eq!(ended.events().pop().unwrap()["remaining"], 2);
}
