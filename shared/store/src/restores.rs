//! Reads, adds and deletes the commands that wait for etcd-manager's next leader.

use futures::future::join_all;
use jiff::Timestamp;
use kops_etcd::{
    control_files,
    restore::{self, QueuedRestore},
};
use kops_model::{
    Fault,
    spec::{Cluster, EtcdCluster},
};
use serde::{Deserialize, de::IgnoredAny};

use crate::Store;

/// etcd-manager's `Command` as Protobuf JSON, which allows both spellings of a field and no unknown field.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Command {
    #[serde(rename = "timestamp")]
    _timestamp: Option<IgnoredAny>,
    #[serde(alias = "restoreBackup")]
    restore_backup: Option<Restore>,
}

#[derive(Deserialize)]
struct Restore {
    backup: String,
}

impl Store {
    /// The restores that are queued for the cluster's etcd clusters.
    ///
    /// A restore is etcd-manager's only command. So a command file that exists and cannot be read or parsed
    /// counts as one, with `(unknown: ...)` and the reason in place of the backup's name.
    pub async fn queued_restores(&self, cluster: &Cluster) -> Result<Vec<QueuedRestore>, Fault> {
        let reads = cluster.spec.etcd_clusters.iter().map(|etcd| self.restores_of(cluster, etcd));
        let (mut restores, mut first_fault) = (Vec::new(), None);
        for result in join_all(reads).await {
            match result {
                Ok(found) => restores.extend(found),
                Err(fault) => first_fault = first_fault.or(Some(fault)),
            }
        }
        // A restore that was seen must not be hidden by a failure to list another etcd cluster's folder.
        match first_fault {
            Some(fault) if restores.is_empty() => Err(fault),
            _ => Ok(restores),
        }
    }

    /// Has etcd-manager's next leader restore `backup`. The command gets the protection of the cluster spec.
    pub async fn queue_restore(
        &self,
        cluster: &Cluster,
        etcd: &EtcdCluster,
        backup: &str,
    ) -> Result<QueuedRestore, Fault> {
        let store = self.backup_store(cluster, etcd)?;
        let make_command = |spec: &[u8]| restore::command(backup, spec, Timestamp::now());
        let Some((path, command)) = store.read_first(&[control_files::SPEC], make_command).await? else {
            return Err(store.invalid_file(control_files::SPEC, "it does not exist"));
        };
        let url = store.url_of(&path);
        store.write_like(&url, &store.url_of(control_files::SPEC), command.as_bytes()).await?;
        Ok(QueuedRestore::new(&etcd.name, backup, url))
    }

    /// Deletes the command of a queued restore.
    pub async fn cancel_restore(&self, restore: &QueuedRestore) -> Result<(), Fault> {
        self.delete(&restore.url).await
    }

    /// The restores that are queued for one etcd cluster.
    pub async fn restores_of(
        &self,
        cluster: &Cluster,
        etcd: &EtcdCluster,
    ) -> Result<Vec<QueuedRestore>, Fault> {
        let store = self.backup_store(cluster, etcd)?;
        let reads = store.command_paths().await?.into_iter().map(|path| store.restore_at(&etcd.name, path));
        Ok(join_all(reads).await.into_iter().flatten().collect())
    }

    /// Where this backup store may have a command: one path for each folder under `control`.
    pub(crate) async fn command_paths(&self) -> Result<Vec<String>, Fault> {
        let folders = self.list("control").await?.into_iter().filter(|name| name.ends_with('/'));
        Ok(folders.map(|folder| format!("control/{folder}_command.json")).collect())
    }

    async fn restore_at(&self, etcd: &str, path: String) -> Option<QueuedRestore> {
        let backup = match self.read(&path).await {
            Ok(None) => None,
            Ok(Some(bytes)) => match serde_json::from_slice::<Command>(&bytes) {
                Ok(command) => command.restore_backup.map(|restore| restore.backup),
                Err(error) => Some(format!("(unknown: the command cannot be parsed: {error})")),
            },
            Err(fault) => Some(format!("(unknown: {fault})")),
        };
        backup.map(|backup| QueuedRestore::new(etcd, backup, self.url_of(&path)))
    }
}
