//! The flags of `migrate`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use kops_cli::{
    flags::{ClusterFlags, WaitFlags},
    output::Format,
};

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// Make the changes. Without it, only the plan is shown
    #[arg(short, long)]
    pub(super) yes: bool,
    /// Restore the saved originals. It needs only the state store
    #[arg(long)]
    pub(super) rollback: bool,
    /// Go ahead with fewer than three members, which takes the API down for a while
    #[arg(long)]
    pub(super) allow_downtime: bool,
    /// The form of the plan. With --yes, json is one event a line
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub(super) output: Format,
    /// Exit 1 if the plan has work to do, or a need is not met
    #[arg(long)]
    pub(super) exit_code: bool,
    /// Print this manifest rewritten, and change nothing; - is stdin
    #[arg(short, long = "filename", value_name = "FILE", add = kops_cli::Complete::Paths, help_heading = "One file")]
    #[arg(conflicts_with_all = ["yes", "rollback", "allow_downtime", "output", "exit_code"])]
    pub(super) file: Option<PathBuf>,
    /// The layout to rewrite it to [default: image-volumes]
    #[arg(long, value_name = "LAYOUT", requires = "file", help_heading = "One file")]
    pub(super) to: Option<Target>,
    /// The kops-utils-cp image for init containers, used as it is
    #[arg(long, value_name = "IMAGE", requires = "to", help_heading = "One file")]
    pub(super) utils_image: Option<String>,
    /// The kOps whose kops-utils-cp to use [default: from $KOPS_BASE_URL, or the state store]
    #[arg(
        long,
        value_name = "VERSION",
        requires = "to",
        conflicts_with = "utils_image",
        help_heading = "One file"
    )]
    pub(super) kops: Option<String>,
    #[command(flatten)]
    pub(super) waits: WaitFlags,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Target {
    ImageVolumes,
    InitContainers,
}
