//! Adds up the rolls, and says how the reconcile has ended.

use kops_model::duration::show;
use kops_roll::{
    event::{Outcome, Summary},
    report::Report,
};

use super::{EarlyEnd, Steps};
use crate::reconcile::{Ending, NOTHING_CHANGED};

impl Steps<'_> {
    /// `foreseen` is how many instances both rolls were expected to replace.
    pub(super) fn end(self, foreseen: usize, result: Result<(), EarlyEnd>) -> Ending {
        let is_at_limit = matches!(result, Err(EarlyEnd::Limit));
        let (outcome, error) = match result {
            Ok(()) | Err(EarlyEnd::Limit) => (Outcome::Done, None),
            Err(EarlyEnd::Other(Outcome::Refused | Outcome::Error, error)) if self.has_changed => {
                (Outcome::Failed, error)
            }
            Err(EarlyEnd::Other(outcome, error)) => (outcome, error),
        };
        let mut total = Report::from(Summary::untouched(outcome, error, self.left_out));
        total.is_partial = outcome == Outcome::Done && (is_at_limit || self.left_out > 0);
        total.summary.seconds = self.began.elapsed().as_secs_f64();
        for (_, report) in &self.rolls {
            total.was_rolled_back |= report.was_rolled_back;
            total.summary.replaced += report.summary.replaced;
            total.summary.remaining += report.summary.remaining;
            total.summary.notes.extend(report.summary.notes.iter().cloned());
            for (cause, seconds) in &report.summary.seconds_by_cause {
                *total.summary.seconds_by_cause.entry(cause).or_default() += seconds;
            }
        }
        if self.rolls.len() < 2 {
            total.summary.remaining =
                total.summary.remaining.max(foreseen.saturating_sub(total.summary.replaced));
        }
        if self.autoscaler_is_paused {
            self.warn("cluster-autoscaler has no groups to scale until the reconcile is run again".into());
        }
        let selection = &self.upgrade.job.policy.selection;
        let has_ended_selection = self.has_rolled_all && (selection.force || !selection.instances.is_empty());
        let (took, replaced) = (show(self.began.elapsed()), total.summary.replaced);
        let to = &self.upgrade.findings.to;
        let last_line = match outcome {
            _ if !self.has_changed => NOTHING_CHANGED.into(),
            Outcome::Done if !total.is_partial => format!(
                "Reconcile completed in {took}: {replaced} instance(s) replaced. The cluster has kOps {} and Kubernetes {}.",
                to.kops, to.kubernetes
            ),
            _ if total.was_rolled_back => {
                format!("The reconcile was taken back after {took}. Revert the spec before the next.")
            }
            _ if has_ended_selection => format!(
                "The reconcile is unfinished after {took}. Its rolls are done, so run it again without --force and --instance."
            ),
            _ => format!("The reconcile is unfinished after {took}. Running it again goes on from here."),
        };
        let rolls = self.rolls.into_iter().filter(|(plan, _)| plan.to_replace() > 0).collect();
        Ending { total, rolls, last_line }
    }
}
