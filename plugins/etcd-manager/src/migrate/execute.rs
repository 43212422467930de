//! Takes the steps that `decide` picks, and hands each result to the state.
//!
//! A migration is a roll of the control plane, which holds the lock and waits for every other member.
//! Just before the roll drains a node, a hook saves and writes that group's manifests. Once the
//! replacement serves, a second hook records them as verified. So at most one group is written and not
//! verified, and the steps after the roll deal with that one.

use std::{cell::RefCell, time::Duration};

use kops_model::{Fault, FaultKind, GroupName, InstanceId};
use tokio::time::{Instant, sleep, timeout};

use super::{
    cluster::Cluster,
    decide::{self, Step},
    interrupt::{Interrupt, Interrupts},
    plan::{self, GroupPlan, Plan},
    replacement_status::{self, DownMember, ReplacementStatus},
    roll::{self, Event, HeldLock, InstanceEvent, Lock, LockError, Purpose, RollHooks, RollRequest, Roller},
    side_effects::{FinalSummary, SideEffects},
    state::{MigrationState, RestoreFailure, RevertResult, UndoResult},
    verify::{self, POLL_INTERVAL, READ_TRIES},
};

/// How long an undo waits for the lock. It also runs after a signal or `--timeout`, so it has time
/// limits of its own.
const UNDO_LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an undo may read the cluster, which can be large. The lock limits each of its writes.
const UNDO_READ_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a run that must end waits for the status of the new member.
const LAST_READ_TIMEOUT: Duration = Duration::from_secs(3);

/// What a migration works with.
pub(super) struct Context<'a, C, R> {
    pub(super) cluster: &'a C,
    pub(super) roller: &'a R,
    pub(super) interrupts: &'a Interrupts,
    pub(super) side_effects: &'a SideEffects,
    pub(super) allow_downtime: bool,
}

pub(super) struct Report {
    pub(super) summary: FinalSummary,
    /// Whether the run restored the originals of a member that failed.
    pub(super) began_revert: bool,
}

struct Executor<'a, C, R> {
    context: Context<'a, C, R>,
    plan: &'a Plan,
    /// The roll calls the hooks through a shared reference. No borrow is held across an `await`.
    state: RefCell<MigrationState<'a>>,
}

pub(super) async fn migrate(context: Context<'_, impl Cluster, impl Roller>, plan: &Plan) -> Report {
    let (interrupts, side_effects) = (context.interrupts, context.side_effects);
    let state = MigrationState::new(plan, context.roller.policy().validation_timeout);
    let executor = Executor { context, plan, state: RefCell::new(state) };
    executor.run().await;
    let state = executor.state.into_inner();
    Report {
        began_revert: state.has_begun_revert(),
        summary: side_effects.finalize(state.into_summary(interrupts.began.elapsed())),
    }
}

impl<'a, C: Cluster, R: Roller> Executor<'a, C, R> {
    async fn run(&self) {
        let Context { roller, interrupts, .. } = self.context;
        loop {
            let step = decide::next(&self.state.borrow(), interrupts.current(), Instant::now());
            match step {
                Step::Resume(group) => {
                    self.update(|state| state.resume(group, Instant::now()));
                    self.roll(&[group]).await;
                }
                Step::Migrate(groups) => {
                    self.update(|state| groups.iter().for_each(|group| state.select(group)));
                    self.roll(&groups).await;
                }
                Step::UndoWrite(group) => {
                    let result = self.undo_write(group).await;
                    self.update(|state| state.on_undo_write(group, result));
                }
                Step::KeepWritten(group, written) => self.update(|state| state.keep_written(group, written)),
                Step::StartVerifying(group, verifier) => {
                    self.update(|state| state.start_verifying(group, verifier));
                }
                Step::ReadReplacement(group, pause) => {
                    let read = async {
                        sleep(pause).await;
                        self.read_replacement(group).await
                    };
                    match interrupts.race(read).await {
                        Ok(status) => {
                            self.update(|state| state.on_replacement_status(group, status, Instant::now()))
                        }
                        Err(interrupt) => self.update(|state| state.give_up(group, Some(interrupt))),
                    }
                }
                Step::RecordVerified(group) => {
                    let record = async |lock: &HeldLock| {
                        interrupts.race(self.record_verified(group, Lock::Held(lock))).await
                    };
                    let result = self.with_lock(interrupts.wait(), record).await;
                    self.update(|state| state.on_recorded(group, result));
                }
                Step::RevertManifests(group, down) => {
                    let result = self.revert_manifests(group, &down).await;
                    self.update(|state| state.on_revert_manifests(group, down, result));
                }
                Step::RevertNode(group, down) => {
                    let request = RollRequest {
                        groups: [group.name.clone()].into(),
                        instances: [down.instance.clone()].into(),
                        purpose: Purpose::Revert { cloud_only: down.api_is_down },
                    };
                    let summary = roller.roll(&request, self).await;
                    self.update(|state| state.on_revert_node(group, &down, summary));
                }
                Step::GiveUp { group, unreported } => self.update(|state| state.give_up(group, unreported)),
                Step::ReadLastStatus(group) => {
                    let read = timeout(LAST_READ_TIMEOUT, self.read_replacement(group)).await;
                    let status = read.unwrap_or_else(|_| {
                        ReplacementStatus::Unknown("the cluster did not answer in time".into())
                    });
                    self.update(|state| state.on_last_status(group, &status));
                }
                Step::Refuse(check) => self.update(|state| state.refuse(check)),
                Step::Finish => return,
            }
        }
    }

    /// SideEffects the state, and shows the warnings that the change gave rise to.
    fn update(&self, change: impl FnOnce(&mut MigrationState<'a>)) {
        let mut state = self.state.borrow_mut();
        change(&mut state);
        state.take_warnings().into_iter().for_each(|warning| self.warn(warning));
    }

    fn warn(&self, message: String) {
        self.context.roller.emit(Event::Warning { message });
    }

    async fn roll(&self, groups: &[&GroupPlan]) {
        let request = RollRequest {
            groups: groups.iter().map(|group| group.name.clone()).collect(),
            instances: groups.iter().filter_map(|group| group.instance_to_replace.clone()).collect(),
            purpose: Purpose::Migrate,
        };
        let summary = self.context.roller.roll(&request, self).await;
        self.update(|state| state.on_roll_ended(summary));
    }

    async fn with_lock<T, Reason>(
        &self,
        give_up: impl Future<Output = Reason>,
        work: impl AsyncFnOnce(&HeldLock) -> T,
    ) -> Result<T, LockError<Reason>> {
        let Context { cluster, roller, .. } = self.context;
        roll::with_lock(cluster, roller.policy(), |event| roller.emit(event), give_up, work).await
    }

    async fn read_replacement(&self, group: &GroupPlan) -> ReplacementStatus {
        ReplacementStatus::read(self.context.cluster, group).await
    }

    async fn make_fresh_plan(&self) -> Result<Plan, Fault> {
        let mut tries = 1;
        loop {
            match plan::make_plan(self.context.cluster, self.context.allow_downtime).await {
                Err(fault) if fault.kind == FaultKind::Transient && tries < READ_TRIES => tries += 1,
                result => return result,
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Saves all of the group's originals, and only then writes its manifests.
    async fn write_manifests(&self, group: &GroupPlan) -> Result<(), Fault> {
        let Context { cluster, side_effects, .. } = self.context;
        for record in group.records() {
            // Saving the plan's original over someone's later edit would make a rollback undo that edit.
            let current = cluster.read_manifest(&record.url).await?.unwrap_or_default();
            if current != record.original.as_bytes() && current != record.migrated.as_bytes() {
                let step = format!("write {}", record.url);
                return Err(Fault::new(FaultKind::Conflict, step, "it has changed since the plan was made"));
            }
            cluster.save(record, side_effects.permit_write()).await?;
        }
        self.update(|state| state.start_writing(group));
        for record in group.records() {
            cluster.write_migrated(record, side_effects.permit_write()).await?;
        }
        Ok(())
    }

    /// Records in the store that the group serves.
    async fn record_verified(&self, group: &GroupPlan, lock: Lock<'_, '_>) {
        let Context { cluster, side_effects, .. } = self.context;
        for record in group.records() {
            let verified = record.to_verified();
            if let Err(fault) =
                roll::write_under(lock, cluster.save(&verified, side_effects.permit_write())).await
            {
                self.warn(format!("the next run proves {} again, since we {fault}", group.name));
            }
        }
    }

    async fn undo_write(&self, group: &GroupPlan) -> UndoResult {
        if group.manifests.is_empty() {
            return UndoResult::Tried(Vec::new());
        }
        let restore = async |lock: &HeldLock| {
            match timeout(UNDO_READ_TIMEOUT, self.context.cluster.read()).await {
                Ok(Ok(reading)) if replacement_status::old_instance_runs(&reading, group) => {}
                _ => return UndoResult::Skipped,
            }
            let mut failures = Vec::new();
            self.restore_originals(group, Lock::Held(lock), &mut failures).await;
            UndoResult::Tried(failures)
        };
        self.with_lock(sleep(UNDO_LOCK_TIMEOUT), restore).await.unwrap_or(UndoResult::Skipped)
    }

    async fn revert_manifests(
        &self,
        group: &GroupPlan,
        down: &DownMember,
    ) -> Result<RevertResult, LockError<Interrupt>> {
        // The lock is a Lease in the API. While the cloud confirms that the API is down, no other run can
        // hold the lock either.
        if down.api_is_down {
            return Ok(self.confirm_and_restore(group, down, Lock::Unreachable).await);
        }
        let restore = async |lock: &HeldLock| self.confirm_and_restore(group, down, Lock::Held(lock)).await;
        self.with_lock(self.context.interrupts.wait(), restore).await
    }

    /// The wait for the lock may have been long, so the member is read once more before the restore.
    async fn confirm_and_restore(
        &self,
        group: &GroupPlan,
        down: &DownMember,
        lock: Lock<'_, '_>,
    ) -> RevertResult {
        let interrupts = self.context.interrupts;
        let mut failures = Vec::new();
        match interrupts.race(self.read_replacement(group)).await {
            Ok(status) if down.is_confirmed_by(&status) => {}
            Ok(status) => return RevertResult::NotConfirmed(status),
            Err(interrupt) => return RevertResult::Interrupted(failures, interrupt),
        }
        match interrupts.race(self.restore_originals(group, lock, &mut failures)).await {
            Ok(()) => RevertResult::Tried(failures),
            Err(interrupt) => RevertResult::Interrupted(failures, interrupt),
        }
    }

    /// Tries every manifest. The caller owns `failures`, so that it keeps them if this is interrupted.
    async fn restore_originals(
        &self,
        group: &GroupPlan,
        lock: Lock<'_, '_>,
        failures: &mut Vec<RestoreFailure>,
    ) {
        let Context { cluster, side_effects, .. } = self.context;
        for record in group.records() {
            let restore = cluster.restore_original(record, side_effects.permit_write());
            if let Err(fault) = roll::write_under(lock, restore).await {
                failures.push(RestoreFailure { url: record.url.clone(), fault });
            }
        }
    }
}

impl<C: Cluster, R: Roller> RollHooks for Executor<'_, C, R> {
    async fn before_drain(&self, name: &GroupName) -> Result<(), String> {
        let Some(group) = self.plan.group(name) else { return Ok(()) };
        decide::check_no_other_is_written(&self.state.borrow(), name)?;
        // The plan may be an hour old by this group's turn, and `kops update cluster` takes no lock.
        let fresh = self.make_fresh_plan().await.map_err(|fault| fault.to_string())?;
        decide::check_fresh_plan(&self.state.borrow(), name, &fresh)?;
        self.write_manifests(group).await.map_err(|fault| fault.to_string())
    }

    async fn after_replace(&self, name: &GroupName) -> Result<(), String> {
        let Some(group) = self.plan.group(name) else { return Ok(()) };
        let validation_timeout = self.context.roller.policy().validation_timeout;
        let began = Instant::now();
        for reads in 1.. {
            let status = self.read_replacement(group).await;
            if status == ReplacementStatus::Serving {
                break;
            }
            if !verify::retry_after_replace(&status, reads, began.elapsed(), validation_timeout) {
                return Err(status.describe(name));
            }
            sleep(POLL_INTERVAL).await;
        }
        self.record_verified(group, Lock::HeldByRoll).await;
        self.update(|state| state.on_verified(group));
        Ok(())
    }

    fn on_instance(&self, instance: &InstanceId, event: InstanceEvent) {
        if event == InstanceEvent::Terminated {
            self.context.side_effects.note_termination();
        }
        self.update(|state| state.on_instance(instance, event, Instant::now()));
    }
}
