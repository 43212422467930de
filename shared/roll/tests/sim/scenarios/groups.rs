//! Capacity, surges and the cloud.

use super::*;
use crate::kube::{NETWORK_START, NO_SCALE_DOWN, bears};

#[tokio::test(start_paused = true)]
async fn a_plain_roll_has_no_dead_time() {
    let mut world = workers(4);
    world.add_app(app("web", 8));
    let floor = world.delays.boot + NETWORK_START + 10 * SECOND + world.apps[0].stop + 5 * SECOND;
    let sim = Sim::new(world);
    sim.finish().await;
    let ends = sim.terminations();
    assert_eq!(ends.len(), 4);
    for pair in ends.windows(2) {
        assert!((floor..=floor + SECOND).contains(&(pair[1].0 - pair[0].0)), "{ends:?} against {floor}");
    }
}

#[tokio::test(start_paused = true)]
async fn nodes_that_come_and_go_do_not_hold_the_roll_up() {
    let mut world = workers(4);
    world.groups[NODES].settings = limits("0", "2");
    for n in 0..20 {
        world.after(n * 25 * SECOND, move |world| world.resize(NODES, 5 - n as usize % 2));
    }
    let sim = Sim::new(world);
    assert!(sim.finish().await.ended(Outcome::Done).seconds < 500.0, "it waited for the churn to end");
}

#[tokio::test(start_paused = true)]
async fn an_unready_node_in_another_group_is_only_a_warning() {
    let mut world = workers(2);
    world.add_group("other", Role::Node, 2, 0);
    world.set_ready(world.find("other-0"), "False");
    let sim = Sim::new(world);
    assert!(sim.plan().await.warnings.iter().any(|w| w.kind == "unready" && w.name == "other-0"));
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_never_joined_goes_first_and_the_healthy_await_its_replacement() {
    let mut world = workers(3);
    world.delete_node(world.find("nodes-2"));
    let sim = Sim::new(world);
    sim.finish().await;
    let (at, first) = sim.terminations().remove(0);
    assert_eq!(first, "nodes-2");
    assert!(sim.writes(&[Op::Tag, Op::Cordon])[0].0 > at + 40 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn an_unready_outdated_node_goes_first_and_is_drained() {
    let mut world = workers(3);
    world.add_app(app("web", 3));
    world.set_ready(world.find("nodes-1"), "False");
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated()[0], "nodes-1");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_registers_after_the_plan_is_drained() {
    let mut world = workers(2);
    let late = world.find("nodes-0");
    world.delete_node(late);
    world.vms[late].launched = 0;
    world.after(MINUTE, move |world| world.join(late, false));
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.when(Op::Cordon, "nodes-0") > MINUTE);
}

#[tokio::test(start_paused = true)]
async fn a_bad_image_costs_one_instance_at_most_and_shows_its_console() {
    for (surge, unavailable, lost) in [("0", "3", 1), ("3", "0", 0), ("2", "2", 1)] {
        let mut world = workers(5);
        world.groups[NODES].settings = limits(surge, unavailable);
        world.groups[NODES].bad_image = true;
        world.delays.cloud = 8 * SECOND;
        let sim = Sim::new(world);
        sim.run().await.ended_naming(Outcome::Failed, &["nodes-5", "has not joined", "checksum mismatch"]);
        assert!(sim.terminated().len() <= lost);
        assert_eq!(sim.world().members(NODES).len(), 6, "only one new instance is tried");
        sim.assert_no_marks();
    }
}

#[tokio::test(start_paused = true)]
async fn a_launch_that_fails_is_explained_and_names_a_hook_that_holds_the_old_instance() {
    let mut world = workers(2);
    world.groups[NODES].settings = limits("0", "1");
    world.groups[NODES].hook = 60 * MINUTE;
    world.groups[NODES].launch_error = Some("InsufficientInstanceCapacity");
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["save-logs", "nodes-0", "InsufficientInstanceCapacity"]);
    assert_eq!(sim.terminated(), ["nodes-0"]);
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_a_hook_holds_is_no_capacity_and_is_terminated_once() {
    let mut world = workers(3);
    world.groups[NODES].settings = limits("0", "1");
    world.groups[NODES].hook = 60 * MINUTE;
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(!sim.plan().await.has_work());
    assert_eq!(sim.terminated(), ["nodes-0", "nodes-1", "nodes-2"]);
}

#[tokio::test(start_paused = true)]
async fn parallel_groups_overlap_after_the_control_plane() {
    let mut world = World::new(0);
    world.add_control_plane(3, true);
    for name in ["a", "b", "c"] {
        world.add_group(name, Role::Node, 6, 6);
    }
    world.add_app(App { budgets: vec![17], ..App::new("web", 18) });
    world.policy.max_parallel_groups = 3;
    world.policy.overrides = limits("2", "");
    let sim = Sim::new(world);
    sim.finish().await;
    let order = sim.terminated();
    assert_eq!(order[..3], ["cp0-0", "cp1-0", "cp2-0"]);
    let first_worker_gone = sim.terminations()[3].0;
    assert!(["a-0", "b-0", "c-0"].iter().all(|id| sim.when(Op::Detach, id) < first_worker_gone));
    assert_eq!(sim.world().apps[0].fewest_ready, 17);
}

#[tokio::test(start_paused = true)]
async fn the_plan_gives_each_reason_and_none_is_left_after_the_roll() {
    let mut world = workers(0);
    let group = world.add_group("mixed", Role::Node, 5, 1);
    world.annotate(world.find("mixed-1"));
    let detached = world.find("mixed-2");
    (world.vms[detached].tagged, world.vms[detached].lifecycle) = (true, None);
    world.groups[group].target = 4;
    let sim = Sim::new(world);
    let json = serde_json::to_value(sim.plan().await).unwrap();
    let mixed = &json["groups"][1]["instances"];
    assert_eq!((&mixed[0]["id"], &mixed[0]["node"]), (&"mixed-0".into(), &"mixed-0".into()));
    for (n, reason) in ["version 1, now 2", "needs-update", "detached"].into_iter().enumerate() {
        assert_names(mixed[n]["reasons"][0].as_str().unwrap(), &[reason]);
    }
    assert_eq!(mixed[3]["needsUpdate"], false);
    assert!(sim.world().writes.is_empty() && sim.world().lease.is_none(), "a plan changes nothing");
    sim.finish().await;
    assert!(sim.plan().await.instances().all(|instance| !instance.needs_update));
}

#[tokio::test(start_paused = true)]
async fn a_denied_call_stops_the_roll_in_every_group() {
    for op in [Op::Deregister, Op::Detach, Op::Evict, Op::Terminate] {
        let mut world = workers(2);
        world.add_balancer(NODES, 10 * SECOND);
        world.add_app(app("web", 2));
        world.groups[NODES].settings = limits(if op == Op::Deregister { "0" } else { "1" }, "");
        world.add_group("second", Role::Node, 2, 2);
        world.faults.denied.insert(op);
        let sim = Sim::new(world);
        sim.run().await.ended_naming(Outcome::Failed, &[&format!("{op:?}")]);
        assert_eq!(sim.terminated(), [""; 0]);
        sim.assert_no_marks();
        let world = sim.world();
        assert!(world.writes.iter().all(|write| world.vms[write.vm].group == NODES));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_may_not_terminate_is_passed_over() {
    let mut world = workers(2);
    world.groups[NODES].settings = limits("0", "");
    world.faults.denied.insert(Op::TerminateInPool);
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.writes(&[Op::Terminate]).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn surge_nodes_outlive_an_autoscaler_and_its_new_size_is_kept() {
    let mut world = workers(3);
    world.add_app(app("web", 3));
    world.on(Op::Terminate, 0, then(|world| world.resize(NODES, 5)));
    for n in 0..100 {
        world.after(n * 5 * SECOND, |world| {
            let rolling = world.vms.iter().any(|vm| vm.due && vm.is_alive());
            let mut settled =
                world.vms.iter().filter(|vm| vm.launched > 0 && world.now - vm.launched > 35 * SECOND);
            let exposed = settled.any(|vm| !bears(vm.node.as_ref().unwrap(), NO_SCALE_DOWN));
            assert!(!(rolling && exposed), "an autoscaler could remove an empty new node");
        });
    }
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.world().groups[NODES].target, 5);
}

#[tokio::test(start_paused = true)]
async fn a_suspended_launch_or_a_refresh_is_refused_before_any_change() {
    let mut world = workers(2);
    world.groups[NODES].suspended.insert("Launch".into());
    world.groups[NODES].refreshing = true;
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Refused, &["process Launch", "instance refresh r-1"]);
    assert!(sim.world().writes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn protected_instances_are_named_and_replaced() {
    let mut world = workers(2);
    world.vms.iter_mut().for_each(|vm| vm.protected = true);
    let sim = Sim::new(world);
    assert_eq!(sim.plan().await.warnings.iter().filter(|warning| warning.kind == "protected").count(), 2);
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_vanishes_counts_as_done_once_it_is_replaced() {
    let mut world = workers(1);
    world.after(SECOND, |world| world.reclaim(world.find("nodes-0")));
    let sim = Sim::new(world);
    assert_eq!(sim.run().await.ended(Outcome::Done).replaced, 1);
    assert_eq!(sim.terminated(), [""; 0]);
    let world = sim.world();
    assert!(world.vms[world.find("nodes-1")].is_ready());
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_is_lost_is_awaited_afresh() {
    let mut world = workers(2);
    world.after(35 * SECOND, |world| world.reclaim(world.find("nodes-2")));
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.when(Op::Cordon, "nodes-0") > sim.when(Op::DisableScaleDown, "nodes-3"));
}

#[tokio::test(start_paused = true)]
async fn a_detach_that_meets_an_instance_on_its_way_out_is_no_failure() {
    let mut world = workers(2);
    world.on(
        Op::Tag,
        0,
        then(|world| {
            world.delays.cloud = 8 * SECOND;
            world.terminate_in_pool(world.find("nodes-0"));
        }),
    );
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated(), ["nodes-1"]);
}

#[tokio::test(start_paused = true)]
async fn warm_and_standby_instances_are_no_capacity() {
    let mut world = workers(3);
    world.add_warm_pool(NODES, 1);
    world.add_warm_pool(NODES, 2);
    let standby = world.find("nodes-2");
    world.vms[standby].lifecycle = Some("Standby");
    world.groups[NODES].target = 2;
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(
        sim.terminated()[..2],
        ["nodes-3", "nodes-2"],
        "the outdated warm one, then the one set aside"
    );
}

#[tokio::test(start_paused = true)]
async fn a_karpenter_group_waits_for_room_and_takes_no_surge() {
    let mut world = workers(3);
    world.hand_to_karpenter(NODES);
    world.groups[NODES].settings = limits("2", "");
    world.groups[NODES].slots = 1;
    world.add_app(app("web", 3));
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.world().apps[0].fewest_ready, 2);
}
