//! Restores that are queued for etcd-manager.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

/// `control/etcd-cluster-spec`, as Protobuf JSON, which allows both spellings of a field.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClusterSpec {
    #[serde(alias = "member_count")]
    member_count: u32,
    #[serde(alias = "etcd_version")]
    etcd_version: String,
}

/// The path and the content of the command that `etcd-manager-ctl restore-backup` writes. `cluster_spec` is
/// the content of `control/etcd-cluster-spec`.
pub fn command(
    backup: &str,
    cluster_spec: &[u8],
    now: Timestamp,
) -> Result<(String, String), serde_json::Error> {
    let spec: ClusterSpec = serde_json::from_slice(cluster_spec)?;
    let spec = json!({"memberCount": spec.member_count, "etcdVersion": spec.etcd_version});
    let command = json!({
        "timestamp": now.as_nanosecond().to_string(),
        "restoreBackup": {"clusterSpec": spec, "backup": backup},
    });
    Ok((format!("control/{now:.0}-000000/_command.json"), format!("{command:#}")))
}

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
