//! `status`: whether a roll is running and how far it is, or what the last one has left.

use std::time::Duration;

use clap::Args;
use jiff::Timestamp;
use kops_cli::{Error, Exit, flags::ClusterFlags, output::Format, terminal::one_line};
use kops_model::{GroupName, InstanceId, NodeName, Skipped, Standing, duration::show_measured};
use kops_roll::{
    Depth, LOCK_CHECK, Plan, Policy, Record, Selection,
    plan::InstancePlan,
    steering::{Ask, LastResult, Progress, Request, State, Steering, Task, Traces},
};
use serde::Serialize;

use crate::closing::how_to_revert;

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
    kept_instances: Vec<&'a InstanceId>,
    rejected_instances: Vec<&'a InstanceId>,
    request: Option<&'a Request>,
    /// Of the run that holds the lock.
    progress: Option<&'a Progress>,
    last_result: Option<&'a LastResult>,
    skipped: &'a [Skipped],
}

pub(crate) async fn run(flags: &Flags) -> Result<Exit, Error> {
    // What an abort would clean up is exactly what a roll has left.
    let policy = Policy { selection: Selection { abort: true, ..Selection::default() }, ..Policy::default() };
    let (_, plan) = crate::roll::make_plan(
        flags.cluster.locate(false)?,
        None,
        policy,
        Steering::default(),
        Depth::Preview,
    )
    .await?;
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
        let listed = |is_listed: fn(&Record, &InstanceId) -> bool| -> Vec<_> {
            let ids = plan.instances().map(|instance| &instance.id);
            ids.filter(|id| record.as_ref().is_some_and(|record| is_listed(record, id))).collect()
        };
        let (kept_instances, rejected_instances) = (listed(Record::keeps), listed(Record::rejects));
        let has_stray_marks = |instance: &InstancePlan| {
            instance.node.as_ref().is_some_and(|node| plan.marked.contains(node))
                && !kept_instances.contains(&&instance.id)
                && !rejected_instances.contains(&&instance.id)
        };
        let traces = match plan.instances().any(has_stray_marks) {
            true => Traces::Marks,
            false if plan.has_work() => Traces::Tidy,
            false => Traces::None,
        };
        let state = State::of(lease, traces, plan.made_at());
        Self {
            cluster: &plan.cluster,
            state,
            holder,
            renewed: if holder.is_some() { lease.and_then(|lease| lease.renewed) } else { None },
            began: record.as_ref().map(|record| record.began),
            forced: record.as_ref().is_some_and(|record| record.forced.is_some()),
            groups: record.iter().flat_map(|record| record.groups.clone()).collect(),
            marked_nodes: &plan.marked,
            detached_instances: plan
                .instances()
                .filter(|i| i.standing == Standing::Detached)
                .map(|i| &i.id)
                .collect(),
            kept_instances,
            rejected_instances,
            request: plan.request(),
            progress: plan.progress().filter(|progress| holder.is_some() && progress.result.is_none()),
            last_result: plan.progress().and_then(|progress| progress.result.as_ref()),
            skipped: &plan.skipped,
        }
    }

    fn render(&self) -> String {
        let cluster = self.cluster;
        let task = self.progress.map_or("A roll", |progress| match progress.task {
            Task::Abort => "An abort",
            Task::Rollback => "A rollback",
            _ => "A roll",
        });
        let mut text = match (self.state, self.request.map(|request| request.ask)) {
            (State::Idle, _) => format!("No roll of {cluster} is running or unfinished.\n"),
            (State::Running, Some(Ask::Pause)) => format!("{task} of {cluster} is paused.\n"),
            (State::Running, Some(_)) => format!("{task} of {cluster} is stopping.\n"),
            (state, _) => format!("{task} of {cluster} {}.\n", state.describe()),
        };
        let time = |time: Option<Timestamp>| time.map(|time| format!("{time:.0}")).unwrap_or_default();
        let request = self.request.map(|request| {
            let name = if request.ask == Ask::Pause { "Paused by" } else { "Stopped by" };
            (name, format!("{} at {:.0}", request.by, request.at))
        });
        let of_the_roll = [
            ("Lock holder", self.holder.unwrap_or_default().to_owned()),
            ("Last renewed", time(self.renewed)),
            ("Began", time(self.began)),
            ("Groups", list(&self.groups)),
            ("Forced", if self.forced { "yes" } else { "" }.to_owned()),
            ("Marked nodes", list(self.marked_nodes)),
            ("Detached", list(&self.detached_instances)),
            ("Kept", list(&self.kept_instances)),
            ("Rolled back", list(&self.rejected_instances)),
        ];
        let of_the_run = self.progress.into_iter().flat_map(progress_facts).chain(request);
        text +=
            &facts(of_the_run.chain(of_the_roll).chain(self.last_result.into_iter().flat_map(result_facts)));
        text + &kops_cli::table::skipped(self.skipped) + &self.advice()
    }

    fn advice(&self) -> String {
        let command = |verb| format!("kubectl kops-rolling-update {verb} --name {} --yes\n", self.cluster);
        let mut text = String::new();
        if self.state == State::RolledBack {
            text += &format!("\n{}\n", how_to_revert(self.cluster));
        } else if matches!(self.state, State::Stopped | State::Abandoned) {
            // The record merges every unfinished run, a migration's too, so no one command stands for it.
            text += "\nTo finish it:  run the command that began it again\n";
            text += &format!("To give it up: {}", command("abort"));
            if !self.kept_instances.is_empty() {
                text += &format!("To go back:    {}", command("rollback"));
            }
        }
        if self.request.is_some_and(|request| request.ask == Ask::Pause) {
            text += &format!("\nTo end the pause: {}", command("resume"));
        }
        text
    }
}

/// One line for each fact that has a value.
pub(crate) fn facts(facts: impl Iterator<Item = (&'static str, String)>) -> String {
    let known = facts.filter(|(_, value)| !value.is_empty());
    known.map(|(name, value)| format!("  {name:<14}{}\n", one_line(&value))).collect()
}

pub(crate) fn progress_facts(progress: &Progress) -> Vec<(&'static str, String)> {
    if let Some(result) = &progress.result {
        return result_facts(result);
    }
    let (total, drained) = (progress.total, progress.drained);
    let count = match progress.task {
        Task::Rollback => String::new(),
        _ if total == 0 => String::new(),
        _ if drained > 0 => {
            format!("{} of {total} replaced, and {drained} drained and kept", progress.replaced)
        }
        _ => format!("{} of {total} replaced", progress.replaced),
    };
    let in_flight: Vec<_> =
        progress.in_flight.iter().map(|it| format!("{} {}", it.subject, it.phase)).collect();
    let time_left =
        progress.seconds_left.map(|left| format!("about {}", show_measured(Duration::from_secs(left))));
    let mut facts = vec![("Progress", count), ("In flight", list(&in_flight))];
    facts.extend(progress.waiting_for.iter().map(|message| ("Waiting for", message.clone())));
    facts.push(("Time left", time_left.unwrap_or_default()));
    facts
}

fn result_facts(result: &LastResult) -> Vec<(&'static str, String)> {
    let LastResult { outcome, replaced, remaining, ended, .. } = result;
    let took = show_measured(Duration::from_secs(result.seconds));
    let summary = match result.task {
        Task::Rollback => format!("rollback {outcome} at {ended:.0}, after {took}"),
        Task::Abort => format!("abort {outcome} at {ended:.0}, after {took}"),
        _ => format!("{outcome} at {ended:.0}, after {took}: {replaced} replaced, {remaining} left"),
    };
    vec![("Last result", summary), ("Last error", result.error.clone().unwrap_or_default())]
}

fn list(names: &[impl ToString]) -> String {
    names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
