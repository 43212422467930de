//! The roll's lock, for the writes to the store that are made outside a roll.

use std::{cell::Cell, future::pending};

use kops_model::{Fault, lease::Lease};
use kops_roll::{
    HeldLock, Policy,
    world::{Leases, Operator},
};

use crate::sources::Sources;

/// Why the work did not run.
pub(super) enum NotLocked<Reason> {
    Fault(Fault),
    GaveUp(Reason),
}

impl Leases for Sources {
    async fn lease(&self) -> Result<Option<Lease>, Fault> {
        self.connection.client().await?.lease().await
    }

    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault> {
        self.connection.client().await?.put_lease(lease).await
    }
}

/// Runs `work` under the lock. `give_up` ends only the wait for the lock, so that one that was taken is
/// always released.
pub(super) async fn locked<T, Reason>(
    sources: &Sources,
    operator: &impl Operator,
    policy: &Policy,
    give_up: impl Future<Output = Reason>,
    work: impl AsyncFnOnce(&HeldLock) -> T,
) -> Result<T, NotLocked<Reason>> {
    let taken = Cell::new(false);
    let run = kops_roll::with_lock(sources, operator, policy, async |lock: &HeldLock| {
        taken.set(true);
        work(lock).await
    });
    let give_up = async {
        let reason = give_up.await;
        if taken.get() { pending().await } else { reason }
    };
    tokio::select! {
        biased;
        reason = give_up => Err(NotLocked::GaveUp(reason)),
        result = run => result.map_err(NotLocked::Fault),
    }
}

/// Makes one write, under the lock if there is one.
pub(super) async fn write(
    lock: Option<&HeldLock<'_>>,
    request: impl Future<Output = Result<(), Fault>>,
) -> Result<(), Fault> {
    match lock {
        Some(lock) => lock.write(request).await,
        None => request.await,
    }
}
