//! Joins the specs, the cloud's machines and the Nodes into a [`Snapshot`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{Group, Instance, Reason, Snapshot};
use crate::{
    InstanceId, KubeView, Standing,
    cloud::{Fleet, Machine, Membership, Outdated, Power},
    marks::Mark,
    node::{NEEDS_UPDATE, Node, instance_behind, membership},
    spec::{InstanceGroup, Specs},
};

impl Snapshot {
    /// Joins what was read. Without a `fleet`, each Node becomes an instance of the group that it fits.
    pub fn new(specs: Arc<Specs>, fleet: Option<&Fleet>, kube: Option<KubeView>, taken: Timestamp) -> Self {
        let nodes = kube.as_ref().map_or(&[][..], |kube| &kube.nodes);
        let mut groups = match fleet {
            Some(fleet) => groups_in_cloud(fleet, nodes),
            None => groups_of_nodes(&specs, nodes),
        };
        groups.sort_by(|a, b| a.name().cmp(b.name()));
        for group in &mut groups {
            group.instances.sort_by(|a, b| a.id.cmp(&b.id));
        }
        let matched: BTreeSet<_> =
            groups.iter().flat_map(|group| &group.instances).filter_map(Instance::node_name).collect();
        let unmatched_nodes = nodes.iter().filter(|node| !matched.contains(&node.name)).cloned().collect();
        Self {
            taken,
            specs,
            groups,
            cloud: fleet.map(|fleet| fleet.capabilities),
            kube,
            unmatched_nodes,
            backends: BTreeMap::new(),
            etcd_volumes: None,
            launch_errors: BTreeMap::new(),
        }
    }
}

fn groups_in_cloud(fleet: &Fleet, nodes: &[Arc<Node>]) -> Vec<Group> {
    let by_provider_id = index(nodes, |node| node.provider_id.as_str());
    let by_instance_id = index(nodes, |node| instance_behind(&node.provider_id, node.name.as_str()));
    let node_of = |machine: &Machine| match &machine.provider_id {
        Some(provider_id) => by_provider_id.get(provider_id.as_str()).copied(),
        None => by_instance_id.get(&machine.id).copied(),
    };
    let groups = fleet.groups.iter().map(|group| Group {
        spec: group.spec.clone(),
        pool_name: group.pool_name.clone(),
        pool: group.pool.clone(),
        instances: group.machines.iter().map(|machine| instance(machine, node_of(machine))).collect(),
    });
    groups.collect()
}

/// The Nodes by `key`. Of two with the same key the ready one wins, since an instance whose live Node we
/// missed would be terminated without a drain.
fn index<'a, K: Ord>(nodes: &'a [Arc<Node>], key: impl Fn(&'a Node) -> K) -> BTreeMap<K, &'a Arc<Node>> {
    let mut found = BTreeMap::new();
    for node in nodes {
        let best: &mut &Arc<Node> = found.entry(key(node)).or_insert(node);
        if node.is_ready() || !best.is_ready() {
            *best = node;
        }
    }
    found
}

fn instance(machine: &Machine, node: Option<&Arc<Node>>) -> Instance {
    let (mut reasons, mut outdated_is_unknown) = (Vec::new(), None);
    if machine.standing != Standing::Leaving {
        match &machine.outdated {
            Outdated::No => {}
            Outdated::Yes(difference) => reasons.push(Reason::Outdated(difference.clone())),
            Outdated::Unknown(why) => outdated_is_unknown = Some(why.clone()),
        }
        if let Some(node) = node {
            reasons.extend(reasons_on_node(node));
        }
        if machine.marked_for_surge {
            reasons.push(Reason::Detached);
        }
    }
    Instance {
        id: machine.id.clone(),
        standing: machine.standing,
        state: machine.state.clone(),
        membership: machine.membership,
        power: machine.power,
        launched: Some(machine.launched),
        protected_from_scale_in: machine.protected_from_scale_in,
        termination_held_by: machine.termination_held_by.clone(),
        reasons,
        outdated_is_unknown,
        node: node.cloned(),
        provider_data: machine.provider_data.clone(),
    }
}

fn reasons_on_node(node: &Node) -> Vec<Reason> {
    let mut reasons = Vec::new();
    if node.annotations.contains_key(NEEDS_UPDATE) {
        reasons.push(Reason::Annotated);
    }
    if node.has_mark(Mark::Drain) {
        reasons.push(Reason::HalfDrained);
    }
    reasons
}

fn groups_of_nodes(specs: &Specs, nodes: &[Arc<Node>]) -> Vec<Group> {
    let empty = |spec| Group { spec, pool_name: String::new(), pool: None, instances: Vec::new() };
    let mut groups: BTreeMap<_, _> =
        specs.groups.iter().map(|spec| (spec.name.clone(), empty(spec.clone()))).collect();
    let mut nodes_with_id = BTreeMap::<InstanceId, usize>::new();
    for id in nodes.iter().filter_map(|node| node.instance()) {
        *nodes_with_id.entry(id).or_default() += 1;
    }
    for (name, node) in membership::assign(specs, nodes) {
        // Findings are tied to an instance by its id, so no two Nodes may share one.
        let unique_id = node.instance().filter(|id| nodes_with_id.get(id) == Some(&1));
        let group =
            groups.entry(name.clone()).or_insert_with(|| empty(InstanceGroup::named(name, node.role())));
        group.instances.push(Instance {
            id: unique_id.unwrap_or_else(|| node.name.as_str().into()),
            standing: Standing::InService,
            state: String::new(),
            membership: Membership::Unlisted,
            power: Power::Running,
            launched: None,
            protected_from_scale_in: false,
            termination_held_by: None,
            reasons: reasons_on_node(node),
            outdated_is_unknown: None,
            node: Some(node.clone()),
            provider_data: None,
        });
    }
    groups.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Role, fixture::Example};

    #[test]
    fn a_whole_provider_id_tells_apart_machines_that_share_a_name() {
        let mut cluster = Example::default().group("nodes", Role::Node, 2);
        for (name, zone) in [("nodes-0", "b"), ("nodes-1", "a")] {
            cluster.node(name).provider_id = format!("cloud://{zone}/same-name");
        }
        cluster.machine("nodes-0").provider_id = Some("cloud://a/same-name".into());
        cluster.machine("nodes-1").provider_id = Some("cloud://c/same-name".into());
        let snapshot = cluster.snapshot();
        let nodes: Vec<_> = snapshot.instances().map(|(_, instance)| instance.node_name()).collect();
        assert_eq!(nodes, [Some(&"nodes-1".into()), None]);
        assert_eq!(snapshot.unmatched_nodes[0].name.as_str(), "nodes-0");
    }

    #[test]
    fn an_instance_that_may_be_outdated_is_a_skipped_check_and_needs_no_update() {
        let mut cluster = Example::default().group("nodes", Role::Node, 1);
        assert_eq!(cluster.snapshot().skipped_outdated_check(), None);
        cluster.machine("nodes-0").outdated = Outdated::Unknown("the cloud keeps no version".into());
        let snapshot = cluster.snapshot();
        assert!(!snapshot.groups[0].instances[0].needs_update());
        assert_eq!(snapshot.skipped_outdated_check().unwrap().reason, "the cloud keeps no version");
    }
}
