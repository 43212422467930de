//! `backups`: lists what the backup stores hold.

use futures::future::try_join_all;
use jiff::Timestamp;
use kops_cli::{Error, Exit, table};
use kops_etcd::backup::Backup;
use kops_model::{Fault, duration};
use serde::Serialize;

use crate::{flags::ReportFlags, sources::Sources};

#[derive(Serialize)]
struct Listing {
    clusters: Vec<Etcd>,
}

#[derive(Serialize)]
struct Etcd {
    name: String,
    backups: Vec<Backup>,
}

pub(crate) async fn run(flags: &ReportFlags) -> Result<Exit, Error> {
    let Sources { store, specs, .. } = Sources::open(&flags.cluster).await?;
    let reads = specs.cluster.spec.etcd_clusters.iter().map(async |etcd| {
        Ok::<_, Fault>(Etcd {
            name: etcd.name.clone(),
            backups: store.list_backups(&specs.cluster, etcd).await?,
        })
    });
    let mut listing = Listing { clusters: try_join_all(reads).await? };
    listing.clusters.sort_by(|a, b| a.name.cmp(&b.name));
    let now = Timestamp::now();
    let rows = listing.clusters.iter().flat_map(|etcd| {
        etcd.backups.iter().map(move |backup| {
            vec![
                etcd.name.clone(),
                backup.name.clone(),
                duration::show(duration::since(backup.time, now)),
                backup.etcd_version.clone().unwrap_or("-".into()),
                backup.bytes.to_string(),
                backup.complete.to_string(),
            ]
        })
    });
    flags.output.print(&listing, || {
        table::render(&["ETCD", "BACKUP", "AGE", "VERSION", "BYTES", "COMPLETE"], rows)
    })?;
    Ok(Exit::Yes)
}
