//! The lists that AWS gives, as they were released. [`crate::cloud`] replaces this module.

use std::{collections::BTreeSet, fmt};

use jiff::Timestamp;

pub use crate::cloud::{Backend as Target, BackendState as TargetState, Power};
use crate::{GroupName, InstanceId, Role, cloud};

/// The tag that kOps puts on an instance before it detaches it. The value is the pool's name.
pub const DETACHED_TAG: &str = "kops.k8s.io/detached-from-asg";

/// One reading of the cloud. Its two lists come from different services, so either may lag the other.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Fleet {
    /// The scaling groups with the cluster's tag, less those being deleted, and any [`Pool::of_karpenter`].
    pub pools: Vec<Pool>,
    /// The cluster's machines, less those that have terminated.
    pub machines: Vec<Machine>,
}

/// A cloud's scaling group: on AWS, an Auto Scaling group.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pool {
    /// The cloud's name for it.
    pub name: String,
    /// The instance group that its tags name.
    pub group: Option<GroupName>,
    /// The role that its tags name.
    pub role: Option<Role>,
    /// Its least size.
    pub min: usize,
    /// Its greatest size.
    pub max: usize,
    /// Its desired capacity, in instances even where its sizes are in weighted units.
    pub target: usize,
    /// What its next instance would be launched from, with version aliases resolved.
    pub launch: Option<Launch>,
    /// Its suspended processes, such as `Launch`.
    pub suspended: BTreeSet<String>,
    /// The load balancers that it registers its instances with.
    pub balancers: Vec<Balancer>,
    /// Its instances, those of its warm pool included.
    pub members: Vec<Member>,
    /// The lifecycle hooks that run on termination. Read only while one of them holds a member.
    pub termination_hooks: Vec<String>,
}

/// No Auto Scaling group can have a colon in its name.
const KARPENTER_PREFIX: &str = "karpenter:";

impl Pool {
    /// The record of a Karpenter group that launches from a template of kOps'. It is no scaling group, and
    /// only says what the members were launched from and what the next one would be.
    pub fn of_karpenter(group: GroupName, launch: Launch, members: Vec<Member>) -> Self {
        let name = format!("{KARPENTER_PREFIX}{group}");
        Self { name, group: Some(group), launch: Some(launch), members, ..Self::default() }
    }

    /// Whether it was made by [`Pool::of_karpenter`].
    pub fn is_karpenter(&self) -> bool {
        self.name.starts_with(KARPENTER_PREFIX)
    }
}

/// What an instance is launched from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Launch {
    /// One version of a launch template.
    Template {
        /// The template's id.
        id: String,
        /// The version's number.
        version: String,
    },
    /// A launch configuration, by name.
    Configuration(String),
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Template { id, version } => write!(f, "{id}:{version}"),
            Self::Configuration(name) => f.write_str(name),
        }
    }
}

/// A pool's record of one instance.
#[derive(Debug, Clone, PartialEq)]
pub struct Member {
    /// The instance.
    pub id: InstanceId,
    /// The lifecycle state as the cloud spells it: `InService`, `Warmed:Stopped`, `Terminating:Wait`.
    pub lifecycle: String,
    /// What it was launched from. Absent once that has been deleted.
    pub launch: Option<Launch>,
    /// Whether it is protected from scale-in.
    pub protected: bool,
}

/// The compute service's record of one instance.
#[derive(Debug, Clone, PartialEq)]
pub struct Machine {
    /// The instance.
    pub id: InstanceId,
    /// Its power state.
    pub power: Power,
    /// When it was last started.
    pub launched: Timestamp,
    /// The instance group that its tags name.
    pub group: Option<GroupName>,
    /// The value of [`DETACHED_TAG`].
    pub detached_from: Option<String>,
    /// Whether its tags say that Karpenter launched it.
    pub karpenter: bool,
}

/// Something that sends traffic to instances.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Balancer {
    /// A target group, by ARN.
    TargetGroup(String),
    /// A classic load balancer, by name.
    Classic(String),
}

impl fmt::Display for Balancer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        cloud::Balancer::from(self).fmt(f)
    }
}

const TARGET_GROUP: &str = "target group";

impl From<&Balancer> for cloud::Balancer {
    fn from(balancer: &Balancer) -> Self {
        match balancer {
            Balancer::TargetGroup(arn) => Self::new(TARGET_GROUP, arn.split('/').nth(1).unwrap_or(arn), arn),
            Balancer::Classic(name) => Self::new("load balancer", name, name),
        }
    }
}

impl From<&cloud::Balancer> for Balancer {
    fn from(balancer: &cloud::Balancer) -> Self {
        let id = balancer.id.clone();
        if balancer.kind == TARGET_GROUP { Self::TargetGroup(id) } else { Self::Classic(id) }
    }
}
