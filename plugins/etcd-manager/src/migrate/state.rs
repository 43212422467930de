//! The progress of one `migrate --yes`: a phase for each group, and what the result of each step makes
//! of it. Nothing here does I/O or reads a clock.
//!
//! ```text
//! ToMigrate → Selected ─┬→ Written → Verified
//! Begun ────────────────┘    ↓ ↑
//!                         RollEnded ─┬→ Verifying ─┬→ Serving → Verified
//!                                    │             ├→ Failed → Restored ─┬→ Reverting → Reverted
//!                                    │             │                     └→ RevertIncomplete
//!                                    └─────────────┴→ NeedsLastRead → Unfinished
//! ```
//!
//! `RollEnded` goes back to `Written` if the old instance may still run and the write is not undone.
//!
//! `Written`, `RollEnded`, `Verifying`, `Serving` and `Failed` can also go straight to `Unfinished`. This
//! run then does no more for the group. Phases are not stored: the next run derives the group's [`Stage`]
//! from the store.

use std::{mem, time::Duration};

use kops_etcd::needs::Check;
use kops_model::{Fault, GroupName, InstanceId};
use tokio::time::Instant;

use super::{
    interrupt::{self, Interrupt},
    notes,
    plan::{GroupPlan, Plan, Stage, explain},
    replacement_status::{DownMember, ReplacementStatus},
    roll::{InstanceEvent, LockError, Outcome, Summary},
    verify::{Verdict, Verifier, VerifyError},
};

/// What this run is doing with a group. It starts as the plan's [`Stage`] of the same name.
pub(super) enum Phase {
    /// It is to be migrated, and no roll has started on it.
    ToMigrate,
    /// An earlier run wrote its manifests, and this run has not resumed it yet.
    Begun,
    /// The plan found it migrated.
    Done,
    /// A roll has started that includes it. Its manifests are still the originals.
    Selected,
    /// Its manifests may have been written, and only a roll can take it further. This run writes no other
    /// group meanwhile.
    Written(Written),
    /// It was `Written` when a roll ended, so the run must now decide what becomes of it.
    RollEnded(Written),
    /// Its old instance is gone, and the new member is being watched.
    Verifying(Verifier),
    /// The new member serves, and the store does not record that yet.
    Serving,
    /// etcd serves from its migrated manifests.
    Verified,
    /// The new member has failed, so the group is to be reverted.
    Failed(DownMember),
    /// The originals are back in the store, and the failed instance is to be replaced.
    Restored(DownMember),
    /// The failed instance is gone, and the roll that replaces it has not ended.
    Reverting,
    /// The originals are back in the store, and the failed instance is gone.
    Reverted,
    /// The originals are back in the store, but the failed instance may still run. The notes say why.
    RevertIncomplete,
    /// The run must end without a verdict. One more read tells the user how the new member is.
    NeedsLastRead,
    /// This run does no more for it, and its notes say what state it is in.
    Unfinished,
}

#[derive(Clone, Copy)]
pub(super) struct Written {
    pub(super) by: Writer,
    pub(super) old_instance: OldInstance,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writer {
    ThisRun,
    EarlierRun,
}

/// What has become of the instance that runs the original manifests.
#[derive(Clone, Copy)]
pub(super) enum OldInstance {
    Serving,
    /// It may be gone too, since the reply to a termination can be lost.
    Drained,
    Gone {
        known_since: Instant,
    },
}

/// A manifest whose original could not be restored.
pub(super) struct RestoreFailure {
    pub(super) url: String,
    pub(super) fault: Fault,
}

/// The result of undoing the write of manifests that no node has loaded.
pub(super) enum UndoResult {
    /// Every manifest was tried.
    Tried(Vec<RestoreFailure>),
    /// The lock was not taken, or the old instance was not seen to run.
    Skipped,
}

/// The result of reverting a failed member's manifests, once the run had the lock or needed none.
pub(super) enum RevertResult {
    /// Every manifest was tried.
    Tried(Vec<RestoreFailure>),
    Interrupted(Vec<RestoreFailure>, Interrupt),
    /// A fresh read did not show the same failure, so nothing was written.
    NotConfirmed(ReplacementStatus),
}

pub(super) struct GroupState<'a> {
    pub(super) plan: &'a GroupPlan,
    pub(super) phase: Phase,
}

pub(super) struct MigrationState<'a> {
    pub(super) plan: &'a Plan,
    pub(super) validation_timeout: Duration,
    pub(super) groups: Vec<GroupState<'a>>,
    /// How the latest roll and the steps after it ended. Its counts include the earlier rolls.
    pub(super) summary: Summary,
    /// The notes of the rolls before the latest.
    earlier_notes: Vec<String>,
    /// Warnings that the executor has yet to show.
    warnings: Vec<String>,
}

impl<'a> MigrationState<'a> {
    pub(super) fn new(plan: &'a Plan, validation_timeout: Duration) -> Self {
        let groups = plan.groups.iter().map(|group| {
            let phase = match group.stage {
                Stage::ToMigrate => Phase::ToMigrate,
                Stage::Begun => Phase::Begun,
                Stage::Done => Phase::Done,
            };
            GroupState { plan: group, phase }
        });
        Self {
            plan,
            validation_timeout,
            groups: groups.collect(),
            summary: Summary::untouched(Outcome::Done, None, 0),
            earlier_notes: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub(super) fn is_verified(&self, name: &GroupName) -> bool {
        self.groups.iter().any(|group| group.plan.name == *name && matches!(group.phase, Phase::Verified))
    }

    /// Whether a failed member's originals were restored, whatever became of its instance.
    pub(super) fn has_begun_revert(&self) -> bool {
        self.groups.iter().any(|group| matches!(group.phase, Phase::Reverted | Phase::RevertIncomplete))
    }

    pub(super) fn take_warnings(&mut self) -> Vec<String> {
        mem::take(&mut self.warnings)
    }

    /// Takes over a group that an earlier run began. This run abandons any other group that is still
    /// `Written`: it neither verifies that group nor restores its manifests.
    pub(super) fn resume(&mut self, group: &GroupPlan, now: Instant) {
        for other in &mut self.groups {
            if matches!(other.phase, Phase::Written(_)) {
                other.phase = Phase::Unfinished;
            }
        }
        let old_instance = match group.instance_to_replace {
            Some(_) => OldInstance::Serving,
            None => OldInstance::Gone { known_since: now },
        };
        self.set_phase(group, Phase::Written(Written { by: Writer::EarlierRun, old_instance }));
    }

    pub(super) fn select(&mut self, group: &GroupPlan) {
        self.set_phase(group, Phase::Selected);
    }

    /// Must come before the first write of a manifest, because a write may be applied and never answered.
    pub(super) fn start_writing(&mut self, group: &GroupPlan) {
        let written = Written { by: Writer::ThisRun, old_instance: OldInstance::Serving };
        self.set_phase(group, Phase::Written(written));
    }

    pub(super) fn on_instance(&mut self, instance: &InstanceId, event: InstanceEvent, now: Instant) {
        let is_gone = event != InstanceEvent::Drained;
        for group in &mut self.groups {
            match &mut group.phase {
                Phase::Written(written) if group.plan.instance_to_replace.as_ref() == Some(instance) => {
                    written.old_instance =
                        if is_gone { OldInstance::Gone { known_since: now } } else { OldInstance::Drained };
                }
                Phase::Restored(down) if down.instance == *instance && is_gone => {
                    group.phase = Phase::Reverting;
                }
                _ => {}
            }
        }
    }

    pub(super) fn on_roll_ended(&mut self, roll: Summary) {
        let before = mem::replace(&mut self.summary, roll);
        self.summary.replaced += before.replaced;
        for (cause, seconds) in before.seconds_by_cause {
            *self.summary.seconds_by_cause.entry(cause).or_default() += seconds;
        }
        self.earlier_notes.extend(before.notes);
        for group in &mut self.groups {
            if let Phase::Written(written) = group.phase {
                group.phase = Phase::RollEnded(written);
            }
        }
    }

    /// The group stays `Written`, so that no later roll of this run writes another group beside it.
    pub(super) fn keep_written(&mut self, group: &GroupPlan, written: Written) {
        self.note(notes::stays_begun(group));
        self.set_phase(group, Phase::Written(written));
    }

    pub(super) fn on_undo_write(&mut self, group: &GroupPlan, result: UndoResult) {
        match result {
            UndoResult::Tried(_) if group.manifests.is_empty() => {}
            UndoResult::Tried(failures) if failures.is_empty() => self.note(notes::restored(&group.name)),
            UndoResult::Tried(failures) => self.note_restore_failures(group, &failures),
            UndoResult::Skipped => self.note(notes::undo_was_skipped(&group.name)),
        }
        self.set_phase(group, Phase::Unfinished);
    }

    pub(super) fn start_verifying(&mut self, group: &GroupPlan, verifier: Verifier) {
        self.set_phase(group, Phase::Verifying(verifier));
    }

    /// Takes one more read of a `Verifying` group into account.
    pub(super) fn on_replacement_status(
        &mut self,
        group: &GroupPlan,
        status: ReplacementStatus,
        now: Instant,
    ) {
        let Some(Phase::Verifying(verifier)) = self.phase_mut(group) else { return };
        let is_first_read = !verifier.has_read();
        let description = status.describe(&group.name);
        match verifier.observe(status, now) {
            Verdict::Pending if is_first_read => {
                self.warnings.push(format!("{description}; watching it before anything is undone"));
            }
            Verdict::Pending => {}
            Verdict::Serving => self.set_phase(group, Phase::Serving),
            Verdict::Error(error) => {
                self.fail(description);
                self.on_verify_error(group, error);
            }
        }
    }

    fn on_verify_error(&mut self, group: &GroupPlan, error: VerifyError) {
        let name = &group.name;
        match error {
            VerifyError::MemberFailed(_) if group.manifests.is_empty() => {
                self.note(format!(
                    "kOps wrote the manifests of {name}, so there are no originals to restore."
                ));
                self.set_phase(group, Phase::Unfinished);
            }
            VerifyError::MemberFailed(down) => self.set_phase(group, Phase::Failed(down)),
            VerifyError::OldLayout => {
                self.note(notes::NOTHING_RESTORED.into());
                self.set_phase(group, Phase::Unfinished);
            }
            VerifyError::Inconclusive => self.leave_without_old_node(group),
        }
    }

    /// Gives up on a verdict. An `unreported` interrupt is added to the summary as the reason.
    pub(super) fn give_up(&mut self, group: &GroupPlan, unreported: Option<Interrupt>) {
        if let Some(interrupt) = unreported {
            self.report_interrupt(interrupt);
        }
        self.set_phase(group, Phase::NeedsLastRead);
    }

    pub(super) fn on_last_status(&mut self, group: &GroupPlan, status: &ReplacementStatus) {
        self.note(notes::last_status(&group.name, status));
        match status {
            ReplacementStatus::Serving => self.note(notes::stays_begun(group)),
            ReplacementStatus::OldLayout => self.note(notes::NOTHING_RESTORED.into()),
            ReplacementStatus::Down(_) | ReplacementStatus::Unknown(_) => self.leave_without_old_node(group),
        }
        self.set_phase(group, Phase::Unfinished);
    }

    pub(super) fn on_verified(&mut self, group: &GroupPlan) {
        self.set_phase(group, Phase::Verified);
    }

    /// Takes the result of recording, after its roll has ended, that a group serves.
    pub(super) fn on_recorded(
        &mut self,
        group: &GroupPlan,
        result: Result<Result<(), Interrupt>, LockError<Interrupt>>,
    ) {
        let serves = ReplacementStatus::Serving.describe(&group.name);
        match result {
            Ok(Ok(())) => {
                self.note(format!("{serves}."));
                return self.on_verified(group);
            }
            Ok(Err(interrupt)) => self.report_interrupt(interrupt),
            Err(error) => self.fail_to_lock(error),
        }
        self.note(format!("{serves}. It stays begun until a run has recorded that."));
        self.set_phase(group, Phase::Unfinished);
    }

    pub(super) fn on_revert_manifests(
        &mut self,
        group: &GroupPlan,
        down: DownMember,
        result: Result<RevertResult, LockError<Interrupt>>,
    ) {
        let name = &group.name;
        match result {
            Ok(RevertResult::Tried(failures)) if failures.is_empty() => return self.on_restored(group, down),
            Ok(RevertResult::Tried(failures)) => self.note_restore_failures(group, &failures),
            Ok(RevertResult::Interrupted(failures, interrupt)) => {
                self.note_restore_failures(group, &failures);
                self.report_interrupt(interrupt);
                self.note(notes::restore_was_interrupted(name));
            }
            Ok(RevertResult::NotConfirmed(status)) => {
                self.note(notes::last_status(name, &status));
                self.note(notes::stays_begun(group));
            }
            Err(error) => {
                self.fail_to_lock(error);
                return self.leave_without_old_node(group);
            }
        }
        self.note(notes::not_replaced_again(&self.plan.cluster, name, "its originals are not in place"));
        self.set_phase(group, Phase::Unfinished);
    }

    fn on_restored(&mut self, group: &GroupPlan, down: DownMember) {
        let name = &group.name;
        // The notes so far describe a cluster that is about to change, so they must not close the run.
        self.warnings.append(&mut self.summary.notes);
        self.warnings.push(format!(
            "etcd did not come up in {name}; replacing its node again, with the original manifests"
        ));
        self.note(notes::restored(name));
        self.set_phase(group, Phase::Restored(down));
    }

    /// Takes the summary of the roll that was to replace the failed instance. The run has failed whatever
    /// that says, so only its notes are kept.
    pub(super) fn on_revert_node(&mut self, group: &GroupPlan, down: &DownMember, roll: Summary) {
        let why = roll.error.unwrap_or_else(|| interrupt::describe(Interrupt::Stopped));
        let failed_instance_remains = matches!(self.phase_mut(group), Some(Phase::Restored(_)));
        let note = if failed_instance_remains {
            notes::not_replaced_again(&self.plan.cluster, &group.name, &why)
        } else if roll.outcome == Outcome::Done {
            notes::replaced_again(&group.name, down.api_is_down)
        } else {
            notes::terminated_again(&group.name, &why)
        };
        self.summary.notes.extend(roll.notes);
        self.note(note);
        self.set_phase(
            group,
            if failed_instance_remains { Phase::RevertIncomplete } else { Phase::Reverted },
        );
    }

    pub(super) fn refuse(&mut self, check: &Check) {
        let lead = if self.plan.has_work() { "refusing to migrate" } else { "a need is not met" };
        self.summary.outcome = Outcome::Refused;
        self.summary.error = Some(format!("{lead}: {}", explain(check)));
        for group in self.not_verified(Stage::Begun) {
            self.note(notes::stays_begun(group));
        }
    }

    /// The summary of the whole run.
    pub(super) fn into_summary(mut self, elapsed: Duration) -> Summary {
        let remaining = [self.not_verified(Stage::Begun), self.not_verified(Stage::ToMigrate)].concat();
        if self.summary.outcome == Outcome::Done
            && let Some(group) = remaining.first()
        {
            self.fail(format!("{} is not migrated, since something else replaced its instance", group.name));
        }
        Summary {
            remaining: remaining.len(),
            seconds: elapsed.as_secs_f64(),
            notes: [self.earlier_notes, self.summary.notes].concat(),
            ..self.summary
        }
    }

    /// The groups that the plan found at `stage`, and that this run has not verified.
    fn not_verified(&self, stage: Stage) -> Vec<&'a GroupPlan> {
        let groups = self.plan.groups.iter();
        groups.filter(|group| group.stage == stage && !self.is_verified(&group.name)).collect()
    }

    fn phase_mut(&mut self, group: &GroupPlan) -> Option<&mut Phase> {
        self.groups.iter_mut().find(|state| state.plan.name == group.name).map(|state| &mut state.phase)
    }

    fn set_phase(&mut self, group: &GroupPlan, new: Phase) {
        if let Some(phase) = self.phase_mut(group) {
            *phase = new;
        }
    }

    fn leave_without_old_node(&mut self, group: &GroupPlan) {
        self.note(notes::stays_begun(group));
        self.note(notes::old_node_is_gone(&self.plan.cluster, &group.name));
        self.set_phase(group, Phase::Unfinished);
    }

    fn note(&mut self, note: String) {
        self.summary.notes.push(note);
    }

    fn note_restore_failures(&mut self, group: &GroupPlan, failures: &[RestoreFailure]) {
        for RestoreFailure { url, fault } in failures {
            self.note(notes::not_restored(&group.name, url, fault));
        }
    }

    /// Fails the run. If it has ended already for another reason, `why` becomes a note.
    fn fail(&mut self, why: String) {
        if self.summary.outcome == Outcome::Done {
            self.summary.outcome = Outcome::Failed;
            self.summary.error = Some(why);
        } else {
            self.note(format!("Also, {why}."));
        }
    }

    fn report_interrupt(&mut self, interrupt: Interrupt) {
        match interrupt {
            Interrupt::Stopped => self.summary.outcome = Outcome::Stopped,
            Interrupt::TimedOut(_) => self.fail(interrupt::describe(interrupt)),
        }
    }

    fn fail_to_lock(&mut self, error: LockError<Interrupt>) {
        match error {
            LockError::Fault(fault) => self.fail(fault.to_string()),
            LockError::GaveUp(interrupt) => self.report_interrupt(interrupt),
        }
    }
}
