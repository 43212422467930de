//! What stops a reconcile before it rolls, or before it touches the workers.

use kops_lab::{Budget, Lab};
use serde_json::json;

use super::{OLD, StandIn, add_stale_node, before_upgrade, set_kubernetes_in_spec, up_to_date};
use crate::{
    labs::small_frozen_lab,
    plugin::{Launch, kubectl},
    roll::support::{CONTROL_PLANE, assert_nothing_changed, lock_holder},
};

#[track_caller]
fn assert_no_instance_was_touched(lab: &Lab) {
    assert!(lab.aws().with(|world| world.writes()).is_empty());
    assert_eq!(lock_holder(lab), None);
}

#[test]
fn an_error_finding_stops_it_before_kops_updates_anything() {
    let lab = &small_frozen_lab();
    let mut kops = before_upgrade(lab);
    lab.store().edit("config", |config| config["spec"]["networking"]["cilium"]["version"] = json!("v1.16.7"));

    let refused = kops.run("--yes").exits(1).prints("ERROR   cilium-version");
    refused.says("the upgrade check found cilium-version").says("Nothing was changed.");
    assert_eq!(kops.run("--yes -o json").exits(1).events().pop().unwrap()["outcome"], "refused");
    assert_eq!(kops.kinds, [""; 0]);
    assert!(!kops.run("").exits(1).prints("KOPS' DRY RUN").stdout.contains("--yes to reconcile"));
    kops.run("--ignore cilium-version").exits(0).prints("Must specify --yes to reconcile.");

    kops.version = "1.33.1";
    kops.run("--yes").exits(1).says("kubernetes-too-new");
    kops.version = "1.35.0";
    set_kubernetes_in_spec(lab, "1.35.0");
    kops.run("--yes").exits(1).says("kubernetes-skips-minor").prints("STEP 1 of 2");
    kops.version = "1.99.0";
    kops.run("--yes").exits(2).says("newer than these rules");
    kops.version = "unknown";
    kops.run("--yes").exits(2).says("printed no version");
    kubectl(lab, "kops-rolling-update reconcile --yes --kops-binary /nowhere/kops")
        .run()
        .exits(2)
        .says("could not start /nowhere/kops");
    assert_eq!(kops.kinds, ["dry-run"; 2]);
    assert_nothing_changed(lab);
}

#[test]
fn a_kops_that_fails_or_hangs_stops_it_before_any_roll() {
    let lab = &small_frozen_lab();
    let mut kops = up_to_date(lab);
    lab.outdate("nodes");

    let mut running = kops.reconcile("--yes -o json").start();
    kops.hold(&mut running, "control-plane").end(1, "Error: error running tasks: AccessDenied");
    let last = kops.finish(running).exits(1).says("may have applied a part").events().pop().unwrap();
    assert_eq!(
        last["error"],
        "`kops update cluster` failed (exit status: 1): Error: error running tasks: AccessDenied"
    );
    kubectl(lab, "kops-rolling-update status").run().exits(0).prints("AccessDenied");

    let mut running = kops.reconcile("--yes --kops-timeout 1s").start();
    kops.hold(&mut running, "all");
    kops.finish(running).exits(1).says("still running after 1s");

    let mut running = kops.reconcile("").start();
    kops.hold(&mut running, "dry-run").end(1, "Error: spec.nope: Forbidden");
    kops.finish(running).exits(1).prints("NEEDUPDATE").says("spec.nope: Forbidden");
    assert_no_instance_was_touched(lab);
}

#[test]
fn a_budget_that_would_block_the_workers_stops_it_before_the_control_plane_changes() {
    let lab = &Lab::builder().workers("nodes", 1).start();
    lab.deploy("db", 1, Budget::MinAvailable(1));
    let mut kops = before_upgrade(lab);

    kops.run("").exits(0).prints("But --yes will refuse, because of the blockers above.");
    kops.run("--yes").exits(1).says("blocked by budget").says("Nothing was changed.");

    assert_eq!(kops.kinds, ["dry-run"]);
    assert_nothing_changed(lab);
}

#[test]
fn flags_that_leave_out_an_old_control_plane_are_refused() {
    let lab = &small_frozen_lab();
    let mut kops = before_upgrade(lab);
    let refusal = format!("leave out {}", lab.instances(CONTROL_PLANE[0])[0]);

    for args in ["--role node", "--yes --role node", "--yes --role node --cloudonly"] {
        kops.run(args).exits(1).says(&refusal);
    }

    assert_eq!(kops.kinds, ["dry-run"]);
    assert_nothing_changed(lab);
}

#[test]
fn workers_that_kops_holds_back_are_not_called_upgraded() {
    let lab = &small_frozen_lab();
    let mut kops = up_to_date(lab);

    let mut running = kops.reconcile("--yes --cloudonly").start();
    let call = kops.hold(&mut running, "all");
    add_stale_node(lab);
    kops.carry_out(&call);

    kops.finish(running).exits(1).says(&format!("kOps has held nodes at Kubernetes {OLD}"));
    assert_no_instance_was_touched(lab);
}

#[test]
fn a_spec_that_is_edited_meanwhile_is_not_applied() {
    let lab = &small_frozen_lab();
    let mut kops = up_to_date(lab);

    for (file, field) in [("config", "channel"), ("instancegroup/nodes", "machineType")] {
        let mut running = kops.reconcile("--yes").start();
        let call = kops.hold(&mut running, "control-plane");
        lab.store().edit(file, |object| object["spec"][field] = json!("other"));
        call.end(0, "");
        kops.finish(running).exits(1).says("a spec was edited after the upgrade was checked");
    }
    assert_eq!(kops.kinds, ["control-plane"; 2]);
}

#[test]
fn instances_that_the_last_update_makes_outdated_are_not_called_done() {
    let lab = &small_frozen_lab();
    let mut kops = up_to_date(lab);

    let mut running = kops.reconcile("--yes").start();
    let call = kops.hold(&mut running, "prune");
    lab.outdate("nodes");
    call.end(0, "");

    kops.finish(running).exits(1).says("1 instance(s) have become outdated");
}

#[test]
fn an_old_kops_gets_only_the_flags_that_it_has() {
    let lab = &small_frozen_lab();
    let mut kops = StandIn::install(lab, ("1.30.4", "1.28.9"), "1.28.7");
    let args = "--yes --cloudonly";

    kops.run(args).exits(1).says("kops-downgrade");
    let mut running = kops.reconcile(&format!("{args} --allow-kops-downgrade")).start();
    let call = kops.hold(&mut running, "all");
    assert!(call.has("--allow-kops-downgrade"));
    call.end(0, "");

    kops.finish(running).exits(0).says("step 5 of 5: validate");
    assert_eq!(kops.kinds, ["all"]);
}
