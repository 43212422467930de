//! Reads the snapshots of etcd's backups, to check them.

use std::ops::Range;

use futures::{StreamExt, stream};
use kops_etcd::{
    backup::Backup,
    snapshot_file::{self, Damage, HEAD_BYTES, MIN_BYTES, TAIL_BYTES, Verifier},
};
use kops_model::{
    Fault, FaultKind,
    spec::{Cluster, EtcdCluster},
};

use crate::{Store, backups::snapshot_path};

/// A snapshot is read in ranges, so memory stays small, and a broken connection costs only one of them.
const RANGE_BYTES: u64 = 1 << 20;
const RANGES_AT_ONCE: usize = 4;
/// How many damaged backups are passed in search of a sound one.
const MAX_DAMAGED: usize = 10;

/// The result of the cheap check of an etcd cluster's newest backups.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct NewestBackup {
    /// The newest one in which no damage was seen.
    pub sound: Option<Backup>,
    /// Newer ones that etcd-manager has finished and that are damaged, newest first.
    pub damaged: Vec<(Backup, Damage)>,
    /// Set if we may not read the snapshot of `sound`, so that only its size was checked.
    pub denied: Option<Fault>,
}

fn check_size(backup: &Backup) -> Result<(), Damage> {
    match backup.bytes {
        0 => Err(Damage::Missing),
        bytes @ ..MIN_BYTES => Err(Damage::TooSmall(bytes)),
        _ => Ok(()),
    }
}

impl Store {
    /// Finds the newest backup whose snapshot begins and ends as it should.
    pub async fn newest_backup(&self, cluster: &Cluster, etcd: &EtcdCluster) -> Result<NewestBackup, Fault> {
        let (store, mut found) = (self.backup_store(cluster, etcd)?, NewestBackup::default());
        for (time, name) in store.backup_folders().await?.into_iter().rev() {
            let backup = store.read_backup(time, name).await?;
            // The meta file is written last, so without it the backup may still be on its way.
            if backup.etcd_version.is_none() && !backup.complete {
                continue;
            }
            match store.check_ends(&backup).await {
                Ok(Err(damage)) => found.damaged.push((Backup { complete: false, ..backup }, damage)),
                Ok(Ok(())) => found.sound = Some(backup),
                Err(fault) if fault.kind == FaultKind::Denied => {
                    (found.sound, found.denied) = (Some(backup), Some(fault))
                }
                Err(fault) => return Err(fault),
            }
            if found.sound.is_some() || found.damaged.len() == MAX_DAMAGED {
                break;
            }
        }
        Ok(found)
    }

    /// Reads the whole snapshot of `backup`, and checks its gzip and etcd's checksum. The outer error means
    /// that it could not be read.
    pub async fn verify_backup(
        &self,
        cluster: &Cluster,
        etcd: &EtcdCluster,
        backup: &Backup,
    ) -> Result<Result<(), Damage>, Fault> {
        if let Err(damage) = check_size(backup) {
            return Ok(Err(damage));
        }
        let store = self.backup_store(cluster, etcd)?;
        let starts = (0..backup.bytes).step_by(RANGE_BYTES as usize);
        let reads =
            starts.map(|start| store.read_snapshot(backup, start..backup.bytes.min(start + RANGE_BYTES)));
        let (mut pieces, mut verifier) = (stream::iter(reads).buffered(RANGES_AT_ONCE), Verifier::default());
        while let Some(piece) = pieces.next().await {
            if let Err(damage) = verifier.feed(&piece?) {
                return Ok(Err(damage));
            }
        }
        Ok(verifier.finish())
    }

    async fn check_ends(&self, backup: &Backup) -> Result<Result<(), Damage>, Fault> {
        if let Err(damage) = check_size(backup) {
            return Ok(Err(damage));
        }
        let (head, tail) = futures::try_join!(
            self.read_snapshot(backup, 0..backup.bytes.min(HEAD_BYTES)),
            self.read_snapshot(backup, backup.bytes - TAIL_BYTES..backup.bytes)
        )?;
        Ok(snapshot_file::check_ends(&head, &tail))
    }

    async fn read_snapshot(&self, backup: &Backup, range: Range<u64>) -> Result<Vec<u8>, Fault> {
        let (path, wanted) = (snapshot_path(&backup.name), range.end - range.start);
        let bytes = self.backend.read_range(&self.locate(&path), range).await?;
        if bytes.len() as u64 != wanted {
            return Err(self
                .invalid_file(&path, format!("we asked for {wanted} bytes of it, and got {}", bytes.len())));
        }
        Ok(bytes)
    }
}
