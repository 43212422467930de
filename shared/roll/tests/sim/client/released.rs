//! The released trait for a cloud, to show that programs which implement it still roll as before.

#![allow(deprecated, reason = "it tests the released interface")]

use std::collections::BTreeSet;

use kops_etcd::{restore::QueuedRestore, stored::Stored};
use kops_model::{
    Fault, InstanceId,
    fleet::{Balancer, Fleet, Target, TargetState},
};
use kops_provider::aws::Api;
use kops_roll::{StateStore, world::Cloud};

use super::Client;

/// Implements each method by the one of [`Api`] that is named after `=>`.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $value:ty => $call:ident($($passed:expr),*);)*) => {$(
        async fn $name(&self, $($argument: $kind),*) -> Result<$value, Fault> {
            Api::$call(&self, $($passed),*).await
        }
    )*};
}

impl Cloud for Client<'_> {
    async fn fleet(&self) -> Result<Fleet, Fault> {
        Ok(Api::list(&self).await?.into())
    }

    async fn stored_etcd(&self) -> Result<Option<Stored>, Fault> {
        self.etcd().await
    }

    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault> {
        StateStore::queued_restores(self).await
    }

    async fn register(&self, _: &Balancer, id: &InstanceId) -> Result<(), Fault> {
        self.register_backends(&[Target { id: id.clone(), port: None, state: TargetState::Unused }]).await
    }

    forward! {
        fn targets(balancer: &Balancer) -> Vec<Target> => targets(&balancer.clone().into());
        fn deregister(balancer: &Balancer, targets: &[Target]) -> () => deregister(&balancer.clone().into(), targets);
        fn etcd_volume_holders() -> BTreeSet<InstanceId> => etcd_volume_holders();
        fn launch_error(pool: &str) -> Option<String> => launch_error(pool);
        fn active_refresh(pool: &str) -> Option<String> => active_refresh(pool);
        fn console_tail(id: &InstanceId) -> String => console_tail(id);
        fn is_protected_from_termination(id: &InstanceId) -> bool => is_protected_from_termination(id);
        fn may_terminate(id: &InstanceId) -> () => dry_run_terminate(id);
        fn may_tag(id: &InstanceId) -> () => dry_run_tag(id);
        fn tag_detached(id: &InstanceId, pool: &str) -> () => tag_detached(id, pool);
        fn untag_detached(id: &InstanceId) -> () => untag_detached(id);
        fn detach(pool: &str, id: &InstanceId) -> () => detach(pool, id);
        fn terminate(id: &InstanceId) -> () => terminate(id);
        fn terminate_in_pool(id: &InstanceId) -> () => terminate_in_group(id);
    }
}
