//! What a decision is made of.

use std::{sync::Arc, time::Duration};

use kops_model::{
    GroupName, InstanceId,
    fleet::{Balancer, Target},
    pod::Pod,
};
use serde::Serialize;

use crate::event::Subject;

/// A decision. With no steps and no waits, the roll is done.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Next {
    /// What may be done now.
    pub steps: Vec<Step>,
    /// What the rest is waiting for.
    pub waits: Vec<Wait>,
}

/// One thing to do. Each is safe to repeat.
#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    /// Start on a group.
    Begin(GroupName),
    /// Taint a node that is to go, so that pods prefer others.
    Taint(Subject),
    /// Keep cluster-autoscaler from removing a replacement while it is still empty.
    Shield(Subject),
    /// Tag an instance, so that it can still be found once it is detached.
    Tag(Subject),
    /// Take an instance out of its group, which launches its replacement.
    Detach(Subject),
    /// Run the `--before-drain` hook.
    BeforeDrain(Subject),
    /// Cordon a node and begin its drain.
    Cordon(Subject),
    /// Take an instance out of a load balancer.
    Deregister(Subject, Balancer, Vec<Target>),
    /// Evict these pods, together.
    Evict(Subject, Vec<Arc<Pod>>),
    /// Evict our own pod and leave the rest to its successor.
    HandOver(Subject, Arc<Pod>),
    /// Terminate an instance.
    Terminate {
        /// The instance.
        subject: Subject,
        /// Whether to ask its scaling group, which runs its lifecycle hooks and need not wait to notice.
        through_pool: bool,
    },
    /// Report that an instance has been replaced, run the hook, and prompt.
    Replaced(Subject),
    /// Close a group.
    Finish(GroupName),
}

impl Step {
    /// Whether it may rest only on a consistent reading made just now.
    pub fn needs_proof(&self) -> bool {
        match self {
            Self::Tag(_)
            | Self::Detach(_)
            | Self::BeforeDrain(_)
            | Self::Cordon(_)
            | Self::HandOver(..)
            | Self::Terminate { .. }
            | Self::Finish(_) => true,
            // An eviction is checked by the API server itself, against the pod's UID and its budget.
            Self::Begin(_)
            | Self::Taint(_)
            | Self::Shield(_)
            | Self::Deregister(..)
            | Self::Evict(..)
            | Self::Replaced(_) => false,
        }
    }

    /// The group that it works on.
    pub fn group(&self) -> &GroupName {
        match self {
            Self::Begin(group) | Self::Finish(group) => group,
            Self::Taint(subject)
            | Self::Shield(subject)
            | Self::Tag(subject)
            | Self::Detach(subject)
            | Self::BeforeDrain(subject)
            | Self::Cordon(subject)
            | Self::Deregister(subject, ..)
            | Self::Evict(subject, _)
            | Self::HandOver(subject, _)
            | Self::Terminate { subject, .. }
            | Self::Replaced(subject) => &subject.group,
        }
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
    /// The thing, to follow "waiting for".
    pub message: String,
    /// How long it may last. `None` where another wait's limit or a timer ends it.
    pub limit: Option<Duration>,
}

/// A kind of [`Wait`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WaitKind {
    /// The cloud, to launch an instance or to show a change.
    Launch,
    /// An instance, to become a healthy node.
    Boot,
    /// An etcd member or an API server, to serve.
    ControlPlane,
    /// A budget, to allow an eviction.
    Budget,
    /// Evicted pods, to stop.
    Pods,
    /// A moved workload, to recover.
    Workload,
    /// Volumes, to detach.
    Volumes,
    /// A load balancer, to take up or let go of an instance.
    LoadBalancer,
    /// `--min-ready`, `--post-drain-delay` or an interval, to pass.
    Margin,
    /// Another drain, to end.
    Turn,
    /// The lock.
    Lock,
    /// Requests, to stop failing.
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
