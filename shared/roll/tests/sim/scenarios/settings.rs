//! Flags and settings that change the course of a roll.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_hook_that_fails_keeps_its_node_from_being_drained() {
    let mut world = workers(3);
    (world.policy.before_drain, world.policy.after_replace) = (true, true);
    world.faults.failing_hook = Some("nodes-1");
    let sim = Sim::new(world);
    let ran = sim.run().await;
    ran.ended_naming(Outcome::Failed, &["before-drain hook", "nodes-1"]);
    let hooks = ran.events.iter().filter_map(|(_, event)| match event {
        Event::Hook { hook, subject } => Some(format!("{hook} {}", subject.node.as_ref().unwrap())),
        _ => None,
    });
    assert_eq!(
        hooks.collect::<Vec<_>>(),
        ["before-drain nodes-0", "after-replace nodes-0", "before-drain nodes-1"]
    );
    assert_eq!(sim.writes(&[Op::Cordon]).len(), 1);
    sim.assert_no_marks();
}

#[tokio::test(start_paused = true)]
async fn without_drain_and_terminate_nodes_are_tainted_and_nothing_more() {
    let mut world = workers(2);
    world.add_warm_pool(NODES, 1);
    world.groups[NODES].settings.drain_and_terminate = Some(false);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Done);
    assert_eq!(sim.world().writes.iter().map(|write| write.op).collect::<Vec<_>>(), [Op::Taint; 2]);

    // That roll is finished, so `status` and `abort` find nothing left of it.
    sim.world().policy.selection.abort = true;
    assert!(!sim.plan().await.has_work());
}

#[tokio::test(start_paused = true)]
async fn only_the_chosen_instances_go() {
    let mut world = workers(3);
    world.policy.selection.instances = ["nodes-1".into(), "cp0-0".into()].into();
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated(), ["cp0-0", "nodes-1"]);
}

#[tokio::test(start_paused = true)]
async fn an_interval_follows_each_termination() {
    let mut world = workers(2);
    world.groups[NODES].settings = limits("0", "");
    world.policy.node_interval = Some(Duration::from_mins(20));
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.when(Op::Cordon, "nodes-1") >= sim.terminations()[0].0 + 20 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn with_cloudonly_an_interval_replaces_the_waits() {
    let mut world = workers(3);
    world.delays.launch = 2 * MINUTE;
    world.policy.cloud_only = true;
    world.policy.node_interval = Some(Duration::from_secs(7));
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(
        sim.terminations().windows(2).all(|pair| (7 * SECOND..8 * SECOND).contains(&(pair[1].0 - pair[0].0)))
    );
}

#[tokio::test(start_paused = true)]
async fn a_timeout_ends_the_run_cleanly() {
    let mut world = workers(3);
    world.policy.timeout = Some(Duration::from_secs(70));
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["--timeout 1m10s"]);
    assert!(sim.now() < 71 * SECOND);
    sim.assert_no_marks();
}

#[tokio::test(start_paused = true)]
async fn without_fail_on_validate_error_one_instance_goes_after_each_timeout() {
    for (surge, unavailable) in [("0", "1"), ("1", "0"), ("2", "2")] {
        let mut world = workers(3);
        world.groups[NODES].bad_image = true;
        world.groups[NODES].settings = limits(surge, unavailable);
        world.policy.fail_on_validate_error = false;
        world.policy.wait_for_workloads = kops_roll::WorkloadWait::None;
        let sim = Sim::new(world);
        assert!(!sim.finish().await.warnings().is_empty());
        let cordons = sim.writes(&[Op::Cordon]);
        assert!(cordons.windows(2).all(|pair| pair[1].0 > pair[0].0 + 15 * MINUTE), "{cordons:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_no_waiver_lifts_ends_the_run() {
    let mut world = workers(2);
    world.policy.fail_on_validate_error = false;
    world.on(Op::Terminate, 0, then(|world| _ = world.groups[NODES].suspended.insert("Launch".into())));
    Sim::new(world).run().await.ended_naming(Outcome::Failed, &["Launch process"]);
}
