//! Workers behind a target group. An early eviction, or too few healthy targets, is a violation.

use std::time::Duration;

use kops_lab::{Budget, EventKind, Lab, aws::TargetState};

use super::support::*;
use crate::plugin::{Launch, roll};

/// Outdated workers in a target group, and its ARN.
fn behind_a_target_group(workers: usize, deregistration_delay: Duration) -> (Lab, String) {
    let lab = Lab::builder().workers("nodes", workers).target_group("nodes", deregistration_delay).start();
    lab.outdate("nodes");
    let arn = lab.aws().with(|world| world.balancers.keys().next().cloned()).unwrap();
    (lab, arn)
}

#[track_caller]
fn wait_until_healthy(lab: &Lab, arn: &str, targets: &[String]) {
    lab.wait_until(&format!("{targets:?} are healthy targets"), Lab::TIMEOUT, || {
        let all = lab.aws().with(|world| world.balancer(arn).targets.clone());
        targets.iter().all(|key| all.get(key).is_some_and(|target| target.state == TargetState::Healthy))
    });
}

#[test]
fn evictions_begin_only_when_the_target_group_has_let_go() {
    let (lab, _) = behind_a_target_group(2, Duration::from_secs(6));
    deploy_one_per_node(&lab, "web", 2);
    let old = lab.instances("nodes");

    roll(&lab, "").run().exits(0);

    assert_replaced(&lab, &["nodes"], &old);
    let timeline = lab.recorder().timeline();
    let evicted_from =
        |node| timeline.iter().any(|it| it.node == node && matches!(it.kind, EventKind::PodLeaving(_)));
    assert!(old.into_iter().all(evicted_from));
}

#[test]
fn a_roll_without_a_surge_deregisters_one_target_at_a_time() {
    let (lab, arn) = behind_a_target_group(2, Duration::from_secs(3));
    let old = lab.instances("nodes");
    lab.recorder().allow_unavailable(1);

    let rolled = roll(&lab, &format!("{WITHOUT_SURGE} -o json")).run().exits(0);

    assert_eq!(instances_with_event(&rolled, "deregistered"), old);
    assert_replaced(&lab, &["nodes"], &old);
    assert!(lab.aws().with(|world| world.balancer(&arn).lowest_healthy) >= 1);
}

#[test]
fn a_lone_control_plane_node_is_drained_while_its_target_group_still_serves_the_api() {
    let lab =
        Lab::builder().workers("nodes", 1).target_group(CONTROL_PLANE[0], Duration::from_secs(2)).start();
    lab.outdate(CONTROL_PLANE[0]);
    let old = lab.instances(CONTROL_PLANE[0]);
    let barrier = WriteBarrier::install(&lab);
    let running = roll(&lab, "").start();
    let is_before_any_deregistration = |write: &Write| {
        assert!(!write.is("DeregisterTargets"));
        write.is("/eviction")
    };
    barrier.on_write(is_before_any_deregistration, || {});

    running.wait().exits(0);

    assert_replaced(&lab, &[CONTROL_PLANE[0]], &old);
}

#[test]
fn a_wide_surge_stays_wide_and_takes_one_target_out_at_a_time() {
    let (lab, arn) = behind_a_target_group(5, Duration::from_millis(500));
    lab.deploy("web", 5, Budget::MaxUnavailable(1));
    let old = lab.instances("nodes");
    // The roll waits for its first replacement before it surges further. Keep the others from joining until
    // every old instance is detached.
    let barrier = WriteBarrier::install(&lab);
    let running = roll(&lab, "--max-surge 100%").start();
    let mut detaches = 0;
    let is_second_detach = |write: &Write| {
        detaches += usize::from(write.is("DetachInstances"));
        detaches == 2
    };
    barrier.on_write(is_second_detach, || lab.fleet().block_group_from_joining("nodes", true));
    lab.wait_until("all are detached", Lab::TIMEOUT, || {
        lab.instances("nodes").iter().all(|id| !old.contains(id))
    });
    lab.fleet().block_group_from_joining("nodes", false);

    running.wait().exits(0);

    assert_replaced(&lab, &["nodes"], &old);
    assert!(lab.aws().with(|world| world.balancer(&arn).lowest_healthy) >= 4);
}

#[test]
fn ctrl_c_just_after_a_detach_registers_the_target_again_after_the_late_deregistration() {
    let (lab, arn) = behind_a_target_group(2, Duration::from_millis(500));
    let old = lab.instances("nodes");
    lab.aws().with(|world| world.detach_delay = Duration::from_secs(5));

    let barrier = WriteBarrier::install(&lab);
    let running = roll(&lab, "").start();
    barrier.on_write(|write| write.is("DetachInstances"), || interrupt(&running));
    running.wait().exits(3);

    lab.wait_until("the detach is over", Lab::TIMEOUT, || {
        lab.aws().with(|world| world.instances.values().any(|it| it.lifecycle == "Detached"))
    });
    wait_until_healthy(&lab, &arn, &old);
}

#[test]
fn ctrl_c_registers_a_node_again_on_every_port_that_it_had() {
    let (lab, arn) = behind_a_target_group(2, Lab::TIMEOUT * 2);
    let old = lab.instances("nodes");
    lab.aws().with(|world| old.iter().for_each(|id| world.add_target(&arn, id, 8080)));
    let targets = lab.aws().with(|world| sorted(world.balancer(&arn).targets.keys()));

    let running = roll(&lab, WITHOUT_SURGE).start();
    lab.wait_until("both ports of one drain", Lab::TIMEOUT, || {
        lab.aws().with(|world| world.balancer(&arn).healthy() == 2)
    });
    interrupt(&running);
    running.wait().exits(3);

    wait_until_healthy(&lab, &arn, &targets);
}
