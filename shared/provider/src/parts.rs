//! What only some clouds offer. A check that needs a missing part is listed as skipped.

use async_trait::async_trait;
use kops_model::{
    Fault, InstanceId,
    cloud::{Backend, Balancer},
    snapshot::Group,
};

/// Launches a replacement while the old instance still runs.
///
/// A roll must be able to find a surge again after a crash, so it marks the instance before it starts one.
/// With `Surge::Detach` the mark is kept in the cloud, by the methods here. Otherwise the roll keeps it in
/// its Lease, and does not call them.
#[async_trait(?Send)]
pub trait Surges {
    /// Has the group launch one more instance, in place of `id`. From then on readings show `id` as
    /// `Standing::Detached`. Asking again for the same instance must launch nothing more.
    async fn start(&self, group: &Group, id: &InstanceId) -> Result<(), Fault>;

    /// Fails if [`Surges::mark`] would be denied.
    async fn check_may_mark(&self, _id: &InstanceId) -> Result<(), Fault> {
        Ok(())
    }

    /// Marks an instance, so that readings still list it under `group` once it is detached.
    async fn mark(&self, _group: &Group, _id: &InstanceId) -> Result<(), Fault> {
        Ok(())
    }

    /// Removes the mark from an instance that was not detached after all.
    async fn unmark(&self, _id: &InstanceId) -> Result<(), Fault> {
        Ok(())
    }
}

/// Takes instances out of load balancers, and puts them back.
#[async_trait(?Send)]
pub trait LoadBalancers {
    /// What is registered with `balancer`.
    async fn backends(&self, balancer: &Balancer) -> Result<Vec<Backend>, Fault>;

    /// Starts to take `backends` out. They show as draining until their connections have ended.
    async fn deregister(&self, balancer: &Balancer, backends: &[Backend]) -> Result<(), Fault>;

    /// Puts `backends` in, each on its port.
    async fn register(&self, balancer: &Balancer, backends: &[Backend]) -> Result<(), Fault>;

    /// The command with which an operator can do what [`LoadBalancers::register`] does.
    fn register_command(&self, balancer: &Balancer, backends: &[Backend]) -> String;
}

/// Says why an instance did not come up.
#[async_trait(?Send)]
pub trait Diagnostics {
    /// Why the group's latest launch failed, if it did.
    async fn launch_error(&self, group: &Group) -> Result<Option<String>, Fault>;

    /// The last lines of an instance's console output.
    async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault>;

    /// All that the cloud keeps of that output, without control codes.
    async fn console(&self, id: &InstanceId) -> Result<String, Fault> {
        self.console_tail(id).await
    }
}
