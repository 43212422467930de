//! `kubectl kops-etcd-manager`: is etcd sound? It also restores and defragments it, and moves its pods to image
//! volumes and back.

mod backups;
mod defrag;
mod flags;
mod lock;
mod migrate;
mod reading;
mod restore;
mod sources;
mod status;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::flags::ReportFlags;

const EXAMPLES: &str = "Examples:
  # Members, quorum, layouts and backups
  kubectl kops-etcd-manager status
  # List the backups, and check the newest
  kubectl kops-etcd-manager backups --verify
  # Show what a restore would lose
  kubectl kops-etcd-manager restore BACKUP
  # Free space, and clear a NOSPACE alarm
  kubectl kops-etcd-manager defrag --yes
  # Show what the move to image volumes needs
  kubectl kops-etcd-manager migrate
  # Make it, one node at a time
  kubectl kops-etcd-manager migrate --yes
  # Restore the saved manifests
  kubectl kops-etcd-manager migrate --rollback --yes

Exit codes: 0 sound, done or previewed, 1 unsound, refused or failed,
2 could not find out, 3 stopped.";

/// Check, restore and defragment a kOps cluster's etcd, and move its pods to image volumes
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
    /// List the backups, and verify them
    #[command(after_help = EXAMPLES)]
    Backups(Box<backups::Flags>),
    /// Queue the restore of a backup, or cancel it. It needs only the state store
    #[command(after_help = EXAMPLES)]
    Restore(Box<restore::Flags>),
    /// Shrink each member's database in turn, and clear a NOSPACE alarm
    #[command(after_help = EXAMPLES)]
    Defrag(Box<defrag::Flags>),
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
            kops_cli::start(flags.report.cluster.verbosity, async |stop| stop.or(backups::run(&flags)).await)
        }
        Command::Restore(flags) => {
            kops_cli::start(flags.report.cluster.verbosity, async |stop| restore::run(&flags, &stop).await)
        }
        Command::Defrag(flags) => {
            kops_cli::start(flags.report.cluster.verbosity, async |stop| defrag::run(&flags, &stop).await)
        }
        Command::Migrate(flags) => {
            kops_cli::start(flags.cluster.verbosity, async |stop| migrate::run(&flags, stop).await)
        }
    }
}
