//! Checks of etcd: member health, manifest layouts, what a node needs, and the age of backups. No I/O.

pub mod backup;
pub mod manifest;
pub mod member;
pub mod needs;
pub mod restore;
pub mod stored;
