//! The lock, requests and signals while kOps runs.

use serde_json::json;

use super::up_to_date;
use crate::{
    labs::small_frozen_lab,
    plugin::{Launch, kubectl, roll},
    roll::support::{LEASE, interrupt, lock_holder},
};

#[test]
fn while_kops_runs_the_lock_is_held_and_a_request_waits_for_the_next_step() {
    let lab = &small_frozen_lab();
    let mut kops = up_to_date(lab);
    let ask = |request: &str| kubectl(lab, &format!("kops-rolling-update {request}")).run().exits(0);

    let mut running = kops.reconcile("--yes").start();
    let call = kops.hold(&mut running, "control-plane");
    ask("status").prints("is running").prints("`kops update cluster`");
    roll(lab, "--force").run().exits(1).says("another roll holds the lock");
    ask("pause --yes");
    kops.carry_out(&call);
    kops.serve_until_it_says(&mut running, "Paused by");
    assert!(!running.so_far("stderr").contains("step 2"));
    ask("resume --yes");
    let call = kops.hold(&mut running, "all");
    ask("stop --yes");
    kops.carry_out(&call);

    kops.finish(running).exits(3).says("has asked for a stop");
    assert_eq!((&kops.kinds[..], lock_holder(lab)), (&["control-plane", "all"][..], None));
    kops.run("--yes").exits(0);
}

#[test]
fn an_interrupt_lets_kops_finish() {
    let lab = &small_frozen_lab();
    let mut kops = up_to_date(lab);

    let mut running = kops.reconcile("--yes").start();
    let call = kops.hold(&mut running, "control-plane");
    interrupt(&running);
    kops.serve_until_it_says(&mut running, "Stopping once kOps has finished");
    kops.carry_out(&call);

    kops.finish(running).exits(3).says("kops: Cluster changes have been applied");
    assert_eq!((kops.kinds, lock_holder(lab)), (vec!["control-plane"], None));
}

#[test]
fn once_the_lock_is_lost_kops_is_not_run_again() {
    let lab = &small_frozen_lab();
    let mut kops = up_to_date(lab);

    let mut running = kops.reconcile("--yes").start();
    let call = kops.hold(&mut running, "control-plane");
    lab.patch(LEASE, json!({"spec": {"holderIdentity": "another"}}));
    kops.carry_out(&call);

    kops.finish(running).exits(1).says("the lock was lost: another");
    assert_eq!((kops.kinds, lock_holder(lab)), (vec!["control-plane"], Some("another".into())));
}
