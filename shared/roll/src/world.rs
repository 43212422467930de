//! What a roll acts through. A live cluster implements these traits, and so does the simulator.
//!
//! A write is one request with no retry: after a failure the roll looks again and decides afresh, so
//! nothing is repeated on the strength of an old reading. Every method must return within a deadline.

#![allow(async_fn_in_trait, reason = "a roll runs on one task, so its futures need not be Send")]

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use kops_etcd::{restore::QueuedRestore, stored::Stored};
use kops_model::{
    Fault, FaultKind, InstanceId, KubeView, NodeName, Probe,
    fleet::{Balancer, Fleet, Target},
    lease::Lease,
    marks::NodePatch,
    node::Node,
    pod::{Eviction, Pod},
};

use crate::event::{Event, Subject};

/// The cloud. Any read may be stale.
pub trait Cloud {
    /// The cluster's pools and machines.
    async fn fleet(&self) -> Result<Fleet, Fault>;
    /// Like [`Cloud::fleet`], but details that cost a call for each pool need be fresh only for `pools`.
    async fn fleet_watching(&self, _pools: &BTreeSet<String>) -> Result<Fleet, Fault> {
        self.fleet().await
    }
    /// What is registered with a load balancer.
    async fn targets(&self, balancer: &Balancer) -> Result<Vec<Target>, Fault>;
    /// The instances that have all their etcd volumes attached.
    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault>;
    /// Why a pool's latest launch failed, if it did.
    async fn launch_error(&self, pool: &str) -> Result<Option<String>, Fault>;
    /// A pool's own replacement of its instances, if one is under way.
    async fn active_refresh(&self, pool: &str) -> Result<Option<String>, Fault>;
    /// The end of an instance's console output.
    async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault>;
    /// What the state store says about etcd, if there is a store.
    async fn stored_etcd(&self) -> Result<Option<Stored>, Fault>;
    /// The restores that are queued for etcd-manager in the state store.
    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault> {
        Err(unsupported("read the queued restores"))
    }
    /// Whether the compute service would refuse to terminate the instance. Its pool would not.
    async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault> {
        Err(unsupported(&format!("read the termination protection of {id}")))
    }
    /// Fails if terminating the instance would be denied.
    async fn may_terminate(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Fails if tagging the instance would be denied.
    async fn may_tag(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Sets kOps' detach tag.
    async fn tag_detached(&self, id: &InstanceId, pool: &str) -> Result<(), Fault>;
    /// Removes kOps' detach tag.
    async fn untag_detached(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Takes an instance out of its pool, which launches another. One that is already out is no error.
    async fn detach(&self, pool: &str, id: &InstanceId) -> Result<(), Fault>;
    /// Terminates an instance through the compute service. One that is gone is no error.
    async fn terminate(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Terminates an instance through its pool, which runs its hooks and launches another.
    async fn terminate_in_pool(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Starts to take targets out of a load balancer.
    async fn deregister(&self, balancer: &Balancer, targets: &[Target]) -> Result<(), Fault>;
    /// Puts an instance into a load balancer.
    async fn register(&self, balancer: &Balancer, id: &InstanceId) -> Result<(), Fault>;
    /// Puts targets into a load balancer, each on its port.
    async fn register_targets(&self, balancer: &Balancer, targets: &[Target]) -> Result<(), Fault> {
        for target in targets {
            self.register(balancer, &target.id).await?;
        }
        Ok(())
    }
}

fn unsupported(step: &str) -> Fault {
    Fault::new(FaultKind::Rejected, step, "this connection does not offer it")
}

/// A right in Kubernetes.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the fields are those of an access review")]
pub struct Right {
    pub verb: &'static str,
    pub group: &'static str,
    pub resource: &'static str,
    pub namespace: Option<&'static str>,
    pub name: Option<&'static str>,
}

/// Kubernetes. Only [`Cluster::view`] may be stale.
pub trait Cluster {
    /// All Nodes, pods and budgets, from a cache. Good for waiting, never the ground for a disruption.
    async fn view(&self) -> Result<KubeView, Fault>;
    /// Resolves once the cache differs from the last view. It alone has no deadline.
    async fn changed(&self);
    /// Tells the cache that it has fallen behind.
    fn resync(&self);
    /// All Nodes.
    async fn nodes(&self) -> Result<Vec<Arc<Node>>, Fault>;
    /// One Node.
    async fn node(&self, name: &NodeName) -> Result<Option<Node>, Fault>;
    /// The pods bound to a Node.
    async fn pods_on(&self, name: &NodeName) -> Result<Vec<Arc<Pod>>, Fault>;
    /// The static pods of the control plane.
    async fn control_plane_pods(&self) -> Result<Vec<Arc<Pod>>, Fault>;
    /// Asks one API server whether it is ready.
    async fn probe(&self, node: &NodeName, pod: &str) -> Probe;
    /// When a Node last renewed its Lease.
    async fn heartbeat(&self, name: &NodeName) -> Result<Option<String>, Fault>;
    /// Whether we have a right.
    async fn allowed(&self, right: Right) -> Result<bool, Fault>;
    /// Changes a Node, or fails with a conflict.
    async fn patch_node(&self, name: &NodeName, patch: &NodePatch) -> Result<(), Fault>;
    /// Asks for a pod's eviction.
    async fn evict(&self, pod: &Pod) -> Result<Eviction, Fault>;
    /// Asks what an eviction would answer, and evicts nothing.
    async fn would_evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        Err(unsupported(&format!("try the eviction of pod {pod}")))
    }
    /// Records a Kubernetes Event on a Node.
    async fn record_event(
        &self,
        node: &Node,
        reason: &str,
        message: &str,
        warning: bool,
    ) -> Result<(), Fault>;
}

/// Where the lock is kept.
pub trait Leases {
    /// The Lease, if it exists.
    async fn lease(&self) -> Result<Option<Lease>, Fault>;
    /// Creates or replaces the Lease, or fails with a conflict.
    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault>;
}

/// A point at which the operator's own command runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// Before a node is cordoned.
    BeforeDrain,
    /// Once an instance is terminated and its replacement is ready.
    AfterReplace,
}

impl Hook {
    /// The name of its flag.
    pub fn name(self) -> &'static str {
        match self {
            Self::BeforeDrain => "before-drain",
            Self::AfterReplace => "after-replace",
        }
    }
}

/// An answer at the prompt of an interactive roll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// Go on to the next instance.
    Yes,
    /// Stop.
    No,
    /// Go on, and ask no more.
    Always,
}

/// The person or script that started the roll, and their machine.
pub trait Operator {
    /// The time of day.
    fn wall_clock(&self) -> Timestamp;
    /// Tells what happened.
    fn emit(&self, event: Event);
    /// Resolves once a stop has been asked for, and at once ever after.
    async fn stopped(&self);
    /// Runs a hook to its end or its time limit. Dropping the future ends it.
    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String>;
    /// What events and errors call a hook.
    fn hook_name(&self, hook: Hook) -> &'static str {
        hook.name()
    }
    /// Whether a hook makes writes that must not outlast the lock. Such a hook is ended as soon as the lock
    /// is not being renewed. Any other is ended only once another run has taken it.
    fn hook_needs_lock(&self, _hook: Hook) -> bool {
        false
    }
    /// Asks whether to go on.
    async fn ask(&self) -> Answer;
}

/// Everything that a plan is made from and a roll changes.
pub trait World: Cloud + Cluster + Leases {}

impl<T: Cloud + Cluster + Leases> World for T {}
