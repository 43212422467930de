//! Restores that are queued for etcd-manager.

/// A command in an etcd cluster's `control/` folder that has its next leader restore a backup.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuedRestore {
    /// The etcd cluster.
    pub etcd: String,
    /// The backup's name.
    pub backup: String,
    /// The URL of the command's file. Deleting it cancels the restore.
    pub url: String,
}

impl QueuedRestore {
    /// The restore of `backup` into the etcd cluster `etcd` that the file at `url` asks for.
    pub fn new(etcd: impl Into<String>, backup: impl Into<String>, url: impl Into<String>) -> Self {
        Self { etcd: etcd.into(), backup: backup.into(), url: url.into() }
    }
}
