//! Decides what a migration does next. These are plain functions of the state and of what was read.

use std::time::Duration;

use kops_etcd::needs::{Check, Status};
use kops_model::GroupName;
use tokio::time::Instant;

use super::{
    interrupt::Interrupt,
    plan::{GroupPlan, Plan, Stage, explain},
    replacement_status::DownMember,
    roll::Outcome,
    state::{GroupState, MigrationState, OldInstance, Phase, Writer, Written},
    verify::Verifier,
};

pub(super) enum Step<'a> {
    /// Roll a group that an earlier run began, by itself.
    Resume(&'a GroupPlan),
    /// Roll these groups, one node at a time.
    Migrate(Vec<&'a GroupPlan>),
    /// Write the originals back over the manifests of a group whose old node still runs, so that a reboot
    /// does not load the migrated ones while nobody watches.
    UndoWrite(&'a GroupPlan),
    /// Leave the manifests as they are, without reading anything more.
    KeepWritten(&'a GroupPlan, Written),
    StartVerifying(&'a GroupPlan, Verifier),
    /// Read the status of the new member, after a pause.
    ReadReplacement(&'a GroupPlan, Duration),
    /// Record in the store that the new member serves.
    RecordVerified(&'a GroupPlan),
    /// The first half of a revert: restore the originals of a member that has failed.
    RevertManifests(&'a GroupPlan, DownMember),
    /// The second half: replace the failed instance, so that the group boots from the originals.
    RevertNode(&'a GroupPlan, DownMember),
    /// Stop waiting for a verdict.
    GiveUp {
        group: &'a GroupPlan,
        /// The reason, unless the summary gives one already.
        unreported: Option<Interrupt>,
    },
    /// Read the status of the new member for the closing notes.
    ReadLastStatus(&'a GroupPlan),
    /// End the run, because this check is not met.
    Refuse(&'a Check),
    Finish,
}

/// The next step between rolls. `interrupt` is why the run must end now, if it must.
pub(super) fn next<'a>(state: &MigrationState<'a>, interrupt: Option<Interrupt>, now: Instant) -> Step<'a> {
    if let Some(step) = state.groups.iter().find_map(|group| step_for(state, group, interrupt, now)) {
        return step;
    }
    if state.summary.outcome != Outcome::Done {
        return Step::Finish;
    }
    // A begun group is finished first and by itself, so that no second group is written beside it. Once
    // its old instance is gone an unmet check must not delay that, since the new member may have failed.
    for GroupState { plan: group, phase } in &state.groups {
        if matches!(phase, Phase::Begun) && (state.plan.ready || group.instance_to_replace.is_none()) {
            return Step::Resume(group);
        }
    }
    if let Some(check) = state.plan.failed_checks().next() {
        return Step::Refuse(check);
    }
    let pending = state.groups.iter().filter(|group| matches!(group.phase, Phase::ToMigrate));
    let groups: Vec<_> = pending.map(|group| group.plan).collect();
    if groups.is_empty() { Step::Finish } else { Step::Migrate(groups) }
}

/// The step that a group's phase calls for before the run may go on or end.
fn step_for<'a>(
    state: &MigrationState,
    group: &GroupState<'a>,
    interrupt: Option<Interrupt>,
    now: Instant,
) -> Option<Step<'a>> {
    let plan = group.plan;
    match &group.phase {
        Phase::RollEnded(written) => Some(after_roll(state, plan, *written, interrupt, now)),
        Phase::Verifying(verifier) => Some(Step::ReadReplacement(plan, verifier.pause())),
        Phase::Serving => Some(Step::RecordVerified(plan)),
        Phase::Failed(down) => Some(Step::RevertManifests(plan, down.clone())),
        Phase::Restored(down) => Some(Step::RevertNode(plan, down.clone())),
        Phase::NeedsLastRead => Some(Step::ReadLastStatus(plan)),
        Phase::Done
        | Phase::ToMigrate
        | Phase::Begun
        | Phase::Selected
        | Phase::Written(_)
        | Phase::Unfinished
        | Phase::Verified
        | Phase::Reverting
        | Phase::Reverted
        | Phase::RevertIncomplete => None,
    }
}

/// What to do with the group that a roll has left written and not verified.
fn after_roll<'a>(
    state: &MigrationState,
    group: &'a GroupPlan,
    written: Written,
    interrupt: Option<Interrupt>,
    now: Instant,
) -> Step<'a> {
    let outcome = state.summary.outcome;
    let may_write = match outcome {
        Outcome::Done | Outcome::Failed | Outcome::Stopped => !state.summary.lock_lost,
        // The roll never got to start, or another run may be at work.
        Outcome::Refused | Outcome::Error | Outcome::HandedOver => false,
    };
    let gone_since = match written.old_instance {
        OldInstance::Serving if may_write && written.by == Writer::ThisRun => return Step::UndoWrite(group),
        OldInstance::Serving | OldInstance::Drained => return Step::KeepWritten(group, written),
        OldInstance::Gone { known_since } => known_since,
    };
    if !may_write || outcome == Outcome::Stopped {
        return Step::GiveUp { group, unreported: None };
    }
    match interrupt {
        // A roll that failed at the deadline has said so itself.
        Some(Interrupt::TimedOut(_)) if outcome == Outcome::Failed => {
            Step::GiveUp { group, unreported: None }
        }
        Some(interrupt) => Step::GiveUp { group, unreported: Some(interrupt) },
        // The roll failed before the new node's time was up, so the node is not the reason.
        None if outcome == Outcome::Failed && now - gone_since < state.validation_timeout => {
            Step::StartVerifying(group, Verifier::read_once(gone_since, state.validation_timeout))
        }
        None => Step::StartVerifying(group, Verifier::watch(gone_since, state.validation_timeout, now)),
    }
}

/// Fails if this run has another group written and not verified.
pub(super) fn check_no_other_is_written(state: &MigrationState, name: &GroupName) -> Result<(), String> {
    match state.groups.iter().find(|group| matches!(group.phase, Phase::Written(_))) {
        Some(other) if other.plan.name != *name => Err(is_written(&other.plan.name)),
        _ => Ok(()),
    }
}

/// Fails unless `fresh`, a plan that was made just now, allows the manifests of `name` to be written.
pub(super) fn check_fresh_plan(state: &MigrationState, name: &GroupName, fresh: &Plan) -> Result<(), String> {
    for other in &fresh.groups {
        // A group that this run verified looks begun if the write that records it failed.
        if other.stage == Stage::Begun && other.name != *name && !state.is_verified(&other.name) {
            return Err(is_written(&other.name));
        }
    }
    let group = fresh.group(name).ok_or_else(|| format!("the state store no longer has {name}"))?;
    match fresh.checks.iter().chain(&group.checks).find(|check| check.status != Status::Met) {
        Some(check) => Err(explain(check)),
        None => Ok(()),
    }
}

fn is_written(group: &GroupName) -> String {
    format!("{group} is written and not proven")
}
