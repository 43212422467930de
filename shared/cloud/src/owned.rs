//! Tells the cluster's instance groups from other things that carry its tag.
//!
//! Anyone can put the tag on a scaling group, and a deleted instance group can leave one behind. A failure
//! to read such a thing must not stop a command, while a failure to read one of ours must.

use std::collections::BTreeSet;

use kops_model::{GroupName, spec::Specs};

/// What is known of the cluster's instance groups.
#[derive(Debug)]
pub(crate) enum Owned {
    /// The groups in the state store, and the names of their scaling groups.
    Stored { groups: BTreeSet<GroupName>, pools: BTreeSet<String> },
    /// Only that kOps ends the name of each scaling group with this.
    Suffix(String),
}

impl Owned {
    pub(crate) fn by_name(cluster: &str) -> Self {
        Self::Suffix(format!(".{cluster}"))
    }

    pub(crate) fn by_specs(specs: &Specs) -> Self {
        if specs.groups.is_empty() {
            return Self::by_name(&specs.cluster.name);
        }
        let pooled = specs.groups.iter().filter(|group| !group.is_karpenter());
        Self::Stored {
            groups: specs.groups.iter().map(|group| group.name.clone()).collect(),
            pools: pooled.map(|group| group.pool_name(&specs.cluster.name)).collect(),
        }
    }

    pub(crate) fn has_pool(&self, name: &str) -> bool {
        match self {
            Self::Stored { pools, .. } => pools.contains(name),
            Self::Suffix(suffix) => name.ends_with(suffix),
        }
    }

    pub(crate) fn has_group(&self, name: &GroupName) -> bool {
        match self {
            Self::Stored { groups, .. } => groups.contains(name),
            Self::Suffix(_) => true,
        }
    }
}
