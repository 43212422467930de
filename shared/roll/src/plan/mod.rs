//! The plan: which instances go, in what order and within what limits.
//!
//! The selection is fixed when the plan is made. An instance that becomes outdated later is left to the
//! next run, so a roll cannot chase its own replacements.

mod api_servers;
mod select;
mod shape;
mod steering;
mod taints;

use std::{collections::BTreeSet, ops::RangeInclusive, sync::Arc, time::Duration};

use jiff::Timestamp;
use kops_etcd::{backup::Backups, stored::Stored};
use kops_model::{
    GroupName, InstanceId, NodeName, Role, Skipped, Standing,
    cloud::{Capabilities, Surge},
    lease::Lease,
    marks::Mark,
    node::Node,
    snapshot::{Group, Instance, Snapshot},
    spec::Specs,
};
use serde::Serialize;

pub use self::shape::Shape;
pub(crate) use self::{
    api_servers::{has_only_api_server, stops_the_api},
    select::{is_in_the_cloud, matches_group_filters},
    shape::{groups_at_once, max_evicting_nodes},
    steering::is_new,
};
pub use crate::blocker::released::{Blocker, BlockerKind};
use crate::{
    blocker::{self, Kind},
    event::Subject,
    limits::Limits,
    policy::{Mode, Policy},
    record::Record,
    steering::{Progress, Request, Steering},
};

/// While etcd-manager changes etcd's version it restarts the members by itself, so a member that has
/// served for a few seconds may be about to stop again.
const MIN_READY_DURING_ETCD_UPGRADE: Duration = Duration::from_mins(2);

/// A selection that names something the cluster does not have.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownName(String);

/// What a run would do. A preview prints it, and `--yes` carries out the same value.
#[derive(Debug, Clone, Serialize)]
pub struct Plan {
    /// The cluster's name.
    pub cluster: String,
    /// The selected groups that exist in the cloud, sorted by name.
    pub groups: Vec<GroupPlan>,
    /// What keeps `--yes` from starting. [`Plan::blockers`] also tells the newer kinds apart.
    #[serde(skip)]
    pub blockers: Vec<Blocker>,
    #[serde(rename = "blockers")]
    found_blockers: Vec<blocker::Blocker>,
    /// What will be lost or will move badly.
    pub warnings: Vec<Warning>,
    /// The checks that were not made.
    pub skipped: Vec<Skipped>,
    /// The order of the work, and its peaks.
    pub shape: Shape,
    /// The settings it was made for.
    #[serde(skip)]
    pub policy: Policy,
    /// The lock as it was found.
    #[serde(skip)]
    pub lease: Option<Lease>,
    /// The Nodes that have an earlier run's marks.
    #[serde(skip)]
    pub marked: Vec<NodeName>,
    #[serde(skip)]
    pub(crate) specs: Arc<Specs>,
    #[serde(skip)]
    pub(crate) cloud: Capabilities,
    /// The instances that this run acts on.
    #[serde(skip)]
    pub(crate) selected: BTreeSet<InstanceId>,
    /// Every instance that the cluster had when the plan was made.
    #[serde(skip)]
    pub(crate) initial_instances: BTreeSet<InstanceId>,
    /// Every Node that it had then.
    #[serde(skip)]
    pub(crate) initial_nodes: BTreeSet<NodeName>,
    /// What the Lease holds while this run lasts.
    #[serde(skip)]
    pub(crate) record: Record,
    /// Whether an earlier run left the record.
    #[serde(skip)]
    pub(crate) is_resumed: bool,
    /// Whether it is the first roll of an upgrade, and the same flags select instances for the second.
    #[serde(skip)]
    pub(crate) next_stage_has_work: bool,
    /// What the state store has on etcd. It is read only if the control plane is rolled.
    #[serde(skip)]
    pub(crate) etcd: Option<Stored>,
    #[serde(skip)]
    pub(crate) made_at: Timestamp,
    #[serde(skip)]
    pub(crate) steering: Steering,
    /// Whether its run takes requests through the Lease, and tells there how far it is.
    #[serde(skip)]
    pub(crate) is_steered: bool,
    /// The operator's request, as it was found in the Lease.
    #[serde(skip)]
    pub(crate) request: Option<Request>,
    /// The progress of the latest run, as it was found in the Lease.
    #[serde(skip)]
    pub(crate) progress: Option<Progress>,
    /// For a rollback, the old instances that it puts back into service.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) restored: Vec<Subject>,
}

/// One group's part of a plan.
#[derive(Debug, Clone, Serialize)]
pub struct GroupPlan {
    /// The name of the InstanceGroup.
    pub name: GroupName,
    /// Decides when its turn comes.
    pub role: Role,
    /// The size below which an autoscaler may not take it.
    pub min: usize,
    /// Its desired size, which kOps' table calls TARGET.
    pub target: usize,
    /// The size above which an autoscaler may not take it.
    pub max: usize,
    /// How many of its instances may go at once.
    #[serde(flatten)]
    pub limits: Limits,
    /// Its instances, except those that are already being terminated.
    pub instances: Vec<InstancePlan>,
    /// Whether the run has anything to do or to wait for in this group.
    #[serde(skip)]
    pub open: bool,
}

/// One instance's part of a plan.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InstancePlan {
    /// The cloud's id for it.
    pub id: InstanceId,
    /// Absent if it has no Node.
    pub node: Option<NodeName>,
    /// Whether it is outdated, whatever the flags say.
    pub needs_update: bool,
    /// Whether this run acts on it.
    pub selected: bool,
    /// Why it needs an update, or else why it is selected.
    pub reasons: Vec<String>,
    /// Its place in its group.
    #[serde(skip)]
    pub standing: Standing,
    /// Whether an earlier run has marked it for a surge.
    #[serde(skip)]
    pub tagged: bool,
}

/// Something to know before saying yes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Warning {
    /// A fixed word that scripts can match, such as `empty-dir`.
    pub kind: &'static str,
    /// The group, instance or workload that it is about.
    pub name: String,
    /// What will happen.
    pub message: String,
}

impl GroupPlan {
    /// The instances that this run acts on.
    pub fn selected(&self) -> impl Iterator<Item = &InstancePlan> {
        self.instances.iter().filter(|instance| instance.selected)
    }

    pub(crate) fn subject(&self, instance: &InstancePlan) -> Subject {
        Subject { group: self.name.clone(), instance: instance.id.clone(), node: instance.node.clone() }
    }

    /// How many instances this run replaces.
    pub fn to_replace(&self) -> usize {
        if self.limits.drain_and_terminate { self.selected().count() } else { 0 }
    }
}

impl Plan {
    /// Whether `--yes` would do anything.
    pub fn has_work(&self) -> bool {
        let has_roll_to_abort = self.earlier().is_some() || self.instances().any(|instance| instance.tagged);
        self.policy.is_abort() && has_roll_to_abort
            || !self.restored.is_empty()
            || !self.marked.is_empty()
            || self.groups.iter().any(|group| group.open)
    }

    /// How many instances this run replaces.
    pub fn to_replace(&self) -> usize {
        self.groups.iter().map(GroupPlan::to_replace).sum()
    }

    /// Every instance of the selected groups.
    pub fn instances(&self) -> impl Iterator<Item = &InstancePlan> {
        self.groups.iter().flat_map(|group| &group.instances)
    }

    /// The unfinished roll that the Lease remembers.
    pub fn earlier(&self) -> Option<Record> {
        Record::parse(self.lease.as_ref()?.record.as_deref()?)
    }

    /// The text of the record as it was in the Lease when the plan was made.
    pub(crate) fn stored_record(&self) -> Option<String> {
        self.lease.as_ref()?.record.clone()
    }

    /// What keeps `--yes` from starting. This follows any change that a program has made to the field of
    /// the same name.
    pub fn blockers(&self) -> Vec<blocker::Blocker> {
        if self.found_blockers.iter().map(Blocker::from).eq(self.blockers.iter().cloned()) {
            return self.found_blockers.clone();
        }
        let with_exact_kind = |listed: &Blocker| {
            let found = self.found_blockers.iter().find(|found| Blocker::from(*found) == *listed).cloned();
            found.unwrap_or_else(|| {
                blocker::Blocker::new(listed.kind.into(), &listed.name, listed.message.clone())
            })
        };
        self.blockers.iter().map(with_exact_kind).collect()
    }

    /// The blockers for which `--yes` refuses. An abort removes the marks even if it cannot drain the detached
    /// instances, so most do not keep that from starting.
    pub fn binding_blockers(&self) -> Vec<blocker::Blocker> {
        let mut blockers = self.blockers();
        if self.policy.is_abort() {
            blockers.retain(|it| matches!(it.kind, Kind::Running | Kind::LaterRelease | Kind::RolledBack));
        }
        blockers
    }

    pub(crate) fn set_blockers(&mut self, blockers: Vec<blocker::Blocker>) {
        self.blockers = blockers.iter().map(Blocker::from).collect();
        self.found_blockers = blockers;
    }

    /// Turns the blockers of these kinds into warnings.
    pub fn ignore_blockers(&mut self, kinds: &[Kind]) {
        let (ignored, binding): (Vec<_>, Vec<_>) =
            self.blockers().into_iter().partition(|blocker| kinds.contains(&blocker.kind));
        self.set_blockers(binding);
        for blocker::Blocker { kind, name, message } in ignored {
            self.warnings.push(Warning { kind: kind.name(), name, message });
        }
        self.warnings.sort();
    }

    pub(crate) fn group(&self, name: &GroupName) -> Option<&GroupPlan> {
        self.groups.iter().find(|group| &group.name == name)
    }

    pub(crate) fn groups_to_replace(&self) -> impl Iterator<Item = &GroupPlan> {
        self.groups.iter().filter(|group| group.to_replace() > 0)
    }

    /// The instances that this run replaces, as they were when the plan was made.
    pub(crate) fn subjects_to_replace(&self) -> impl Iterator<Item = Subject> {
        self.groups_to_replace().flat_map(|group| group.selected().map(|instance| group.subject(instance)))
    }

    pub(crate) fn rolls_control_plane(&self) -> bool {
        self.groups.iter().any(|group| group.open && group.role == Role::ControlPlane)
    }

    pub(crate) fn is_selected(&self, instance: &Instance) -> bool {
        self.selected.contains(&instance.id)
    }

    /// The instances in `snapshot` that this run replaces, and that the cloud is not terminating yet.
    pub(crate) fn instances_to_replace<'a>(
        &'a self,
        snapshot: &'a Snapshot,
    ) -> impl Iterator<Item = (&'a Group, &'a Instance)> {
        snapshot.instances().filter(|(group, instance)| {
            self.is_selected(instance)
                && instance.standing != Standing::Leaving
                && self.group(group.name()).is_some_and(|plan| plan.limits.drain_and_terminate)
        })
    }

    /// Whether the group has `drainAndTerminate: false`. Its taints are then the result of the roll, and
    /// no cleanup removes them.
    pub(crate) fn only_taints(&self, group: &GroupName) -> bool {
        self.group(group).is_some_and(|group| !group.limits.drain_and_terminate)
    }

    /// Whether the cleanup has anything to remove from `node`. An abort also removes a taint that is not
    /// in our record of marks, since that is all that shows of a roll by kOps.
    pub(crate) fn has_marks_to_remove(&self, group: &Group, node: &Node) -> bool {
        !node.marks().is_empty()
            || self.policy.is_abort() && node.has_mark(Mark::Taint) && !self.only_taints(group.name())
    }

    /// Whether a surge takes the old instance out of its pool, and so out of its load balancers.
    pub(crate) fn surge_detaches(&self) -> bool {
        self.cloud.surge == Surge::Detach
    }

    pub(crate) fn etcd_is_changing(&self) -> bool {
        self.etcd.iter().flat_map(|stored| stored.backups.values()).any(Backups::version_is_changing)
    }

    /// How long an instance of this role must be healthy without a break before it counts as ready.
    pub(crate) fn min_ready(&self, role: Role) -> Duration {
        if self.policy.cloud_only {
            Duration::ZERO
        } else if role == Role::ControlPlane && self.etcd_is_changing() {
            self.policy.min_ready.max(MIN_READY_DURING_ETCD_UPGRADE)
        } else {
            self.policy.min_ready
        }
    }

    /// If this run resumes a roll, the period in which its earlier runs were at work. It ends a few minutes
    /// after the last renewal of the lock, since evicted pods are recreated with some delay.
    pub(crate) fn earlier_runs(&self) -> Option<RangeInclusive<Timestamp>> {
        let began = self.earlier().filter(|record| !record.groups.is_empty())?.began;
        let ended = self.lease.as_ref()?.renewed.and_then(|at| at.checked_add(Duration::from_mins(5)).ok());
        Some(began..=ended.unwrap_or(Timestamp::MAX))
    }

    /// Whether `instance` was launched during this roll, in this run or in an earlier one.
    pub(crate) fn launched_during_roll(&self, instance: &Instance) -> bool {
        !self.initial_instances.contains(&instance.id)
            || instance.launched.is_some_and(|at| self.record.is_during_roll(at))
    }

    /// Whether `instance` runs the configuration that the roll is bringing in. Pods that fail on such an
    /// instance suggest that this configuration is bad.
    pub(crate) fn has_new_config(&self, group: &Group, instance: &Instance) -> bool {
        if self.is_selected(instance) || !self.record.groups.contains(group.name()) {
            return false;
        }
        let is_up_to_date = !instance.needs_update() && !self.record.forces(&instance.id);
        !self.initial_instances.contains(&instance.id) || is_up_to_date
    }

    /// What the Lease should remember once this run is done: only what it did not cover.
    pub(crate) fn record_when_done(&self, mut record: Record) -> Option<Record> {
        let before = record.clone();
        let is_left = |instance: &InstancePlan| {
            !instance.selected && (instance.needs_update || before.forces(&instance.id))
        };
        // Replacing a few instances by name does not finish a roll of their whole group.
        let is_finished = |group: &GroupPlan| {
            self.policy.selection.mode() != Mode::Named
                || !before.steered.has_set_aside_any_of(&group.name)
                    && (before.named_only.contains(&group.name) || !group.instances.iter().any(is_left))
        };
        record.forget_groups(|name| self.group(name).is_some_and(is_finished));
        (!self.policy.is_abort()).then_some(record)
    }
}

/// Whether a refill would launch an instance for `group`, counting only the instances that pass `is_there`.
/// One in standby is out of service, but a refill takes it for a member.
pub(crate) fn lacks_a_machine(group: &Group, is_there: impl Fn(&Instance) -> bool) -> bool {
    let members =
        group.instances.iter().filter(|it| it.standing.is_attached() || it.standing == Standing::Standby);
    members.filter(|instance| is_there(instance)).count() < group.desired()
}
