//! Environment variables. As in kOps and kubectl, an empty one counts as unset.

use std::{env, path::PathBuf};

/// The value of the variable `name`.
pub fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The value of the variable `name`, which need not be Unicode.
pub fn path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
