//! What the first release stored is resumed and aborted, and its functions still work.

use kops_model::{cloud::Power, lease::Lease, node::Taint};

use super::*;
use crate::{
    kube::{EXCLUDE, NO_SCALE_DOWN, RECORD, TAINT},
    world::{CURRENT, timestamp},
};

const FORCED_ROLL: &str = concat!(
    r#"{"version":1,"began":"1970-02-11T15:50:00Z","groups":["nodes"],"#,
    r#""forced":{"began":"1970-02-11T15:50:00Z","instances":["cp0-0","nodes-0","nodes-1","nodes-2"]}}"#
);
const DRAINING: &str = r#"{"version":1,"marks":["taint","cordon","exclude","drain"]}"#;
const WAITING: &str = r#"{"version":1,"marks":["taint"]}"#;
const REPLACEMENT: &str = r#"{"version":1,"marks":["no-scale-down"]}"#;

/// A forced roll of `nodes` that was killed five minutes ago, while it drained its first instance.
fn killed_in_a_drain() -> World {
    let mut world = World::new(0);
    world.add_control_plane(1, false);
    world.add_group("nodes", Role::Node, 3, 0);
    world.add_app(app("web", 3));
    (world.policy.selection.force, world.policy.selection.groups) = (true, ["nodes".into()].into());
    (world.vms[1].tagged, world.vms[1].lifecycle) = (true, None);
    let new = world.add_vm(NODES, CURRENT, "InService", Power::Running);
    world.vms[new].launched = -9 * MINUTE;
    world.join(new, true);
    for (vm, marks) in [(1, DRAINING), (2, WAITING), (3, WAITING), (new, REPLACEMENT)] {
        world.edit_node(vm, |node| {
            node.annotations.insert(RECORD.into(), marks.into());
            if marks == REPLACEMENT {
                node.annotations.insert(NO_SCALE_DOWN.into(), "true".into());
            } else {
                node.taints.push(Taint {
                    key: TAINT.into(),
                    effect: "PreferNoSchedule".into(),
                    ..Taint::default()
                });
            }
            if marks == DRAINING {
                node.unschedulable = true;
                node.labels.insert(EXCLUDE.into(), String::new());
            }
        });
    }
    world.lease = Some(Lease {
        resource_version: "7".into(),
        holder: Some("ops@laptop (pid 7, run 0badcafe)".into()),
        acquired: Some(timestamp(-10 * MINUTE)),
        renewed: Some(timestamp(-5 * MINUTE)),
        seconds: 30,
        record: Some(FORCED_ROLL.into()),
    });
    world
}

#[tokio::test(start_paused = true)]
async fn a_roll_that_the_first_release_began_is_finished() {
    let sim = Sim::new(killed_in_a_drain());
    sim.world().vms[4].due = false;
    sim.finish().await;
    assert_eq!(sim.terminated(), ["nodes-0", "nodes-1", "nodes-2"]);
    assert_eq!(sim.world().lease.as_ref().unwrap().record, None);
}

#[tokio::test(start_paused = true)]
async fn a_roll_that_the_first_release_began_is_aborted() {
    let mut world = killed_in_a_drain();
    world.policy.selection = kops_roll::Selection { abort: true, ..Default::default() };
    let sim = Sim::new(world);
    sim.finish().await;
    assert_eq!(sim.terminated(), ["nodes-0"]);
    assert_eq!(sim.world().lease.as_ref().unwrap().record, None);
}

#[tokio::test(start_paused = true)]
#[allow(deprecated, reason = "it tests the released interface")]
async fn the_released_functions_make_the_same_writes_as_their_successors() {
    let cluster = || {
        let mut world = workers(3);
        world.groups[NODES].settings = limits("1", "1");
        world.add_balancer(NODES, 5 * SECOND);
        world.add_app(app("web", 3));
        Sim::new(world)
    };
    let writes = |sim: &Sim| sim.world().writes.iter().map(|it| (it.at, it.op, it.vm)).collect::<Vec<_>>();
    let current = cluster();
    current.finish().await;

    let released = cluster();
    let (client, specs) = (released.client(), released.world().specs().into());
    let policy = kops_roll::Policy { holder: "run-0".into(), ..Default::default() };
    let plan = kops_roll::survey(&client, specs, policy, true, timestamp(0)).await.unwrap();
    assert_eq!(kops_roll::run(&client, &client, &plan).await.outcome, Outcome::Done);
    assert_eq!(writes(&released), writes(&current));
}
