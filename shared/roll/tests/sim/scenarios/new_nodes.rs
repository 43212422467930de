//! New nodes that Kubernetes calls Ready and that are no good, and what a rerun or an abort does then.

use kops_roll::WorkloadWait;

use super::*;
use crate::kube::CORDON;

/// Three workers that run two replicas of `web` each, and whose replacements have `defect`.
fn bad_image(defect: Defect) -> World {
    let mut world = workers(3);
    world.add_app(app("web", 6));
    world.groups[NODES].defect = Some(defect);
    world
}

#[tokio::test(start_paused = true)]
async fn pods_that_crash_on_new_nodes_stop_the_roll_at_the_first_pod() {
    let sim = Sim::new(bad_image(Defect::PodsCrash));
    sim.run().await.ended_naming(Outcome::Failed, &["Deployment default/web", "nodes-3", "CrashLoopBackOff"]);
    assert!(sim.now() < 4 * MINUTE);
    assert_eq!((sim.terminated().len(), sim.world().apps[0].fewest_ready), (0, 5));
    sim.assert_no_marks();
}

#[tokio::test(start_paused = true)]
async fn pods_that_are_ready_between_crashes_never_start_or_do_not_fit_cost_no_node() {
    for (defect, cause) in [
        (Defect::PodsFlap, "CrashLoopBackOff"),
        (Defect::PodsHang, "ready on a new node"),
        (Defect::TooSmall, "Insufficient"),
    ] {
        let mut world = bad_image(defect);
        world.groups[NODES].slots = 2;
        let sim = Sim::new(world);
        sim.run().await.ended_naming(Outcome::Failed, &["default/web", cause]);
        assert_eq!(sim.terminated(), [""; 0], "{defect:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_new_node_on_which_pods_crash_stops_the_roll_too() {
    let mut world = bad_image(Defect::PodsCrash);
    world.groups[NODES].good_launches = 1;
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["nodes-4", "CrashLoopBackOff"]);
    assert_eq!(sim.terminated(), ["nodes-0"]);
}

#[tokio::test(start_paused = true)]
async fn neither_a_rerun_nor_an_abort_takes_the_node_that_a_bad_image_left() {
    for defect in [Defect::PodsCrash, Defect::PodsHang] {
        let mut world = workers(1);
        world.add_app(app("web", 1));
        world.groups[NODES].defect = Some(defect);
        let sim = Sim::new(world);
        for abort in [false, false, true, true, false] {
            sim.world().policy.selection.abort = abort;
            sim.run().await.ended(Outcome::Failed);
            pause(30 * MINUTE).await;
        }
        assert_eq!((sim.terminated().len(), sim.writes(&[Op::Cordon]).len()), (0, 1), "{defect:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_plan_of_an_abort_says_which_instance_stays_and_why() {
    let sim = Sim::new(bad_image(Defect::PodsCrash));
    sim.run().await.ended(Outcome::Failed);
    sim.world().policy.selection.abort = true;
    let plan = sim.plan().await;
    let kept = plan.warnings.iter().find(|warning| warning.kind == "kept").unwrap();
    assert_eq!((plan.to_replace(), kept.name.as_str()), (0, "nodes-0"));
    assert_names(&kept.message, &["CrashLoopBackOff"]);
}

#[tokio::test(start_paused = true)]
async fn once_the_image_is_mended_the_bad_node_goes_before_any_good_one() {
    let sim = Sim::new(bad_image(Defect::PodsCrash));
    sim.run().await.ended(Outcome::Failed);
    sim.world().mend_image();
    sim.finish().await;
    assert_eq!(sim.terminated()[0], "nodes-3");
}

#[tokio::test(start_paused = true)]
async fn with_none_moved_workloads_are_not_watched() {
    let mut world = bad_image(Defect::PodsCrash);
    world.policy.wait_for_workloads = WorkloadWait::None;
    Sim::new(world).finish().await;
}

#[tokio::test(start_paused = true)]
async fn what_was_failing_before_the_roll_does_not_stop_it() {
    let mut world = workers(3);
    world.add_app(App { broken: true, ..app("broken", 3) });
    world.add_app(app("web", 3));
    Sim::new(world).finish().await;
}

#[tokio::test(start_paused = true)]
async fn only_the_first_drain_waits_for_a_slow_start() {
    let mut world = workers(3);
    world.add_app(App { start: 5 * MINUTE, ..app("slow", 3) });
    let sim = Sim::new(world);
    sim.finish().await;
    let ends = sim.terminations();
    assert!(ends[0].0 > 5 * MINUTE && ends[2].0 < ends[0].0 + 2 * MINUTE, "{ends:?}");
}

#[tokio::test(start_paused = true)]
async fn a_crash_that_passes_only_delays_the_roll() {
    let mut world = bad_image(Defect::PodsFlap);
    world.after(80 * SECOND, |world| {
        world.groups[NODES].defect = None;
        world.vms.iter_mut().for_each(|vm| vm.defect = None);
        world.pods.iter_mut().for_each(|pod| pod.first_crash = None);
    });
    Sim::new(world).finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_taint_that_only_new_nodes_keep_is_named_and_no_old_node_is_drained() {
    for key in ["storage.example.com/agent-not-ready", "example.com/quarantine"] {
        let sim = Sim::new(bad_image(Defect::Taint(key)));
        for abort in [false, false, true] {
            sim.world().policy.selection.abort = abort;
            let cause = if abort { "left something behind" } else { key };
            let End::Finished(summary) = sim.run().await.end else { panic!("the run did not end") };
            assert_names(&summary.error.unwrap(), &[cause]);
        }
        assert_eq!(sim.writes(&[Op::Cordon]), []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_taint_that_the_spec_asks_for_or_all_old_nodes_have_is_fine() {
    let mut world = workers(2);
    world.groups[NODES].spec_taint = Some("team");
    Sim::new(world).finish().await;

    let mut world = workers(2);
    world.members(NODES).into_iter().for_each(|vm| world.taint(vm, "team"));
    world.groups[NODES].defect = Some(Defect::Taint("team"));
    Sim::new(world).finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_is_cordoned_is_no_replacement() {
    let mut world = workers(1);
    world.groups[NODES].settings = limits("1", "1");
    world.after(41 * SECOND, |world| world.mark(world.find("nodes-1"), CORDON));
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["nodes-1, which is cordoned"]);
    assert_eq!(sim.terminated(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_drained_node_is_kept_when_its_replacement_fails_during_the_drain() {
    let mut world = workers(2);
    world.on(Op::Cordon, 0, then(|world| world.set_ready(world.find("nodes-2"), "False")));
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["nodes-2, which is not ready"]);
    assert_eq!(sim.terminated(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_staying_node_with_a_taint_is_a_blocker_like_a_cordoned_one() {
    let mut world = World::new(0);
    world.add_control_plane(1, false);
    world.add_group("nodes", Role::Node, 3, 2);
    world.taint(world.find("nodes-2"), "example.com/quarantine");
    let sim = Sim::new(world);
    sim.run()
        .await
        .ended_naming(Outcome::Refused, &["nodes-2 tainted example.com/quarantine", "--max-unavailable 1"]);
    sim.world().policy.overrides = limits("", "1");
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_run_that_follows_a_kill_keeps_the_node_that_the_moved_pod_needs() {
    for (defect, stop) in [(Defect::TooSmall, SECOND), (Defect::PodsCrash, 2 * MINUTE)] {
        let mut world = workers(1);
        world.add_app(App { kind: "StatefulSet", stop, ..app("db", 1) });
        world.groups[NODES].defect = Some(defect);
        world.on(Op::Evict, 0, Mishap::CrashAfter);
        let sim = Sim::new(world);
        assert!(matches!(sim.run().await.end, End::Killed));
        sim.world().set_pods_unready(0);
        sim.run().await.ended_naming(Outcome::Failed, &["default/db"]);
        assert_eq!(sim.terminated(), [""; 0], "{defect:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_on_an_old_node_that_has_long_passed_excuses_nothing() {
    let mut world = workers(1);
    world.add_app(App { broken: true, ..app("web", 1) });
    world.groups[NODES].defect = Some(Defect::PodsCrash);
    world.delays.boot = 2 * MINUTE;
    world.after(5 * SECOND, |world| {
        world.apps[0].broken = false;
        let pod = world.pods.iter_mut().find(|pod| pod.app.is_some()).unwrap();
        let pod = std::sync::Arc::make_mut(&mut pod.pod);
        (pod.ready, pod.trouble) = (true, None);
    });
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["default/web fails"]);
    assert_eq!(sim.terminated(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_outdated_instance_that_another_group_gains_does_not_make_a_rerun_forget() {
    let mut world = workers(1);
    world.add_app(app("web", 1));
    world.groups[NODES].defect = Some(Defect::PodsCrash);
    let other = world.add_group("other", Role::Node, 1, 0);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Failed);
    sim.world().resize(other, 2);
    sim.world().settle();
    pause(MINUTE).await;
    let added = sim.world().find("other-1");
    sim.world().annotate(added);
    sim.world().select();
    sim.run().await.ended_naming(Outcome::Failed, &["default/web fails"]);
    assert_eq!(sim.terminated(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_deployment_that_lands_on_a_new_node_stops_neither_the_run_nor_the_next() {
    let mut world = workers(3);
    world.add_app(app("web", 3));
    world.on(Op::Terminate, 0, then(|world| _ = world.add_app(App { broken: true, ..app("typo", 1) })));
    world.on(Op::Terminate, 1, Mishap::CrashAfter);
    let sim = Sim::new(world);
    assert!(matches!(sim.run().await.end, End::Killed));
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn the_first_drains_of_parallel_groups_risk_one_pod_of_a_workload_between_them() {
    let mut world = workers(1);
    world.add_group("second", Role::Node, 1, 1);
    world.add_group("third", Role::Node, 1, 1);
    world.add_app(App { start: 6 * SECOND, ..App::new("web", 3) });
    world.groups.iter_mut().for_each(|group| group.defect = Some(Defect::PodsCrash));
    (world.policy.max_parallel_groups, world.policy.max_draining) = (3, Some(3));
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["CrashLoopBackOff"]);
    assert_eq!(sim.world().apps[0].fewest_ready, 2);
}
