//! Checks of etcd: member health, manifest layouts, what a node needs, and the age of backups. No I/O.

pub mod backup;
mod compat;
pub mod manifest;
pub mod member_health;
pub mod needs;
pub mod restore;
pub mod stored;

#[allow(deprecated, reason = "its released path")]
pub use compat::member;
