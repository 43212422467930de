//! Everything known about a cluster at one moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Fault, FaultKind, GroupName, InstanceId, NodeName, Role,
    budget::Budget,
    fleet::{Balancer, Launch, Pool, Power, Target},
    node::Node,
    pod::{EmptyWorkload, Pod, SystemImage},
    spec::{InstanceGroup, Specs},
};

/// Store, cloud and Kubernetes, joined. Whatever was not read is absent, and absent is never healthy.
#[derive(Debug, Clone)]
pub struct Snapshot {
    /// When it was taken.
    pub taken: Timestamp,
    /// The stored specs.
    pub specs: Arc<Specs>,
    /// The groups, sorted by name.
    pub groups: Vec<Group>,
    /// Whether the cloud was read. If not, groups hold one instance for each of their Nodes.
    pub cloud_seen: bool,
    /// What Kubernetes said, if it was read.
    pub kube: Option<KubeView>,
    /// Nodes that belong to no instance of any group.
    pub strays: Vec<Arc<Node>>,
    /// The targets of each load balancer that was read.
    pub targets: BTreeMap<Balancer, Vec<Target>>,
    /// The instances that have all their etcd volumes attached, if volumes were read.
    pub etcd_volumes: Option<BTreeSet<InstanceId>>,
    /// Why the latest launch failed, for groups that are short of instances.
    pub launch_errors: BTreeMap<GroupName, String>,
}

/// Something was not read. It stands in place of an empty list, which would say that there is nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unseen;

/// One reading of the Kubernetes API.
#[derive(Debug, Clone, Default)]
pub struct KubeView {
    /// Every Node.
    pub nodes: Vec<Arc<Node>>,
    /// The pods that the reader needs, which may be fewer than all.
    pub pods: Vec<Arc<Pod>>,
    /// Every disruption budget, if they were read.
    pub budgets: Option<Vec<Arc<Budget>>>,
    /// Critical workloads that have no pods.
    pub empty_workloads: Vec<EmptyWorkload>,
    /// The images of the workloads in `kube-system`, if they were read.
    pub system_images: Vec<SystemImage>,
    /// What each control-plane Node's own API server answered.
    pub probes: BTreeMap<NodeName, Probe>,
    /// When each silent Node last renewed its Lease, where that could be read.
    pub heartbeats: BTreeMap<NodeName, String>,
}

/// The answer of one API server's `/readyz`, asked through the pod proxy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probe {
    /// It is ready, so it can read from its etcd member.
    Passed,
    /// It is not ready or did not answer, for this reason.
    Failed(String),
    /// The proxy is not open to us, for this reason.
    Closed(String),
}

/// An instance group and what runs in it.
#[derive(Debug, Clone)]
pub struct Group {
    /// Its stored spec, or what tags and labels tell of it.
    pub spec: InstanceGroup,
    /// Its scaling group, without the members, which are in `instances`.
    pub pool: Option<Pool>,
    /// Its instances, sorted by id.
    pub instances: Vec<Instance>,
}

impl Group {
    /// Its name.
    pub fn name(&self) -> &GroupName {
        &self.spec.name
    }

    /// Its role.
    pub fn role(&self) -> Role {
        self.spec.spec.role
    }

    /// How many instances the cloud wants it to have. Zero without a scaling group.
    pub fn target(&self) -> usize {
        self.pool.as_ref().map_or(0, |pool| pool.target)
    }

    /// The load balancers that its instances are registered with.
    pub fn balancers(&self) -> &[Balancer] {
        self.pool.as_ref().map_or(&[], |pool| &pool.balancers)
    }

    /// Whether a process of its scaling group, such as `Launch`, is suspended.
    pub fn suspends(&self, process: &str) -> bool {
        self.pool.as_ref().is_some_and(|pool| pool.suspended.contains(process))
    }

    /// Its instances that count towards its target.
    pub fn attached(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().filter(|instance| instance.standing.is_attached())
    }
}

/// One machine of a group.
#[derive(Debug, Clone)]
pub struct Instance {
    /// Its id.
    pub id: InstanceId,
    /// Its place in the group.
    pub standing: Standing,
    /// Its lifecycle state as the cloud spells it. Empty outside a scaling group.
    pub lifecycle: String,
    /// Its power state.
    pub power: Power,
    /// When it was last started, if the cloud was read.
    pub launched: Option<Timestamp>,
    /// Whether it is protected from scale-in.
    pub protected: bool,
    /// Why it needs replacing. Empty if it is up to date.
    pub reasons: Vec<Reason>,
    /// Its Node.
    pub node: Option<Arc<Node>>,
}

impl Instance {
    /// Whether it should be replaced.
    pub fn needs_update(&self) -> bool {
        !self.reasons.is_empty()
    }

    /// Whether it was launched from something else than its group launches now.
    pub fn is_outdated(&self) -> bool {
        self.reasons.iter().any(|reason| matches!(reason, Reason::Outdated { .. }))
    }
}

/// An instance's place in its group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Launched, and not yet in service.
    Starting,
    /// In service.
    InService,
    /// In the warm pool.
    Warm,
    /// Set aside: in standby, or in a state that we do not know.
    Standby,
    /// Taken out of its scaling group by a roll, and still running.
    Detached,
    /// On its way out.
    Leaving,
}

impl Standing {
    /// Whether it counts towards its group's target.
    pub fn is_attached(self) -> bool {
        matches!(self, Self::Starting | Self::InService)
    }
}

/// Why an instance needs replacing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reason {
    /// It was launched from something else than its group now uses.
    Outdated {
        /// What it was launched from, unless that has been deleted.
        has: Option<Launch>,
        /// What its group uses.
        wants: Launch,
    },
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
            Self::Outdated {
                has: Some(Launch::Template { id, version: old }),
                wants: Launch::Template { id: wanted, version: new },
            } if id == wanted => write!(f, "launch template version {old}, now {new}"),
            Self::Outdated { has: Some(has), wants } => write!(f, "launched from {has}, now {wants}"),
            Self::Outdated { has: None, wants } => write!(f, "launched from something deleted, now {wants}"),
            Self::Annotated => write!(f, "annotated {}", crate::node::NEEDS_UPDATE),
            Self::Detached => f.write_str("detached by an earlier roll"),
            Self::HalfDrained => f.write_str("half drained by an earlier roll"),
        }
    }
}

/// A check that was not made.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Skipped {
    /// The check.
    pub check: String,
    /// Why not.
    pub reason: String,
}

impl Skipped {
    /// Says that `check` was not made, and why.
    pub fn new(check: &str, reason: impl fmt::Display) -> Self {
        Self { check: check.to_owned(), reason: reason.to_string() }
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

    /// The budgets that cover `pod`.
    pub fn budgets_covering(&self, pod: &Pod) -> Result<Vec<&Budget>, Unseen> {
        let budgets = self.kube.as_ref().and_then(|kube| kube.budgets.as_ref()).ok_or(Unseen)?;
        Ok(budgets.iter().map(|budget| &**budget).filter(|budget| budget.covers(pod)).collect())
    }

    /// What is registered with a load balancer.
    pub fn targets_of(&self, balancer: &Balancer) -> Result<&[Target], Unseen> {
        self.targets.get(balancer).map(Vec::as_slice).ok_or(Unseen)
    }

    /// The budgets that cover `pod`. There are none if budgets were not read.
    #[deprecated(note = "use `budgets_covering`, which tells no budgets from unread budgets")]
    pub fn budgets_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<Budget>> {
        self.kube.iter().flat_map(|kube| kube.budgets.iter().flatten()).filter(|budget| budget.covers(pod))
    }

    /// Whether the API has Nodes and none of them is an instance of this cluster in the cloud.
    pub fn is_of_two_clusters(&self) -> bool {
        self.cloud_seen
            && !self.strays.is_empty()
            && self.instances().all(|(_, instance)| instance.node.is_none())
    }

    /// Fails if the cloud has nothing of this cluster, or the API belongs to another.
    pub fn check_identity(&self) -> Result<(), Fault> {
        let finds_nothing = self.cloud_seen && self.groups.is_empty();
        if !finds_nothing && !self.is_of_two_clusters() {
            return Ok(());
        }
        let cause = if self.groups.iter().all(|group| group.pool.is_none()) {
            "no Auto Scaling group has its tag; check the name, the region and the AWS account"
        } else {
            "the Kubernetes API belongs to another cluster, since none of its Nodes is one of these instances; check --context and the AWS account"
        };
        Err(Fault::new(FaultKind::Rejected, format!("find the cluster {}", self.specs.cluster.name), cause))
    }
}
