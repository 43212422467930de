//! Checks of etcd: its members, manifest layouts, what a node needs, and backups. No I/O.

pub mod backup;
mod compat;
pub mod control_files;
pub mod manifest;
pub mod member_health;
pub mod member_status;
pub mod needs;
pub mod restore;
pub mod snapshot_file;
pub mod stored;
pub mod survey;

#[allow(deprecated, reason = "its released path")]
pub use compat::member;
