//! Released methods that the product no longer uses.

#![allow(deprecated, reason = "this module exists for the deprecated types")]

use std::collections::BTreeSet;

use kops_model::{
    Fault, InstanceId,
    fleet::{Balancer, Fleet, Launch, Target, TargetState},
};

use crate::{Aws, Hosts, Progress, Session};

impl Aws {
    /// Clients for `cluster` in `region`, which act as `KOPS_AWS_ROLE_ARN` if that is set. Makes no call.
    #[deprecated(note = "use `Cloud::connect`")]
    pub async fn new(session: &Session, cluster: &str, region: &str) -> Result<Self, Fault> {
        Self::for_name(session, cluster, region).await
    }

    /// Reads the cluster's scaling groups and machines.
    #[deprecated(note = "use `Provider::fleet`")]
    pub async fn fleet(&self) -> Result<Fleet, Fault> {
        self.0.list().await.map(Into::into)
    }

    /// Like [`Aws::fleet`], with the template versions that were last resolved.
    #[deprecated(note = "use `Provider::fleet`")]
    pub async fn fleet_reusing_templates(&self) -> Result<Fleet, Fault> {
        self.0.list_again(None).await.map(Into::into)
    }

    /// Like [`Aws::fleet_reusing_templates`], but reads warm pools and hooks only for `pools`.
    #[deprecated(note = "use `Provider::fleet`")]
    pub async fn fleet_watching(&self, pools: &BTreeSet<String>) -> Result<Fleet, Fault> {
        self.0.list_again(Some(pools)).await.map(Into::into)
    }

    /// The instances that have attached a volume of each of the cluster's etcd clusters.
    #[deprecated(note = "use `Provider::etcd_volume_holders`")]
    pub async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        self.0.etcd_volume_holders().await
    }

    /// The user data of `launch`, as text.
    #[deprecated(note = "use `Provider::user_data`")]
    pub async fn user_data(&self, launch: &Launch) -> Result<String, Fault> {
        self.0.user_data(&launch.clone().into()).await
    }

    /// Why the latest attempt of `pool` to launch an instance failed, if it did.
    #[deprecated(note = "use `Diagnostics::launch_error`")]
    pub async fn launch_error(&self, pool: &str) -> Result<Option<String>, Fault> {
        self.0.launch_error(pool).await
    }

    /// The id and status of an instance refresh that is under way in `pool`.
    #[deprecated(note = "use `Provider::competing_updates`")]
    pub async fn active_refresh(&self, pool: &str) -> Result<Option<String>, Fault> {
        self.0.active_refresh(pool).await
    }

    /// The last lines on an instance's console.
    #[deprecated(note = "use `Diagnostics::console_tail`")]
    pub async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault> {
        self.0.console_tail(id).await
    }

    /// All that EC2 keeps of an instance's console.
    #[deprecated(note = "use `Inventory::console`")]
    pub async fn console(&self, id: &InstanceId) -> Result<String, Fault> {
        self.0.console(id).await
    }

    /// Whether an instance has termination protection. One that is gone has none.
    #[deprecated(note = "use `Provider::obstacles`")]
    pub async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault> {
        self.0.is_protected_from_termination(id).await
    }

    /// Fails if [`Aws::terminate`] would be denied. Changes nothing.
    #[deprecated(note = "use `Provider::check_may_remove`")]
    pub async fn may_terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.dry_run_terminate(id).await
    }

    /// Fails if [`Aws::tag_detached`] would be denied. Changes nothing.
    #[deprecated(note = "use `Surges::check_may_mark`")]
    pub async fn may_tag(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.dry_run_tag(id).await
    }

    /// Marks an instance as detached from `pool`, as kOps does. One that is gone is no error.
    #[deprecated(note = "use `Surges::mark`")]
    pub async fn tag_detached(&self, id: &InstanceId, pool: &str) -> Result<(), Fault> {
        self.0.tag_detached(id, pool).await
    }

    /// Removes the mark of [`Aws::tag_detached`]. An instance that is gone is no error.
    #[deprecated(note = "use `Surges::unmark`")]
    pub async fn untag_detached(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.untag_detached(id).await
    }

    /// Takes an instance out of `pool`, which launches another. One that is not in it is no error.
    #[deprecated(note = "use `Surges::start`")]
    pub async fn detach(&self, pool: &str, id: &InstanceId) -> Result<(), Fault> {
        self.0.detach(pool, id).await
    }

    /// Terminates an instance through EC2, which runs no lifecycle hook. One that is gone is no error.
    #[deprecated(note = "use `Provider::prepare_removal`")]
    pub async fn terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.terminate(id).await
    }

    /// Has an instance's pool terminate and replace it, running its hooks. `NotFound` if no pool has it.
    #[deprecated(note = "use `Provider::prepare_removal`")]
    pub async fn terminate_in_pool(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.terminate_in_group(id).await
    }

    /// What is registered with `balancer`. Nothing, if it has been deleted.
    #[deprecated(note = "use `LoadBalancers::backends`")]
    pub async fn targets(&self, balancer: &Balancer) -> Result<Vec<Target>, Fault> {
        self.0.targets(&balancer.clone().into()).await
    }

    /// Stops `balancer` from sending new traffic to `targets`. One that has been deleted is no error.
    #[deprecated(note = "use `LoadBalancers::deregister`")]
    pub async fn deregister(&self, balancer: &Balancer, targets: &[Target]) -> Result<(), Fault> {
        self.0.deregister(&balancer.clone().into(), targets).await
    }

    /// Registers an instance with `balancer`, on its default port.
    #[deprecated(note = "use `LoadBalancers::register`")]
    pub async fn register(&self, balancer: &Balancer, id: &InstanceId) -> Result<(), Fault> {
        self.register_targets(balancer, &[Target { id: id.clone(), port: None, state: TargetState::Unused }])
            .await
    }

    /// Registers `targets` with `balancer`, each on its own port.
    #[deprecated(note = "use `LoadBalancers::register`")]
    pub async fn register_targets(&self, balancer: &Balancer, targets: &[Target]) -> Result<(), Fault> {
        self.0.register(&balancer.clone().into(), targets).await
    }

    /// The DNS name of the load balancer, classic or network, in front of the cluster's API.
    #[deprecated(note = "use `Cloud::api_host`")]
    pub async fn api_load_balancer(&self, classic: bool) -> Result<Option<String>, Fault> {
        self.0.api_load_balancer(classic).await
    }

    /// The names of the cluster's network load balancers that have no security group.
    #[deprecated(note = "use `Aws::nlbs_without_security_group`")]
    pub async fn balancers_without_security_group(&self) -> Result<Vec<String>, Fault> {
        self.0.nlbs_without_security_group().await
    }

    /// The cluster's instances and its bastion's load balancer.
    #[deprecated(note = "use `Inventory::hosts`")]
    pub async fn hosts(&self) -> Result<Hosts, Fault> {
        self.0.hosts().await
    }

    /// Lists the cluster's resources. Results and failures go to `report` as they arrive.
    #[deprecated(note = "use `Inventory::list_resources`")]
    pub async fn inventory(&self, detailed: bool, report: &dyn Fn(Progress)) {
        self.0.inventory(detailed, report).await
    }
}
