//! What was read about a cluster besides its specs: from the state store, the cloud and the API server.

mod deprecated_api;
mod workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kops_health::skew::Agent;
use kops_model::{
    Fault, FaultKind, GroupName, NodeName,
    node::{GROUP_LABEL, Node},
    snapshot::Snapshot,
    version::Version,
};
use serde_json::Value;

pub(crate) use self::{deprecated_api::DeprecatedApi, workload::LiveWorkload};

/// One part of the [`LiveData`], which a rule can name in its `needs`. Each part is read, or fails, alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    /// The spec that kOps last applied, with its defaults filled in (`cluster-completed.spec`).
    CompletedSpec,
    /// The Kubernetes version that each group would install on an instance launched now.
    NextInstances,
    /// The Nodes, and with them the API servers' versions.
    Nodes,
    /// The versions of the kube-proxy pods.
    KubeProxies,
    /// All Deployments, DaemonSets, StatefulSets and CronJobs.
    Workloads,
    /// The deprecated APIs that clients have requested.
    DeprecatedApis,
    /// The cluster's load balancers that kOps cannot update in place, and so replaces.
    LoadBalancers,
    /// The ConfigMap `kube-system/kube-dns`.
    DnsConfigMap,
    /// The PodDisruptionBudget `kube-system/kube-dns`.
    DnsBudget,
    /// The ClusterRoleBinding `ebs-csi-node-binding`.
    EbsCsiBinding,
    /// The Namespace `kube-system`, in whose annotations kOps records the add-ons it has applied.
    SystemNamespace,
    /// The API group `snapshot.storage.k8s.io`.
    SnapshotApi,
    /// Calico's IPPools.
    CalicoPools,
    /// The names of the PersistentVolumes on NFS.
    NfsVolumes,
}

/// Everything that the rules know of the running cluster. With `-f` nothing is read, and this is the default.
///
/// A part that could not be read is left empty. So before a rule concludes anything from an empty part, it
/// must list that part in its `needs` or ask [`Self::was_read`].
#[derive(Debug, Clone, Default)]
pub(crate) struct LiveData {
    /// How each read went, with the reason if it failed. A need that is absent was never tried.
    reads: BTreeMap<Need, Result<(), String>>,
    first_error: Option<Fault>,
    /// The kOps that last updated the cluster.
    pub(super) last_kops: Option<Version>,
    pub(super) next_instances: BTreeSet<Agent>,
    pub(super) nodes: Vec<Arc<Node>>,
    /// For each Node that fits several groups equally well, those groups.
    possible_groups: BTreeMap<NodeName, Vec<GroupName>>,
    pub(super) api_servers: Vec<Version>,
    pub(super) kube_proxies: BTreeSet<Agent>,
    pub(super) workloads: Vec<LiveWorkload>,
    pub(super) deprecated_apis: Vec<DeprecatedApi>,
    pub(super) outdated_balancers: Vec<String>,
    /// The names of the images that groups give by id. An id that could not be looked up is absent.
    pub(super) image_names: BTreeMap<String, String>,
    /// By the name of each etcd cluster, the age of its newest backup, or why its backups are stale. It is
    /// empty unless they were read.
    pub(super) backups: BTreeMap<String, Result<Duration, String>>,
    /// The raw JSON of the needs that have no field above.
    objects: BTreeMap<Need, Vec<Value>>,
}

impl LiveData {
    pub(crate) fn was_read(&self, need: Need) -> bool {
        self.why_missing(need).is_none()
    }

    /// Why `need` was not read, or `None` if it was.
    pub(crate) fn why_missing(&self, need: Need) -> Option<&str> {
        match self.reads.get(&need) {
            Some(Ok(())) => None,
            Some(Err(reason)) => Some(reason),
            None => Some("needs the live cluster"),
        }
    }

    /// The first error that keeps the check from passing. See [`Self::value_or_empty`].
    pub(crate) fn first_error(&self) -> Option<&Fault> {
        self.first_error.as_ref()
    }

    pub(crate) fn oldest_api_server(&self) -> Option<&Version> {
        self.api_servers.iter().min_by_key(|version| version.numbers())
    }

    /// The objects that were read for `need`. A need for one named object has none if that does not exist.
    pub(crate) fn objects(&self, need: Need) -> &[Value] {
        self.objects.get(&need).map_or(&[], Vec::as_slice)
    }

    /// The value of [`Need::CompletedSpec`], or `null` if it was not read.
    pub(crate) fn completed_spec(&self) -> &Value {
        self.objects(Need::CompletedSpec).first().unwrap_or(&Value::Null)
    }

    /// The Nodes that belong to a group, and those that may belong to it.
    pub(crate) fn nodes_of<'a>(&'a self, group: &'a str) -> impl Iterator<Item = &'a Arc<Node>> {
        self.nodes.iter().filter(move |node| match self.possible_groups.get(&node.name) {
            Some(groups) => groups.contains(&group.into()),
            None => node.group() == group,
        })
    }

    /// Finds each Node's group, from the cloud or else from the specs. The rules read the group from a
    /// label that many clusters lack, so this sets the label on our copy of the Node.
    pub(super) fn assign_node_groups(&mut self, snapshot: &Snapshot) {
        let mut in_cloud = BTreeMap::new();
        if snapshot.cloud.is_some() {
            let joined = snapshot.instances().filter_map(|(group, it)| Some((it.node.as_ref()?, group)));
            in_cloud.extend(joined.map(|(node, group)| (&node.name, &group.spec)));
        }
        for node in &mut self.nodes {
            let groups = match in_cloud.get(&node.name) {
                Some(group) => vec![*group],
                None => snapshot.specs.groups_that_fit(node),
            };
            match groups[..] {
                [] => {}
                [only] => {
                    Arc::make_mut(node).labels.insert(GROUP_LABEL.into(), only.name.to_string());
                }
                _ => {
                    let names = groups.iter().map(|group| group.name.clone()).collect();
                    self.possible_groups.insert(node.name.clone(), names);
                }
            }
        }
    }

    /// Records whether `need` was read, and returns its [value, or an empty one](Self::value_or_empty).
    pub(super) fn record<T: Default>(&mut self, need: Need, result: Result<T, Fault>) -> T {
        self.reads.insert(need, result.as_ref().map(|_| ()).map_err(Fault::to_string));
        self.value_or_empty(result)
    }

    /// Records whether `need` was read, and keeps its [objects](Self::objects).
    pub(super) fn record_objects(&mut self, need: Need, result: Result<Vec<Value>, Fault>) {
        let objects = self.record(need, result);
        self.objects.insert(need, objects);
    }

    /// Returns the value of a read, or an empty value if the read failed. A missing permission or file only
    /// makes rules skip. Any other error also keeps the check from passing, so the first of those is kept.
    pub(super) fn value_or_empty<T: Default>(&mut self, result: Result<T, Fault>) -> T {
        result.unwrap_or_else(|fault| {
            if !matches!(fault.kind, FaultKind::Denied | FaultKind::NotFound) {
                self.first_error.get_or_insert(fault);
            }
            T::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use kops_model::{Role, fixture::Example};

    use super::*;

    #[test]
    fn a_node_without_a_group_label_counts_for_each_group_that_it_may_be_in() {
        let mut cluster = Example::default().control_plane(2).group("nodes", Role::Node, 1);
        for (n, node) in cluster.kube.nodes.iter_mut().enumerate() {
            Arc::make_mut(node).labels.remove(GROUP_LABEL);
            Arc::make_mut(node).name = format!("i-{n}").into();
        }
        let members = |fleet| {
            let mut live = LiveData { nodes: cluster.kube.nodes.clone(), ..LiveData::default() };
            let (specs, kube) = (cluster.specs.clone().into(), Some(cluster.kube.clone()));
            live.assign_node_groups(&Snapshot::new(specs, fleet, kube, Example::now()));
            ["cp0", "cp1", "nodes"].map(|group| {
                live.nodes_of(group).map(|node| node.name.as_str()).collect::<Vec<_>>().join(" ")
            })
        };
        assert_eq!(members(Some(&cluster.fleet)), ["i-0", "i-1", "i-2"]);
        assert_eq!(members(None), ["i-0 i-1", "i-0 i-1", "i-2"]);
    }
}
