//! `kubectl kops-etcd-manager`: is etcd sound? It also moves etcd's pods to image volumes, and back.

mod backups;
mod flags;
mod migrate;
mod reading;
mod sources;
mod status;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::flags::ReportFlags;

const EXAMPLES: &str = "Examples:
  kubectl kops-etcd-manager status                     Members, quorum, layouts and backups
  kubectl kops-etcd-manager backups -o json            Every backup, for a script
  kubectl kops-etcd-manager migrate                    Show what the move to image volumes needs
  kubectl kops-etcd-manager migrate --yes              Make it, one node at a time
  kubectl kops-etcd-manager migrate --rollback --yes   Restore the saved manifests

Exit codes: 0 sound, done or previewed, 1 unsound, refused or failed,
2 could not find out, 3 stopped.";

/// Check a kOps cluster's etcd, and move its pods to image volumes
#[derive(Debug, Parser)]
#[command(name = "kubectl-kops_etcd_manager", bin_name = "kubectl kops-etcd-manager", version, after_help = EXAMPLES)]
#[command(disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show whether each member serves, and whether backups are fresh
    #[command(after_help = EXAMPLES)]
    Status(Box<ReportFlags>),
    /// List the backups
    #[command(after_help = EXAMPLES)]
    Backups(Box<ReportFlags>),
    /// Move etcd's pods from init containers to image volumes, or back
    #[command(after_help = EXAMPLES)]
    Migrate(Box<migrate::Flags>),
}

/// Runs the plugin on the process' arguments.
pub fn main() -> ExitCode {
    match kops_cli::parse::<Cli>().command {
        Command::Status(flags) => {
            kops_cli::start(flags.cluster.verbosity, async |stop| stop.or(status::run(&flags)).await)
        }
        Command::Backups(flags) => {
            kops_cli::start(flags.cluster.verbosity, async |stop| stop.or(backups::run(&flags)).await)
        }
        Command::Migrate(flags) => {
            kops_cli::start(flags.cluster.verbosity, async |stop| migrate::run(&flags, stop).await)
        }
    }
}
