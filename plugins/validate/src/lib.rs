//! `kubectl kops-validate`: is the cluster healthy?

mod cluster;
mod upgrade;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const EXAMPLES: &str = "Examples:
  # Check the cluster of the current context
  kubectl kops-validate
  # Wait until it is healthy three times running
  kubectl kops-validate --wait 10m --count 3
  # Use only a kubeconfig, and print JSON
  kubectl kops-validate --no-cloud -o json

Exit codes: 0 healthy, 1 unhealthy, 2 could not find out, 3 stopped.";

const UPGRADE_EXAMPLES: &str = "Examples:
  # Check the live cluster
  kubectl kops-validate upgrade --kops 1.37 --kubernetes 1.34
  # Check the specs in a file
  kubectl kops-validate upgrade --kops 1.37 --from-kops 1.36 -f specs.yaml

Exit codes: 0 nothing will break, 1 something will, 2 could not find out.";

/// Check whether a kOps cluster is healthy
#[derive(Debug, Parser)]
#[command(name = "kubectl-kops_validate", bin_name = "kubectl kops-validate", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    cluster: cluster::Flags,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Check whether the cluster is healthy (the default)
    #[command(after_help = EXAMPLES)]
    Cluster(cluster::Flags),
    /// Say what an upgrade will break, before it does
    #[command(after_help = UPGRADE_EXAMPLES)]
    Upgrade(upgrade::Flags),
}

/// Runs the plugin on the process' arguments.
pub fn main() -> ExitCode {
    let cli: Cli = kops_cli::parse();
    match cli.command.unwrap_or(Command::Cluster(cli.cluster)) {
        Command::Upgrade(flags) => {
            kops_cli::start(flags.cluster.verbosity, async |stop| stop.or(upgrade::run(&flags)).await)
        }
        Command::Cluster(flags) => {
            kops_cli::start(flags.cluster.verbosity, async |stop| stop.or(cluster::run(&flags)).await)
        }
    }
}
