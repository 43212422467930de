//! Which groups and instances the flags select.

use kops_model::{Group, Instance, Role, Snapshot, Standing, closest, marks::Mark};

use super::{GroupPlan, InstancePlan, UnknownName};
use crate::{Limits, Policy, Record};

pub(super) fn is_in_the_cloud(group: &Group) -> bool {
    group.pool.is_some() || group.spec.is_karpenter()
}

pub(super) fn is_selected(group: &Group, policy: &Policy) -> bool {
    let selection = &policy.selection;
    (selection.groups.is_empty() || selection.groups.contains(group.name()))
        && (selection.roles.is_empty() || selection.roles.contains(&group.role()))
}

fn names(instance: &Instance) -> impl Iterator<Item = &str> {
    [instance.id.as_str()].into_iter().chain(instance.node.as_ref().map(|node| node.name.as_str()))
}

pub(super) fn check_names(snapshot: &Snapshot, policy: &Policy, record: &Record) -> Result<(), UnknownName> {
    if let Some(name) = policy.selection.groups.iter().find(|name| snapshot.group(name).is_none()) {
        let known: Vec<_> = snapshot.groups.iter().map(|group| group.name().as_str()).collect();
        let help = match closest(name.as_str(), known.iter().copied()) {
            Some(near) => format!("did you mean \"{near}\"?"),
            None => format!("the cluster has {}", known.join(", ")),
        };
        return Err(UnknownName(format!("InstanceGroup \"{name}\" not found; {help}")));
    }
    for name in policy.selection.instances.difference(&record.chosen) {
        match snapshot.instances().find(|(_, instance)| names(instance).any(|known| known == name)) {
            Some((group, _)) if is_selected(group, policy) => {}
            Some((group, _)) => {
                return Err(UnknownName(format!(
                    "{name} is in {}, which the group filters leave out",
                    group.name()
                )));
            }
            None => {
                return Err(UnknownName(format!("this cluster has no instance or Node named \"{name}\"")));
            }
        }
    }
    Ok(())
}

pub(super) fn plan_group(snapshot: &Snapshot, group: &Group, policy: &Policy, record: &Record) -> GroupPlan {
    let selection = &policy.selection;
    let ready = |instance: &&Instance| match &instance.node {
        Some(node) => node.is_ready() && (!node.unschedulable || node.marks().contains(&Mark::Cordon)),
        None => group.role() == Role::Bastion,
    };
    let can_spare = group.attached().filter(ready).count() >= group.target();
    let plan_instance = |instance: &Instance| {
        let mut reasons: Vec<_> = instance.reasons.iter().map(ToString::to_string).collect();
        let forced = selection.force && record.forces(&instance.id);
        let chosen = names(instance).any(|name| selection.instances.contains(name));
        let selected = if selection.abort {
            can_spare && instance.standing == Standing::Detached
        } else if !selection.names_instances() {
            forced || instance.needs_update()
        } else {
            chosen
        };
        if selected && reasons.is_empty() {
            reasons.push(if chosen { "chosen with --instance" } else { "forced" }.into());
        }
        InstancePlan {
            id: instance.id.clone(),
            node: instance.node.as_ref().map(|node| node.name.clone()),
            needs_update: instance.needs_update(),
            standing: instance.standing,
            tagged: instance.reasons.contains(&kops_model::Reason::Detached),
            selected,
            reasons,
        }
    };
    let instances: Vec<_> =
        group.instances.iter().filter(|i| i.standing != Standing::Leaving).map(plan_instance).collect();
    let serving = instances.iter().filter(|i| i.selected && i.standing != Standing::Warm).count();
    let (min, target, max) = group.pool.as_ref().map_or((0, 0, 0), |pool| (pool.min, pool.target, pool.max));
    GroupPlan {
        name: group.name().clone(),
        role: group.role(),
        limits: Limits::of(group, &snapshot.specs.cluster.spec.rolling_update, serving, policy),
        open: instances.iter().any(|i| i.selected)
            || selection.exact
            || !selection.abort && record.groups.contains(group.name()),
        min,
        target,
        max,
        instances,
    }
}
