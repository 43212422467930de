//! `migrate`: the move from init containers to image volumes, and back.
//!
//! `plan` reads the cluster and says what each control-plane group needs. With `--yes`, `state` keeps one
//! phase for each group, `decide` picks the next step from those phases, and `execute` takes it.
//!
//! To *restore* a manifest is to put its saved original back in the store. Three things do that:
//!
//! - A *rollback* is `migrate --rollback`. It writes only to the store, and never terminates a node.
//! - A *revert* is what `--yes` does by itself when a new member fails. It restores that group's
//!   manifests, and then terminates the failed node.
//! - An *undo* is what `--yes` does when it ends after writing a group's manifests and before draining its
//!   node. No node has loaded them, so it terminates none.
//!
//! A group is *verified* once etcd has served from its migrated manifests. Messages and the stored records
//! call that "proven".

mod apply;
mod cluster;
mod decide;
mod diff;
mod execute;
mod file;
mod flags;
mod interrupt;
mod notes;
mod plan;
mod preview;
mod replacement_status;
mod roll;
mod rollback;
mod rollback_command;
mod saved;
mod side_effects;
#[cfg(test)]
mod sim;
mod state;
mod stranded;
mod verify;

use kops_cli::{Error, Exit, Stop};
use kops_model::cloud::Refill;

pub(crate) use self::flags::Flags;
use self::{interrupt::Interrupts, side_effects::SideEffects};
use crate::sources::Sources;

pub(crate) async fn run(flags: &Flags, stop: Stop) -> Result<Exit, Error> {
    if let Some(path) = &flags.file {
        return stop.or(file::run(flags, path)).await;
    }
    let interrupts = Interrupts::new(stop.clone(), flags.waits.policy().timeout);
    SideEffects::track(async |side_effects| {
        if flags.rollback {
            let sources = side_effects.run_interruptible(&interrupts, Sources::open(&flags.cluster)).await?;
            return rollback_command::run(flags, &sources, &interrupts, side_effects).await;
        }
        let planned = side_effects.run_interruptible(&interrupts, open_and_plan(flags)).await;
        if flags.yes {
            let (sources, plan) =
                planned.inspect_err(|error| kops_cli::progress::stream_failure(flags.output, error))?;
            return apply::run(flags, &sources, &plan, &stop, &interrupts, side_effects).await;
        }
        let (_, plan) = planned?;
        flags.output.print(&plan, || preview::render(&plan, false))?;
        Ok(if flags.exit_code && (plan.has_work() || !plan.ready) { Exit::No } else { Exit::Yes })
    })
    .await
}

async fn open_and_plan(flags: &Flags) -> Result<(Sources, plan::Plan), Error> {
    let sources = Sources::open(&flags.cluster).await?;
    if sources.connection.cloud().await?.capabilities().refill == Refill::OnRequest {
        return Err(Error::new(
            Exit::No,
            "on this cloud only `kops update cluster` creates a server, and it would overwrite the migrated manifests \
             before that server boots; kOps 1.37 writes image volumes by itself",
        ));
    }
    let plan = plan::make_plan(&sources, flags.allow_downtime).await?;
    Ok((sources, plan))
}
