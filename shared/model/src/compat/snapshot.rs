//! The released snapshot, which has AWS' states in it, and its conversion to [`crate::snapshot`].

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use jiff::Timestamp;

use super::fleet::{Balancer, Launch, Pool, Power, Target};
use crate::{
    Fault, GroupName, InstanceId, KubeView, NodeName, Role, Standing,
    budget::Budget,
    cloud::{self, Capabilities, Membership, Surge},
    node::Node,
    pod::Pod,
    snapshot,
    spec::{InstanceGroup, Specs},
};

/// Store, cloud and Kubernetes, joined. Whatever was not read is absent, and absent is never healthy.
#[derive(Debug, Clone)]
#[deprecated(note = "use `snapshot::Snapshot`, which fits every cloud")]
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

/// An instance group and what runs in it.
#[derive(Debug, Clone)]
#[deprecated(note = "use `snapshot::Group`, which fits every cloud")]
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
#[deprecated(note = "use `snapshot::Instance`, which fits every cloud")]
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

/// Why an instance needs replacing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[deprecated(note = "use `snapshot::Reason`, which fits every cloud")]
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
            Self::Annotated => snapshot::Reason::Annotated.fmt(f),
            Self::Detached => snapshot::Reason::Detached.fmt(f),
            Self::HalfDrained => snapshot::Reason::HalfDrained.fmt(f),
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

    /// The budgets that cover `pod`. There are none if budgets were not read.
    pub fn budgets_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<Budget>> {
        self.kube.iter().flat_map(|kube| kube.budgets.iter().flatten()).filter(|budget| budget.covers(pod))
    }

    /// Whether the API has Nodes and none of them is an instance of this cluster in the cloud.
    pub fn is_of_two_clusters(&self) -> bool {
        snapshot::Snapshot::from(self).is_of_two_clusters()
    }

    /// Fails if the cloud has nothing of this cluster, or the API belongs to another.
    pub fn check_identity(&self) -> Result<(), Fault> {
        snapshot::Snapshot::from(self).check_identity()
    }
}

/// The released types describe no other cloud.
const AWS: Capabilities = Capabilities {
    surge: Surge::Detach,
    default_max_surge: 1,
    ..Capabilities::new("Auto Scaling group", "the AWS account")
};

impl From<&Snapshot> for snapshot::Snapshot {
    fn from(old: &Snapshot) -> Self {
        let convert_group = |group: &Group| snapshot::Group {
            pool_name: group.spec.pool_name(&old.specs.cluster.name),
            ..group.into()
        };
        Self {
            taken: old.taken,
            specs: old.specs.clone(),
            groups: old.groups.iter().map(convert_group).collect(),
            cloud: old.cloud_seen.then_some(AWS),
            kube: old.kube.clone(),
            unmatched_nodes: old.strays.clone(),
            backends: old
                .targets
                .iter()
                .map(|(balancer, targets)| (balancer.into(), targets.clone()))
                .collect(),
            etcd_volumes: old.etcd_volumes.clone(),
            launch_errors: old.launch_errors.clone(),
        }
    }
}

impl From<&Group> for snapshot::Group {
    fn from(old: &Group) -> Self {
        let hooks: String =
            old.pool.iter().flat_map(|pool| &pool.termination_hooks).map(|hook| format!(" {hook}")).collect();
        let convert_instance = |instance: &Instance| snapshot::Instance {
            termination_held_by: (instance.lifecycle == "Terminating:Wait")
                .then(|| format!("lifecycle hook{hooks}")),
            ..instance.into()
        };
        let convert_pool = |pool: &Pool| cloud::Pool {
            min: pool.min,
            max: pool.max,
            desired: pool.target,
            balancers: pool.balancers.iter().map(Into::into).collect(),
            suspended_launcher: old.suspends("Launch").then(|| "Launch process".into()),
            provider_data: None,
        };
        Self {
            spec: old.spec.clone(),
            pool_name: old.pool.as_ref().map(|pool| pool.name.clone()).unwrap_or_default(),
            pool: old.pool.as_ref().map(convert_pool),
            instances: old.instances.iter().map(convert_instance).collect(),
        }
    }
}

impl From<&Instance> for snapshot::Instance {
    fn from(old: &Instance) -> Self {
        let convert_reason = |reason: &Reason| match reason {
            Reason::Outdated { .. } => snapshot::Reason::Outdated(reason.to_string()),
            Reason::Annotated => snapshot::Reason::Annotated,
            Reason::Detached => snapshot::Reason::Detached,
            Reason::HalfDrained => snapshot::Reason::HalfDrained,
        };
        Self {
            id: old.id.clone(),
            standing: old.standing,
            state: old.lifecycle.clone(),
            membership: match old.lifecycle.as_str() {
                "" => Membership::Unlisted,
                "Detaching" => Membership::Detaching,
                _ => Membership::Listed,
            },
            power: old.power,
            launched: old.launched,
            protected_from_scale_in: old.protected,
            termination_held_by: None,
            reasons: old.reasons.iter().map(convert_reason).collect(),
            outdated_is_unknown: None,
            node: old.node.clone(),
            provider_data: None,
        }
    }
}
