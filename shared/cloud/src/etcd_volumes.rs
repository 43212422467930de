//! Which instances have all their etcd volumes.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::InstanceId;

/// The instances that hold a volume of each etcd cluster.
#[derive(Default)]
pub(crate) struct Holders(BTreeMap<String, BTreeSet<InstanceId>>);

impl Holders {
    /// Adds one volume of `etcd`, also if it is attached to nothing.
    pub(crate) fn add(&mut self, etcd: &str, attached_to: impl IntoIterator<Item = InstanceId>) {
        self.0.entry(etcd.to_owned()).or_default().extend(attached_to);
    }

    /// The instances that hold a volume of every etcd cluster.
    pub(crate) fn of_all(self) -> BTreeSet<InstanceId> {
        self.0.into_values().reduce(|all, next| &all & &next).unwrap_or_default()
    }
}
