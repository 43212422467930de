//! The sentences that tell the user what state a group was left in, and how to go on.

use kops_model::{Fault, FaultKind, GroupName};

use super::{plan::GroupPlan, replacement_status::ReplacementStatus, stranded::replace_command};

pub(super) const NOTHING_RESTORED: &str = "Nothing was restored. `migrate` shows what is in the store now.";

/// Said whenever a run leaves a group with manifests that are not verified.
pub(super) fn stays_begun(group: &GroupPlan) -> String {
    let name = &group.name;
    if group.manifests.is_empty() {
        return format!("etcd has not been proven in {name} with the manifests that kOps wrote.");
    }
    format!(
        "{name} stays begun: it has its new manifests, and etcd has not been proven with them. \
         `migrate --yes` goes on from there, and `migrate --rollback --yes` restores the originals."
    )
}

pub(super) fn last_status(group: &GroupName, status: &ReplacementStatus) -> String {
    format!("At the last look, {}.", status.describe(group))
}

pub(super) fn old_node_is_gone(cluster: &str, group: &GroupName) -> String {
    format!(
        "Its old node is gone, and etcd may be short of that member until the new one serves. \
         If it never does, roll back and then run {}",
        replace_command(cluster, group)
    )
}

pub(super) fn restored(group: &GroupName) -> String {
    format!("Restored the original manifests of {group}.")
}

pub(super) fn not_restored(group: &GroupName, url: &str, fault: &Fault) -> String {
    if fault.kind == FaultKind::Conflict {
        return format!("Left {url} as someone else wrote it.");
    }
    format!("{group} is not restored, since we {fault}. Run `migrate --rollback --yes`.")
}

pub(super) fn restore_was_interrupted(group: &GroupName) -> String {
    format!("The original manifests of {group} may not be restored; run `migrate --rollback --yes`.")
}

pub(super) fn undo_was_skipped(group: &GroupName) -> String {
    format!(
        "{group} may still have its new manifests, which are not proven. `migrate` shows its stage, \
         and `migrate --rollback --yes` restores the originals."
    )
}

pub(super) fn not_replaced_again(cluster: &str, group: &GroupName, why: &str) -> String {
    format!(
        "Its node was not replaced again: {why}. If it does not serve, run {}",
        replace_command(cluster, group)
    )
}

pub(super) fn replaced_again(group: &GroupName, api_is_down: bool) -> String {
    if api_is_down {
        return format!(
            "Replaced the node of {group} again; it runs the original manifests once it has booted. \
             The API is down until then."
        );
    }
    format!("Replaced the node of {group} again; it runs the original manifests.")
}

pub(super) fn terminated_again(group: &GroupName, why_not_serving: &str) -> String {
    format!(
        "Terminated the node of {group} again. Its replacement boots with the original manifests, \
         and has not been seen to serve: {why_not_serving}"
    )
}
