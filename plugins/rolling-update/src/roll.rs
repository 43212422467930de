//! Shows the plan, and with `--yes` carries it out.

use jiff::Timestamp;
use kops_cli::{Error, Exit, Stop, flags::ClusterFlags, output::Format, progress, terminal};
use kops_cluster::{Connection, Live};
use kops_roll::{Plan, Policy};

use crate::{console::Console, flags::RunFlags, preview};

/// Opens the cluster and makes the plan for `policy`.
pub(crate) async fn survey(
    cluster: &ClusterFlags,
    policy: Policy,
    acting: bool,
) -> Result<(Live, Plan), Error> {
    let located = cluster.locate(false)?;
    let spinner = terminal::bar("{spinner} {wide_msg}", 0, None);
    spinner.set_message(format!("Reading cluster {}", terminal::one_line(&located.name)));
    let connection = Connection::new(located).with_alternative(
        "roll it with `kops rolling-update cluster`; `kubectl kops-validate --no-cloud` still works",
    );
    let live = connection.open(policy.cloud_only).await?;
    let mut plan = kops_roll::survey(&live, live.specs.clone(), policy, acting, Timestamp::now()).await?;
    plan.skipped.extend(connection.skipped_without_store());
    plan.skipped.sort();
    Ok((live, plan))
}

pub(crate) async fn run(flags: &RunFlags, policy: Policy, stop: Stop) -> Result<Exit, Error> {
    let (live, mut plan) = stop.or(survey(&flags.cluster, policy, flags.yes)).await.inspect_err(|error| {
        if flags.yes {
            progress::stream_failure(flags.output, error);
        }
    })?;
    plan.ignore_blockers(flags.waits.ignored_blockers());
    if !flags.yes {
        flags.output.print(&plan, || preview::render(&plan, false))?;
        return Ok(if flags.exit_code && plan.has_work() { Exit::No } else { Exit::Yes });
    }
    match flags.output {
        Format::Table => kops_cli::output::print(&preview::render(&plan, true))?,
        format => progress::stream(format, &progress::Planned { plan: &plan }),
    }
    let summary = kops_roll::run(&live, &Console::new(flags, &plan, stop), &plan).await;
    if plan.has_work() {
        let completed =
            if plan.policy.selection.abort { "Abort completed" } else { "Rolling update completed" };
        progress::closing(&summary, completed).iter().for_each(|line| terminal::say(line));
    }
    progress::exit(summary)
}
