//! Pauses, stops, `--limit`, `--until` and `--older-than`.

use kops_roll::{
    OwnPod,
    steering::{Ask, Progress, RequestError},
};

use super::{soaks::with_each_crash, *};
use crate::world::timestamp;

fn five_workers() -> World {
    let mut world = workers(5);
    world.add_app(app("web", 5));
    world
}

impl Sim {
    /// Runs the command, and has the operator `act` while the first instance is in flight.
    async fn run_and_soon(&self, act: impl AsyncFnOnce()) -> Ran {
        let soon = async {
            pause(25 * SECOND).await;
            act().await;
        };
        futures::join!(self.run_despite_crashes(), soon).0
    }

    #[track_caller]
    fn assert_nothing_is_half_done(&self, replaced: usize) {
        self.assert_no_marks();
        assert_eq!(self.terminated().len(), replaced);
        assert!(self.world().vms.iter().all(|vm| !vm.is_alive() || !vm.tagged));
    }

    fn progress(&self) -> Progress {
        Progress::parse(self.world().progress.as_ref().unwrap()).unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_finishes_what_is_in_flight_and_spends_no_deadline() {
    let mut world = five_workers();
    // The drain that is in flight is refused for longer than any wait may last.
    world.apps[0].webhook_delay = 40 * MINUTE;
    let sim = Sim::new(world);
    let pause_for_an_hour = async || {
        sim.ask(Ask::Pause).await.unwrap();
        pause(30 * MINUTE).await;
        let progress = sim.progress();
        assert_eq!(
            (progress.replaced, progress.total, progress.in_flight[0].phase.as_str()),
            (0, 5, "draining")
        );
        assert_names(&progress.waiting_for[0], &["admission webhook"]);
        pause(30 * MINUTE).await;
        assert_eq!(
            (sim.terminated().len(), sim.writes(&[Op::Tag]).len(), sim.progress().replaced),
            (1, 1, 1)
        );
        sim.ask(Ask::Resume).await.unwrap();
    };
    sim.run_and_soon(pause_for_an_hour).await.ended(Outcome::Done);
    assert_eq!(sim.progress().result.unwrap().outcome, "done");
    sim.judge_finished().await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_has_its_whole_time_left_after_a_pause() {
    let mut world = five_workers();
    world.apps[0].webhook_delay = 40 * MINUTE;
    let sim = Sim::new(world);
    let pause_for_a_while = async || {
        sim.ask(Ask::Pause).await.unwrap();
        pause(30 * MINUTE).await;
        sim.ask(Ask::Resume).await.unwrap();
    };
    sim.run_and_soon(pause_for_a_while).await.ended(Outcome::Done);
}

#[tokio::test(start_paused = true)]
async fn a_pause_outlasts_the_timeout_of_its_run() {
    let mut world = five_workers();
    world.policy.timeout = Some(Duration::from_mins(10));
    let sim = Sim::new(world);
    sim.run_and_soon(async || sim.ask(Ask::Pause).await.unwrap())
        .await
        .ended_naming(Outcome::Failed, &["--timeout"]);
    assert!(sim.plan().await.warnings.iter().any(|it| it.kind == "paused"));
    sim.run().await.ended_naming(Outcome::Failed, &["--timeout"]);
    sim.assert_nothing_is_half_done(1);
    sim.ask(Ask::Resume).await.unwrap();
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_through_a_crash_at_any_write() {
    let wide = || {
        let mut world = five_workers();
        world.add_balancer(NODES, 5 * SECOND);
        world.groups[NODES].settings = limits("2", "");
        world
    };
    with_each_crash(wide, async |sim, arm| {
        let operator = async {
            pause(90 * SECOND).await;
            sim.ask(Ask::Pause).await.unwrap();
            arm();
            pause(5 * MINUTE).await;
            assert!((2..5).contains(&sim.terminated().len()), "{:?}", sim.terminated());
            // A run that was killed just now does not answer, and the next one finds the pause withdrawn.
            _ = sim.ask(Ask::Resume).await;
        };
        futures::join!(sim.run_despite_crashes(), operator).0.ended(Outcome::Done);
        sim.judge_finished().await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_stop_finishes_what_is_in_flight_and_does_not_hold_up_the_next_run() {
    let sim = Sim::new(five_workers());
    let stop = async || {
        sim.ask(Ask::Stop).await.unwrap();
        assert!(matches!(sim.ask(Ask::Pause).await, Err(RequestError::AlreadyStopping(_))));
    };
    assert_eq!(sim.run_and_soon(stop).await.ended(Outcome::Stopped).replaced, 1);
    sim.assert_nothing_is_half_done(1);
    assert!(matches!(sim.ask(Ask::Stop).await, Err(RequestError::NotRunning)));
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn after_a_stop_the_next_pod_of_a_job_is_paused() {
    let mut world = five_workers();
    world.policy.own_pod = Some(OwnPod { node: "cp0-0".into(), uid: "job".into() });
    world.policy.timeout = Some(Duration::from_mins(10));
    let sim = Sim::new(world);
    sim.run_and_soon(async || sim.ask(Ask::Stop).await.unwrap()).await.ended(Outcome::Stopped);
    sim.run().await.ended_naming(Outcome::Failed, &["--timeout"]);
    sim.assert_nothing_is_half_done(1);
}

#[tokio::test(start_paused = true)]
async fn a_request_to_a_dead_run_or_to_one_that_takes_none_says_so() {
    let mut world = five_workers();
    world.on(Op::Detach, 0, Mishap::CrashAfter);
    let sim = Sim::new(world);
    sim.run().await;
    assert!(matches!(sim.ask(Ask::Stop).await, Err(RequestError::NoAnswer(_))));
    sim.world().progress = None;
    assert!(matches!(sim.ask(Ask::Stop).await, Err(RequestError::NotSteerable(_))));
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_stop_reaches_the_run_that_takes_over_from_a_dead_one() {
    let mut world = five_workers();
    world.on(Op::Detach, 0, Mishap::CrashAfter);
    let sim = Sim::new(world);
    sim.run().await;
    sim.run_and_soon(async || sim.ask(Ask::Stop).await.unwrap()).await.ended(Outcome::Stopped);
    sim.assert_nothing_is_half_done(1);
}

#[tokio::test(start_paused = true)]
async fn a_pause_outlasts_a_run_that_reaches_its_limit() {
    let mut world = five_workers();
    world.steering.limit = Some(1);
    let sim = Sim::new(world);
    assert!(sim.run_and_soon(async || sim.ask(Ask::Pause).await.unwrap()).await.is_partial());
    assert!(sim.plan().await.warnings.iter().any(|it| it.kind == "paused"));
}

#[tokio::test(start_paused = true)]
async fn runs_with_a_limit_finish_a_roll_however_it_selects() {
    for selection in ["outdated", "forced", "named"] {
        let mut world = five_workers();
        world.groups[NODES].settings = limits("3", "1");
        world.policy.selection.groups.insert("nodes".into());
        world.policy.selection.force = selection == "forced";
        world
            .policy
            .selection
            .instances
            .extend((0..5).filter(|_| selection == "named").map(|n| format!("nodes-{n}")));
        world.steering.limit = Some(3);
        let sim = Sim::new(world);
        let first = sim.run().await;
        assert!(first.is_partial() && first.ended(Outcome::Done).remaining == 2, "{selection}");
        sim.assert_nothing_is_half_done(3);
        assert_eq!(sim.world().lease.as_ref().unwrap().record.is_some(), selection != "outdated");
        pause(60 * MINUTE).await;
        assert!(!sim.finish().await.is_partial());
        assert_eq!((sim.terminated().len(), &sim.world().lease.as_ref().unwrap().record), (5, &None));
    }
}

#[tokio::test(start_paused = true)]
async fn force_starts_afresh_once_what_a_limit_left_has_gone_by_itself() {
    let mut world = workers(2);
    world.policy.selection.groups.insert("nodes".into());
    (world.policy.selection.force, world.steering.limit) = (true, Some(1));
    let sim = Sim::new(world);
    assert!(sim.run().await.is_partial());
    sim.world().after(0, |world| world.reclaim(world.find("nodes-1")));
    pause(10 * MINUTE).await;
    assert_eq!(sim.plan().await.to_replace(), 2);
}

#[tokio::test(start_paused = true)]
async fn no_instance_is_begun_that_would_end_after_the_window() {
    for (soak, replaced) in [(0, 4), (2, 2), (5, 0)] {
        let mut world = five_workers();
        world.steering.until = Some(timestamp(4 * MINUTE));
        world.steering.soak = Some(Duration::from_mins(soak));
        let sim = Sim::new(world);
        assert!(sim.run().await.is_partial());
        assert!(sim.now() < 4 * MINUTE);
        sim.assert_nothing_is_half_done(replaced);
    }
}

#[tokio::test(start_paused = true)]
async fn an_age_selects_up_to_date_instances_too() {
    let mut world = World::new(0);
    world.add_control_plane(1, false);
    world.add_group("nodes", Role::Node, 3, 1);
    world.vms[3].launched = -6000 * MINUTE;
    world.steering.older_than = Some(Duration::from_hours(48));
    let sim = Sim::new(world);
    assert_eq!(sim.plan().await.groups[1].instances[2].reasons, ["older than 2d"]);
    sim.finish().await;
    assert_eq!(sim.terminated(), ["nodes-0", "nodes-2"]);
}
