//! `status`: whether a roll is running, or was left unfinished.

use clap::Args;
use jiff::Timestamp;
use kops_cli::{Error, Exit, flags::ClusterFlags, output::Format};
use kops_model::{GroupName, InstanceId, NodeName, Skipped, Standing};
use kops_roll::{Depth, LOCK_CHECK, Plan, Policy, Selection, blocker::Kind};
use serde::Serialize;

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Exit 1 if a roll is running or unfinished
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Idle,
    Running,
    /// Its run failed or was stopped, and cleaned up.
    Stopped,
    /// Its run died, or was kOps'.
    Abandoned,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status<'a> {
    cluster: &'a str,
    state: State,
    holder: Option<&'a str>,
    renewed: Option<Timestamp>,
    began: Option<Timestamp>,
    forced: bool,
    groups: Vec<GroupName>,
    marked_nodes: &'a [NodeName],
    detached_instances: Vec<&'a InstanceId>,
    skipped: &'a [Skipped],
}

pub(crate) async fn run(flags: &Flags) -> Result<Exit, Error> {
    // What an abort would clean up is exactly what a roll has left.
    let policy = Policy { selection: Selection { abort: true, ..Selection::default() }, ..Policy::default() };
    let (_, plan) = crate::roll::make_plan(&flags.cluster, policy, Depth::Preview).await?;
    let status = Status::of(&plan);
    if let (State::Idle, Some(lock)) = (status.state, plan.skipped.iter().find(|it| it.check == LOCK_CHECK)) {
        return Err(Error::new(
            Exit::Unknown,
            format!("cannot tell whether a roll is running: {}", lock.reason),
        ));
    }
    flags.output.print(&status, || status.render())?;
    Ok(if flags.exit_code && status.state != State::Idle { Exit::No } else { Exit::Yes })
}

impl<'a> Status<'a> {
    fn of(plan: &'a Plan) -> Self {
        let (lease, record) = (plan.lease.as_ref(), plan.earlier());
        let holder = lease.and_then(|lease| lease.holder.as_deref()).filter(|holder| !holder.is_empty());
        let state = if plan.blockers().iter().any(|blocker| blocker.kind == Kind::Running) {
            State::Running
        } else if holder.is_none() && plan.marked.is_empty() && record.is_some() {
            State::Stopped
        } else if holder.is_some() || plan.has_work() {
            State::Abandoned
        } else {
            State::Idle
        };
        Self {
            cluster: &plan.cluster,
            state,
            holder,
            renewed: if holder.is_some() { lease.and_then(|lease| lease.renewed) } else { None },
            began: record.as_ref().map(|record| record.began),
            forced: record.as_ref().is_some_and(|record| record.forced.is_some()),
            groups: record.into_iter().flat_map(|record| record.groups).collect(),
            marked_nodes: &plan.marked,
            detached_instances: plan
                .instances()
                .filter(|i| i.standing == Standing::Detached)
                .map(|i| &i.id)
                .collect(),
            skipped: &plan.skipped,
        }
    }

    fn render(&self) -> String {
        let cluster = self.cluster;
        let mut text = match self.state {
            State::Idle => format!("No roll of {cluster} is running or unfinished.\n"),
            State::Running => format!("A roll of {cluster} is running.\n"),
            State::Stopped => format!("A roll of {cluster} stopped before it was done.\n"),
            State::Abandoned => format!("A roll of {cluster} was abandoned.\n"),
        };
        let time = |time: Option<Timestamp>| time.map(|time| format!("{time:.0}")).unwrap_or_default();
        let facts = [
            ("Lock holder", self.holder.unwrap_or_default().to_owned()),
            ("Last renewed", time(self.renewed)),
            ("Began", time(self.began)),
            ("Groups", list(&self.groups)),
            ("Forced", if self.forced { "yes" } else { "" }.to_owned()),
            ("Marked nodes", list(self.marked_nodes)),
            ("Detached", list(&self.detached_instances)),
        ];
        text.extend(
            facts
                .iter()
                .filter(|(_, value)| !value.is_empty())
                .map(|(name, value)| format!("  {name:<14}{value}\n")),
        );
        text += &kops_cli::table::skipped(self.skipped);
        if matches!(self.state, State::Stopped | State::Abandoned) {
            // The record merges every unfinished run, a migration's too, so no one command stands for it.
            text += "\nTo finish it:  run the command that began it again\n";
            text += &format!("To give it up: kubectl kops-rolling-update abort --name {cluster} --yes\n");
        }
        text
    }
}

fn list(names: &[impl ToString]) -> String {
    names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
