//! The plan: which instances go, in what order and within what limits, and what stands in the way.
//!
//! The selection is fixed here. An instance that becomes outdated later is left to the next run, so a
//! roll cannot chase its own replacements.

mod blockers;
mod losses;
mod select;
mod shape;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use kops_etcd::{backup::Backups, restore::QueuedRestore, stored::Stored};
use kops_model::{
    Fault, Group, GroupName, Instance, InstanceId, NodeName, Role, Skipped, Snapshot, Standing, duration,
    lease::Lease, marks::Mark, node::Node, spec::Specs,
};
use select::{check_names, is_in_the_cloud, is_selected, plan_group};
use serde::Serialize;
pub use shape::Shape;
pub(crate) use shape::{drain_cap, width};

pub use crate::compat::{Blocker, BlockerKind};
use crate::{
    Limits, Policy, Record,
    blocker::{self, Kind},
    new_nodes::NewNodes,
    record::Forced,
    usable,
};

/// etcd-manager restarts members by itself while it changes their version, so a short calm proves little.
const ETCD_UPGRADE_MARGIN: Duration = Duration::from_mins(2);

/// How far a launch time may be from what our clock showed at that moment.
const CLOCK_ERROR: Duration = Duration::from_secs(30);

/// A selection that names something the cluster does not have.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownName(String);

/// What a run would do.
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
    pub(crate) found_blockers: Vec<blocker::Blocker>,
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
    /// The Nodes that bear an earlier run's marks.
    #[serde(skip)]
    pub marked: Vec<NodeName>,
    #[serde(skip)]
    pub(crate) specs: Arc<Specs>,
    #[serde(skip)]
    pub(crate) targets: BTreeSet<InstanceId>,
    /// Every instance that the cluster had when the plan was made.
    #[serde(skip)]
    pub(crate) known: BTreeSet<InstanceId>,
    /// Every Node that it had.
    #[serde(skip)]
    pub(crate) known_nodes: BTreeSet<NodeName>,
    /// What the Lease remembers while this run lasts.
    #[serde(skip)]
    pub(crate) record: Record,
    /// Whether an earlier run left the record.
    #[serde(skip)]
    pub(crate) is_resumed: bool,
    #[serde(skip)]
    pub(crate) etcd: Option<Stored>,
    #[serde(skip)]
    pub(crate) queued_restores: Vec<QueuedRestore>,
    #[serde(skip)]
    pub(crate) restores_unreadable: Option<Fault>,
    /// Whether each selected instance is protected from termination, where that was read.
    #[serde(skip)]
    pub(crate) termination_protection: BTreeMap<InstanceId, bool>,
    #[serde(skip)]
    pub(crate) protection_is_unreadable: bool,
}

/// One group's part of a plan.
#[derive(Debug, Clone, Serialize)]
pub struct GroupPlan {
    /// Its name.
    pub name: GroupName,
    /// Its role.
    pub role: Role,
    /// Its least size.
    pub min: usize,
    /// Its desired size.
    pub target: usize,
    /// Its greatest size.
    pub max: usize,
    /// Its limits.
    #[serde(flatten)]
    pub limits: Limits,
    /// Its instances, less those that are leaving.
    pub instances: Vec<InstancePlan>,
    /// Whether the run has anything to do or await in it.
    #[serde(skip)]
    pub open: bool,
}

/// One instance's part of a plan.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InstancePlan {
    /// Its id.
    pub id: InstanceId,
    /// Its Node.
    pub node: Option<NodeName>,
    /// Whether it is outdated, whatever the flags say.
    pub needs_update: bool,
    /// Whether this run acts on it.
    pub selected: bool,
    /// Why.
    pub reasons: Vec<String>,
    /// Its place in its group.
    #[serde(skip)]
    pub standing: Standing,
    /// Whether it has the detach tag.
    #[serde(skip)]
    pub tagged: bool,
}

/// Something to know before saying yes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Warning {
    /// What kind of warning it is.
    pub kind: &'static str,
    /// What it is about.
    pub name: String,
    /// What will happen.
    pub message: String,
}

impl GroupPlan {
    /// The instances that this run acts on.
    pub fn selected(&self) -> impl Iterator<Item = &InstancePlan> {
        self.instances.iter().filter(|instance| instance.selected)
    }

    /// How many instances this run replaces.
    pub fn to_replace(&self) -> usize {
        if self.limits.drain_and_terminate { self.selected().count() } else { 0 }
    }
}

impl Plan {
    /// Selects instances. Blockers and warnings about them come from [`Plan::look_ahead`].
    pub fn new(snapshot: &Snapshot, lease: Option<Lease>, policy: Policy) -> Result<Self, UnknownName> {
        let selection = &policy.selection;
        let earlier = lease.as_ref().and_then(|lease| Record::parse(lease.record.as_deref()?));
        let is_resumed = earlier.is_some();
        let mut record = earlier.unwrap_or_else(|| Record::new(snapshot.taken));
        check_names(snapshot, &policy, &record)?;

        let present = || snapshot.instances().filter(|(_, i)| i.standing != Standing::Leaving);
        let known: BTreeSet<_> = present().map(|(_, instance)| instance.id.clone()).collect();
        if selection.force && selection.instances.is_empty() && record.forced.is_none() {
            record.forced = Some(Forced { began: snapshot.taken, instances: known.clone() });
        }
        let groups: Vec<_> = snapshot
            .groups
            .iter()
            .filter(|group| is_selected(group, &policy) && is_in_the_cloud(group))
            .map(|group| plan_group(snapshot, group, &policy, &record))
            .collect();
        record.groups.retain(|name| snapshot.group(name).is_some_and(is_in_the_cloud));
        if record.is_of_first_release() && !record.chosen.is_empty() {
            record.named_only.clone_from(&record.groups);
        }
        for group in groups.iter().filter(|group| group.to_replace() > 0) {
            let is_added = record.groups.insert(group.name.clone());
            if !selection.names_instances() {
                record.named_only.remove(&group.name);
            } else if is_added {
                record.named_only.insert(group.name.clone());
            }
        }
        record.chosen.extend(selection.instances.iter().cloned());
        if !is_resumed {
            record.baseline.last_launch = present().filter_map(|(_, instance)| instance.launched).max();
        }
        for own in groups.iter().filter(|group| group.to_replace() > 0) {
            let Some(group) = snapshot.group(&own.name) else { continue };
            let usual = || usable::taints_of_old_nodes(snapshot, group, own);
            record.baseline.taints.entry(own.name.clone()).or_insert_with(usual);
        }
        let mut plan = Self {
            cluster: snapshot.specs.cluster.name.clone(),
            shape: Shape::of(&groups, &policy),
            targets: groups
                .iter()
                .flat_map(GroupPlan::selected)
                .map(|instance| instance.id.clone())
                .collect(),
            groups,
            blockers: Vec::new(),
            found_blockers: Vec::new(),
            queued_restores: Vec::new(),
            restores_unreadable: None,
            termination_protection: BTreeMap::new(),
            protection_is_unreadable: false,
            warnings: Vec::new(),
            skipped: Vec::new(),
            marked: Vec::new(),
            specs: snapshot.specs.clone(),
            etcd: None,
            policy,
            lease,
            known,
            known_nodes: snapshot
                .kube
                .iter()
                .flat_map(|kube| &kube.nodes)
                .map(|node| node.name.clone())
                .collect(),
            record,
            is_resumed,
        };
        let marked = present().filter_map(|(group, instance)| {
            let node = instance.node.as_ref()?;
            (!node.marks().is_empty() || plan.untaints(group, node)).then(|| node.name.clone())
        });
        plan.marked = marked.collect();
        Ok(plan)
    }

    /// Whether an abort takes the taint off `node`, which is all that shows of a roll by kOps. Where
    /// tainting is the whole roll, the taint is its result and stays.
    pub(crate) fn untaints(&self, group: &Group, node: &Node) -> bool {
        self.policy.selection.abort && node.bears(Mark::Taint) && !self.only_taints(group.name())
    }

    pub(crate) fn only_taints(&self, group: &GroupName) -> bool {
        self.group(group).is_some_and(|group| !group.limits.drain_and_terminate)
    }

    /// Finds what will block the selected instances, and what they will lose. `refreshes` are the
    /// groups that the cloud is replacing by itself, each with a description.
    pub fn look_ahead(&mut self, snapshot: &Snapshot, refreshes: &[(GroupName, String)]) {
        let kept =
            if self.policy.selection.abort { self.keep_needed_instances(snapshot) } else { Vec::new() };
        self.warnings = losses::find(self, snapshot);
        self.warnings.extend(kept);
        self.set_blockers(blockers::find(self, snapshot, refreshes));
        let mut ignored: Vec<Kind> = self.policy.ignored.iter().map(|kind| (*kind).into()).collect();
        if !self.policy.fail_on_drain_error {
            ignored.extend([Kind::Budget, Kind::TwoBudgets]);
        }
        self.ignore_blockers(&ignored);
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

    /// Takes out of an abort's selection the detached instances that the cluster still needs, and
    /// returns a warning for each.
    fn keep_needed_instances(&mut self, snapshot: &Snapshot) -> Vec<Warning> {
        let failure = NewNodes::failure_in(snapshot, self);
        let mut kept = BTreeMap::new();
        for (group, instance) in self.going(snapshot) {
            let tainted = group.attached().find_map(|other| {
                let taint = usable::blocking_taint(snapshot, self, group, other)?;
                Some(format!("{} has the taint {taint}", other.id))
            });
            kept.extend(failure.clone().or(tainted).map(|why| (instance.id.clone(), why)));
        }
        self.targets.retain(|id| !kept.contains_key(id));
        for group in &mut self.groups {
            group.instances.iter_mut().for_each(|i| i.selected = self.targets.contains(&i.id));
            group.open &= group.instances.iter().any(|instance| instance.selected);
        }
        self.shape = Shape::of(&self.groups, &self.policy);
        let warning = |(id, why): (InstanceId, String)| Warning {
            kind: "kept",
            name: id.to_string(),
            message: format!("it is detached and stays in service, since {why}"),
        };
        kept.into_iter().map(warning).collect()
    }

    /// Whether `--yes` would do anything.
    pub fn has_work(&self) -> bool {
        let aborts =
            self.policy.selection.abort && (self.earlier().is_some() || self.instances().any(|i| i.tagged));
        aborts || !self.marked.is_empty() || self.groups.iter().any(|group| group.open)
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

    pub(crate) fn group(&self, name: &GroupName) -> Option<&GroupPlan> {
        self.groups.iter().find(|group| &group.name == name)
    }

    /// The instances that this run replaces, as `snapshot` has them.
    pub(crate) fn going<'a>(
        &'a self,
        snapshot: &'a Snapshot,
    ) -> impl Iterator<Item = (&'a Group, &'a Instance)> {
        snapshot.instances().filter(|(group, instance)| {
            self.targets.contains(&instance.id)
                && instance.standing != Standing::Leaving
                && self.group(group.name()).is_some_and(|plan| plan.limits.drain_and_terminate)
        })
    }

    pub(crate) fn etcd_is_changing(&self) -> bool {
        self.etcd.iter().flat_map(|stored| stored.backups.values()).any(Backups::version_is_changing)
    }

    /// How long an instance of this role must be healthy without a break before it counts.
    pub(crate) fn margin(&self, role: Role) -> Duration {
        match role {
            _ if self.policy.cloud_only => Duration::ZERO,
            Role::ControlPlane if self.etcd_is_changing() => self.policy.min_ready.max(ETCD_UPGRADE_MARGIN),
            _ => self.policy.min_ready,
        }
    }

    /// When the roll that this run continues was at work, with some slack for what it set in motion.
    pub(crate) fn resumes(&self) -> Option<RangeInclusive<Timestamp>> {
        let began = self.earlier().filter(|record| !record.groups.is_empty())?.began;
        let last_seen =
            self.lease.as_ref()?.renewed.and_then(|at| at.checked_add(Duration::from_mins(5)).ok());
        Some(began..=last_seen.unwrap_or(Timestamp::MAX))
    }

    /// Whether this roll launched `instance`, in this run or in an earlier one.
    pub(crate) fn launched(&self, instance: &Instance) -> bool {
        let is_later = |at: Timestamp| {
            duration::since(at, self.record.began) < CLOCK_ERROR
                && at > self.record.baseline.last_launch.unwrap_or(self.record.began)
        };
        !self.known.contains(&instance.id) || instance.launched.is_some_and(is_later)
    }

    /// Whether `instance` runs what the roll is bringing in, so that pods which fail on it speak against that.
    pub(crate) fn is_new(&self, group: &Group, instance: &Instance) -> bool {
        if self.targets.contains(&instance.id) || !self.record.groups.contains(group.name()) {
            return false;
        }
        !self.known.contains(&instance.id) || !instance.needs_update() && !self.record.forces(&instance.id)
    }

    /// What the Lease should remember once this run is done: only what it did not cover.
    pub(crate) fn record_when_done(&self, mut record: Record) -> Option<String> {
        let before = record.clone();
        let is_left = |instance: &InstancePlan| {
            !instance.selected && (instance.needs_update || before.forces(&instance.id))
        };
        // Replacing a few instances by name does not finish a roll of their whole group.
        let is_finished = |group: &GroupPlan| {
            !self.policy.selection.names_instances()
                || before.named_only.contains(&group.name)
                || !group.instances.iter().any(is_left)
        };
        record.forget_groups(|name| self.group(name).is_some_and(is_finished));
        if self.policy.selection.abort { None } else { record.to_annotation() }
    }
}

/// Whether the cluster has one API server at most. That one stays in its load balancer to the end,
/// since the drain needs the API.
pub(crate) fn is_lone_api_server(snapshot: &Snapshot, group: &Group) -> bool {
    let serves_api = |group: &Group| matches!(group.role(), Role::ControlPlane | Role::ApiServer);
    serves_api(group)
        && snapshot.groups.iter().filter(|group| serves_api(group)).map(Group::target).sum::<usize>() <= 1
}
