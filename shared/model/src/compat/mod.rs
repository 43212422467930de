//! Released items that the product no longer uses. Each is re-exported at its released path.

#![allow(deprecated, reason = "these items use each other")]

mod aws;
#[deprecated(note = "use `fixture`")]
pub mod example;
#[deprecated(note = "use `cloud`, which fits every cloud")]
pub mod fleet;
mod join;
mod snapshot;

pub use aws::region_of_zone;
pub use snapshot::{Group, Instance, Reason, Snapshot};
