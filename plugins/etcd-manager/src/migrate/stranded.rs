//! Recognises a group whose originals were restored, by a rollback or a revert, and whose node was not
//! replaced afterwards.
//!
//! A node loads its manifests only when it boots, so that member stays down although the store is right.

use kops_etcd::member_health;
use kops_model::GroupName;

use crate::reading::{MemberHealth, Reading};

/// Whether the member of `group` is down on an instance that may have booted with the migrated manifests.
/// `None` if its health is unknown.
pub(super) fn is_stranded(reading: &Reading, group: &GroupName) -> Option<bool> {
    match reading.health(group) {
        MemberHealth::Unknown => None,
        MemberHealth::Serving => Some(false),
        MemberHealth::Down(_) => {
            Some(reading.instances_of(group).any(member_health::is_live) && !reading.runs_old_layout(group))
        }
    }
}

/// What to do about a stranded member. A node that is still booting with the originals looks the same.
pub(super) fn remedy(cluster: &str, group: &GroupName) -> String {
    format!(
        "the original manifests of {group} were restored, but a node loads them only when it boots. \
         Unless its node was launched since, run {}",
        replace_command(cluster, group)
    )
}

/// The end of a sentence that says "run", with the command that replaces the node of `group`.
pub(super) fn replace_command(cluster: &str, group: &GroupName) -> String {
    format!(
        "this, with --cloudonly if the API is down: \
         kubectl kops-rolling-update --name {cluster} --instance-group {group} --force --yes"
    )
}
