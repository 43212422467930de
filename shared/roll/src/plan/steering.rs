//! What a soak and a rollback make of a plan.

use std::time::Duration;

use jiff::Timestamp;
use kops_model::{
    GroupName, Role, Standing,
    snapshot::{Group, Instance, Snapshot},
};

use super::{GroupPlan, Plan};
use crate::{
    event::Subject,
    record::Record,
    steering::{Progress, Request, Steering, Task},
};

impl GroupPlan {
    /// Whether a soak keeps its drained instances. That takes a surge, or the group would stay short.
    pub(crate) fn can_keep(&self) -> bool {
        self.limits.max_surge > 0 && self.limits.drain_and_terminate && self.role != Role::Bastion
    }
}

impl Plan {
    /// The steering that it was made for, with any soak that it has taken over from an earlier run.
    pub fn steering(&self) -> &Steering {
        &self.steering
    }

    /// The time of the reading that it was made from.
    pub fn made_at(&self) -> Timestamp {
        self.made_at
    }

    /// What its run does.
    pub fn task(&self) -> Task {
        if self.steering.rollback {
            Task::Rollback
        } else if self.policy.is_abort() {
            Task::Abort
        } else {
            Task::Roll
        }
    }

    /// The operator's request that stood in the Lease when the plan was made.
    pub fn request(&self) -> Option<&Request> {
        self.request.as_ref()
    }

    /// How far the latest run had come when the plan was made.
    pub fn progress(&self) -> Option<&Progress> {
        self.progress.as_ref()
    }

    /// For a rollback, the old instances that it puts back into service.
    pub fn restored(&self) -> &[Subject] {
        &self.restored
    }

    /// The fewest ready, schedulable nodes that a rollback leaves `group` with.
    pub(crate) fn nodes_to_leave_in_service(&self, group: &Group) -> usize {
        let unavailable = self.group(group.name()).map_or(0, |planned| planned.limits.max_unavailable);
        group.desired().saturating_sub(unavailable).max(1)
    }

    pub(crate) fn soak(&self) -> Option<Duration> {
        self.steering.soak.filter(|soak| !soak.is_zero())
    }

    /// Whether the soak keeps `instance` once it is drained. One that a rollback has turned down is not
    /// worth going back to.
    pub(crate) fn keeps(&self, group: &GroupName, instance: &Instance) -> bool {
        self.soak().is_some()
            && self.group(group).is_some_and(GroupPlan::can_keep)
            && !self.record.rejects(&instance.id)
    }
}

/// The soak of an earlier run that still keeps an instance of `groups`. A rerun that lacks the flag must not
/// terminate those at once.
pub(super) fn unfinished_soak<'a>(
    record: &Record,
    groups: impl Iterator<Item = &'a Group>,
) -> Option<Duration> {
    let mut instances = groups.flat_map(|group| &group.instances);
    record.steered.soak().filter(|_| instances.any(|it| record.keeps(&it.id)))
}

/// Whether a rollback takes `instance` for one that the roll has brought in. One that has a surge of its own
/// is on its way out, however young it is.
pub(crate) fn is_new(record: &Record, instance: &Instance) -> bool {
    let steered = &record.steered;
    steered.rejected.contains_key(&instance.id)
        || instance.standing.is_attached()
            && !steered.kept.contains_key(&instance.id)
            && instance.launched.is_some_and(|at| record.is_during_roll(at))
}

fn is_old_node(record: &Record, instance: &Instance) -> bool {
    matches!(instance.standing, Standing::InService | Standing::Detached)
        && instance.node.is_some()
        && !is_new(record, instance)
}

/// Whether a rollback can move pods from the new nodes of `group` back to old ones. A control-plane group
/// has no old node beside its new one, and Karpenter would launch more new nodes.
pub(crate) fn can_go_back(record: &Record, group: &Group) -> bool {
    record.groups.contains(group.name())
        && matches!(group.role(), Role::Node | Role::ApiServer)
        && group.pool.is_some()
        && group.instances.iter().any(|instance| is_old_node(record, instance))
}

/// The old instances that the roll has taken out of service, or out of their groups.
pub(super) fn to_restore(record: &Record, snapshot: &Snapshot) -> Vec<Subject> {
    let was_taken_out = |instance: &Instance| {
        instance.standing == Standing::Detached || instance.node.iter().any(|node| !node.marks().is_empty())
    };
    let instances = snapshot.instances().filter(|(group, instance)| {
        record.groups.contains(group.name()) && is_old_node(record, instance) && was_taken_out(instance)
    });
    instances.map(|(group, instance)| Subject::new(group, instance)).collect()
}
