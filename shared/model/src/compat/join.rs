//! The released join, which interprets AWS' lists itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    Group, Instance, Reason, Snapshot,
    fleet::{Fleet, Machine, Member, Pool, Power},
};
use crate::{
    KubeView, Role, Standing,
    cloud::{self, Capabilities, FleetGroup},
    snapshot,
    spec::{InstanceGroup, Specs},
};

impl Snapshot {
    /// Joins what was read. With no stored groups they come from the cloud's tags, and with no cloud
    /// from the Nodes' labels.
    pub fn join(specs: Arc<Specs>, fleet: Option<&Fleet>, kube: Option<KubeView>, taken: Timestamp) -> Self {
        let in_cloud = fleet.map(|fleet| groups_in_cloud(&specs, fleet));
        // The current join matches instances with Nodes, for which it needs only their ids.
        let ids = in_cloud.as_deref().map(only_ids);
        let joined = snapshot::Snapshot::new(specs, ids.as_ref(), kube, taken);
        let mut groups = in_cloud.unwrap_or_else(|| joined.groups.iter().map(without_cloud).collect());
        groups.sort_by(|a, b| a.name().cmp(b.name()));
        for (group, joined) in groups.iter_mut().zip(&joined.groups) {
            group.instances.sort_by(|a, b| a.id.cmp(&b.id));
            for (instance, joined) in group.instances.iter_mut().zip(&joined.instances) {
                add_node(instance, joined);
            }
        }
        Self {
            taken,
            specs: joined.specs,
            groups,
            cloud_seen: fleet.is_some(),
            kube: joined.kube,
            strays: joined.unmatched_nodes,
            targets: BTreeMap::new(),
            etcd_volumes: None,
            launch_errors: BTreeMap::new(),
        }
    }
}

fn only_ids(groups: &[Group]) -> cloud::Fleet {
    let machine = |instance: &Instance| cloud::Machine::new(instance.id.clone(), Timestamp::UNIX_EPOCH);
    let groups = groups.iter().map(|group| FleetGroup {
        machines: group.instances.iter().map(machine).collect(),
        ..FleetGroup::new(group.spec.clone(), String::new())
    });
    cloud::Fleet::new(Capabilities::new("", ""), groups.collect())
}

fn without_cloud(group: &snapshot::Group) -> Group {
    let instances = group.instances.iter().map(|instance| Instance {
        id: instance.id.clone(),
        standing: instance.standing,
        lifecycle: String::new(),
        power: instance.power,
        launched: None,
        protected: false,
        reasons: Vec::new(),
        node: None,
    });
    Group { spec: group.spec.clone(), pool: None, instances: instances.collect() }
}

fn add_node(instance: &mut Instance, joined: &snapshot::Instance) {
    instance.node.clone_from(&joined.node);
    let on_node = joined.reasons.iter().filter_map(|reason| match reason {
        snapshot::Reason::Annotated => Some(Reason::Annotated),
        snapshot::Reason::HalfDrained => Some(Reason::HalfDrained),
        _ => None,
    });
    let at = usize::from(instance.is_outdated());
    instance.reasons.splice(at..at, on_node);
    if instance.standing == Standing::Leaving {
        instance.reasons.clear();
    }
}

fn groups_in_cloud(specs: &Specs, fleet: &Fleet) -> Vec<Group> {
    let machines: BTreeMap<_, _> = fleet.machines.iter().map(|machine| (&machine.id, machine)).collect();
    let (karpenter, scaling): (Vec<_>, Vec<_>) = fleet.pools.iter().partition(|pool| pool.is_karpenter());
    let pooled: BTreeSet<_> =
        scaling.iter().flat_map(|pool| &pool.members).map(|member| &member.id).collect();
    let templated: BTreeMap<_, _> = karpenter
        .into_iter()
        .flat_map(|pool| pool.members.iter().map(move |member| (&member.id, (pool, member))))
        .collect();
    let group = |spec: InstanceGroup| {
        let pool_name = spec.pool_name(&specs.cluster.name);
        let findable = !spec.is_karpenter() && !spec.spec.role.is_experimental();
        let pool = fleet.pools.iter().find(|pool| findable && pool.name == pool_name);
        // A member that the compute service does not list has terminated, or is too new to be seen.
        let members = pool.into_iter().flat_map(|pool| {
            let machines = &machines;
            pool.members
                .iter()
                .filter_map(move |member| Some((*machines.get(&member.id)?, Some((pool, member)))))
        });
        let outside = fleet.machines.iter().filter(|machine| {
            machine.group.as_ref() == Some(&spec.name)
                && !pooled.contains(&machine.id)
                && (spec.is_karpenter() || pool.is_some() && machine.detached_from.is_some())
        });
        let template_of =
            |machine: &Machine| if spec.is_karpenter() { templated.get(&machine.id).copied() } else { None };
        let instances = members
            .chain(outside.map(|machine| (machine, template_of(machine))))
            .map(|(machine, member)| instance(machine, member))
            .collect();
        Group { pool: pool.map(|pool| Pool { members: Vec::new(), ..pool.clone() }), spec, instances }
    };
    let listed = if specs.groups.is_empty() { groups_in_tags(fleet) } else { specs.groups.clone() };
    listed.into_iter().map(group).collect()
}

fn groups_in_tags(fleet: &Fleet) -> Vec<InstanceGroup> {
    let mut groups = BTreeMap::new();
    for pool in &fleet.pools {
        if let (Some(name), Some(role)) = (&pool.group, pool.role) {
            let mut group = InstanceGroup::named(name.clone(), role);
            group.spec.min_size = pool.min.try_into().ok();
            group.spec.max_size = pool.max.try_into().ok();
            groups.insert(name, group);
        }
    }
    for name in fleet.machines.iter().filter(|machine| machine.karpenter).filter_map(|m| m.group.as_ref()) {
        groups.entry(name).or_insert_with(|| {
            let mut group = InstanceGroup::named(name.clone(), Role::Node);
            group.spec.manager = Some("Karpenter".into());
            group
        });
    }
    groups.into_values().collect()
}

fn instance(machine: &Machine, member: Option<(&Pool, &Member)>) -> Instance {
    let tagged = machine.detached_from.is_some();
    let lifecycle = member.map_or("", |(_, member)| &member.lifecycle);
    let standing = match lifecycle {
        _ if machine.power == Power::ShuttingDown => Standing::Leaving,
        "" | "Detaching" | "Detached" if tagged => Standing::Detached,
        "" | "InService" => Standing::InService,
        "Detaching" | "Detached" => Standing::Leaving,
        state if state.contains("Terminat") => Standing::Leaving,
        state if state.starts_with("Warmed") => Standing::Warm,
        state if state.starts_with("Pending") => Standing::Starting,
        _ => Standing::Standby,
    };
    let mut reasons = Vec::new();
    if let Some((Pool { launch: Some(wants), .. }, member)) = member
        && member.launch.as_ref() != Some(wants)
    {
        reasons.push(Reason::Outdated { has: member.launch.clone(), wants: wants.clone() });
    }
    reasons.extend(tagged.then_some(Reason::Detached));
    Instance {
        id: machine.id.clone(),
        standing,
        lifecycle: lifecycle.to_owned(),
        power: machine.power,
        launched: Some(machine.launched),
        protected: member.is_some_and(|(_, member)| member.protected),
        reasons,
        node: None,
    }
}
