//! The kOps state store. Only the etcd migration writes to it.

mod backups;
mod etcd;
mod keyset;
mod restores;
mod s3;
mod specs;
mod store;
#[cfg(test)]
mod tests;
mod write;

pub use keyset::Ca;
pub use store::Store;
