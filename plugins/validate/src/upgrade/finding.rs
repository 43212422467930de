//! What the check reports.

use std::fmt;

use kops_model::{Skipped, version::Version};
use serde::Serialize;

use super::path::Step;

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

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// One place where a rule's condition holds. What it leaves unset comes from the rule.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Hit {
    pub(super) field: String,
    pub(super) value: String,
    pub(super) severity: Option<Severity>,
    pub(super) detail: Option<String>,
    pub(super) remedy: Option<String>,
    pub(super) release: Option<u64>,
    pub(super) unknown: bool,
}

impl Hit {
    pub(crate) fn new(field: impl fmt::Display, value: impl fmt::Display) -> Self {
        Self { field: field.to_string(), value: value.to_string(), ..Self::default() }
    }

    /// With another severity than its rule's.
    pub(crate) fn with_severity(self, severity: Severity) -> Self {
        Self { severity: Some(severity), ..self }
    }

    /// With a clause to follow its rule's message.
    pub(crate) fn with_detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    /// With a remedy in place of its rule's.
    pub(crate) fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// Brought by another kOps minor than its rule's.
    pub(crate) fn with_release(self, minor: u64) -> Self {
        Self { release: Some(minor), ..self }
    }

    /// A value that cannot be judged, and why. It is reported as a warning.
    pub(crate) fn unknown_because(self, why: &str) -> Self {
        Self { unknown: true, ..self.with_detail(format!("this cannot be judged, since {why}")) }
    }
}

/// A rule that applies, at one place.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Finding {
    pub(crate) severity: Severity,
    pub(crate) id: &'static str,
    pub(crate) field: String,
    pub(crate) value: String,
    pub(crate) message: String,
    pub(crate) remedy: String,
    /// The kOps release that brings it.
    pub(crate) release: String,
    pub(crate) link: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) unknown: bool,
}

/// A kOps version with a Kubernetes version.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Versions {
    pub(crate) kops: Version,
    pub(crate) kubernetes: Version,
}

/// The whole answer.
#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub(crate) cluster: String,
    pub(crate) from: Versions,
    pub(crate) to: Versions,
    pub(crate) findings: Vec<Finding>,
    /// The findings that `--ignore` waived.
    pub(crate) ignored: Vec<Finding>,
    pub(crate) path: Vec<Step>,
    pub(crate) skipped: Vec<Skipped>,
}
