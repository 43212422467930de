//! The lock that lets one run at a time change a cluster.
//!
//! Kubernetes does not expire a Lease, nor stop a former holder from writing, so both sides keep to a
//! timetable. Neither compares its clock with the other's. A contender takes over once it has seen the
//! Lease unchanged for [`TAKEOVER`]. The holder starts a write only within [`MAX_RENEWAL_AGE`] of its
//! last renewal, and gives that write up [`WRITE_DEADLINE`] after the renewal.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use jiff::Timestamp;
use kops_model::{
    Fault, FaultKind, duration,
    lease::{AnnotatedLease, Lease},
};
use kops_retry::retry;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout_at},
};

use crate::{
    clients::Leases,
    event::Event,
    frontend::Frontend,
    policy::Policy,
    steering::{Ask, Progress, Request},
    wait::WaitKind,
};

pub(crate) const TAKEOVER: Duration = Duration::from_secs(30);
const MAX_RENEWAL_AGE: Duration = Duration::from_secs(15);
/// It is shorter than [`TAKEOVER`], so that a request sent at the last moment has time to arrive.
const WRITE_DEADLINE: Duration = Duration::from_secs(25);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Why the lock is not ours.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LockError {
    #[error("another roll holds the lock: {0}")]
    Held(String),
    #[error(transparent)]
    Fault(#[from] Fault),
}

/// Another holder's Lease, while we wait to see whether it is still being renewed.
struct Watched {
    /// The holder, and its last renewal. The version of the Lease would not do, since a request changes that too.
    renewal: (String, Option<Timestamp>),
    since: Instant,
}

pub(crate) struct Lock<'a, L, F> {
    leases: &'a L,
    frontend: &'a F,
    holder: &'a str,
    /// The Lease as we last wrote it. The mutex keeps a renewal and a save from racing each other.
    lease: Mutex<AnnotatedLease>,
    /// When the last good write was sent. The monotonic clock stands still while a laptop sleeps, and
    /// the wall clock can be set back, so both must agree that it was recent.
    confirmed: Cell<Option<(Instant, Timestamp)>>,
    /// Who has taken the lock from us.
    lost_to: RefCell<Option<String>>,
    /// What each write of the Lease tells of the run. A run without it takes no requests.
    progress: RefCell<Option<Progress>>,
    /// The operator's request, as our last write found it.
    request: watch::Sender<Option<Request>>,
}

/// Says what becomes of a request that is in the Lease when the lock is taken or released.
pub(crate) type RequestFate<'a> = &'a dyn Fn(Request) -> Option<Request>;

fn apply(fate: RequestFate, mut lease: AnnotatedLease) -> AnnotatedLease {
    let request = lease.request.as_deref().map(Request::parse);
    let after = request.clone().and_then(fate);
    if after != request {
        lease.request = after.and_then(|request| request.to_annotation());
    }
    lease
}

/// The lock while [`with_lock`] holds it.
pub struct HeldLock<'a> {
    write_deadline: &'a dyn Fn() -> Result<Instant, Fault>,
}

impl HeldLock<'_> {
    /// Makes one write, but only while the lock is surely ours.
    pub async fn write<T>(&self, request: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        write_before((self.write_deadline)()?, request).await
    }
}

/// Takes the roll's lock, renews it while `work` runs, and releases it. The record of an unfinished roll
/// stays as it is. Fails with a conflict if another run holds the lock.
pub async fn with_lock<T>(
    leases: &impl Leases,
    frontend: &impl Frontend,
    policy: &Policy,
    work: impl AsyncFnOnce(&HeldLock) -> T,
) -> Result<T, Fault> {
    let lock = Lock::new(leases, frontend, &policy.holder);
    lock.acquire(policy.outage_timeout(), &Some).await.map_err(LockError::into_fault)?;
    let held = HeldLock { write_deadline: &|| lock.write_deadline() };
    let value =
        tokio::select! { biased; never = lock.keep_renewing() => never, value = work(&held) => value };
    if let Err(fault) = lock.release_only(&Some).await {
        let message = format!("the lock was not released, so the next run waits 30s for it: {fault}");
        frontend.emit(Event::Warning { message });
    }
    Ok(value)
}

/// Gives up on `request` at `deadline`, also if it is still waiting for credentials or a connection.
pub(crate) async fn write_before<T>(
    deadline: Instant,
    request: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let late = || Fault::new(FaultKind::Transient, "finish a write in time", "it got no answer");
    timeout_at(deadline, request).await.unwrap_or_else(|_| Err(late()))
}

/// The deadline of a write that starts now in a run that holds no lock.
pub(crate) fn unlocked_write_deadline() -> Instant {
    Instant::now() + WRITE_DEADLINE
}

impl LockError {
    fn into_fault(self) -> Fault {
        match self {
            Self::Fault(fault) => fault,
            Self::Held(_) => Fault::new(FaultKind::Conflict, "hold the lock", self.to_string()),
        }
    }
}

impl<'a, L: Leases, F: Frontend> Lock<'a, L, F> {
    pub(crate) fn new(leases: &'a L, frontend: &'a F, holder: &'a str) -> Self {
        let (lease, confirmed, lost_to, progress, request) = Default::default();
        Self { leases, frontend, holder, lease, confirmed, lost_to, progress, request }
    }

    /// Takes the lock, and leaves its record as it is. Fails as soon as another holder shows a sign of
    /// life, or once requests have failed for `outage_timeout`.
    pub(crate) async fn acquire(
        &self,
        outage_timeout: Duration,
        fate: RequestFate<'_>,
    ) -> Result<(), LockError> {
        let mut watched = None;
        let deadline = Instant::now() + TAKEOVER + outage_timeout;
        loop {
            match self.try_acquire(&mut watched, fate).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(LockError::Fault(fault)) if fault.may_pass() && Instant::now() < deadline => {
                    // While the API is away the holder cannot renew either, so that time proves nothing.
                    if let Some(watched) = &mut watched {
                        watched.since = Instant::now();
                    }
                }
                Err(error) => return Err(error),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Returns whether the lock is now ours.
    async fn try_acquire(
        &self,
        watched: &mut Option<Watched>,
        fate: RequestFate<'_>,
    ) -> Result<bool, LockError> {
        let mut annotated = self.leases.annotated_lease().await?.unwrap_or_default();
        let found = annotated.lease.clone();
        if let Some(holder) = &found.holder
            && !holder.is_empty()
            && holder != self.holder
        {
            let limit = TAKEOVER.max(Duration::from_secs(found.seconds.min(600).into()));
            let renewal = (holder.clone(), found.renewed);
            let Some(watched) = watched else {
                let message = format!(
                    "a sign of life from {holder}, which has the lock; without one it is ours in {}",
                    duration::show(limit)
                );
                self.frontend.emit(Event::Waiting {
                    group: None,
                    instance: None,
                    kind: WaitKind::Lock,
                    message,
                });
                *watched = Some(Watched { renewal, since: Instant::now() });
                return Ok(false);
            };
            if watched.renewal != renewal {
                return Err(LockError::Held(holder.clone()));
            }
            if watched.since.elapsed() < limit {
                return Ok(false);
            }
        }
        let (holder, acquired) = (Some(self.holder.to_owned()), Some(self.frontend.wall_clock()));
        let seconds = TAKEOVER.as_secs() as u32;
        annotated.lease = Lease { holder, acquired, seconds, ..found };
        self.write(&mut *self.lease.lock().await, apply(fate, annotated)).await?;
        Ok(true)
    }

    async fn write(&self, ours: &mut AnnotatedLease, mut new: AnnotatedLease) -> Result<(), Fault> {
        let sent = (Instant::now(), self.frontend.wall_clock());
        new.lease.renewed = Some(sent.1);
        new.progress = self.progress.borrow().as_ref().and_then(Progress::to_annotation);
        // This comes before the write, which tells whoever made the request that we have seen it.
        if self.progress.borrow().is_some() {
            self.request.send_replace(new.request.as_deref().map(Request::parse));
        }
        *ours = self.leases.put_annotated_lease(&new).await?;
        self.confirmed.set(Some(sent));
        Ok(())
    }

    /// Writes our Lease with `change` made. A conflict may come from a request, or from our own write whose
    /// reply was lost, so the Lease is read again before the lock is given up for lost.
    async fn update(&self, change: &dyn Fn(AnnotatedLease) -> AnnotatedLease) -> Result<(), LockError> {
        let ours = &mut *self.lease.lock().await;
        match self.write(ours, change(ours.clone())).await {
            Err(fault) if matches!(fault.kind, FaultKind::Conflict | FaultKind::NotFound) => {}
            other => return Ok(other?),
        }
        let found = self.leases.annotated_lease().await?.unwrap_or_default();
        if found.lease.holder.as_deref() != Some(self.holder) {
            let holder = found.lease.holder.unwrap_or_else(|| "someone released or deleted it".into());
            self.confirmed.set(None);
            self.lost_to.replace(Some(holder.clone()));
            return Err(LockError::Held(holder));
        }
        // If the next write fails, the one after it must not go back to a Lease that lacks the request.
        ours.clone_from(&found);
        Ok(self.write(ours, change(found)).await?)
    }

    /// The record that the Lease holds.
    pub(crate) async fn record(&self) -> Option<String> {
        self.lease.lock().await.lease.record.clone()
    }

    /// Stores `record` in the Lease, unless it is there already.
    pub(crate) async fn save(&self, record: Option<String>) -> Result<(), Fault> {
        if self.record().await == record {
            return Ok(());
        }
        let with_record = |mut found: AnnotatedLease| {
            found.lease.record.clone_from(&record);
            found
        };
        self.update(&with_record).await.map_err(LockError::into_fault)
    }

    /// Sets what the Lease tells of the run from its next write on.
    pub(crate) fn set_progress(&self, progress: Option<Progress>) {
        self.progress.replace(progress);
    }

    /// What the operator asks of the run.
    pub(crate) fn request(&self) -> Option<Request> {
        self.request.borrow().clone()
    }

    /// Resolves once the run is asked to end at once, with who has asked.
    pub(crate) async fn interrupted(&self) -> String {
        let mut requests = self.request.subscribe();
        loop {
            if let Some(Request { ask: Ask::Interrupt, by, .. }) = requests.borrow_and_update().clone() {
                return by;
            }
            _ = requests.changed().await;
        }
    }

    /// Renews the lock once, and so learns of any request.
    pub(crate) async fn renew(&self) -> Result<(), LockError> {
        self.update(&|lease| lease).await
    }

    /// Renews the lock for as long as it is polled, or until it is lost.
    pub(crate) async fn keep_renewing<T>(&self) -> T {
        let mut pause = RENEWAL_INTERVAL;
        loop {
            sleep(pause).await;
            pause = match self.renew().await {
                Ok(()) => RENEWAL_INTERVAL,
                Err(LockError::Fault(_)) => RETRY_INTERVAL,
                Err(LockError::Held(_)) => return std::future::pending().await,
            };
        }
    }

    /// Who has the lock, if we have lost it.
    pub(crate) fn lost_to(&self) -> Option<String> {
        self.lost_to.borrow().clone()
    }

    /// When a write that starts now must have ended. Fails if the lock may not be ours for long enough.
    pub(crate) fn write_deadline(&self) -> Result<Instant, Fault> {
        match self.confirmed.get() {
            Some((instant, time))
                if instant.elapsed() < MAX_RENEWAL_AGE
                    && duration::since(time, self.frontend.wall_clock()) < MAX_RENEWAL_AGE =>
            {
                Ok(instant + WRITE_DEADLINE)
            }
            _ => Err(Fault::new(FaultKind::Transient, "confirm the lock", "it is not being renewed")),
        }
    }

    /// Frees the lock and leaves `record` in it. If that fails, the next run waits for the takeover.
    pub(crate) async fn release(&self, record: Option<String>, fate: RequestFate<'_>) -> Result<(), Fault> {
        self.last_update(&|mut found| {
            (found.lease.holder, found.lease.record) = (None, record.clone());
            apply(fate, found)
        })
        .await
    }

    /// Like [`Self::release`], and leaves the record as it is.
    pub(crate) async fn release_only(&self, fate: RequestFate<'_>) -> Result<(), Fault> {
        self.last_update(&|mut found| {
            found.lease.holder = None;
            apply(fate, found)
        })
        .await
    }

    /// Leaves `record` in the Lease, and the lock to the series that holds it under the same name.
    pub(crate) async fn hand_back(&self, record: Option<String>) -> Result<(), Fault> {
        self.last_update(&|mut found| {
            found.lease.record.clone_from(&record);
            found
        })
        .await
    }

    /// Tries a few times. If the lock is no longer ours, there is nothing to do.
    async fn last_update(&self, change: &dyn Fn(AnnotatedLease) -> AnnotatedLease) -> Result<(), Fault> {
        let attempt = || async {
            match self.update(change).await {
                Ok(()) | Err(LockError::Held(_)) => Ok(()),
                Err(LockError::Fault(fault)) => Err(fault),
            }
        };
        let mut pauses = [RETRY_INTERVAL; 3].into_iter();
        retry(attempt, |fault: &Fault, _| if fault.may_pass() { pauses.next() } else { None }).await
    }
}
