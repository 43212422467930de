//! Protection, lifecycle hooks, standby and suspended health checks.

use super::*;

/// Workers without a surge, so that they are terminated while they are in their group.
fn in_place(size: usize) -> World {
    let mut world = workers(size);
    world.groups[NODES].settings = limits("0", "");
    world
}

#[tokio::test(start_paused = true)]
async fn termination_protection_is_a_blocker() {
    let mut world = in_place(2);
    world.vms[2].termination_protected = true;
    let sim = Sim::new(world);
    assert_eq!(
        serde_json::to_value(sim.plan().await).unwrap()["blockers"][0]["kind"],
        "termination-protection"
    );
    sim.run().await.ended_naming(Outcome::Refused, &["nodes-1", "--no-disable-api-termination"]);
    assert!(sim.world().writes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn protection_that_cannot_be_read_or_comes_late_is_honoured_all_the_same() {
    for readable in [false, true] {
        let mut world = in_place(2);
        world.on(Op::Cordon, 0, then(|world| world.vms[1].termination_protected = true));
        world.faults.denied.extend((!readable).then_some(Op::ReadProtection));
        let sim = Sim::new(world);
        sim.run().await.ended_naming(Outcome::Failed, &["Terminate on nodes-0"]);
        assert!(sim.world().vms[1].runs());
        sim.assert_no_marks();
    }
}

#[tokio::test(start_paused = true)]
async fn no_lifecycle_hook_holds_an_instance_that_was_not_drained() {
    for cloud_only in [false, true] {
        let mut world = in_place(1);
        world.groups[NODES].hook = 60 * MINUTE;
        world.policy.cloud_only = cloud_only;
        world.delete_node(1);
        let sim = Sim::new(world);
        sim.run().await.ended(Outcome::Done);
        assert_eq!(sim.world().vms[1].power, None);
    }
}

#[tokio::test(start_paused = true)]
async fn the_summary_names_a_hook_that_holds_a_drained_instance() {
    let mut world = in_place(1);
    world.groups[NODES].hook = 60 * MINUTE;
    let ran = Sim::new(world).run().await;
    assert_names(&ran.ended(Outcome::Done).notes.join("\n"), &["nodes-0", "still running", "save-logs"]);
}

#[tokio::test(start_paused = true)]
async fn an_instance_in_standby_does_not_stay_in_its_group_as_a_dead_record() {
    let mut world = workers(2);
    (world.vms[2].lifecycle, world.groups[NODES].target) = (Some("Standby"), 1);
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.world().vms[2].lifecycle, None);
}

#[tokio::test(start_paused = true)]
async fn with_health_checks_suspended_an_instance_goes_through_its_group_or_not_at_all() {
    for (denied, cloud_only) in
        [(None, false), (None, true), (Some(Op::TerminateInPool), false), (Some(Op::ReadProtection), false)]
    {
        let mut world = in_place(2);
        world.groups[NODES].suspended.insert("HealthCheck".into());
        world.faults.denied.extend(denied);
        world.policy.cloud_only = cloud_only;
        let sim = Sim::new(world);
        match denied {
            None => _ = sim.finish().await,
            Some(Op::ReadProtection) => sim.run().await.ended_naming(Outcome::Refused, &["HealthCheck"]),
            Some(_) => sim.run().await.ended_naming(Outcome::Failed, &["health checks are suspended"]),
        }
        assert_eq!(sim.terminated().is_empty(), denied.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn no_optional_read_stops_a_preview_or_a_roll() {
    for cloud_only in [false, true] {
        let mut world = World::new(0);
        world.add_control_plane(1, cloud_only);
        world.add_group("nodes", Role::Node, 2, 2);
        world.faults.unreachable.extend([Op::ReadExtra, Op::ReadProtection, Op::AskExtra]);
        world.policy.cloud_only = cloud_only;
        let sim = Sim::new(world);
        let skipped: Vec<_> = sim.plan().await.skipped.into_iter().map(|skipped| skipped.check).collect();
        assert_names(&skipped.join(", "), &["instance refreshes", "termination protection"]);
        sim.finish().await;
    }
}
