//! Runs the real plan, decisions, executor and rollback on a paused clock, through seeded faults.
//!
//! Each seed is a few runs that meet faults, and then runs that meet none. `judge` checks every change,
//! and this file checks how runs end. `SIM_SEED` replays one seed, and `SIM_MIGRATIONS` sets how many run.

mod client;
mod judge;
mod log;
mod reading;
mod roller;
mod world;

use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use fastrand::Rng;
use futures::future::LocalBoxFuture;
use kops_cli::{Error, Exit};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use self::{
    client::{Client, Faults, Request, Strike, Trap},
    judge::{Command, Judge, VALIDATION_TIMEOUT},
    log::log,
    roller::SimulatedRoller,
    world::{Incident, KopsUpdate, Member, World},
};
use super::{
    execute::{self, Context},
    interrupt::{Interrupts, StopSignal},
    plan,
    roll::{Outcome, Policy},
    rollback::RollbackRunner,
    side_effects::SideEffects,
};

const MIGRATIONS: u64 = 200;
const KOPS_UPDATES: [KopsUpdate; 3] = [KopsUpdate::Same, KopsUpdate::Edited, KopsUpdate::ImageVolumes];

impl StopSignal for watch::Receiver<bool> {
    fn is_requested(&self) -> bool {
        *self.borrow()
    }

    fn requested(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async { _ = self.clone().wait_for(|stop| *stop).await })
    }
}

#[derive(Debug, PartialEq)]
enum End {
    Crashed,
    /// The run could not make its plan, or a rollback could not start.
    NotStarted,
    Migration(Outcome),
    Rollback,
}

struct Sim {
    world: RefCell<World>,
    rng: Rng,
    /// The traps that have struck.
    struck: BTreeSet<String>,
}

impl Sim {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut world = World::new(if rng.u8(..5) == 0 { 1 } else { 3 }, rng.u8(..4) > 0);
        for member in &mut world.members {
            member.boot_time = Duration::from_secs(rng.u64(10..40));
        }
        if rng.bool() {
            let member = rng.usize(..world.members.len());
            world.members[member].is_broken = true;
        }
        Self { world: world.into(), rng, struck: BTreeSet::new() }
    }

    fn any_member(&self, condition: impl Fn(&Member) -> bool) -> bool {
        let mut world = self.world.borrow_mut();
        world.catch_up();
        world.members.iter().any(condition)
    }

    async fn run(&mut self, command: Command, faults: Faults, timeout: Option<Duration>) -> End {
        log(format!("== {command:?} with {faults:?} and --timeout {timeout:?}"));
        let holder = format!("run {}", self.rng.u64(..));
        let policy =
            Policy { holder: holder.clone(), validation_timeout: VALIDATION_TIMEOUT, ..Policy::default() };
        let client = Client::new(&self.world, Judge::new(command, holder), faults, self.rng.fork());
        let interrupts = Interrupts::new(client.stop.subscribe(), timeout);
        let run = SideEffects::track(async |side_effects| match command {
            Command::Migrate => migrate(&client, &policy, &interrupts, side_effects).await,
            Command::Rollback => roll_back(&client, &policy, &interrupts, side_effects).await,
        });
        let end = tokio::select! {
            biased;
            () = client.crashed.notified() => End::Crashed,
            () = sleep(Duration::from_hours(1)) => panic!("the run did not end"),
            result = run => result.unwrap_or_else(|error| {
                log(format!("{error:?}"));
                if error.exit == Exit::Unknown || error.message.contains("othing was changed") {
                    client.judge.borrow().check_claim_that_nothing_changed();
                }
                End::NotStarted
            }),
        };
        if matches!(end, End::Migration(Outcome::Refused | Outcome::Error)) {
            client.judge.borrow().check_claim_that_nothing_changed();
        }
        self.struck.extend(client.struck.take());
        end
    }

    async fn run_without_faults(&mut self, command: Command) -> End {
        self.run(command, Faults::default(), None).await
    }

    fn random_faults(&mut self) -> Faults {
        let rng = &mut self.rng;
        let update = Strike::KopsUpdate(rng.choice(KOPS_UPDATES).unwrap());
        let trap = Trap {
            request: rng.choice(Request::ALL).unwrap(),
            skip: rng.choice([0, 0, 1, 1, 2, 5]).unwrap(),
            strike: rng.choice([Strike::Crash, Strike::Stop, Strike::LostReply, update]).unwrap(),
        };
        Faults { trap: Some(trap), failure_rate: rng.choice([0.0, 0.0, 0.03, 0.15]).unwrap() }
    }

    /// Arranges at most one thing that happens to the cluster in the next minutes.
    fn schedule_incident(&mut self) {
        let (rng, world) = (&mut self.rng, self.world.get_mut());
        let at = Instant::now() + Duration::from_millis(rng.u64(..150_000));
        let span = at..at + Duration::from_secs(rng.u64(5..150));
        let member = rng.usize(..world.members.len());
        match rng.u8(..8) {
            0 => world.incidents.push((at, Incident::KopsUpdate(rng.choice(KOPS_UPDATES).unwrap()))),
            1 => world.incidents.push((at, Incident::InstanceLost(member))),
            2 => world.members[member].outage = Some(span),
            3 => world.lost_route = Some(span),
            _ => {}
        }
        world.incidents.sort_by_key(|(at, _)| *at);
    }

    /// Without faults, one run reverts a member that has failed, if it can see the failure.
    async fn check_that_a_failed_member_is_reverted(&mut self) {
        let end = self.run_without_faults(Command::Migrate).await;
        sleep(Duration::from_mins(1)).await;
        let can_see_failure = {
            let world = self.world.borrow();
            world.members.len() == 3 || (world.has_load_balancer && end != End::NotStarted)
        };
        let keeps_failing = |member: &Member| {
            member.has_failed() && member.stored.iter().all(|file| file.is_written_by_migration())
        };
        assert!(!can_see_failure || !self.any_member(keeps_failing), "a failed member was not reverted");
    }

    async fn check_that_a_rollback_restores_everything(&mut self) {
        assert_eq!(self.run_without_faults(Command::Rollback).await, End::Rollback);
        let has_ours = |member: &Member| member.stored.iter().any(|file| file.is_written_by_migration());
        assert!(!self.any_member(has_ours), "a rollback left a migrated manifest");
    }

    async fn check_that_the_migration_finishes(&mut self) {
        assert_eq!(self.run_without_faults(Command::Migrate).await, End::Migration(Outcome::Done));
        let is_migrated = |member: &Member| {
            let mut files = member.stored.iter().chain(&member.machine.loaded);
            member.serves() && files.all(|file| file.has_image_volumes())
        };
        assert!(!self.any_member(|member| !is_migrated(member)), "a finished migration left a member out");
    }
}

async fn migrate(
    client: &Client<'_>,
    policy: &Policy,
    interrupts: &Interrupts,
    side_effects: &SideEffects,
) -> Result<End, Error> {
    let plan = side_effects
        .run_interruptible(interrupts, async { Ok(plan::make_plan(client, true).await?) })
        .await?;
    let roller = SimulatedRoller { client, interrupts, policy };
    let context =
        Context { cluster: client, roller: &roller, interrupts, side_effects, allow_downtime: true };
    let summary = execute::migrate(context, &plan).await.summary.into_inner();
    log(format!("{summary:?}"));
    Ok(End::Migration(summary.outcome))
}

async fn roll_back(
    client: &Client<'_>,
    policy: &Policy,
    interrupts: &Interrupts,
    side_effects: &SideEffects,
) -> Result<End, Error> {
    let runner = RollbackRunner {
        cluster: client,
        policy,
        interrupts,
        side_effects,
        emit: &|event| log(format!("{event:?}")),
    };
    let mut rollback = side_effects.run_interruptible(interrupts, runner.read()).await?;
    runner.restore(&mut rollback).await?;
    Ok(End::Rollback)
}

/// Returns the traps that struck.
async fn simulate(seed: u64) -> BTreeSet<String> {
    let mut sim = Sim::new(seed);
    // Every other seed begins with a crash, and those take the kinds of request in turn.
    let first_faults = if seed.is_multiple_of(2) {
        let request = Request::ALL[(seed / 2) as usize % Request::ALL.len()];
        let skip = if sim.rng.u8(..3) == 0 { 1 } else { 0 };
        Faults { trap: Some(Trap { request, skip, strike: Strike::Crash }), failure_rate: 0.0 }
    } else {
        sim.schedule_incident();
        sim.random_faults()
    };
    sim.run(Command::Migrate, first_faults, None).await;
    for _ in 0..sim.rng.u8(..3) {
        sleep(Duration::from_secs(sim.rng.u64(..60))).await;
        sim.schedule_incident();
        let command = if sim.rng.u8(..4) == 0 { Command::Rollback } else { Command::Migrate };
        let timeout =
            if sim.rng.u8(..4) == 0 { Some(Duration::from_secs(sim.rng.u64(1..200))) } else { None };
        let faults = sim.random_faults();
        sim.run(command, faults, timeout).await;
    }
    // Every incident is over by then.
    sleep(Duration::from_mins(6)).await;
    if sim.any_member(|member| member.is_broken) {
        sim.check_that_a_failed_member_is_reverted().await;
        sim.check_that_a_rollback_restores_everything().await;
    } else if sim.rng.u8(..4) == 0 {
        sim.check_that_a_rollback_restores_everything().await;
    } else {
        sim.check_that_the_migration_finishes().await;
    }
    sim.struck
}

fn try_seed(seed: u64) -> Option<BTreeSet<String>> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(simulate(seed))
    };
    std::panic::catch_unwind(run).ok()
}

#[test]
fn random_migrations_keep_every_invariant_and_can_be_finished_or_rolled_back() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let seeds = match number("SIM_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("SIM_MIGRATIONS").unwrap_or(MIGRATIONS),
    };
    let mut struck = BTreeSet::new();
    for seed in seeds.clone() {
        struck.extend(try_seed(seed).unwrap_or_else(|| panic!("failed with SIM_SEED={seed}")));
    }
    if seeds.count() as u64 >= MIGRATIONS {
        for request in Request::ALL {
            assert!(struck.contains(&format!("Crash after {request:?}")), "no run crashed after {request:?}");
        }
    }
}
