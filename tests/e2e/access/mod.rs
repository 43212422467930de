//! How the plugins find a cluster, get into it, and refuse what they cannot use.

pub mod account;
mod addresses;
mod aws;
mod completion;
mod evictions;
mod identity;
mod instances;
pub mod kubernetes;
mod naming;
mod node_deletion;
mod refusals;
mod slow_link;

use std::process::Command;

/// Edits a command's environment in the middle of an expression.
pub trait Environment {
    fn with(self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self;
    fn without(self, name: &str) -> Self;
}

impl Environment for Command {
    fn with(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.env(name, value);
        self
    }

    fn without(mut self, name: &str) -> Self {
        self.env_remove(name);
        self
    }
}
