//! `kops-validate cluster`: validates the cluster once, or as often as `--wait` and `--count` require.

mod table;

use std::{sync::Arc, time::Duration};

use clap::Args;
use kops_cli::{
    Error, Exit, diagnosis,
    flags::{ClusterFlags, duration},
    output::Format,
    terminal,
};
use kops_cluster::{ClusterReading, Connection, Located, Verdict, validate};
use kops_health::{Report, diagnosis::Diagnosis};
use kops_model::duration::show;
use serde::Serialize;
use tokio::time::{Instant, sleep_until, timeout_at};

/// The time allowed for an attempt near the deadline, or after it.
const LATE_ATTEMPT_TIME: Duration = Duration::from_secs(10);

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Keep trying for this long
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "0", hide_default_value = true)]
    wait: Duration,
    /// How many passes in a row are needed
    #[arg(long, value_name = "N", default_value_t = 1)]
    count: u32,
    /// The time between two tries
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "10s")]
    interval: Duration,
    /// How many workers may be unready or unjoined
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_unready_nodes: usize,
    /// Ask only Kubernetes. This needs just a kubeconfig, and works on any cloud
    #[arg(long)]
    no_cloud: bool,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

/// One validation, with what is needed to explain it.
struct Attempt {
    verdict: Verdict,
    connection: Arc<Connection>,
    /// Absent if the cluster could not be read at all.
    reading: Option<ClusterReading>,
}

#[derive(Serialize)]
struct Output<'a> {
    #[serde(flatten)]
    report: &'a Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    diagnosis: Option<&'a Diagnosis>,
}

pub(crate) async fn run(flags: &Flags) -> Result<Exit, Error> {
    let located = flags.cluster.locate(flags.no_cloud)?;
    let Attempt { verdict, connection, reading } = validate_until_healthy(&located, flags).await;
    let diagnosis = match &reading {
        Some(reading) => connection.diagnose(reading).await,
        None => None,
    };
    let tell_diagnosis = || diagnosis.iter().for_each(|it| terminal::say(&diagnosis::render(it)));
    let timed_out = if flags.wait.is_zero() { "" } else { "wait time exceeded during validation: " };
    let Verdict::Known { report, groups, errors, .. } = &verdict else {
        // Stdout stays empty, since a script would take a report without failures for a healthy cluster.
        tell_diagnosis();
        return Err(Error::new(Exit::Unknown, format!("{timed_out}{}", verdict.summary())));
    };
    let output = Output { report, diagnosis: diagnosis.as_ref() };
    flags.output.print_with_verdict(&output, report.failures.is_empty(), || {
        table::render(&located.name, groups, report)
    })?;
    tell_diagnosis();
    if verdict.is_healthy() {
        return Ok(Exit::Yes);
    }
    let errors: String = errors.iter().map(|fault| format!("\nAlso, {fault}")).collect();
    Err(Error::new(Exit::No, format!("validation failed: {timed_out}cluster not yet healthy{errors}")))
}

/// Validates until `--count` attempts in a row have passed, or `--wait` is over. The verdict is healthy only
/// in the first case.
async fn validate_until_healthy(located: &Arc<Located>, flags: &Flags) -> Attempt {
    let deadline = if flags.wait.is_zero() { None } else { Some(Instant::now() + flags.wait) };
    let spinner = terminal::bar("{spinner} {elapsed:>3} {wide_msg}", 0, None);
    spinner.set_message(format!("Validating cluster {}", terminal::one_line(&located.name)));
    let mut connection = Arc::new(Connection::new(located.clone()));
    let mut passes = 0;
    let mut previous: Option<Attempt> = None;
    loop {
        let Some(attempt) = attempt(&connection, flags, deadline, passes).await else {
            let verdict =
                Verdict::Unknown(format!("the cluster had not answered after {}", show(flags.wait)));
            return match previous {
                Some(previous) if !previous.verdict.is_healthy() => previous,
                _ => Attempt { verdict, connection, reading: None },
            };
        };
        let verdict = &attempt.verdict;
        passes = if verdict.is_healthy() { passes + 1 } else { 0 };
        if passes >= flags.count.max(1) {
            return attempt;
        }
        let Some(next_attempt) = next_attempt_at(flags, deadline, passes) else { return attempt };

        let progress = match passes {
            0 => format!("(will retry): {}", terminal::one_line(&verdict.summary())),
            _ => format!(
                "(will retry): cluster passed validation {passes} of {} consecutive times",
                flags.count
            ),
        };
        if terminal::draws_bars() {
            spinner.set_message(progress)
        } else {
            terminal::log(&progress)
        }
        sleep_until(next_attempt).await;
        // A read may have failed because the API's address or the credentials changed, so find them again.
        if verdict.has_read_errors() {
            connection = Arc::new(Connection::new(located.refreshed().into()));
        }
        previous = Some(attempt);
    }
}

/// Validates once, after `passes` passes in a row. Returns `None` if the time runs out first.
async fn attempt(
    connection: &Arc<Connection>,
    flags: &Flags,
    deadline: Option<Instant>,
    passes: u32,
) -> Option<Attempt> {
    let validation = async {
        let (verdict, reading) = match validate(connection, flags.max_unready_nodes).await {
            Ok(validation) => (validation.verdict(), Some(validation.reading)),
            Err(fault) => (Verdict::Unknown(fault.to_string()), None),
        };
        Attempt { verdict, connection: connection.clone(), reading }
    };
    let Some(mut deadline) = deadline else { return Some(validation.await) };
    // As in kOps, a series of passes that began before the deadline may finish after it.
    if passes > 0 {
        deadline = deadline.max(Instant::now() + LATE_ATTEMPT_TIME);
    }
    timeout_at(deadline, validation).await.ok()
}

/// When to validate again, after `passes` passes in a row. Returns `None` if it is time to give up.
fn next_attempt_at(flags: &Flags, deadline: Option<Instant>, passes: u32) -> Option<Instant> {
    let now = Instant::now();
    let after_interval = now + flags.interval;
    if passes > 0 {
        return Some(after_interval);
    }
    // However long the interval is, a last attempt starts shortly before the deadline.
    let last_attempt = deadline? - (flags.wait / 10).min(LATE_ATTEMPT_TIME);
    if now < last_attempt { Some(after_interval.min(last_attempt)) } else { None }
}
