//! The released traits that a roll acted through.

#![allow(async_fn_in_trait, reason = "a roll runs on one task, so its futures need not be Send")]

use std::collections::BTreeSet;

use kops_etcd::{restore::QueuedRestore, stored::Stored};
use kops_model::{
    Fault, InstanceId,
    fleet::{Balancer, Fleet, Target},
};

use crate::clients::not_offered;
pub use crate::{
    clients::{Cluster, Leases, Right},
    frontend::{Answer, Frontend as Operator, Hook},
};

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
        Err(not_offered("read the queued restores"))
    }
    /// Whether the compute service would refuse to terminate the instance. Its pool would not.
    async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault> {
        Err(not_offered(format!("read the termination protection of {id}")))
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

/// Everything that a plan is made from and a roll changes.
pub trait World: Cloud + Cluster + Leases {}

impl<T: Cloud + Cluster + Leases> World for T {}
