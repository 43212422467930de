//! Soaks, checks and rollbacks, also with a crash after each of their writes.

use kops_roll::{
    blocker::Kind,
    report::DetailedEvent,
    steering::{Ask, Steering},
};

use super::*;
use crate::{cloud::CloudKind, kube::CORDON, random::writes};

const SOAK: Ms = 10 * MINUTE;

/// Three workers behind a load balancer, with two replicas of `web` each, to be soaked.
fn soaked() -> World {
    let mut world = workers(3);
    world.add_balancer(NODES, 10 * SECOND);
    world.add_app(app("web", 6));
    world.steering.soak = Some(Duration::from_millis(SOAK as u64));
    world
}

/// The same, with a check that fails during the soak.
fn failing_check() -> World {
    let mut world = soaked();
    (world.steering.check, world.fails_check_after_drains) = (true, Some(NODES));
    world
}

fn on_cloud(cloud: CloudKind, mut world: World) -> Sim {
    world.cloud = cloud;
    Sim::new(world)
}

impl Sim {
    fn steer(&self, change: impl FnOnce(&mut Steering)) {
        let mut world = self.world();
        world.steering = Steering::default();
        change(&mut world.steering);
    }

    async fn roll_back(&self) -> Ran {
        self.steer(|steering| steering.rollback = true);
        let ran = self.run_despite_crashes().await;
        self.steer(|_| {});
        ran
    }

    /// The instances that the ready pods of the first app are on.
    fn hosts_of_ready_pods(&self) -> Vec<String> {
        let world = self.world();
        let pods =
            world.pods.iter().filter(|pod| pod.app == Some(0) && pod.pod.ready && !pod.pod.terminating);
        let mut hosts: Vec<_> = pods.map(|pod| world.vms[pod.vm.unwrap()].id.to_string()).collect();
        hosts.sort();
        hosts
    }

    /// Runs the command, and makes `change` once the soak has lasted for a while.
    async fn run_and_during_the_soak(&self, change: impl AsyncFnOnce()) -> Ran {
        let later = async {
            pause(8 * MINUTE).await;
            change().await;
        };
        futures::join!(self.run(), later).0
    }
}

/// Makes every new node go on to crash the pods that it has.
fn break_new_nodes(world: &mut World) {
    let new: Vec<_> = (0..world.vms.len()).filter(|vm| world.vms[*vm].launched >= 0).collect();
    new.into_iter().for_each(|vm| world.crash_pods_on(vm));
}

#[tokio::test(start_paused = true)]
async fn old_instances_stay_until_the_soak_after_the_last_drain_is_over() {
    let sim = Sim::new(soaked());
    let plan = sim.plan().await;
    assert_eq!(plan.shape.most_extra_instances, 3);
    assert_names(
        &plan.warnings.iter().find(|it| it.kind == "soak").unwrap().message,
        &["3 old", "0.5 instance-hours"],
    );
    sim.finish().await;
    let (last_eviction, ends) = (sim.writes(&[Op::Evict]).pop().unwrap().0, sim.terminations());
    assert!(ends[0].0 > last_eviction + SOAK && ends[2].0 < last_eviction + SOAK + 30 * SECOND, "{ends:?}");
}

#[tokio::test(start_paused = true)]
async fn where_nothing_can_be_kept_a_soak_is_a_wait_and_a_rerun_repeats_only_the_unfinished_one() {
    let mut world = World::new(0);
    world.add_control_plane(3, true);
    world.steering.soak = soaked().steering.soak;
    world.on(Op::Terminate, 1, Mishap::CrashAfter);
    let sim = Sim::new(world);
    assert!(
        sim.plan().await.warnings.iter().any(|it| it.kind == "soak" && it.message.contains("only a wait"))
    );
    sim.run().await;
    sim.finish().await;
    let ends = sim.terminations();
    for gap in [ends[1].0 - ends[0].0, ends[2].0 - ends[1].0] {
        assert!((SOAK..SOAK + 5 * MINUTE).contains(&gap), "{ends:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_node_that_fails_for_a_moment_begins_the_soak_afresh() {
    let sim = Sim::new(soaked());
    let flap = async || {
        let vm = sim.world().find("nodes-3");
        sim.world().after(0, move |world| world.set_ready(vm, "False"));
        sim.world().after(20 * SECOND, move |world| world.set_ready(vm, "True"));
    };
    sim.run_and_during_the_soak(flap).await.ended(Outcome::Done);
    assert!(sim.terminations()[0].0 > 8 * MINUTE + SOAK);
}

#[tokio::test(start_paused = true)]
async fn a_group_that_keeps_flapping_fails_its_soak_and_gets_its_old_nodes_back() {
    let mut world = soaked();
    for minute in (8..120).step_by(7) {
        world.after(minute * MINUTE, |world| world.set_ready(world.find("nodes-3"), "False"));
        world.after(minute * MINUTE + 20 * SECOND, |world| world.set_ready(world.find("nodes-3"), "True"));
    }
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["did not stay healthy for 10m", "nodes-3"]);
    assert_eq!(sim.terminated(), [""; 0]);
    sim.assert_no_marks();
}

#[tokio::test(start_paused = true)]
async fn a_node_that_an_autoscaler_adds_does_not_begin_the_soak_afresh() {
    let sim = Sim::new(soaked());
    let scale_up = async || sim.world().after(0, |world| world.resize(NODES, 4));
    sim.run_and_during_the_soak(scale_up).await.ended(Outcome::Done);
    assert!(sim.terminations()[0].0 < 8 * MINUTE + SOAK);
}

#[tokio::test(start_paused = true)]
async fn pods_that_hang_on_a_later_node_fail_the_soak() {
    let mut world = soaked();
    (world.groups[NODES].defect, world.groups[NODES].good_launches) = (Some(Defect::PodsHang), 2);
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["Deployment default/web to be ready"]);
    assert_eq!(sim.terminated(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn neither_an_abort_nor_a_rerun_without_the_flag_ends_what_a_soak_keeps() {
    let sim = Sim::new(failing_check());
    sim.run().await.ended_naming(Outcome::Failed, &["the check failed for nodes"]);
    sim.steer(|_| {});
    sim.world().policy.selection.abort = true;
    for _ in 0..2 {
        sim.run().await.ended(Outcome::Failed);
    }
    sim.world().policy.selection.abort = false;
    let began = sim.now();
    sim.finish().await;
    assert!(sim.terminations()[0].0 > began + SOAK);
}

#[tokio::test(start_paused = true)]
async fn a_stop_leaves_the_kept_instances_cordoned_and_a_soak_of_zero_ends_them() {
    let sim = Sim::new(soaked());
    let stop = async || sim.ask(Ask::Stop).await.unwrap();
    assert_names(
        &sim.run_and_during_the_soak(stop).await.ended(Outcome::Stopped).notes.join("\n"),
        &["3 old instance(s) are kept"],
    );
    let cordoned: Vec<_> =
        sim.world().marks_left().into_iter().filter(|mark| mark.ends_with(CORDON)).collect();
    assert_eq!(cordoned, ["nodes-0 cordon", "nodes-1 cordon", "nodes-2 cordon"]);

    // A roll of another group leaves them as they are.
    sim.steer(|_| {});
    sim.world().policy.selection.groups.insert("cp0".into());
    let marks = sim.world().marks_left();
    sim.run().await.ended(Outcome::Done);
    assert_eq!(sim.world().marks_left(), marks);

    sim.world().policy.selection.groups.clear();
    sim.steer(|steering| steering.soak = Some(Duration::ZERO));
    let began = sim.now();
    sim.finish().await;
    assert!(sim.terminations()[2].0 < began + MINUTE);
}

#[tokio::test(start_paused = true)]
async fn a_roll_of_another_group_does_not_end_a_soak() {
    let mut world = failing_check();
    world.add_group("other", Role::Node, 1, 1);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Failed);
    sim.steer(|_| {});
    sim.world().policy.selection.groups.insert("other".into());
    sim.run().await.ended(Outcome::Done);
    sim.world().policy.selection.groups.clear();
    let (began, warnings) = (sim.now(), sim.plan().await.warnings);
    assert!(warnings.iter().any(|it| it.kind == "check"), "{warnings:?}");
    sim.finish().await;
    assert!(sim.terminations()[1].0 > began + SOAK);
}

#[tokio::test(start_paused = true)]
async fn limits_hold_the_old_nodes_that_a_rollback_has_put_back_and_still_get_through() {
    let sim = Sim::new(failing_check());
    sim.run().await.ended(Outcome::Failed);
    sim.roll_back().await.ended(Outcome::Done);
    // The revert outdates the control plane too, which goes before the workers that are in flight.
    sim.world().revert_spec(0);
    sim.world().revert_spec(NODES);
    sim.steer(|steering| steering.limit = Some(1));
    // This run fails before the workers' turn, so an abort would still put the bad nodes back.
    sim.world().policy.timeout = Some(Duration::from_secs(2));
    sim.run().await.ended(Outcome::Failed);
    sim.world().policy.timeout = None;
    pause(5 * MINUTE).await;
    sim.world().policy.selection.abort = true;
    assert!(sim.plan().await.blockers().iter().any(|it| it.kind == Kind::RolledBack));
    sim.world().policy.selection.abort = false;
    for terminated in [4, 5, 6] {
        assert!(sim.run().await.is_partial());
        assert_eq!(sim.terminated().len(), terminated);
    }
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_rollback_blocks_a_group_that_had_not_begun_and_one_with_a_bad_node_of_an_earlier_try() {
    let mut world = failing_check();
    world.add_group("other", Role::Node, 1, 1);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Failed);
    sim.roll_back().await.ended(Outcome::Done);
    let earlier_try = sim.world().find("nodes-3");
    sim.world().after(0, move |world| world.vms[earlier_try].version = 0);
    for group in ["nodes", "other"] {
        sim.world().policy.selection.groups = [group.into()].into();
        sim.run().await.ended_naming(Outcome::Refused, &["rolled-back", group]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_abort_does_not_end_the_old_node_that_a_failed_check_has_left() {
    let mut world = workers(2);
    (world.steering.check, world.faults.check_fails_from) = (true, Some(0));
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Failed);
    sim.steer(|_| {});
    sim.world().policy.selection.abort = true;
    sim.run().await.ended(Outcome::Failed);
    assert_eq!(sim.terminated(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn without_a_soak_the_check_runs_once_and_before_the_first_old_node_goes() {
    for (surge, terminated_at_failure) in [("2", 0), ("0", 1)] {
        let mut world = workers(3);
        world.groups[NODES].settings = limits(surge, "");
        (world.steering.check, world.faults.check_fails_from) = (true, Some(0));
        let sim = Sim::new(world);
        // The rerun begins with the check, so it takes no further node either.
        for _ in 0..2 {
            sim.run().await.ended_naming(Outcome::Failed, &["the check failed"]);
            assert_eq!((sim.terminated().len(), sim.writes(&[Op::Cordon]).len()), (terminated_at_failure, 1));
        }
        sim.world().faults.check_fails_from = None;
        sim.finish().await;
        assert_eq!(sim.world().checks.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollback_moves_crashing_pods_at_once_and_then_blocks_the_same_template() {
    let mut world = soaked();
    world.groups[NODES].balancer = Some(MINUTE / 2);
    let sim = Sim::new(world);
    let ran = sim.run_and_during_the_soak(async || break_new_nodes(&mut sim.world())).await;
    ran.ended_naming(Outcome::Failed, &["CrashLoopBackOff"]);
    let (began, launched) = (sim.now(), sim.world().vms.len());
    sim.roll_back().await.ended(Outcome::Done);
    assert!(sim.writes(&[Op::Evict]).pop().unwrap().0 < began + 10 * SECOND);
    assert_eq!(sim.hosts_of_ready_pods(), ["nodes-0", "nodes-0", "nodes-1", "nodes-1", "nodes-2", "nodes-2"]);
    assert_eq!((sim.terminated().len(), sim.world().vms.len()), (0, launched));

    for abort in [false, true] {
        sim.world().policy.selection.abort = abort;
        sim.run().await.ended_naming(Outcome::Refused, &["rolled-back"]);
    }
    sim.world().policy.selection.abort = false;
    sim.world().revert_spec(NODES);
    sim.finish().await;
    assert_eq!(sim.terminated()[..3], ["nodes-3", "nodes-4", "nodes-5"]);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_of_pods_that_work_keeps_the_app_serving() {
    let sim = Sim::new(failing_check());
    sim.run().await.ended(Outcome::Failed);
    sim.world().apps[0].fewest_ready = 6;
    sim.roll_back().await.ended(Outcome::Done);
    assert_eq!(sim.world().apps[0].fewest_ready, 5);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_takes_out_only_as_many_new_nodes_as_old_ones_are_left() {
    let mut world = workers(3);
    world.add_app(app("web", 6));
    (world.groups[NODES].defect, world.groups[NODES].good_launches) = (Some(Defect::PodsCrash), 1);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Failed);
    sim.steer(|steering| steering.rollback = true);
    assert!(
        sim.plan().await.warnings.iter().any(|it| it.kind == "no-room" && it.message.starts_with("1 new"))
    );
    let ran = sim.roll_back().await;
    ran.ended_naming(Outcome::Failed, &["1 new node(s) stay in service"]);
    assert_names(&ran.ended(Outcome::Failed).notes.join("\n"), &["nodes-3"]);
    assert!(sim.world().vms.iter().all(|vm| vm.is_cordoned() == (vm.id.as_str() == "nodes-4")));
    assert_eq!(sim.hosts_of_ready_pods().len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_budget_that_holds_crashing_pods_is_named_soon_with_the_way_out() {
    let mut world = soaked();
    world.apps[0].budgets.push(5);
    let sim = Sim::new(world);
    sim.run_and_during_the_soak(async || break_new_nodes(&mut sim.world())).await.ended(Outcome::Failed);
    let began = sim.now();
    let ran = sim.roll_back().await;
    ran.ended_naming(Outcome::Failed, &["budget default/web-budget-0"]);
    assert_names(
        &ran.ended(Outcome::Failed).notes.join("\n"),
        &["holds 6 pod(s)", "kubectl delete pod -n default web-"],
    );
    assert!(sim.now() < began + 2 * MINUTE);
    assert_eq!(sim.world().vms.iter().filter(|vm| vm.is_cordoned()).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_roll_that_was_taken_back_can_be_told_to_go_on_all_the_same() {
    for cloud in [CloudKind::Detaches, CloudKind::Grows] {
        let sim = on_cloud(cloud, failing_check());
        sim.run().await.ended(Outcome::Failed);
        sim.roll_back().await.ended(Outcome::Done);
        sim.world().ignored.push(Kind::RolledBack);
        sim.world().vms.iter_mut().for_each(|vm| vm.selected |= vm.was_rejected);
        sim.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_not_taken_back_once_an_operator_has_interrupted_the_roll() {
    let mut world = soaked();
    world.steering.rollback_on_failure = true;
    let sim = Sim::new(world);
    let ran = sim.run_and_during_the_soak(async || sim.ask(Ask::Interrupt).await.unwrap()).await;
    ran.ended_naming(Outcome::Failed, &["operator has ended the roll"]);
    assert!(!ran.detailed_events.iter().any(|(_, event)| matches!(event, DetailedEvent::RollingBack { .. })));
    assert!(sim.now() < 9 * MINUTE && sim.world().request.is_none());
}

/// Runs `scenario` once for each write that it makes, with a crash just before or after that write.
/// The scenario arms the crash at the start of the part that it is about.
pub(super) async fn with_each_crash(base: fn() -> World, scenario: impl AsyncFn(&Sim, &dyn Fn())) {
    let mut crashes = 0;
    for cloud in [CloudKind::Detaches, CloudKind::Grows] {
        for &op in writes(cloud).iter().chain(&[Op::Register]).collect::<std::collections::BTreeSet<_>>() {
            // The lock is renewed every few seconds, so only some of those writes are tried.
            let skips = (0..).map(|n| if op == Op::PutLease { n * n } else { n });
            for skip in skips {
                let sim = on_cloud(cloud, base());
                let crash = || if skip % 3 == 2 { Mishap::CrashDuring } else { Mishap::CrashAfter };
                scenario(&sim, &|| sim.world().on(op, skip, crash())).await;
                if !sim.world().faults.struck.iter().any(|fault| fault.starts_with("crash")) {
                    break;
                }
                crashes += 1;
            }
        }
    }
    assert!(crashes > 30, "only {crashes} crashes");
}

#[tokio::test(start_paused = true)]
async fn a_soak_is_finished_after_a_crash_at_any_write() {
    let short = || {
        let mut world = soaked();
        (world.steering.soak, world.steering.check) = (Some(Duration::from_mins(1)), true);
        world
    };
    with_each_crash(short, async |sim, arm| {
        arm();
        sim.run_despite_crashes().await.ended(Outcome::Done);
        sim.judge_finished().await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_rollback_is_finished_after_a_crash_at_any_write() {
    with_each_crash(soaked, async |sim, arm| {
        // A stop leaves the old nodes cordoned, so the rollback has to put them back itself.
        let stop = async {
            pause(5 * MINUTE).await;
            sim.ask(Ask::Stop).await.unwrap();
        };
        futures::join!(sim.run(), stop).0.ended(Outcome::Stopped);
        sim.world().crash_pods_on(4);
        arm();
        sim.roll_back().await.ended(Outcome::Done);
        sim.world().faults.mishaps.clear();
        let hosts = sim.hosts_of_ready_pods();
        assert!(hosts.len() == 6 && hosts.iter().all(|id| id.as_str() < "nodes-3"), "{hosts:?}");
        assert!(sim.world().vms[1..4].iter().all(|vm| vm.target.is_some()));
        sim.world().revert_spec(NODES);
        sim.finish().await;
    })
    .await;
}
