//! Carries out a plan: takes the lock, runs the loop in `reconcile`, and cleans up however that ends.

mod cleanup;
mod diagnose;
mod ending;
mod evict;
mod execute;
mod hooks;
mod launch;
mod nodes;
mod overdue;
mod progress;
mod read;
mod reconcile;
mod replacements;
mod restore_backends;
mod retry;
mod rollback;
mod save;
mod series;
mod soak;
mod spans;
mod steer;
mod summary;
mod terminate;
mod timers;

use std::{cell::Cell, rc::Rc};

use kops_model::{Fault, duration, snapshot::Snapshot};
use kops_provider::Depth;
use tokio::time::Instant;

pub use self::series::Series;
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
    preflight::{make_steered_plan, verify_rights},
    report::{DetailedEvent, Replacement, Report},
    state::RollState,
    steering::{Estimate, Steering},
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
    estimate: Estimate,
    /// For the report.
    replacements: Vec<Replacement>,
    /// Whether the loop came to its end, with nothing left in flight.
    has_wound_down: bool,
}

/// Carries out `plan`, unless it has blockers. `--timeout` and the summary's `seconds` count from `began`.
/// The summary is also emitted, as the last event.
pub async fn run_plan(
    clients: Clients<'_, impl Cluster + Leases>,
    frontend: &impl Frontend,
    plan: &Plan,
    began: Instant,
) -> Summary {
    run_and_report(clients, frontend, plan, began).await.summary
}

/// Like [`run_plan`], and returns the whole report. With `--rollback-on-failure` it also takes a failed roll back.
pub async fn run_and_report(
    clients: Clients<'_, impl Cluster + Leases>,
    frontend: &impl Frontend,
    plan: &Plan,
    began: Instant,
) -> Report {
    let (mut report, may_roll_back) = Box::pin(run_once(clients, frontend, plan, began, None)).await;
    if may_roll_back && plan.steering.rollback_on_failure {
        Box::pin(roll_back(clients, frontend, plan, &mut report)).await;
        report.summary.seconds = began.elapsed().as_secs_f64();
    }
    frontend.emit_detailed(DetailedEvent::Finished(report.clone().into()));
    report
}

/// Also returns whether the run failed by itself, with no operator at the controls. `cause` is the failure
/// that a rollback follows.
async fn run_once<K: Cluster + Leases, F: Frontend>(
    clients: Clients<'_, K>,
    frontend: &F,
    plan: &Plan,
    began: Instant,
    cause: Option<&str>,
) -> (Report, bool) {
    let lock = Lock::new(clients.kube, frontend, &plan.policy.holder);
    lock.set_progress(progress::at_start(plan));
    let lock = if plan.policy.cloud_only { None } else { Some(&lock) };
    match start(clients, frontend, plan, lock, began).await {
        Ok(run) => run.run_and_release_lock(cause).await,
        Err(NotStarted { outcome, error }) => {
            let mut report = Report::from(Summary::untouched(outcome, error, plan.to_replace()));
            report.left = plan.subjects_to_replace().collect();
            (report, false)
        }
    }
}

/// Takes back the roll of `failed`, and adds to its `report` how that went.
async fn roll_back<K: Cluster + Leases, F: Frontend>(
    clients: Clients<'_, K>,
    frontend: &F,
    failed: &Plan,
    report: &mut Report,
) {
    let (specs, policy) = (failed.specs.clone(), failed.policy.clone());
    let steering = Steering { rollback: true, ..Steering::default() };
    let summary = &mut report.summary;
    let planning =
        make_steered_plan(clients, specs, policy, steering, Depth::Complete, frontend.wall_clock());
    let plan = match until_interrupted(frontend.stopped(), Instant::now(), None, planning).await {
        Ok(Ok(plan)) if plan.has_work() => plan,
        Ok(Ok(_)) => return summary.notes.push("There is no old node to go back to.".into()),
        Ok(Err(error)) => return summary.notes.push(format!("The rollback could not start: {error}")),
        Err(_) => return,
    };
    frontend.emit(Event::Warning { message: "the roll has failed, and is now taken back".into() });
    let rollback =
        run_once(clients, frontend, &plan, Instant::now(), summary.error.as_deref()).await.0.summary;
    report.was_rolled_back = rollback.outcome == Outcome::Done;
    summary.notes.push(match (rollback.outcome, rollback.error) {
        (Outcome::Done, _) => "The roll was taken back.".into(),
        (_, Some(error)) => format!("The rollback did not finish: {error}"),
        (_, None) => "The rollback was interrupted.".into(),
    });
    summary.notes.extend(rollback.notes);
}

/// Sets up the run of a plan that has work to do, and may start.
async fn start<'a, K: Cluster + Leases, F: Frontend>(
    clients: Clients<'a, K>,
    frontend: &'a F,
    plan: &'a Plan,
    lock: Option<&'a Lock<'a, K, F>>,
    began: Instant,
) -> Result<Run<'a, K, F>, NotStarted> {
    if !plan.has_work() {
        return Err(NotStarted { outcome: Outcome::Done, error: None });
    }
    admit(clients, frontend, plan, lock, began).await?;
    if let Some(lock) = lock
        && lock.record().await != plan.stored_record()
    {
        // The plan lacks what that run left in the record, such as a hook that is still owed.
        lock.set_progress(None);
        _ = lock.release_only(&Some).await;
        let error = Some("another roll has run since this plan was made; run again".into());
        return Err(NotStarted { outcome: Outcome::Refused, error });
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
        estimate: Estimate::new(plan),
        replacements: Vec::new(),
        has_wound_down: false,
    })
}

/// Checks the blockers and our rights, and takes the lock.
async fn admit<K: Cluster + Leases, F: Frontend>(
    clients: Clients<'_, K>,
    frontend: &F,
    plan: &Plan,
    lock: Option<&Lock<'_, K, F>>,
    began: Instant,
) -> Result<(), NotStarted> {
    let not_started = |outcome, error: String| Err(NotStarted { outcome, error: Some(error) });
    if let Some(reasons) = binding_blockers(plan) {
        return not_started(Outcome::Refused, format!("blocked by {reasons}"));
    }
    let take_lock = async {
        verify_rights(clients, plan).await?;
        match lock {
            Some(lock) => {
                lock.acquire(plan.policy.outage_timeout(), &|it| steer::request_at_start(plan, it)).await
            }
            None => Ok(()),
        }
    };
    match interruptible(frontend, plan, began, take_lock).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(error @ LockError::Held(_))) => not_started(Outcome::Refused, error.to_string()),
        Ok(Err(LockError::Fault(fault))) => not_started(Outcome::Error, fault.to_string()),
        Err(EarlyExit::Failed(why)) => not_started(Outcome::Failed, why),
        Err(_) => Err(NotStarted { outcome: Outcome::Stopped, error: None }),
    }
}

/// The blockers that keep the run from starting, as text.
fn binding_blockers(plan: &Plan) -> Option<String> {
    // Taking the lock finds out whether another roll is still alive.
    let blockers = plan.binding_blockers().into_iter().filter(|blocker| blocker.kind != Kind::Running);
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
    fn context<'b>(&'b self, snapshot: &'b Snapshot, now: Instant) -> Context<'b> {
        Context { snapshot, state: &self.state, plan: self.plan, now }
    }

    async fn interruptible<T>(&self, work: impl Future<Output = T>) -> Result<T, EarlyExit> {
        let interrupted = async {
            match self.lock {
                Some(lock) => lock.interrupted().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            by = interrupted => Err(EarlyExit::Failed(format!("{by} has ended the roll, to take it back"))),
            result = interruptible(self.frontend, self.plan, self.began, work) => result,
        }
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
