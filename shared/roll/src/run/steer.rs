//! The loop of a run: look, decide, act, and wait within the deadlines.

use std::time::Duration;

use kops_model::{Fault, FaultKind, GroupName, Snapshot, duration};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Halt, Run, interruptible};
use crate::{
    decide::{self, Step, Wait, WaitKind},
    lock::Lock,
    memory::GivenUp,
    plan::BlockerKind,
    world::{Operator, World},
};

/// How long a consistent reading may be acted on.
const PROOF_LASTS: Duration = Duration::from_secs(3);
/// The pause that keeps a lagging cache from causing a flood of proofs.
const DISAGREEMENT: Duration = Duration::from_millis(500);
/// The least and the most time between two looks while waiting.
const BREATH: Duration = Duration::from_millis(50);
const DOZE: Duration = Duration::from_secs(2);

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
        if let Some(blocker) = plan.blockers.iter().find(|blocker| blocker.kind != BlockerKind::Running) {
            return Err(Halt::Failed(format!(
                "the detached instances cannot be drained: {}",
                blocker.message
            )));
        }
        let (mut proof, mut promised, mut failures) = (true, false, 0);
        loop {
            let look = self.observer.look(world, plan, &self.memory, proof, || operator.wall_clock());
            let then = match interruptible(operator, plan, self.began, look).await? {
                Ok(snapshot) => {
                    self.waits.recovered(None);
                    let then = self.act_on(&snapshot, proof).await?;
                    if promised && matches!(then, Then::Wait(_)) && !plan.policy.cloud_only {
                        // The cache promised a step that the proof did not bear out.
                        world.resync();
                        interruptible(operator, plan, self.began, sleep(DISAGREEMENT)).await?;
                    }
                    then
                }
                Err(fault) => {
                    self.memory.lose_sight();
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
    async fn act_on(&mut self, snapshot: &Snapshot, proof: bool) -> Result<Then, Halt> {
        let read = Instant::now();
        for event in self.memory.observe(snapshot, proof, self.plan, read) {
            self.spans.notice(&event);
            self.operator.emit(event);
        }
        if let Some(lock) = self.lock
            && let Err(fault) = lock.save(self.plan.record.to_annotation()).await
        {
            return Ok(Then::Retry(None, fault));
        }
        let mut acted = false;
        loop {
            let next = decide::next(snapshot, &self.memory, self.plan, Instant::now());
            let (grave, light): (Vec<_>, Vec<_>) = next.steps.into_iter().partition(Step::needs_proof);
            let steps = match grave.into_iter().next() {
                _ if !light.is_empty() => light,
                Some(step) if proof && read.elapsed() < PROOF_LASTS => vec![step],
                Some(_) => return Ok(Then::Prove),
                None if acted => return Ok(Then::Glance),
                None if !next.waits.is_empty() => return Ok(Then::Wait(next.waits)),
                None if proof => return Ok(Then::Done),
                None => return Ok(Then::Prove),
            };
            for step in steps {
                self.check_for_stop().await?;
                let group = step.group().clone();
                if let Some(fault) = self.act(snapshot, &step).await? {
                    return Ok(Then::Retry(Some(group), fault));
                }
                self.waits.recovered(Some(&group));
                acted = true;
            }
            if read.elapsed() >= PROOF_LASTS {
                // Slow steps must not keep the deadlines of the waits beside them from being checked.
                self.keep_deadlines(&next.waits)?;
                return Ok(Then::Glance);
            }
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
        self.keep_deadlines(waits)?;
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
        let limit = Some(self.plan.policy.outage_timeout());
        self.keep_deadlines(&[Wait { group, instance: None, kind: WaitKind::Outage, message, limit }])?;
        let pause = Duration::from_millis(125 << failures.min(5));
        interruptible(self.operator, self.plan, self.began, sleep(pause)).await
    }

    /// Reports new waits, and fails or gives up on one that has run out, as the policy says.
    fn keep_deadlines(&mut self, waits: &[Wait]) -> Result<(), Halt> {
        let (now, policy) = (Instant::now(), &self.plan.policy);
        self.waits.update(waits, now).into_iter().for_each(|event| self.operator.emit(event));
        let Some(wait) = self.waits.overdue(waits, now) else { return Ok(()) };
        let limit = duration::show(wait.limit.unwrap_or_default());
        let place = wait.group.as_ref().map(|group| format!("{group}: ")).unwrap_or_default();
        let why = match &wait.instance {
            Some(id) => format!("{place}the drain of {id} waited {limit} for {}", wait.message),
            None => {
                format!("{place}cluster did not validate within {limit}; still waiting for {}", wait.message)
            }
        };
        match (&wait.instance, wait.kind) {
            (_, WaitKind::Outage | WaitKind::ControlPlane) | (None, WaitKind::LoadBalancer) => {
                return Err(Halt::Unhealthy(why));
            }
            (None, _) if policy.fail_on_validate_error => return Err(Halt::Unhealthy(why)),
            (None, _) => {
                self.memory.workloads.forgive();
                match &wait.group {
                    Some(group) => self.memory.group(group).waived = true,
                    None => self.memory.closing_waived = true,
                }
            }
            (Some(_), kind) if policy.fail_on_drain_error && kind != WaitKind::Volumes => {
                return Err(Halt::Failed(why));
            }
            (Some(id), kind) => {
                let part = match kind {
                    WaitKind::Volumes => GivenUp::Volumes,
                    WaitKind::LoadBalancer => GivenUp::Balancers,
                    _ => GivenUp::Pods,
                };
                self.memory.drains.get_mut(id).map(|drain| drain.given_up.insert(part));
            }
        }
        self.warn(format!("{why}; going on"));
        Ok(())
    }
}
