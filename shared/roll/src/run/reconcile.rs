//! The loop of a run: read, decide, act, and wait.
//!
//! While it waits, the loop reads from caches. When those suggest an action that cannot be undone, it reads
//! everything afresh and decides again, and only that second decision is carried out.

use std::{collections::VecDeque, rc::Rc, time::Duration};

use kops_model::{Fault, FaultKind, GroupName, snapshot::Snapshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::{EarlyExit, Run, execute::ActionError, overdue};
use crate::{
    blocker::Kind,
    clients::{Cluster, Leases},
    decide::{Action, decide, reregistrations},
    frontend::Frontend,
    observe::Freshness,
    wait::{Wait, WaitKind},
};

/// How long a consistent reading may be acted on, counted from when it began.
const MAX_READING_AGE: Duration = Duration::from_secs(3);
/// The pause after the cache has turned out to be behind. Without it, a cache that stays behind would
/// cause one consistent read after another.
const STALE_CACHE_PAUSE: Duration = Duration::from_millis(500);
/// The least and the most time between two readings while the roll waits.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(50);
const MAX_READ_INTERVAL: Duration = Duration::from_secs(2);
/// A reading looks at every pod, and in a large cluster some pod changes all the time. So the least time grows
/// with their number, which keeps a waiting roll at a few percent of a core.
const READ_INTERVAL_PER_POD: Duration = Duration::from_micros(30);

/// How the loop reads next, and why.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// From the caches, until they suggest something that needs a consistent reading.
    Watching,
    /// Consistently, since the caches have just suggested such a thing.
    Confirming,
    /// Consistently for another reason: at the start, after a failed write, or because the last such
    /// reading has grown too old.
    Refreshing,
}

impl Mode {
    fn freshness(self) -> Freshness {
        match self {
            Self::Watching => Freshness::Cached,
            Self::Confirming | Self::Refreshing => Freshness::Consistent,
        }
    }
}

/// How one pass of the loop ended.
enum Pass {
    Done,
    /// The next step needs a consistent reading, and this one is not, or is too old by now.
    NeedsConsistentRead,
    /// It changed something, so the next reading follows at once.
    Acted,
    Waiting(Vec<Wait>),
    /// A write for this group failed, or with `None` a read did.
    Failed(Option<GroupName>, Fault),
}

/// How long the last few consistent reads took.
///
/// In a large cluster or over a slow link, no such read ends within [`MAX_READING_AGE`]. So a reading may be
/// older than that by as much as the quickest of these took. A read that was slow by chance is made again.
#[derive(Default)]
struct ReadTimes(VecDeque<Duration>);

impl ReadTimes {
    /// Records a read that began at `began` and has just ended. Returns until when it may be acted on.
    fn record(&mut self, began: Instant) -> Instant {
        let usual = self.0.iter().min().copied().unwrap_or_default();
        self.0.push_front(began.elapsed());
        self.0.truncate(3);
        began + usual.min(began.elapsed()) + MAX_READING_AGE
    }
}

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    pub(super) async fn reconcile(&mut self) -> Result<(), EarlyExit> {
        // Only an abort comes this far with such a blocker. It skips the loop, and goes on to the cleanup.
        if let Some(blocker) = self.plan.blockers().iter().find(|blocker| blocker.kind != Kind::Running) {
            return Err(EarlyExit::Failed(format!(
                "the detached instances cannot be drained: {}",
                blocker.message
            )));
        }
        let (mut mode, mut read_times, mut failures_in_a_row) = (Mode::Refreshing, ReadTimes::default(), 0);
        loop {
            let pass = self.read_and_act(mode.freshness(), &mut read_times).await?;
            match pass {
                Pass::Failed(..) => failures_in_a_row += 1,
                // A cached reading succeeds without a request, so it does not show that the failures are over.
                Pass::Acted | Pass::NeedsConsistentRead if mode == Mode::Watching => {}
                _ => failures_in_a_row = 0,
            }
            mode = match pass {
                Pass::Done => return Ok(()),
                Pass::NeedsConsistentRead if mode == Mode::Watching => Mode::Confirming,
                Pass::NeedsConsistentRead => Mode::Refreshing,
                Pass::Acted => Mode::Watching,
                Pass::Waiting(waits) => {
                    if mode == Mode::Confirming && !self.plan.policy.cloud_only {
                        // The consistent reading did not bear out what the cache suggested.
                        self.clients.kube.resync();
                        self.interruptible(sleep(STALE_CACHE_PAUSE)).await?;
                    }
                    self.wait_for_change(&waits).await?;
                    Mode::Watching
                }
                Pass::Failed(group, fault) => {
                    // A write that failed may have been applied, which only a consistent reading would show.
                    let next = if group.is_none() && mode == Mode::Watching {
                        Mode::Watching
                    } else {
                        Mode::Refreshing
                    };
                    self.back_off(group, &fault, failures_in_a_row).await?;
                    next
                }
            };
        }
    }

    async fn read_and_act(
        &mut self,
        freshness: Freshness,
        read_times: &mut ReadTimes,
    ) -> Result<Pass, EarlyExit> {
        let (frontend, began) = (self.frontend, Instant::now());
        let read =
            self.reader.read(self.clients, self.plan, &self.state, freshness, || frontend.wall_clock());
        let snapshot = match super::interruptible(frontend, self.plan, self.began, read).await? {
            Ok(snapshot) => Rc::new(snapshot),
            Err(fault) => {
                self.state.record_failed_read();
                self.timers.pause();
                return match self.refill_control_plane_without_api().await {
                    Ok(()) => Ok(Pass::Failed(None, fault)),
                    Err(ActionError::Fault(refill_fault)) => Ok(Pass::Failed(None, refill_fault)),
                    Err(ActionError::Exit(exit)) => Err(exit),
                };
            }
        };
        self.timers.record_success(None);
        self.last_reading = Some(Rc::clone(&snapshot));
        self.dry_run_evictions(&snapshot, freshness).await;
        let fresh_until = (freshness == Freshness::Consistent).then(|| read_times.record(began));

        let read_at = Instant::now();
        self.state.balancers.unreadable.clone_from(&self.reader.unreadable_balancers);
        for event in self.state.observe(&snapshot, freshness, self.plan, read_at) {
            self.spans.observe(&event);
            frontend.emit(event);
        }
        self.act_on(&snapshot, read_at, fresh_until).await
    }

    /// Takes every action that `snapshot` allows. After each, it decides again on the same snapshot, since
    /// the state records what the action changed. `fresh_until` is set for a consistent reading.
    async fn act_on(
        &mut self,
        snapshot: &Snapshot,
        read_at: Instant,
        fresh_until: Option<Instant>,
    ) -> Result<Pass, EarlyExit> {
        let is_fresh = || fresh_until.is_some_and(|until| Instant::now() < until);
        self.steer();
        if self.state.is_paused {
            self.timers.pause();
        } else {
            self.check_soaks_are_steady()?;
        }
        let mut decision = decide(self.context(snapshot, read_at));
        self.publish_waits(&decision.waits);
        for event in self.timers.update(&decision.waits, read_at) {
            self.frontend.emit(event);
        }
        if let Some(wait) = self.overdue(&decision.waits) {
            // A cache that is behind must not fail the roll.
            if !is_fresh() {
                return Ok(Pass::NeedsConsistentRead);
            }
            self.time_out(wait)?;
            return Ok(Pass::Acted);
        }
        for again in reregistrations(self.context(snapshot, read_at)) {
            if let Err(fault) = self.register_again(&again).await {
                return Ok(Pass::Failed(Some(again.subject.group), fault));
            }
        }
        let mut has_acted = false;
        loop {
            if (!decision.actions.is_empty() || self.state.new_nodes.failure().is_some())
                && let Err(fault) = self.save_record(snapshot).await
            {
                return Ok(Pass::Failed(
                    decision.actions.first().map(|action| action.group().clone()),
                    fault,
                ));
            }
            if self.steer() {
                // The request came while we were deciding or saving, and may forbid what was decided.
                return Ok(Pass::Acted);
            }
            let actions = next_batch(decision.actions);
            match actions.first() {
                Some(action) if action.needs_consistent_read() && !is_fresh() => {
                    return Ok(Pass::NeedsConsistentRead);
                }
                Some(_) => {}
                None if has_acted => return Ok(Pass::Acted),
                None if !decision.waits.is_empty() => return Ok(Pass::Waiting(decision.waits)),
                None if fresh_until.is_some() => return Ok(Pass::Done),
                None => return Ok(Pass::NeedsConsistentRead),
            }
            for action in &actions {
                self.check_for_stop().await?;
                match self.execute(snapshot, action).await {
                    Ok(()) => self.timers.record_success(Some(action.group())),
                    Err(ActionError::Fault(fault)) => {
                        return Ok(Pass::Failed(Some(action.group().clone()), fault));
                    }
                    Err(ActionError::Exit(exit)) => return Err(exit),
                }
            }
            has_acted = true;
            // A group's load balancers and warm pool are read only once it has begun, so read again first.
            let began_group = actions.iter().any(|action| matches!(action, Action::BeginGroup(_)));
            if began_group || read_at.elapsed() >= MAX_READING_AGE {
                return Ok(Pass::Acted);
            }
            self.steer();
            decision = decide(self.context(snapshot, Instant::now()));
        }
    }

    async fn check_for_stop(&self) -> Result<(), EarlyExit> {
        if let Some(holder) = self.lock_lost_to() {
            return Err(EarlyExit::Failed(holder));
        }
        self.interruptible(async {}).await
    }

    /// Sleeps until the watch cache changes, a poll is due, or a timer ends.
    async fn wait_for_change(&mut self, waits: &[Wait]) -> Result<(), EarlyExit> {
        self.check_for_stop().await?;
        self.reader.set_pace(waits, self.plan);
        let now = Instant::now();
        let latest = (now + MAX_READ_INTERVAL).min(self.reader.next_poll(now));
        let wake_at = self.state.next_timer(self.plan, now).map_or(latest, |timer| timer.min(latest));
        let pods =
            self.last_reading.as_ref().and_then(|it| it.kube.as_ref()).map_or(0, |kube| kube.pods.len());
        let pause = READ_INTERVAL_PER_POD.mul_f64(pods as f64).clamp(MIN_READ_INTERVAL, MAX_READ_INTERVAL);
        let change = async {
            sleep(pause).await;
            tokio::select! {
                biased;
                () = sleep_until(wake_at) => {}
                () = self.clients.kube.changed(), if !self.plan.policy.cloud_only => {}
            }
        };
        self.interruptible(change).await
    }

    /// Pauses after a failed request, or ends the run if the fault is a lasting one or has gone on too long.
    async fn back_off(
        &mut self,
        group: Option<GroupName>,
        fault: &Fault,
        failures: u32,
    ) -> Result<(), EarlyExit> {
        // A request that met expired credentials has them renewed for the next one.
        let is_renewable = fault.kind == FaultKind::Credentials && failures <= 2;
        if !fault.may_pass() && !is_renewable {
            return Err(EarlyExit::Failed(fault.to_string()));
        }
        self.check_for_stop().await?;
        let message = format!("requests to succeed again ({fault})");
        let (now, limit) = (Instant::now(), self.plan.policy.outage_timeout());
        let failing_for = self.timers.record_failure(group.clone(), now);
        let wait = Wait { group, instance: None, kind: WaitKind::Outage, message, limit: Some(limit) };
        self.publish_waits(std::slice::from_ref(&wait));
        if failing_for > limit && !self.state.is_paused {
            return Err(EarlyExit::Unhealthy(overdue::describe(&wait)));
        }
        for event in self.timers.report(&[wait], now) {
            self.frontend.emit(event);
        }
        self.interruptible(sleep(Duration::from_millis(125 << failures.min(5)))).await
    }
}

/// The actions to take before deciding again: those that need no consistent read, or else one that does.
fn next_batch(actions: Vec<Action>) -> Vec<Action> {
    let (mut disruptive, mut batch): (Vec<_>, Vec<_>) =
        actions.into_iter().partition(Action::needs_consistent_read);
    // Where replicas are to leave one at a time, one drain's evictions may hold back another's.
    if let Some(first) = batch.iter().position(|action| matches!(action, Action::Evict(..))) {
        batch.truncate(first + 1);
    }
    disruptive.truncate(1);
    if batch.is_empty() { disruptive } else { batch }
}
