//! Random rolls that cannot finish. They must stop without harm, however often they are run.

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
use kops_model::Role;
use kops_roll::event::Outcome;

use crate::{
    faults::{Mishap, Op},
    harness::{Sim, pause},
    random::{pick, writes},
    world::{App, Defect, MINUTE, SECOND, World},
};

/// The group's good nodes that are still there, and each application's ready pods on good nodes.
fn what_works(sim: &Sim, group: usize) -> Vec<usize> {
    let world = sim.world();
    let good = |vm: usize| world.vms[vm].runs() && world.vms[vm].defect.is_none();
    let nodes =
        world.members(group).into_iter().filter(|vm| good(*vm) && world.is_capacity(&world.vms[*vm])).count();
    let pods = (0..world.apps.len()).map(|app| {
        let pods =
            world.pods.iter().filter(|pod| pod.app == Some(app) && pod.pod.ready && !pod.pod.terminating);
        pods.filter(|pod| pod.vm.is_some_and(good)).count()
    });
    [nodes].into_iter().chain(pods).collect()
}

/// Rolls one group onto an image with a defect. If that stops the roll, neither a rerun nor an abort
/// may make things worse, and once the image is mended the roll must finish.
pub async fn roll_bad_image(mut world: World, rng: &mut Rng) -> BTreeSet<String> {
    use Defect::*;
    let defect =
        pick(rng, &[PodsCrash, PodsFlap, PodsHang, TooSmall, Taint("example.com/broken"), FailsHealthCheck]);
    let group = world.groups.iter().position(|group| group.name == "a").unwrap();
    (world.groups[group].defect, world.groups[group].good_launches) = (Some(defect), pick(rng, &[0, 0, 1]));
    // The replicas of a group's only node could not stay ready without a surge.
    let replicas = if world.groups[group].target > 1 { rng.usize(1..=4) } else { 1 };
    world.add_app(App { group: Some(group), ..App::new("shop", replicas) });
    world.policy.validation_timeout = Duration::from_mins(4);
    world.on(pick(rng, writes(world.cloud)), rng.usize(..8), Mishap::CrashAfter);
    let sim = Sim::new(world);
    let ran = sim.run_despite_crashes().await;
    sim.world().faults.mishaps.clear();
    if ran.outcome() == Some(Outcome::Failed) {
        sim.world().strike(format!("{defect:?}"));
        for abort in [false, false, true] {
            pause(pick(rng, &[20 * SECOND, 20 * MINUTE])).await;
            let before = what_works(&sim, group);
            sim.world().policy.selection.abort = abort;
            sim.run().await;
            pause(MINUTE).await;
            let after = what_works(&sim, group);
            let lost_pods = before[1..].iter().zip(&after[1..]).any(|(before, after)| after < before);
            let may_have_lost_a_node = abort && !matches!(defect, PodsCrash | PodsFlap);
            assert!(
                after[0] >= before[0] || may_have_lost_a_node && !lost_pods,
                "11: {before:?} became {after:?}"
            );
        }
        sim.world().policy.selection.abort = false;
        // The other selections do not take in what has become outdated.
        if sim.world().policy.selection.instances.is_empty() && !sim.world().policy.selection.force {
            sim.world().mend_image();
            pause(MINUTE).await;
            // Pods may move from one bad node to the next, unless the operator follows the error's advice.
            if sim.run().await.outcome() != Some(Outcome::Done) {
                sim.world().empty_bad_nodes();
                pause(MINUTE).await;
                assert_eq!(
                    sim.run().await.outcome(),
                    Some(Outcome::Done),
                    "6: a mended roll does not finish"
                );
            }
            sim.judge_finished().await;
        }
    }
    std::mem::take(&mut sim.world().faults.struck)
}

/// Rolls a cluster in which something must not be terminated, with the rights to see that denied at random.
pub async fn roll_obstructed(mut world: World, rng: &mut Rng) -> BTreeSet<String> {
    let workers: Vec<_> = (0..world.vms.len())
        .filter(|vm| world.role(*vm) == Role::Node && world.vms[*vm].is_ready())
        .collect();
    let vm = pick(rng, &workers);
    world.policy.drain_timeout = Some(Duration::from_mins(2));
    match rng.u32(..3) {
        0 => {
            world.strike("returning pods");
            world.add_app(App { pinned_to: Some(vm), budgets: vec![1], ..App::new("pair", 2) });
            world.budgets_hidden = rng.bool();
        }
        1 => {
            world.strike("termination protection");
            world.after(pick(rng, &[0, 2 * SECOND]), move |world| {
                world.vms[vm].termination_protected = world.vms[vm].runs() && !world.vms[vm].ended
            });
            world.faults.denied.extend(rng.bool().then_some(Op::ReadProtection));
        }
        _ => {
            world.strike("queued restore");
            world.queued_restore = Some("backup-1");
        }
    }
    let sim = Sim::new(world);
    for _ in 0..2 {
        sim.run().await;
        pause(20 * SECOND).await;
    }
    std::mem::take(&mut sim.world().faults.struck)
}
