//! Load balancers.

use std::{cell::Cell, rc::Rc};

use kops_model::cloud::BackendState;

use kops_roll::WorkloadWait;

use super::*;

/// Counts the healthy targets each second, and returns the fewest so far.
fn watch_healthy_targets(world: &mut World) -> Rc<Cell<usize>> {
    let fewest = Rc::new(Cell::new(usize::MAX));
    for second in 0..1200 {
        let fewest = fewest.clone();
        world.after(second * SECOND, move |world| {
            let healthy = world.vms.iter().filter(|vm| vm.target == Some(BackendState::Healthy)).count();
            fewest.set(fewest.get().min(healthy));
        });
    }
    fewest
}

#[tokio::test(start_paused = true)]
async fn traffic_leaves_a_node_before_its_pods_do() {
    let mut world = workers(3);
    world.add_balancer(NODES, 30 * SECOND);
    world.add_app(app("web", 3));
    world.groups[NODES].settings = limits("0", "3");
    world.policy.drain_timeout = Some(Duration::from_secs(20));
    let sim = Sim::new(world);
    sim.finish().await;
    for id in sim.terminated() {
        assert!(sim.when(Op::Evict, &id) >= sim.when(Op::Deregister, &id) + 30 * SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_control_plane_node_is_drained_while_it_is_in_its_load_balancer() {
    let mut world = World::new(0);
    world.add_control_plane(1, true);
    world.add_balancer(0, 30 * SECOND);
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.writes(&[Op::Deregister]), []);
}

#[tokio::test(start_paused = true)]
async fn a_wide_surge_stays_wide_and_takes_one_target_out_at_a_time() {
    let mut world = workers(12);
    world.add_balancer(NODES, 30 * SECOND);
    world.delays.boot = 3 * MINUTE;
    world.groups[NODES].settings = limits("100%", "");
    let fewest = watch_healthy_targets(&mut world);
    let sim = Sim::new(world);
    sim.finish().await;
    let detaches = sim.writes(&[Op::Detach]);
    assert!(detaches[11].0 < detaches[1].0 + 3 * MINUTE, "the replacements boot together: {detaches:?}");
    assert_eq!(fewest.get(), 11);
}

/// Twelve workers behind a load balancer, with `--max-surge 100% --max-draining 1`.
fn wide_surge(delay: Ms) -> World {
    let mut world = workers(12);
    world.add_balancer(NODES, delay);
    world.add_app(app("web", 12));
    (world.groups[NODES].settings, world.policy.max_draining) = (limits("100%", ""), Some(1));
    world
}

fn healthy_old_targets(world: &World) -> usize {
    world.vms.iter().filter(|vm| vm.due && vm.target == Some(BackendState::Healthy)).count()
}

#[tokio::test(start_paused = true)]
async fn a_wide_surge_waits_for_two_deregistration_delays_and_evicts_each_pod_once() {
    let mut took = Vec::new();
    for delay in [SECOND, 5 * MINUTE] {
        let mut world = wide_surge(delay);
        let fewest = watch_healthy_targets(&mut world);
        let sim = Sim::new(world);
        sim.finish().await;
        assert_eq!((fewest.get(), sim.writes(&[Op::Evict]).len()), (11, 12));
        assert!(sim.writes(&[Op::Deregister])[0].0 >= sim.terminations()[0].0, "the first drain comes first");
        took.push(sim.terminations()[11].0);
    }
    assert!(took[1] <= took[0] + 10 * MINUTE, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn no_old_node_leaves_early_before_the_first_drain_even_if_no_workload_is_awaited() {
    let mut world = wide_surge(5 * MINUTE);
    world.policy.wait_for_workloads = WorkloadWait::None;
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.writes(&[Op::Deregister])[0].0 >= sim.terminations()[0].0);
}

fn fail_new_targets(world: &mut World) {
    for vm in world.vms.iter_mut().filter(|vm| !vm.due) {
        (vm.target, vm.defect) = (Some(BackendState::Unhealthy), Some(Defect::FailsHealthCheck));
    }
}

#[tokio::test(start_paused = true)]
async fn old_nodes_that_left_early_come_back_when_their_replacements_fail_the_health_check() {
    let mut world = wide_surge(5 * MINUTE);
    world.after(8 * MINUTE, |world| {
        assert_eq!(healthy_old_targets(world), 0);
        fail_new_targets(world);
    });
    let back = Rc::new(Cell::new(0));
    let count = back.clone();
    world.after(9 * MINUTE, move |world| count.set(healthy_old_targets(world)));
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Failed);
    let cordons = sim.writes(&[Op::Cordon]);
    assert!(cordons.iter().all(|(at, _)| *at < 8 * MINUTE), "{cordons:?}");
    assert_eq!(back.get(), 12 - cordons.len(), "all whose drains had not begun");
}

#[tokio::test(start_paused = true)]
async fn old_nodes_that_cannot_be_put_back_are_kept_while_their_load_balancer_is_short() {
    let mut world = wide_surge(5 * MINUTE);
    world.after(8 * MINUTE, |world| {
        fail_new_targets(world);
        world.faults.denied.insert(Op::Register);
    });
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["target group nodes", "more healthy targets"]);
    assert!(sim.writes(&[Op::Cordon]).iter().all(|(at, _)| *at < 8 * MINUTE));
}

#[tokio::test(start_paused = true)]
async fn a_rerun_with_any_surge_puts_back_the_old_nodes_that_a_killed_run_took_out() {
    let mut world = wide_surge(5 * MINUTE);
    world.on(Op::Deregister, 6, Mishap::CrashAfter);
    let sim = Sim::new(world);
    assert!(matches!(sim.run().await.end, End::Killed));
    let back = Rc::new(Cell::new(0));
    {
        let (mut world, count) = (sim.world(), back.clone());
        fail_new_targets(&mut world);
        world.groups[NODES].settings = limits("1", "");
        world.after(2 * MINUTE, move |world| count.set(healthy_old_targets(world)));
    }
    sim.run().await.ended(Outcome::Failed);
    assert_eq!((back.get(), sim.writes(&[Op::Cordon]).len()), (10, 2));
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_dead_node_does_not_count_as_the_test_of_the_new_ones() {
    let mut world = wide_surge(5 * MINUTE);
    world.silence(world.find("nodes-0"));
    world.set_ready(world.find("nodes-0"), "Unknown");
    let sim = Sim::new(world);
    sim.finish().await;
    let (first_live_one_gone, deregistrations) = (sim.terminations()[1].0, sim.writes(&[Op::Deregister]));
    assert!(
        deregistrations.iter().filter(|(at, _)| *at < first_live_one_gone).count() <= 2,
        "{deregistrations:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_stop_puts_back_the_old_nodes_that_left_early() {
    let mut world = wide_surge(5 * MINUTE);
    world.on(Op::Deregister, 6, Mishap::Stop);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Stopped);
    pause(MINUTE).await;
    assert_eq!((sim.writes(&[Op::Cordon]).len(), healthy_old_targets(&sim.world())), (2, 11));
}

#[tokio::test(start_paused = true)]
async fn without_the_right_to_register_a_wide_surge_waits_for_its_replacements() {
    let mut world = workers(4);
    world.add_balancer(NODES, 30 * SECOND);
    world.groups[NODES].settings = limits("100%", "");
    world.faults.denied.insert(Op::Register);
    let fewest = watch_healthy_targets(&mut world);
    let sim = Sim::new(world);
    assert_names(sim.finish().await.warnings()[0], &["Register", "the surge waits"]);
    assert_eq!(fewest.get(), 3);
}

#[tokio::test(start_paused = true)]
async fn new_nodes_that_fail_the_health_check_cost_one_target_however_often_the_roll_is_run() {
    let mut world = workers(4);
    world.add_balancer(NODES, 10 * SECOND);
    world.groups[NODES].defect = Some(Defect::FailsHealthCheck);
    let sim = Sim::new(world);
    for _ in 0..3 {
        sim.run()
            .await
            .ended_naming(Outcome::Failed, &["target group nodes", "--ignore-blocker last-target"]);
    }
    assert_eq!(sim.terminated(), ["nodes-0"]);
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_that_only_some_nodes_serve_does_not_need_the_others() {
    let mut world = workers(4);
    world.add_balancer(NODES, 10 * SECOND);
    for name in ["nodes-0", "nodes-1"] {
        let idle = world.find(name);
        (world.vms[idle].target, world.vms[idle].defect) =
            (Some(BackendState::Unhealthy), Some(Defect::FailsHealthCheck));
    }
    let sim = Sim::new(world);
    assert!(
        sim.finish().await.ended(Outcome::Done).seconds < 300.0,
        "no replacement waited for the balancer"
    );
}

#[tokio::test(start_paused = true)]
async fn a_stop_just_after_a_detach_leaves_the_instance_registered_on_every_port() {
    let mut world = workers(3);
    world.add_balancer(NODES, 30 * SECOND);
    world.vms[1].ports = vec![80, 8443];
    world.on(Op::Detach, 0, Mishap::Stop);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Stopped);
    pause(2 * MINUTE).await;
    let world = sim.world();
    assert_eq!(
        (world.vms[1].target, &world.vms[1].ports[..]),
        (Some(BackendState::Healthy), &[80, 8443][..])
    );
}

#[tokio::test(start_paused = true)]
async fn a_deregistration_that_comes_too_late_for_the_cleanup_gets_its_command_printed() {
    let mut world = workers(3);
    world.add_balancer(NODES, 30 * SECOND);
    world.delays.detach = MINUTE;
    world.on(Op::Detach, 0, Mishap::Stop);
    let ran = Sim::new(world).run().await;
    assert_names(&ran.ended(Outcome::Stopped).notes.join("\n"), &["register-targets", "Id=nodes-0,Port=80"]);
}

#[tokio::test(start_paused = true)]
async fn a_lone_target_is_a_blocker() {
    let mut world = workers(1);
    world.add_balancer(NODES, 30 * SECOND);
    Sim::new(world).run().await.ended_naming(Outcome::Refused, &["last-target", "nodes-0"]);
}

#[tokio::test(start_paused = true)]
async fn a_target_that_never_leaves_ends_the_run_and_is_put_back() {
    let mut world = workers(2);
    world.add_balancer(NODES, 600 * MINUTE);
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["target group nodes"]);
    pause(MINUTE).await;
    let world = sim.world();
    assert_eq!(world.vms[world.find("nodes-0")].target, Some(BackendState::Healthy));
}

#[tokio::test(start_paused = true)]
async fn without_fail_on_drain_error_a_denied_deregistration_does_not_skip_the_evictions() {
    let mut world = workers(2);
    world.add_balancer(NODES, 30 * SECOND);
    world.add_app(app("web", 2));
    world.groups[NODES].settings = limits("0", "");
    world.faults.denied.insert(Op::Deregister);
    world.policy.fail_on_drain_error = false;
    let sim = Sim::new(world);
    assert_names(sim.finish().await.warnings()[0], &["Deregister"]);
    assert!(sim.terminations().iter().all(|(at, id)| sim.when(Op::Evict, id) < *at));
}

#[tokio::test(start_paused = true)]
async fn the_cleanup_does_not_register_an_instance_that_someone_else_took_out() {
    let mut world = workers(3);
    world.add_balancer(NODES, 10 * SECOND);
    (world.vms[1].target, world.vms[1].lost_at) = (None, Some(0));
    world.on(Op::Cordon, 0, Mishap::Stop);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Stopped);
    assert_eq!((sim.when(Op::Cordon, "nodes-0") > 0, sim.writes(&[Op::Register])), (true, vec![]));
}
