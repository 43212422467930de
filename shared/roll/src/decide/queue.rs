//! The order in which a group's selected instances go.

use std::cmp::Reverse;

use kops_model::{
    Role, Standing,
    cloud::Power,
    snapshot::{Group, Instance},
};

use crate::{blocker::Kind, context::Context};

/// How far an instance is available to run pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Availability {
    /// Its kubelet has been silent for `--dead-after`, or it has not joined within `--validation-timeout`.
    Dead,
    /// It has no Node, and may still get one.
    Joining,
    /// It is not ready, is cordoned or tainted, or is out of service in the cloud.
    Unavailable,
    /// Its Node is ready and schedulable, but is not healthy. A critical DaemonSet pod may be down on it.
    Degraded,
    /// Its Node is ready and schedulable, and nothing is wrong with it.
    Healthy,
    /// Another controller, such as cluster-autoscaler, is removing it.
    RemovedByOthers,
}

impl Availability {
    pub(super) fn of(context: Context, group: &Group, instance: &Instance) -> Self {
        let is_in_service = matches!(instance.standing, Standing::InService | Standing::Detached)
            && instance.power == Power::Running;
        if context.snapshot.kube.is_none() || group.role() == Role::Bastion {
            return if is_in_service { Self::Healthy } else { Self::Unavailable };
        }
        let Some(node) = &instance.node else {
            let may_join =
                context.is_recently_launched(instance) && !context.plan.record.has_deleted_node_of(instance);
            return if may_join { Self::Joining } else { Self::Dead };
        };
        let takes_no_pods = node.unschedulable || context.state.has_blocking_taint(&instance.id);
        let cordon_is_ignored =
            !context.plan.is_selected(instance) && context.plan.policy.ignores(Kind::Cordoned);
        if context.kubelet_timed_out(instance) {
            Self::Dead
        } else if node.removed_by().is_some() {
            Self::RemovedByOthers
        } else if !is_in_service || !node.is_ready() || (takes_no_pods && !cordon_is_ignored) {
            Self::Unavailable
        } else if context.state.is_healthy(&instance.id) {
            Self::Healthy
        } else {
            Self::Degraded
        }
    }

    /// Instances with a lower number go first, since losing them costs less. One that another controller is
    /// removing goes last, which gives that controller time to finish.
    fn priority(self) -> u8 {
        match self {
            Self::Dead => 0,
            Self::Joining => 1,
            Self::Unavailable => 2,
            Self::Degraded => 3,
            Self::Healthy => 4,
            Self::RemovedByOthers => 5,
        }
    }

    /// Whether the scheduler can put pods on it, so that draining it takes capacity from its group.
    pub(super) fn is_schedulable(self) -> bool {
        matches!(self, Self::Degraded | Self::Healthy)
    }

    /// Whether it has no running kubelet. Such an instance runs nothing that a surge could protect.
    pub(super) fn has_no_kubelet(self) -> bool {
        matches!(self, Self::Dead | Self::Joining)
    }
}

/// A selected instance whose drain has not begun.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub(super) instance: &'a Instance,
    pub(super) availability: Availability,
}

/// Candidates are sorted by these fields in turn. An instance goes earlier if a field in `Reverse` is true
/// for it, and later if any other is.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    priority: u8,
    /// Such an instance is outdated again, so its configuration was probably found to be bad.
    launched_during_roll: Reverse<bool>,
    /// Its replacement is on its way.
    holds_surge_slot: Reverse<bool>,
    gets_traffic: bool,
    /// Draining that node ends this process.
    runs_this_process: bool,
    /// It differs from what its group would launch today.
    is_outdated: Reverse<bool>,
    /// It is outdated, annotated or half replaced, and not merely selected by `--force` or `--instance`.
    needs_update: Reverse<bool>,
}

/// The group's candidates, in the order in which they should go.
pub(super) fn candidates<'a>(context: Context<'a>, group: &'a Group) -> Vec<Candidate<'a>> {
    let candidate =
        |instance| Candidate { instance, availability: Availability::of(context, group, instance) };
    let mut queue: Vec<_> =
        context.remaining(group).filter(|it| context.may_go_on_with(it)).map(candidate).collect();
    // While any selected instance has no kubelet, the group is short already, so the others stay. For one
    // that is joining, the whole group therefore waits until it has joined or counts as dead.
    if queue.iter().any(|it| it.availability.has_no_kubelet()) {
        queue.retain(|it| it.availability.has_no_kubelet());
    }
    queue.retain(|it| context.phase(it.instance).drain().is_none());
    let own_node = context.plan.policy.own_pod.as_ref().map(|own| &own.node);
    queue.sort_by_key(|&Candidate { instance, availability }| SortKey {
        priority: availability.priority(),
        launched_during_roll: Reverse(context.plan.launched_during_roll(instance)),
        holds_surge_slot: Reverse(context.holds_surge_slot(group, instance)),
        gets_traffic: context.gets_traffic(group, instance),
        runs_this_process: own_node.is_some() && instance.node_name() == own_node,
        is_outdated: Reverse(instance.is_outdated()),
        needs_update: Reverse(instance.needs_update()),
    });
    queue
}
