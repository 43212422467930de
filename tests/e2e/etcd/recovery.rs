//! Migrations that end while the new node boots. Only evidence that its member fails may undo one.

use std::time::Duration;

use kops_lab::{ApiState, EtcdFault, Lab, Store};
use serde_json::json;

use super::{
    SAVED, etcd, files, kops_files, migrate,
    migrate::{assert_runs, once_before},
    node,
};
use crate::{
    plugin::{Ended, Launch, roll},
    roll::support::*,
};

fn is_termination(write: &Write) -> bool {
    matches!(write, Write::Aws(call) if call.action.starts_with("TerminateInstance"))
}

/// Asserts that the run left `group` with its new manifests and said so, and `ended` instances were
/// terminated in all.
#[track_caller]
fn assert_begun(lab: &Lab, run: Ended, group: &str, ended: usize) -> Ended {
    for etcd in ["main", "events"] {
        let stored = lab.store().read(&Store::manifest_path(etcd, group)).unwrap();
        assert!(!stored.contains("initContainers"), "{}", run.stderr);
    }
    assert_eq!(terminated(lab).len(), ended, "{}", run.stderr);
    run.says(&format!("{group} stays begun"))
}

/// Lets writes pass up to the first that is `wanted`. Each write to the store must find the lock taken.
#[track_caller]
fn expect_locked_writes(lab: &Lab, barrier: WriteBarrier, mut wanted: impl FnMut(&Write) -> bool) {
    let check = |write: &Write| {
        if matches!(write, Write::Aws(call) if call.service == "s3") {
            assert!(lock_holder(lab).is_some(), "the store was written without the lock");
        }
        wanted(write)
    };
    barrier.on_write(check, || {});
}

#[test]
fn no_time_limit_signal_or_unrelated_fault_undoes_a_group_whose_node_still_boots() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let [a, b, c] = CONTROL_PLANE;
    lab.fleet().block_group_from_joining(a, true);
    let run = migrate(lab, "--timeout 25s").run().exits(1).says("within --timeout 25s");
    assert_begun(lab, run, a, 1).says("its instance has not joined").says("may be short of that member");
    assert_eq!(etcd(lab, "migrate -o json").run().exits(0).json()["groups"][0]["stage"], "begun");

    // A rerun waits up to 15 minutes for the node. Both --timeout and a signal must end that wait.
    assert_begun(lab, migrate(lab, "--timeout 5s").run().exits(1).says("within --timeout 5s"), a, 1);
    let start_waiting = |args| {
        let running = migrate(lab, args).start();
        lab.wait_until("it waits for the node", Lab::TIMEOUT, || {
            running.so_far("stderr").contains("waiting for")
        });
        running
    };
    let running = start_waiting("");
    interrupt(&running);
    assert_begun(lab, running.wait().exits(3), a, 1);

    // After the validation timeout, one failed check is still not enough for a rollback.
    let running = start_waiting("--validation-timeout 12s");
    lab.wait_until("it watches the member", Lab::TIMEOUT, || {
        running.so_far("stderr").contains("watching it before anything is undone")
    });
    interrupt(&running);
    assert_begun(lab, running.wait().exits(3), a, 1);

    // The validation timeout ends while a second member is down, so the API has lost its quorum.
    let (running, other) = (start_waiting("--validation-timeout 8s"), node(lab, c));
    lab.fleet().set_etcd_fault(&other, Some(EtcdFault::Hidden));
    assert_begun(lab, running.wait().exits(1), a, 1).says("cannot be seen");
    lab.fleet().set_etcd_fault(&other, None);

    // The node joins after all. While the next group's node boots, an AWS permission is revoked.
    lab.fleet().block_group_from_joining(a, false);
    lab.fleet().block_group_from_joining(b, true);
    lab.wait_until("every member serves", Lab::TIMEOUT, || etcd(lab, "status").run().code == Some(0));
    let (barrier, running) = (WriteBarrier::install(lab), migrate(lab, "").start());
    expect_locked_writes(lab, barrier, is_termination);
    lab.wait_until("it has heard of that", Lab::TIMEOUT, || running.so_far("stderr").contains(" terminated"));
    lab.aws().with(|world| world.faults.denied.insert("ec2:DescribeInstances".into()));
    assert_begun(lab, running.wait().exits(1).says("ec2:DescribeInstances"), b, 2);
    assert_runs(lab, a, true);
    lab.aws().with(|world| world.faults.denied.clear());

    lab.fleet().block_group_from_joining(b, false);
    migrate(lab, "").run().exits(0);
    CONTROL_PLANE.iter().for_each(|group| assert_runs(lab, group, true));
    assert_eq!((terminated(lab).len(), lock_holder(lab)), (3, None));
}

#[test]
fn a_stop_while_the_old_node_still_serves_restores_the_manifests_under_the_lock() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let (a, before) = (CONTROL_PLANE[0], kops_files(lab));
    let (barrier, running, old) =
        (WriteBarrier::install(lab), migrate(lab, "--post-drain-delay 1h").start(), node(lab, a));
    let mut stopped = false;
    expect_locked_writes(lab, barrier, |write| {
        if stopped {
            return write.is("PutObject");
        }
        stopped = lab.node(&old).is_some_and(|node| kops_lab::Object::is_cordoned(&node));
        if stopped {
            interrupt(&running);
        }
        false
    });
    running.wait().exits(3).says(&format!("Restored the original manifests of {a}"));
    assert_eq!((kops_files(lab), terminated(lab)), (before, vec![]));
}

#[test]
fn a_member_that_fails_is_rolled_back_under_the_lock() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let a = CONTROL_PLANE[0];
    lab.fleet().set_etcd_fault_of_image_volumes(Some(EtcdFault::Hidden));
    let (barrier, running) = (WriteBarrier::install(lab), migrate(lab, "--validation-timeout 15s").start());
    let mut terminations = 0;
    expect_locked_writes(lab, barrier, |write| {
        terminations += usize::from(is_termination(write));
        terminations == 2
    });
    running.wait().exits(1).says(&format!("Restored the original manifests of {a}"));
    lab.wait_until("every member serves", Lab::TIMEOUT, || etcd(lab, "status").run().code == Some(0));
}

#[test]
fn a_lost_route_to_the_api_restores_nothing_and_a_rollback_needs_the_lock() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let (a, before) = (CONTROL_PLANE[0], kops_files(lab));

    // A rollback is refused while a migration holds the lock.
    lab.fleet().block_group_from_joining(a, true);
    let running = migrate(lab, "--validation-timeout 30s").start();
    lab.wait_until("the old node is gone", Lab::TIMEOUT, || running.so_far("stderr").contains(" terminated"));
    let written = files(lab);
    etcd(lab, "migrate --rollback --yes").run().exits(1).says("another roll holds the lock");

    // The API is unreachable until the validation timeout. That is no evidence that the new node failed.
    lab.front().set_api(ApiState::Refuse);
    let run = assert_begun(lab, running.wait().exits(1), a, 1).says("cannot be seen").says("--cloudonly");
    run.says(&format!("kops-rolling-update --name {} --instance-group {a}", Lab::CLUSTER));
    assert_eq!(files(lab), written);

    lab.front().set_api(ApiState::Up);
    clear_dead_holder(lab);
    let (barrier, running) = (WriteBarrier::install(lab), etcd(lab, "migrate --rollback --yes").start());
    expect_locked_writes(lab, barrier, |write| write.is("PutObject"));
    running.wait().exits(0);
    assert_eq!((kops_files(lab), lock_holder(lab)), (before, None));
}

#[test]
fn one_member_is_rolled_back_without_the_api_only_if_its_load_balancer_sees_it_fail() {
    let group = CONTROL_PLANE[0];
    let lab = Lab::builder().workers("nodes", 1).target_group(group, Duration::ZERO).etcd_manifests();
    let lab = &lab.start();
    let before = files(lab);
    migrate(lab, "").run().exits(1).says("--allow-downtime");
    assert_nothing_changed(lab);
    let serves_again = || {
        lab.wait_until("the member serves", Lab::TIMEOUT, || etcd(lab, "status").run().code == Some(0));
        assert_runs(lab, group, false);
        assert_eq!(kops_files(lab), before);
        clear_dead_holder(lab);
    };

    // While the targets are healthy, a silent API may be a network fault, so nothing is rolled back.
    // The commands that the error suggests repair the cluster.
    lab.fleet().set_etcd_fault_of_image_volumes(Some(EtcdFault::Hidden));
    let run = migrate(lab, "--allow-downtime --validation-timeout 15s").run().exits(1);
    assert_begun(lab, run, group, 1).says("--cloudonly");
    etcd(lab, "migrate --rollback --yes").run().exits(0).says("without the roll's lock");
    roll(lab, &format!("--instance-group {group} --force --cloudonly")).run().exits(0);
    serves_again();

    once_before(
        lab,
        |call| call.action.starts_with("TerminateInstance"),
        |world| world.balancers.values_mut().for_each(|balancer| balancer.fail_new_targets = true),
    );
    let run = migrate(lab, "--allow-downtime --validation-timeout 15s").run().exits(1);
    run.says("fails the health checks").says("it runs the original manifests");
    serves_again();
    assert_eq!(terminated(lab).len(), 4);
}

#[test]
fn manifests_that_the_first_release_saved_are_resumed_and_rolled_back() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let (group, before, old) = (CONTROL_PLANE[0], kops_files(lab), instances(lab, &CONTROL_PLANE));
    for name in ["main", "events"] {
        let (path, file) = (Store::manifest_path(name, group), lab.home().join("manifest.yaml"));
        std::fs::write(&file, &before[&path]).unwrap();
        let migrated = etcd(lab, &format!("migrate -f {}", file.display())).run().exits(0).stdout;
        let saved = json!({
            "formatVersion": 1, "saved": "2026-01-02T03:04:05Z", "group": group,
            "url": format!("{}/{}", lab.store().url(), super::key(&path)),
            "original": before[&path], "migrated": migrated, "proven": false,
        });
        lab.store().write(&format!("{SAVED}/{name}-{group}.yaml.json"), &saved.to_string());
        lab.store().write(&path, &migrated);
    }
    assert_eq!(etcd(lab, "migrate -o json").run().exits(0).json()["groups"][0]["stage"], "begun");
    migrate(lab, "").run().exits(0);
    assert_replaced(lab, &CONTROL_PLANE, &old);
    etcd(lab, "migrate --rollback --yes").run().exits(0);
    assert_eq!(kops_files(lab), before);
}

#[test]
fn a_member_that_is_left_down_beside_its_originals_is_reported_with_the_way_out() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let group = CONTROL_PLANE[0];
    lab.fleet().set_etcd_fault_of_image_volumes(Some(EtcdFault::Hidden));
    let (old, barrier, mut running) =
        (node(lab, group), WriteBarrier::install(lab), migrate(lab, "").start());
    barrier.on_write(is_termination, || running.child.kill().unwrap());
    running.wait();
    clear_dead_holder(lab);
    lab.wait_until("the new node has joined", Lab::TIMEOUT, || {
        lab.instances(group).first().is_some_and(|id| *id != old && lab.node(id).is_some())
    });
    // This gives the state of an automatic rollback that was interrupted before it replaced the node.
    etcd(lab, "migrate --rollback --yes").run().exits(0);

    let way_out = format!("--instance-group {group} --force");
    migrate(lab, "").run().exits(1).says(&way_out);
    etcd(lab, "migrate --rollback --yes").run().exits(1).says(&way_out);
    etcd(lab, "migrate --rollback --exit-code").run().exits(1).says(&way_out);
    roll(lab, &way_out).run().exits(0);
    assert_runs(lab, group, false);
    etcd(lab, "migrate --rollback --yes").run().exits(0);
}

#[test]
fn a_slow_write_does_not_keep_the_next_manifest_from_being_taken_back() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let (old, before) = (node(lab, CONTROL_PLANE[0]), kops_files(lab));
    let running = migrate(lab, "--post-drain-delay 1h").start();
    lab.wait_until("the old node is cordoned", Lab::TIMEOUT, || {
        lab.node(&old).is_some_and(|node| kops_lab::Object::is_cordoned(&node))
    });
    let barrier = WriteBarrier::install(lab);
    interrupt(&running);
    barrier.on_write(|write| write.is("PutObject"), || std::thread::sleep(Duration::from_secs(6)));
    running.wait().exits(3).says("Restored the original manifests");
    assert_eq!(kops_files(lab), before);
}
