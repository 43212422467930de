//! `migrate --yes`: prints the plan, runs the migration on the live cluster, and prints how it ended.

use kops_cli::{
    Error, Exit, Stop,
    output::{self, Format},
    progress, terminal,
};

use super::{
    execute::{self, Context, Report},
    flags::Flags,
    interrupt::Interrupts,
    plan::Plan,
    preview,
    roll::{Event, LiveRoller},
    side_effects::SideEffects,
};
use crate::sources::Sources;

const COMPLETED: &str = "Migration completed";
const AFTER_A_REVERT: &str =
    "The same command would start that group over, so first find out why its member failed.";

pub(super) async fn run(
    flags: &Flags,
    sources: &Sources,
    plan: &Plan,
    stop: &Stop,
    interrupts: &Interrupts,
    side_effects: &SideEffects,
) -> Result<Exit, Error> {
    match flags.output {
        Format::Table => output::print_for_people(&preview::render(plan, true))?,
        format => output::stream(format, &progress::Planned { plan }),
    }
    let roller = LiveRoller::new(flags, sources, stop, interrupts);
    let context = Context {
        cluster: sources,
        roller: &roller,
        interrupts,
        side_effects,
        allow_downtime: flags.allow_downtime,
    };
    let Report { summary, began_revert } = execute::migrate(context, plan).await;
    let summary = summary.into_inner();
    output::stream(flags.output, &Event::Finished(summary.clone()));
    if plan.has_work() {
        let lines = if began_revert {
            progress::closing_with_advice(&summary, COMPLETED, AFTER_A_REVERT)
        } else {
            progress::closing(&summary, COMPLETED)
        };
        lines.iter().for_each(|line| terminal::say(line));
    }
    progress::exit(summary)
}
