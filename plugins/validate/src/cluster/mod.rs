//! `kops-validate cluster`: one look, or as many as `--wait` and `--count` call for.

mod table;

use std::{sync::Arc, time::Duration};

use clap::Args;
use kops_cli::{
    Error, Exit,
    flags::{ClusterFlags, duration},
    output::Format,
    terminal,
};
use kops_cluster::Connection;
use kops_health::Report;
use kops_model::{Fault, Skipped, duration::show, spec::InstanceGroup};
use tokio::time::{Instant, sleep_until, timeout_at};

/// As in kOps, a run of passes that began in time may end after the deadline. Each look then gets this long.
const LATE_LOOK: Duration = Duration::from_secs(10);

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

/// The result of one look.
enum Verdict {
    /// It proved health or a failure. A failure stands even if a source was down.
    Judged {
        report: Report,
        groups: Vec<InstanceGroup>,
        errors: Vec<Fault>,
    },
    Unknown(String),
}

impl Verdict {
    fn is_healthy(&self) -> bool {
        matches!(self, Self::Judged { report, .. } if report.failures.is_empty())
    }

    fn met_errors(&self) -> bool {
        !matches!(self, Self::Judged { errors, .. } if errors.is_empty())
    }

    fn summary(&self) -> String {
        match self {
            Self::Unknown(why) => why.clone(),
            Self::Judged { report, .. } => match &report.failures[..] {
                [] => "healthy".into(),
                [only] => only.summary(),
                [first, more @ ..] => format!("{}, and {} more", first.summary(), more.len()),
            },
        }
    }
}

async fn look(connection: &Connection, flags: &Flags) -> Verdict {
    let mut inspection = match connection.read().await {
        Ok(inspection) => inspection,
        Err(fault) => return Verdict::Unknown(fault.to_string()),
    };
    let follow_up = connection.follow_up(&mut inspection).await;
    let (snapshot, errors) = (inspection.snapshot, inspection.errors);
    let mut report = kops_health::check_with(&snapshot, &follow_up, flags.max_unready_nodes);
    report.failures.extend(
        inspection.placeholder.map(|address| kops_health::dns_failure(&snapshot.specs.cluster, address)),
    );
    if report.failures.is_empty() && !errors.is_empty() {
        return Verdict::Unknown(errors.iter().map(Fault::to_string).collect::<Vec<_>>().join("\nand "));
    }
    report.skipped.extend(inspection.skipped);
    report.skipped.extend(errors.iter().map(|fault| Skipped::new("a source that failed", fault)));
    report.sort();
    Verdict::Judged { report, groups: snapshot.groups.into_iter().map(|group| group.spec).collect(), errors }
}

pub(crate) async fn run(flags: &Flags) -> Result<Exit, Error> {
    let located = flags.cluster.locate(flags.no_cloud)?;
    let (verdict, passed) = watch(&located, flags).await;
    let timed_out = if flags.wait.is_zero() { "" } else { "wait time exceeded during validation: " };
    let Verdict::Judged { report, groups, errors } = &verdict else {
        return Err(Error::new(Exit::Unknown, format!("{timed_out}{}", verdict.summary())));
    };
    flags.output.print(report, || table::render(&located.name, groups, report))?;
    if passed {
        return Ok(Exit::Yes);
    }
    let unread: String = errors.iter().map(|fault| format!("\nAlso, {fault}")).collect();
    Err(Error::new(Exit::No, format!("validation failed: {timed_out}cluster not yet healthy{unread}")))
}

/// Looks until there are enough passes in a row or the time is up. Returns the last verdict, and which it was.
async fn watch(located: &Arc<kops_cluster::Located>, flags: &Flags) -> (Verdict, bool) {
    let deadline = (!flags.wait.is_zero()).then(|| Instant::now() + flags.wait);
    let spinner = terminal::bar("{spinner} {elapsed:>3} {wide_msg}", 0, None);
    spinner.set_message(format!("Validating cluster {}", terminal::one_line(&located.name)));
    let mut connection = Connection::new(located.clone());
    let (mut passes, mut last) = (0, None::<Verdict>);
    loop {
        let limit = deadline
            .map(|deadline| if passes > 0 { deadline.max(Instant::now() + LATE_LOOK) } else { deadline });
        let verdict = match limit {
            None => look(&connection, flags).await,
            Some(limit) => match timeout_at(limit, look(&connection, flags)).await {
                Ok(verdict) => verdict,
                Err(_) => {
                    let silent = || {
                        Verdict::Unknown(format!("the cluster had not answered after {}", show(flags.wait)))
                    };
                    return (last.filter(|last| !last.is_healthy()).unwrap_or_else(silent), false);
                }
            },
        };
        passes = if verdict.is_healthy() { passes + 1 } else { 0 };
        if passes >= flags.count.max(1) {
            return (verdict, true);
        }
        let mut next = Instant::now() + flags.interval;
        if passes == 0 {
            // The last look comes shortly before the deadline, however long the interval is.
            let Some(last_look) =
                deadline.map(|at| at - (flags.wait / 10).min(LATE_LOOK)).filter(|at| Instant::now() < *at)
            else {
                return (verdict, false);
            };
            next = next.min(last_look);
        }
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
        sleep_until(next).await;
        if verdict.met_errors() {
            connection = Connection::new(located.refreshed().into());
        }
        last = Some(verdict);
    }
}
