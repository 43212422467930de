//! A run from the lock to its report: the loop, the cleanup, and the verdict on both.

use tokio::time::Instant;

use super::{EarlyExit, Run, progress, steer};
use crate::{
    clients::{Cluster, Leases},
    event::{Event, Outcome, Summary},
    frontend::Frontend,
    report::{DetailedEvent, Report},
    state::Ending,
    steering::Ask,
};

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// Also returns whether the run failed by itself, with no operator at the controls.
    pub(super) async fn run_and_release_lock(mut self, cause: Option<&str>) -> (Report, bool) {
        let Some(lock) = self.lock else { return (self.roll_and_clean_up().await, false) };
        let mut report = tokio::select! {
            biased;
            never = lock.keep_renewing() => never,
            report = self.roll_and_clean_up() => report,
        };
        let outcome = report.summary.outcome;
        let is_complete = outcome == Outcome::Done && !report.is_partial;
        if is_complete && self.plan.steering.stage.is_some() {
            if let Err(fault) = lock.hand_back(self.final_record(outcome)).await {
                report
                    .summary
                    .notes
                    .push(format!("The lock still shows this roll as unfinished, since we {fault}"));
            }
            return (report, false);
        }
        lock.set_progress(progress::at_end(self.plan, &report, cause, self.frontend.wall_clock()));
        let fate = |request| steer::request_at_end(self.plan, is_complete, request);
        report.was_interrupted = lock.request().is_some_and(|request| request.ask == Ask::Interrupt);
        let failed_by_itself =
            outcome == Outcome::Failed && !report.summary.lock_lost && lock.request().is_none();
        if let Err(fault) = lock.release(self.final_record(outcome), &fate).await {
            let note = format!("The lock was not released, so the next run waits 30s for it: {fault}");
            report.summary.notes.push(note);
        }
        (report, failed_by_itself)
    }

    async fn roll(&mut self) -> Result<(), EarlyExit> {
        let (cluster, instances) = (self.plan.cluster.clone(), self.plan.to_replace());
        if self.plan.steering.rollback {
            self.frontend.emit_detailed(DetailedEvent::RollingBack { cluster, instances });
            self.restore_old_nodes().await?;
        } else {
            self.frontend.emit(Event::Started { cluster, instances });
            self.take_over_owed_hooks();
            self.restore_unselected_nodes().await;
        }
        self.reconcile().await?;
        self.has_wound_down = true;
        if self.state.ending == Some(Ending::Stop) && self.has_left_work() {
            return Err(EarlyExit::Stopped);
        }
        Ok(())
    }

    async fn roll_and_clean_up(&mut self) -> Report {
        let result = self.roll().await;
        self.spans.abandon();
        self.timers.report(&[], Instant::now());
        self.publish_progress(&["the cleanup"]);
        let needs_diagnosis = matches!(result, Err(EarlyExit::Unhealthy(_)));
        let (mut outcome, mut error) = match result {
            Ok(()) => (Outcome::Done, None),
            Err(EarlyExit::Failed(why) | EarlyExit::Unhealthy(why)) => (Outcome::Failed, Some(why)),
            Err(EarlyExit::Stopped) => (Outcome::Stopped, None),
            Err(EarlyExit::HandedOver) => (Outcome::HandedOver, None),
        };
        self.forget_hooks_of_survivors();
        let (replaced, mut notes) = self.count_replaced();
        let mut left: Vec<_> = self.plan.subjects_to_replace().collect();
        left.retain(|subject| !self.state.phase(&subject.instance).is_gone());
        let mut remaining = self.plan.to_replace().saturating_sub(replaced);
        if let Some(snapshot) = self.last_reading.as_ref().filter(|_| self.plan.steering.rollback) {
            (left, notes) = self.left_by_rollback(snapshot);
            remaining = left.len();
            if outcome == Outcome::Done && remaining > 0 {
                (outcome, error) =
                    (Outcome::Failed, Some(format!("{remaining} new node(s) stay in service")));
            }
        }

        if let Some(holder) = self.lock_lost_to() {
            (outcome, error) = (Outcome::Failed, Some(format!("the lock was lost: {holder}")));
            notes.push("Marks were left as they are, for the lock's new holder.".into());
        } else if outcome == Outcome::HandedOver {
            notes.push("This pod's node stays cordoned; the Job's next pod goes on from there.".into());
        } else {
            let cleanup = self.clean_up(outcome, error.as_deref()).await;
            notes.extend(cleanup.notes);
            if outcome == Outcome::Done && cleanup.is_incomplete {
                (outcome, error) = (Outcome::Failed, Some("the roll left something behind".into()));
            } else if needs_diagnosis && let Some(error) = &mut error {
                *error += &self.diagnose().await;
            }
        }
        let summary = Summary {
            outcome,
            error,
            replaced,
            remaining,
            notes,
            seconds: self.began.elapsed().as_secs_f64(),
            lock_lost: self.lock_lost_to().is_some(),
            seconds_by_cause: std::mem::take(&mut self.timers.seconds_by_cause),
        };
        let is_partial = outcome == Outcome::Done && self.has_left_work();
        Report { is_partial, left, replacements: std::mem::take(&mut self.replacements), ..summary.into() }
    }
}
