//! Holds the lock across several rolls, and the work between them.
//!
//! A roll of the series has a [`Stage`](crate::steering::Stage) and the same holder's name, so it takes the
//! lock at once. If it completes, it leaves the lock held. Otherwise it releases the lock as any roll does.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{NotStarted, admit, progress, steer};
use crate::{
    clients::{Clients, Cluster, Leases},
    event::{Event, Outcome, Summary},
    frontend::Frontend,
    lock::{Lock, LockError},
    plan::Plan,
    report::{DetailedEvent, Report},
    steering::{Ask, Progress},
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// The lock of a command that makes several rolls. With `--cloudonly` there is none, and this does nothing.
pub struct Series<'a, K, F> {
    frontend: &'a F,
    plan: &'a Plan,
    lock: Option<Lock<'a, K, F>>,
}

impl<'a, K: Cluster + Leases, F: Frontend> Series<'a, K, F> {
    /// Checks the blockers of `plan`, which foresees all the rolls, and our rights. Then takes the lock.
    pub async fn begin(
        clients: Clients<'a, K>,
        frontend: &'a F,
        plan: &'a Plan,
        began: Instant,
    ) -> Result<Self, Summary> {
        let lock = Lock::new(clients.kube, frontend, &plan.policy.holder);
        let series = Self { frontend, plan, lock: if plan.policy.cloud_only { None } else { Some(lock) } };
        series.publish(None);
        match admit(clients, frontend, plan, series.lock.as_ref(), began).await {
            Ok(()) => Ok(series),
            Err(NotStarted { outcome, error }) => Err(Summary::untouched(outcome, error, plan.to_replace())),
        }
    }

    /// Returns once the lock is surely ours and no pause holds. Otherwise it returns how the series must end,
    /// and why. `next` completes the sentence "waiting for …" in `status`, from now on.
    pub async fn check_may_go_on(&self, next: &str) -> Result<(), (Outcome, String)> {
        let Some(lock) = &self.lock else { return Ok(()) };
        self.publish(Some(next));
        let (mut last_renewal, mut is_paused) = (Instant::now(), false);
        loop {
            match lock.renew().await {
                Ok(()) => last_renewal = Instant::now(),
                Err(LockError::Held(holder)) => {
                    return Err((Outcome::Failed, format!("the lock was lost: {holder}")));
                }
                Err(LockError::Fault(fault))
                    if fault.may_pass() && last_renewal.elapsed() < self.plan.policy.outage_timeout() =>
                {
                    sleep(POLL_INTERVAL).await;
                    continue;
                }
                Err(LockError::Fault(fault)) => return Err((Outcome::Failed, fault.to_string())),
            }
            let Some(request) = lock.request() else { break };
            match request.ask {
                Ask::Pause if is_paused => {}
                Ask::Pause => self.frontend.emit_detailed(DetailedEvent::Paused { by: request.by }),
                Ask::Interrupt => {
                    return Err((
                        Outcome::Failed,
                        format!("{} has ended the roll, to take it back", request.by),
                    ));
                }
                _ => return Err((Outcome::Stopped, format!("{} has asked for a stop", request.by))),
            }
            is_paused = true;
            sleep(POLL_INTERVAL).await;
        }
        if is_paused {
            self.frontend.emit_detailed(DetailedEvent::Resumed);
        }
        Ok(())
    }

    /// Keeps the lock while `work` runs. That must not be a roll, which renews the lock by itself.
    pub async fn hold_during<T>(&self, work: impl Future<Output = T>) -> T {
        let Some(lock) = &self.lock else { return work.await };
        tokio::select! { biased; never = lock.keep_renewing() => never, value = work => value }
    }

    /// Releases the lock, unless a roll has done so, and leaves in it how the series ended.
    pub async fn end(self, report: &Report) {
        let Some(lock) = &self.lock else { return };
        lock.set_progress(progress::at_end(self.plan, report, None, self.frontend.wall_clock()));
        let is_complete = report.summary.outcome == Outcome::Done && !report.is_partial;
        if let Err(fault) = lock.release_only(&|it| steer::request_at_end(self.plan, is_complete, it)).await {
            let message = format!("the lock was not released, so the next run waits 30s for it: {fault}");
            self.frontend.emit(Event::Warning { message });
        }
    }

    fn publish(&self, waiting_for: Option<&str>) {
        let Some(lock) = &self.lock else { return };
        let waiting_for = Vec::from_iter(waiting_for.map(progress::first_line));
        lock.set_progress(progress::at_start(self.plan).map(|start| Progress {
            total: 0,
            waiting_for,
            ..start
        }));
    }
}
