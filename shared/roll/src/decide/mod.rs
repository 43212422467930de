//! Decides what a roll does next. Plain functions of a reading: no client, clock or `async`.

mod balancers;
mod drain;
mod group;
mod pods;
mod scene;
mod step;

pub(crate) use balancers::Reregistration;
use kops_model::{Group, Role, Snapshot};
pub(crate) use scene::Scene;
pub use step::{Next, Step, Wait, WaitKind};
use tokio::time::Instant;

use crate::{Memory, Plan, event::Subject, plan};

/// The steps that may be taken now, and what everything else waits for. `memory` must have observed
/// `snapshot`. Each step is safe alone; after one that [needs proof](Step::needs_proof), ask again.
pub fn next(snapshot: &Snapshot, memory: &Memory, plan: &Plan, now: Instant) -> Next {
    let scene = Scene { snapshot, memory, plan, now };
    let mut next = Next::default();
    if let Some(subject) = memory.overdue_hooks.first() {
        return overdue_hook(&scene, subject);
    }
    let active = active_groups(&scene);
    for group in &active {
        group::decide(&scene, group, &mut next);
    }
    if active.is_empty() {
        next.waits.extend(closing_hold(&scene).map(|hold| scene.wait(None, hold)));
    }
    next
}

/// The detached instances that should go back into a load balancer, so that a wide surge can go on.
pub(crate) fn reregistrations(
    snapshot: &Snapshot,
    memory: &Memory,
    plan: &Plan,
    now: Instant,
) -> Vec<Reregistration> {
    let scene = Scene { snapshot, memory, plan, now };
    active_groups(&scene).into_iter().flat_map(|group| group::reregistrations(&scene, group)).collect()
}

/// The `--after-replace` hook that an earlier run owes. It runs once the replacement is ready.
fn overdue_hook(scene: &Scene, subject: &Subject) -> Next {
    let unready_replacement = |group: &Group| {
        if group.attached().count() < group.target() {
            return Some((WaitKind::Launch, format!("the replacement of {subject} to launch")));
        }
        let mut new =
            group.attached().filter(|instance| !scene.is_target(instance) && scene.plan.launched(instance));
        new.find_map(|instance| scene.why_unproven(group, instance))
    };
    match scene.snapshot.group(&subject.group).and_then(unready_replacement) {
        Some(hold) if !scene.memory.closing_waived => {
            Next { steps: Vec::new(), waits: vec![scene.wait(None, hold)] }
        }
        _ => Next { steps: vec![Step::Replaced(subject.clone())], waits: Vec::new() },
    }
}

/// Why a roll whose groups are all finished is not done.
fn closing_hold(scene: &Scene) -> Option<scene::Hold> {
    // An abort that drains nothing has moved nothing, and is there to put nodes back at once.
    if scene.plan.policy.selection.abort && scene.plan.to_replace() == 0 {
        return None;
    }
    if scene.memory.closing_waived {
        return scene.failure_hold();
    }
    let rolled_control_plane =
        scene.plan.groups.iter().any(|group| group.open && group.role == Role::ControlPlane);
    // `--cloudonly` has awaited each of its own replacements. Other members may be dead, which is why it is used.
    if rolled_control_plane
        && !scene.plan.policy.cloud_only
        && let Some(hold) = scene.control_plane_hold(None)
    {
        return Some(hold);
    }
    scene.failure_hold().or_else(|| scene.workload_hold())
}

/// The groups whose turn it is. A role begins only when every group of the roles before it is finished.
fn active_groups<'a>(scene: &Scene<'a>) -> Vec<&'a Group> {
    let (plan, memory) = (scene.plan, scene.memory);
    let open = plan.groups.iter().filter(|group| group.open && !memory.is_finished(&group.name));
    let mut waiting: Vec<_> = open.filter_map(|group| scene.snapshot.group(&group.name)).collect();
    let Some(role) = waiting.iter().map(|group| group.role()).min() else { return waiting };
    waiting.retain(|group| group.role() == role);
    waiting.sort_by_key(|group| {
        let in_flight = group.instances.iter().any(|i| memory.drains.contains_key(&i.id));
        let unreported = memory.groups.get(group.name()).is_some_and(|own| !own.unreported.is_empty());
        match role {
            // A member that is down must go first: no other may go while it is.
            Role::ControlPlane => {
                (!in_flight && !unreported, scene.has_serving_member(group), !memory.is_active(group.name()))
            }
            _ => (!memory.is_active(group.name()), !in_flight, scene.targets(group).next().is_some()),
        }
    });
    waiting.truncate(plan::width(role, &plan.policy));
    waiting
}

#[cfg(test)]
mod tests;
