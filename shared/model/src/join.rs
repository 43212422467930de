//! Joins specs, the cloud's lists and Nodes into a [`Snapshot`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use crate::{
    Group, Instance, InstanceId, KubeView, Reason, Role, Snapshot, Standing,
    fleet::{Fleet, Machine, Member, Pool, Power},
    marks::Mark,
    node::{NEEDS_UPDATE, Node, instance_behind, membership},
    spec::{InstanceGroup, Specs},
};

impl Snapshot {
    /// Joins what was read. With no stored groups they come from the cloud's tags, and with no cloud
    /// from the Nodes' labels.
    pub fn join(specs: Arc<Specs>, fleet: Option<&Fleet>, kube: Option<KubeView>, taken: Timestamp) -> Self {
        let nodes = kube.as_ref().map_or(&[][..], |kube| &kube.nodes);
        let mut groups = match fleet {
            Some(fleet) => groups_in_cloud(&specs, fleet, nodes),
            None => groups_of_nodes(&specs, nodes),
        };
        groups.sort_by(|a, b| a.name().cmp(b.name()));
        groups.iter_mut().for_each(|group| group.instances.sort_by(|a, b| a.id.cmp(&b.id)));
        let joined: BTreeSet<_> = groups
            .iter()
            .flat_map(|group| &group.instances)
            .filter_map(|i| Some(&i.node.as_ref()?.name))
            .collect();
        let strays = nodes.iter().filter(|node| !joined.contains(&node.name)).cloned().collect();
        let cloud_seen = fleet.is_some();
        Self {
            taken,
            specs,
            groups,
            cloud_seen,
            kube,
            strays,
            targets: BTreeMap::new(),
            etcd_volumes: None,
            launch_errors: BTreeMap::new(),
        }
    }
}

fn groups_in_cloud(specs: &Specs, fleet: &Fleet, nodes: &[Arc<Node>]) -> Vec<Group> {
    let machines: BTreeMap<_, _> = fleet.machines.iter().map(|machine| (&machine.id, machine)).collect();
    let (karpenter, scaling): (Vec<_>, Vec<_>) = fleet.pools.iter().partition(|pool| pool.is_karpenter());
    let pooled: BTreeSet<_> =
        scaling.iter().flat_map(|pool| &pool.members).map(|member| &member.id).collect();
    let templated: BTreeMap<_, _> = karpenter
        .into_iter()
        .flat_map(|pool| pool.members.iter().map(move |member| (&member.id, (pool, member))))
        .collect();
    let nodes = nodes_by_instance(nodes);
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
            .map(|(machine, member)| instance(machine, member, nodes.get(&machine.id).cloned()))
            .collect();
        Group { pool: pool.map(|pool| Pool { members: Vec::new(), ..pool.clone() }), spec, instances }
    };
    let listed = if specs.groups.is_empty() { groups_in_tags(fleet) } else { specs.groups.clone() };
    listed.into_iter().map(group).collect()
}

/// Each instance's Node. One that we miss would be terminated undrained. Of two, the ready one counts.
fn nodes_by_instance(nodes: &[Arc<Node>]) -> BTreeMap<InstanceId, Arc<Node>> {
    let mut found = BTreeMap::<InstanceId, Arc<Node>>::new();
    for node in nodes {
        let id = instance_behind(&node.provider_id, node.name.as_str());
        if found.get(&id).is_none_or(|other| node.is_ready() || !other.is_ready()) {
            found.insert(id, node.clone());
        }
    }
    found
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

fn instance(machine: &Machine, member: Option<(&Pool, &Member)>, node: Option<Arc<Node>>) -> Instance {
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
    reasons.extend(node.iter().flat_map(|node| node_reasons(node)));
    reasons.extend(tagged.then_some(Reason::Detached));
    if standing == Standing::Leaving {
        reasons.clear();
    }
    Instance {
        id: machine.id.clone(),
        standing,
        lifecycle: lifecycle.to_owned(),
        power: machine.power,
        launched: Some(machine.launched),
        protected: member.is_some_and(|(_, member)| member.protected),
        reasons,
        node,
    }
}

fn node_reasons(node: &Node) -> impl Iterator<Item = Reason> {
    let annotated = node.annotations.contains_key(NEEDS_UPDATE).then_some(Reason::Annotated);
    annotated.into_iter().chain(node.bears(Mark::Drain).then_some(Reason::HalfDrained))
}

fn groups_of_nodes(specs: &Specs, nodes: &[Arc<Node>]) -> Vec<Group> {
    let empty = |spec| Group { spec, pool: None, instances: Vec::new() };
    let mut groups: BTreeMap<_, _> =
        specs.groups.iter().map(|g| (g.name.clone(), empty(g.clone()))).collect();
    let mut uses = BTreeMap::<InstanceId, usize>::new();
    for id in nodes.iter().filter_map(|node| node.instance()) {
        *uses.entry(id).or_default() += 1;
    }
    for (name, node) in membership::assign(specs, nodes) {
        // Findings are tied to an instance by its id, so no two Nodes may share one.
        let own_id = node.instance().filter(|id| uses.get(id) == Some(&1));
        let group =
            groups.entry(name.clone()).or_insert_with(|| empty(InstanceGroup::named(name, node.role())));
        group.instances.push(Instance {
            id: own_id.unwrap_or_else(|| node.name.as_str().into()),
            standing: Standing::InService,
            lifecycle: String::new(),
            power: Power::Running,
            launched: None,
            protected: false,
            reasons: node_reasons(node).collect(),
            node: Some(node.clone()),
        });
    }
    groups.into_values().collect()
}
