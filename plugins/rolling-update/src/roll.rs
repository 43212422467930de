//! Shows the plan, and with `--yes` carries it out.

use jiff::Timestamp;
use kops_cli::{Error, Exit, Stop, flags::ClusterFlags, output::Format, progress, terminal};
use kops_cluster::{Connection, Live};
use kops_roll::{Depth, Plan, Policy};
use tokio::time::Instant;

use crate::{console::Console, flags::RunFlags, preview};

/// Opens the cluster and makes the plan for `policy`.
pub(crate) async fn make_plan(
    cluster: &ClusterFlags,
    policy: Policy,
    depth: Depth,
) -> Result<(Live, Plan), Error> {
    let located = cluster.locate(false)?;
    let spinner = terminal::bar("{spinner} {wide_msg}", 0, None);
    spinner.set_message(format!("Reading cluster {}", terminal::one_line(&located.name)));
    let connection = Connection::new(located).with_alternative(
        "roll it with `kops rolling-update cluster`; `kubectl kops-validate --no-cloud` still works",
    );
    let live = connection.open_for_roll(policy.cloud_only).await?;
    let mut plan =
        kops_roll::make_plan(live.clients(), live.specs.clone(), policy, depth, Timestamp::now()).await?;
    plan.skipped.extend(connection.skipped_without_store());
    plan.skipped.sort();
    Ok((live, plan))
}

pub(crate) async fn run(flags: &RunFlags, policy: Policy, stop: Stop) -> Result<Exit, Error> {
    let depth = if flags.yes { Depth::Complete } else { Depth::Preview };
    let (live, mut plan) = stop.or(make_plan(&flags.cluster, policy, depth)).await.inspect_err(|error| {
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
    let console = Console::new(flags, &plan, stop);
    let summary = kops_roll::run_plan(live.clients(), &console, &plan, Instant::now()).await;
    if plan.has_work() {
        let completed =
            if plan.policy.selection.abort { "Abort completed" } else { "Rolling update completed" };
        progress::closing(&summary, completed).iter().for_each(|line| terminal::say(line));
    }
    progress::exit(summary)
}
