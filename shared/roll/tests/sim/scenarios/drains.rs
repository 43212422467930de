//! Pods, budgets and volumes.

use kops_roll::{WorkloadWait, plan::BlockerKind};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_dead_node_is_replaced_well_before_the_drain_timeout() {
    let mut world = workers(2);
    world.add_app(app("web", 4));
    world.silence(world.find("nodes-1"));
    world.set_ready(world.find("nodes-1"), "Unknown");
    let sim = Sim::new(world);
    sim.finish().await;
    let (at, first) = sim.terminations().remove(0);
    assert!(first == "nodes-1" && (5 * MINUTE..6 * MINUTE).contains(&at), "{first} at {at}");
}

/// One worker is dead, and holds one of the two pods of a critical app that takes 3 minutes to start.
fn dead_node_with_critical_pod(broken: bool) -> Sim {
    let mut world = workers(2);
    world.add_app(App { critical: true, start: 3 * MINUTE, broken, ..app("dns", 2) });
    world.silence(world.find("nodes-1"));
    world.set_ready(world.find("nodes-1"), "Unknown");
    world.policy.selection.instances = ["nodes-1".into()].into();
    world.policy.dead_after = std::time::Duration::from_secs(20);
    Sim::new(world)
}

#[tokio::test(start_paused = true)]
async fn a_roll_ends_only_once_a_dead_nodes_critical_pod_has_a_ready_successor() {
    let sim = dead_node_with_critical_pod(false);
    assert_eq!(sim.run().await.outcome(), Some(Outcome::Done));
    assert_eq!(sim.world().healthy(0), 2);
    // The dead node itself did not wait for it.
    assert!(sim.terminations()[0].0 + 2 * MINUTE < sim.now());
}

#[tokio::test(start_paused = true)]
async fn a_critical_pod_that_failed_before_its_node_died_does_not_hold_up_the_end() {
    let sim = dead_node_with_critical_pod(true);
    assert_eq!(sim.run().await.outcome(), Some(Outcome::Done));
    assert!(sim.now() < sim.terminations()[0].0 + MINUTE);
}

#[tokio::test(start_paused = true)]
async fn a_budget_that_can_never_allow_an_eviction_blocks_and_its_pod_survives() {
    let mut world = workers(2);
    world.add_app(App { budgets: vec![1], ..app("solo", 1) });
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Refused, &["default/solo-budget-0", "pod default/solo-"]);
    sim.world().policy.ignored.insert(BlockerKind::Budget);
    sim.run().await.ended_naming(Outcome::Failed, &["waited 15m", "default/solo-budget-0"]);
    assert_eq!(sim.world().apps[0].fewest_ready, 1);
    sim.assert_no_marks();
}

#[tokio::test(start_paused = true)]
async fn a_pod_under_two_budgets_is_no_passing_fault() {
    let mut world = workers(2);
    world.add_app(App { budgets: vec![0, 0], ..app("web", 1) });
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Refused, &["web-budget-0", "web-budget-1"]);
    sim.world().policy.ignored.insert(BlockerKind::TwoBudgets);
    sim.run().await.ended_naming(Outcome::Failed, &["more than one budget"]);
    assert_eq!(sim.writes(&[Op::Evict]).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn waiting_for_ready_keeps_a_replica_of_an_app_without_a_budget() {
    for (wait, nodes, fewest) in
        [(WorkloadWait::Ready, 2, 1), (WorkloadWait::Ready, 1, 1), (WorkloadWait::None, 2, 0)]
    {
        let mut world = workers(nodes);
        world.add_app(App { start: 3 * MINUTE, ..app("slow", 2) });
        world.groups[NODES].settings = limits("2", "");
        world.policy.wait_for_workloads = wait;
        let sim = Sim::new(world);
        sim.finish().await;
        assert_eq!(sim.world().apps[0].fewest_ready, fewest, "{wait:?} on {nodes}");
    }
}

#[tokio::test(start_paused = true)]
async fn pods_that_stay_pending_stop_the_roll_with_the_schedulers_reason() {
    // Without a surge only the termination can make room, so that node goes.
    for (surge, lost) in [("1", 0), ("0", 1)] {
        let mut world = workers(3);
        world.add_app(app("web", 3));
        world.groups[NODES].slots = 0;
        world.groups[NODES].settings = limits(surge, "");
        let sim = Sim::new(world);
        sim.run().await.ended_naming(Outcome::Failed, &["default/web", "Insufficient cpu"]);
        assert_eq!(sim.terminated().len(), lost);
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_outlives_its_volumes_but_not_for_ever() {
    for (detach, waited) in [(20 * SECOND, 22 * SECOND), (60 * MINUTE, 127 * SECOND)] {
        let mut world = workers(1);
        world.add_app(App { kind: "StatefulSet", volume: Some(detach), ..app("db", 1) });
        let sim = Sim::new(world);
        sim.finish().await;
        let took = sim.when(Op::Terminate, "nodes-0") - sim.when(Op::Evict, "nodes-0");
        assert!((waited..waited + 5 * SECOND).contains(&took), "{took}");
    }
}

#[tokio::test(start_paused = true)]
async fn critical_pods_leave_last() {
    let mut world = workers(1);
    world.add_app(App { critical: true, ..app("dns", 1) });
    world.add_app(App { stop: 30 * SECOND, ..app("web", 1) });
    let sim = Sim::new(world);
    sim.finish().await;
    let evictions = sim.writes(&[Op::Evict]);
    assert!(evictions[1].0 >= evictions[0].0 + 30 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_broken_critical_deployment_elsewhere_blocks_nothing() {
    let mut world = workers(2);
    let other = world.add_group("other", Role::Node, 1, 0);
    world.groups[other].slots = 0;
    world.add_app(App { critical: true, group: Some(other), ..App::new("metrics", 1) });
    Sim::new(world).finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_critical_deployment_that_breaks_during_the_roll_stops_it_though_it_was_not_moved() {
    let mut world = workers(2);
    let other = world.add_group("other", Role::Node, 1, 0);
    let add_on = App { critical: true, broken: true, group: Some(other), ..App::new("add-on", 1) };
    world.on(Op::Terminate, 0, then(|world| _ = world.add_app(add_on)));
    world.policy.wait_for_workloads = WorkloadWait::None;
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["critical Deployment default/add-on"]);
    assert_eq!(sim.terminated(), ["nodes-0"]);
}

#[tokio::test(start_paused = true)]
async fn the_last_ready_pod_of_a_critical_workload_that_is_unwell_stays() {
    let mut world = workers(2);
    world.add_app(App { critical: true, ..app("dns", 2) });
    let on_second = world.pods.iter_mut().find(|pod| pod.app.is_some() && pod.vm == Some(2)).unwrap();
    std::sync::Arc::make_mut(&mut on_second.pod).ready = false;
    world.vms[2].defect = Some(Defect::PodsHang);
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated(), ["nodes-1", "nodes-0"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_tolerates_the_cordon_is_evicted_once() {
    let mut world = workers(1);
    world.add_app(App { tolerates_cordon: true, kind: "StatefulSet", ..app("clingy", 1) });
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.writes(&[Op::Evict]).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_names_its_node_is_evicted_once_and_not_awaited_afterwards() {
    let mut world = workers(2);
    let pinned_to = Some(world.find("nodes-0"));
    world.add_app(App { pinned_to, critical: true, ..app("pinned", 1) });
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.writes(&[Op::Evict]).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn pods_that_came_back_do_not_end_with_their_node_against_a_budget_seen_or_unseen() {
    for hidden in [false, true] {
        let mut world = workers(2);
        let pinned_to = Some(world.find("nodes-0"));
        world.add_app(App { pinned_to, budgets: vec![1], ..app("pair", 2) });
        world.budgets_hidden = hidden;
        let sim = Sim::new(world);
        sim.run()
            .await
            .ended_naming(Outcome::Failed, &["default/pair-", "came back", "--fail-on-drain-error=false"]);
        assert_eq!((sim.terminated().len(), sim.writes(&[Op::Evict]).len() < 9), (0, true));
        assert_eq!(sim.world().apps[0].evicted_from.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn without_the_right_to_list_budgets_a_dry_run_decides_about_a_pod_that_came_back() {
    for (least, outcome) in [(0, Outcome::Done), (1, Outcome::Failed)] {
        let mut world = workers(1);
        let pinned_to = Some(world.find("nodes-0"));
        world.add_app(App { pinned_to, ..app("pinned", 1) });
        world.budgets_hidden = true;
        world.on(Op::Evict, 0, then(move |world| world.apps[0].budgets.push(least)));
        Sim::new(world).run().await.ended(outcome);
    }
}

#[tokio::test(start_paused = true)]
async fn a_webhook_that_refuses_for_now_is_asked_at_a_slow_pace_and_named() {
    let mut world = workers(1);
    world.add_app(App { webhook_delay: 5 * MINUTE, budgets: vec![0], ..app("kafka", 1) });
    let sim = Sim::new(world);
    let ran = sim.finish().await;
    assert!(sim.writes(&[Op::Evict]).len() < 70, "{}", sim.writes(&[Op::Evict]).len());
    assert!(ran.events.iter().any(|(_, event)| format!("{event:?}").contains("admission webhook")));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_not_ready_and_stops_no_pods_ends_the_run_with_a_way_out_that_works() {
    let mut world = workers(2);
    world.add_app(App { stop: 600 * MINUTE, ..app("web", 1) });
    world.set_ready(world.find("nodes-0"), "False");
    let sim = Sim::new(world);
    let way_out = "--instance nodes-0 --fail-on-drain-error=false --drain-timeout 1m";
    sim.run().await.ended_naming(Outcome::Failed, &["not ready", way_out]);
    {
        let policy = &mut sim.world().policy;
        policy.selection.instances.insert("nodes-0".into());
        (policy.fail_on_drain_error, policy.drain_timeout) = (false, Some(Duration::from_mins(1)));
    }
    sim.run().await.ended(Outcome::Done);
    assert_eq!(sim.terminated(), ["nodes-0"]);
}

#[tokio::test(start_paused = true)]
async fn no_drain_times_out_while_a_hook_or_an_outage_holds_the_roll() {
    for outage in [false, true] {
        let mut world = workers(1);
        let other = world.add_group("other", Role::Node, 1, 1);
        world.add_app(App { stop: 8 * SECOND, ..app("web", 1) });
        world.add_app(App { critical: true, ..app("dns", 1) });
        world.add_app(App { group: Some(other), ..App::new("db", 1) });
        let policy = &mut world.policy;
        (policy.max_parallel_groups, policy.max_draining) = (2, Some(2));
        (policy.drain_timeout, policy.before_drain) = (Some(Duration::from_secs(15)), !outage);
        world.faults.hook_time = Some(16 * SECOND);
        if outage {
            world.on(
                Op::Evict,
                0,
                then(|world| world.after(SECOND, |world| world.faults.api_down_until = world.now + MINUTE)),
            );
        }
        Sim::new(world).finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_is_given_up_still_evicts_the_pods_whose_turn_had_not_come() {
    let mut world = workers(1);
    world.add_app(App { budgets: vec![1], ..app("solo", 1) });
    world.add_app(App { critical: true, ..app("dns", 1) });
    world.policy.fail_on_drain_error = false;
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.world().apps[1].evicted_from.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_the_cache_does_not_show_yet_is_still_evicted() {
    let mut world = workers(1);
    world.on(
        Op::Cordon,
        0,
        then(|world| {
            world.delays.cache = 2 * MINUTE;
            world.add_app(App { tolerates_cordon: true, ..app("late", 1) });
        }),
    );
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.when(Op::Evict, "nodes-0") < sim.when(Op::Terminate, "nodes-0"));
}

#[tokio::test(start_paused = true)]
async fn failing_evictions_are_tried_again() {
    let mut world = workers(2);
    world.add_app(app("web", 2));
    world.faults.unreachable.insert(Op::Evict);
    world.after(3 * MINUTE, |world| world.faults.unreachable.clear());
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.terminations()[0].0 > 3 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn without_fail_on_drain_error_a_stuck_pod_dies_after_the_timeout() {
    let mut world = workers(1);
    world.add_app(App { budgets: vec![1], ..app("solo", 1) });
    world.policy.fail_on_drain_error = false;
    let sim = Sim::new(world);
    assert_names(sim.finish().await.warnings()[0], &["solo-budget-0", "going on"]);
    assert!(sim.terminations()[0].0 > 15 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_dies_during_a_drain_is_replaced_so_that_their_budget_opens() {
    let mut world = workers(2);
    world.add_app(App { kind: "StatefulSet", budgets: vec![1], ..app("db", 2) });
    world.on(
        Op::Cordon,
        0,
        then(|world| {
            world.vms[2].lost_at = Some(world.now);
            world.silence(2);
            world.set_ready(2, "Unknown");
        }),
    );
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated(), ["nodes-1", "nodes-0"]);
}
