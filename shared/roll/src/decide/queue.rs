//! The order in which a group's selected instances go.

use kops_model::{
    Role, Standing,
    cloud::Power,
    snapshot::{Group, Instance},
};

use crate::{blocker::Kind, context::Context};

/// What an instance adds to its group's capacity to run pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Capacity {
    /// Nothing: its kubelet is dead, or it never joined.
    Dead,
    /// Nothing yet: it has no Node, and may still get one.
    Joining,
    /// Nothing: it is not ready, is cordoned or tainted, or is out of service in the cloud.
    Unavailable,
    /// Its Node is ready and schedulable, but is not healthy. A critical DaemonSet pod may be down on it.
    Degraded,
    /// It is healthy.
    Full,
    /// Nothing for long: another controller, such as cluster-autoscaler, is removing it.
    BeingRemoved,
}

impl Capacity {
    pub(super) fn of(context: Context, group: &Group, instance: &Instance) -> Self {
        let is_in_service = matches!(instance.standing, Standing::InService | Standing::Detached)
            && instance.power == Power::Running;
        if context.snapshot.kube.is_none() || group.role() == Role::Bastion {
            return if is_in_service { Self::Full } else { Self::Unavailable };
        }
        let Some(node) = &instance.node else {
            let may_join =
                context.is_recently_launched(instance) && !context.plan.record.has_deleted_node_of(instance);
            return if may_join { Self::Joining } else { Self::Dead };
        };
        let takes_no_pods = node.unschedulable || context.state.has_blocking_taint(&instance.id);
        let counts_all_the_same =
            !context.plan.is_selected(instance) && context.plan.policy.ignores(Kind::Cordoned);
        if context.is_dead(instance) {
            Self::Dead
        } else if node.removed_by().is_some() {
            Self::BeingRemoved
        } else if !is_in_service || !node.is_ready() || takes_no_pods && !counts_all_the_same {
            Self::Unavailable
        } else if context.state.is_healthy(&instance.id) {
            Self::Full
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
            Self::Full => 4,
            Self::BeingRemoved => 5,
        }
    }

    /// Whether the scheduler can put pods on it, so that draining it takes capacity from its group.
    pub(super) fn is_schedulable(self) -> bool {
        matches!(self, Self::Degraded | Self::Full)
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
    pub(super) capacity: Capacity,
}

/// Candidates are sorted by these fields in turn. In each, `false` goes before `true`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    priority: u8,
    /// An instance that this roll launched, and that is outdated again, was probably found to be bad.
    predates_roll: bool,
    /// One whose replacement is on its way should use it.
    has_no_surge: bool,
    gets_traffic: bool,
    /// Draining that node ends this process.
    runs_this_process: bool,
    /// With `--force` or an annotation, the instances that really differ go first.
    has_current_config: bool,
    needs_no_update: bool,
}

/// The group's candidates, in the order in which they should go.
pub(super) fn candidates<'a>(context: Context<'a>, group: &'a Group) -> Vec<Candidate<'a>> {
    let candidate = |instance| Candidate { instance, capacity: Capacity::of(context, group, instance) };
    let mut queue: Vec<_> = context.remaining(group).map(candidate).collect();
    // While any selected instance has no kubelet, the group is short already, so the others stay.
    if queue.iter().any(|it| it.capacity.has_no_kubelet()) {
        queue.retain(|it| it.capacity.has_no_kubelet());
    }
    queue.retain(|it| context.phase(it.instance).drain().is_none());
    let own_node = context.plan.policy.own_pod.as_ref().map(|own| &own.node);
    queue.sort_by_key(|&Candidate { instance, capacity }| SortKey {
        priority: capacity.priority(),
        predates_roll: !context.plan.launched_during_roll(instance),
        has_no_surge: !context.is_surging(group, instance),
        gets_traffic: context.gets_traffic(group, instance),
        runs_this_process: own_node.is_some() && instance.node_name() == own_node,
        has_current_config: !instance.is_outdated(),
        needs_no_update: !instance.needs_update(),
    });
    queue
}
