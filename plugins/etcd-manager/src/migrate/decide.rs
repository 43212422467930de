//! Decides what a migration does next. These are plain functions of the state and of what was read.

use std::time::Duration;

use kops_etcd::needs::{Check, Status};
use kops_model::GroupName;
use tokio::time::Instant;

use super::{
    limit::Interrupt,
    member_status::DownMember,
    plan::{GroupPlan, Plan, Stage, explain},
    roll::Outcome,
    state::{GroupState, MigrationState, OldInstance, Phase, Writer, Written},
    verify::Verifier,
};

pub(super) enum Step<'a> {
    /// Roll a group that an earlier run began, by itself.
    Resume(&'a GroupPlan),
    /// Roll these groups, one node at a time.
    Migrate(Vec<&'a GroupPlan>),
    /// Restore the originals of a group whose old node still runs, so that a reboot does not load the
    /// migrated manifests while nobody watches.
    CleanUp(&'a GroupPlan),
    /// Leave the manifests as they are, without reading anything more.
    KeepWritten(&'a GroupPlan, Written),
    StartVerifying(&'a GroupPlan, Verifier),
    /// Read the status of the new member, after a pause.
    ReadMember(&'a GroupPlan, Duration),
    /// Record in the store that the new member serves.
    RecordVerified(&'a GroupPlan),
    RestoreOriginals(&'a GroupPlan, DownMember),
    /// Replace the failed instance, so that the group boots from the originals.
    ReplaceAgain(&'a GroupPlan, DownMember),
    /// Stop waiting for a verdict. An interrupt is one that the summary does not mention yet.
    GiveUp(&'a GroupPlan, Option<Interrupt>),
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
        if matches!(phase, Phase::Begun) && (state.plan.ready || group.instance.is_none()) {
            return Step::Resume(group);
        }
    }
    if let Some(check) = state.plan.failed_checks().next() {
        return Step::Refuse(check);
    }
    let pending = state.groups.iter().filter(|group| matches!(group.phase, Phase::Pending));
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
        Phase::Unverified(written) => Some(verify_or_roll_back(state, plan, *written, interrupt, now)),
        Phase::Verifying(verifier) => Some(Step::ReadMember(plan, verifier.pause())),
        Phase::Serving => Some(Step::RecordVerified(plan)),
        Phase::Failed(down) => Some(Step::RestoreOriginals(plan, down.clone())),
        Phase::Restored(down) => Some(Step::ReplaceAgain(plan, down.clone())),
        Phase::Leaving => Some(Step::ReadLastStatus(plan)),
        Phase::AlreadyMigrated
        | Phase::Pending
        | Phase::Begun
        | Phase::Selected
        | Phase::Written(_)
        | Phase::Left
        | Phase::Verified
        | Phase::RolledBack => None,
    }
}

/// What to do with the group that a roll has left written and not verified.
fn verify_or_roll_back<'a>(
    state: &MigrationState,
    group: &'a GroupPlan,
    written: Written,
    interrupt: Option<Interrupt>,
    now: Instant,
) -> Step<'a> {
    let outcome = state.summary.outcome;
    // After the other outcomes another run may be at work, or this one never got to start.
    let may_write = match outcome {
        Outcome::Done | Outcome::Failed | Outcome::Stopped => !state.summary.lock_lost,
        Outcome::Refused | Outcome::Error | Outcome::HandedOver => false,
    };
    let gone_since = match written.old_instance {
        OldInstance::Serving if may_write && written.by == Writer::ThisRun => return Step::CleanUp(group),
        OldInstance::Serving | OldInstance::Drained => return Step::KeepWritten(group, written),
        OldInstance::Gone { known_since } => known_since,
    };
    if !may_write || outcome == Outcome::Stopped {
        return Step::GiveUp(group, None);
    }
    match interrupt {
        // A roll that failed at the deadline has said so itself.
        Some(Interrupt::TimedOut(_)) if outcome == Outcome::Failed => Step::GiveUp(group, None),
        Some(interrupt) => Step::GiveUp(group, Some(interrupt)),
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
