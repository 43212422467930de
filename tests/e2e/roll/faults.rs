//! Rolls through outages of the API, a flaky AWS and an image that does not boot.

use std::time::Duration;

use jiff::Timestamp;
use kops_lab::{ApiState, Budget, EventKind, Lab, Object};

use super::support::*;
use crate::plugin::{Launch, column, roll};

/// Longer than the Lease lasts.
const HANG: jiff::SignedDuration = jiff::SignedDuration::from_secs(35);

#[test]
fn the_roll_survives_resets_server_errors_and_a_hang_that_outlasts_its_lease() {
    let lab = Lab::builder().control_plane(3).workers("nodes", 1).start();
    let groups = [CONTROL_PLANE[0], CONTROL_PLANE[1], "nodes"];
    groups.iter().for_each(|group| lab.outdate(group));
    lab.deploy("web", 2, Budget::MaxUnavailable(1));
    let old = instances(&lab, &groups);
    lab.recorder().expect_control_plane_first();
    let front = lab.front();
    // The Event that follows a termination is the roll's first request after it.
    let after_a_termination = || {
        let mut ended = false;
        move |write: &Write| {
            ended |= write.is("TerminateInstances");
            ended && write.is("/events")
        }
    };
    let resume = |terminations: usize| {
        assert_eq!(terminated(&lab).len(), terminations, "nothing is terminated in the gap");
        let barrier = WriteBarrier::install(&lab);
        front.set_api(ApiState::Up);
        barrier
    };
    let wait_for_server_errors = || {
        let before = front.requests().len();
        lab.wait_until("requests fail", Lab::TIMEOUT, || front.requests().len() > before + 8);
    };

    let barrier = WriteBarrier::install(&lab);
    let running = roll(&lab, "").start();
    barrier.on_write(after_a_termination(), || front.set_api(ApiState::Reset));
    lab.wait_until("it notices", Lab::TIMEOUT, || running.so_far("stderr").contains("to succeed again"));
    front.set_api(ApiState::ServerErrors);
    wait_for_server_errors();

    resume(1).on_write(after_a_termination(), || front.set_api(ApiState::Hang));
    lab.wait_until("the Lease has run out", Lab::TIMEOUT, || {
        let renewed: Timestamp = lab.get(LEASE)["spec"]["renewTime"].text().parse().unwrap();
        Timestamp::now().duration_since(renewed) > HANG
    });
    front.cut_connections();

    resume(2).on_write(|write| write.is("/eviction"), || front.set_api(ApiState::ServerErrors));
    wait_for_server_errors();
    drop(resume(2));

    running.wait().exits(0);
    assert_replaced(&lab, &groups, &old);
}

#[test]
fn the_roll_finishes_while_aws_throttles_a_fifth_of_its_calls_and_fails_a_twentieth() {
    let lab = Lab::builder().workers("nodes", 3).target_group("nodes", Duration::from_millis(300)).outdated();
    let lab = lab.start();
    lab.deploy("web", 3, Budget::MaxUnavailable(1));
    let groups = [CONTROL_PLANE[0], "nodes"];
    let old = instances(&lab, &groups);
    lab.aws().with(|world| (world.faults.throttle_rate, world.faults.fail_rate) = (0.2, 0.05));

    roll(&lab, "").run().exits(0);

    assert_replaced(&lab, &groups, &old);
    lab.aws().with(|world| {
        let met = |status| world.calls.iter().any(|call| call.status == status);
        assert!(met(400) && met(500) && met(503));
        assert!(world.balancers.values().all(|balancer| balancer.lowest_healthy >= 1));
    });
}

#[test]
fn a_bad_image_stops_the_roll_at_the_first_replacement_and_shows_its_console() {
    let lab = Lab::builder().workers("nodes-a", 2).workers("nodes-b", 1).start();
    ["nodes-a", "nodes-b"].iter().for_each(|group| lab.outdate(group));
    let old = instances(&lab, &["nodes-a", "nodes-b"]);
    lab.fleet().block_group_from_joining("nodes-a", true);

    let failed = roll(&lab, "--validation-timeout 8s --max-surge 2").run().exits(1);

    let mut new = instances(&lab, &["nodes-a", "nodes-b"]);
    new.retain(|id| !old.contains(id));
    let [new] = &new[..] else { panic!("one replacement, not {new:?}") };
    failed
        .says(&format!("still waiting for {new}"))
        .says(&format!("The console output of {new} ends:"))
        .says(&format!("Booting Linux on {new}"));
    assert_eq!(lab.recorder().nodes(EventKind::Cordoned), [""; 0]);
    assert_eq!(terminated(&lab), [""; 0]);
    let leftovers = lab.recorder().leftovers();
    assert!(matches!(&leftovers[..], [one] if one.ends_with("detached and still runs")), "{leftovers:?}");
}

#[test]
fn an_optional_read_that_always_fails_is_skipped_and_stops_no_roll() {
    let lab = Lab::builder().workers("nodes", 1).start();
    lab.outdate("nodes");
    let old = lab.instances("nodes");
    lab.aws().with(|world| world.failing.insert("autoscaling:DescribeInstanceRefreshes".into()));

    let rolled = roll(&lab, "--cloudonly -o json").run().exits(0);

    assert!(column(&rolled.events()[0]["skipped"], "check").contains(&"instance refreshes"), "{rolled:?}");
    assert_eq!(terminated(&lab), old);
}

#[test]
fn a_timeout_while_a_control_plane_node_boots_says_what_etcd_is_left_with() {
    let lab = Lab::builder().control_plane(3).start();
    lab.outdate(CONTROL_PLANE[0]);
    lab.fleet().block_group_from_joining(CONTROL_PLANE[0], true);

    let summary = roll(&lab, "--timeout 25s -o json").run().exits(1).events().pop().unwrap();

    assert_eq!(terminated(&lab).len(), 1);
    assert_eq!(summary["replaced"], 0);
    assert!(summary["notes"].to_string().contains("2 of 3"), "{summary}");
}
