//! `defrag`: shrinks each member's database in turn, and clears a NOSPACE alarm.

mod members;
mod run;

use clap::Args;
use kops_cli::{Error, Exit, Stop, table, terminal::one_line};
use kops_etcd::survey::Survey;
use kops_model::{NodeName, size, snapshot::Snapshot, spec::EtcdCluster};
use serde::Serialize;

use crate::{flags::ReportFlags, sources::Sources};

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// Make the changes. Without it, only the plan is shown
    #[arg(short, long)]
    yes: bool,
    /// Only this etcd cluster, such as main
    #[arg(long, value_name = "NAME")]
    etcd: Option<String>,
    #[command(flatten)]
    pub(crate) report: ReportFlags,
}

/// The plan, or with `done` the state that the run has left.
#[derive(Serialize)]
struct Overview {
    done: bool,
    clusters: Vec<Etcd>,
}

#[derive(Serialize)]
struct Etcd {
    name: String,
    /// Whether it has the alarm NOSPACE.
    full: bool,
    /// In the order of their turns.
    members: Vec<Member>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Member {
    node: NodeName,
    leader: bool,
    db_bytes: u64,
    db_bytes_in_use: u64,
    quota_bytes: Option<u64>,
}

/// Reads the cluster and asks its members. Fails if any source fails.
async fn read(sources: &Sources) -> Result<(Snapshot, Survey), Error> {
    let mut reading = sources.connection.read().await?;
    if let Some(fault) = reading.errors.pop() {
        return Err(fault.into());
    }
    let survey = sources.connection.survey_etcd(&reading.snapshot).await;
    Ok((reading.snapshot, survey))
}

fn etcd_overview(etcd: &EtcdCluster, snapshot: &Snapshot, survey: &Survey) -> Result<Etcd, Error> {
    let members = members::in_order(etcd, snapshot, survey)?.into_iter().map(|(member, status)| Member {
        node: member.node.clone(),
        leader: status.is_leader(),
        db_bytes: status.db_bytes,
        db_bytes_in_use: status.db_bytes_in_use,
        quota_bytes: status.quota_bytes,
    });
    Ok(Etcd {
        name: etcd.name.clone(),
        full: !survey.alarms(&etcd.name).is_empty(),
        members: members.collect(),
    })
}

pub(crate) async fn run(flags: &Flags, stop: &Stop) -> Result<Exit, Error> {
    let sources = stop.or(Sources::open(&flags.report.cluster)).await?;
    let clusters = sources.etcd_clusters(flags.etcd.as_deref())?;
    let (snapshot, survey) = stop.or(read(&sources)).await?;
    let planned = clusters.iter().map(|etcd| etcd_overview(etcd, &snapshot, &survey));
    let mut overview = Overview { done: flags.yes, clusters: planned.collect::<Result<_, _>>()? };
    if flags.yes {
        overview.clusters = run::all(&sources, &clusters, &survey, stop).await?;
    }
    flags.report.output.print(&overview, || render(&overview))?;
    Ok(Exit::Yes)
}

fn render(overview: &Overview) -> String {
    let rows = overview.clusters.iter().flat_map(|etcd| {
        etcd.members.iter().enumerate().map(|(index, member)| {
            vec![
                etcd.name.clone(),
                (index + 1).to_string(),
                member.node.to_string(),
                if member.leader { "leader" } else { "follower" }.into(),
                size::show(member.db_bytes),
                size::show(member.db_bytes_in_use),
                member.quota_bytes.map_or("unknown".into(), size::show),
            ]
        })
    });
    let mut text = table::render(&["ETCD", "TURN", "NODE", "ROLE", "SIZE", "IN USE", "QUOTA"], rows) + "\n";
    if overview.done {
        return text + "Every member was defragmented, and there is no alarm.\n";
    }
    for etcd in &overview.clusters {
        let name = one_line(&etcd.name);
        if etcd.full {
            text += &format!(
                "etcd {name} is full. Its history is compacted first, and its alarm is cleared if there is room then.\n"
            );
        }
        if etcd.members.len() < 3 {
            text += &format!("etcd {name} has fewer than three members, so it pauses during each turn.\n");
        }
    }
    text + "A member and its API server answer nothing during its turn. Nothing was changed; add --yes to begin.\n"
}
