//! Random rolls that are soaked, checked, limited, paused, stopped and taken back, and killed meanwhile.

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
use kops_roll::{
    Depth, PlanError, WorkloadWait,
    blocker::Kind,
    event::Outcome,
    report::DetailedEvent,
    steering::{Ask, Steering},
};

use crate::{
    cloud::CloudKind,
    faults::{Mishap, Op},
    harness::{End, Ran, Sim, pause},
    random::{self, CALM, one_in, pick, writes},
    world::{App, Defect, MINUTE, SECOND, World},
};

fn random_world(cloud: CloudKind, seed: u64, rng: &mut Rng) -> World {
    let mut world = World::new(seed);
    world.cloud = cloud;
    random::cluster(&mut world, rng);
    random::policy(&mut world, rng);
    // Such a roll has no Lease to be steered by.
    world.policy.cloud_only = false;
    world.select();
    let settings: Vec<_> =
        world.groups.iter().map(|g| (&g.name, g.target, g.karpenter, g.balancer, &g.settings)).collect();
    world.tell(format!("{:?}\n{settings:?}", world.policy));
    world
}

/// Sends a pause or a stop at some time, and ends the pause later. A request may well find no roll.
async fn operate(sim: &Sim, rng: &mut Rng) {
    for _ in 0..rng.usize(0..=2) {
        pause(rng.i64(0..3 * MINUTE)).await;
        let ask = pick(rng, &[Ask::Pause, Ask::Pause, Ask::Stop]);
        if sim.ask(ask).await.is_ok() {
            sim.world().strike(format!("{ask:?}"));
        }
        pause(pick(rng, &[0, 20 * SECOND, 3 * MINUTE, 20 * MINUTE])).await;
        while sim.world().request.as_ref().is_some_and(|request| request.contains("pause")) {
            _ = sim.ask(Ask::Resume).await;
        }
    }
}

/// A run that ends by a stop or a limit leaves no mark and no detached instance, but for those that it keeps.
fn assert_nothing_is_half_done(sim: &Sim, ran: &Ran) {
    let was_asked = ran.detailed_events.iter().any(|(_, it)| matches!(it, DetailedEvent::Stopping { .. }));
    let world = sim.world();
    let is_undisturbed = world.faults.struck.iter().all(|it| {
        it.starts_with("stale") || ["Pause", "Stop", "partial", "reused name"].contains(&it.as_str())
    });
    if !was_asked
        || ran.got_ctrl_c
        || !is_undisturbed
        || !matches!(ran.outcome(), Some(Outcome::Done | Outcome::Stopped))
    {
        return;
    }
    for vm in world
        .vms
        .iter()
        .filter(|vm| vm.is_alive() && !(vm.was_kept && ran.outcome() == Some(Outcome::Stopped)))
    {
        let is_marked = world.marks_left().iter().any(|mark| mark.starts_with(&format!("{} ", vm.id)));
        assert!(!vm.tagged && !is_marked, "12: {} is left half done", vm.id);
    }
}

/// Runs the command again and again until it is done, while an operator steers it.
async fn steered_roll(mut world: World, rng: &mut Rng) -> BTreeSet<String> {
    let mut steering = Steering::default();
    steering.soak = (!one_in(rng, 3)).then(|| Duration::from_secs(pick(rng, &[5, 40, 120])));
    steering.check = one_in(rng, 3);
    steering.limit = one_in(rng, 3).then(|| rng.usize(1..=3));
    world.tell(format!("{steering:?}"));
    world.steering = steering;
    if !one_in(rng, 4) {
        random::faults(&mut world, rng);
    }
    let (sim, operator_rng) = (Sim::new(world), &mut rng.fork());
    let roll = async {
        for _ in 0..60 {
            let began = sim.now();
            let ran = sim.run().await;
            assert_nothing_is_half_done(&sim, &ran);
            match &ran.end {
                _ if ran.is_partial() => sim.world().strike("partial"),
                End::Finished(summary) if summary.outcome == Outcome::Done => return true,
                End::Finished(summary) if summary.outcome == Outcome::Failed => {
                    let error = summary.error.as_deref().unwrap();
                    let is_explained = error.contains("may not be listed")
                        // Each probe of an API server that fails begins the soak afresh.
                        || error.contains("did not stay healthy") && error.contains("server error")
                        || began < CALM && random::has_lasting_fault(&sim.world().faults.struck);
                    assert!(is_explained, "passing faults ended the run: {summary:?}");
                    sim.world().show_budgets();
                }
                End::Unplanned(PlanError::Unknown(_)) => return false,
                End::Unplanned(PlanError::Kubernetes(_)) => sim.world().refill_lost_control_plane(),
                _ => {}
            }
            pause(pick(rng, &[100, 2 * SECOND, 40 * SECOND])).await;
            if ran.outcome().is_none_or(|it| it == Outcome::Failed) {
                pause(20 * SECOND).await;
            }
        }
        panic!("6: the roll does not finish");
    };
    if futures::join!(roll, operate(&sim, operator_rng)).0 {
        sim.judge_finished().await;
    }
    std::mem::take(&mut sim.world().faults.struck)
}

/// Soaks one group on an image that breaks its application, takes that back, reverts it, and rolls again.
async fn rolled_back(mut world: World, rng: &mut Rng) -> BTreeSet<String> {
    let group = world.groups.iter().position(|group| group.name == "a").unwrap();
    let defect = pick(rng, &[Some(Defect::PodsCrash), Some(Defect::PodsFlap), Some(Defect::PodsHang), None]);
    (world.groups[group].defect, world.groups[group].good_launches) = (defect, pick(rng, &[0, 0, 1]));
    let shop = world.add_app(App { group: Some(group), ..App::new("shop", rng.usize(2..=6)) });
    // Such pods would stay on the bad nodes, or be held there by their budgets.
    world.apps.iter_mut().for_each(|app| (app.tolerates_cordon, app.budgets) = (false, Vec::new()));
    let policy = &mut world.policy;
    (policy.selection, policy.fail_on_validate_error) = (Default::default(), true);
    policy.selection.groups.insert("a".into());
    policy.validation_timeout = Duration::from_mins(4);
    if policy.wait_for_workloads == WorkloadWait::None {
        policy.wait_for_workloads = WorkloadWait::Scheduled;
    }
    world.steering.soak = Some(Duration::from_mins(3));
    world.steering.check = true;
    world.steering.rollback_on_failure = one_in(rng, 3);
    // Whatever the roll itself does not notice, the check does during the soak.
    world.fails_check_after_drains = Some(group);
    let crash = |rng: &mut Rng| if rng.bool() { Mishap::CrashAfter } else { Mishap::CrashDuring };
    world.on(pick(rng, writes(world.cloud)), rng.usize(..6), crash(rng));
    let sim = Sim::new(world);
    let old = sim.world().members(group);

    let ran = sim.run_despite_crashes().await;
    assert!(matches!(ran.outcome(), Some(Outcome::Failed | Outcome::Refused)), "{:?}", ran.end);
    pause(pick(rng, &[0, 20 * MINUTE]) + MINUTE).await;
    let in_service = || sim.world().vms.iter().filter(|vm| vm.is_alive() && !vm.is_warm()).count();
    let before = in_service();
    {
        let mut world = sim.world();
        world.faults.mishaps.clear();
        (world.steering, world.fails_check_after_drains) = (Steering::default(), None);
        world.steering.rollback = true;
        let ops = [Op::PutLease, Op::Register, Op::Unmark, Op::Cordon, Op::Deregister, Op::Evict, Op::Taint];
        for _ in 0..rng.usize(0..=2) {
            world.on(pick(rng, &ops), rng.usize(..3), crash(rng));
        }
    }
    let ran = sim.run_despite_crashes().await;
    sim.world().faults.mishaps.clear();
    assert_eq!(ran.outcome(), Some(Outcome::Done), "{:?}", ran.end);
    {
        let mut world = sim.world();
        assert_eq!(world.healthy(shop), world.apps[shop].replicas, "14: the application is not whole");
        for vm in old.iter().map(|vm| &world.vms[*vm]).filter(|vm| vm.launched < 0 && vm.node.is_some()) {
            assert!(world.is_capacity(vm), "14: {} is not back in service", vm.id);
            assert!(
                world.groups[group].balancer.is_none() || vm.target.is_some(),
                "14: {} gets no traffic",
                vm.id
            );
        }
        world.strike("rollback");
        world.steering = Steering::default();
    }
    pause(MINUTE).await;
    assert_eq!(in_service(), before, "14: the rollback has launched or terminated an instance");
    let plan = sim.make_plan(&sim.client(), Depth::Preview).await.unwrap();
    assert!(
        plan.blockers().iter().any(|it| it.kind == Kind::RolledBack),
        "14: the same template is not blocked"
    );

    sim.world().revert_spec(group);
    pause(MINUTE).await;
    let first_write = sim.world().writes.len();
    sim.world().steering.soak = rng.bool().then_some(Duration::from_secs(30));
    assert_eq!(sim.run().await.outcome(), Some(Outcome::Done), "6: the reverted roll does not finish");
    {
        let world = sim.world();
        let ends = world.writes[first_write..]
            .iter()
            .filter(|it| matches!(it.op, Op::Terminate | Op::TerminateInPool));
        let is_bad: Vec<_> = ends.map(|it| world.vms[it.vm].was_rejected).collect();
        assert!(
            is_bad.is_sorted_by(|earlier, later| earlier >= later),
            "14: an old node goes before a bad one"
        );
    }
    sim.judge_finished().await;
    std::mem::take(&mut sim.world().faults.struck)
}

async fn roll(cloud: CloudKind, seed: u64) -> BTreeSet<String> {
    let rng = &mut Rng::with_seed(!seed);
    let world = random_world(cloud, seed, rng);
    let group = world.groups.iter().position(|group| group.name == "a").unwrap();
    let is_plain = !world.groups[group].karpenter
        && world.groups[group].warm == 0
        && world.apps.iter().all(|app| app.pinned_to.is_none());
    if cloud != CloudKind::RefillsOnRequest && is_plain && one_in(rng, 2) {
        rolled_back(world, rng).await
    } else {
        steered_roll(world, rng).await
    }
}

const STRIKES: &str =
    "Pause,Stop,partial,crash after PutLease,crash after Cordon,crash after Evict,crash after Terminate";

#[test]
fn steered_rolls_on_a_cloud_that_detaches_keep_every_invariant() {
    let own = "rollback,failing check,crash after Detach,crash after Unmark,crash after Register";
    random::roll_many(|seed| roll(CloudKind::Detaches, seed), 500, &format!("{STRIKES},{own}"));
}

#[test]
fn steered_rolls_on_a_cloud_that_grows_keep_every_invariant() {
    random::roll_many(|seed| roll(CloudKind::Grows, seed), 200, &format!("{STRIKES},rollback,surge undone"));
}

#[test]
fn steered_rolls_on_a_cloud_that_refills_on_request_keep_every_invariant() {
    random::roll_many(|seed| roll(CloudKind::RefillsOnRequest, seed), 100, "Pause,Stop,partial");
}
