//! The Lease that one run at a time holds while it changes a cluster.

use jiff::Timestamp;

/// The Lease is kept in a namespace that every cluster has.
pub const NAMESPACE: &str = "kube-system";
/// The name is fixed, so that all runs on one cluster compete for the same Lease.
pub const NAME: &str = "kops-rolling-update";
/// The annotation in which the Lease records an unfinished roll.
pub const RECORD: &str = "kops-plugins/roll";
/// The annotation by which an operator asks the running roll to pause or to stop.
pub const REQUEST: &str = "kops-plugins/request";
/// The annotation in which a roll says how far it is, and after its end how it ended.
pub const PROGRESS: &str = "kops-plugins/progress";

/// The Lease together with the annotations by which a roll is steered and watched.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct AnnotatedLease {
    /// The lock, and the record of the roll.
    pub lease: Lease,
    /// The value of the annotation [`REQUEST`].
    pub request: Option<String>,
    /// The value of the annotation [`PROGRESS`].
    pub progress: Option<String>,
}

impl From<Lease> for AnnotatedLease {
    fn from(lease: Lease) -> Self {
        Self { lease, request: None, progress: None }
    }
}

/// The fields of the Lease that the lock reads and writes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Lease {
    /// The version that a write must match. Empty for a Lease that is yet to be created.
    pub resource_version: String,
    /// Who holds it. Absent once released.
    pub holder: Option<String>,
    /// When the holder took it.
    pub acquired: Option<Timestamp>,
    /// When the holder last renewed it.
    pub renewed: Option<Timestamp>,
    /// How long it may stay unchanged before another run takes it.
    pub seconds: u32,
    /// The value of the annotation [`RECORD`].
    pub record: Option<String>,
}
