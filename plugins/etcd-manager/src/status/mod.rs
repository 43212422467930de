//! `status`: members, quorum, layouts, versions and backups of each etcd cluster.

mod render;

use std::collections::BTreeSet;

use jiff::Timestamp;
use kops_cli::{Error, Exit, diagnosis, terminal};
use kops_etcd::{manifest::Layout, member_health, restore::QueuedRestore, survey::Survey};
use kops_health::diagnosis::Diagnosis;
use kops_model::{
    GroupName, NodeName, Skipped,
    spec::{EtcdCluster, EtcdMember},
    version::split_image,
};
use serde::Serialize;

use crate::{
    flags::ReportFlags,
    reading::{MemberHealth, Reading},
    sources::{FullReading, Sources},
};

#[derive(Serialize)]
struct Status {
    /// False also when a read failed.
    healthy: bool,
    clusters: Vec<Etcd>,
    problems: Vec<String>,
    warnings: Vec<String>,
    skipped: Vec<Skipped>,
    #[serde(skip_serializing_if = "Option::is_none")]
    diagnosis: Option<Diagnosis>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Etcd {
    name: String,
    members: Vec<Member>,
    quorum: usize,
    /// How many more members can go before quorum is lost. Negative once it is.
    can_lose: Option<isize>,
    etcd_version: Option<String>,
    wanted_etcd_version: Option<String>,
    last_backup: Option<Timestamp>,
    last_backup_name: Option<String>,
    backup_stale: bool,
    pending_restore: bool,
    queued_restores: Vec<Restore>,
    /// Unknown unless a member answered directly.
    alarms: Option<Vec<String>>,
}

#[derive(Serialize)]
struct Restore {
    backup: String,
    /// The command file that queues it.
    url: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Member {
    name: String,
    group: GroupName,
    node: Option<NodeName>,
    healthy: bool,
    /// Why it is not healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    /// The layout of its manifest in the store.
    layout: Option<Layout>,
    node_layout: Option<Layout>,
    manager_version: Option<String>,
    #[serde(flatten)]
    own_report: Option<OwnReport>,
    #[serde(skip)]
    serving: Option<bool>,
}

/// What a member says of itself when it is asked directly.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct OwnReport {
    leader: bool,
    raft_lag: u64,
    db_bytes: u64,
    db_bytes_in_use: u64,
    quota_bytes: Option<u64>,
}

pub(crate) async fn run(flags: &ReportFlags) -> Result<Exit, Error> {
    let sources = Sources::open(&flags.cluster).await?;
    let (store, cluster, connection) = (&sources.store, &sources.specs.cluster, &sources.connection);
    let (full, restores, lost, _) = futures::join!(
        sources.read_in_full(),
        store.queued_restores(cluster),
        store.lost_control_files(cluster),
        connection.etcd_access()
    );
    let FullReading { reading, cluster: cluster_reading, newest_backups } = full?;
    let (survey, diagnosis) =
        futures::join!(connection.survey_etcd(&reading.snapshot), connection.diagnose(&cluster_reading));

    let mut problems = Vec::new();
    let queued = restores.as_deref().unwrap_or_default();
    let specs = cluster.spec.etcd_clusters.iter();
    let mut clusters: Vec<_> =
        specs.map(|spec| etcd_status(&reading, &survey, spec, queued, &mut problems)).collect();
    clusters.sort_by(|a, b| a.name.cmp(&b.name));
    let mut skipped: Vec<_> = reading.errors.iter().map(|fault| Skipped::new("members", fault)).collect();
    skipped.extend(reading.skipped.iter().chain(&survey.skipped).cloned());
    skipped.extend(restores.err().map(|fault| Skipped::new("queued restores", fault)));
    for (etcd, newest) in newest_backups {
        let damaged = newest.damaged.iter();
        problems.extend(damaged.map(|(backup, damage)| {
            format!("etcd {etcd}: backup {} is not complete: {damage}", backup.name)
        }));
        skipped.extend(
            newest.denied.map(|fault| Skipped::new(&format!("the newest snapshot of {etcd}"), fault)),
        );
    }
    problems.sort();
    // The first problem is also the error, so the gravest go before the others.
    let lost = lost?.into_iter().map(|lost| format!("etcd {}: {}", lost.etcd, lost.describe()));
    problems.splice(..0, lost.chain(survey.refusing_writes().into_iter().map(|finding| finding.message)));

    let warnings = survey.warnings().into_iter().map(|finding| finding.message).collect();
    let healthy = problems.is_empty() && reading.errors.is_empty();
    let status = Status { healthy, clusters, problems, warnings, skipped, diagnosis };
    flags
        .output
        .print_with_verdict(&status, status.healthy, || render::render(&status, reading.snapshot.taken))?;
    status.diagnosis.iter().for_each(|it| terminal::say(&diagnosis::render(it)));
    render::advice(&status, &sources.specs.cluster.name).iter().for_each(|advice| terminal::say(advice));
    match (status.problems.first(), reading.errors.first()) {
        (Some(problem), _) => Err(Error::new(Exit::No, problem)),
        (None, Some(fault)) => Err(fault.clone().into()),
        (None, None) => Ok(Exit::Yes),
    }
}

fn etcd_status(
    reading: &Reading,
    survey: &Survey,
    spec: &EtcdCluster,
    restores: &[QueuedRestore],
    problems: &mut Vec<String>,
) -> Etcd {
    let name = &spec.name;
    let mut members: Vec<_> = spec
        .etcd_members
        .iter()
        .map(|member| member_status(reading, survey, name, member, problems))
        .collect();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    let backups = reading.stored.backups.get(name).cloned().unwrap_or_default();
    let stale = backups.why_stale(reading.stored.backup_interval(name), reading.snapshot.taken);
    problems.extend(stale.as_ref().map(|why| format!("etcd {name}: {why}")));
    let (quorum, serving) = (members.len() / 2 + 1, members.iter().filter(|member| member.healthy).count());
    let queued_restores: Vec<_> = restores
        .iter()
        .filter(|restore| restore.etcd == *name)
        .map(|restore| Restore { backup: restore.backup.clone(), url: restore.url.clone() })
        .collect();
    let alarms: BTreeSet<_> = survey.alarms(name).iter().map(|alarm| alarm.name.clone()).collect();
    Etcd {
        alarms: survey.statuses(name).next().is_some().then(|| alarms.into_iter().collect()),
        name: name.clone(),
        quorum,
        can_lose: reading.errors.is_empty().then_some(serving as isize - quorum as isize),
        etcd_version: backups.running_version().map(str::to_owned),
        last_backup: backups.newest.as_ref().map(|backup| backup.time),
        last_backup_name: backups.newest.map(|backup| backup.name),
        wanted_etcd_version: backups.wanted_version,
        backup_stale: stale.is_some(),
        pending_restore: backups.pending_restore || !queued_restores.is_empty(),
        queued_restores,
        members,
    }
}

fn member_status(
    reading: &Reading,
    survey: &Survey,
    etcd: &str,
    spec: &EtcdMember,
    problems: &mut Vec<String>,
) -> Member {
    let group = &spec.instance_group;
    let manifests = reading
        .stored
        .groups
        .iter()
        .filter(|stored| &stored.name == group)
        .flat_map(|stored| &stored.manifests);
    let stored =
        manifests.filter(|stored| stored.etcd == etcd).find_map(|stored| stored.parsed.as_ref().ok());
    let live = reading.pod(group, etcd);
    let node = reading
        .instances_of(group)
        .filter(|instance| member_health::is_live(instance))
        .find_map(|instance| Some(instance.node.as_ref()?.name.clone()));
    let asked = survey.member(etcd, group);
    let (serving, reason) = match (asked.and_then(|member| member.why_down()), reading.health(group)) {
        (Some(why), _) => (Some(false), Some(why.to_owned())),
        (None, MemberHealth::Down(why)) => (Some(false), Some(why.to_string())),
        (None, MemberHealth::Unknown) => (None, Some("unknown".into())),
        (None, MemberHealth::Serving) => (Some(true), None),
    };
    let own_report = asked.and_then(|member| {
        let status = member.status()?;
        Some(OwnReport {
            leader: status.is_leader(),
            raft_lag: survey.lag(member)?,
            db_bytes: status.db_bytes,
            db_bytes_in_use: status.db_bytes_in_use,
            quota_bytes: status.quota_bytes,
        })
    });
    if let (Some(false), Some(why)) = (serving, &reason) {
        let place = node.as_ref().map_or(group.as_str(), NodeName::as_str);
        problems.push(format!("etcd {etcd}: member {} on {place} is not serving: {why}", spec.name));
    }
    let image =
        live.map(|pod| pod.manager_image.as_str()).or(stored.map(|manifest| manifest.manager_image()));
    Member {
        name: spec.name.clone(),
        group: group.clone(),
        node,
        healthy: serving == Some(true),
        reason,
        layout: stored.map(|manifest| manifest.layout),
        node_layout: live.map(|pod| pod.layout),
        manager_version: image.and_then(|image| split_image(image).1).map(str::to_owned),
        own_report,
        serving,
    }
}
