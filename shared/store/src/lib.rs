//! The kOps state store. Only the etcd migration and a restore write to it.

mod backend;
mod backends;
mod backups;
mod compat;
mod etcd;
mod keyset;
mod restores;
mod snapshots;
mod spec_files;
mod specs;
mod store;
#[cfg(test)]
mod tests;
mod write;

pub use backend::UnreadableAcl;
pub use keyset::Ca;
pub use snapshots::NewestBackup;
pub use spec_files::SpecFiles;
pub use store::Store;
