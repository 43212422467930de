//! Released functions that the product no longer uses.

#![allow(deprecated, reason = "this module exists for the deprecated types")]

use kops_model::Snapshot;

use crate::{FollowUp, Report, check_with};

/// Checks a cluster. Up to `max_unready` workers may be unready, unusable or unjoined without failing it.
#[deprecated(note = "use `check_with`")]
pub fn check(snapshot: &Snapshot, max_unready: usize) -> Report {
    check_with(&snapshot.into(), &FollowUp::default(), max_unready)
}
