//! What the check reports.

use std::fmt;

use kops_model::{Skipped, version::Version};
use serde::Serialize;

/// How much a finding matters. The worst sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    /// kOps refuses, or the cluster breaks
    Error,
    /// Something to do or to review
    Warning,
    /// Something to know
    Info,
}

impl Severity {
    /// Whether this is as severe as `other`, or more so.
    pub(crate) fn is_at_least(self, other: Self) -> bool {
        self <= other
    }

    pub(crate) fn is_worse_than(self, other: Self) -> bool {
        self < other
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A rule that applies at one place, as it is printed. Findings sort by their fields, in this order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Finding {
    pub(crate) severity: Severity,
    /// The rule's id.
    pub(crate) id: &'static str,
    /// The place, such as `spec.docker` or `Node/i-0abc`.
    pub(crate) field: String,
    /// What was found at that place.
    pub(crate) value: String,
    pub(crate) message: String,
    pub(crate) remedy: String,
    /// The kOps release that makes the change.
    pub(crate) release: String,
    pub(crate) link: String,
    /// Whether the check could not tell if the rule applies here.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) unknown: bool,
}

/// The kOps and Kubernetes versions of a cluster at one point of an upgrade.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Versions {
    pub(crate) kops: Version,
    pub(crate) kubernetes: Version,
}

/// One step of the upgrade path: an update of the cluster, with its rolling updates.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Step {
    /// The versions after this step.
    #[serde(flatten)]
    pub(crate) versions: Versions,
    /// The ids of the rules whose errors and warnings must be dealt with before this step.
    pub(crate) fix: Vec<&'static str>,
    pub(crate) commands: Vec<String>,
}

/// The result of the check. Its fields are those of the JSON and YAML output.
#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub(crate) cluster: String,
    pub(crate) from: Versions,
    pub(crate) to: Versions,
    /// The worst come first.
    pub(crate) findings: Vec<Finding>,
    /// The findings that `--ignore` waived.
    pub(crate) ignored: Vec<Finding>,
    pub(crate) path: Vec<Step>,
    /// The checks that could not be made.
    pub(crate) skipped: Vec<Skipped>,
}
