//! Stands in for the roll, which has a simulator of its own. It keeps the roll's promises to its hooks,
//! and takes the real lock.

use std::time::Duration;

use kops_model::{FaultKind, GroupName, InstanceId};
use tokio::time::{Instant, sleep};

use super::{
    client::{Client, Request},
    log::log,
    world::World,
};
use crate::migrate::{
    interrupt::{self, Interrupt, Interrupts},
    roll::{
        self, Event, HeldLock, InstanceEvent, Lock, LockError, Outcome, Policy, Purpose, RollHooks,
        RollRequest, Roller, Summary,
    },
};

const SECOND: Duration = Duration::from_secs(1);

pub(super) struct SimulatedRoller<'a> {
    pub(super) client: &'a Client<'a>,
    pub(super) interrupts: &'a Interrupts,
    pub(super) policy: &'a Policy,
}

impl Roller for SimulatedRoller<'_> {
    fn policy(&self) -> &Policy {
        self.policy
    }

    async fn roll(&self, request: &RollRequest, hooks: &impl RollHooks) -> Summary {
        let ended = |outcome, why: String| Summary::untouched(outcome, Some(why), 0);
        let replace =
            async |lock: Lock<'_, '_>| self.interrupts.race(self.replace_all(request, hooks, lock)).await;
        let result = if request.purpose == (Purpose::Revert { cloud_only: true }) {
            Ok(replace(Lock::Unreachable).await)
        } else if !self.client.world().api_answers() {
            return ended(Outcome::Error, "the API is down".into());
        } else {
            let under_lock = async |lock: &HeldLock| replace(Lock::Held(lock)).await;
            roll::with_lock(self.client, self.policy, drop, self.interrupts.wait(), under_lock).await
        };
        match result {
            Ok(Ok(Ok(()))) => Summary::untouched(Outcome::Done, None, 0),
            Ok(Ok(Err(why))) => ended(Outcome::Failed, why),
            Ok(Err(interrupt)) | Err(LockError::GaveUp(interrupt)) => match interrupt {
                Interrupt::Stopped => Summary::untouched(Outcome::Stopped, None, 0),
                Interrupt::TimedOut(_) => ended(Outcome::Failed, interrupt::describe(interrupt)),
            },
            Err(LockError::Fault(fault)) if fault.kind == FaultKind::Conflict => {
                ended(Outcome::Refused, fault.to_string())
            }
            Err(LockError::Fault(fault)) => ended(Outcome::Error, fault.to_string()),
        }
    }

    fn emit(&self, event: Event) {
        log(format!("{event:?}"));
    }
}

impl SimulatedRoller<'_> {
    async fn replace_all(
        &self,
        request: &RollRequest,
        hooks: &impl RollHooks,
        lock: Lock<'_, '_>,
    ) -> Result<(), String> {
        for group in &request.groups {
            let member = self.client.world().index_of(group);
            let id = self.client.world().members[member].machine.id.clone();
            let terminated = request.instances.contains(&id)
                && self.remove_instance(request.purpose, group, &id, hooks, lock).await?;
            if matches!(lock, Lock::Unreachable) {
                continue;
            }
            if request.instances.contains(&id) && !terminated {
                hooks.on_instance(&id, InstanceEvent::Vanished);
            }
            self.wait_until(lock, |world| world.members[member].serves()).await?;
            if terminated && request.purpose == Purpose::Migrate {
                hooks.after_replace(group).await?;
            }
        }
        Ok(())
    }

    /// Says whether the instance was terminated. If not, it went away by itself.
    async fn remove_instance(
        &self,
        purpose: Purpose,
        group: &GroupName,
        id: &InstanceId,
        hooks: &impl RollHooks,
        lock: Lock<'_, '_>,
    ) -> Result<bool, String> {
        let member = self.client.world().index_of(group);
        let others_serve = |world: &World| world.members.iter().all(|it| it.group == *group || it.serves());
        let is_gone = || self.client.world().members[member].machine.id != *id;
        if matches!(lock, Lock::Held(_)) {
            self.wait_until(lock, others_serve).await?;
            if is_gone() {
                return Ok(false);
            }
            if purpose == Purpose::Migrate {
                tokio::select! {
                    biased;
                    () = lock_lapses(lock) => return Err("the lock could not be kept".into()),
                    result = hooks.before_drain(group) => result?,
                }
            }
            sleep(5 * SECOND).await;
            self.client.request(Request::Drain, |_, _| Ok(())).await.map_err(|fault| fault.to_string())?;
            hooks.on_instance(id, InstanceEvent::Drained);
            self.wait_until(lock, others_serve).await?;
            if is_gone() {
                return Ok(false);
            }
        }
        let request = if purpose == Purpose::Migrate { Request::Terminate } else { Request::TerminateAgain };
        roll::write_under(lock, self.client.terminate(request, id)).await.map_err(|it| it.to_string())?;
        hooks.on_instance(id, InstanceEvent::Terminated);
        Ok(true)
    }

    /// Waits until the API shows that `condition` holds, and the lock is being renewed.
    async fn wait_until(&self, lock: Lock<'_, '_>, condition: impl Fn(&World) -> bool) -> Result<(), String> {
        let began = Instant::now();
        while began.elapsed() < self.policy.validation_timeout {
            let api_answers = self.client.world().api_answers();
            if is_held(lock).await && api_answers && condition(&self.client.world()) {
                return Ok(());
            }
            sleep(SECOND).await;
        }
        Err("a wait for health ran out".into())
    }
}

async fn is_held(lock: Lock<'_, '_>) -> bool {
    roll::write_under(lock, async { Ok(()) }).await.is_ok()
}

async fn lock_lapses(lock: Lock<'_, '_>) {
    while is_held(lock).await {
        sleep(SECOND).await;
    }
}
