//! The last lines of a run: how it ended, and what to run next.

use std::time::Duration;

use kops_cli::progress;
use kops_model::duration::show_measured;
use kops_roll::{Plan, event::Outcome, report::Report, steering::Task};

/// `completed` heads the first line if the roll has done all of its work.
pub(crate) fn lines(plan: &Plan, report: &Report, completed: &str) -> Vec<String> {
    let summary = &report.summary;
    let mut lines = match plan.task() {
        Task::Rollback => return of_rollback(plan, report),
        Task::Abort => return progress::closing(summary, "Abort completed"),
        _ if report.was_interrupted => {
            return progress::closing_with_advice(summary, "", "The rollback goes on from here.");
        }
        _ if report.was_rolled_back => {
            progress::closing_with_advice(summary, "", &how_to_revert(&plan.cluster))
        }
        _ if report.is_partial => progress::closing(summary, "Rolling update ended at its limit"),
        _ => progress::closing(summary, completed),
    };
    if report.is_partial {
        let when = if plan.steering().until.is_some() { " in the next window" } else { "" };
        lines.push(format!(
            "{} instance(s) are left. Run the same command again{when} to go on.",
            summary.remaining
        ));
    }
    let has_kept =
        report.replacements.iter().any(|it| report.left.iter().any(|left| left.instance == it.old.instance));
    let may_go_back =
        summary.outcome == Outcome::Failed && !summary.lock_lost && !plan.steering().rollback_on_failure
            || summary.outcome == Outcome::Stopped && has_kept;
    if may_go_back && !plan.policy.cloud_only && !report.left.is_empty() {
        lines.push(format!(
            "If the new nodes are to blame: kubectl kops-rolling-update rollback --name {}",
            plan.cluster
        ));
    }
    lines
}

fn of_rollback(plan: &Plan, report: &Report) -> Vec<String> {
    let summary = &report.summary;
    let took = show_measured(Duration::from_secs_f64(summary.seconds));
    let mut lines = vec![match summary.outcome {
        Outcome::Done => format!(
            "Rollback completed in {took}: {} old node(s) are back in service, and {} new one(s) are out.",
            plan.restored().len(),
            plan.instances().filter(|instance| instance.selected && instance.node.is_some()).count()
        ),
        Outcome::Refused | Outcome::Error => return vec!["The rollback did not start.".into()],
        Outcome::Failed | Outcome::Stopped | Outcome::HandedOver => {
            format!("The rollback ended after {took}, and is not complete. What it has cordoned stays so.")
        }
    }];
    lines.extend(summary.notes.iter().cloned());
    lines.push(how_to_revert(&plan.cluster));
    lines
}

/// We never revert a launch template ourselves. Its old user data has the hash of a node configuration that
/// kOps has since overwritten, so an instance from it would not boot.
pub(crate) fn how_to_revert(cluster: &str) -> String {
    format!(
        "The groups would still launch the new configuration. To revert it:
  1. Undo the change with `kops edit instancegroup` or `kops edit cluster`.
  2. kops update cluster --name {cluster} --yes
  3. kubectl kops-rolling-update --name {cluster} --yes"
    )
}
