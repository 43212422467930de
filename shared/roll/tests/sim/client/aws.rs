//! The calls of AWS, on which the product's own provider runs.

use std::collections::BTreeSet;

use kops_model::{Fault, FaultKind, InstanceId, cloud::Backend};
use kops_provider::aws::{Api, Launch, Listing, LoadBalancer};

use super::{Client, never};
use crate::{faults::Op, world::World};

fn group_of(world: &World, pool: &str) -> usize {
    (0..world.groups.len()).find(|group| world.pool_name(*group) == pool).unwrap()
}

impl Api for &Client<'_> {
    async fn list(&self) -> Result<Listing, Fault> {
        self.read_fleet_at.set(self.sim.now());
        self.cloud(|world| {
            let (groups, instances) =
                (world.pools.read(world.now).clone(), world.machines.read(world.now).clone());
            if world.pools.next_change().or(world.machines.next_change()).is_some() {
                world.strike("stale cloud");
            }
            Listing { groups, instances, karpenter_templates: Vec::new() }
        })
        .await
    }

    async fn list_again(&self, _: Option<&BTreeSet<String>>) -> Result<Listing, Fault> {
        self.list().await
    }

    async fn targets(&self, balancer: &LoadBalancer) -> Result<Vec<Backend>, Fault> {
        self.read_backends(|world, group| world.target_group(group) == *balancer).await
    }

    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        self.read_volume_holders().await
    }

    async fn user_data(&self, _: &Launch) -> Result<String, Fault> {
        panic!("a roll has no use for user data")
    }

    async fn launch_error(&self, pool: &str) -> Result<Option<String>, Fault> {
        self.extra(|world| world.groups[group_of(world, pool)].launch_error.map(Into::into)).await
    }

    async fn active_refresh(&self, pool: &str) -> Result<Option<String>, Fault> {
        self.extra(|world| world.groups[group_of(world, pool)].refreshing.then(|| "r-1".into())).await
    }

    async fn console_tail(&self, _: &InstanceId) -> Result<String, Fault> {
        self.extra(|_| "nodeup: checksum mismatch".into()).await
    }

    async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault> {
        self.request(Op::ReadProtection, |world| Ok(world.vms[world.find(id.as_str())].termination_protected))
            .await
    }

    async fn dry_run_terminate(&self, _: &InstanceId) -> Result<(), Fault> {
        self.cloud(|_| ()).await
    }

    async fn dry_run_tag(&self, _: &InstanceId) -> Result<(), Fault> {
        self.cloud(|_| ()).await
    }

    async fn tag_detached(&self, id: &InstanceId, _: &str) -> Result<(), Fault> {
        self.write(Op::Tag, id.as_str(), never, |world, vm| world.vms[vm].tagged = true).await
    }

    async fn untag_detached(&self, id: &InstanceId) -> Result<(), Fault> {
        self.write(Op::Untag, id.as_str(), never, |world, vm| world.vms[vm].tagged = false).await
    }

    async fn detach(&self, _: &str, id: &InstanceId) -> Result<(), Fault> {
        let refuse = |world: &World, vm: usize| {
            let able = matches!(world.vms[vm].lifecycle, None | Some("InService" | "Standby" | "Detaching"));
            (!able).then_some(FaultKind::Rejected)
        };
        self.write(Op::Detach, id.as_str(), refuse, |world, vm| {
            if matches!(world.vms[vm].lifecycle, Some("InService" | "Standby")) {
                world.detach(vm);
            }
        })
        .await
    }

    async fn terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        let refuse =
            |world: &World, vm: usize| world.vms[vm].termination_protected.then_some(FaultKind::Rejected);
        self.write(Op::Terminate, id.as_str(), refuse, |world, vm| {
            world.vms[vm].ended = true;
            world.terminate(vm);
        })
        .await
    }

    async fn terminate_in_group(&self, id: &InstanceId) -> Result<(), Fault> {
        let refuse = |world: &World, vm: usize| {
            matches!(world.vms[vm].lifecycle, None | Some("Detaching")).then_some(FaultKind::Rejected)
        };
        self.write(Op::TerminateInPool, id.as_str(), refuse, |world, vm| {
            world.vms[vm].ended = true;
            if matches!(world.vms[vm].lifecycle, Some("Pending" | "InService" | "Standby")) {
                world.terminate_in_pool(vm);
            }
        })
        .await
    }

    async fn deregister(&self, _: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault> {
        self.deregister_backends(targets).await
    }

    async fn register(&self, _: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault> {
        self.register_backends(targets).await
    }
}
