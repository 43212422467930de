//! Tells a missing permission from a refusal by an API server that is still starting.
//!
//! A new API server answers 403 until its RBAC cache has filled, and 401 until its authenticator is
//! up. A roll starts such servers itself, so it must not give up on the first refusal.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use kops_model::{Fault, FaultKind};
use tokio::time::Instant;

/// How long a request that was allowed before may be refused until we believe the refusal.
const GRACE_PERIOD: Duration = Duration::from_mins(1);

/// A kind of request that a roll makes to Kubernetes. RBAC may allow one kind and deny another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KubeRequest {
    ReadWatchCache,
    ListNodes,
    GetNode,
    ListPodsOnNode,
    ListControlPlanePods,
    GetNodeLease,
    PatchNode,
    DeleteNode,
    Evict,
    DryRunEvict,
    CreateEvent,
    GetLease,
    PutLease,
}

impl KubeRequest {
    /// The requests of a drain. They count as allowed once an access review has allowed evictions.
    pub(crate) const DRAIN: [Self; 4] = [Self::Evict, Self::PatchNode, Self::GetNode, Self::ListPodsOnNode];
}

/// The recent outcome of a kind of request that has been allowed at least once.
#[derive(Clone, Copy)]
enum Access {
    Allowed,
    RefusedSince(Instant),
}

/// Remembers which kinds of request have been allowed. A kind that never was has no entry.
#[derive(Default)]
pub(crate) struct Rights(Mutex<BTreeMap<KubeRequest, Access>>);

impl Rights {
    pub(crate) fn record_allowed(&self, request: KubeRequest) {
        self.lock().insert(request, Access::Allowed);
    }

    /// Records the result of `request` and returns it. If that kind of request has been allowed before,
    /// a 401 or 403 becomes a transient fault until the grace period ends.
    pub(crate) fn check<T>(&self, request: KubeRequest, mut result: Result<T, Fault>) -> Result<T, Fault> {
        match &mut result {
            Ok(_) => self.record_allowed(request),
            Err(fault) => {
                let is_refusal = matches!(fault.kind, FaultKind::Denied | FaultKind::Credentials);
                if is_refusal && self.refusal_is_within_grace_period(request) {
                    fault.kind = FaultKind::Transient;
                }
            }
        }
        result
    }

    /// The first refusal after a success starts the grace period.
    fn refusal_is_within_grace_period(&self, request: KubeRequest) -> bool {
        let mut requests = self.lock();
        match requests.get(&request).copied() {
            None => false,
            Some(Access::Allowed) => {
                requests.insert(request, Access::RefusedSince(Instant::now()));
                true
            }
            Some(Access::RefusedSince(start)) => start.elapsed() < GRACE_PERIOD,
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<KubeRequest, Access>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_transient_only_for_a_request_that_was_allowed_and_only_for_a_while() {
        let rights = Rights::default();
        let refuse = |request| {
            rights.check::<()>(request, Err(Fault::new(FaultKind::Denied, "list", "403"))).unwrap_err().kind
        };
        assert_eq!(refuse(KubeRequest::ListNodes), FaultKind::Denied);
        rights.check(KubeRequest::ListNodes, Ok(())).unwrap();
        assert_eq!(refuse(KubeRequest::ListNodes), FaultKind::Transient);
        assert_eq!(refuse(KubeRequest::Evict), FaultKind::Denied);
        tokio::time::advance(GRACE_PERIOD).await;
        assert_eq!(refuse(KubeRequest::ListNodes), FaultKind::Denied);
    }
}
