//! The loop of a run: look, decide, act, and wait within the deadlines.

use std::{collections::VecDeque, rc::Rc, time::Duration};

use kops_model::{Fault, FaultKind, GroupName, Snapshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Halt, Run, interruptible, overdue};
use crate::{
    blocker::Kind,
    decide::{self, Step, Wait, WaitKind},
    lock::Lock,
    world::{Operator, World},
};

/// How long a consistent reading may be acted on, counted from when it began.
const PROOF_LASTS: Duration = Duration::from_secs(3);
/// The pause that keeps a lagging cache from causing a flood of proofs.
const DISAGREEMENT: Duration = Duration::from_millis(500);
/// The least and the most time between two looks while waiting.
const BREATH: Duration = Duration::from_millis(50);
const DOZE: Duration = Duration::from_secs(2);

/// How long the last few proofs took. In a large cluster or over a slow link, no proof is over within
/// [`PROOF_LASTS`]. So a proof may be older by as much as the quickest of these took. One that was held
/// up by chance is made again.
#[derive(Default)]
struct ProofTimes(VecDeque<Duration>);

impl ProofTimes {
    /// Notes a proof that began at `began` and has just ended, and returns until when it may be acted on.
    fn good_until(&mut self, began: Instant) -> Instant {
        let usual = self.0.iter().min().copied().unwrap_or_default();
        self.0.push_front(began.elapsed());
        self.0.truncate(3);
        began + usual.min(began.elapsed()) + PROOF_LASTS
    }
}

/// What to do after a look has been acted on.
enum Then {
    Done,
    Prove,
    Glance,
    Wait(Vec<Wait>),
    Retry(Option<GroupName>, Fault),
}

impl<W: World, O: Operator> Run<'_, W, O> {
    pub(super) async fn roll(&mut self) -> Result<(), Halt> {
        let (world, operator, plan) = (self.world, self.operator, self.plan);
        if let Some(blocker) = plan.blockers().iter().find(|blocker| blocker.kind != Kind::Running) {
            return Err(Halt::Failed(format!(
                "the detached instances cannot be drained: {}",
                blocker.message
            )));
        }
        let (mut proof, mut promised, mut failures) = (true, false, 0);
        let mut proof_times = ProofTimes::default();
        loop {
            let began = Instant::now();
            let look = self.observer.look(world, plan, &self.memory, proof, || operator.wall_clock());
            let then = match interruptible(operator, plan, self.began, look).await? {
                Ok(snapshot) => {
                    self.waits.recovered(None);
                    let snapshot = Rc::clone(self.last_reading.insert(Rc::new(snapshot)));
                    self.try_evictions(&snapshot, proof).await;
                    let proven_until = proof.then(|| proof_times.good_until(began));
                    let then = self.act_on(&snapshot, proven_until).await?;
                    if promised && matches!(then, Then::Wait(_)) && !plan.policy.cloud_only {
                        // The cache promised a step that the proof did not bear out.
                        world.resync();
                        interruptible(operator, plan, self.began, sleep(DISAGREEMENT)).await?;
                    }
                    then
                }
                Err(fault) => {
                    self.memory.lose_sight();
                    self.waits.pause();
                    Then::Retry(None, fault)
                }
            };
            failures = if matches!(then, Then::Retry(..)) {
                failures + 1
            } else if proof {
                0
            } else {
                failures
            };
            promised = !proof && matches!(then, Then::Prove);
            match then {
                Then::Done => return Ok(()),
                Then::Prove => proof = true,
                Then::Glance => proof = false,
                Then::Wait(waits) => {
                    (proof, failures) = (false, 0);
                    self.wait(&waits).await?;
                }
                Then::Retry(group, fault) => {
                    // A write that failed may have been applied, which only a proof would show.
                    proof |= group.is_some();
                    self.back_off(group, &fault, failures).await?;
                }
            }
        }
    }

    /// Takes every step that `snapshot` justifies. The memory makes up for what the steps change.
    /// `proven_until` is set for a proof.
    async fn act_on(&mut self, snapshot: &Snapshot, proven_until: Option<Instant>) -> Result<Then, Halt> {
        let (read, proof) = (Instant::now(), proven_until.is_some());
        let is_proven = || proven_until.is_some_and(|until| Instant::now() < until);
        self.memory.denied_balancers.clone_from(&self.observer.denied_balancers);
        for event in self.memory.observe(snapshot, proof, self.plan, read) {
            self.spans.notice(&event);
            self.operator.emit(event);
        }
        let mut next = decide::next(snapshot, &self.memory, self.plan, read);
        self.waits.update(&next.waits, read).into_iter().for_each(|event| self.operator.emit(event));
        if let Some(wait) = self.overdue(&next.waits) {
            if !is_proven() {
                return Ok(Then::Prove);
            }
            self.expire(wait)?;
            return Ok(Then::Glance);
        }
        for again in decide::reregistrations(snapshot, &self.memory, self.plan, read) {
            if let Err(fault) = self.register_again(&again).await {
                return Ok(Then::Retry(Some(again.subject.group), fault));
            }
        }
        let mut acted = false;
        loop {
            if (!next.steps.is_empty() || self.memory.new_nodes.failure().is_some())
                && let Err(fault) = self.save_record(snapshot).await
            {
                return Ok(Then::Retry(next.steps.first().map(|step| step.group().clone()), fault));
            }
            let (grave, mut light): (Vec<_>, Vec<_>) = next.steps.into_iter().partition(Step::needs_proof);
            // One drain's evictions may hold back another's, where replicas are to leave one at a time.
            if let Some(first) = light.iter().position(|step| matches!(step, Step::Evict(..))) {
                light.truncate(first + 1);
            }
            let steps = match grave.into_iter().next() {
                _ if !light.is_empty() => light,
                Some(step) if is_proven() => vec![step],
                Some(_) => return Ok(Then::Prove),
                None if acted => return Ok(Then::Glance),
                None if !next.waits.is_empty() => return Ok(Then::Wait(next.waits)),
                None if proof => return Ok(Then::Done),
                None => return Ok(Then::Prove),
            };
            // Nothing in a group is decided before its load balancers and its warm pool have been read.
            let begins_group = steps.iter().any(|step| matches!(step, Step::Begin(_)));
            for step in steps {
                self.check_for_stop().await?;
                let group = step.group().clone();
                if let Some(fault) = self.act(snapshot, &step).await? {
                    return Ok(Then::Retry(Some(group), fault));
                }
                self.waits.recovered(Some(&group));
                acted = true;
            }
            if begins_group || read.elapsed() >= PROOF_LASTS {
                return Ok(Then::Glance);
            }
            next = decide::next(snapshot, &self.memory, self.plan, Instant::now());
        }
    }

    async fn check_for_stop(&self) -> Result<(), Halt> {
        if let Some(holder) = self.lock.and_then(Lock::lost_to) {
            return Err(Halt::Failed(holder));
        }
        interruptible(self.operator, self.plan, self.began, async {}).await
    }

    async fn wait(&mut self, waits: &[Wait]) -> Result<(), Halt> {
        self.check_for_stop().await?;
        self.observer.attend(waits, self.plan);
        let now = Instant::now();
        let alarm = self.memory.next_alarm(self.plan, now).into_iter().fold(now + DOZE, Instant::min);
        let news = async {
            sleep(BREATH).await;
            tokio::select! {
                biased;
                () = sleep_until(alarm.min(self.observer.next_due(now))) => {}
                () = self.world.changed(), if !self.plan.policy.cloud_only => {}
            }
        };
        interruptible(self.operator, self.plan, self.began, news).await
    }

    async fn back_off(&mut self, group: Option<GroupName>, fault: &Fault, failures: u32) -> Result<(), Halt> {
        // A request that met expired credentials has them renewed for the next one.
        let renewable = fault.kind == FaultKind::Credentials && failures <= 2;
        if !fault.may_pass() && !renewable {
            return Err(Halt::Failed(fault.to_string()));
        }
        self.check_for_stop().await?;
        let message = format!("requests to succeed again ({fault})");
        let (now, limit) = (Instant::now(), self.plan.policy.outage_timeout());
        let failing_for = self.waits.failed(group.clone(), now);
        let wait = Wait { group, instance: None, kind: WaitKind::Outage, message, limit: Some(limit) };
        if failing_for > limit {
            return Err(Halt::Unhealthy(overdue::describe(&wait)));
        }
        self.waits.report(&[wait], now).into_iter().for_each(|event| self.operator.emit(event));
        let pause = Duration::from_millis(125 << failures.min(5));
        interruptible(self.operator, self.plan, self.began, sleep(pause)).await
    }
}
