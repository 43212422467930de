//! Selects groups and instances by the flags, and adds them to the roll's record.

use std::collections::BTreeSet;

use kops_model::{
    InstanceId, Role, Standing, closest,
    cloud::{Capabilities, Refill},
    duration,
    lease::Lease,
    marks::Mark,
    snapshot::{Group, Instance, Reason, Snapshot},
    spec::Amount,
};

use super::{GroupPlan, InstancePlan, Plan, Shape, UnknownName, lacks_a_machine, steering, taints};
use crate::{
    limits::Limits,
    policy::{Mode, Policy},
    record::{Forced, Record},
    steering::{Stage, Steering},
};

impl Plan {
    /// A plan with its selection, and with no blockers or warnings yet.
    pub(crate) fn select(
        snapshot: &Snapshot,
        cloud: Capabilities,
        lease: Option<Lease>,
        policy: Policy,
    ) -> Result<Self, UnknownName> {
        Self::select_steered(snapshot, cloud, lease, policy, Steering::default())
    }

    pub(crate) fn select_steered(
        snapshot: &Snapshot,
        cloud: Capabilities,
        lease: Option<Lease>,
        policy: Policy,
        mut steering: Steering,
    ) -> Result<Self, UnknownName> {
        let (mut record, is_resumed) =
            match lease.as_ref().and_then(|it| Record::parse(it.record.as_deref()?)) {
                // A partial roll left nothing half done, and may have ended long ago.
                Some(earlier) if earlier.steered.partial => (earlier.only_selection(snapshot.taken), false),
                Some(earlier) => (earlier, true),
                None => (Record::new(snapshot.taken), false),
            };
        check_names(snapshot, &policy, &record)?;

        let present = || snapshot.instances().filter(|(_, instance)| instance.standing != Standing::Leaving);
        let initial_instances: BTreeSet<_> = present().map(|(_, instance)| instance.id.clone()).collect();
        // What a partial roll left may have gone by itself since, and that must not hold up `--force` for ever.
        let is_forced_here = |(group, instance): (&Group, &Instance)| {
            matches_group_filters(group, &policy) && record.forces(&instance.id)
        };
        if !is_resumed && policy.selection.force && !present().any(is_forced_here) {
            record.forced = None;
        }
        if policy.selection.force && policy.selection.instances.is_empty() && record.forced.is_none() {
            let is_done =
                |group: &Group| steering.stage == Some(Stage::Rest) && Stage::is_control_plane(group.role());
            let instances = present().filter(|(group, _)| !is_done(group)).map(|(_, it)| it.id.clone());
            record.forced = Some(Forced { began: snapshot.taken, instances: instances.collect() });
        }
        if !is_resumed {
            record.baseline.last_launch = present().filter_map(|(_, instance)| instance.launched).max();
        }
        record.steered.kept.retain(|id, _| initial_instances.contains(id));
        record.steered.rejected.retain(|id, _| initial_instances.contains(id));
        let wanted =
            snapshot.groups.iter().filter(|it| matches_group_filters(it, &policy) && is_in_the_cloud(it));
        let (for_later, covered): (Vec<_>, Vec<_>) = wanted.partition(|group| {
            steering.stage == Some(Stage::ControlPlane) && !Stage::is_control_plane(group.role())
        });
        let mode = if steering.rollback { Mode::Rollback } else { policy.selection.mode() };
        if !matches!(mode, Mode::Abort | Mode::Rollback) {
            steering.soak =
                steering.soak.or_else(|| steering::unfinished_soak(&record, covered.iter().copied()));
        }
        let soaks = steering.soak.is_some_and(|soak| !soak.is_zero());
        let selector =
            Selector { snapshot, cloud, policy: &policy, record: &record, mode, soaks, steering: &steering };
        let groups: Vec<_> = covered.iter().map(|group| selector.plan_group(group)).collect();
        let next_stage_has_work = for_later.iter().any(|group| selector.plan_group(group).to_replace() > 0);
        let mut plan = Self {
            cluster: snapshot.specs.cluster.name.clone(),
            shape: Shape::of(&groups, &policy, soaks),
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
            restored: if steering.rollback { steering::to_restore(&record, snapshot) } else { Vec::new() },
            steering,
            made_at: snapshot.taken,
            is_steered: false,
            request: None,
            progress: None,
            policy,
            lease,
            initial_instances,
            initial_nodes: snapshot.nodes().map(|node| node.name.clone()).collect(),
            record,
            is_resumed,
            next_stage_has_work,
        };
        if mode == Mode::Rollback {
            plan.add_rollback_to_record(snapshot);
        } else {
            plan.add_selection_to_record(snapshot);
        }
        for (group, instance) in present() {
            let stays_as_it_is = plan.record.steered.has_set_aside(&instance.id)
                && !plan.is_selected(instance)
                && mode != Mode::Abort;
            if let Some(node) = &instance.node
                && !stays_as_it_is
                && plan.has_marks_to_remove(group, node)
            {
                plan.marked.push(node.name.clone());
            }
        }
        Ok(plan)
    }

    fn add_rollback_to_record(&mut self, snapshot: &Snapshot) {
        let groups = snapshot.groups.iter().filter(|group| steering::can_go_back(&self.record, group));
        let names: Vec<_> = groups.map(|group| group.name().clone()).collect();
        self.record.steered.rolled_back.extend(names);
        let detached = self.restored.iter().filter(|old| {
            snapshot.instance(&old.instance).is_some_and(|(_, it)| it.standing == Standing::Detached)
        });
        self.record.steered.kept.extend(detached.map(|old| (old.instance.clone(), old.group.clone())));
        // The roll after the revert is a new decision, and soaks only if it is asked to.
        (self.record.steered.soak_seconds, self.record.steered.has_check) = (None, false);
        for group in &self.groups {
            self.record
                .steered
                .rejected
                .extend(group.selected().map(|it| (it.id.clone(), group.name.clone())));
        }
    }

    fn add_selection_to_record(&mut self, snapshot: &Snapshot) {
        let soak = self.soak();
        // The soak of instances that this run leaves alone must outlast it.
        let leaves_kept = self.record.steered.kept.keys().any(|id| !self.selected.contains(id));
        let (record, selection) = (&mut self.record, &self.policy.selection);
        if selection.abort {
            record.steered.rolled_back.clear();
            record.steered.rejected.clear();
        }
        record.groups.retain(|name| snapshot.group(name).is_some_and(is_in_the_cloud));
        // The first release did not record which groups were in the roll only for named instances.
        if self.is_resumed && record.is_of_first_release() && !record.chosen.is_empty() {
            record.named_only.clone_from(&record.groups);
        }
        for planned in self.groups.iter().filter(|group| group.to_replace() > 0) {
            if !selection.abort {
                record.steered.rolled_back.remove(&planned.name);
                record.steered.soaked.remove(&planned.name);
                let earlier = record.steered.soak_seconds.filter(|_| leaves_kept);
                record.steered.soak_seconds = soak.map(|soak| soak.as_secs().max(1)).max(earlier);
                record.steered.has_check = self.steering.check || record.steered.has_check && leaves_kept;
            }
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
        self.shape = Shape::of(&self.groups, &self.policy, self.soak().is_some());
    }
}

pub(crate) fn is_in_the_cloud(group: &Group) -> bool {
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
    steering: &'a Steering,
    mode: Mode,
    soaks: bool,
}

impl Selector<'_> {
    fn plan_group(&self, group: &Group) -> GroupPlan {
        let has_full_capacity = has_full_capacity(group);
        let instances: Vec<_> = (group.instances.iter())
            .filter(|instance| instance.standing != Standing::Leaving)
            .map(|instance| self.plan_instance(group, instance, has_full_capacity))
            .collect();
        let selected = || instances.iter().filter(|instance| instance.selected);
        let in_service = selected().filter(|instance| instance.standing != Standing::Warm).count();
        // An earlier run may have terminated the group's last old instance, and not seen its replacement.
        // With `--cloudonly` it left no record of that, which matters where the cloud does not refill.
        let awaits_refill = self.cloud.refill == Refill::OnRequest && lacks_a_machine(group, |_| true);
        let is_unfinished =
            self.record.groups.contains(group.name()) || (self.policy.cloud_only && awaits_refill);
        GroupPlan {
            name: group.name().clone(),
            role: group.role(),
            limits: self.limits(group, in_service),
            open: selected().next().is_some()
                || self.policy.selection.exact
                || is_unfinished && !matches!(self.mode, Mode::Abort | Mode::Rollback),
            min: group.pool.as_ref().map_or(0, |pool| pool.min),
            target: group.desired(),
            max: group.pool.as_ref().map_or(0, |pool| pool.max),
            instances,
        }
    }

    fn limits(&self, group: &Group, selected: usize) -> Limits {
        let cluster_settings = &self.snapshot.specs.cluster.spec.rolling_update;
        let limits = Limits::new(group, cluster_settings, selected, self.policy, self.cloud);
        if !self.soaks || limits.max_surge > 0 || group.role() == Role::Bastion {
            return limits;
        }
        // A kept instance runs beside its replacement anyway, so that may as well be launched first.
        let mut with_surge = self.policy.clone();
        with_surge.overrides.max_surge = Some(Amount::Count(1));
        Limits::new(group, cluster_settings, selected, &with_surge, self.cloud)
    }

    fn plan_instance(
        &self,
        group: &Group,
        instance: &Instance,
        group_has_full_capacity: bool,
    ) -> InstancePlan {
        let age = instance.launched.map(|at| duration::since(at, self.snapshot.taken));
        let exceeded_age = self.steering.older_than.filter(|limit| age > Some(*limit));
        let foreseen = self.steering.foreseen.as_ref().and_then(|update| update.reason(group, instance));
        let is_outdated = instance.needs_update() || foreseen.is_some();
        let selected = match self.mode {
            Mode::Outdated => is_outdated || exceeded_age.is_some(),
            Mode::Forced => is_outdated || self.record.forces(&instance.id),
            Mode::Rollback => {
                steering::is_new(self.record, instance) && steering::can_go_back(self.record, group)
            }
            Mode::Named => self.is_named(instance) || self.has_inherited_surge(instance),
            Mode::Abort => {
                instance.standing == Standing::Detached && group_has_full_capacity
                    || self.record.has_deleted_node_of(instance)
            }
        };
        let mut reasons: Vec<_> = instance.reasons.iter().map(ToString::to_string).collect();
        if selected && self.mode == Mode::Rollback {
            reasons = vec!["launched by the roll".into()];
        } else if selected && reasons.is_empty() {
            reasons.push(match (self.mode, exceeded_age) {
                (Mode::Named, _) => "chosen with --instance".into(),
                (Mode::Outdated, Some(limit)) => format!("older than {}", duration::show_with_days(limit)),
                _ => foreseen.unwrap_or_else(|| "forced".into()),
            });
        } else if self.record.keeps(&instance.id) {
            reasons.retain(|reason| *reason != Reason::HalfDrained.to_string());
            reasons.push("kept as a way back".into());
        } else if self.record.rejects(&instance.id) {
            reasons.retain(|reason| *reason != Reason::HalfDrained.to_string());
            reasons.push("rolled back".into());
        }
        InstancePlan {
            id: instance.id.clone(),
            node: instance.node_name().cloned(),
            needs_update: is_outdated,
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
