//! `migrate`: the move from init containers to image volumes, and back.

mod apply;
mod evidence;
mod file;
mod limit;
mod lock;
mod plan;
mod preview;
mod rollback;
mod saved;
mod settle;
mod unfinished;

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use kops_cli::{
    Error, Exit, Stop,
    flags::{ClusterFlags, WaitFlags},
    output::Format,
};

use self::limit::Limit;
use crate::sources::Sources;

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// Make the changes. Without it, only the plan is shown
    #[arg(short, long)]
    yes: bool,
    /// Restore the saved originals. It needs only the state store
    #[arg(long)]
    rollback: bool,
    /// Go ahead with fewer than three members, which takes the API down for a while
    #[arg(long)]
    allow_downtime: bool,
    /// The form of the plan. With --yes, json is one event a line
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Exit 1 if the plan has work to do, or a need is not met
    #[arg(long)]
    exit_code: bool,
    /// Print this manifest rewritten, and change nothing; - is stdin
    #[arg(short, long = "filename", value_name = "FILE", help_heading = "One file")]
    #[arg(conflicts_with_all = ["yes", "rollback", "allow_downtime", "output", "exit_code"])]
    file: Option<PathBuf>,
    /// The layout to rewrite it to [default: image-volumes]
    #[arg(long, value_name = "LAYOUT", requires = "file", help_heading = "One file")]
    to: Option<Target>,
    /// The kops-utils-cp image for init containers, used as it is
    #[arg(long, value_name = "IMAGE", requires = "to", help_heading = "One file")]
    utils_image: Option<String>,
    /// The kOps whose kops-utils-cp to use [default: from $KOPS_BASE_URL, or the state store]
    #[arg(
        long,
        value_name = "VERSION",
        requires = "to",
        conflicts_with = "utils_image",
        help_heading = "One file"
    )]
    kops: Option<String>,
    #[command(flatten)]
    waits: WaitFlags,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Target {
    ImageVolumes,
    InitContainers,
}

pub(crate) async fn run(flags: &Flags, stop: Stop) -> Result<Exit, Error> {
    if let Some(path) = &flags.file {
        return stop.or(file::run(flags, path)).await;
    }
    let limit = Limit::new(stop, flags.waits.policy().timeout);
    if flags.rollback {
        return rollback::run(flags, &limit.read(Sources::open(&flags.cluster)).await?, &limit).await;
    }
    let planning = async {
        let sources = Sources::open(&flags.cluster).await?;
        let plan = plan::make(&sources, flags.allow_downtime).await?;
        Ok((sources, plan))
    };
    if flags.yes {
        let (sources, plan) = limit
            .read(planning)
            .await
            .inspect_err(|error| kops_cli::progress::stream_failure(flags.output, error))?;
        return apply::run(flags, &sources, &plan, &limit).await;
    }
    let (_, plan) = limit.read(planning).await?;
    flags.output.print(&plan, || preview::render(&plan, false))?;
    Ok(if flags.exit_code && (plan.has_work() || !plan.ready) { Exit::No } else { Exit::Yes })
}
