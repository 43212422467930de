//! `kubectl kops-rolling-update`: replaces a cluster's machines without hurting what runs on them.

mod closing;
mod console;
mod faster_roll;
mod flags;
mod hook;
mod kops;
mod preview;
mod reconcile;
mod refill;
mod request;
mod roll;
mod rollback_preview;
mod status;
mod subprocess;
mod summary;
mod until;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use kops_roll::steering::Ask;

const EXAMPLES: &str = "Examples:
  # Show what would go, and why
  kubectl kops-rolling-update
  # Replace it; run again to resume
  kubectl kops-rolling-update --yes
  # Replace a whole group
  kubectl kops-rolling-update --yes --ig nodes-a --force
  # Roll three groups at once
  kubectl kops-rolling-update --yes --max-parallel-groups 3
  # Keep the old nodes as a way back
  kubectl kops-rolling-update --yes --soak 30m
  # Do what fits into a window
  kubectl kops-rolling-update --yes --until 04:30Z

Exit codes: 0 done, partial or previewed, 1 blocked or failed, 2 could not find out, 3 stopped.";

const RECONCILE_EXAMPLES: &str = "Examples:
  # Show the findings, kOps' dry run and the plan
  kubectl kops-rolling-update reconcile
  # Upgrade; run again to resume
  kubectl kops-rolling-update reconcile --yes
  kubectl kops-rolling-update reconcile --yes --kops-binary ./kops-1.35

Edit the spec first. It checks the upgrade, updates and rolls the control plane, updates and rolls the
rest, prunes, and validates. It changes the cloud directly, so it is not for a cluster that Terraform manages.

Exit codes: 0 done, partial or previewed, 1 refused or failed, 2 could not find out, 3 stopped.";

const STATUS_EXAMPLES: &str = "Examples:
  # How far a roll is, or what was left
  kubectl kops-rolling-update status
  # Succeed only if no roll is under way
  kubectl kops-rolling-update status --exit-code

Exit codes: 0 shown, 1 not idle with --exit-code, 2 could not find out, 3 stopped.";

const ABORT_EXAMPLES: &str = "Examples:
  # Show what it would do
  kubectl kops-rolling-update abort
  # Do it
  kubectl kops-rolling-update abort --yes

Replaced instances do not come back. A detached instance is kept while workloads fail on the new nodes.

Exit codes: 0 done or previewed, 1 something is left, 2 could not find out, 3 stopped.";

const ROLLBACK_EXAMPLES: &str = "Examples:
  # Show what it would do
  kubectl kops-rolling-update rollback
  # Do it, and end a running roll first
  kubectl kops-rolling-update rollback --yes

It launches and terminates nothing, so it needs old nodes that still run, as after a roll with --soak.

Exit codes: 0 done or previewed, 1 new nodes stay in service or it failed, 2 could not find out, 3 stopped.";

const REQUEST_EXAMPLES: &str = "Examples:
  # Finish what is in flight, and wait
  kubectl kops-rolling-update pause --yes
  # Go on
  kubectl kops-rolling-update resume --yes
  # Finish what is in flight, and end
  kubectl kops-rolling-update stop --yes

They work from any machine, and return once the roll has seen the request.

Exit codes: 0 seen or previewed, 1 no roll took the request, 2 could not find out, 3 stopped.";

/// Replace the outdated machines of a kOps cluster
#[derive(Debug, Parser)]
#[command(name = "kubectl-kops_rolling_update", bin_name = "kubectl kops-rolling-update", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    roll: flags::RollFlags,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Preview or replace the outdated machines (the default)
    #[command(after_help = EXAMPLES)]
    Cluster(Box<flags::RollFlags>),
    /// Upgrade the cluster: apply its specs with kOps, and roll it, the control plane first
    #[command(after_help = RECONCILE_EXAMPLES)]
    Reconcile(Box<reconcile::Flags>),
    /// Show how far a roll is, or how the last one ended
    #[command(after_help = STATUS_EXAMPLES)]
    Status(Box<status::Flags>),
    /// Have the running roll finish what is in flight, and wait
    #[command(after_help = REQUEST_EXAMPLES)]
    Pause(Box<request::Flags>),
    /// Let a paused roll go on
    #[command(after_help = REQUEST_EXAMPLES)]
    Resume(Box<request::Flags>),
    /// Have the running roll finish what is in flight, and end
    #[command(after_help = REQUEST_EXAMPLES)]
    Stop(Box<request::Flags>),
    /// Take an unfinished roll back: move the pods from its new nodes to the old ones that are left
    #[command(after_help = ROLLBACK_EXAMPLES)]
    Rollback(Box<flags::RollbackFlags>),
    /// Give up an unfinished roll: remove its marks, and end the detached instances that can be spared
    #[command(after_help = ABORT_EXAMPLES)]
    Abort(Box<flags::RunFlags>),
}

/// Runs the plugin on the process' arguments.
pub fn main() -> ExitCode {
    let cli: Cli = kops_cli::parse();
    match cli.command.unwrap_or_else(|| Command::Cluster(cli.roll.into())) {
        Command::Cluster(flags) => run(flags.job()),
        Command::Reconcile(flags) => {
            kops_cli::start(flags.roll.run.cluster.verbosity, async |stop| reconcile::run(&flags, stop).await)
        }
        Command::Abort(flags) => run(flags.abort_job()),
        Command::Rollback(flags) => run(flags.job()),
        Command::Pause(flags) => send(&flags, Ask::Pause),
        Command::Resume(flags) => send(&flags, Ask::Resume),
        Command::Stop(flags) => send(&flags, Ask::Stop),
        Command::Status(flags) => {
            kops_cli::start(flags.cluster.verbosity, async |stop| stop.or(status::run(&flags)).await)
        }
    }
}

fn run(job: roll::Job) -> ExitCode {
    kops_cli::start(job.cluster.verbosity, async |stop| roll::run(job, stop).await)
}

fn send(flags: &request::Flags, ask: Ask) -> ExitCode {
    kops_cli::start(flags.cluster.verbosity, async |stop| request::run(flags, ask, stop).await)
}
