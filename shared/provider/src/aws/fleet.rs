//! Turns the lists of Auto Scaling and EC2 into groups of machines.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kops_model::{
    Fault, GroupName, InstanceId, Role, Standing,
    cloud::{Fleet, FleetGroup, Machine, Membership, Outdated, Pool, Power},
    snapshot::{Group, Instance},
    spec::{InstanceGroup, Specs},
};

use super::{Api, CAPABILITIES, Ec2Instance, Launch, Listing, Member, ScalingGroup, scaling_group_name};
use crate::Reading;

pub(super) async fn read(
    api: &impl Api,
    specs: &Specs,
    reading: Reading<'_>,
    awaited: Option<&BTreeSet<GroupName>>,
) -> Result<Fleet, Fault> {
    let listing = match reading {
        Reading::Fresh => api.list().await?,
        Reading::Repeated => api.list_again(None).await?,
        Reading::Poll { watched, marked } => {
            // Without a state store a group's role is unknown here, so it is watched under each possible name.
            let names = watched.iter().flat_map(|group| {
                [Role::ControlPlane, Role::ApiServer, Role::Node]
                    .map(|role| scaling_group_name(group.as_str(), role, &specs.cluster.name))
            });
            let mut listing = match awaited {
                Some(awaited) => api.list_awaited(&names.collect(), awaited).await?,
                None => api.list_again(Some(&names.collect())).await?,
            };
            add_missing_tags(&mut listing, marked);
            listing
        }
    };
    Ok(interpret(specs, &listing))
}

/// EC2 may not show the tag yet when Auto Scaling already shows the detach. The instance would then
/// belong to no group, and seem to be gone.
fn add_missing_tags(listing: &mut Listing, tagged: &BTreeSet<InstanceId>) {
    let members = member_ids(&listing.groups);
    for instance in &mut listing.instances {
        if tagged.contains(&instance.id) && !members.contains(&instance.id) {
            instance.detached_from.get_or_insert_default();
        }
    }
}

fn member_ids(groups: &[ScalingGroup]) -> BTreeSet<&InstanceId> {
    groups.iter().flat_map(|group| &group.members).map(|member| &member.id).collect()
}

/// The Auto Scaling group that [`interpret`] found for `group`, without its members.
pub fn scaling_group_of(group: &Group) -> Option<&ScalingGroup> {
    group.pool.as_ref()?.provider_data.as_ref()?.downcast_ref()
}

/// What an outdated instance was launched from, and what its replacement would be.
pub(super) struct LaunchChange {
    pub(super) old: Launch,
    pub(super) new: Launch,
}

/// What [`interpret`] found for `instance`, if it is outdated and AWS still knows what it was launched from.
pub(super) fn launch_change_of(instance: &Instance) -> Option<&LaunchChange> {
    instance.provider_data.as_ref()?.downcast_ref()
}

/// Sorts what AWS lists into the groups of `specs`. If those have no groups, the tags name them.
pub fn interpret(specs: &Specs, listing: &Listing) -> Fleet {
    let index = Index {
        listing,
        instances: listing.instances.iter().map(|instance| (&instance.id, instance)).collect(),
        members: member_ids(&listing.groups),
    };
    let groups = if specs.groups.is_empty() { groups_in_tags(listing) } else { specs.groups.clone() };
    Fleet::new(CAPABILITIES, groups.into_iter().map(|spec| index.group(spec, &specs.cluster.name)).collect())
}

struct Index<'a> {
    listing: &'a Listing,
    instances: BTreeMap<&'a InstanceId, &'a Ec2Instance>,
    /// The members of all Auto Scaling groups.
    members: BTreeSet<&'a InstanceId>,
}

impl Index<'_> {
    fn group(&self, spec: InstanceGroup, cluster: &str) -> FleetGroup {
        let name = scaling_group_name(spec.name.as_str(), spec.spec.role, cluster);
        let mut group = FleetGroup::new(spec, name);
        if group.spec.is_karpenter() {
            group.machines = self.karpenter_machines(&group.spec);
        } else if !group.spec.spec.role.is_experimental()
            && let Some(scaling) = self.listing.groups.iter().find(|it| it.name == group.pool_name)
        {
            group.pool = Some(pool(scaling));
            group.machines = self.scaling_group_machines(&group.spec, scaling);
        }
        group
    }

    fn scaling_group_machines(&self, spec: &InstanceGroup, scaling: &ScalingGroup) -> Vec<Machine> {
        let mut machines = Vec::new();
        for member in &scaling.members {
            // A member that EC2 does not list has terminated, or is too new to be seen.
            let Some(instance) = self.instances.get(&member.id) else { continue };
            let mut machine = machine(instance, Some(member), scaling.launch.as_ref());
            if member.lifecycle == "Terminating:Wait" {
                let hooks: String = scaling.termination_hooks.iter().map(|hook| format!(" {hook}")).collect();
                machine.termination_held_by = Some(format!("lifecycle hook{hooks}"));
            }
            machines.push(machine);
        }
        let detached = self.outside_scaling_groups(spec).filter(|it| it.detached_from.is_some());
        machines.extend(detached.map(|instance| machine(instance, None, None)));
        machines
    }

    fn karpenter_machines(&self, spec: &InstanceGroup) -> Vec<Machine> {
        let template = self.listing.karpenter_templates.iter().find(|it| it.group == spec.name);
        let members: BTreeMap<_, _> =
            template.iter().flat_map(|it| &it.members).map(|member| (&member.id, member)).collect();
        let wanted = template.map(|template| &template.launch);
        self.outside_scaling_groups(spec)
            .map(|instance| machine(instance, members.get(&instance.id).copied(), wanted))
            .collect()
    }

    /// The instances whose tags name the group, and that are in no Auto Scaling group.
    fn outside_scaling_groups(&self, spec: &InstanceGroup) -> impl Iterator<Item = &Ec2Instance> {
        let in_group = self.listing.instances.iter().filter(|it| it.group.as_ref() == Some(&spec.name));
        in_group.filter(|instance| !self.members.contains(&instance.id))
    }
}

fn pool(scaling: &ScalingGroup) -> Pool {
    let mut pool = Pool::default();
    (pool.min, pool.max, pool.desired) = (scaling.min, scaling.max, scaling.desired);
    pool.balancers = scaling.balancers.iter().map(Into::into).collect();
    if scaling.suspended.contains("Launch") {
        pool.suspended_launcher = Some("Launch process".into());
    }
    pool.provider_data = Some(Arc::new(ScalingGroup { members: Vec::new(), ..scaling.clone() }));
    pool
}

/// `wanted` is what the instance's group launches from today.
fn machine(instance: &Ec2Instance, member: Option<&Member>, wanted: Option<&Launch>) -> Machine {
    let lifecycle = member.map_or("", |member| &member.lifecycle);
    let mut machine = Machine::new(instance.id.clone(), instance.launched);
    machine.power = instance.power;
    machine.state = lifecycle.to_owned();
    machine.standing = standing(instance, lifecycle);
    machine.membership = match lifecycle {
        "" => Membership::Unlisted,
        "Detaching" => Membership::Detaching,
        _ => Membership::Listed,
    };
    machine.marked_for_surge = instance.detached_from.is_some();
    machine.protected_from_scale_in = member.is_some_and(|member| member.protected);
    if let (Some(member), Some(wanted)) = (member, wanted)
        && member.launch.as_ref() != Some(wanted)
    {
        machine.outdated = Outdated::Yes(difference(member.launch.as_ref(), wanted));
        if let Some(old) = &member.launch {
            machine.provider_data = Some(Arc::new(LaunchChange { old: old.clone(), new: wanted.clone() }));
        }
    }
    machine
}

/// `lifecycle` is empty for an instance that is in no Auto Scaling group.
fn standing(instance: &Ec2Instance, lifecycle: &str) -> Standing {
    if instance.power == Power::ShuttingDown {
        return Standing::Leaving;
    }
    match lifecycle {
        "" | "Detaching" | "Detached" if instance.detached_from.is_some() => Standing::Detached,
        "" | "InService" => Standing::InService,
        "Detaching" | "Detached" => Standing::Leaving,
        state if state.contains("Terminat") => Standing::Leaving,
        state if state.starts_with("Warmed") => Standing::Warm,
        state if state.starts_with("Pending") => Standing::Starting,
        _ => Standing::Standby,
    }
}

fn difference(actual: Option<&Launch>, wanted: &Launch) -> String {
    match (actual, wanted) {
        (Some(Launch::Template { id, version: old }), Launch::Template { id: wanted_id, version: new })
            if id == wanted_id =>
        {
            format!("launch template version {old}, now {new}")
        }
        (Some(actual), _) => format!("launched from {actual}, now {wanted}"),
        (None, _) => format!("launched from something deleted, now {wanted}"),
    }
}

fn groups_in_tags(listing: &Listing) -> Vec<InstanceGroup> {
    let mut groups = BTreeMap::new();
    for scaling in &listing.groups {
        if let (Some(name), Some(role)) = (&scaling.group, scaling.role) {
            let mut group = InstanceGroup::named(name.clone(), role);
            group.spec.min_size = scaling.min.try_into().ok();
            group.spec.max_size = scaling.max.try_into().ok();
            groups.insert(name, group);
        }
    }
    for name in listing.instances.iter().filter(|it| it.karpenter).filter_map(|it| it.group.as_ref()) {
        groups.entry(name).or_insert_with(|| {
            let mut group = InstanceGroup::named(name.clone(), Role::Node);
            group.spec.manager = Some("Karpenter".into());
            group
        });
    }
    groups.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instance(tagged: bool) -> Ec2Instance {
        Ec2Instance {
            id: "i-1".into(),
            power: Power::Running,
            launched: Default::default(),
            group: Some("nodes".into()),
            detached_from: tagged.then(|| "nodes.a.io".into()),
            karpenter: false,
        }
    }

    #[test]
    fn only_starting_and_serving_instances_count_towards_a_group() {
        for (lifecycle, tagged, expected) in [
            ("InService", false, Standing::InService),
            ("InService", true, Standing::InService),
            ("Pending:Wait", false, Standing::Starting),
            ("Warmed:Running", false, Standing::Warm),
            ("Warmed:Terminating", false, Standing::Leaving),
            ("Terminating:Wait", false, Standing::Leaving),
            ("Detaching", false, Standing::Leaving),
            ("Detaching", true, Standing::Detached),
            ("", true, Standing::Detached),
            ("Standby", false, Standing::Standby),
            ("SomethingNew", false, Standing::Standby),
        ] {
            assert_eq!(standing(&instance(tagged), lifecycle), expected, "{lifecycle}");
        }
    }

    #[test]
    fn a_detached_instance_is_found_before_ec2_shows_its_tag() {
        let scaling = ScalingGroup {
            name: "nodes.a.io".into(),
            group: Some("nodes".into()),
            role: Some(Role::Node),
            ..ScalingGroup::default()
        };
        let mut listing =
            Listing { groups: vec![scaling], instances: vec![instance(false)], ..Listing::default() };
        let specs = Specs { cluster: kops_model::spec::Cluster::named("a.io"), groups: Vec::new() };
        assert!(interpret(&specs, &listing).groups[0].machines.is_empty());
        add_missing_tags(&mut listing, &["i-1".into()].into());
        assert_eq!(interpret(&specs, &listing).groups[0].machines[0].standing, Standing::Detached);
    }
}
