//! A failed request, in the terms that decide what to do next.

/// Why a request failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    /// Throttling, a server error, a timeout or a broken connection. A write may still have been applied.
    Transient,
    /// The caller is known and lacks the right.
    Denied,
    /// The credentials are missing, wrong or expired.
    Credentials,
    /// The object does not exist.
    NotFound,
    /// The object changed since it was read.
    Conflict,
    /// Any other refusal. Asking again will not help.
    Rejected,
}

/// A request to the store, the cloud or Kubernetes that failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("could not {step}: {cause}")]
pub struct Fault {
    /// What the caller decides on, such as whether to retry.
    pub kind: FaultKind,
    /// What was being done and to what, to follow "could not": `terminate i-1 (ec2:TerminateInstances)`.
    pub step: String,
    /// The cause, and what to try where that is known.
    pub cause: String,
}

impl Fault {
    /// A fault that reads "could not `step`: `cause`".
    pub fn new(kind: FaultKind, step: impl Into<String>, cause: impl Into<String>) -> Self {
        Self { kind, step: step.into(), cause: cause.into() }
    }

    /// A fault whose cause is `error` and the errors below it, without the repeats that wrappers add.
    pub fn caused_by(kind: FaultKind, step: impl Into<String>, error: &dyn std::error::Error) -> Self {
        let mut cause = error.to_string();
        for source in std::iter::successors(error.source(), |error| error.source()) {
            let text = source.to_string();
            if !cause.contains(&text) {
                cause = format!("{cause}: {text}");
            }
        }
        Self::new(kind, step, cause)
    }

    /// Whether the request may succeed if the caller reads the current state and sends it again.
    pub fn may_pass(&self) -> bool {
        matches!(self.kind, FaultKind::Transient | FaultKind::Conflict)
    }
}
