//! What a run knows of one group.

use std::collections::BTreeSet;

use kops_model::{InstanceId, pod::Workload};
use tokio::time::Instant;

use super::soak::Soak;
use crate::event::Subject;

/// A group whose turn has come.
#[derive(Debug, Clone, Default)]
pub(crate) struct GroupState {
    pub(crate) finished: bool,
    pub(crate) replacements: Replacements,
    /// The terminated instances that have not been reported as replaced yet.
    pub(crate) awaiting_replacement: Vec<Subject>,
    /// The end of an `--*-interval`.
    pub(crate) paused_until: Option<Instant>,
    /// A wait for health timed out with `--fail-on-validate-error=false`, so one more instance may go
    /// without the health checks.
    pub(crate) skip_health_checks: bool,
    /// One of its old instances has been drained, and then terminated or kept.
    pub(crate) has_drained: bool,
    pub(crate) checked: Checked,
    /// Set from its last drain on, if it has a soak.
    pub(crate) soak: Option<Soak>,
}

/// How far `--check` has passed for a group in this run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Checked {
    #[default]
    Never,
    /// Only on the replacements that an earlier run left.
    BeforeAnyDrain,
    AfterDrain,
}

/// The state of the replacements for the instances that have left a group so far.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) enum Replacements {
    /// No reading since the last removal has shown the group at its desired size.
    #[default]
    Launching,
    /// One has, and these instances were not ready in it and still are not. The set only shrinks, so nodes
    /// that an autoscaler adds later do not prolong the wait.
    Launched { unready: BTreeSet<InstanceId> },
}

/// The test of a group's new nodes. The first node that we drain is not terminated until the workloads
/// from it are ready on a new node. If they never are, that node can be uncordoned and take them back.
#[derive(Debug, Clone, Default)]
pub(crate) struct Trial {
    /// The drained instance that is kept meanwhile.
    pub(crate) instance: Option<InstanceId>,
    /// The workloads that were ready on it, or that an earlier run evicted.
    pub(crate) workloads: BTreeSet<Workload>,
    /// One of them has been ready on a new node of the group. From then on a slow start holds nothing up.
    pub(crate) passed: bool,
}
