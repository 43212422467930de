//! Restores the saved originals for `migrate --rollback`.
//!
//! It takes the roll's lock, so that it does not change manifests under a run that is about to boot a node
//! with them. A rollback is also the way out when etcd has taken the API down, so if the lock cannot be
//! reached it goes on with the state store alone.

use std::time::Duration;

use kops_cli::Error;
use kops_model::{Fault, FaultKind, GroupName};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::{
    cluster::Cluster,
    interrupt::{Interrupt, Interrupts},
    roll::{self, Event, HeldLock, Lock, LockError, Policy},
    saved::ManifestRecord,
    side_effects::SideEffects,
};

/// How long logging in and finding an address that answers may take.
const CONNECT_TIMEOUT: Duration = Duration::from_mins(1);
/// How long each of the two first reads of the Lease may take. It outlasts the read's own timeout, after
/// which the client looks for another API server.
const LEASE_READ_TIMEOUT: Duration = Duration::from_secs(8);
/// Long enough to take the lock over from a run that has died.
const LOCK_TIMEOUT: Duration = Duration::from_secs(45);

/// What a rollback found in the store for one manifest, or did with it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum RollbackStatus {
    /// The store has the original already.
    Original,
    /// The store has what the migration wrote, and `--yes` would restore the original.
    Migrated,
    Restored,
    /// kOps or someone else has changed it since the migration, so it must not be overwritten.
    Rewritten,
    /// It could not be read or written.
    Failed,
}

#[derive(Serialize)]
pub(super) struct Entry {
    pub(super) group: GroupName,
    pub(super) url: String,
    pub(super) state: RollbackStatus,
    #[serde(skip)]
    pub(super) saved: ManifestRecord,
}

/// The state of every manifest that has a saved original.
#[derive(Serialize)]
pub(super) struct Rollback {
    pub(super) manifests: Vec<Entry>,
    #[serde(skip)]
    pub(super) errors: Vec<String>,
}

/// What a rollback works with.
pub(super) struct RollbackRunner<'a, C> {
    pub(super) cluster: &'a C,
    pub(super) policy: &'a Policy,
    pub(super) interrupts: &'a Interrupts,
    pub(super) side_effects: &'a SideEffects,
    /// Shows warnings, and the wait for the lock.
    pub(super) emit: &'a dyn Fn(Event),
}

impl<C: Cluster> RollbackRunner<'_, C> {
    /// In an outage every manifest that can be restored helps, so one that cannot be read stops no other.
    pub(super) async fn read(&self) -> Result<Rollback, Error> {
        let mut rollback = Rollback { manifests: Vec::new(), errors: Vec::new() };
        for read in self.cluster.read_saved().await? {
            let saved = match read {
                Ok(saved) => saved,
                Err(fault) => {
                    rollback.errors.push(fault.to_string());
                    continue;
                }
            };
            let state = self.read_state(&saved).await.unwrap_or_else(|fault| {
                rollback.errors.push(fault.to_string());
                RollbackStatus::Failed
            });
            rollback.manifests.push(Entry {
                group: saved.group.clone(),
                url: saved.url.clone(),
                state,
                saved,
            });
        }
        Ok(rollback)
    }

    async fn read_state(&self, saved: &ManifestRecord) -> Result<RollbackStatus, Fault> {
        match self.cluster.read_manifest(&saved.url).await? {
            Some(bytes) if bytes == saved.original.as_bytes() => return Ok(RollbackStatus::Original),
            Some(bytes) if bytes == saved.migrated.as_bytes() => {}
            _ => return Ok(RollbackStatus::Rewritten),
        }
        if let Ok(Some(acl)) = self.cluster.unreadable_acl(&saved.url).await {
            let why = acl.fault;
            self.warn(format!("{why}; it gets the bucket's default unless KOPS_STATE_S3_ACL is set"));
        }
        Ok(RollbackStatus::Migrated)
    }

    /// Restores every migrated manifest, and returns the interrupt that ended that early, if one did.
    /// Fails if a live run holds the lock.
    pub(super) async fn restore(&self, rollback: &mut Rollback) -> Result<Option<Interrupt>, Error> {
        if !rollback.manifests.iter().any(|entry| entry.state == RollbackStatus::Migrated) {
            return Ok(None);
        }
        let Self { cluster, policy, interrupts, side_effects, emit } = *self;
        let reachable = check_lock_is_reachable(cluster.connect(), async || cluster.lease().await.map(drop));
        let why_no_lock =
            match side_effects.run_interruptible(interrupts, async { Ok(reachable.await) }).await? {
                Ok(()) => {
                    let give_up = interrupts.race(sleep(LOCK_TIMEOUT));
                    let write =
                        async |lock: &HeldLock| self.write_originals(rollback, Lock::Held(lock)).await;
                    match roll::with_lock(cluster, policy, emit, give_up, write).await {
                        Ok(interrupt) => return Ok(interrupt),
                        Err(LockError::GaveUp(Err(interrupt))) => return Ok(Some(interrupt)),
                        Err(LockError::GaveUp(Ok(()))) => "it could not be taken in time".into(),
                        Err(LockError::Fault(fault)) if fault.kind == FaultKind::Conflict => {
                            return Err(side_effects.refusal(format!("{fault}; stop that run first")));
                        }
                        Err(LockError::Fault(fault)) => fault.to_string(),
                    }
                }
                Err(why) => why,
            };
        self.warn(format!("going on without the roll's lock: {why_no_lock}"));
        Ok(self.write_originals(rollback, Lock::Unreachable).await)
    }

    async fn write_originals(&self, rollback: &mut Rollback, lock: Lock<'_, '_>) -> Option<Interrupt> {
        let Rollback { manifests, errors } = rollback;
        for entry in manifests.iter_mut().filter(|entry| entry.state == RollbackStatus::Migrated) {
            if let Some(interrupt) = self.interrupts.current() {
                return Some(interrupt);
            }
            let restore = self.cluster.restore_original(&entry.saved, self.side_effects.permit_write());
            match self.interrupts.race(roll::write_under(lock, restore)).await {
                Ok(Ok(())) => entry.state = RollbackStatus::Restored,
                Ok(Err(fault)) if fault.kind == FaultKind::Conflict => {
                    entry.state = RollbackStatus::Rewritten
                }
                Ok(Err(fault)) => {
                    errors.push(fault.to_string());
                    entry.state = RollbackStatus::Failed;
                }
                Err(interrupt) => {
                    errors.push(format!("the write of {} may or may not have been applied", entry.url));
                    entry.state = RollbackStatus::Failed;
                    return Some(interrupt);
                }
            }
        }
        None
    }

    fn warn(&self, message: String) {
        (self.emit)(Event::Warning { message });
    }
}

/// Fails with the reason if the Lease cannot be read. A slow login or one lost answer must not count as
/// an outage, since the rollback would then write beside a live run.
async fn check_lock_is_reachable(
    connect: impl Future<Output = Result<(), Fault>>,
    read_lease: impl AsyncFn() -> Result<(), Fault>,
) -> Result<(), String> {
    let no_answer = |_| "the Kubernetes API did not answer".to_owned();
    timeout(CONNECT_TIMEOUT, connect).await.map_err(no_answer)?.map_err(|fault| fault.to_string())?;
    if let Ok(Ok(())) = timeout(LEASE_READ_TIMEOUT, read_lease()).await {
        return Ok(());
    }
    timeout(LEASE_READ_TIMEOUT, read_lease()).await.map_err(no_answer)?.map_err(|fault| fault.to_string())
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::pending};

    use super::*;

    /// Whether the lock is reached after a login of this length, when this many reads get no answer.
    async fn reaches_lock(login: Duration, lost_reads: u32) -> bool {
        let reads = Cell::new(0);
        let connect = async {
            sleep(login).await;
            Ok(())
        };
        let read =
            async || if reads.replace(reads.get() + 1) < lost_reads { pending().await } else { Ok(()) };
        check_lock_is_reachable(connect, read).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_login_and_one_lost_answer_are_no_outage() {
        assert!(reaches_lock(Duration::from_secs(40), 1).await);
        assert!(!reaches_lock(Duration::ZERO, 2).await);
        assert!(!reaches_lock(Duration::from_hours(1), 0).await);
    }
}
