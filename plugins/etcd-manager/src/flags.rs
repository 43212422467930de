//! The flags that all commands but `migrate` share.

use clap::Args;
use kops_cli::{flags::ClusterFlags, output::Format};

/// The flags of a command that prints one result.
#[derive(Debug, Args)]
pub(crate) struct ReportFlags {
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub(crate) output: Format,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}
