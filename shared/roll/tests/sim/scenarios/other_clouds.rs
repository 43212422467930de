//! What is particular to clouds that grow their pools, reuse names, or refill only on request.

use kops_roll::Selection;

use super::*;
use crate::cloud::CloudKind;

fn workers_on(cloud: CloudKind, size: usize) -> World {
    let mut world = workers(size);
    world.cloud = cloud;
    world.add_app(app("web", size));
    world
}

fn running(sim: &Sim) -> usize {
    sim.world().vms.iter().filter(|vm| vm.group == NODES && vm.runs()).count()
}

fn abort() -> Selection {
    Selection { abort: true, ..Selection::default() }
}

#[tokio::test(start_paused = true)]
async fn an_instance_is_recreated_in_place_only_after_its_node_is_deleted() {
    let sim = Sim::new(workers_on(CloudKind::Grows, 2));
    sim.finish().await;
    assert!(sim.writes(&[Op::Detach]).is_empty(), "the default surge is 0, as in kOps");
    for id in ["nodes-0", "nodes-1"] {
        assert!(sim.when(Op::DeleteNode, id) < sim.when(Op::Terminate, id));
    }
    let names: Vec<_> = sim.world().nodes().iter().map(|node| node.name.to_string()).collect();
    assert_eq!(names, ["cp0-0", "nodes-0", "nodes-1"]);
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_a_killed_run_has_grown_is_shrunk_by_a_rerun_or_an_abort() {
    for selection in [Selection::default(), abort()] {
        let mut world = workers_on(CloudKind::Grows, 2);
        world.groups[NODES].settings = limits("1", "0");
        world.on(Op::Detach, 0, Mishap::CrashAfter);
        let sim = Sim::new(world);
        assert!(matches!(sim.run().await.end, End::Killed));
        pause(3 * MINUTE).await;
        assert_eq!(running(&sim), 3);
        sim.world().policy.selection = selection;
        sim.world().select();
        sim.finish().await;
        assert_eq!(running(&sim), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rerun_does_not_take_the_replacement_for_the_node_that_was_named() {
    let mut world = workers_on(CloudKind::Grows, 2);
    world.policy.selection.instances = ["nodes-0".into()].into();
    world.on(Op::Terminate, 0, Mishap::CrashAfter);
    let sim = Sim::new(world);
    sim.run().await;
    pause(3 * MINUTE).await;
    let warning =
        sim.plan().await.warnings.into_iter().find(|warning| warning.kind == "name-reused").unwrap();
    assert_names(&warning.message, &["--instance nodes-2"]);
    sim.finish().await;
    assert_eq!(sim.terminated(), ["nodes-0"]);
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_has_lost_its_node_to_a_killed_run_is_replaced_though_nothing_else_selects_it() {
    for selection in [Selection::default(), abort()] {
        let mut world = workers_on(CloudKind::Grows, 2);
        world.vms.iter_mut().for_each(|vm| vm.version = crate::world::CURRENT);
        world.annotate(1);
        world.on(Op::DeleteNode, 0, Mishap::CrashAfter);
        let sim = Sim::new(world);
        sim.run().await;
        sim.world().policy.selection = selection;
        sim.finish().await;
        assert_eq!(sim.terminated(), ["nodes-0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_the_cloud_recreates_during_its_drain_is_uncordoned_and_stays() {
    for is_killed in [false, true] {
        let mut world = workers_on(CloudKind::Grows, 2);
        world.on(Op::Cordon, 0, then(|world| world.reclaim(1)));
        if is_killed {
            world.on(Op::Evict, 0, Mishap::CrashDuring);
        }
        let sim = Sim::new(world);
        if is_killed {
            sim.run().await;
            pause(3 * MINUTE).await;
        }
        sim.finish().await;
        assert_eq!(sim.terminated(), ["nodes-1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_that_a_killed_run_left_short_is_refilled_before_anything_else() {
    for selection in [Selection::default(), abort()] {
        let mut world = workers_on(CloudKind::RefillsOnRequest, 2);
        world.on(Op::Terminate, 0, Mishap::CrashAfter);
        let sim = Sim::new(world);
        sim.run().await;
        pause(3 * MINUTE).await;
        assert_eq!(running(&sim), 1);
        sim.world().policy.selection = selection;
        sim.world().select();
        sim.finish().await;
        assert_eq!(running(&sim), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn the_only_control_plane_node_is_refilled_although_the_api_went_with_it() {
    for is_killed in [false, true] {
        let mut world = World::new(0);
        world.cloud = CloudKind::RefillsOnRequest;
        world.add_control_plane(1, true);
        if is_killed {
            world.on(Op::Terminate, 0, Mishap::CrashAfter);
        }
        let sim = Sim::new(world);
        if is_killed {
            sim.run().await;
            sim.world().policy.cloud_only = true;
        }
        sim.finish().await;
        assert!(sim.world().api_is_up());
    }
}

#[tokio::test(start_paused = true)]
async fn a_surge_that_the_cloud_does_not_have_is_listed_as_skipped() {
    let mut world = workers_on(CloudKind::RefillsOnRequest, 3);
    world.groups[NODES].settings = limits("2", "");
    let plan = Sim::new(world).plan().await;
    assert_eq!(plan.skipped.iter().map(|it| &*it.check).collect::<Vec<_>>(), ["surge"]);
    assert_eq!(plan.shape.most_draining, 1);
}

#[tokio::test(start_paused = true)]
async fn with_cloudonly_an_interval_counts_from_the_refill_and_the_last_refill_is_not_forgotten() {
    for interval in [1, 90] {
        let mut world = workers_on(CloudKind::RefillsOnRequest, 3);
        world.delays.cloud = 6 * SECOND;
        (world.policy.cloud_only, world.policy.node_interval) = (true, Some(Duration::from_secs(interval)));
        let sim = Sim::new(world);
        sim.finish().await;
        let launches: Vec<_> = sim.world().vms.iter().map(|vm| vm.launched).filter(|at| *at >= 0).collect();
        for (launched, (next_terminated, _)) in launches.into_iter().zip(&sim.terminations()[1..]) {
            assert!(*next_terminated >= launched + interval as Ms * SECOND);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_group_that_the_roll_does_not_touch_is_not_refilled() {
    let mut world = workers_on(CloudKind::RefillsOnRequest, 1);
    let other = world.add_group("other", Role::Node, 1, 0);
    world.groups[other].target = 2;
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Done);
    assert_eq!(sim.world().members(other).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_keeps_losing_its_surge_ends_the_run() {
    let mut world = workers_on(CloudKind::Grows, 2);
    world.groups[NODES].settings = limits("1", "0");
    for skip in 0..5 {
        world.on(Op::Detach, skip, then(|world| world.after(10 * SECOND, |world| world.resize(NODES, 1))));
    }
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["grown 3 times", "--max-surge 0"]);
    assert!(sim.terminated().is_empty());
}
