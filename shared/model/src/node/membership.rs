//! Which instance group a Node belongs to, when the cloud cannot be asked.
//!
//! kOps 1.25 to 1.35 create groups whose Nodes have no instance group label. Such a Node is matched
//! with the stored groups by its other labels and its name.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    GroupName, Role,
    node::{GROUP_LABEL, Node},
    spec::{InstanceGroup, Specs},
};

impl Specs {
    /// The stored groups that `node` may belong to: the one that its label names, or without a label
    /// those of its role that fit it best.
    pub fn groups_that_fit(&self, node: &Node) -> Vec<&InstanceGroup> {
        let label = |key: &str| node.labels.get(key).map(String::as_str);
        if let Some(name) = label(GROUP_LABEL) {
            return self.groups.iter().filter(|group| group.name.as_str() == name).collect();
        }
        let node_pool = label("karpenter.sh/nodepool").or(label("karpenter.sh/provisioner-name"));
        let mut groups: Vec<_> = self.groups.iter().collect();
        groups.retain(|group| group.spec.role == node.role() && group.is_karpenter() == node_pool.is_some());

        // The spec may have changed since the Node was launched, so a hint that fits no group is ignored.
        let mut prefer = |fits: &dyn Fn(&InstanceGroup) -> bool| {
            if groups.iter().any(|group| fits(group)) {
                groups.retain(|group| fits(group));
            }
        };
        prefer(&|group| node_pool == Some(group.name.as_str()));
        prefer(&|group| group.spec.max_size != Some(0));
        if let Some(zone) = label("topology.kubernetes.io/zone") {
            prefer(&|group| self.has_subnet_in(group, zone));
        }
        // Outside AWS a machine's name begins with its group's.
        prefer(&|group| node.name.as_str().starts_with(group.name.as_str()));
        if let Some(machine_type) = label("node.kubernetes.io/instance-type") {
            prefer(&|group| group.spec.machine_type.as_deref() == Some(machine_type));
        }
        groups
    }

    fn has_subnet_in(&self, group: &InstanceGroup, zone: &str) -> bool {
        let mut subnets = self.cluster.spec.subnets.iter();
        subnets
            .any(|subnet| subnet.zone.as_deref() == Some(zone) && group.spec.subnets.contains(&subnet.name))
    }
}

/// Each Node with its group. A worker that fits several groups, or none, goes under its role's name.
///
/// Control-plane groups in one zone look alike, and each should have one Node. Their Nodes are spread
/// evenly, so that a group is left empty only if a Node is missing.
pub(crate) fn assign<'a>(specs: &Specs, nodes: &'a [Arc<Node>]) -> Vec<(GroupName, &'a Arc<Node>)> {
    let mut fitting: Vec<_> = nodes.iter().map(|node| (specs.groups_that_fit(node), node)).collect();
    fitting.sort_by_key(|(groups, node)| (groups.len(), !node.is_ready()));
    let mut sizes = BTreeMap::<GroupName, usize>::new();
    let mut assigned = Vec::new();
    for (groups, node) in fitting {
        let group = match (&groups[..], node.role()) {
            ([only], _) => Some(only),
            (several, Role::ControlPlane) => several.iter().min_by_key(|group| sizes.get(&group.name)),
            _ => None,
        };
        let name = group.map_or_else(|| node.group().into(), |group| group.name.clone());
        *sizes.entry(name.clone()).or_default() += 1;
        assigned.push((name, node));
    }
    assigned
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixture::Example, snapshot::Snapshot, spec::Subnet};

    fn unlabelled() -> Example {
        let mut cluster =
            Example::default().control_plane(3).group("a", Role::Node, 1).group("b", Role::Node, 1);
        for (n, node) in cluster.kube.nodes.iter_mut().enumerate() {
            let node = Arc::make_mut(node);
            node.labels.remove(GROUP_LABEL);
            node.name = format!("i-{n}").into();
        }
        cluster
    }

    /// Each group that has Nodes, with their names.
    fn without_cloud(cluster: Example) -> Vec<String> {
        let snapshot = Snapshot::new(cluster.specs.into(), None, Some(cluster.kube), Example::now());
        let placed = snapshot.instances().filter_map(|(group, it)| Some((group.name(), it.node.as_ref()?)));
        placed.map(|(group, node)| format!("{group} {}", node.name)).collect()
    }

    #[test]
    fn groups_that_look_alike_get_one_control_plane_node_each_and_no_worker() {
        assert_eq!(without_cloud(unlabelled()), ["cp0 i-0", "cp1 i-1", "cp2 i-2", "node i-3", "node i-4"]);
    }

    #[test]
    fn the_zone_and_the_machine_type_tell_groups_apart() {
        let mut cluster = unlabelled();
        cluster.specs.cluster.spec.subnets.push(Subnet { name: "private".into(), zone: Some("z".into()) });
        cluster.specs.groups[0].spec.subnets.push("private".into());
        cluster.node("i-2").labels.insert("topology.kubernetes.io/zone".into(), "z".into());
        cluster.specs.groups[4].spec.machine_type = Some("large".into());
        cluster.node("i-4").labels.insert("node.kubernetes.io/instance-type".into(), "large".into());
        assert_eq!(without_cloud(cluster), ["b i-4", "cp0 i-2", "cp1 i-0", "cp2 i-1", "node i-3"]);
    }

    #[test]
    fn nodes_that_share_a_provider_id_are_two_instances() {
        let mut cluster = unlabelled();
        cluster.node("i-0").provider_id = "other://rack-1/0".into();
        cluster.node("i-4").provider_id = "other://rack-2/0".into();
        let snapshot = Snapshot::new(cluster.specs.into(), None, Some(cluster.kube), Example::now());
        let ids: Vec<_> = snapshot.instances().map(|(_, instance)| instance.id.as_str()).collect();
        assert_eq!(ids, ["i-0", "cp1-0", "cp2-0", "a-0", "i-4"]);
    }
}
