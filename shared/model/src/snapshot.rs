//! Everything known about a cluster at one moment.

mod join;

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use jiff::Timestamp;

use crate::{
    Fault, FaultKind, GroupName, InstanceId, KubeView, NodeName, Role, Skipped, Standing, Unseen,
    budget::Budget,
    cloud::{Backend, Balancer, Capabilities, Membership, Pool, Power},
    node::Node,
    pod::Pod,
    spec::{InstanceGroup, Specs},
};

/// The state store, the cloud and Kubernetes, joined into groups of instances with their Nodes.
///
/// Checks and decisions are plain functions of a snapshot. Whatever was not read is absent from it, and
/// what is absent never counts as healthy.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Snapshot {
    /// The time of day of the reading. Ages of instances and pods are measured against it.
    pub taken: Timestamp,
    /// The stored specs. Without a state store, only the cluster's name.
    pub specs: Arc<Specs>,
    /// The groups, sorted by name.
    pub groups: Vec<Group>,
    /// What the cloud can do. Absent if the cloud was not read: groups then have one instance for each Node.
    pub cloud: Option<Capabilities>,
    /// Absent if Kubernetes was not read.
    pub kube: Option<KubeView>,
    /// Nodes that belong to no instance of any group.
    pub unmatched_nodes: Vec<Arc<Node>>,
    /// The backends of each load balancer that was read.
    pub backends: BTreeMap<Balancer, Vec<Backend>>,
    /// The instances that have all their etcd volumes attached, if volumes were read.
    pub etcd_volumes: Option<BTreeSet<InstanceId>>,
    /// Why the latest launch failed, for groups that are short of instances.
    pub launch_errors: BTreeMap<GroupName, String>,
}

/// An instance group and what runs in it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Group {
    /// The stored spec, or what tags and labels tell of it.
    pub spec: InstanceGroup,
    /// The name under which the provider looked for the pool. Empty if the cloud was not read.
    pub pool_name: String,
    /// Absent if the pool is missing, the cloud was not read, or Karpenter launches the group's instances.
    pub pool: Option<Pool>,
    /// Sorted by id.
    pub instances: Vec<Instance>,
}

impl Group {
    /// The name of the InstanceGroup.
    pub fn name(&self) -> &GroupName {
        &self.spec.name
    }

    /// The role that the InstanceGroup's spec gives.
    pub fn role(&self) -> Role {
        self.spec.spec.role
    }

    /// How many instances the cloud wants it to have. Zero without a pool.
    pub fn desired(&self) -> usize {
        self.pool.as_ref().map_or(0, |pool| pool.desired)
    }

    /// The load balancers that its instances are registered with.
    pub fn balancers(&self) -> &[Balancer] {
        self.pool.as_ref().map_or(&[], |pool| &pool.balancers)
    }

    /// What someone has suspended, if its pool launches nothing for that reason.
    pub fn suspended_launcher(&self) -> Option<&str> {
        self.pool.as_ref()?.suspended_launcher.as_deref()
    }

    /// The instances that count towards its desired size.
    pub fn attached(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| instance.standing.is_attached())
    }
}

/// One machine of a group, with its Node.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Instance {
    /// The cloud never gives this id to another machine, though the Node's name may come back.
    pub id: InstanceId,
    /// Its place in the group.
    pub standing: Standing,
    /// The cloud's own word for that place, for messages only.
    pub state: String,
    /// Whether its pool still lists it.
    pub membership: Membership,
    /// Whether it is running.
    pub power: Power,
    /// When it was last started, if the cloud was read.
    pub launched: Option<Timestamp>,
    /// Whether an autoscaler may not remove it.
    pub protected_from_scale_in: bool,
    /// Set while something delays its termination. It names that thing.
    pub termination_held_by: Option<String>,
    /// Why it needs replacing. Empty if nothing says that it does.
    pub reasons: Vec<Reason>,
    /// Set if the provider cannot tell whether it is outdated. It says why not.
    pub outdated_is_unknown: Option<String>,
    /// Absent until it has joined, and for a bastion.
    pub node: Option<Arc<Node>>,
    /// What the provider wants back when it is asked about this instance. Nothing else reads it.
    pub provider_data: Option<Arc<dyn Any + Send + Sync>>,
}

impl Instance {
    /// Whether a roll without flags would replace it.
    pub fn needs_update(&self) -> bool {
        !self.reasons.is_empty()
    }

    /// Whether it differs from what its group would launch today.
    pub fn is_outdated(&self) -> bool {
        self.reasons.iter().any(|reason| matches!(reason, Reason::Outdated(_)))
    }

    /// Whether the cloud shows that a roll has begun a surge for it.
    pub fn is_marked_for_surge(&self) -> bool {
        self.reasons.contains(&Reason::Detached)
    }

    /// The name of its Node, if it has one.
    pub fn node_name(&self) -> Option<&NodeName> {
        self.node.as_ref().map(|node| &node.name)
    }
}

/// Why an instance needs replacing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// It differs in this way from what its group would launch today.
    Outdated(String),
    /// Its Node has the `needs-update` annotation.
    Annotated,
    /// A roll detached it, or was about to.
    Detached,
    /// A roll began to drain it.
    HalfDrained,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Outdated(difference) => f.write_str(difference),
            Self::Annotated => write!(f, "annotated {}", crate::node::NEEDS_UPDATE),
            Self::Detached => f.write_str("detached by an earlier roll"),
            Self::HalfDrained => f.write_str("half drained by an earlier roll"),
        }
    }
}

impl Snapshot {
    /// The group with this name.
    pub fn group(&self, name: &GroupName) -> Option<&Group> {
        self.groups.iter().find(|group| group.name() == name)
    }

    /// Every instance, with its group.
    pub fn instances(&self) -> impl Iterator<Item = (&Group, &Instance)> {
        self.groups.iter().flat_map(|group| group.instances.iter().map(move |instance| (group, instance)))
    }

    /// The instance with this id, and its group.
    pub fn instance(&self, id: &InstanceId) -> Option<(&Group, &Instance)> {
        self.instances().find(|(_, instance)| instance.id == *id)
    }

    /// The Nodes that were read.
    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.kube.iter().flat_map(|kube| &kube.nodes)
    }

    /// The pods that were read.
    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.kube.iter().flat_map(|kube| &kube.pods)
    }

    /// The pods that were read, by Node.
    pub fn pods_by_node(&self) -> BTreeMap<&NodeName, Vec<&Arc<Pod>>> {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for pod in self.pods() {
            if let Some(node) = &pod.node {
                by_node.entry(node).or_default().push(pod);
            }
        }
        by_node
    }

    /// The budgets that cover `pod`. Fails if budgets were not read.
    pub fn budgets_covering(&self, pod: &Pod) -> Result<Vec<&Budget>, Unseen> {
        let budgets = self.kube.as_ref().and_then(|kube| kube.budgets.as_ref()).ok_or(Unseen)?;
        Ok(budgets.iter().map(|budget| &**budget).filter(|budget| budget.covers(pod)).collect())
    }

    /// What is registered with a load balancer. Fails if that was not read.
    pub fn backends_of(&self, balancer: &Balancer) -> Result<&[Backend], Unseen> {
        self.backends.get(balancer).map(Vec::as_slice).ok_or(Unseen)
    }

    /// Says so if the provider cannot tell of some instance whether it is outdated.
    pub fn skipped_outdated_check(&self) -> Option<Skipped> {
        let reason = self.instances().find_map(|(_, instance)| instance.outdated_is_unknown.as_ref())?;
        Some(Skipped::new("outdated instances", reason))
    }

    /// Whether the API has Nodes and none of them is an instance of this cluster in the cloud.
    pub fn is_of_two_clusters(&self) -> bool {
        self.cloud.is_some()
            && !self.unmatched_nodes.is_empty()
            && self.instances().all(|(_, instance)| instance.node.is_none())
    }

    /// Fails if the cloud has nothing of this cluster, or the API belongs to another.
    pub fn check_identity(&self) -> Result<(), Fault> {
        let Some(Capabilities { pool_noun, account_noun, .. }) = self.cloud else { return Ok(()) };
        if !self.groups.is_empty() && !self.is_of_two_clusters() {
            return Ok(());
        }
        let cause = if self.groups.iter().all(|group| group.pool.is_none()) {
            format!("no {pool_noun} has its tag; check the name, the region and {account_noun}")
        } else {
            format!(
                "the Kubernetes API belongs to another cluster, since none of its Nodes is one of these \
                 instances; check --context and {account_noun}"
            )
        };
        Err(Fault::new(FaultKind::Rejected, format!("find the cluster {}", self.specs.cluster.name), cause))
    }
}
