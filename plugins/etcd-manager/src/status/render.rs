//! The tables of `status`.

use jiff::Timestamp;
use kops_cli::{table, terminal::one_line};
use kops_model::{duration, size};

use super::{Etcd, Member, Status};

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
           it, and every change since that backup is lost. `restore --cancel` cancels it.\n"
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
        Some(time) => format!("{} ago", duration::show_measured(duration::since(time, now))),
        None => "none".into(),
    };
    let restore = if etcd.pending_restore { "pending" } else { "-" };
    vec![etcd.name.clone(), serving, etcd.quorum.to_string(), can_lose, version, age, restore.into()]
}

fn member_row(etcd: &Etcd, member: &Member) -> Vec<String> {
    let serving = match member.serving {
        Some(true) => "yes",
        Some(false) => "no",
        None => "unknown",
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
    render_list("PROBLEMS", &status.problems)
}

fn render_list(title: &str, lines: &[String]) -> String {
    let text: String = lines.iter().map(|line| one_line(line) + "\n").collect();
    if lines.is_empty() { text } else { format!("\n{title}\n{text}") }
}

fn render_databases(status: &Status) -> String {
    let members =
        || status.clusters.iter().flat_map(|etcd| etcd.members.iter().map(move |member| (etcd, member)));
    let rows = members().filter_map(|(etcd, member)| {
        let own = member.own_report.as_ref()?;
        let alarms = etcd.alarms.as_ref().filter(|alarms| !alarms.is_empty());
        Some(vec![
            etcd.name.clone(),
            member.name.clone(),
            if own.leader { "leader" } else { "follower" }.into(),
            own.raft_lag.to_string(),
            size::show(own.db_bytes),
            size::show(own.db_bytes_in_use),
            or_unknown(own.quota_bytes.map(size::show)),
            alarms.map_or("-".into(), |alarms| alarms.join(",")),
        ])
    });
    let mut text = table::section(
        "DATABASES",
        &["ETCD", "MEMBER", "ROLE", "LAG", "SIZE", "IN USE", "QUOTA", "ALARMS"],
        rows,
    );
    if members().any(|(_, member)| member.healthy && member.own_report.is_none()) {
        text += "\nMembers that were not asked directly are judged by their pods, and by what their API server says of main.\n";
    }
    text
}

/// What to do about a member that is down, while every etcd cluster still has its quorum.
pub(super) fn advice(status: &Status, cluster: &str) -> Option<String> {
    let has_quorum = status.clusters.iter().all(|etcd| etcd.can_lose.is_some_and(|spare| spare >= 0));
    let mut members = status.clusters.iter().flat_map(|etcd| &etcd.members);
    let node = members.find(|member| has_quorum && member.serving == Some(false))?.node.as_ref()?;
    Some(format!(
        "If the member stays down, check the backups and preview its replacement:
  kubectl kops-etcd-manager backups --name {cluster} --verify
  kubectl kops-rolling-update --name {cluster} --instance {node}"
    ))
}

pub(super) fn render(status: &Status, now: Timestamp) -> String {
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
        render_databases(status),
        render_restores(status),
        table::skipped(&status.skipped),
        render_list("WARNINGS", &status.warnings),
        render_verdict(status),
    ]
    .concat()
}
