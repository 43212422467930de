//! Released items that the product no longer uses.

#![allow(deprecated, reason = "this module exists for the deprecated types")]

use std::{collections::BTreeSet, net::IpAddr, sync::OnceLock};

use kops_cloud::{Aws, Cloud};
use kops_etcd::{restore::QueuedRestore, stored::Stored};
use kops_model::{
    Fault, FaultKind, InstanceId, Skipped, Snapshot,
    fleet::{Balancer, Fleet, Target},
};
use kops_provider::aws;
use kops_roll::{StateStore, SurveyError, world};

use crate::{ClusterReading, Connection, Live};

/// What could be read of a cluster. With any error, it can prove a failure and never health.
#[derive(Debug)]
#[deprecated(note = "use `ClusterReading`")]
pub struct Inspection {
    /// What was read.
    pub snapshot: Snapshot,
    /// The sources that failed.
    pub errors: Vec<Fault>,
    /// The checks that cannot be made.
    pub skipped: Vec<Skipped>,
    /// The placeholder that the API's name resolves to, if it does.
    pub placeholder: Option<IpAddr>,
}

impl Connection {
    /// The cluster's cloud. Fails for one that is not AWS.
    #[deprecated(note = "use `Connection::cloud`")]
    pub async fn aws(&self) -> Result<&Aws, Fault> {
        as_aws(self.cloud_clients().await?)
    }

    /// Opens the store and the cloud, and unless `cloud_only` the API.
    #[deprecated(note = "use `Connection::open_for_roll`")]
    pub async fn open(&self, cloud_only: bool) -> Result<Live, SurveyError> {
        Ok(self.open_for_roll(cloud_only).await?)
    }

    /// Reads a cluster on AWS. Fails where no verdict could be trusted.
    #[deprecated(note = "use `Connection::read`")]
    pub async fn inspect(&self) -> Result<Inspection, Fault> {
        let fleet = OnceLock::new();
        let read_fleet = async {
            let (specs, listed) = (self.specs().await?, self.aws().await?.fleet().await);
            Ok(listed.map(|listed| aws::interpret(&specs, &fleet.get_or_init(|| listed).clone().into())))
        };
        let ClusterReading { snapshot, errors, skipped, placeholder, .. } =
            Box::pin(self.read_with(read_fleet)).await?;
        let mut old = Snapshot::join(snapshot.specs, fleet.get(), snapshot.kube, snapshot.taken);
        old.launch_errors = snapshot.launch_errors;
        Ok(Inspection { snapshot: old, errors, skipped, placeholder })
    }
}

fn as_aws(cloud: &Cloud) -> Result<&Aws, Fault> {
    match cloud {
        Cloud::Aws(aws) => Ok(aws),
        _ => Err(Fault::new(FaultKind::Rejected, "reach AWS", "the cluster runs on another cloud")),
    }
}

/// Implements each method by calling the one of the same name on `$target`.
macro_rules! forward {
    ($this:ident => $target:expr; $(fn $name:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        async fn $name(&self, $($argument: $kind),*) -> Result<$value, Fault> {
            let $this = self;
            $target.$name($($argument),*).await
        }
    )*};
}

impl world::Cloud for Live {
    async fn fleet(&self) -> Result<Fleet, Fault> {
        as_aws(&self.cloud)?.fleet_reusing_templates().await
    }

    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault> {
        StateStore::queued_restores(self).await
    }

    async fn stored_etcd(&self) -> Result<Option<Stored>, Fault> {
        self.etcd().await
    }

    forward! { live => as_aws(&live.cloud)?;
        fn fleet_watching(pools: &BTreeSet<String>) -> Fleet;
        fn is_protected_from_termination(id: &InstanceId) -> bool;
        fn register_targets(balancer: &Balancer, targets: &[Target]) -> ();
        fn targets(balancer: &Balancer) -> Vec<Target>;
        fn etcd_volume_holders() -> BTreeSet<InstanceId>;
        fn launch_error(pool: &str) -> Option<String>;
        fn active_refresh(pool: &str) -> Option<String>;
        fn console_tail(id: &InstanceId) -> String;
        fn may_terminate(id: &InstanceId) -> ();
        fn may_tag(id: &InstanceId) -> ();
        fn tag_detached(id: &InstanceId, pool: &str) -> ();
        fn untag_detached(id: &InstanceId) -> ();
        fn detach(pool: &str, id: &InstanceId) -> ();
        fn terminate(id: &InstanceId) -> ();
        fn terminate_in_pool(id: &InstanceId) -> ();
        fn deregister(balancer: &Balancer, targets: &[Target]) -> ();
        fn register(balancer: &Balancer, id: &InstanceId) -> ();
    }
}
