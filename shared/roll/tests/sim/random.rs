//! Random clusters, policies and faults. Everything follows from one seed.

use std::{
    collections::BTreeSet,
    panic::AssertUnwindSafe,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use fastrand::Rng;
use kops_model::{
    Role,
    spec::{Amount, RollingUpdate},
};
use kops_roll::{PlanError, WorkloadWait, event::Outcome};

use crate::{
    cloud::CloudKind,
    faults::{Faults, Mishap, Op},
    harness::{End, Sim, pause},
    hopeless::{roll_bad_image, roll_obstructed},
    kube::{CORDON, EXCLUDE, NO_SCALE_DOWN, OTHER_TAINT},
    world::{App, CURRENT, Delays, MINUTE, Ms, SECOND, World},
    write_logs,
};

/// No fault begins or lasts after this.
pub const CALM: Ms = 6 * MINUTE;

/// The writes that a roll makes on this kind of cloud.
pub fn writes(cloud: CloudKind) -> &'static [Op] {
    use Op::*;
    match cloud {
        CloudKind::Detaches => &[
            Tag,
            Detach,
            Deregister,
            Register,
            Terminate,
            TerminateInPool,
            Taint,
            DisableScaleDown,
            Cordon,
            Unmark,
            Evict,
            PutLease,
        ],
        CloudKind::Grows => &[
            Detach,
            Deregister,
            DeleteNode,
            Terminate,
            Taint,
            DisableScaleDown,
            Cordon,
            Unmark,
            Evict,
            PutLease,
        ],
        CloudKind::RefillsOnRequest => {
            &[Deregister, Terminate, Refill, Taint, DisableScaleDown, Cordon, Unmark, Evict, PutLease]
        }
    }
}

pub fn one_in(rng: &mut Rng, n: u32) -> bool {
    rng.u32(..n) == 0
}

pub fn pick<T: Copy>(rng: &mut Rng, of: &[T]) -> T {
    of[rng.usize(..of.len())]
}

fn settings(rng: &mut Rng) -> RollingUpdate {
    let mut amount = || pick(rng, &["", "", "0", "1", "2", "3", "25%", "50%"]).parse::<Amount>().ok();
    RollingUpdate { max_surge: amount(), max_unavailable: amount(), drain_and_terminate: None }
}

pub fn cluster(world: &mut World, rng: &mut Rng) {
    world.delays = Delays {
        request: pick(rng, &[5, 50, 300]),
        cloud: pick(rng, &[0, 1000, 6000]),
        cache: pick(rng, &[0, 500, 5000]),
        launch: rng.i64(0..8 * SECOND),
        boot: rng.i64(5 * SECOND..25 * SECOND),
        notice: rng.i64(SECOND..30 * SECOND),
        detach: rng.i64(0..6 * SECOND),
    };
    world.proxy_closed = one_in(rng, 5);
    world.budgets_hidden = one_in(rng, 5);
    world.add_control_plane(pick(rng, &[1, 1, 3]), one_in(rng, 3));
    for (name, role) in [("bastions", Role::Bastion), ("api", Role::ApiServer)] {
        if one_in(rng, 8) {
            let size = rng.usize(1..=2);
            world.add_group(name, role, size, size);
        }
    }
    for name in &["a", "b", "c"][..pick(rng, &[1, 1, 2, 2, 3])] {
        let size = rng.usize(1..=4);
        let group = world.add_group(name, Role::Node, size, rng.usize(1..=2 * size));
        world.groups[group].settings = settings(rng);
        world.groups[group].hook = pick(rng, &[0, 0, 40 * SECOND]);
        world.groups[group].spec_taint = one_in(rng, 6).then_some("team");
        let is_like_aws = world.cloud == CloudKind::Detaches;
        match rng.u32(..8) {
            0 if is_like_aws => {
                world.hand_to_karpenter(group);
                world.groups[group].slots = 1;
                world.add_app(App { group: Some(group), ..App::new(name, size) });
            }
            1 if is_like_aws => world.add_warm_pool(group, rng.u32(1..=CURRENT)),
            2..=4 if size > 1 => world.add_balancer(group, rng.i64(SECOND..40 * SECOND)),
            _ => {}
        }
    }
    for name in &["web", "db", "dns"][..rng.usize(1..=3)] {
        let mut app = App {
            start: rng.i64(0..8 * SECOND),
            stop: rng.i64(0..12 * SECOND),
            ..App::new(name, rng.usize(1..=4))
        };
        match *name {
            "db" => (app.kind, app.volume) = ("StatefulSet", Some(rng.i64(0..15 * SECOND))),
            _ if rng.bool() => app.budgets.push(app.replicas - 1),
            _ => app.tolerates_cordon = one_in(rng, 4),
        }
        app.critical = *name == "dns";
        app.webhook_delay = if one_in(rng, 10) { 30 * SECOND } else { 0 };
        world.add_app(app);
    }
    if one_in(rng, 5) {
        world.add_app(App { broken: true, ..App::new("broken", rng.usize(1..=2)) });
    }
    if one_in(rng, 5) {
        let pinned_to = (0..world.vms.len()).rfind(|vm| world.vms[*vm].is_ready());
        world.add_app(App { pinned_to, ..App::new("pinned", 1) });
    }
    // Pods need somewhere to go even if every other worker is broken.
    world.add_group("spare", Role::Node, 1, 0);
}

pub fn policy(world: &mut World, rng: &mut Rng) {
    let policy = &mut world.policy;
    policy.min_ready = Duration::from_secs(pick(rng, &[0, 3, 10]));
    policy.post_drain_delay = Duration::from_secs(pick(rng, &[0, 5]));
    policy.dead_after = Duration::from_secs(40);
    policy.max_parallel_groups = pick(rng, &[1, 1, 2, 3]);
    policy.max_draining = pick(rng, &[None, None, Some(1), Some(2)]);
    policy.wait_for_workloads =
        pick(rng, &[WorkloadWait::None, WorkloadWait::Scheduled, WorkloadWait::Ready]);
    (policy.before_drain, policy.after_replace) = (one_in(rng, 6), one_in(rng, 6));
    policy.interactive = one_in(rng, 15);
    policy.fail_on_validate_error = !one_in(rng, 8);
    policy.node_interval = one_in(rng, 10).then_some(Duration::from_secs(7));
    if one_in(rng, 6) {
        policy.overrides = settings(rng);
    }
    match rng.u32(..10) {
        0 => policy.selection.force = true,
        1 => policy
            .selection
            .instances
            .extend([(); 2].map(|()| world.vms[rng.usize(..world.vms.len())].id.to_string())),
        2 => (policy.cloud_only, policy.node_interval) = (true, None),
        3 => policy.selection.groups.extend(["a".into()]),
        _ => {}
    }
    world.select();
}

/// Has `change` befall some running worker at some time, if `fit` allows it then.
fn befall(world: &mut World, rng: &mut Rng, fault: &'static str, change: fn(&mut World, usize)) {
    let (at, start) = (rng.i64(0..2 * MINUTE), rng.usize(..100));
    world.after(at, move |world| {
        let workers: Vec<_> = (0..world.vms.len())
            .filter(|vm| world.role(*vm) == Role::Node && world.vms[*vm].runs())
            .collect();
        if !workers.is_empty() {
            world.strike(fault);
            change(world, workers[start % workers.len()]);
        }
    });
}

/// Kills the run while a pool is grown, and perhaps changes that pool before the next run.
fn between_grow_and_shrink(world: &mut World, rng: &mut Rng) {
    let (op, delay) = (pick(rng, &[Op::Detach, Op::Cordon, Op::Evict]), rng.i64(0..90 * SECOND));
    world.on(op, 0, Mishap::CrashAfter);
    let change = pick(rng, &[0, 0, 1, 2]);
    let befall_surge = move |world: &mut World| {
        let Some(old) = world.vms.iter().position(|vm| vm.is_detached() && vm.runs()) else { return };
        let (group, size) = (world.vms[old].group, world.groups[world.vms[old].group].target);
        match change {
            1 => world.reclaim(old),
            2 if size > 1 => world.resize(group, size - 1),
            _ => {}
        }
    };
    world.on(
        Op::Detach,
        usize::from(op == Op::Detach),
        Mishap::Then(Box::new(move |world| world.after(delay, befall_surge))),
    );
}

pub fn faults(world: &mut World, rng: &mut Rng) {
    for _ in 0..rng.usize(0..=5) {
        let (op, skip) = (pick(rng, writes(world.cloud)), pick(rng, &[0, 0, 1, 2, 4]));
        match rng.u32(..24) {
            0..=2 => world.on(op, skip, Mishap::CrashAfter),
            3 | 4 => world.on(op, skip, Mishap::CrashDuring),
            5 | 6 => world.on(op, skip, Mishap::LostReply),
            7 => world.on(op, skip, Mishap::Stop),
            8 => {
                // Only a stop leads to a cleanup that has something to register.
                world.on(pick(rng, &[Op::Detach, Op::Deregister]), 0, Mishap::Stop);
                let mishaps = [Mishap::CrashAfter, Mishap::CrashDuring, Mishap::LostReply];
                world.on(pick(rng, &[Op::Register, Op::Unmark]), 0, rng.choice(mishaps).unwrap());
            }
            9 => (world.faults.throttled, world.faults.failing, world.faults.lost) = (20, 5, 5),
            10 => {
                let lasts = rng.i64(SECOND..70 * SECOND);
                world.on(
                    op,
                    skip,
                    Mishap::Then(Box::new(move |world| world.faults.api_down_until = world.now + lasts)),
                );
            }
            11 => befall(world, rng, "spot loss", World::reclaim),
            12 => befall(world, rng, "resize", |world, vm| {
                let group = world.vms[vm].group;
                let (target, shrinks) = (world.groups[group].target, world.rng.bool());
                if !world.groups[group].karpenter {
                    world.resize(group, if shrinks && target > 2 { target - 1 } else { target + 1 });
                }
            }),
            13 => {
                let op = pick(
                    rng,
                    &[Op::Detach, Op::Deregister, Op::Terminate, Op::TerminateInPool, Op::Cordon, Op::Evict],
                );
                world.after(rng.i64(0..MINUTE), move |world| _ = world.faults.denied.insert(op));
            }
            14 => befall(world, rng, "foreign mark", |world, vm| {
                let mark = pick(&mut world.rng, &[OTHER_TAINT, EXCLUDE, NO_SCALE_DOWN, CORDON]);
                // A node that stays cordoned rightly keeps its group from going on.
                world.mark(vm, if mark == CORDON && !world.vms[vm].due { OTHER_TAINT } else { mark });
            }),
            15 => befall(world, rng, "dead kubelet", |world, vm| {
                if world.vms[vm].due && world.vms[vm].node.is_some() {
                    world.tell(format!("the kubelet of {} died", world.vms[vm].id));
                    world.vms[vm].lost_at = Some(world.now + crate::kube::NODE_GRACE);
                    world.silence(vm);
                }
            }),
            16 => {
                let broken =
                    (0..world.vms.len()).find(|vm| world.vms[*vm].due && world.role(*vm) == Role::Node);
                if let Some(vm) = broken.filter(|vm| {
                    world.vms[*vm].target.is_none() && world.vms[*vm].lifecycle == Some("InService")
                }) {
                    world.strike("never joined");
                    world.delete_node(vm);
                }
            }
            17 | 18 => {
                // The roll must finish without these, whether they are denied or broken.
                let op = pick(rng, &[Op::ReadExtra, Op::ReadProtection, Op::AskExtra, Op::Register]);
                world.strike("missing right");
                if rng.bool() {
                    world.faults.denied.insert(op)
                } else {
                    world.faults.unreachable.insert(op)
                };
            }
            19 => world.faults.failing_after_replace = rng.usize(1..=3),
            20 => world.on(
                pick(rng, &[Op::ReadCloud, Op::ReadCluster]),
                rng.usize(..200),
                Mishap::Stall(20 * SECOND),
            ),
            21 => world.on(
                pick(rng, &[Op::Taint, Op::Evict, Op::Unmark, Op::Tag, Op::Cordon]),
                skip,
                Mishap::Stall(90 * SECOND),
            ),
            22 => {
                // A hook that outlasts the limit of the drains beside it.
                (world.policy.before_drain, world.policy.drain_timeout) =
                    (true, Some(Duration::from_mins(3)));
                world.on(
                    Op::Evict,
                    0,
                    Mishap::Then(Box::new(|world| {
                        world.strike("long hook");
                        world.faults.hook_time = Some(4 * MINUTE);
                    })),
                );
            }
            _ => {
                let members: Vec<_> = (0..world.vms.len()).filter(|vm| world.vms[*vm].serves).collect();
                let vm = pick(rng, &members);
                world.after(rng.i64(0..2 * MINUTE), move |world| {
                    if world.vms[vm].serves {
                        world.strike("member loss");
                        world.reclaim(vm);
                    }
                });
            }
        }
    }
    // A detach deregisters by itself, so few rolls make that request. Those that do get more than their share.
    if world
        .groups
        .iter()
        .any(|group| group.balancer.is_some() && group.settings.max_surge == Some(Amount::Count(0)))
    {
        let mishaps = [Mishap::CrashAfter, Mishap::CrashDuring, Mishap::LostReply];
        world.on(Op::Deregister, 0, rng.choice(mishaps).unwrap());
    }
    if world.cloud == CloudKind::Grows && one_in(rng, 3) {
        between_grow_and_shrink(world, rng);
    }
    // Likewise, only a worker without a surge is terminated through its pool.
    if one_in(rng, 20) {
        world.on(Op::TerminateInPool, 0, Mishap::CrashDuring);
    }
    world.after(CALM, |world| {
        let Faults { struck, told_no, .. } = std::mem::take(&mut world.faults);
        world.faults = Faults { struck, told_no, ..Faults::default() };
    });
}

/// Whether one of the faults that have `struck` may rightly end a run.
pub fn has_lasting_fault(struck: &BTreeSet<String>) -> bool {
    ["denial", "outage", "failing hook", "recreated during its surge"]
        .iter()
        .any(|fault| struck.contains(*fault))
}

/// Runs the command again and again until it is done, and returns the faults that struck.
pub async fn roll(cloud: CloudKind, seed: u64) -> BTreeSet<String> {
    let (mut world, rng) = (World::new(seed), &mut Rng::with_seed(!seed));
    world.cloud = cloud;
    cluster(&mut world, rng);
    policy(&mut world, rng);
    let settings: Vec<_> =
        world.groups.iter().map(|g| (&g.name, g.target, g.karpenter, g.balancer, &g.settings)).collect();
    world.tell(format!("{:?}\n{settings:?}", world.policy));
    let policy = &world.policy;
    let watchful = policy.fail_on_validate_error
        && !policy.cloud_only
        && policy.wait_for_workloads != WorkloadWait::None;
    if watchful && one_in(rng, 3) {
        return roll_bad_image(world, rng).await;
    }
    if cloud == CloudKind::Detaches && !world.policy.cloud_only && one_in(rng, 8) {
        return roll_obstructed(world, rng).await;
    }
    faults(&mut world, rng);
    let (cloud_only, lag) = (world.policy.cloud_only, world.delays.cloud);
    let mut rival = (!cloud_only && one_in(rng, 6)).then(|| pick(rng, &[0, 100, 20 * SECOND]));
    let sim = Sim::new(world);
    loop {
        let began = sim.now();
        let (first, second) = futures::join!(sim.run(), async {
            pause(rival.take()?).await;
            sim.world().strike("second run");
            Some(sim.run().await)
        });
        let contested = second.is_some();
        let last = second.filter(|ran| ran.outcome() == Some(Outcome::Done)).unwrap_or(first);
        match last.end {
            End::Finished(summary) if summary.outcome == Outcome::Done => break,
            End::Finished(summary) if summary.outcome == Outcome::Stopped => sim.world().strike("stop"),
            // Two pods that came back to one node cannot be judged without their budgets.
            End::Finished(summary)
                if summary.error.as_ref().is_some_and(|error| error.contains("may not be listed")) =>
            {
                sim.world().show_budgets();
                continue;
            }
            End::Finished(summary) if summary.outcome == Outcome::Failed => {
                let lasting = has_lasting_fault(&sim.world().faults.struck);
                assert!(lasting || contested, "passing faults ended the run: {summary:?}");
            }
            // An instance that was chosen by name went away before any run had recorded the choice.
            End::Unplanned(PlanError::Unknown(_)) => return BTreeSet::new(),
            End::Unplanned(PlanError::Kubernetes(_)) => sim.world().refill_lost_control_plane(),
            End::Killed if sim.world().vms.iter().any(|vm| vm.is_detached() && vm.is_alive()) => {
                sim.world().strike("crash during a surge");
            }
            _ => {}
        }
        assert!(began < CALM + MINUTE, "6: the roll does not finish once the faults have stopped");
        // With no lock to wait for and no Node to mark, nothing could tell a new run of a write that the
        // cloud does not show yet.
        pause(pick(rng, &[0, 2 * SECOND, 40 * SECOND]).max(if cloud_only { lag } else { 0 }) + 100).await;
    }
    sim.judge_finished().await;
    std::mem::take(&mut sim.world().faults.struck)
}

/// A roll that kept every invariant.
pub struct Passed {
    /// The faults that struck.
    struck: BTreeSet<String>,
    pub log: String,
}

/// Runs `roll`, which is that of `seed`. If it breaks an invariant, returns the seed.
pub fn try_roll(roll: impl Future<Output = BTreeSet<String>>, seed: u64) -> Result<Passed, u64> {
    let runtime =
        || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let result = std::panic::catch_unwind(AssertUnwindSafe(|| runtime().block_on(roll)));
    let log = write_logs::take(seed);
    result.map(|struck| Passed { struck, log }).map_err(|_| {
        eprintln!("failed with SIM_SEED={seed}");
        seed
    })
}

#[test]
fn rolls_on_a_cloud_that_detaches_keep_every_invariant_and_finish() {
    roll_on(
        CloudKind::Detaches,
        1000,
        "crash during a surge,returning pods,termination protection,queued restore",
    );
}

#[test]
fn rolls_on_a_cloud_that_grows_and_reuses_names_keep_every_invariant_and_finish() {
    roll_on(
        CloudKind::Grows,
        700,
        "crash during a surge,reused name,leftover Node,surge undone,recreated during its surge",
    );
}

#[test]
fn rolls_on_a_cloud_that_refills_on_request_keep_every_invariant_and_finish() {
    roll_on(CloudKind::RefillsOnRequest, 700, "crash after Refill");
}

/// Runs the first `usual_rolls` seeds. Between them, every common fault and each of `own_faults` must strike.
fn roll_on(cloud: CloudKind, usual_rolls: u64, own_faults: &str) {
    let kinds = "stale cloud,stale cache,throttling,server error,outage,denial,stop,second run,spot loss,resize,\
                 foreign mark,dead kubelet,never joined,member loss,missing right,failing hook,stall,\
                 PodsCrash,PodsFlap,PodsHang,TooSmall,FailsHealthCheck,long hook";
    let points = writes(cloud)
        .iter()
        .flat_map(|op| ["crash during", "crash after", "lost reply to"].map(|how| format!("{how} {op:?}")));
    let faults = format!("{kinds},{own_faults},{}", points.collect::<Vec<_>>().join(","));
    roll_many(|seed| roll(cloud, seed), usual_rolls, &faults);
}

/// Runs `roll` for the first `usual_rolls` seeds. Between them, each of `faults` must strike.
pub fn roll_many<F: Future<Output = BTreeSet<String>>>(
    roll: impl Fn(u64) -> F + Sync,
    usual_rolls: u64,
    faults: &str,
) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    if let Some(seed) = number("SIM_SEED") {
        return assert!(try_roll(roll(seed), seed).is_ok());
    }
    let (next, rolls) = (AtomicU64::new(0), number("SIM_ROLLS").unwrap_or(usual_rolls));
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        seeds
            .take_while(|seed| *seed < rolls)
            .map(|seed| Ok(try_roll(roll(seed), seed)?.struck))
            .collect::<Vec<Result<_, u64>>>()
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    let failed: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    assert!(failed.is_empty(), "these seeds failed; replay one with SIM_SEED: {failed:?}");

    let struck: BTreeSet<_> = results.into_iter().flatten().flatten().collect();
    let missed: Vec<_> = faults.split(',').filter(|fault| !struck.contains(*fault)).collect();
    assert!(missed.is_empty() || rolls < usual_rolls, "these faults never struck: {missed:?}");
}
