//! What can be told about etcd: member health, manifest layouts, what a node needs, backup age. No I/O.

pub mod backup;
pub mod manifest;
pub mod member;
pub mod needs;
pub mod restore;
pub mod stored;
