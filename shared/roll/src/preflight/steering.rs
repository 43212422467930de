//! Says what a soak, a limit or a pause will do to a run, and blocks a roll that was taken back.

use kops_model::{
    Standing, duration,
    snapshot::{Group, Instance, Reason, Snapshot},
};

use crate::{
    blocker::{Blocker, Kind},
    plan::{GroupPlan, Plan, Warning, is_new},
    steering::{Ask, Task},
};

pub(super) fn warnings(plan: &Plan) -> Vec<Warning> {
    if plan.task() != Task::Roll || !plan.has_work() {
        return Vec::new();
    }
    let mut found = Vec::from_iter(plan.groups_to_replace().filter_map(|group| about_soak(plan, group)));
    let mut add = |kind, message| found.push(Warning { kind, name: plan.cluster.clone(), message });
    let total: usize = plan.groups_to_replace().map(count_in_service).sum();
    if let Some(limit) = plan.steering.limit.filter(|limit| *limit < total) {
        add("limit", format!("this run begins only {limit} of these {total} instances"));
    }
    if let Some(until) = plan.steering.until {
        add("until", format!("no instance is begun that cannot be expected to finish by {until:.0}"));
    }
    if let Some(request) = plan.request.as_ref().filter(|it| it.ask == Ask::Pause && plan.is_steered) {
        add("paused", format!("{} has paused the roll, so it waits for `resume --yes`", request.by));
    }
    found
}

fn count_in_service(group: &GroupPlan) -> usize {
    group.selected().filter(|instance| instance.standing != Standing::Warm).count()
}

fn about_soak(plan: &Plan, group: &GroupPlan) -> Option<Warning> {
    let steered = &plan.record.steered;
    let warning = |message| Some(Warning { kind: "soak", name: group.name.to_string(), message });
    let Some(soak) = plan.soak() else {
        let kept = group.selected().filter(|instance| steered.kept.contains_key(&instance.id)).count();
        return if kept > 0 && plan.steering.soak.is_some() {
            warning(format!("its {kept} kept instance(s) are terminated without a soak"))
        } else {
            None
        };
    };
    let rejected = group.selected().filter(|instance| steered.rejected.contains_key(&instance.id)).count();
    let count =
        count_in_service(group).saturating_sub(rejected).min(plan.steering.limit.unwrap_or(usize::MAX));
    let length = duration::show(soak);
    if !group.can_keep() || count == 0 {
        return warning(format!("none of its instances can be kept, so the soak is only a wait of {length}"));
    }
    let hours = count as f64 * soak.as_secs_f64() / 3600.0;
    warning(format!(
        "{count} old instance(s) are kept until {length} after its last drain, which costs at least {hours:.1} instance-hours"
    ))
}

/// One blocker for each group that was taken back and would still launch what was turned down. An abort is
/// blocked until a roll has gone on, since it would terminate the old nodes and uncordon the bad ones.
pub(super) fn rolled_back(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    let Some(earlier) = plan.earlier() else { return Vec::new() };
    // The bad nodes become outdated as soon as their group launches anything else.
    let is_unchanged = |group: &Group| {
        let is_outdated =
            |it: &Instance| it.reasons.iter().any(|it| matches!(it, Reason::Outdated(_) | Reason::Annotated));
        let mut new = group.instances.iter().filter(|instance| is_new(&earlier, instance)).peekable();
        new.peek().is_some() && !new.any(is_outdated)
    };
    let mut found = Vec::new();
    for group in earlier.steered.rolled_back.iter().filter_map(|name| snapshot.group(name)) {
        let message = if plan.task() == Task::Abort {
            "its roll was taken back, and an abort would put the new nodes into service again; revert the spec and \
             roll, or pass --ignore-blocker rolled-back"
        } else if plan.group(group.name()).is_some_and(|it| it.open) && is_unchanged(group) {
            "its roll was taken back, and it would still launch the same instances; revert the spec and run \
             `kops update cluster --yes`, or pass --ignore-blocker rolled-back"
        } else {
            continue;
        };
        found.push(Blocker::new(Kind::RolledBack, group.name(), message.into()));
    }
    found
}
