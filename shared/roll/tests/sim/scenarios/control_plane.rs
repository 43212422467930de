//! etcd members and API servers.

use kops_etcd::{
    backup::{Backup, Backups},
    stored::Stored,
};
use kops_roll::{blocker::Kind, plan::BlockerKind};

use super::*;

fn outdated(members: usize) -> World {
    let mut world = World::new(0);
    world.add_control_plane(members, true);
    world.add_group("nodes", Role::Node, 2, 2);
    world
}

#[tokio::test(start_paused = true)]
async fn a_new_member_that_does_not_serve_stops_the_roll_whatever_the_flags() {
    for fail_on_validate_error in [true, false] {
        let mut world = outdated(3);
        world.groups[0].bad_etcd = true;
        world.policy.fail_on_validate_error = fail_on_validate_error;
        let sim = Sim::new(world);
        sim.run().await.ended_naming(Outcome::Failed, &["cp0-1", "etcd"]);
        assert_eq!(sim.terminated(), ["cp0-0"]);
        assert_eq!(sim.writes(&[Op::Cordon]).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_down_is_replaced_first() {
    let mut world = outdated(3);
    let down = world.find("cp2-0");
    world.vms[down].serves = false;
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated()[..3], ["cp2-0", "cp0-0", "cp1-0"]);
}

#[tokio::test(start_paused = true)]
async fn a_drained_member_is_spared_when_another_fails() {
    let mut world = outdated(3);
    world.policy.post_drain_delay = Duration::from_secs(30);
    world.on(Op::Cordon, 0, then(|world| world.reclaim(world.find("cp2-0"))));
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.when(Op::Terminate, "cp0-0") > sim.when(Op::Cordon, "cp0-0") + MINUTE);
}

#[tokio::test(start_paused = true)]
async fn a_member_goes_only_after_its_peers_were_watched_and_a_new_peer_for_the_whole_min_ready() {
    for (peer_is_new, seconds) in [(false, 5..10), (true, 60..70)] {
        let mut world = outdated(3);
        (world.policy.post_drain_delay, world.policy.min_ready) = (Duration::ZERO, Duration::from_mins(1));
        if peer_is_new {
            let peer = world.find("cp2-0");
            world.vms[peer].launched = world.now - MINUTE;
        }
        let sim = Sim::new(world);
        sim.finish().await;
        let first = sim.terminations()[0].0 / SECOND;
        assert!(seconds.contains(&first), "{first} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_has_just_recovered_must_serve_for_the_whole_min_ready() {
    let mut world = outdated(3);
    world.policy.min_ready = Duration::from_mins(1);
    let peer = world.find("cp2-0");
    world.on(
        Op::Cordon,
        0,
        then(move |world| {
            world.vms[peer].serves = false;
            world.after(10 * SECOND, move |world| world.vms[peer].serves = true);
        }),
    );
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.when(Op::Terminate, "cp0-0") >= 70 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_rerun_watches_every_peer_for_the_whole_min_ready() {
    let mut world = outdated(3);
    world.policy.min_ready = Duration::from_mins(1);
    world.on(Op::Cordon, 0, Mishap::Stop);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Stopped);
    let rerun = sim.now();
    sim.finish().await;
    assert!(sim.terminations()[0].0 >= rerun + MINUTE);
}

#[tokio::test(start_paused = true)]
async fn while_etcd_changes_its_version_every_peer_is_watched_for_two_minutes() {
    let mut world = outdated(3);
    let newest = Backup {
        name: "backup-1".into(),
        time: jiff::Timestamp::UNIX_EPOCH,
        etcd_version: Some("3.5.21".into()),
        bytes: 1 << 20,
        complete: true,
    };
    let backups =
        Backups { newest: Some(newest), wanted_version: Some("3.6.5".into()), pending_restore: false };
    world.stored_etcd = Some(Stored { backups: [("main".into(), backups)].into(), ..Stored::default() });
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.terminations()[0].0 >= 2 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn an_unready_control_plane_node_blocks_workers() {
    let mut world = World::new(0);
    world.add_control_plane(3, false);
    world.add_group("nodes", Role::Node, 2, 2);
    world.set_ready(world.find("cp1-0"), "False");
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Refused, &["cp1-0", "not ready"]);
    sim.world().policy.ignored.insert(BlockerKind::Etcd);
    sim.finish().await;
}

#[tokio::test(start_paused = true)]
async fn an_unready_api_server_node_blocks_workers() {
    let mut world = workers(2);
    world.add_group("api", Role::ApiServer, 1, 0);
    world.set_ready(world.find("api-0"), "False");
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["API server api-0"]);
    assert_eq!(sim.writes(&[Op::Tag, Op::Cordon]), []);
}

#[tokio::test(start_paused = true)]
async fn a_lone_control_plane_node_is_replaced_across_the_outage() {
    let sim = Sim::new(outdated(1));
    assert!(sim.finish().await.ended(Outcome::Done).seconds_by_cause["outages"] > 30.0);
    assert_eq!(sim.terminated(), ["cp0-0", "nodes-0", "nodes-1"]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_terminated_in_an_outage_that_outlasts_the_lease() {
    let mut world = outdated(3);
    world.on(Op::Cordon, 1, then(|world| world.faults.api_down_until = world.now + 5 * MINUTE));
    let sim = Sim::new(world);
    sim.finish().await;
    assert!(sim.when(Op::Terminate, "cp1-0") > sim.when(Op::Cordon, "cp1-0") + 5 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn cloudonly_needs_no_api_and_still_awaits_each_members_volumes() {
    let mut world = outdated(3);
    world.faults.api_down_until = Ms::MAX;
    let sim = Sim::new(world);
    assert!(
        matches!(sim.run().await.end, End::Unplanned(error) if error.to_string().contains("--cloudonly"))
    );
    sim.world().policy.cloud_only = true;
    sim.finish().await;
    assert!(sim.terminations()[..3].windows(2).all(|pair| pair[1].0 > pair[0].0 + 50 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn roles_go_in_order() {
    let mut world = outdated(1);
    world.add_group("api", Role::ApiServer, 1, 1);
    world.add_group("jump", Role::Bastion, 1, 1);
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated(), ["jump-0", "cp0-0", "api-0", "nodes-0", "nodes-1"]);
}

#[tokio::test(start_paused = true)]
async fn no_worker_goes_while_the_last_new_member_is_down_whatever_the_flags() {
    let mut world = outdated(3);
    world.groups[2].bad_etcd = true;
    world.policy.fail_on_validate_error = false;
    let sim = Sim::new(world);
    sim.run().await.ended_naming(Outcome::Failed, &["cp2-1", "etcd"]);
    assert_eq!(sim.terminated(), ["cp0-0", "cp1-0", "cp2-0"]);
}

#[tokio::test(start_paused = true)]
async fn a_queued_restore_blocks_the_control_plane_and_no_worker() {
    let mut world = outdated(3);
    world.queued_restore = Some("2026-01-02T03:04:05Z-000007");
    let sim = Sim::new(world);
    sim.run()
        .await
        .ended_naming(Outcome::Refused, &["queued-restore", "Z-000007", "deletes s3://state/control/1/"]);
    sim.world().policy.ignored.insert(BlockerKind::Etcd);
    let mut plan = sim.plan().await;
    assert_eq!(plan.blockers.len(), 1);
    plan.ignore_blockers(&[Kind::QueuedRestore]);
    assert!(
        plan.blockers().is_empty() && plan.warnings.iter().any(|warning| warning.kind == "queued-restore")
    );
    sim.world().policy.selection.roles.insert(Role::Node);
    assert_eq!(sim.plan().await.blockers, []);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_while_a_member_boots_says_what_etcd_is_at() {
    let mut world = outdated(3);
    world.policy.timeout = Some(Duration::from_secs(45));
    let ran = Sim::new(world).run().await;
    let summary = ran.ended(Outcome::Failed);
    assert_eq!((summary.replaced, summary.remaining), (0, 5));
    assert_names(
        &summary.notes.join("\n"),
        &["cp0 lacks a ready replacement", "etcd is at 2 of 3", "kops-validate"],
    );
}

#[tokio::test(start_paused = true)]
async fn cloudonly_replaces_one_of_two_dead_members_at_once_and_not_the_live_one() {
    for (chosen, outcome) in [("cp0-0", Outcome::Done), ("cp2-0", Outcome::Failed)] {
        let mut world = World::new(0);
        world.add_control_plane(3, false);
        for dead in 0..2 {
            world.delete_node(dead);
            let vm = &mut world.vms[dead];
            (vm.serves, vm.has_volumes, vm.launched) = (false, false, -SECOND);
        }
        world.policy.cloud_only = true;
        world.policy.selection.instances.insert(chosen.into());
        world.policy.timeout = Some(Duration::from_mins(5));
        let sim = Sim::new(world);
        assert_names(&sim.run().await.ended(outcome).notes.join("\n"), &["etcd is at", "cp1"]);
        assert_eq!(
            sim.terminations().iter().filter(|(at, _)| *at < SECOND).count(),
            usize::from(chosen == "cp0-0")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_cloudonly_rerun_takes_no_member_while_the_last_replacement_is_down() {
    let mut world = World::new(0);
    world.add_control_plane(3, true);
    (world.groups[0].bad_image, world.policy.cloud_only) = (true, true);
    let sim = Sim::new(world);
    sim.run().await.ended(Outcome::Failed);
    sim.run().await.ended_naming(Outcome::Failed, &["cp0", "--instance"]);
    assert_eq!(sim.terminated(), ["cp0-0"]);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_failing_may_hide_a_restore_and_one_that_we_may_not_read_is_a_skipped_check() {
    let mut world = outdated(1);
    world.faults.unreachable.insert(Op::ReadExtra);
    let sim = Sim::new(world);
    sim.run()
        .await
        .ended_naming(Outcome::Refused, &["a restore may be queued", "--ignore-blocker queued-restore"]);
    sim.world().faults.unreachable.clear();
    sim.world().faults.denied.insert(Op::ReadExtra);
    assert!(sim.plan().await.skipped.iter().any(|skipped| skipped.check == "queued etcd restores"));
    sim.finish().await;
}
