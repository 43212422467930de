//! Carries out a plan: takes the lock, runs the loop in `reconcile`, and cleans up however that ends.

mod cleanup;
mod diagnose;
mod evict;
mod execute;
mod hooks;
mod launch;
mod nodes;
mod overdue;
mod read;
mod reconcile;
mod restore_backends;
mod retry;
mod save;
mod spans;
mod summary;
mod terminate;
mod timers;

use std::{cell::Cell, rc::Rc};

use kops_model::{Fault, duration, snapshot::Snapshot};
use tokio::time::Instant;

use self::{read::Reader, spans::Spans, timers::WaitTimers};
use crate::{
    blocker::Kind,
    clients::{Clients, Cluster, Leases},
    context::Context,
    event::{Event, Outcome, Summary},
    frontend::Frontend,
    interrupt::{Interrupt, until_interrupted},
    lock::{self, Lock, LockError, write_before},
    plan::Plan,
    preflight::verify_rights,
    state::RollState,
};

/// Why a run ends before it is done.
#[derive(Debug)]
enum EarlyExit {
    Failed(String),
    /// A wait for health timed out. The cloud is then asked why.
    Unhealthy(String),
    Stopped,
    /// It evicted its own pod.
    HandedOver,
}

/// Why a run did not start. Only this type can say that nothing was changed, and no code that has a [`Run`]
/// can return it.
struct NotStarted {
    outcome: Outcome,
    error: Option<String>,
}

/// A run that has the lock, or needs none.
struct Run<'a, K, F> {
    clients: Clients<'a, K>,
    frontend: &'a F,
    plan: &'a Plan,
    /// Absent with `--cloudonly`.
    lock: Option<&'a Lock<'a, K, F>>,
    began: Instant,
    state: RollState,
    reader: Reader,
    timers: WaitTimers,
    spans: Spans,
    last_reading: Option<Rc<Snapshot>>,
    /// When evictions were last tried as dry runs.
    last_dry_runs: Option<Instant>,
    /// Whether a write to the cluster or the cloud may have been applied.
    has_written: Cell<bool>,
    /// Cleared once recording a Kubernetes Event has been denied.
    may_record_events: Cell<bool>,
}

/// Carries out `plan`, unless it has blockers. `--timeout` and the summary's `seconds` count from `began`.
/// The summary is also emitted, as the last event.
pub async fn run_plan(
    clients: Clients<'_, impl Cluster + Leases>,
    frontend: &impl Frontend,
    plan: &Plan,
    began: Instant,
) -> Summary {
    let lock = Lock::new(clients.kube, frontend, &plan.policy.holder);
    let lock = if plan.policy.cloud_only { None } else { Some(&lock) };
    let summary = match start(clients, frontend, plan, lock, began).await {
        Ok(run) => run.run_and_release_lock().await,
        Err(NotStarted { outcome, error }) => Summary::untouched(outcome, error, plan.to_replace()),
    };
    frontend.emit(Event::Finished(summary.clone()));
    summary
}

/// Checks the blockers and our rights, and takes the lock.
async fn start<'a, K: Cluster + Leases, F: Frontend>(
    clients: Clients<'a, K>,
    frontend: &'a F,
    plan: &'a Plan,
    lock: Option<&'a Lock<'a, K, F>>,
    began: Instant,
) -> Result<Run<'a, K, F>, NotStarted> {
    let not_started = |outcome, error: String| Err(NotStarted { outcome, error: Some(error) });
    if !plan.has_work() {
        return Err(NotStarted { outcome: Outcome::Done, error: None });
    }
    if let Some(reasons) = binding_blockers(plan) {
        return not_started(Outcome::Refused, format!("blocked by {reasons}"));
    }
    let take_lock = async {
        verify_rights(clients, plan).await?;
        match lock {
            Some(lock) => lock.acquire(plan.policy.outage_timeout()).await,
            None => Ok(()),
        }
    };
    match interruptible(frontend, plan, began, take_lock).await {
        Ok(Ok(())) => {}
        Ok(Err(error @ LockError::Held(_))) => return not_started(Outcome::Refused, error.to_string()),
        Ok(Err(LockError::Fault(fault))) => return not_started(Outcome::Error, fault.to_string()),
        Err(EarlyExit::Failed(why)) => return not_started(Outcome::Failed, why),
        Err(_) => return Err(NotStarted { outcome: Outcome::Stopped, error: None }),
    }
    if let Some(lock) = lock
        && lock.record().await != plan.stored_record()
    {
        // The plan lacks what that run left in the record, such as a hook that is still owed.
        _ = lock.release(lock.record().await).await;
        return not_started(
            Outcome::Refused,
            "another roll has run since this plan was made; run again".into(),
        );
    }
    Ok(Run {
        clients,
        frontend,
        plan,
        lock,
        began,
        state: RollState::default(),
        reader: Reader::default(),
        timers: WaitTimers::default(),
        spans: Spans::default(),
        last_reading: None,
        last_dry_runs: None,
        has_written: Cell::new(false),
        may_record_events: Cell::new(true),
    })
}

/// The blockers that keep the run from starting, as text.
fn binding_blockers(plan: &Plan) -> Option<String> {
    let binds = |kind| match kind {
        // Taking the lock finds out whether that other roll is still alive.
        Kind::Running => false,
        Kind::LaterRelease => true,
        // An abort removes the marks even if it cannot drain the detached instances.
        _ => !plan.policy.is_abort(),
    };
    let blockers = plan.blockers().into_iter().filter(|blocker| binds(blocker.kind));
    let reasons: Vec<_> =
        blockers.map(|it| format!("{} {}: {}", it.kind.name(), it.name, it.message)).collect();
    if reasons.is_empty() { None } else { Some(reasons.join("\nand by ")) }
}

/// Runs `work` until it ends, the user stops the run, or `--timeout` runs out.
async fn interruptible<T>(
    frontend: &impl Frontend,
    plan: &Plan,
    began: Instant,
    work: impl Future<Output = T>,
) -> Result<T, EarlyExit> {
    let timeout = plan.policy.timeout;
    let timed_out = |timeout| {
        EarlyExit::Failed(format!("the roll did not finish within --timeout {}", duration::show(timeout)))
    };
    if let Some(timeout) = timeout
        && began.elapsed() >= timeout
    {
        return Err(timed_out(timeout));
    }
    until_interrupted(frontend.stopped(), began, timeout, work).await.map_err(|interrupt| match interrupt {
        Interrupt::Stopped => EarlyExit::Stopped,
        Interrupt::TimedOut(timeout) => timed_out(timeout),
    })
}

impl<'a, K: Cluster + Leases, F: Frontend> Run<'a, K, F> {
    async fn run_and_release_lock(mut self) -> Summary {
        let Some(lock) = self.lock else { return self.roll_and_clean_up().await };
        let mut summary = tokio::select! {
            biased;
            never = lock.keep_renewing() => never,
            summary = self.roll_and_clean_up() => summary,
        };
        if let Err(fault) = lock.release(self.final_record(summary.outcome)).await {
            summary
                .notes
                .push(format!("The lock was not released, so the next run waits 30s for it: {fault}"));
        }
        summary
    }

    async fn roll_and_clean_up(&mut self) -> Summary {
        let (plan, total) = (self.plan, self.plan.to_replace());
        self.frontend.emit(Event::Started { cluster: plan.cluster.clone(), instances: total });
        self.take_over_owed_hooks();
        self.restore_unselected_nodes().await;
        let result = self.reconcile().await;
        self.spans.abandon();
        self.timers.report(&[], Instant::now());
        let needs_diagnosis = matches!(result, Err(EarlyExit::Unhealthy(_)));
        let (mut outcome, mut error) = match result {
            Ok(()) => (Outcome::Done, None),
            Err(EarlyExit::Failed(why) | EarlyExit::Unhealthy(why)) => (Outcome::Failed, Some(why)),
            Err(EarlyExit::Stopped) => (Outcome::Stopped, None),
            Err(EarlyExit::HandedOver) => (Outcome::HandedOver, None),
        };
        self.forget_hooks_of_survivors();
        let (replaced, mut notes) = self.count_replaced();
        if let Some(holder) = self.lock_lost_to() {
            (outcome, error) = (Outcome::Failed, Some(format!("the lock was lost: {holder}")));
            notes.push("Marks were left as they are, for the lock's new holder.".into());
        } else if outcome == Outcome::HandedOver {
            notes.push("This pod's node stays cordoned; the Job's next pod goes on from there.".into());
        } else {
            let cleanup = self.clean_up(error.as_deref()).await;
            notes.extend(cleanup.notes);
            if outcome == Outcome::Done && cleanup.is_incomplete {
                (outcome, error) = (Outcome::Failed, Some("the roll left something behind".into()));
            } else if needs_diagnosis && let Some(error) = &mut error {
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
            lock_lost: self.lock_lost_to().is_some(),
            seconds_by_cause: std::mem::take(&mut self.timers.seconds_by_cause),
        }
    }

    fn context<'b>(&'b self, snapshot: &'b Snapshot, now: Instant) -> Context<'b> {
        Context { snapshot, state: &self.state, plan: self.plan, now }
    }

    async fn interruptible<T>(&self, work: impl Future<Output = T>) -> Result<T, EarlyExit> {
        interruptible(self.frontend, self.plan, self.began, work).await
    }

    fn lock_lost_to(&self) -> Option<String> {
        self.lock.and_then(Lock::lost_to)
    }

    /// Fails unless the lock is still surely ours. Returns when a write that starts now must have ended.
    fn check_lock(&self) -> Result<Instant, Fault> {
        self.lock.map_or_else(|| Ok(lock::unlocked_write_deadline()), Lock::write_deadline)
    }

    /// Must be called just before each write. Like [`Self::check_lock`], and notes that we have written.
    fn begin_write(&self) -> Result<Instant, Fault> {
        let deadline = self.check_lock()?;
        self.has_written.set(true);
        Ok(deadline)
    }

    /// Makes one write, within the lock's deadline.
    async fn write<T>(&self, request: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        write_before(self.begin_write()?, request).await
    }

    fn warn(&self, message: String) {
        self.frontend.emit(Event::Warning { message });
    }
}
