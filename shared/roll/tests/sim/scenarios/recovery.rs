//! Stops, crashes, the lock, and what a second run makes of them.

use kops_model::{cloud::BackendState, lease::Lease};
use kops_roll::{Answer, OwnPod};

use super::*;
use crate::kube::{CORDON, EXCLUDE, OTHER_TAINT, TAINT};

async fn killed(mut world: World, op: Op, skip: usize) -> Sim {
    world.on(op, skip, Mishap::CrashAfter);
    let sim = Sim::new(world);
    assert!(matches!(sim.run().await.end, End::Killed));
    sim
}

#[tokio::test(start_paused = true)]
async fn a_second_run_finishes_after_a_kill_at_any_write() {
    for op in [
        Op::Taint,
        Op::Tag,
        Op::Detach,
        Op::DisableScaleDown,
        Op::Cordon,
        Op::Evict,
        Op::Terminate,
        Op::Unmark,
    ] {
        let mut world = workers(3);
        world.add_app(app("web", 6));
        let sim = killed(world, op, 1).await;
        sim.finish().await;
        assert_eq!(sim.world().members(NODES).len(), 6, "no new instance is replaced after {op:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tagged_instance_is_detached_whatever_else_is_awaited() {
    let sim = killed(workers(3), Op::Tag, 0).await;
    let lost = sim.world().find("nodes-2");
    sim.world().delete_node(lost);
    sim.finish().await;

    let mut world = workers(3);
    world.groups[NODES].settings = limits("2", "");
    world.policy.after_replace = true;
    killed(world, Op::Cordon, 0).await.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_half_drained_instance_does_not_make_its_peer_a_last_target_for_ever() {
    let mut world = workers(2);
    world.add_balancer(NODES, 10 * SECOND);
    world.groups[NODES].settings = limits("0", "");
    killed(world, Op::Deregister, 0).await.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_stuck_on_a_dead_node_elsewhere_does_not_hold_a_second_run_up() {
    let mut world = workers(2);
    world.add_group("other", Role::Node, 1, 0);
    world.add_app(App { critical: true, ..App::new("dns", 3) });
    world.silence(world.find("other-0"));
    let sim = killed(world, Op::Tag, 0).await;
    pause(6 * MINUTE).await;
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_forced_roll_resumes_and_then_is_forgotten() {
    let mut world = workers(0);
    let group = world.add_group("current", Role::Node, 3, 0);
    world.policy.selection.force = true;
    let sim = killed(world, Op::Terminate, 1).await;
    sim.finish().await;
    assert_eq!(sim.terminated(), ["cp0-0", "current-0", "current-1", "current-2"]);
    assert_eq!(sim.world().members(group).len(), 6);
    assert_eq!(sim.plan().await.to_replace(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_forced_roll_that_a_plain_run_finished_is_forgotten_too() {
    let mut world = workers(2);
    world.policy.selection.force = true;
    let sim = killed(world, Op::Terminate, 1).await;
    sim.world().policy.selection.force = false;
    sim.finish().await;
    sim.world().policy.selection.force = true;
    assert_eq!(sim.plan().await.to_replace(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_stop_removes_our_marks_and_keeps_those_of_others() {
    let mut world = workers(3);
    world.add_balancer(NODES, 10 * SECOND);
    world.mark(world.find("nodes-1"), EXCLUDE);
    world.on(Op::Terminate, 0, then(|world| world.mark(world.find("nodes-1"), OTHER_TAINT)));
    world.on(Op::Cordon, 1, then(|world| world.mark(world.find("nodes-2"), CORDON)));
    world.add_app(app("web", 3));
    world.on(Op::Evict, 1, Mishap::Stop);
    let sim = Sim::new(world);
    let ran = sim.run().await;
    assert_eq!((ran.ended(Outcome::Stopped).replaced, ran.ended(Outcome::Stopped).remaining), (1, 2));
    assert_names(&ran.ended(Outcome::Stopped).notes.join("\n"), &["nodes-1 is detached"]);
    sim.assert_no_marks();
    pause(MINUTE).await;
    let world = sim.world();
    assert_eq!(world.vms[world.find("nodes-1")].target, Some(BackendState::Healthy));
    assert!(world.vms[world.find("nodes-2")].is_cordoned());
}

#[tokio::test(start_paused = true)]
async fn a_run_right_after_a_stop_sees_the_instance_back_in_its_target_group() {
    let mut world = workers(2);
    world.add_balancer(NODES, SECOND);
    (world.policy.min_ready, world.policy.post_drain_delay) = Default::default();
    world.on(Op::Cordon, 0, Mishap::Stop);
    world.after(40 * SECOND, |world| world.delays.cloud = 8 * SECOND);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Stopped);
    sim.finish().await;
    assert!(sim.when(Op::Deregister, "nodes-0") > sim.when(Op::Register, "nodes-0"));
}

#[tokio::test(start_paused = true)]
async fn no_at_the_prompt_stops_and_always_asks_no_more() {
    let mut world = workers(4);
    world.policy.interactive = true;
    world.faults.answers = [Answer::No, Answer::Always, Answer::No].into();
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Stopped);
    assert_eq!(sim.terminated(), ["nodes-0"]);
    assert_eq!(sim.writes(&[Op::Detach]).len(), 1);
    sim.assert_no_marks();
    sim.finish().await;
    assert_eq!(sim.world().faults.answers, [Answer::No]);
}

#[tokio::test(start_paused = true)]
async fn of_two_runs_at_once_exactly_one_acts() {
    let sim = Sim::new(workers(2));
    let (a, b) = futures::join!(sim.run(), sim.run());
    let (winner, loser) = if a.outcome() == Some(Outcome::Done) { (0, b) } else { (1, a) };
    loser.ended_naming(Outcome::Refused, &[&format!("run-{winner}")]);
    assert!(sim.world().writes.iter().all(|write| write.run == winner));
    sim.judge_finished().await;
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_lock_is_taken_over_after_30_seconds_with_the_api_up() {
    for (outage, least) in [(0, 30 * SECOND), (MINUTE, 95 * SECOND)] {
        let sim = killed(workers(2), Op::Taint, 0).await;
        sim.world().after(10 * SECOND, move |world| world.faults.api_down_until = world.now + outage);
        sim.finish().await;
        let first = sim.world().writes.iter().find(|write| write.run == 1).unwrap().at;
        assert!((least..least + 10 * SECOND).contains(&first), "{first}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_cannot_renew_its_lock_changes_nothing_and_ends_once_it_is_lost() {
    let mut world = workers(2);
    world.on(
        Op::Detach,
        0,
        then(|world| {
            world.faults.unreachable.insert(Op::PutLease);
            world.after(30 * SECOND, |world| {
                world.lease = Some(Lease {
                    resource_version: "x".into(),
                    holder: Some("rival".into()),
                    ..Lease::default()
                });
            });
            world.after(2 * MINUTE, |world| world.faults.unreachable.clear());
        }),
    );
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["lock was lost", "rival"]);
    assert_eq!(sim.writes(&[Op::Cordon, Op::Unmark]), []);
}

#[tokio::test(start_paused = true)]
async fn abort_ends_a_detached_instance_only_if_its_group_can_spare_it() {
    for spare in [true, false] {
        let mut world = workers(3);
        world.add_app(app("web", 3));
        world.groups[NODES].bad_image = !spare;
        let sim = killed(world, Op::Detach, 0).await;
        pause(2 * MINUTE).await;
        sim.world().policy.selection.abort = true;
        sim.world().select();
        let ran = sim.run().await;
        sim.assert_no_marks();
        if spare {
            ran.ended(Outcome::Done);
            assert_eq!(sim.terminated(), ["nodes-0"]);
            assert!(!sim.plan().await.has_work());
        } else {
            assert_names(
                &ran.ended(Outcome::Failed).notes.join("\n"),
                &["nodes-0 is detached", "still running"],
            );
            assert_eq!(sim.terminated(), [""; 0]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn abort_removes_the_tag_of_an_instance_that_was_never_detached() {
    let sim = killed(workers(2), Op::Tag, 0).await;
    sim.world().policy.selection.abort = true;
    sim.world().select();
    sim.finish().await;
    assert_eq!(sim.writes(&[Op::Untag]).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_run_in_the_cluster_takes_its_own_node_last_and_hands_over() {
    let mut world = workers(3);
    world.add_app(App { kind: "Job", ..app("roll", 1) });
    let pod = world.pods.last().unwrap().pod.clone();
    world.policy.own_pod = Some(OwnPod { node: pod.node.clone().unwrap(), uid: pod.uid.clone() });
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::HandedOver);
    assert_eq!(sim.terminated(), ["nodes-1", "nodes-2"]);
    assert!(sim.world().vms[1].is_cordoned());
    sim.world().policy.own_pod = None;
    assert!(sim.finish().await.ended(Outcome::Done).seconds < 30.0, "the lock was free");
}

#[tokio::test(start_paused = true)]
async fn a_roll_that_kops_abandoned_is_finished() {
    let mut world = workers(3);
    world.add_app(app("web", 3));
    world.members(NODES).into_iter().for_each(|vm| world.mark(vm, TAINT));
    let (draining, surged) = (world.find("nodes-0"), world.find("nodes-2"));
    world.mark(draining, CORDON);
    world.mark(draining, EXCLUDE);
    world.vms[surged].tagged = true;
    world.detach(surged);
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated()[0], "nodes-0");
    assert_eq!(sim.world().members(NODES).len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_failed_must_pass_before_another_node_goes() {
    let mut world = workers(3);
    (world.policy.after_replace, world.faults.failing_after_replace) = (true, 3);
    let sim = Sim::new(world);
    for _ in 0..3 {
        let ran = sim.run().await;
        ran.ended_naming(Outcome::Failed, &["after-replace hook", "nodes-0"]);
        assert_names(&ran.ended(Outcome::Failed).notes.join("\n"), &["The next run begins with it"]);
        assert_eq!((sim.terminated().len(), sim.writes(&[Op::Detach]).len()), (1, 1));
    }
    sim.finish().await;
    assert!(sim.world().lease.as_ref().unwrap().record.is_none());
}

#[tokio::test(start_paused = true)]
async fn the_hook_of_a_run_that_was_killed_is_run_by_the_next() {
    for size in [1, 2] {
        let mut world = workers(size);
        world.policy.after_replace = true;
        let sim = killed(world, Op::Terminate, 0).await;
        sim.finish().await;
        assert_eq!(sim.world().vms[1].hooks_passed, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_cleans_a_large_group_over_a_slow_link_in_seconds_and_uncordons_first() {
    let mut world = workers(100);
    world.delays.request = 80;
    world.groups[NODES].settings = limits("0", "");
    world.policy.selection.instances = (0..100).map(|n| format!("nodes-{n}")).collect();
    world.set_ready(world.find("nodes-99"), "False");
    world.on(Op::Cordon, 0, Mishap::Stop);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Stopped);
    sim.assert_no_marks();
    assert!(sim.now() < sim.when(Op::Cordon, "nodes-99") + 2 * SECOND);
    assert!(sim.writes(&[Op::Unmark])[..32].iter().any(|(_, id)| id == "nodes-99"));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_held_up_does_not_outlast_the_lock() {
    let mut world = workers(2);
    world.on(Op::Terminate, 0, Mishap::Stall(MINUTE));
    world.on(
        Op::Cordon,
        0,
        then(|world| {
            world.after(6 * SECOND, |world| _ = world.faults.unreachable.insert(Op::PutLease));
            world.after(40 * SECOND, |world| world.lease.as_mut().unwrap().holder = Some("rival".into()));
        }),
    );
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Failed);
    assert_eq!(sim.terminated(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_reading_that_was_held_up_is_made_again_and_a_link_that_is_always_slow_still_serves() {
    let mut world = workers(2);
    world.on(
        Op::Cordon,
        0,
        then(|world| {
            world.after(4 * SECOND, |world| world.on(Op::ReadCloud, 0, Mishap::Stall(30 * SECOND)));
            world.after(15 * SECOND, |world| world.reclaim(world.find("nodes-2")));
            world.delays.cache = 2 * MINUTE;
        }),
    );
    Sim::new(world).finish().await;

    let mut world = workers(2);
    world.delays.request = 1500;
    Sim::new(world).finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_abort_puts_a_half_drained_node_back_before_it_ends_a_detached_one() {
    let mut world = workers(4);
    world.groups[NODES].settings = limits("1", "1");
    world.policy.post_drain_delay = Duration::from_mins(2);
    let sim = killed(world, Op::Cordon, 1).await;
    sim.world().groups[NODES].settings = limits("", "");
    sim.world().policy.selection.abort = true;
    sim.world().select();
    sim.run().await.ended(Outcome::Done);
    assert!(sim.when(Op::Unmark, "nodes-1") < sim.when(Op::Terminate, "nodes-0"));
}

#[tokio::test(start_paused = true)]
async fn replacing_one_instance_by_name_does_not_end_the_roll_that_it_belongs_to() {
    let mut world = workers(0);
    world.add_group("current", Role::Node, 3, 0);
    world.policy.selection.force = true;
    let sim = killed(world, Op::Terminate, 1).await;
    let forced = sim.world().policy.selection.clone();
    sim.world().policy.selection =
        kops_roll::Selection { instances: ["current-1".into()].into(), ..Default::default() };
    sim.run().await.ended(Outcome::Done);
    sim.world().policy.selection = forced;
    assert_eq!(sim.plan().await.to_replace(), 1);
}
