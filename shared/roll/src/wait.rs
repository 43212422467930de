//! What a roll can be waiting for.

use std::time::Duration;

use kops_model::{GroupName, InstanceId};
use serde::Serialize;

/// Why something may not happen yet. Each `check_*` function in a decision fails with one of these.
///
/// Where several apply, the least is reported, so that the message does not change with their order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WaitFor {
    pub(crate) kind: WaitKind,
    /// It completes the sentence "waiting for …".
    pub(crate) message: String,
}

impl WaitFor {
    pub(crate) fn new(kind: WaitKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What a paused roll waits for.
    pub(crate) fn resume() -> Self {
        Self::new(WaitKind::Margin, "the roll to be resumed")
    }

    /// Fails with the least of `reasons`, if there is any.
    pub(crate) fn check_none(reasons: impl IntoIterator<Item = Self>) -> Result<(), Self> {
        reasons.into_iter().min().map_or(Ok(()), Err)
    }
}

/// Something that a roll, a group or one drain is waiting for.
#[derive(Debug, Clone, PartialEq)]
pub struct Wait {
    /// The group that waits, unless the whole roll does.
    pub group: Option<GroupName>,
    /// The instance whose drain waits.
    pub instance: Option<InstanceId>,
    /// The kind of thing awaited.
    pub kind: WaitKind,
    /// It completes the sentence "waiting for …".
    pub message: String,
    /// How long it may last. `None` where another wait's limit or a timer ends it.
    pub limit: Option<Duration>,
}

/// A kind of [`Wait`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WaitKind {
    /// For the cloud to launch an instance, or to show a change.
    Launch,
    /// For an instance to become a healthy node.
    Boot,
    /// For an etcd member or an API server to serve.
    ControlPlane,
    /// For a budget to allow an eviction.
    Budget,
    /// For evicted pods to stop.
    Pods,
    /// For an evicted workload to recover.
    Workload,
    /// For volumes to detach.
    Volumes,
    /// For a load balancer to add or remove an instance.
    LoadBalancer,
    /// For `--min-ready`, `--post-drain-delay`, an interval or a soak to pass, or for a pause to end.
    Margin,
    /// For another drain to end.
    Turn,
    /// For the lock.
    Lock,
    /// For requests to stop failing.
    Outage,
}

impl WaitKind {
    /// The heading under which the closing summary counts its time.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Launch | Self::Boot | Self::ControlPlane => "booting",
            Self::Budget => "budgets",
            Self::Pods | Self::Workload | Self::Volumes | Self::Turn => "pods",
            Self::LoadBalancer => "loadBalancers",
            Self::Margin => "margins",
            Self::Lock | Self::Outage => "outages",
        }
    }
}
