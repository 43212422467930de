//! What a rule's check returns.

use std::fmt;

use super::report::Severity;

/// One place that a rule applies to, such as a field of a spec or a Deployment, with the value found there.
///
/// The rule turns each hit into a finding. It supplies the message, and also the severity, remedy and
/// release unless the hit overrides them.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Hit {
    pub(super) field: String,
    pub(super) value: String,
    pub(super) severity: Option<Severity>,
    pub(super) detail: Option<String>,
    pub(super) remedy: Option<String>,
    pub(super) release: Option<u64>,
    /// Whether the check could not tell if the rule applies here.
    pub(super) unknown: bool,
}

impl Hit {
    pub(crate) fn new(field: impl fmt::Display, value: impl fmt::Display) -> Self {
        Self { field: field.to_string(), value: value.to_string(), ..Self::default() }
    }

    /// Overrides the rule's severity.
    pub(crate) fn with_severity(self, severity: Severity) -> Self {
        Self { severity: Some(severity), ..self }
    }

    /// Adds a clause after the rule's message.
    pub(crate) fn with_detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    /// Overrides the rule's remedy.
    pub(crate) fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// Overrides the kOps minor that the finding names as the cause of the change.
    pub(crate) fn with_release(self, minor: u64) -> Self {
        Self { release: Some(minor), ..self }
    }

    /// Says that the check cannot tell whether the rule applies here. The finding is then always a warning.
    pub(crate) fn unknown_because(self, why: &str) -> Self {
        Self { unknown: true, ..self.with_detail(format!("this cannot be judged, since {why}")) }
    }
}

/// Turns an `Option<Hit>`, or any iterator of hits, into the list that a rule's check returns.
pub(crate) fn hits(found: impl IntoIterator<Item = Hit>) -> Vec<Hit> {
    found.into_iter().collect()
}
