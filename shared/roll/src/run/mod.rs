//! Carries out a plan: takes the lock, runs the loop, and cleans up however that ends.

mod act;
mod cleanup;
mod diagnose;
mod look;
mod spans;
mod steer;
mod waits;

use kops_model::duration;
use tokio::time::{Instant, sleep_until};

use self::{look::Observer, spans::Spans, waits::Waits};
use crate::{
    Memory, Plan, check_rights,
    event::{Event, Outcome, Summary},
    lock::{Lock, LockError},
    plan::BlockerKind,
    world::{Operator, World},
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
    changed: bool,
    records_events: bool,
}

/// Carries out `plan`, unless it has blockers. The summary is also emitted, as the last event.
pub async fn run(world: &impl World, operator: &impl Operator, plan: &Plan) -> Summary {
    let summary = locked_run(world, operator, plan).await;
    operator.emit(Event::Finished(summary.clone()));
    summary
}

async fn locked_run(world: &impl World, operator: &impl Operator, plan: &Plan) -> Summary {
    let (began, policy) = (Instant::now(), &plan.policy);
    let untouched = |outcome, error: Option<String>| Summary::untouched(outcome, error, plan.to_replace());
    if !plan.has_work() {
        return untouched(Outcome::Done, None);
    }
    // Whether another roll is alive is for the lock to find out. An abort removes marks whatever blocks.
    let binding =
        |kind| kind != BlockerKind::Running && (!policy.selection.abort || kind == BlockerKind::LaterRelease);
    let blockers = plan.blockers.iter().filter(|blocker| binding(blocker.kind));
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
        changed: false,
        records_events: true,
    };
    let Some(lock) = lock else { return run.roll_and_tidy().await };
    let mut summary =
        tokio::select! { biased; never = lock.keep() => never, summary = run.roll_and_tidy() => summary };
    let record = match summary.outcome {
        Outcome::Done => plan.record_when_done(),
        _ if policy.selection.abort => None,
        _ if run.changed => plan.record.to_annotation(),
        _ => plan.lease.as_ref().and_then(|lease| lease.record.clone()),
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
    let expired = || {
        Halt::Failed(format!(
            "the roll did not finish within --timeout {}",
            duration::show(timeout.unwrap_or_default())
        ))
    };
    if timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
        return Err(expired());
    }
    tokio::select! {
        biased;
        () = operator.stopped() => Err(Halt::Stopped),
        () = sleep_until(began + timeout.unwrap_or_default()), if timeout.is_some() => Err(expired()),
        value = work => Ok(value),
    }
}

impl<W: World, O: Operator> Run<'_, W, O> {
    async fn roll_and_tidy(&mut self) -> Summary {
        let (plan, total) = (self.plan, self.plan.to_replace());
        self.operator.emit(Event::Started { cluster: plan.cluster.clone(), instances: total });
        let ended = self.roll().await;
        self.spans.abandon();
        self.waits.update(&[], Instant::now());
        let (mut outcome, mut error) = match ended {
            Ok(()) => (Outcome::Done, None),
            Err(Halt::Failed(why)) => (Outcome::Failed, Some(why)),
            Err(Halt::Unhealthy(why)) => (Outcome::Failed, Some(why + &self.diagnose().await)),
            Err(Halt::Stopped) => (Outcome::Stopped, None),
            Err(Halt::HandedOver) => (Outcome::HandedOver, None),
        };
        let notes = if let Some(holder) = self.lock.and_then(Lock::lost_to) {
            (outcome, error) = (Outcome::Failed, Some(format!("the lock was lost: {holder}")));
            vec!["Marks were left as they are, for the lock's new holder.".into()]
        } else if outcome == Outcome::HandedOver {
            vec!["This pod's node stays cordoned; the Job's next pod goes on from there.".into()]
        } else {
            let tidied = self.tidy(error.as_deref()).await;
            if outcome == Outcome::Done && !tidied.complete {
                (outcome, error) = (Outcome::Failed, Some("the roll left something behind".into()));
            }
            tidied.notes
        };
        let replaced = self.memory.ended.len() + self.memory.vanished.len();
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

    fn warn(&self, message: String) {
        self.operator.emit(Event::Warning { message });
    }
}
