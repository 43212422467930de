//! What is known of a cluster besides its specs. Offline it is empty.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kops_health::skew::Agent;
use kops_model::{
    Fault, FaultKind, GroupName, NodeName, Snapshot,
    node::{GROUP_LABEL, Node},
    pod::{Workload, is_from_kops},
    version::Version,
};
use serde_json::Value;

const OFFLINE: &str = "needs the live cluster";

/// Something that a rule needs to have been read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    /// The spec with the defaults in force.
    CompletedSpec,
    /// What each group's next instance would run.
    NextInstances,
    /// The Nodes, and with them the API servers' versions.
    Nodes,
    KubeProxies,
    Workloads,
    /// The deprecated APIs that were asked for.
    DeprecatedApis,
    LoadBalancers,
    DnsConfigMap,
    DnsBudget,
    EbsCsiBinding,
    SystemNamespace,
    SnapshotApi,
    CalicoPools,
    NfsVolumes,
}

/// What was read from the state store, the cloud and the API.
#[derive(Debug, Clone, Default)]
pub(crate) struct LiveData {
    /// For each need that was tried, why it is missing, if it is.
    outcomes: BTreeMap<Need, Option<String>>,
    failure: Option<Fault>,
    pub(super) last_kops: Option<Version>,
    /// The Kubernetes minor that each group would launch.
    pub(super) next_instances: BTreeSet<Agent>,
    pub(super) nodes: Vec<Arc<Node>>,
    /// The groups that a Node may belong to, where it could not be placed in one.
    possible_groups: BTreeMap<NodeName, Vec<GroupName>>,
    pub(super) api_servers: Vec<Version>,
    pub(super) kube_proxies: BTreeSet<Agent>,
    pub(super) workloads: Vec<LiveWorkload>,
    pub(super) deprecated_apis: Vec<DeprecatedApi>,
    /// The names of the network load balancers that have no security group.
    pub(super) nlbs_without_security_group: Vec<String>,
    /// The objects of the other needs, where there are any.
    pub(super) objects: BTreeMap<Need, Vec<Value>>,
}

impl LiveData {
    pub(crate) fn was_read(&self, need: Need) -> bool {
        self.why_missing(need).is_none()
    }

    /// Why `need` was not read, if it was not.
    pub(crate) fn why_missing(&self, need: Need) -> Option<&str> {
        self.outcomes.get(&need).map_or(Some(OFFLINE), Option::as_deref)
    }

    /// The first source that failed for another reason than a missing right.
    pub(crate) fn failure(&self) -> Option<&Fault> {
        self.failure.as_ref()
    }

    /// The kOps that last updated the cluster.
    pub(crate) fn last_kops(&self) -> Option<Version> {
        self.last_kops.clone()
    }

    /// The version of the oldest API server.
    pub(crate) fn running_kubernetes(&self) -> Option<Version> {
        self.api_servers.iter().min_by_key(|version| version.numbers()).cloned()
    }

    /// What was found for a need that is a named object or a list.
    pub(crate) fn objects(&self, need: Need) -> &[Value] {
        self.objects.get(&need).map_or(&[], Vec::as_slice)
    }

    /// The `spec` with the defaults in force, or `null`.
    pub(crate) fn completed_spec(&self) -> &Value {
        self.objects(Need::CompletedSpec).first().unwrap_or(&Value::Null)
    }

    /// The Nodes that belong to a group, or may.
    pub(crate) fn nodes_of<'a>(&'a self, group: &'a str) -> impl Iterator<Item = &'a Arc<Node>> {
        self.nodes.iter().filter(move |node| match self.possible_groups.get(&node.name) {
            Some(groups) => groups.contains(&group.into()),
            None => node.group() == group,
        })
    }

    /// Finds each Node's group, from the cloud or else from the specs. The rules read it from the Node's
    /// label, which many clusters lack, so our copy of the Node is given one.
    pub(super) fn assign_node_groups(&mut self, snapshot: &Snapshot) {
        let mut in_cloud = BTreeMap::new();
        if snapshot.cloud_seen {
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
                [only] => _ = Arc::make_mut(node).labels.insert(GROUP_LABEL.into(), only.name.to_string()),
                _ => {
                    let names = groups.iter().map(|group| group.name.clone()).collect();
                    self.possible_groups.insert(node.name.clone(), names);
                }
            }
        }
    }

    /// Notes how the reading of `need` went, and gives what was read, or nothing.
    pub(super) fn record<T: Default>(&mut self, need: Need, read: Result<T, Fault>) -> T {
        self.outcomes.insert(need, read.as_ref().err().map(Fault::to_string));
        self.optional(read)
    }

    /// Gives what was read, or nothing. Only a missing right or a missing file is no failure.
    pub(super) fn optional<T: Default>(&mut self, read: Result<T, Fault>) -> T {
        read.unwrap_or_else(|fault| {
            if !matches!(fault.kind, FaultKind::Denied | FaultKind::NotFound) {
                self.failure.get_or_insert(fault);
            }
            T::default()
        })
    }
}

/// What the rules read of a workload and its pod template.
#[derive(Debug, Clone, Default)]
pub(crate) struct LiveWorkload {
    pub(crate) workload: Workload,
    /// Whether it is one of kOps' add-ons, which the upgrade itself replaces.
    pub(crate) from_kops: bool,
    pub(crate) scaled_to_zero: bool,
    pub(crate) images: Vec<String>,
    /// The ways in which it can be placed, each with the labels that a Node must then have.
    pub(crate) placements: Vec<Vec<String>>,
    /// The keys of the taints that it tolerates. An empty one stands for all.
    pub(crate) tolerates: Vec<String>,
    pub(crate) has_alpha_tolerations: bool,
    pub(crate) mounts_nfs: bool,
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

impl LiveWorkload {
    pub(super) fn of(kind: &str, object: &Value) -> Self {
        let metadata = &object["metadata"];
        let template =
            object.pointer("/spec/jobTemplate/spec/template").unwrap_or(&object["spec"]["template"]);
        let pod = &template["spec"];
        let selected =
            || pod["nodeSelector"].as_object().into_iter().flat_map(|labels| labels.keys().cloned());
        let affinity = &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let terms = each(&affinity["nodeSelectorTerms"]).map(|term| {
            let wanted = each(&term["matchExpressions"])
                .filter(|it| it["operator"] == "In" || it["operator"] == "Exists");
            wanted.map(|it| text(&it["key"])).chain(selected()).collect()
        });
        let mut placements: Vec<Vec<_>> = terms.collect();
        if placements.is_empty() {
            placements.push(selected().collect());
        }
        let for_scheduling = |it: &&Value| matches!(it["effect"].as_str(), None | Some("" | "NoSchedule"));
        Self {
            workload: Workload {
                kind: kind.into(),
                namespace: text(&metadata["namespace"]),
                name: text(&metadata["name"]),
            },
            from_kops: is_from_kops(|key| metadata["labels"][key].as_str()),
            scaled_to_zero: object["spec"]["replicas"] == 0,
            images: each(&pod["containers"]).map(|it| text(&it["image"])).collect(),
            placements,
            tolerates: each(&pod["tolerations"]).filter(for_scheduling).map(|it| text(&it["key"])).collect(),
            has_alpha_tolerations:
                template["metadata"]["annotations"]["scheduler.alpha.kubernetes.io/tolerations"].is_string(),
            mounts_nfs: each(&pod["volumes"]).any(|volume| volume["nfs"].is_object()),
        }
    }
}

/// A deprecated API that an API server was asked for since it started.
#[derive(Debug, Clone)]
pub(crate) struct DeprecatedApi {
    /// Such as `policy/v1beta1 podsecuritypolicies`.
    pub(crate) api: String,
    /// The Kubernetes minor that removes it.
    pub(crate) removed_in: u64,
}

impl DeprecatedApi {
    pub(super) const METRIC: &str = "apiserver_requested_deprecated_apis";

    /// Reads a sample of [`Self::METRIC`]. `None` for an API whose removal is not planned.
    pub(super) fn parse(sample: &str) -> Option<Self> {
        let label = |name: &str| {
            sample
                .split(['{', ',', '}'])
                .find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'))
        };
        let api = format!("{}/{} {}", label("group")?, label("version")?, label("resource")?);
        let removed_in = label("removed_release")?.parse::<Version>().ok()?.minor();
        Some(Self { api: api.trim_start_matches('/').into(), removed_in })
    }
}

#[cfg(test)]
mod tests {
    use kops_model::{Role, example::Example};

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
            live.assign_node_groups(&Snapshot::join(specs, fleet, kube, Example::now()));
            ["cp0", "cp1", "nodes"].map(|group| {
                live.nodes_of(group).map(|node| node.name.as_str()).collect::<Vec<_>>().join(" ")
            })
        };
        assert_eq!(members(Some(&cluster.fleet)), ["i-0", "i-1", "i-2"]);
        assert_eq!(members(None), ["i-0 i-1", "i-0 i-1", "i-2"]);
    }
}
