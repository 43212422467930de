//! Carries out a plan: takes the lock, runs the loop, and cleans up however that ends.

mod act;
mod cleanup;
mod closing;
mod diagnose;
mod evict;
mod look;
mod overdue;
mod restore_targets;
mod spans;
mod steer;
mod terminate;
mod waits;

use std::{cell::Cell, rc::Rc};

use kops_model::{Fault, Snapshot, duration};
use tokio::time::Instant;

use self::{look::Observer, spans::Spans, waits::Waits};
use crate::{
    Memory, Plan, Record,
    blocker::Kind,
    check_rights,
    event::{Event, Outcome, Subject, Summary},
    interrupt::{Interrupt, until_interrupted},
    lock::{Lock, LockError},
    world::{Hook, Operator, World},
};

/// Why a run ends before it is done.
#[derive(Debug)]
enum Halt {
    Failed(String),
    /// A wait for health ran out, so the cloud is asked why.
    Unhealthy(String),
    Stopped,
    HandedOver,
}

struct Run<'a, W, O> {
    world: &'a W,
    operator: &'a O,
    plan: &'a Plan,
    /// Absent with `--cloudonly`.
    lock: Option<&'a Lock<'a, W, O>>,
    began: Instant,
    memory: Memory,
    observer: Observer,
    waits: Waits,
    spans: Spans,
    /// Whether a write to the cluster or the cloud may have been applied.
    changed: Cell<bool>,
    records_events: Cell<bool>,
    last_reading: Option<Rc<Snapshot>>,
    /// When evictions were last tried as dry runs.
    tried_evictions: Option<Instant>,
}

/// Carries out `plan`, unless it has blockers. The summary is also emitted, as the last event.
pub async fn run(world: &impl World, operator: &impl Operator, plan: &Plan) -> Summary {
    run_since(world, operator, plan, Instant::now()).await
}

/// Like [`run`], for a roll that is part of a command that started at `began`. `--timeout` and the
/// summary's `seconds` count from then.
pub async fn run_since(world: &impl World, operator: &impl Operator, plan: &Plan, began: Instant) -> Summary {
    let summary = locked_run(world, operator, plan, began).await;
    operator.emit(Event::Finished(summary.clone()));
    summary
}

async fn locked_run(world: &impl World, operator: &impl Operator, plan: &Plan, began: Instant) -> Summary {
    let policy = &plan.policy;
    let untouched = |outcome, error: Option<String>| Summary::untouched(outcome, error, plan.to_replace());
    if !plan.has_work() {
        return untouched(Outcome::Done, None);
    }
    // Whether another roll is alive is for the lock to find out. An abort removes marks whatever blocks.
    let binding = |kind| kind != Kind::Running && (!policy.selection.abort || kind == Kind::LaterRelease);
    let blockers = plan.blockers().into_iter().filter(|blocker| binding(blocker.kind));
    let reasons: Vec<_> = blockers.map(|b| format!("{} {}: {}", b.kind.name(), b.name, b.message)).collect();
    if !reasons.is_empty() {
        return untouched(Outcome::Refused, Some(format!("blocked by {}", reasons.join("\nand by "))));
    }
    let lock = Lock::new(world, operator, &policy.holder);
    let lock = (!policy.cloud_only).then_some(&lock);
    let start = async {
        check_rights(world, plan).await?;
        match lock {
            Some(lock) => lock.acquire(policy.outage_timeout()).await,
            None => Ok(()),
        }
    };
    match interruptible(operator, plan, began, start).await {
        Ok(Ok(())) => {}
        Ok(Err(error @ LockError::Held(_))) => return untouched(Outcome::Refused, Some(error.to_string())),
        Ok(Err(LockError::Fault(fault))) => return untouched(Outcome::Error, Some(fault.to_string())),
        Err(Halt::Failed(why)) => return untouched(Outcome::Failed, Some(why)),
        Err(_) => return untouched(Outcome::Stopped, None),
    }
    let found_record = plan.lease.as_ref().and_then(|lease| lease.record.clone());
    if let Some(lock) = lock
        && lock.record().await != found_record
    {
        // The plan lacks what that run left in the record, such as a hook that it owes.
        _ = lock.release(lock.record().await).await;
        return untouched(
            Outcome::Refused,
            Some("another roll has run since this plan was made; run again".into()),
        );
    }
    let (memory, observer, waits, spans) = Default::default();
    let mut run = Run {
        world,
        operator,
        plan,
        lock,
        began,
        memory,
        observer,
        waits,
        spans,
        changed: false.into(),
        records_events: true.into(),
        last_reading: None,
        tried_evictions: None,
    };
    let Some(lock) = lock else { return run.roll_and_tidy().await };
    let mut summary =
        tokio::select! { biased; never = lock.keep() => never, summary = run.roll_and_tidy() => summary };
    let record = match summary.outcome {
        Outcome::Done => plan.record_when_done(run.record()),
        // The instance that an abort has kept needs the baseline, should the operator try again.
        _ if policy.selection.abort => run.record().without_force().to_annotation(),
        _ if run.changed.get() || plan.record.owed_hooks != run.record().owed_hooks => {
            run.record().to_annotation()
        }
        _ => found_record,
    };
    if let Err(fault) = lock.release(record).await {
        summary.notes.push(format!("The lock was not released, so the next run waits 30s for it: {fault}"));
    }
    summary
}

/// Runs `work` until it ends, the operator stops the run, or `--timeout` runs out.
async fn interruptible<T>(
    operator: &impl Operator,
    plan: &Plan,
    began: Instant,
    work: impl Future<Output = T>,
) -> Result<T, Halt> {
    let timeout = plan.policy.timeout;
    let expired = |timeout| {
        Halt::Failed(format!("the roll did not finish within --timeout {}", duration::show(timeout)))
    };
    if let Some(timeout) = timeout
        && began.elapsed() >= timeout
    {
        return Err(expired(timeout));
    }
    until_interrupted(operator.stopped(), began, timeout, work).await.map_err(|interrupt| match interrupt {
        Interrupt::Stopped => Halt::Stopped,
        Interrupt::TimedOut(timeout) => expired(timeout),
    })
}

impl<W: World, O: Operator> Run<'_, W, O> {
    async fn roll_and_tidy(&mut self) -> Summary {
        let (plan, total) = (self.plan, self.plan.to_replace());
        self.operator.emit(Event::Started { cluster: plan.cluster.clone(), instances: total });
        self.take_over_owed_hooks();
        self.restore_unselected().await;
        let ended = self.roll().await;
        self.spans.abandon();
        self.waits.report(&[], Instant::now());
        let ask_why = matches!(ended, Err(Halt::Unhealthy(_)));
        let (mut outcome, mut error) = match ended {
            Ok(()) => (Outcome::Done, None),
            Err(Halt::Failed(why) | Halt::Unhealthy(why)) => (Outcome::Failed, Some(why)),
            Err(Halt::Stopped) => (Outcome::Stopped, None),
            Err(Halt::HandedOver) => (Outcome::HandedOver, None),
        };
        // An instance that survives owes no hook.
        let memory = &mut self.memory;
        memory.owed_hooks.retain(|owed| {
            let id = &owed.instance;
            memory.ending.contains(id)
                || memory.vanished.contains(id)
                || plan.record.owed_hooks.contains(owed) && !plan.known.contains(id)
        });
        let (replaced, mut notes) = self.account();
        if let Some(holder) = self.lock.and_then(Lock::lost_to) {
            (outcome, error) = (Outcome::Failed, Some(format!("the lock was lost: {holder}")));
            notes.push("Marks were left as they are, for the lock's new holder.".into());
        } else if outcome == Outcome::HandedOver {
            notes.push("This pod's node stays cordoned; the Job's next pod goes on from there.".into());
        } else {
            let tidied = self.tidy(error.as_deref()).await;
            notes.extend(tidied.notes);
            if outcome == Outcome::Done && tidied.incomplete {
                (outcome, error) = (Outcome::Failed, Some("the roll left something behind".into()));
            } else if let (Some(error), true) = (&mut error, ask_why) {
                *error += &self.diagnose().await;
            }
        }
        Summary {
            outcome,
            error,
            replaced,
            remaining: total.saturating_sub(replaced),
            notes,
            seconds: self.began.elapsed().as_secs_f64(),
            lock_lost: self.lock.and_then(Lock::lost_to).is_some(),
            seconds_by_cause: std::mem::take(&mut self.waits.seconds_by_cause),
        }
    }

    /// Whether the run has the operator's own `--after-replace` hook. The etcd migration puts a step of
    /// its own in that place, and keeps its own record of it.
    fn has_after_replace_hook(&self) -> bool {
        self.plan.policy.after_replace
            && self.operator.hook_name(Hook::AfterReplace) == Hook::AfterReplace.name()
    }

    fn take_over_owed_hooks(&mut self) {
        let owed = &self.plan.record.owed_hooks;
        let gone: Vec<_> =
            owed.iter().filter(|owed| !self.plan.known.contains(&owed.instance)).cloned().collect();
        if self.has_after_replace_hook() {
            (self.memory.owed_hooks, self.memory.overdue_hooks) = (owed.clone(), gone);
        } else if let Some(first) = gone.first() {
            self.warn(format!("the after-replace hook for {first} never passed, and this run has none"));
        }
    }

    /// What the Lease should remember now.
    fn record(&self) -> Record {
        let mut record = self.plan.record.clone();
        if self.last_reading.is_some() {
            let memory = &self.memory;
            record.baseline.unready_pods = memory.excuses.to_save();
            record.baseline.healthy_targets = memory.healthy_targets.clone();
            (record.moved, record.failing) =
                (memory.new_nodes.moved.latest(), memory.new_nodes.failing_revisions());
        }
        if self.has_after_replace_hook() {
            record.owed_hooks = self.memory.owed_hooks.clone();
        }
        record
    }

    /// Stores the record, before any step relies on it. Each drain's hook is owed from its start, so that
    /// no crash can fall between a termination and the note of its hook.
    async fn save_record(&mut self, snapshot: &Snapshot) -> Result<(), Fault> {
        let Some(lock) = self.lock else { return Ok(()) };
        if self.has_after_replace_hook() {
            for (group, instance) in self.plan.going(snapshot) {
                let (id, memory) = (&instance.id, &mut self.memory);
                if memory.drains.contains_key(id) && memory.owed_hooks.iter().all(|owed| owed.instance != *id)
                {
                    memory.owed_hooks.push(Subject::of(group, instance));
                }
            }
        }
        lock.save(self.record().to_annotation()).await
    }

    fn warn(&self, message: String) {
        self.operator.emit(Event::Warning { message });
    }
}
