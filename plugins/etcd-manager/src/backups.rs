//! `backups`: lists what the backup stores hold, and verifies snapshots.

use std::num::NonZeroUsize;

use clap::Args;
use futures::future::try_join_all;
use jiff::Timestamp;
use kops_cli::{Error, Exit, table, terminal};
use kops_etcd::{backup::Backup, snapshot_file::Damage};
use kops_model::{Fault, Skipped, duration, size, spec::EtcdCluster};
use serde::Serialize;

use crate::{flags::ReportFlags, sources::Sources};

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// Only the newest N of each etcd cluster
    #[arg(long, value_name = "N")]
    last: Option<NonZeroUsize>,
    /// Read the newest snapshot, or those of --last, and check its gzip and etcd's checksum
    #[arg(long)]
    verify: bool,
    /// Only this etcd cluster, such as main
    #[arg(long, value_name = "NAME")]
    etcd: Option<String>,
    #[command(flatten)]
    pub(crate) report: ReportFlags,
}

#[derive(Serialize)]
struct Listing {
    clusters: Vec<Etcd>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    skipped: Vec<Skipped>,
}

#[derive(Serialize)]
struct Etcd {
    name: String,
    backups: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    backup: Backup,
    /// Absent unless its whole snapshot was checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    verified: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    damage: Option<String>,
}

impl Listed {
    fn set_damage(&mut self, damage: &Damage) {
        (self.backup.complete, self.damage) = (false, Some(damage.to_string()));
    }
}

/// Checks a whole snapshot, and shows meanwhile that it does.
pub(crate) async fn verify(
    sources: &Sources,
    etcd: &EtcdCluster,
    backup: &Backup,
) -> Result<Result<(), Damage>, Fault> {
    let spinner = terminal::bar("{spinner} {elapsed:>3} {wide_msg}", 0, None);
    spinner.set_message(terminal::one_line(&format!(
        "Verifying {} of etcd {}, {}",
        backup.name,
        etcd.name,
        size::show(backup.bytes)
    )));
    sources.store.verify_backup(&sources.specs.cluster, etcd, backup).await
}

pub(crate) async fn run(flags: &Flags) -> Result<Exit, Error> {
    let sources = Sources::open(&flags.report.cluster).await?;
    let mut clusters = sources.etcd_clusters(flags.etcd.as_deref())?;
    clusters.sort_by_key(|etcd| &etcd.name);
    let mut listing = Listing { clusters: Vec::new(), skipped: Vec::new() };
    let lists = try_join_all(clusters.iter().map(|etcd| list(&sources, etcd, flags))).await?;
    for (etcd, (mut backups, denied)) in clusters.into_iter().zip(lists) {
        if flags.verify {
            // Without its meta file, a backup may still be on its way.
            let finished = backups.iter_mut().rev().filter(|listed| listed.backup.etcd_version.is_some());
            for listed in finished.take(flags.last.map_or(1, NonZeroUsize::get)) {
                let result = verify(&sources, etcd, &listed.backup).await?;
                listed.verified = Some(result.is_ok());
                result.unwrap_or_else(|damage| listed.set_damage(&damage));
            }
        }
        listing.skipped.extend(
            denied.map(|fault| Skipped::new(&format!("the newest snapshot of {}", etcd.name), fault)),
        );
        listing.clusters.push(Etcd { name: etcd.name.clone(), backups });
    }
    flags.report.output.print(&listing, || render(&listing, flags.verify))?;
    if flags.verify {
        listing.clusters.iter().try_for_each(require_verified)?;
    }
    Ok(Exit::Yes)
}

/// The newest get the cheap check. Also returns why they did not, if we may not read them.
async fn list(
    sources: &Sources,
    etcd: &EtcdCluster,
    flags: &Flags,
) -> Result<(Vec<Listed>, Option<Fault>), Fault> {
    let (store, cluster, count) =
        (&sources.store, &sources.specs.cluster, flags.last.map_or(usize::MAX, NonZeroUsize::get));
    let (backups, newest) =
        futures::try_join!(store.last_backups(cluster, etcd, count), store.newest_backup(cluster, etcd))?;
    let mut backups: Vec<_> =
        backups.into_iter().map(|backup| Listed { backup, verified: None, damage: None }).collect();
    for (damaged, damage) in &newest.damaged {
        backups.iter_mut().filter(|it| it.backup.name == damaged.name).for_each(|it| it.set_damage(damage));
    }
    Ok((backups, newest.denied))
}

fn require_verified(etcd: &Etcd) -> Result<(), Error> {
    let fail = |why| Err(Error::new(Exit::No, format!("etcd {}: {why}", etcd.name)));
    if let Some(listed) = etcd.backups.iter().rfind(|listed| listed.verified == Some(false)) {
        return fail(format!(
            "backup {} is damaged: {}",
            listed.backup.name,
            listed.damage.as_deref().unwrap_or_default()
        ));
    }
    if etcd.backups.iter().all(|listed| listed.verified.is_none()) {
        return fail("there is no finished backup to verify".into());
    }
    Ok(())
}

fn render(listing: &Listing, has_verified: bool) -> String {
    let now = Timestamp::now();
    let all = || {
        listing.clusters.iter().flat_map(|etcd| etcd.backups.iter().map(move |listed| (&etcd.name, listed)))
    };
    let rows = all().map(|(etcd, Listed { backup, verified, .. })| {
        let mut row = vec![
            etcd.clone(),
            backup.name.clone(),
            duration::show_measured(duration::since(backup.time, now)),
            backup.etcd_version.clone().unwrap_or("-".into()),
            backup.bytes.to_string(),
            backup.complete.to_string(),
        ];
        row.extend(has_verified.then(|| verified.map_or("-".into(), |verified| verified.to_string())));
        row
    });
    let mut header = vec!["ETCD", "BACKUP", "AGE", "VERSION", "BYTES", "COMPLETE"];
    header.extend(has_verified.then_some("VERIFIED"));
    let damaged =
        all().filter_map(|(etcd, it)| Some(vec![etcd.clone(), it.backup.name.clone(), it.damage.clone()?]));
    table::render(&header, rows)
        + &table::section("DAMAGED", &["ETCD", "BACKUP", "DAMAGE"], damaged)
        + &table::skipped(&listing.skipped)
}
