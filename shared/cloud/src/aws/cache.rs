//! What one read of the fleet keeps for the next, so that polling makes few calls.

use std::collections::BTreeMap;

use kops_model::GroupName;
use kops_provider::aws::Member;

use super::{instance_list::InstanceList, templates::Template};

#[derive(Debug, Default)]
pub(super) struct Cache {
    /// Absent until the whole cluster has been listed.
    pub(super) instances: Option<InstanceList>,
    pub(super) templates: Vec<Template>,
    pub(super) karpenter_templates: TemplatesByGroup,
    /// By the name of the scaling group.
    pub(super) hooks: BTreeMap<String, Hooks>,
    /// By the name of the scaling group.
    pub(super) warm_pools: BTreeMap<String, Vec<Member>>,
}

/// Each Karpenter group's launch template, or `None` if kOps has not made one for it.
pub(super) type TemplatesByGroup = BTreeMap<GroupName, Option<Template>>;

/// The names of a scaling group's termination hooks.
#[derive(Debug, Clone)]
pub(super) enum Hooks {
    Known(Vec<String>),
    Unreadable,
}
