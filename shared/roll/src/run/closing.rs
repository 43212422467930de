//! What state a run leaves the cluster in, by its last reading.

use kops_etcd::member;
use kops_model::{Group, Instance, Role, Standing};
use tokio::time::Instant;

use super::Run;
use crate::{
    decide::Scene,
    world::{Operator, World},
};

impl<W: World, O: Operator> Run<'_, W, O> {
    /// How many selected instances are gone and have a ready replacement, and notes on what is missing.
    pub(super) fn account(&self) -> (usize, Vec<String>) {
        let (memory, plan) = (&self.memory, self.plan);
        let Some(snapshot) = &self.last_reading else { return (0, Vec::new()) };
        let scene = Scene { snapshot, memory, plan, now: Instant::now() };
        let (mut replaced, mut notes) = (0, Vec::new());
        for own in &plan.groups {
            let gone = own
                .selected()
                .filter(|i| memory.ended.contains(&i.id) || memory.vanished.contains(&i.id))
                .count();
            let missing =
                snapshot.group(&own.name).map_or(0, |group| missing_replacements(&scene, group)).min(gone);
            replaced += gone - missing;
            if missing > 0 {
                notes.push(format!(
                    "{} lacks a ready replacement for {missing} instance(s) that are gone.",
                    own.name
                ));
            }
        }
        if plan.groups.iter().any(|group| group.open && group.role == Role::ControlPlane) {
            notes.extend(etcd_note(&scene));
        }
        if let Some(owed) = memory.owed_hooks.first() {
            notes.push(format!(
                "The after-replace hook for {owed} has not passed. The next run begins with it."
            ));
        }
        (replaced, notes)
    }
}

fn missing_replacements(scene: &Scene, group: &Group) -> usize {
    let (memory, plan) = (scene.memory, scene.plan);
    let awaited = memory.groups.get(group.name()).and_then(|group| group.awaited.as_ref());
    if awaited.is_some_and(|awaited| awaited.is_empty()) {
        return 0;
    }
    let fills_a_place = |instance: &&Instance| {
        if scene.is_target(instance) {
            !memory.ending.contains(&instance.id)
                && (instance.standing.is_attached() || instance.standing == Standing::Detached)
        } else {
            instance.standing.is_attached() && (!plan.launched(instance) || scene.is_healthy(instance))
        }
    };
    group.target().saturating_sub(group.instances.iter().filter(fills_a_place).count())
}

fn etcd_note(scene: &Scene) -> Option<String> {
    let (serving, down): (Vec<_>, Vec<_>) =
        member::groups(scene.snapshot).partition(|group| scene.has_serving_member(group));
    if down.is_empty() {
        return None;
    }
    let names: Vec<_> = down.iter().map(|group| group.name().as_str()).collect();
    Some(format!(
        "etcd is at {} of {} members, without {}. Stop no other control-plane node, and watch: \
         kubectl kops-validate --name {} --wait 15m",
        serving.len(),
        serving.len() + down.len(),
        names.join(" and "),
        scene.plan.cluster
    ))
}
