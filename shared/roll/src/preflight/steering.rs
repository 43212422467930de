//! Says what a soak, a limit or a pause will do to a run, and blocks a roll that was taken back.

use kops_model::{
    Standing, duration,
    snapshot::{Group, Instance, Reason, Snapshot},
};

use crate::{
    blocker::{Blocker, Kind},
    plan::{GroupPlan, Plan, Warning, is_new},
    record::Record,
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
    if !plan.steering.check && plan.earlier().is_some_and(|earlier| earlier.steered.has_check) {
        add("check", "the roll began with --check, and this run has none".into());
    }
    if plan.policy.after_replace && plan.soak().is_some() && plan.groups_to_replace().any(GroupPlan::can_keep)
    {
        add("soak", "--after-replace runs only after the soak, so it holds up no drain; --check does".into());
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
        return if kept > 0 {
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

/// One blocker for each group that was taken back and would still launch what was turned down.
pub(super) fn rolled_back(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    let Some(earlier) = plan.earlier() else { return Vec::new() };
    let blocker = |group: &Group, message: &str| Blocker::new(Kind::RolledBack, group.name(), message.into());
    let was_taken_back = |group: &Group| earlier.steered.rolled_back.contains(group.name());
    if plan.task() == Task::Abort {
        let has_rejected = |group: &Group| {
            group
                .instances
                .iter()
                .any(|it| plan.initial_instances.contains(&it.id) && earlier.rejects(&it.id))
        };
        let message = "its roll was taken back, and an abort would put the new nodes into service again; revert the \
                       spec and roll, or pass --ignore-blocker rolled-back";
        let groups = snapshot.groups.iter().filter(|group| was_taken_back(group) || has_rejected(group));
        return groups.map(|group| blocker(group, message)).collect();
    }
    let groups = || snapshot.groups.iter().filter(|group| was_taken_back(group));
    // A group that has no new instance cannot tell, and is taken to have the same change as the others.
    let any_is_unchanged = groups().any(|group| launches_the_same(&earlier, group) == Some(true));
    let is_blocked = |group: &&Group| {
        plan.group(group.name()).is_some_and(|planned| planned.open)
            && launches_the_same(&earlier, group).unwrap_or(any_is_unchanged)
    };
    let message = "its roll was taken back, and it would still launch the same instances; revert the spec and run \
                   `kops update cluster --yes`, or pass --ignore-blocker rolled-back";
    groups().filter(is_blocked).map(|group| blocker(group, message)).collect()
}

/// The bad instances become outdated as soon as their group launches anything else. If all of them are gone,
/// those that were launched in their place stand in. `None` if the group has no new instance.
fn launches_the_same(record: &Record, group: &Group) -> Option<bool> {
    let mut new: Vec<_> = group.instances.iter().filter(|instance| is_new(record, instance)).collect();
    new.retain(|instance| instance.standing != Standing::Leaving);
    if new.iter().any(|instance| record.rejects(&instance.id)) {
        new.retain(|instance| record.rejects(&instance.id));
    }
    let is_outdated =
        |it: &&Instance| it.reasons.iter().any(|it| matches!(it, Reason::Outdated(_) | Reason::Annotated));
    (!new.is_empty()).then(|| !new.iter().all(is_outdated))
}
