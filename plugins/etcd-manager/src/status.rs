//! `status`: members, quorum, layouts, versions and backups of each etcd cluster.

use jiff::Timestamp;
use kops_cli::{Error, Exit, table, terminal::one_line};
use kops_etcd::{manifest::Layout, member_health, restore::QueuedRestore};
use kops_model::{
    GroupName, NodeName, Skipped, duration,
    spec::{EtcdCluster, EtcdMember},
    version::split_image,
};
use serde::Serialize;

use crate::{
    flags::ReportFlags,
    reading::{MemberHealth, Reading},
    sources::Sources,
};

#[derive(Serialize)]
struct Status {
    /// False also when a read failed.
    healthy: bool,
    clusters: Vec<Etcd>,
    problems: Vec<String>,
    skipped: Vec<Skipped>,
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
    #[serde(skip)]
    health: MemberHealth,
}

pub(crate) async fn run(flags: &ReportFlags) -> Result<Exit, Error> {
    let sources = Sources::open(&flags.cluster).await?;
    let (reading, restores) =
        futures::join!(sources.read(), sources.store.queued_restores(&sources.specs.cluster));
    let reading = reading?;
    let mut problems = Vec::new();
    let mut clusters: Vec<_> = sources
        .specs
        .cluster
        .spec
        .etcd_clusters
        .iter()
        .map(|spec| etcd_status(&reading, spec, restores.as_deref().unwrap_or_default(), &mut problems))
        .collect();
    clusters.sort_by(|a, b| a.name.cmp(&b.name));
    problems.sort();
    let mut skipped: Vec<_> = reading.errors.iter().map(|fault| Skipped::new("members", fault)).collect();
    skipped.extend(reading.skipped.iter().cloned());
    skipped.extend(restores.err().map(|fault| Skipped::new("queued restores", fault)));
    let status =
        Status { healthy: problems.is_empty() && reading.errors.is_empty(), clusters, problems, skipped };
    flags.output.print(&status, || render(&status, reading.snapshot.taken))?;
    match (status.problems.first(), reading.errors.first()) {
        (Some(problem), _) => Err(Error::new(Exit::No, problem)),
        (None, Some(fault)) => Err(fault.clone().into()),
        (None, None) => Ok(Exit::Yes),
    }
}

fn etcd_status(
    reading: &Reading,
    spec: &EtcdCluster,
    restores: &[QueuedRestore],
    problems: &mut Vec<String>,
) -> Etcd {
    let name = &spec.name;
    let mut members: Vec<_> =
        spec.etcd_members.iter().map(|member| member_status(reading, name, member, problems)).collect();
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
    Etcd {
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

fn member_status(reading: &Reading, etcd: &str, spec: &EtcdMember, problems: &mut Vec<String>) -> Member {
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
    let health = reading.health(group);
    if let MemberHealth::Down(why) = &health {
        let place = node.as_ref().map_or(group.as_str(), NodeName::as_str);
        problems.push(format!("etcd {etcd}: member {} on {place} is not serving: {why}", spec.name));
    }
    let image =
        live.map(|pod| pod.manager_image.as_str()).or(stored.map(|manifest| manifest.manager_image()));
    Member {
        name: spec.name.clone(),
        group: group.clone(),
        node,
        healthy: health == MemberHealth::Serving,
        reason: match &health {
            MemberHealth::Serving => None,
            MemberHealth::Down(why) => Some(why.to_string()),
            MemberHealth::Unknown => Some("unknown".into()),
        },
        layout: stored.map(|manifest| manifest.layout),
        node_layout: live.map(|pod| pod.layout),
        manager_version: image.and_then(|image| split_image(image).1).map(str::to_owned),
        health,
    }
}

fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or("unknown".into(), |value| value.to_string())
}

fn render_restores(status: &Status) -> String {
    if !status.clusters.iter().any(|etcd| etcd.pending_restore) {
        return String::new();
    }
    let rows = status.clusters.iter().flat_map(|etcd| {
        etcd.queued_restores
            .iter()
            .map(|restore| vec![etcd.name.clone(), restore.backup.clone(), restore.url.clone()])
    });
    table::section("QUEUED RESTORES", &["ETCD", "BACKUP", "FILE"], rows)
        + "\nA queued restore blocks any roll of the control plane, and `migrate`: etcd-manager's next leader runs \
           it, and every change since that backup is lost. Deleting its file cancels it.\n"
}

fn etcd_row(etcd: &Etcd, now: Timestamp) -> Vec<String> {
    let (serving, can_lose) = match etcd.can_lose {
        Some(spare) => (
            format!("{} of {}", spare + etcd.quorum as isize, etcd.members.len()),
            if spare < 0 { "quorum lost".into() } else { spare.to_string() },
        ),
        None => ("unknown".into(), "unknown".into()),
    };
    let mut version = or_unknown(etcd.etcd_version.as_ref());
    if let Some(wanted) = &etcd.wanted_etcd_version
        && *wanted != version
    {
        version += &format!(" -> {wanted}");
    }
    let age = match etcd.last_backup {
        Some(time) => format!("{} ago", duration::show(duration::since(time, now))),
        None => "none".into(),
    };
    let restore = if etcd.pending_restore { "pending" } else { "-" };
    vec![etcd.name.clone(), serving, etcd.quorum.to_string(), can_lose, version, age, restore.into()]
}

fn member_row(etcd: &Etcd, member: &Member) -> Vec<String> {
    let serving = match member.health {
        MemberHealth::Serving => "yes",
        MemberHealth::Down(_) => "no",
        MemberHealth::Unknown => "unknown",
    };
    vec![
        etcd.name.clone(),
        member.name.clone(),
        or_unknown(member.node.as_ref()),
        serving.into(),
        or_unknown(member.layout),
        or_unknown(member.node_layout),
        or_unknown(member.manager_version.as_ref()),
    ]
}

fn render_verdict(status: &Status) -> String {
    if status.healthy {
        return "\netcd is sound\n".into();
    }
    if status.problems.is_empty() {
        return String::new();
    }
    let problems: String = status.problems.iter().map(|problem| one_line(problem) + "\n").collect();
    format!("\nPROBLEMS\n{problems}")
}

fn render(status: &Status, now: Timestamp) -> String {
    let clusters = status.clusters.iter().map(|etcd| etcd_row(etcd, now));
    let members =
        status.clusters.iter().flat_map(|etcd| etcd.members.iter().map(|member| member_row(etcd, member)));
    [
        table::render(
            &["ETCD", "SERVING", "QUORUM", "CAN LOSE", "VERSION", "LAST BACKUP", "RESTORE"],
            clusters,
        ),
        table::section(
            "MEMBERS",
            &["ETCD", "MEMBER", "NODE", "SERVING", "IN STORE", "ON NODE", "MANAGER"],
            members,
        ),
        "\nOnly main is asked member by member; the others are inferred from their pods and that answer.\n"
            .into(),
        render_restores(status),
        table::skipped(&status.skipped),
        render_verdict(status),
    ]
    .concat()
}
