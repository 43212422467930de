//! `migrate`: the move from init containers to image volumes, and back.
//!
//! `plan` reads the cluster and says what each control-plane group needs. With `--yes`, `state` keeps one
//! phase for each group, `decide` picks the next step from those phases, and `execute` takes it.

mod apply;
mod changes;
mod cluster;
mod decide;
mod diff;
mod execute;
mod file;
mod flags;
mod limit;
mod member_status;
mod notes;
mod plan;
mod preview;
mod restore;
mod roll;
mod rollback;
mod saved;
#[cfg(test)]
mod sim;
mod state;
mod stranded;
mod verify;

use kops_cli::{Error, Exit, Stop};

pub(crate) use self::flags::Flags;
use self::{changes::Changes, limit::Limit};
use crate::sources::Sources;

pub(crate) async fn run(flags: &Flags, stop: Stop) -> Result<Exit, Error> {
    if let Some(path) = &flags.file {
        return stop.or(file::run(flags, path)).await;
    }
    let limit = Limit::new(stop.clone(), flags.waits.policy().timeout);
    Changes::track(async |changes| {
        if flags.rollback {
            let sources = changes.read(&limit, Sources::open(&flags.cluster)).await?;
            return rollback::run(flags, &sources, &limit, changes).await;
        }
        let planned = changes.read(&limit, open_and_plan(flags)).await;
        if flags.yes {
            let (sources, plan) =
                planned.inspect_err(|error| kops_cli::progress::stream_failure(flags.output, error))?;
            return apply::run(flags, &sources, &plan, &stop, &limit, changes).await;
        }
        let (_, plan) = planned?;
        flags.output.print(&plan, || preview::render(&plan, false))?;
        Ok(if flags.exit_code && (plan.has_work() || !plan.ready) { Exit::No } else { Exit::Yes })
    })
    .await
}

async fn open_and_plan(flags: &Flags) -> Result<(Sources, plan::Plan), Error> {
    let sources = Sources::open(&flags.cluster).await?;
    let plan = plan::make_plan(&sources, flags.allow_downtime).await?;
    Ok((sources, plan))
}
