//! Holds the roll's lock for work that is no roll.

use std::{cell::Cell, future::pending};

use jiff::Timestamp;
use kops_model::{Fault, lease::Lease};
use kops_roll::{
    Answer, Frontend, HeldLock, Hook, Leases, Policy,
    event::{Event, Subject},
};

use crate::sources::Sources;

/// Passes on the events of the lock, which runs no hook and asks nothing.
struct LockFrontend<F>(F);

impl<F: Fn(Event)> Frontend for LockFrontend<F> {
    fn wall_clock(&self) -> Timestamp {
        Timestamp::now()
    }

    fn emit(&self, event: Event) {
        self.0(event);
    }

    async fn stopped(&self) {
        pending().await
    }

    async fn run_hook(&self, _: Hook, _: &Subject) -> Result<(), String> {
        Ok(())
    }

    async fn ask(&self) -> Answer {
        Answer::No
    }
}

impl Leases for Sources {
    async fn lease(&self) -> Result<Option<Lease>, Fault> {
        self.connection.client().await?.lease().await
    }

    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault> {
        self.connection.client().await?.put_lease(lease).await
    }
}

/// Why the lock was not taken.
pub(crate) enum LockError<Reason> {
    Fault(Fault),
    GaveUp(Reason),
}

/// Runs `work` under the roll's lock. `give_up` ends only the wait for the lock, so a lock that was taken
/// is always released.
pub(crate) async fn with_lock<T, Reason>(
    leases: &impl Leases,
    policy: &Policy,
    emit: impl Fn(Event),
    give_up: impl Future<Output = Reason>,
    work: impl AsyncFnOnce(&HeldLock) -> T,
) -> Result<T, LockError<Reason>> {
    let frontend = LockFrontend(emit);
    let taken = Cell::new(false);
    let run = kops_roll::with_lock(leases, &frontend, policy, async |lock: &HeldLock| {
        taken.set(true);
        work(lock).await
    });
    let give_up_unless_taken = async {
        let reason = give_up.await;
        if taken.get() { pending().await } else { reason }
    };
    tokio::select! {
        biased;
        reason = give_up_unless_taken => Err(LockError::GaveUp(reason)),
        result = run => result.map_err(LockError::Fault),
    }
}
