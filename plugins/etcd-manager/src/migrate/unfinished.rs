//! Recognises an undo that restored a group's originals and did not get to replace its node.
//!
//! A node loads its manifests only when it boots, so that member stays down though the store looks sound.

use kops_etcd::{manifest::Layout, member};
use kops_model::GroupName;

use crate::sources::View;

/// The end of a sentence that says "run", with the command that replaces the node of `group`.
pub(super) fn replace_command(cluster: &str, group: &GroupName) -> String {
    format!(
        "this, with --cloudonly if the API is down: \
         kubectl kops-rolling-update --name {cluster} --instance-group {group} --force --yes"
    )
}

/// Whether the member of `group` is down on an instance that may have booted with the migrated manifests.
/// `None` if that cannot be seen.
pub(super) fn is_stranded(view: &View, group: &GroupName) -> Option<bool> {
    let is_down = view.why_down(group)?.is_some();
    let has_instance =
        view.snapshot.group(group).is_some_and(|group| group.instances.iter().any(member::is_live));
    let runs_originals = view.pods_of(group).any(|pod| pod.layout != Layout::ImageVolumes);
    Some(is_down && has_instance && !runs_originals)
}

/// What to do for a stranded member. A node that is still booting with the originals looks the same.
pub(super) fn remedy(cluster: &str, group: &GroupName) -> String {
    format!(
        "the original manifests of {group} were restored, but a node loads them only when it boots. \
         Unless its node was launched since, run {}",
        replace_command(cluster, group)
    )
}
