//! Tells the cluster's instance groups from other things that carry its tag.
//!
//! Anyone can put the tag on a scaling group, and a deleted instance group can leave one behind. A failure
//! to read such a thing must not stop a command, while a failure to read one of ours must.

use std::collections::BTreeSet;

use kops_model::{GroupName, spec::Specs};
use kops_provider::aws::scaling_group_name;

/// What is known of the cluster's instance groups.
#[derive(Debug)]
pub(super) enum OwnGroups {
    /// The groups in the state store, and the names of their scaling groups.
    Stored { groups: BTreeSet<GroupName>, scaling_groups: BTreeSet<String> },
    /// Without a store, we know only that kOps ends each scaling group's name with this.
    Suffix(String),
}

impl OwnGroups {
    pub(super) fn by_name(cluster: &str) -> Self {
        Self::Suffix(format!(".{cluster}"))
    }

    pub(super) fn by_specs(specs: &Specs) -> Self {
        if specs.groups.is_empty() {
            return Self::by_name(&specs.cluster.name);
        }
        let with_scaling_group = specs.groups.iter().filter(|group| !group.is_karpenter());
        Self::Stored {
            groups: specs.groups.iter().map(|group| group.name.clone()).collect(),
            scaling_groups: with_scaling_group
                .map(|group| scaling_group_name(group.name.as_str(), group.spec.role, &specs.cluster.name))
                .collect(),
        }
    }

    pub(super) fn has_scaling_group(&self, name: &str) -> bool {
        match self {
            Self::Stored { scaling_groups, .. } => scaling_groups.contains(name),
            Self::Suffix(suffix) => name.ends_with(suffix),
        }
    }

    pub(super) fn has_group(&self, name: &GroupName) -> bool {
        match self {
            Self::Stored { groups, .. } => groups.contains(name),
            Self::Suffix(_) => true,
        }
    }
}
