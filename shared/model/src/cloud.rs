//! What a provider reports about a cluster's machines, in terms that fit every cloud.
//!
//! The provider has already interpreted its cloud's states and names. [`Snapshot::new`] only joins the
//! result with the Nodes.
//!
//! [`Snapshot::new`]: crate::snapshot::Snapshot::new

use std::{any::Any, fmt, sync::Arc};

use jiff::Timestamp;

use crate::{InstanceId, spec::InstanceGroup};

/// How a cloud replaces machines, and what it calls things. Decisions read this, never the cloud's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// How a replacement can be launched while the old instance still runs.
    pub surge: Surge,
    /// The `maxSurge` of a group whose spec has none. It is the same as in kOps.
    pub default_max_surge: u32,
    /// Who launches an instance for a group that is short of one.
    pub refill: Refill,
    /// Whether an instance that is replaced in place hands its Node name and provider id to its successor.
    pub reuses_names: bool,
    /// What messages call a [`Pool`].
    pub pool_noun: &'static str,
    /// What messages call the place that the credentials lead to, such as "the project".
    pub account_noun: &'static str,
}

impl Capabilities {
    /// A cloud that cannot surge, refills its groups by itself, and never reuses a name.
    pub const fn new(pool_noun: &'static str, account_noun: &'static str) -> Self {
        Self {
            surge: Surge::Unsupported,
            default_max_surge: 0,
            refill: Refill::Automatic,
            reuses_names: false,
            pool_noun,
            account_noun,
        }
    }
}

/// How a cloud launches a replacement while the old instance still runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Surge {
    /// It cannot, so the old instance goes first.
    Unsupported,
    /// The old instance is taken out of its pool, which then launches another. That also takes it out
    /// of the pool's load balancers. A mark on the instance lets a later run find it.
    Detach,
    /// The pool grows by one instance, and shrinks again when the old one is removed.
    GrowThenShrink,
}

/// Who launches an instance for a group that is short of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refill {
    /// The cloud does, without being asked.
    Automatic,
    /// Nobody does until the provider is asked to.
    OnRequest,
}

/// One reading of the cloud. It may be stale, and parts of it may be older than others.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Fleet {
    /// What the cloud can do.
    pub capabilities: Capabilities,
    /// One entry for each stored instance group. Without a state store, for each group found in the cloud.
    pub groups: Vec<FleetGroup>,
}

impl Fleet {
    /// A reading of a cloud with these capabilities.
    pub fn new(capabilities: Capabilities, groups: Vec<FleetGroup>) -> Self {
        Self { capabilities, groups }
    }
}

/// What the cloud has of one instance group.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FleetGroup {
    /// The stored spec, or what the cloud's tags tell of it.
    pub spec: InstanceGroup,
    /// The name under which the provider looked for the pool.
    pub pool_name: String,
    /// Absent if the pool is missing, or if Karpenter launches the group's machines.
    pub pool: Option<Pool>,
    /// The machines that have not terminated, including those that a roll has detached.
    pub machines: Vec<Machine>,
}

impl FleetGroup {
    /// A group of which nothing has been found yet.
    pub fn new(spec: InstanceGroup, pool_name: String) -> Self {
        Self { spec, pool_name, pool: None, machines: Vec::new() }
    }
}

/// What keeps a group at its size: a scaling group, or several that the provider presents as one.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Pool {
    /// The size below which an autoscaler may not take it.
    pub min: usize,
    /// The size above which an autoscaler may not take it.
    pub max: usize,
    /// How many instances it should have, not counting those that were added for a surge.
    pub desired: usize,
    /// The load balancers that it registers its instances with.
    pub balancers: Vec<Balancer>,
    /// Set while the pool launches nothing. It names what someone has suspended.
    pub suspended_launcher: Option<String>,
    /// What the provider wants back when it is asked to act on this reading. Nothing else reads it.
    pub provider_data: Option<Arc<dyn Any + Send + Sync>>,
}

/// One life of one machine. A machine that is recreated under the same name is another `Machine`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Machine {
    /// The cloud never gives this id to another machine.
    pub id: InstanceId,
    /// The whole `spec.providerID` of its Node. If absent, its Node is the one whose provider id ends in `id`.
    pub provider_id: Option<String>,
    /// Its place in its group.
    pub standing: Standing,
    /// The cloud's own word for that place, for messages only.
    pub state: String,
    /// Whether its pool still lists it.
    pub membership: Membership,
    /// Whether it is running.
    pub power: Power,
    /// When it was last started.
    pub launched: Timestamp,
    /// Whether its pool would launch something different today.
    pub outdated: Outdated,
    /// Whether the cloud shows that a roll has begun a surge for it.
    pub marked_for_surge: bool,
    /// Whether an autoscaler may not remove it.
    pub protected_from_scale_in: bool,
    /// Set while something delays its termination. It names that thing.
    pub termination_held_by: Option<String>,
    /// What the provider wants back when it is asked about this machine. Nothing else reads it.
    pub provider_data: Option<Arc<dyn Any + Send + Sync>>,
}

impl Machine {
    /// A running, up-to-date member of its pool.
    pub fn new(id: InstanceId, launched: Timestamp) -> Self {
        Self {
            id,
            provider_id: None,
            standing: Standing::InService,
            state: String::new(),
            membership: Membership::Listed,
            power: Power::Running,
            launched,
            outdated: Outdated::No,
            marked_for_surge: false,
            protected_from_scale_in: false,
            termination_held_by: None,
            provider_data: None,
        }
    }
}

/// An instance's place in its group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Launched, and not yet in service.
    Starting,
    /// A normal member of its group.
    InService,
    /// Prepared in advance, to be started when the group needs an instance.
    Warm,
    /// Set aside by an operator, or in a state that the provider does not know.
    Standby,
    /// A roll has had its replacement launched. It still runs, and no longer counts towards the group's size.
    Detached,
    /// Being terminated, or being taken out of its group by someone else.
    Leaving,
}

impl Standing {
    /// Whether the instance counts towards its group's desired size.
    pub fn is_attached(self) -> bool {
        matches!(self, Self::Starting | Self::InService)
    }
}

/// Whether a pool lists an instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Membership {
    /// It does.
    Listed,
    /// It does, and is still taking the instance out of its load balancers after a detach.
    Detaching,
    /// No pool does.
    Unlisted,
}

/// A machine's power state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Power {
    /// Powering on.
    Pending,
    /// Powered on.
    Running,
    /// Stopping or stopped. It can be started again.
    Stopped,
    /// Being terminated.
    ShuttingDown,
}

/// Whether a machine differs from what its group would launch today.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outdated {
    /// It is the same.
    No,
    /// It differs in this way.
    Yes(String),
    /// The provider cannot tell, for this reason.
    Unknown(String),
}

/// Something that sends traffic to a group's instances.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Balancer {
    /// What the cloud calls this kind of thing, such as "load balancer".
    pub kind: &'static str,
    /// The short name that messages and the Lease use.
    pub name: String,
    /// What the cloud's API knows it by.
    pub id: String,
}

impl Balancer {
    /// Messages call it `<kind> <name>`.
    pub fn new(kind: &'static str, name: impl Into<String>, id: impl Into<String>) -> Self {
        Self { kind, name: name.into(), id: id.into() }
    }
}

impl fmt::Display for Balancer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

/// One instance on one port of a [`Balancer`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Backend {
    /// The instance that gets the traffic.
    pub id: InstanceId,
    /// Absent where the load balancer has no port for each instance.
    pub port: Option<u16>,
    /// Whether it gets traffic now.
    pub state: BackendState,
}

/// Whether a [`Backend`] gets traffic.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackendState {
    /// It passes its health checks.
    Healthy,
    /// It is registered and does not pass them, or not yet.
    Unhealthy,
    /// It is deregistered, and its open connections are being served to their end.
    Draining,
    /// It gets no traffic, whatever its health.
    Unused,
}
