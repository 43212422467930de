//! Shows the plan of a roll, an abort or a rollback, and with `--yes` carries it out.

use std::{path::Path, sync::Arc};

use jiff::Timestamp;
use kops_cli::{Error, Exit, Stop, flags::ClusterFlags, output::Format, progress, terminal};
use kops_cluster::{Connection, Live, Located};
use kops_provider::Refiller;
use kops_roll::{
    Depth, Plan, Policy,
    blocker::Kind,
    report::Report,
    steering::{Ask, Request, RequestError, Steering, Task, send_request},
};
use tokio::time::Instant;

use crate::{
    closing,
    console::{Console, Hooks},
    faster_roll,
    kops::KopsFlags,
    preview, refill, rollback_preview,
    summary::SummaryFile,
};

/// What the flags of a command ask for.
#[derive(Clone)]
pub(crate) struct Job<'a> {
    pub(crate) cluster: &'a ClusterFlags,
    pub(crate) yes: bool,
    pub(crate) output: Format,
    pub(crate) exit_code: bool,
    pub(crate) ignored: &'a [Kind],
    pub(crate) hooks: Hooks<'a>,
    /// Absent for a rollback, which launches nothing.
    pub(crate) kops: Option<&'a KopsFlags>,
    pub(crate) summary: Option<&'a Path>,
    pub(crate) policy: Policy,
    pub(crate) steering: Steering,
}

pub(crate) fn connect(located: Arc<Located>) -> Connection {
    Connection::new(located).with_alternative(
        "roll it with `kops rolling-update cluster`; `kubectl kops-validate --no-cloud` still works",
    )
}

/// Opens the cluster and makes the plan for `policy`.
pub(crate) async fn make_plan(
    located: Arc<Located>,
    refiller: Option<Arc<dyn Refiller>>,
    policy: Policy,
    steering: Steering,
    depth: Depth,
) -> Result<(Live, Plan), Error> {
    let spinner = terminal::bar("{spinner} {wide_msg}", 0, None);
    spinner.set_message(format!("Reading cluster {}", terminal::one_line(&located.name)));
    let connection = refiller.into_iter().fold(connect(located), Connection::with_refiller);
    let live = connection.open_for_roll(policy.cloud_only).await?;
    let live = if depth == Depth::Preview { live.for_preview() } else { live };
    let (clients, specs) = (live.clients(), live.specs.clone());
    let mut plan =
        kops_roll::make_steered_plan(clients, specs, policy, steering, depth, Timestamp::now()).await?;
    plan.skipped.extend(connection.skipped_without_store());
    plan.skipped.sort();
    Ok((live, plan))
}

impl Job<'_> {
    pub(crate) async fn make_plan(&self, located: Arc<Located>, depth: Depth) -> Result<(Live, Plan), Error> {
        let refiller = refill::refiller(self, &located);
        make_plan(located, refiller, self.policy.clone(), self.steering.clone(), depth).await
    }
}

pub(crate) async fn run(job: Job<'_>, stop: Stop) -> Result<Exit, Error> {
    let mut summary_file = None;
    let prepare = async {
        summary_file = job.summary.map(SummaryFile::open).transpose()?;
        prepare(&job).await
    };
    let (live, plan) = match stop.or(prepare).await {
        Ok(prepared) => prepared,
        Err(error) => {
            if job.yes {
                progress::stream_failure(job.output, &error);
            }
            summary_file.into_iter().for_each(|file| file.write_failure(&error));
            return Err(error);
        }
    };
    if !job.yes {
        job.output.print(&plan, || render(&plan, false))?;
        if job.output == Format::Table {
            faster_roll::tip(&plan, live.capabilities(), &live.specs).iter().for_each(|it| terminal::say(it));
        }
        summary_file.into_iter().for_each(|file| file.write(&plan, None));
        return Ok(if job.exit_code && plan.has_work() { Exit::No } else { Exit::Yes });
    }
    announce(job.output, &plan)?;
    let report = carry_out(&job, &live, &plan, stop, Instant::now()).await;
    if plan.has_work() {
        closing::lines(&plan, &report, "Rolling update completed")
            .iter()
            .for_each(|line| terminal::say(line));
    }
    summary_file.into_iter().for_each(|file| file.write(&plan, Some(&report)));
    let has_no_way_back = plan.task() == Task::Rollback && !plan.has_work() && plan.earlier().is_some();
    progress::exit(report.summary).map(|exit| if has_no_way_back { Exit::No } else { exit })
}

fn render(plan: &Plan, yes: bool) -> String {
    match plan.task() {
        Task::Rollback => rollback_preview::render(plan, yes),
        _ => preview::render(plan, yes),
    }
}

/// Prints the plan that is about to be carried out.
pub(crate) fn announce(output: Format, plan: &Plan) -> Result<(), Error> {
    match output {
        Format::Table => kops_cli::output::print_for_people(&render(plan, true))?,
        format => progress::stream(format, &progress::Planned { plan }),
    }
    Ok(())
}

pub(crate) async fn carry_out(job: &Job<'_>, live: &Live, plan: &Plan, stop: Stop, began: Instant) -> Report {
    let console = Console::new(job.output, &job.hooks, plan, stop);
    kops_roll::run_and_report(live.clients(), &console, plan, began).await
}

/// Makes the plan. A rollback first ends the roll that is running, and then plans for what that has left.
async fn prepare(job: &Job<'_>) -> Result<(Live, Plan), Error> {
    let depth = if job.yes { Depth::Complete } else { Depth::Preview };
    let mut has_interrupted = false;
    loop {
        let (live, mut plan) = job.make_plan(job.cluster.locate(false)?, depth).await?;
        plan.ignore_blockers(job.ignored);
        let running = plan.blockers().into_iter().find(|blocker| blocker.kind == Kind::Running);
        let (Some(running), true) = (running, job.yes && job.steering.rollback) else {
            return Ok((live, plan));
        };
        if std::mem::replace(&mut has_interrupted, true) {
            return Err(Error::new(
                Exit::No,
                format!("{} still holds the lock; interrupt that process", running.name),
            ));
        }
        terminal::say(&format!("Ending the roll of {} first.", terminal::one_line(&running.name)));
        let request = Request::new(Ask::Interrupt, job.policy.holder.clone(), Timestamp::now());
        match send_request(&live, &request).await {
            Err(RequestError::Fault(fault)) => return Err(fault.into()),
            // It may be a rollback that has just died. Taking the lock finds that out.
            Err(RequestError::NotSteerable(_)) if plan.has_work() => return Ok((live, plan)),
            _ => {}
        }
    }
}
