//! Released names that have been replaced.

/// The former name of [`WatchCache`](crate::WatchCache).
#[deprecated(note = "renamed to `WatchCache`")]
pub type Mirror = crate::WatchCache;
