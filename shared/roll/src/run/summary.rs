//! Works out from the last reading what state a run leaves the cluster in.

use kops_etcd::member_health;
use kops_model::{
    Standing,
    cloud::Refill,
    snapshot::{Group, Instance},
};
use tokio::time::Instant;

use super::Run;
use crate::{
    clients::{Cluster, Leases},
    context::Context,
    frontend::Frontend,
    state::Replacements,
};

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// How many selected instances are gone and have a ready replacement, and notes on what is missing.
    pub(super) fn count_replaced(&self) -> (usize, Vec<String>) {
        let Some(snapshot) = &self.last_reading else { return (0, Vec::new()) };
        let context = self.context(snapshot, Instant::now());
        let (mut replaced, mut notes) = (0, Vec::new());
        for planned in &self.plan.groups {
            let name = &planned.name;
            let gone = planned.selected().filter(|instance| self.state.phase(&instance.id).is_gone()).count();
            let Some(group) = snapshot.group(name) else {
                replaced += gone;
                continue;
            };
            let missing = missing_replacements(context, group).min(gone);
            replaced += gone - missing;
            if missing > 0 {
                notes.push(format!(
                    "{name} lacks a ready replacement for {missing} instance(s) that are gone."
                ));
                if self.plan.cloud.refill == Refill::OnRequest && !context.is_at_desired_size(group) {
                    // Without the API no record is left, so only another such run finds the group short.
                    let remedy = if self.plan.policy.cloud_only {
                        "Run again with --cloudonly"
                    } else {
                        "Run again, or `abort --yes`,"
                    };
                    notes.push(format!("This cloud launches none by itself. {remedy} to refill {name}."));
                }
            }
        }
        if self.plan.rolls_control_plane() {
            notes.extend(etcd_note(context));
        }
        if let Some(owed) = self.state.after_replace.owed.first() {
            notes.push(format!(
                "The after-replace hook for {owed} has not passed. The next run begins with it."
            ));
        }
        (replaced, notes)
    }
}

fn missing_replacements(context: Context, group: &Group) -> usize {
    let replacements = context.state.groups.get(group.name()).map(|group| &group.replacements);
    if matches!(replacements, Some(Replacements::Launched { unready }) if unready.is_empty()) {
        return 0;
    }
    let fills_a_place = |instance: &&Instance| {
        let standing = instance.standing;
        if context.plan.is_selected(instance) {
            !context.phase(instance).termination_was_requested()
                && (standing.is_attached() || standing == Standing::Detached)
        } else {
            standing.is_attached()
                && (!context.is_replacement(instance) || context.state.is_healthy(&instance.id))
        }
    };
    group.desired().saturating_sub(group.instances.iter().filter(fills_a_place).count())
}

fn etcd_note(context: Context) -> Option<String> {
    let (serving, down): (Vec<_>, Vec<_>) =
        member_health::groups(context.snapshot).partition(|group| context.has_serving_etcd_member(group));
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
        context.plan.cluster
    ))
}
