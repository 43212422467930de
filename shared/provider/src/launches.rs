//! What a plan asks a provider about the machines that it would launch, and what the provider answers.

use std::collections::BTreeMap;

use kops_model::{GroupName, InstanceId, Skipped, snapshot::Group, spec::GroupDetails};

/// A group whose next machine is to be compared with its instances and its spec.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LaunchQuery<'a> {
    /// The group, from the reading that the plan was made on.
    pub group: &'a Group,
    /// Absent without a state store. There is then no spec to compare with.
    pub details: Option<&'a GroupDetails>,
}

impl<'a> LaunchQuery<'a> {
    /// The query for `group`.
    pub fn new(group: &'a Group, details: Option<&'a GroupDetails>) -> Self {
        Self { group, details }
    }
}

/// How the groups' next machines differ from their instances and their specs. Each difference is a phrase
/// such as `type small -> large`. None has any user data.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct LaunchComparison {
    /// For each outdated instance that could be compared, what its replacement would have instead. That
    /// may be nothing.
    pub from_instances: BTreeMap<InstanceId, Vec<String>>,
    /// For each group, what its spec asks for that its next machine would not have.
    pub from_specs: BTreeMap<GroupName, Vec<String>>,
    /// Each becomes a line in the plan.
    pub skipped: Vec<Skipped>,
}
