//! Whole upgrades.

use std::fs;

use kops_lab::{ApiState, Budget, EventKind, Lab, Object};
use serde_json::json;

use super::{NEW, OLD, add_stale_node, before_upgrade, stand_in::kubelets};
use crate::{
    plugin::{Launch, Running, column},
    roll::support::{
        CONTROL_PLANE, LEASE, assert_nothing_changed, assert_replaced, clear_dead_holder, instances,
        node_path, terminated,
    },
};

const GROUPS: [&str; 2] = [CONTROL_PLANE[0], "nodes"];

#[test]
fn the_control_plane_is_updated_rolled_and_gone_before_a_worker_changes() {
    let lab = &Lab::builder().control_plane(3).workers("nodes", 2).start();
    lab.deploy("web", 2, Budget::MinAvailable(1));
    let groups = [&CONTROL_PLANE[..], &["nodes"]].concat();
    let (mut kops, old) = (before_upgrade(lab), instances(lab, &groups));
    let old_control_plane = instances(lab, &CONTROL_PLANE);
    lab.recorder().expect_control_plane_first();

    let preview = kops.run("").exits(0).prints("WARNING etcd-3-6").prints("  LaunchTemplate/nodes.lab");
    preview.prints(&format!("Kubernetes {OLD} -> {NEW}")).prints("Must specify --yes to reconcile.");
    let preview = kops.run("-o json --exit-code").exits(1).json();
    assert_eq!(
        (&preview["kops"]["hasChanges"], preview["upgrade"]["from"]["kubernetes"].text()),
        (&json!(true), OLD)
    );
    assert_nothing_changed(lab);

    let summary = lab.home().join("summary.md");
    let mut running = kops.reconcile(&format!("--yes -o json --summary {}", summary.display())).start();
    let first = kops.hold(&mut running, "control-plane");
    let holder = lab.get(LEASE)["spec"]["holderIdentity"].take();
    add_stale_node(lab);
    kops.carry_out(&first);
    kops.serve_until_it_says(&mut running, "waiting for the old control-plane Node stale");
    assert_eq!((terminated(lab), kops.kinds.last()), (old_control_plane, Some(&"control-plane")));
    assert_eq!(lab.get(LEASE)["spec"]["holderIdentity"], holder);
    lab.delete(&node_path("stale"));
    let prune = kops.hold(&mut running, "prune");
    assert_eq!((terminated(lab), &lab.get(LEASE)["spec"]["holderIdentity"]), (old.clone(), &holder));
    kops.carry_out(&prune);
    let ended = kops.finish(running).exits(0).says("Reconcile completed");
    assert!(!ended.stdout.contains("no-cloud-group"));

    let common =
        format!("update cluster --name={} --state=s3://lab-state --create-kube-config=false", Lab::CLUSTER);
    let flags = ["", "", " --instance-group-roles=control-plane,apiserver --yes", " --yes", " --prune --yes"];
    assert_eq!(kops.arguments, flags.map(|flags| format!("{common}{flags}")));
    assert_replaced(lab, &groups, &old);
    lab.wait_until("only new workers are left", Lab::TIMEOUT, || kubelets(lab, "node") == [NEW; 2]);
    let events = ended.events();
    let of_kind = |kind: &str| json!(events.iter().filter(|it| it["event"] == kind).collect::<Vec<_>>());
    assert_eq!(
        column(&of_kind("step"), "step"),
        [
            "update-control-plane",
            "roll-control-plane",
            "await-control-plane",
            "update",
            "roll",
            "prune",
            "validate"
        ]
    );
    assert_eq!(column(&of_kind("roll-finished"), "outcome"), ["done"; 2]);
    assert_eq!(of_kind("finished"), json!([events.last()]));
    assert_eq!(
        (events[0]["event"].text(), &of_kind("finished")[0]["replaced"]),
        ("upgrade-checked", &json!(5))
    );
    assert_eq!(fs::read_to_string(summary).unwrap().matches(": done\n").count(), 3);
    kops.run("--exit-code").exits(0).prints("No reconcile required.");
}

#[test]
fn killed_in_each_step_it_goes_on_and_replaces_each_instance_once() {
    let lab = &Lab::builder().workers("nodes", 2).start();
    let (mut kops, old) = (before_upgrade(lab), instances(lab, &GROUPS));
    lab.recorder().expect_control_plane_first();
    let kill = |running: Running| {
        drop(running);
        lab.wait_until("the API is back", Lab::TIMEOUT, || lab.fleet().members_down().is_empty());
        clear_dead_holder(lab);
    };
    // With `--force`, a run that forgot how far the last one came would replace an instance twice.
    let (forced, plain) = ("--yes --force", "--yes");

    let mut running = kops.reconcile(forced).start();
    let call = kops.hold(&mut running, "control-plane");
    kill(running);
    kops.carry_out(&call);

    let mut running = kops.reconcile(forced).start();
    kops.serve_until_it_says(&mut running, " terminated");
    kill(running);

    add_stale_node(lab);
    let mut running = kops.reconcile(forced).start();
    kops.serve_until_it_says(&mut running, "Node stale");
    kill(running);
    lab.delete(&node_path("stale"));
    assert!(!kops.kinds.contains(&"all"));

    let mut running = kops.reconcile(forced).start();
    let call = kops.hold(&mut running, "all");
    kill(running);
    kops.carry_out(&call);

    let mut running = kops.reconcile(forced).start();
    kops.serve_until_it_says(&mut running, " cordoned");
    kill(running);

    let mut running = kops.reconcile(forced).start();
    kops.hold(&mut running, "prune");
    kill(running);

    let worker = &lab.instances("nodes")[0];
    let mut running = kops.reconcile(plain).start();
    let call = kops.hold(&mut running, "prune");
    lab.fleet().set_unready(worker, true);
    lab.wait_until("it is unready", Lab::TIMEOUT, || !lab.node(worker).unwrap().is_ready());
    kops.carry_out(&call);
    kops.serve_until_it_says(&mut running, "waiting for the cluster to validate");
    kill(running);
    lab.fleet().set_unready(worker, false);

    kops.run(plain).exits(0);
    assert_replaced(lab, &GROUPS, &old);
    lab.wait_until("only new workers are left", Lab::TIMEOUT, || kubelets(lab, "node") == [NEW; 2]);
    assert_eq!(lab.get(LEASE)["metadata"]["annotations"].get("kops-plugins/roll"), None);
}

#[test]
fn with_cloudonly_it_upgrades_while_the_api_is_down() {
    let lab = &Lab::builder().workers("nodes", 1).start();
    let (mut kops, old) = (before_upgrade(lab), instances(lab, &GROUPS));
    let control_plane = lab.instances(GROUPS[0]);
    lab.front().set_api(ApiState::Refuse);

    kops.run("--yes").exits(2).says("add --cloudonly --role control-plane");
    assert_eq!(kops.kinds, [""; 0]);
    let mut running = kops.reconcile("--yes --cloudonly --force").start();
    let call = kops.hold(&mut running, "all");
    assert_eq!(lab.recorder().nodes(EventKind::Terminated), control_plane);
    lab.wait_until("the old Node is gone", Lab::TIMEOUT, || lab.node(&control_plane[0]).is_none());
    kops.carry_out(&call);
    kops.finish(running).exits(0).says("nothing is validated");

    assert_eq!((kops.kinds, terminated(lab)), (vec!["control-plane", "all", "prune"], old));
}

#[test]
fn a_limit_counts_across_both_rolls_and_nothing_is_pruned_while_old_instances_run() {
    let lab = &Lab::builder().workers("nodes", 2).start();
    let (mut kops, old) = (before_upgrade(lab), instances(lab, &GROUPS));
    let control_plane = &lab.instances(GROUPS[0])[0];

    let last =
        kops.run(&format!("--yes --instance {control_plane} -o json")).exits(0).events().pop().unwrap();
    assert_eq!((last["outcome"].text(), &last["remaining"]), ("partial", &json!(2)));
    assert_eq!(terminated(lab), [control_plane.as_str()]);

    lab.recorder().restart();
    lab.outdate(GROUPS[0]);
    kops.run("--yes --limit 2").exits(0).says("The reconcile is unfinished");
    assert_eq!((terminated(lab).len(), kops.kinds.contains(&"prune")), (2, false));
    assert_eq!(old.iter().filter(|id| lab.instances("nodes").contains(id)).count(), 1);
    lab.recorder().assert_no_violations();
}
