//! `restore`: verifies a backup and queues it for etcd-manager, or cancels what is queued.

use clap::Args;
use futures::future::try_join_all;
use jiff::Timestamp;
use kops_cli::{Error, Exit, Stop, table, terminal::one_line};
use kops_etcd::{backup::Backup, needs, restore::QueuedRestore};
use kops_model::{duration, shell, size, spec::EtcdCluster};
use serde::Serialize;

use crate::{backups, flags::ReportFlags, sources::Sources};

const BEGINS: &str = "It begins when etcd-manager next elects a leader, or at once if etcd is down.";

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// The backup's name, as `backups` lists it
    #[arg(value_name = "BACKUP", required_unless_present = "cancel", conflicts_with = "cancel")]
    backup: Option<String>,
    /// Cancel the restores that are queued
    #[arg(long)]
    cancel: bool,
    /// The etcd cluster [default: the one that has the backup, main before others; with --cancel, all]
    #[arg(long, value_name = "NAME")]
    etcd: Option<String>,
    /// Make the change. Without it, it is only shown
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    pub(crate) report: ReportFlags,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Restore {
    etcd: String,
    backup: Backup,
    /// The age of the backup. The changes of that time are lost.
    lost_seconds: u64,
    queued: bool,
    /// The command's file, once it is queued.
    url: Option<String>,
    steps: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    what: String,
    command: String,
}

#[derive(Serialize)]
struct Cancellation {
    cancelled: bool,
    restores: Vec<Cancelled>,
}

#[derive(Serialize)]
struct Cancelled {
    etcd: String,
    backup: String,
    url: String,
}

fn refusal(message: String) -> Error {
    Error::new(Exit::No, format!("{message}\nNothing was changed."))
}

/// A stop ends the reads at once. It does not cut off a write, whose result would then be unknown.
pub(crate) async fn run(flags: &Flags, stop: &Stop) -> Result<Exit, Error> {
    let sources = stop.or(Sources::open(&flags.report.cluster)).await?;
    let clusters = sources.etcd_clusters(flags.etcd.as_deref())?;
    match &flags.backup {
        Some(name) => queue(flags, &sources, &clusters, name.trim().trim_end_matches('/'), stop).await?,
        None => cancel(flags, &sources, &clusters, stop).await?,
    }
    Ok(Exit::Yes)
}

async fn queue(
    flags: &Flags,
    sources: &Sources,
    clusters: &[&EtcdCluster],
    name: &str,
    stop: &Stop,
) -> Result<(), Error> {
    let (etcd, backup) = stop.or(find(sources, clusters, name)).await?;
    let mut queued = stop.or(check(sources, etcd, &backup)).await?;
    if flags.yes && queued.is_none() {
        queued = Some(sources.store.queue_restore(&sources.specs.cluster, etcd, &backup.name).await?);
    }
    let steps = steps(sources, etcd, &backup);
    let restore = Restore {
        etcd: etcd.name.clone(),
        lost_seconds: duration::since(backup.time, Timestamp::now()).as_secs(),
        backup,
        queued: queued.is_some(),
        url: queued.map(|queued| queued.url),
        steps,
    };
    flags.report.output.print(&restore, || render(&restore, &sources.specs.cluster.name))
}

/// The first of `clusters` that has a backup of this name.
async fn find<'a>(
    sources: &Sources,
    clusters: &[&'a EtcdCluster],
    name: &str,
) -> Result<(&'a EtcdCluster, Backup), Error> {
    for etcd in clusters {
        if let Some(backup) = sources.store.find_backup(&sources.specs.cluster, etcd, name).await? {
            return Ok((etcd, backup));
        }
    }
    let searched: Vec<_> = clusters.iter().map(|etcd| etcd.name.as_str()).collect();
    let message = format!(
        "etcd {} has no backup {name:?}; `kubectl kops-etcd-manager backups` lists them",
        searched.join(" or ")
    );
    Err(Error::new(Exit::Unknown, message))
}

/// Fails unless etcd-manager could restore `backup`. It discards the running etcd before it reads the backup.
/// Returns the command that asks for this backup already, if there is one.
async fn check(
    sources: &Sources,
    etcd: &EtcdCluster,
    backup: &Backup,
) -> Result<Option<QueuedRestore>, Error> {
    let (store, cluster) = (&sources.store, &sources.specs.cluster);
    let named = format!("backup {} of etcd {}", backup.name, etcd.name);
    let Some(version) = &backup.etcd_version else {
        return Err(refusal(format!(
            "{named} is not finished: its meta file is missing or names no version of etcd"
        )));
    };
    let stored = store.etcd(cluster).await?;
    for manifest in stored.groups.iter().flat_map(|group| &group.manifests).filter(|it| it.etcd == etcd.name)
    {
        if let Some(why) = manifest.parsed.as_ref().ok().and_then(|it| needs::why_cannot_restore(it, version))
        {
            return Err(refusal(format!(
                "{named} is from etcd {version}, which {} cannot restore: {why}",
                manifest.url
            )));
        }
    }
    let lost = store.lost_control_files(cluster).await?;
    if let Some(lost) =
        lost.iter().find(|lost| lost.etcd == etcd.name && (lost.spec || lost.is_created_empty))
    {
        return Err(refusal(lost.describe()));
    }
    if let Err(damage) = backups::verify(sources, etcd, backup).await? {
        return Err(refusal(format!("{named} is damaged: {damage}; choose another")));
    }
    let mut queued = store.restores_of(cluster, etcd).await?;
    match queued.iter().find(|queued| queued.backup != backup.name) {
        None => Ok(queued.pop()),
        Some(other) => Err(refusal(format!(
            "a restore of {} is already queued for etcd {}; `restore --cancel` cancels it",
            other.backup, etcd.name
        ))),
    }
}

/// What is left to do once the command is queued.
fn steps(sources: &Sources, etcd: &EtcdCluster, backup: &Backup) -> Vec<Step> {
    let name = shell::name_flag(&sources.specs.cluster.name);
    let groups: Vec<_> = etcd.etcd_members.iter().map(|member| member.instance_group.as_str()).collect();
    let step = |what: &str, command| Step { what: what.into(), command };
    vec![
        step(
            "etcd-manager thins out old backups. If time has passed, see that this one is still there:",
            format!(
                "kubectl kops-etcd-manager restore {} --etcd={} {name}",
                shell::quote(&backup.name),
                shell::quote(&etcd.name)
            ),
        ),
        // A member that misses the restore keeps its old data, and is never let into the new cluster.
        step(
            &format!(
                "Restart etcd-manager on all machines of {} at once, or reboot them together. The API goes down. On each:",
                groups.join(", ")
            ),
            "sudo pkill -x etcd-manager".into(),
        ),
        step(
            "Wait until the restore is no longer pending, and all members serve:",
            format!("kubectl kops-etcd-manager status {name}"),
        ),
        step(
            "If this lists old addresses, delete /registry/masterleases/ in etcd, as kOps' page on restores shows:",
            "kubectl get endpoints kubernetes".into(),
        ),
        step(
            "Replace all nodes, since API servers and kubelets remember what came after the backup:",
            format!("kubectl kops-rolling-update {name} --force --yes"),
        ),
    ]
}

fn render(restore: &Restore, cluster: &str) -> String {
    let Restore { etcd, backup, .. } = restore;
    let lost = duration::show_with_days(std::time::Duration::from_secs(restore.lost_seconds));
    let version = backup.etcd_version.as_deref().unwrap_or_default();
    let mut lines = vec![
        format!(
            "Backup {} of etcd {etcd} is sound: {}, from etcd {version}.",
            backup.name,
            size::show(backup.bytes)
        ),
        format!(
            "Restoring it loses every change to {cluster} in etcd {etcd} since {}, which is {lost} so far.",
            backup.time
        ),
        String::new(),
    ];
    match &restore.url {
        Some(url) => lines.extend([
            format!("The restore is queued in {url}."),
            BEGINS.into(),
            "Until it begins, `restore --cancel --yes` cancels it.".into(),
        ]),
        None => lines.extend([
            "Nothing was changed. With --yes the restore is queued, and the steps below remain.".into(),
            BEGINS.into(),
        ]),
    }
    for (index, step) in restore.steps.iter().enumerate() {
        lines.extend([
            String::new(),
            format!("{}. {}", index + 1, step.what),
            format!("     {}", step.command),
        ]);
    }
    lines.iter().map(|line| one_line(line) + "\n").collect()
}

async fn cancel(
    flags: &Flags,
    sources: &Sources,
    clusters: &[&EtcdCluster],
    stop: &Stop,
) -> Result<(), Error> {
    let reads = clusters.iter().map(|etcd| sources.store.restores_of(&sources.specs.cluster, etcd));
    let queued = stop.or(async { Ok(try_join_all(reads).await?.concat()) }).await?;
    if flags.yes {
        for restore in &queued {
            sources.store.cancel_restore(restore).await?;
        }
    }
    let restores = queued.into_iter().map(|it| Cancelled { etcd: it.etcd, backup: it.backup, url: it.url });
    let result = Cancellation { cancelled: flags.yes, restores: restores.collect() };
    flags.report.output.print(&result, || {
        if result.restores.is_empty() {
            return "No restore is queued.\n".into();
        }
        let rows = result.restores.iter().map(|it| vec![it.etcd.clone(), it.backup.clone(), it.url.clone()]);
        let outcome = if result.cancelled {
            "Cancelled. If etcd-manager has elected a leader since the restore was queued, that leader has read it\n\
             already, and still carries it out unless it is restarted first."
        } else {
            "Nothing was changed. With --yes these files are deleted."
        };
        format!("{}\n{outcome}\n", table::render(&["ETCD", "BACKUP", "FILE"], rows))
    })
}
