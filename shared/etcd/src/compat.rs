//! Released functions that take the released snapshot. Each converts it, and calls its successor.

#![allow(deprecated, reason = "this module exists for the deprecated types")]

use kops_model::Group;

use crate::{
    needs::{self, Host},
    stored::{NodeConfig, StoredGroup},
};

impl Host {
    /// The group's next instance.
    #[deprecated(note = "use `Host::next_in`")]
    pub fn next(group: &Group, config: Option<&NodeConfig>) -> Self {
        Self::next_in(&group.into(), config)
    }
}

/// Why a stored manifest with image volumes is sure not to start on the group's next instance.
#[deprecated(note = "use `why_next_instance_cannot_start`")]
pub fn why_next_cannot_start(group: &Group, stored: &StoredGroup) -> Option<String> {
    needs::why_next_instance_cannot_start(&group.into(), stored)
}

/// Whether each etcd member serves. The functions of [`crate::member_health`] are documented there.
#[deprecated(note = "use `member_health`")]
#[allow(missing_docs, reason = "see their successors")]
pub mod member {
    use std::collections::{BTreeMap, BTreeSet};

    use kops_model::{Group, Instance, NodeName, Probe, Skipped, Snapshot, pod::Pod};

    use crate::member_health as current;
    pub use crate::member_health::{API_SERVER, Down, MANAGER_PREFIX, STATIC_PODS};

    pub fn groups(snapshot: &Snapshot) -> impl Iterator<Item = &Group> {
        let names: BTreeSet<_> =
            current::groups(&snapshot.into()).map(|group| group.name().clone()).collect();
        snapshot.groups.iter().filter(move |group| names.contains(group.name()))
    }

    pub fn clusters_of<'a>(snapshot: &'a Snapshot, group: &Group) -> BTreeSet<&'a str> {
        current::clusters_with_member_in(group.name(), &snapshot.specs, snapshot.pods())
    }

    pub fn is_live(instance: &Instance) -> bool {
        current::is_live(&instance.into())
    }

    pub fn static_pod<'a>(snapshot: &'a Snapshot, node: &NodeName, app: &str) -> Option<&'a Pod> {
        current::static_pod_among(snapshot.pods(), node, app)
    }

    pub fn probe_candidates(snapshot: &Snapshot) -> Vec<(NodeName, String)> {
        current::probe_candidates(&snapshot.into())
    }

    pub async fn probe_all(
        snapshot: &Snapshot,
        probe: impl AsyncFn(&NodeName, &str) -> Probe,
    ) -> BTreeMap<NodeName, Probe> {
        current::probe_all(&snapshot.into(), probe).await
    }

    pub fn why_down(snapshot: &Snapshot, group: &Group, instance: &Instance) -> Option<Down> {
        current::why_down(&snapshot.into(), &group.into(), &instance.into())
    }

    pub fn why_group_down(snapshot: &Snapshot, group: &Group) -> Option<Down> {
        current::why_group_down(&snapshot.into(), &group.into())
    }

    pub fn closed_proxy(snapshot: &Snapshot) -> Option<&str> {
        current::closed_proxy(snapshot.kube.as_ref()?)
    }

    pub fn closed_proxy_note(snapshot: &Snapshot) -> Option<Skipped> {
        current::closed_proxy_note(&snapshot.into())
    }
}
