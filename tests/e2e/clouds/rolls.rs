//! Whole rolls on each cloud: killed and resumed, and stopped by a bad image.

use std::time::Duration;

use kops_lab::{Budget, EventKind, Lab, clouds::CloudKind};

use super::{on_each_cloud, removals, small};
use crate::{
    plugin::{Launch, kubectl, roll},
    roll::support::{CONTROL_PLANE, assert_replaced, clear_dead_holder, instances, lock_holder},
};

on_each_cloud!(a_roll_that_is_killed_after_a_removal_resumes);
fn a_roll_that_is_killed_after_a_removal_resumes(kind: CloudKind) {
    // Only with several members is the API's pool on OpenStack drained.
    let members = if kind == CloudKind::OpenStack { 3 } else { 1 };
    let lab = &small(kind).control_plane(members).outdated().start();
    lab.deploy("web", 2, Budget::MaxUnavailable(1));
    let groups = [&CONTROL_PLANE[..members], &["nodes"]].concat();
    let (old, workers) = (instances(lab, &groups), lab.instances("nodes"));
    lab.cloud().with(|world| world.timing.stop = Duration::from_secs(2));

    let mut first = roll(lab, "").start();
    lab.wait_until("the control plane is replaced", Lab::TIMEOUT * 3, || {
        first.has_ended() || removals(lab) >= members
    });
    lab.cloud().with(|world| world.tokens.clear());
    lab.wait_until("a worker is removed", Lab::TIMEOUT * 2, || first.has_ended() || removals(lab) > members);
    assert!(!first.has_ended(), "{}", first.so_far("stderr"));
    drop(first);
    assert!(lock_holder(lab).is_some());
    clear_dead_holder(lab);
    roll(lab, "").run().exits(0);

    assert_replaced(lab, &groups, &old);
    assert!(lab.recorder().nodes(EventKind::Terminated)[members..].iter().all(|name| workers.contains(name)));
    assert_eq!(removals(lab), old.len());
    assert_eq!(
        lab.cloud().with(|world| [world.violations.clone(), world.drained_members()].concat()),
        [""; 0]
    );
    kubectl(lab, "kops-rolling-update --exit-code").run().exits(0);
    kubectl(lab, "kops-validate --wait 30s --interval 1s").run().exits(0);
}

on_each_cloud!(a_bad_image_stops_the_roll_at_its_first_node);
fn a_bad_image_stops_the_roll_at_its_first_node(kind: CloudKind) {
    let lab = &small(kind).start();
    lab.deploy("web", 1, Budget::None);
    lab.outdate("nodes");
    lab.fleet().block_group_from_joining("nodes", true);
    lab.cloud().with(|world| world.console = "nodeup: no such kubelet\n".into());
    let run = roll(lab, "--validation-timeout 8s").run().exits(1);
    assert_eq!(run.stderr.contains("no such kubelet"), kind != CloudKind::Hetzner, "{}", run.stderr);
    roll(lab, "--validation-timeout 3s").run().exits(1);
    assert_eq!(removals(lab), 1);
    lab.recorder().assert_no_violations();
    kubectl(lab, "kops-validate").run().exits(1).prints("has not yet joined");
}

on_each_cloud!(a_failed_launch_is_explained: gce Gce, openstack OpenStack);
fn a_failed_launch_is_explained(kind: CloudKind) {
    let lab = &small(kind).start();
    lab.outdate("nodes");
    lab.cloud().with(|world| world.group("nodes").launch_error = Some("No valid host was found".into()));
    roll(lab, "--validation-timeout 5s").run().exits(1).says("No valid host was found");
    assert_eq!(removals(lab), 1);
    kubectl(lab, "kops-validate")
        .run()
        .exits(1)
        .prints("its latest launch failed")
        .prints("No valid host was found");

    lab.cloud().with(|world| world.group("nodes").launch_error = None);
    roll(lab, "").run().exits(0);
    assert_eq!((removals(lab), lab.ready_nodes("nodes").len()), (2, 2));
}

#[test]
fn on_openstack_a_worker_leaves_its_pool_first_and_unreadable_pools_stop_the_roll() {
    let lab = &small(CloudKind::OpenStack).start();
    lab.cloud().with(|world| (world.has_service_pool, world.denied) = (true, vec!["lbaas".into()]));
    lab.outdate("nodes");
    kubectl(lab, "kops-validate").run().exits(0);
    roll(lab, "").run().exits(2).says("list the pools");
    assert_eq!(removals(lab), 0);

    lab.cloud().with(|world| world.denied.clear());
    roll(lab, "--limit 1").run().exits(0);
    lab.cloud().with(|world| {
        assert_eq!((world.count("PUT /load-balancer"), world.count("DELETE /")), (1, 1));
        assert_eq!(world.violations, [""; 0]);
    });
    lab.recorder().assert_no_violations();
}
