//! What a decision is made of.

use std::sync::Arc;

use kops_model::{
    GroupName,
    cloud::{Backend, Balancer},
    pod::Pod,
};

use crate::{event::Subject, wait::Wait};

/// What the roll does next. With no actions and no waits, it is done.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Decision {
    /// What may be done now.
    pub(crate) actions: Vec<Action>,
    /// What everything else is waiting for.
    pub(crate) waits: Vec<Wait>,
}

/// One thing to do. Each is safe to repeat. They are listed in the order in which a group sees them.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Action {
    BeginGroup(GroupName),
    /// Taint a selected node, so that evicted pods prefer other nodes.
    Taint(Subject),
    /// Keep cluster-autoscaler from removing a replacement while it is still empty.
    DisableScaleDown(Subject),
    /// Remove our marks from a Node that a new machine has taken over from a selected one of the same name.
    RemoveInheritedMarks(Subject),
    /// Mark an instance, so that a run after a crash can find its surge.
    MarkForSurge(Subject),
    /// Have the cloud launch the instance's replacement while the instance still runs.
    StartSurge(Subject),
    /// Take a detached instance out of a load balancer ahead of its drain.
    DeregisterEarly(Subject, Balancer, Vec<Backend>),
    RunBeforeDrainHook(Subject),
    /// Cordon a node, which begins its drain. An instance without a Node goes through this step too.
    Cordon(Subject),
    /// Take an instance out of a load balancer.
    Deregister(Subject, Balancer, Vec<Backend>),
    /// Evict these pods, together.
    Evict(Subject, Vec<Arc<Pod>>),
    /// Evict the pod that this process runs in, and leave the rest to the Job's next pod.
    EvictOwnPod(Subject, Arc<Pod>),
    /// Run `--check`.
    RunCheck {
        group: GroupName,
        /// Whether one of the group's drains has moved its pods in this run.
        after_drain: bool,
    },
    /// Leave a drained instance running until its group's soak has passed.
    Keep(Subject),
    /// Leave a new instance that a rollback has drained running, and label it out of Service load balancers.
    SetAside(Subject),
    BeginSoak(GroupName),
    PassSoak(GroupName),
    /// Take up the drain of a kept instance again, which then ends in its termination.
    Release(Subject),
    /// Delete a drained Node whose name the replacement will get.
    DeleteNode(Subject),
    Terminate {
        subject: Subject,
        /// Whether the cloud may run its own shutdown steps first.
        graceful: bool,
    },
    /// Launch what the group lacks, on a cloud that does not do so by itself.
    Refill(GroupName),
    /// Report that an instance has a ready replacement, run `--after-replace`, and prompt.
    ReportReplaced(Subject),
    FinishGroup(GroupName),
}

impl Decision {
    pub(super) fn act(action: Action) -> Self {
        Self { actions: vec![action], waits: Vec::new() }
    }

    pub(super) fn wait(wait: Wait) -> Self {
        Self { actions: Vec::new(), waits: vec![wait] }
    }
}

impl Action {
    /// Whether it may be taken only on a consistent reading that was made just now.
    pub(crate) fn needs_consistent_read(&self) -> bool {
        match self {
            Self::MarkForSurge(_)
            | Self::StartSurge(_)
            | Self::DeregisterEarly(..)
            | Self::RunBeforeDrainHook(_)
            | Self::Cordon(_)
            | Self::EvictOwnPod(..)
            | Self::DeleteNode(_)
            | Self::Terminate { .. }
            | Self::RunCheck { .. }
            | Self::Keep(_)
            | Self::SetAside(_)
            | Self::PassSoak(_)
            | Self::FinishGroup(_) => true,
            // The API server itself checks an eviction, against the pod's UID and its budget.
            Self::Evict(..)
            | Self::BeginGroup(_)
            | Self::Taint(_)
            | Self::DisableScaleDown(_)
            | Self::RemoveInheritedMarks(_)
            | Self::Deregister(..)
            | Self::Refill(_)
            | Self::BeginSoak(_)
            | Self::Release(_)
            | Self::ReportReplaced(_) => false,
        }
    }

    pub(crate) fn group(&self) -> &GroupName {
        match self {
            Self::BeginGroup(group)
            | Self::Refill(group)
            | Self::RunCheck { group, .. }
            | Self::BeginSoak(group)
            | Self::PassSoak(group)
            | Self::FinishGroup(group) => group,
            Self::Taint(subject)
            | Self::Keep(subject)
            | Self::SetAside(subject)
            | Self::Release(subject)
            | Self::DisableScaleDown(subject)
            | Self::RemoveInheritedMarks(subject)
            | Self::MarkForSurge(subject)
            | Self::StartSurge(subject)
            | Self::DeregisterEarly(subject, ..)
            | Self::RunBeforeDrainHook(subject)
            | Self::Cordon(subject)
            | Self::Deregister(subject, ..)
            | Self::Evict(subject, _)
            | Self::EvictOwnPod(subject, _)
            | Self::DeleteNode(subject)
            | Self::Terminate { subject, .. }
            | Self::ReportReplaced(subject) => &subject.group,
        }
    }
}
