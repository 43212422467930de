//! `kubectl kops-rolling-update`: replaces a cluster's machines without hurting what runs on them.

mod console;
mod flags;
mod hook;
mod preview;
mod roll;
mod status;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const EXAMPLES: &str = "Examples:
  kubectl kops-rolling-update                                 Show what would go, and why
  kubectl kops-rolling-update --yes                           Replace it; run again to resume
  kubectl kops-rolling-update --yes --ig nodes-a --force      Replace a whole group
  kubectl kops-rolling-update --yes --max-parallel-groups 3   Roll three groups at once

Exit codes: 0 done or previewed, 1 blocked or failed, 2 could not find out, 3 stopped.";

const STATUS_EXAMPLES: &str = "Examples:
  kubectl kops-rolling-update status               Who is rolling, or what was left
  kubectl kops-rolling-update status --exit-code   Succeed only if no roll is under way

Exit codes: 0 shown, 1 not idle with --exit-code, 2 could not find out, 3 stopped.";

const ABORT_EXAMPLES: &str = "Examples:
  kubectl kops-rolling-update abort         Show what it would do
  kubectl kops-rolling-update abort --yes   Do it

Replaced instances do not come back. A detached instance is kept while workloads fail on the new nodes.

Exit codes: 0 done or previewed, 1 something is left, 2 could not find out, 3 stopped.";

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
    /// Show a roll that is running or was left unfinished
    #[command(after_help = STATUS_EXAMPLES)]
    Status(Box<status::Flags>),
    /// Give up an unfinished roll: remove its marks, and end the detached instances that can be spared
    #[command(after_help = ABORT_EXAMPLES)]
    Abort(Box<flags::RunFlags>),
}

/// Runs the plugin on the process' arguments.
pub fn main() -> ExitCode {
    let cli: Cli = kops_cli::parse();
    match cli.command.unwrap_or_else(|| Command::Cluster(cli.roll.into())) {
        Command::Cluster(flags) => kops_cli::start(flags.run.cluster.verbosity, async |stop| {
            roll::run(&flags.run, flags.policy(), stop).await
        }),
        Command::Abort(flags) => kops_cli::start(flags.cluster.verbosity, async |stop| {
            roll::run(&flags, flags.abort_policy(), stop).await
        }),
        Command::Status(flags) => {
            kops_cli::start(flags.cluster.verbosity, async |stop| stop.or(status::run(&flags)).await)
        }
    }
}
