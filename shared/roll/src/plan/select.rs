//! Selects groups and instances by the flags, and adds them to the roll's record.

use std::collections::BTreeSet;

use kops_model::{
    InstanceId, Role, Standing, closest,
    cloud::{Capabilities, Refill},
    lease::Lease,
    marks::Mark,
    snapshot::{Group, Instance, Snapshot},
};

use super::{GroupPlan, InstancePlan, Plan, Shape, UnknownName, lacks_a_machine, taints};
use crate::{
    limits::Limits,
    policy::{Mode, Policy},
    record::{Forced, Record},
};

impl Plan {
    /// A plan with its selection, and with no blockers or warnings yet.
    pub(crate) fn select(
        snapshot: &Snapshot,
        cloud: Capabilities,
        lease: Option<Lease>,
        policy: Policy,
    ) -> Result<Self, UnknownName> {
        let earlier = lease.as_ref().and_then(|lease| Record::parse(lease.record.as_deref()?));
        let is_resumed = earlier.is_some();
        let mut record = earlier.unwrap_or_else(|| Record::new(snapshot.taken));
        check_names(snapshot, &policy, &record)?;

        let present = || snapshot.instances().filter(|(_, instance)| instance.standing != Standing::Leaving);
        let initial_instances: BTreeSet<_> = present().map(|(_, instance)| instance.id.clone()).collect();
        if policy.selection.force && policy.selection.instances.is_empty() && record.forced.is_none() {
            record.forced = Some(Forced { began: snapshot.taken, instances: initial_instances.clone() });
        }
        if !is_resumed {
            record.baseline.last_launch = present().filter_map(|(_, instance)| instance.launched).max();
        }
        let selector = Selector { snapshot, cloud, policy: &policy, record: &record };
        let groups: Vec<_> = (snapshot.groups.iter())
            .filter(|group| matches_group_filters(group, &policy) && is_in_the_cloud(group))
            .map(|group| selector.plan_group(group))
            .collect();
        let mut plan = Self {
            cluster: snapshot.specs.cluster.name.clone(),
            shape: Shape::of(&groups, &policy),
            selected: groups.iter().flat_map(GroupPlan::selected).map(|it| it.id.clone()).collect(),
            groups,
            blockers: Vec::new(),
            found_blockers: Vec::new(),
            warnings: Vec::new(),
            skipped: Vec::new(),
            marked: Vec::new(),
            specs: snapshot.specs.clone(),
            cloud,
            etcd: None,
            policy,
            lease,
            initial_instances,
            initial_nodes: snapshot.nodes().map(|node| node.name.clone()).collect(),
            record,
            is_resumed,
        };
        plan.add_selection_to_record(snapshot);
        for (group, instance) in present() {
            if let Some(node) = &instance.node
                && plan.has_marks_to_remove(group, node)
            {
                plan.marked.push(node.name.clone());
            }
        }
        Ok(plan)
    }

    fn add_selection_to_record(&mut self, snapshot: &Snapshot) {
        let (record, selection) = (&mut self.record, &self.policy.selection);
        record.groups.retain(|name| snapshot.group(name).is_some_and(is_in_the_cloud));
        // The first release did not record which groups were in the roll only for named instances.
        if self.is_resumed && record.is_of_first_release() && !record.chosen.is_empty() {
            record.named_only.clone_from(&record.groups);
        }
        for planned in self.groups.iter().filter(|group| group.to_replace() > 0) {
            let is_added = record.groups.insert(planned.name.clone());
            if !selection.names_instances() {
                record.named_only.remove(&planned.name);
            } else if is_added {
                record.named_only.insert(planned.name.clone());
            }
            if let Some(group) = snapshot.group(&planned.name) {
                let usual_taints = || taints::common_to_selected_nodes(snapshot, group, planned);
                record.baseline.taints.entry(planned.name.clone()).or_insert_with(usual_taints);
            }
        }
        record.chosen.extend(selection.instances.iter().cloned());
        if self.cloud.reuses_names && selection.mode() == Mode::Named {
            record.chosen_ids.extend(self.selected.iter().cloned());
        }
    }

    /// Takes instances out of the selection again.
    pub(crate) fn deselect(&mut self, is_kept: impl Fn(&InstanceId) -> bool) {
        self.selected.retain(|id| !is_kept(id));
        for group in &mut self.groups {
            for instance in &mut group.instances {
                instance.selected = self.selected.contains(&instance.id);
            }
            group.open &= group.instances.iter().any(|instance| instance.selected);
        }
        self.shape = Shape::of(&self.groups, &self.policy);
    }
}

fn is_in_the_cloud(group: &Group) -> bool {
    group.pool.is_some() || group.spec.is_karpenter()
}

/// Whether `--instance-group` and `--instance-group-roles` let `group` in.
pub(crate) fn matches_group_filters(group: &Group, policy: &Policy) -> bool {
    let selection = &policy.selection;
    (selection.groups.is_empty() || selection.groups.contains(group.name()))
        && (selection.roles.is_empty() || selection.roles.contains(&group.role()))
}

/// The names that `--instance` accepts for `instance`.
fn names(instance: &Instance) -> impl Iterator<Item = &str> {
    [instance.id.as_str()].into_iter().chain(instance.node_name().map(|name| name.as_str()))
}

fn check_names(snapshot: &Snapshot, policy: &Policy, record: &Record) -> Result<(), UnknownName> {
    if let Some(name) = policy.selection.groups.iter().find(|name| snapshot.group(name).is_none()) {
        let known: Vec<_> = snapshot.groups.iter().map(|group| group.name().as_str()).collect();
        let help = match closest(name.as_str(), known.iter().copied()) {
            Some(near) => format!("did you mean \"{near}\"?"),
            None => format!("the cluster has {}", known.join(", ")),
        };
        return Err(UnknownName(format!("InstanceGroup \"{name}\" not found; {help}")));
    }
    // An instance that an earlier run was given may be gone by now.
    for name in policy.selection.instances.difference(&record.chosen) {
        let found = snapshot.instances().find(|(_, instance)| names(instance).any(|known| known == name));
        let Some((group, _)) = found else {
            return Err(UnknownName(format!("this cluster has no instance or Node named \"{name}\"")));
        };
        if !matches_group_filters(group, policy) {
            let group = group.name();
            return Err(UnknownName(format!("{name} is in {group}, which the group filters leave out")));
        }
    }
    Ok(())
}

struct Selector<'a> {
    snapshot: &'a Snapshot,
    cloud: Capabilities,
    policy: &'a Policy,
    /// It does not have this run's selection yet.
    record: &'a Record,
}

impl Selector<'_> {
    fn plan_group(&self, group: &Group) -> GroupPlan {
        let has_full_capacity = has_full_capacity(group);
        let instances: Vec<_> = (group.instances.iter())
            .filter(|instance| instance.standing != Standing::Leaving)
            .map(|instance| self.plan_instance(instance, has_full_capacity))
            .collect();
        let selected = || instances.iter().filter(|instance| instance.selected);
        let in_service = selected().filter(|instance| instance.standing != Standing::Warm).count();
        let cluster_settings = &self.snapshot.specs.cluster.spec.rolling_update;
        // An earlier run may have terminated the group's last old instance, and not seen its replacement.
        // With `--cloudonly` it left no record of that, which matters where the cloud does not refill.
        let awaits_refill = self.cloud.refill == Refill::OnRequest && lacks_a_machine(group, |_| true);
        let is_unfinished =
            self.record.groups.contains(group.name()) || (self.policy.cloud_only && awaits_refill);
        GroupPlan {
            name: group.name().clone(),
            role: group.role(),
            limits: Limits::new(group, cluster_settings, in_service, self.policy, self.cloud),
            open: selected().next().is_some()
                || self.policy.selection.exact
                || is_unfinished && !self.policy.is_abort(),
            min: group.pool.as_ref().map_or(0, |pool| pool.min),
            target: group.desired(),
            max: group.pool.as_ref().map_or(0, |pool| pool.max),
            instances,
        }
    }

    fn plan_instance(&self, instance: &Instance, group_has_full_capacity: bool) -> InstancePlan {
        let mode = self.policy.selection.mode();
        let selected = match mode {
            Mode::Outdated => instance.needs_update(),
            Mode::Forced => instance.needs_update() || self.record.forces(&instance.id),
            Mode::Named => self.is_named(instance) || self.has_inherited_surge(instance),
            Mode::Abort => {
                instance.standing == Standing::Detached && group_has_full_capacity
                    || self.record.has_deleted_node_of(instance)
            }
        };
        let mut reasons: Vec<_> = instance.reasons.iter().map(ToString::to_string).collect();
        if selected && reasons.is_empty() {
            reasons.push(if mode == Mode::Named { "chosen with --instance" } else { "forced" }.into());
        }
        InstancePlan {
            id: instance.id.clone(),
            node: instance.node_name().cloned(),
            needs_update: instance.needs_update(),
            standing: instance.standing,
            tagged: instance.is_marked_for_surge(),
            selected,
            reasons,
        }
    }

    /// Whether the cloud has recreated an instance of this roll while that one's replacement was running.
    fn has_inherited_surge(&self, instance: &Instance) -> bool {
        self.cloud.reuses_names
            && instance.standing == Standing::Detached
            && instance.launched > self.record.baseline.last_launch
    }

    fn is_named(&self, instance: &Instance) -> bool {
        let was_named_before = self.record.chosen_ids.contains(&instance.id);
        names(instance).filter(|name| self.policy.selection.instances.contains(*name)).any(|name| {
            // The name that an earlier run was given may have passed to the replacement since.
            let may_have_passed_on = self.cloud.reuses_names && self.record.chosen.contains(name);
            was_named_before || !may_have_passed_on
        })
    }
}

/// Whether the group has as many ready nodes as it should, once the roll's own cordons are lifted.
fn has_full_capacity(group: &Group) -> bool {
    let is_ready = |instance: &&Instance| match &instance.node {
        Some(node) => node.is_ready() && (!node.unschedulable || node.marks().contains(&Mark::Cordon)),
        None => group.role() == Role::Bastion,
    };
    group.attached().filter(is_ready).count() >= group.desired()
}
