//! A provider for the simulated clouds that are not like AWS.

use std::collections::BTreeSet;

use kops_model::{
    Fault, FaultKind, InstanceId,
    cloud::{Backend, Balancer, Capabilities, Fleet, FleetGroup, Machine, Outdated, Pool, Refill, Surge},
    snapshot::Group,
};
use kops_provider::{LoadBalancers, PendingRemoval, Provider, Reading, Removal, Surges, async_trait};

use super::{Client, never};
use crate::{
    cloud::{CloudKind, Listed},
    faults::Op,
    harness::pause,
    world::{CURRENT, SECOND, World, timestamp},
};

pub struct OtherCloud<'a, 'b> {
    pub client: &'a Client<'b>,
    pub kind: CloudKind,
}

fn machine(world: &World, listed: &Listed) -> Machine {
    let vm = &world.vms[listed.vm];
    let mut machine = Machine::new(vm.id.clone(), timestamp(vm.launched));
    machine.provider_id = Some(format!("cloud:///zone-a/{}", vm.name));
    (machine.standing, machine.power) = (listed.standing, listed.power);
    machine.marked_for_surge = listed.has_surge;
    if listed.version != CURRENT {
        machine.outdated = Outdated::Yes("an older template".into());
    }
    machine
}

#[async_trait(?Send)]
impl Provider for OtherCloud<'_, '_> {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("pool", "the project");
        if self.kind == CloudKind::Grows {
            (capabilities.surge, capabilities.reuses_names) = (Surge::GrowThenShrink, true);
        } else {
            capabilities.refill = Refill::OnRequest;
        }
        capabilities
    }

    async fn fleet(&self, _: Reading<'_>) -> Result<Fleet, Fault> {
        self.client.read_fleet_at.set(self.client.sim.now());
        let read = self.client.cloud(|world| {
            let listing = world.listing.read(world.now).clone();
            if world.listing.next_change().is_some() {
                world.strike("stale cloud");
            }
            let groups = listing.into_iter().enumerate().map(|(index, (desired, machines))| {
                let own = &world.groups[index];
                let (mut group, mut pool) =
                    (FleetGroup::new(world.spec(index), own.name.clone()), Pool::default());
                pool.desired = desired;
                pool.balancers.extend(own.balancer.map(|_| Balancer::new("balancer", &own.name, &own.name)));
                group.pool = Some(pool);
                group.machines = machines.iter().map(|listed| machine(world, listed)).collect();
                group
            });
            Fleet::new(self.capabilities(), groups.collect())
        });
        read.await
    }

    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        self.client.read_volume_holders().await
    }

    async fn prepare_removal<'a>(&'a self, removal: Removal<'a>) -> Result<PendingRemoval<'a>, Fault> {
        let remove = move |world: &mut World, vm: usize| {
            world.judge_removal(vm, removal.surged);
            world.vms[vm].ended = true;
            world.terminate(vm);
            None
        };
        Ok(Box::pin(self.client.write(Op::Terminate, removal.instance.id.as_str(), never, remove)))
    }

    async fn refill(&self, group: &Group) -> Result<(), Fault> {
        assert_eq!(self.kind, CloudKind::RefillsOnRequest, "this cloud refills by itself");
        let refill = |world: &mut World| {
            let group = world.groups.iter().position(|it| it.name == group.name().as_str()).unwrap();
            world.judge_refill(self.client.run, group);
            world.refill(group);
            Ok(world.rng.i64(SECOND..50 * SECOND))
        };
        pause(self.client.request(Op::Refill, refill).await?).await;
        Ok(())
    }

    fn surges(&self) -> Option<&dyn Surges> {
        if self.kind == CloudKind::Grows { Some(self) } else { None }
    }

    fn load_balancers(&self) -> Option<&dyn LoadBalancers> {
        Some(self)
    }
}

#[async_trait(?Send)]
impl Surges for OtherCloud<'_, '_> {
    async fn start(&self, _: &Group, id: &InstanceId) -> Result<(), Fault> {
        let refuse = |world: &World, vm: usize| (!world.vms[vm].is_alive()).then_some(FaultKind::Rejected);
        self.client.write(Op::Detach, id.as_str(), refuse, World::grow).await
    }
}

#[async_trait(?Send)]
impl LoadBalancers for OtherCloud<'_, '_> {
    async fn backends(&self, balancer: &Balancer) -> Result<Vec<Backend>, Fault> {
        self.client.read_backends(|world, group| world.groups[group].name == balancer.id).await
    }

    async fn deregister(&self, _: &Balancer, backends: &[Backend]) -> Result<(), Fault> {
        self.client.deregister_backends(backends).await
    }

    async fn register(&self, _: &Balancer, backends: &[Backend]) -> Result<(), Fault> {
        self.client.register_backends(backends).await
    }

    fn register_command(&self, balancer: &Balancer, backends: &[Backend]) -> String {
        format!("cloud register-targets {} {}", balancer.id, backends[0].id)
    }
}
