//! Situations that operators meet. The judge watches every write in these too.

mod balancers;
mod control_plane;
mod drains;
mod groups;
mod new_nodes;
mod other_clouds;
mod pauses;
mod recovery;
mod released;
mod settings;
mod soaks;
mod terminations;

use std::time::Duration;

use kops_model::{Role, spec::RollingUpdate};
use kops_roll::{
    Depth, Plan,
    event::{Event, Outcome, Summary},
};

use crate::{
    faults::{Mishap, Op},
    harness::{End, Ran, Sim, pause},
    world::{App, Defect, MINUTE, Ms, SECOND, World},
};

/// The index of the group `nodes` in [`workers`].
const NODES: usize = 1;

/// One current control-plane node, and the group `nodes` of `size` outdated workers.
fn workers(size: usize) -> World {
    let mut world = World::new(0);
    world.add_control_plane(1, false);
    world.add_group("nodes", Role::Node, size, size);
    world
}

/// A workload that runs only in the group `nodes`.
fn app(name: &'static str, replicas: usize) -> App {
    App { group: Some(NODES), ..App::new(name, replicas) }
}

fn limits(surge: &str, unavailable: &str) -> RollingUpdate {
    RollingUpdate {
        max_surge: surge.parse().ok(),
        max_unavailable: unavailable.parse().ok(),
        drain_and_terminate: None,
    }
}

fn then(change: impl FnOnce(&mut World) + 'static) -> Mishap {
    Mishap::Then(Box::new(change))
}

#[track_caller]
fn assert_names(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

impl Ran {
    #[track_caller]
    fn ended(&self, outcome: Outcome) -> &Summary {
        match &self.end {
            End::Finished(summary) if summary.outcome == outcome => summary,
            other => panic!("expected {outcome:?}, got {other:?}"),
        }
    }

    #[track_caller]
    fn ended_naming(&self, outcome: Outcome, parts: &[&str]) {
        assert_names(self.ended(outcome).error.as_deref().unwrap(), parts);
    }

    fn warnings(&self) -> Vec<&str> {
        let warnings = self.events.iter().filter_map(|(_, event)| match event {
            Event::Warning { message } => Some(message.as_str()),
            _ => None,
        });
        warnings.collect()
    }
}

impl Sim {
    async fn plan(&self) -> Plan {
        self.make_plan(&self.client(), Depth::Preview).await.unwrap()
    }

    /// One run, which must finish the roll.
    async fn finish(&self) -> Ran {
        let ran = self.run().await;
        ran.ended(Outcome::Done);
        self.judge_finished().await;
        ran
    }

    /// When each write of these kinds took effect, and on which instance.
    fn writes(&self, ops: &[Op]) -> Vec<(Ms, String)> {
        let world = self.world();
        let writes = world.writes.iter().filter(|write| ops.contains(&write.op));
        writes.map(|write| (write.at, world.vms[write.vm].id.to_string())).collect()
    }

    fn terminations(&self) -> Vec<(Ms, String)> {
        self.writes(&[Op::Terminate, Op::TerminateInPool])
    }

    fn terminated(&self) -> Vec<String> {
        self.terminations().into_iter().map(|(_, id)| id).collect()
    }

    fn when(&self, op: Op, id: &str) -> Ms {
        self.writes(&[op]).into_iter().find(|(_, of)| of == id).unwrap().0
    }

    #[track_caller]
    fn assert_no_marks(&self) {
        assert_eq!(self.world().marks_left(), [""; 0]);
    }
}
