//! Reads what etcd-manager keeps in its backup stores. Nothing here needs the right to read a snapshot.

use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use kops_etcd::{
    backup::{Backup, Backups, time_of},
    control_files::{self, LostControlFiles},
    snapshot_file,
};
use kops_model::{
    Fault,
    spec::{Cluster, EtcdCluster},
};
use serde::Deserialize;

use crate::Store;

const MAX_CONCURRENT_READS: usize = 16;

/// A JSON file in which etcd-manager names a version of etcd.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VersionFile {
    etcd_version: Option<String>,
}

impl VersionFile {
    fn version(self) -> Option<String> {
        let version = self.etcd_version?.trim_start_matches('v').to_owned();
        if version.is_empty() { None } else { Some(version) }
    }
}

pub(crate) fn snapshot_path(backup: &str) -> String {
    format!("{backup}/etcd.backup.gz")
}

impl Store {
    /// The newest complete backup of an etcd cluster, and what its manager has been asked to do.
    pub async fn backups(&self, cluster: &Cluster, etcd: &EtcdCluster) -> Result<Backups, Fault> {
        let store = self.backup_store(cluster, etcd)?;
        let newest = async {
            for (time, name) in store.backup_folders().await?.into_iter().rev() {
                let backup = store.read_backup(time, name).await?;
                if backup.complete {
                    return Ok(Some(backup));
                }
            }
            Ok(None)
        };
        let pending_restore = async {
            let paths = store.command_paths().await?.into_iter();
            let commands = try_join_all(paths.map(async |path| store.size(&path).await));
            Ok(commands.await?.iter().any(Option::is_some))
        };
        let (newest, wanted, pending_restore) =
            futures::try_join!(newest, store.version_file(control_files::SPEC), pending_restore)?;
        Ok(Backups { newest, wanted_version: wanted.and_then(VersionFile::version), pending_restore })
    }

    /// Every backup of an etcd cluster, oldest first.
    pub async fn list_backups(&self, cluster: &Cluster, etcd: &EtcdCluster) -> Result<Vec<Backup>, Fault> {
        self.last_backups(cluster, etcd, usize::MAX).await
    }

    /// The newest `count` backups of an etcd cluster, oldest first.
    pub async fn last_backups(
        &self,
        cluster: &Cluster,
        etcd: &EtcdCluster,
        count: usize,
    ) -> Result<Vec<Backup>, Fault> {
        let store = self.backup_store(cluster, etcd)?;
        let mut folders = store.backup_folders().await?;
        folders.drain(..folders.len().saturating_sub(count));
        let reads = stream::iter(folders).map(|(time, name)| store.read_backup(time, name));
        reads.buffered(MAX_CONCURRENT_READS).try_collect().await
    }

    /// The backup of an etcd cluster that has this name, if there is one.
    pub async fn find_backup(
        &self,
        cluster: &Cluster,
        etcd: &EtcdCluster,
        name: &str,
    ) -> Result<Option<Backup>, Fault> {
        let store = self.backup_store(cluster, etcd)?;
        match store.backup_folders().await?.into_iter().find(|(_, folder)| folder == name) {
            Some((time, name)) => store.read_backup(time, name).await.map(Some),
            None => Ok(None),
        }
    }

    /// The control files that the cluster's backup stores have lost. A store that etcd-manager has not
    /// used yet has lost none.
    pub async fn lost_control_files(&self, cluster: &Cluster) -> Result<Vec<LostControlFiles>, Fault> {
        let reads = cluster.spec.etcd_clusters.iter().map(async |etcd| {
            let store = self.backup_store(cluster, etcd)?;
            let (created, spec) =
                futures::try_join!(store.size(control_files::CREATED), store.size(control_files::SPEC))?;
            let lost = LostControlFiles::of(&etcd.name, store.url(), created, spec);
            // kOps writes the spec before etcd first runs, so only a backup proves that there is data to lose.
            let is_unused = lost.is_some() && created.is_none() && store.backup_folders().await?.is_empty();
            Ok::<_, Fault>(if is_unused { None } else { lost })
        });
        Ok(try_join_all(reads).await?.into_iter().flatten().collect())
    }

    pub(crate) fn backup_store(&self, cluster: &Cluster, etcd: &EtcdCluster) -> Result<Self, Fault> {
        self.folder(cluster, etcd.backups.backup_store.as_deref(), &format!("backups/etcd/{}", etcd.name))
    }

    /// The counter in a name restarts with etcd-manager, so the order is that of the times.
    pub(crate) async fn backup_folders(&self) -> Result<Vec<(jiff::Timestamp, String)>, Fault> {
        let names = self.list("").await?;
        let folders = names.iter().filter_map(|name| name.strip_suffix('/'));
        let mut timed: Vec<_> = folders.filter_map(|name| Some((time_of(name)?, name.to_owned()))).collect();
        timed.sort();
        Ok(timed)
    }

    pub(crate) async fn read_backup(&self, time: jiff::Timestamp, name: String) -> Result<Backup, Fault> {
        let (meta, snapshot) = (format!("{name}/_etcd_backup.meta"), snapshot_path(&name));
        let (meta, bytes) = futures::try_join!(self.version_file(&meta), self.size(&snapshot))?;
        let bytes = bytes.unwrap_or(0);
        Ok(Backup {
            name,
            time,
            complete: meta.is_some() && bytes >= snapshot_file::MIN_BYTES,
            etcd_version: meta.and_then(VersionFile::version),
            bytes,
        })
    }

    /// `None` if the file is absent or cannot be parsed, as when it is half written.
    async fn version_file(&self, path: &str) -> Result<Option<VersionFile>, Fault> {
        Ok(self.read(path).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }
}
