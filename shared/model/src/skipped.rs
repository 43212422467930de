//! Ways to say that something is unknown, so that it is never taken for healthy.

use std::fmt;

use serde::Serialize;

/// Something was not read. It is returned in place of an empty list, which would say that there is nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unseen;

/// A check that was not made.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Skipped {
    /// What would have been checked.
    pub check: String,
    /// Why it was not.
    pub reason: String,
}

impl Skipped {
    /// Says that `check` was not made, and why.
    pub fn new(check: &str, reason: impl fmt::Display) -> Self {
        Self { check: check.to_owned(), reason: reason.to_string() }
    }
}
