//! `kubectl kops-toolbox dump`: what happened? One bundle that is safe to share.

mod archive;
mod bundle;
mod dump;
mod flags;
mod json;
mod redact;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const EXAMPLES: &str = "Examples:
  # List the cloud resources
  kubectl kops-toolbox dump
  # Also save logs and resources
  kubectl kops-toolbox dump --dir d --k8s-resources
  # Pack two hours of node logs
  kubectl kops-toolbox dump --archive d.tar.gz --since 2h

Exit codes: 0 collected, if only in part, 1 partial with --strict or a full disk,
2 nothing could be collected, 3 stopped.";

/// Collect what is needed to debug a kOps cluster
#[derive(Debug, Parser)]
#[command(name = "kubectl-kops_toolbox", bin_name = "kubectl kops-toolbox", version, after_help = EXAMPLES)]
#[command(disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Save cloud resources, specs, logs and Kubernetes resources, redacted
    #[command(after_help = EXAMPLES)]
    Dump(flags::Flags),
}

/// Runs the plugin on the process' arguments.
pub fn main() -> ExitCode {
    let Command::Dump(flags) = kops_cli::parse::<Cli>().command;
    kops_cli::start(flags.cluster.verbosity, async |stop| dump::run(&flags, stop).await)
}
