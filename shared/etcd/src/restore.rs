//! Restores that are queued for etcd-manager.

/// A command in an etcd cluster's `control/` folder that makes the next leader restore a backup.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueuedRestore {
    /// The name of the etcd cluster, such as `main`.
    pub etcd: String,
    /// The name of the backup's folder.
    pub backup: String,
    /// The URL of the command's file. Deleting it cancels the restore.
    pub url: String,
}

impl QueuedRestore {
    /// The file at `url` asks for `backup` to be restored into the etcd cluster `etcd`.
    pub fn new(etcd: impl Into<String>, backup: impl Into<String>, url: impl Into<String>) -> Self {
        Self { etcd: etcd.into(), backup: backup.into(), url: url.into() }
    }
}
