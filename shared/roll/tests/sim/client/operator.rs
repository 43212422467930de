//! The process of an operator who steers a roll from another machine. It meets no fault but an outage.

use kops_model::{
    Fault, FaultKind,
    lease::{AnnotatedLease, Lease},
};
use kops_roll::Leases;

use crate::{
    harness::{Sim, pause},
    world::World,
};

pub struct Operator<'a>(pub &'a Sim);

impl World {
    pub fn annotated_lease(&self) -> Option<AnnotatedLease> {
        let mut found = AnnotatedLease::from(self.lease.clone()?);
        (found.request, found.progress) = (self.request.clone(), self.progress.clone());
        Some(found)
    }

    pub fn check_lease_version(&self, lease: &Lease) -> Result<(), Fault> {
        if lease.resource_version != self.lease.as_ref().map_or("", |lease| &lease.resource_version) {
            return Err(Fault::new(FaultKind::Conflict, "write the Lease", "it has changed"));
        }
        Ok(())
    }

    pub fn store_lease(&mut self, new: &AnnotatedLease) -> AnnotatedLease {
        self.lease = Some(Lease { resource_version: self.serial().to_string(), ..new.lease.clone() });
        (self.request, self.progress) = (new.request.clone(), new.progress.clone());
        self.annotated_lease().unwrap()
    }
}

impl Operator<'_> {
    async fn reach_api(&self) -> Result<(), Fault> {
        pause(20).await;
        let is_up = self.0.world().api_is_up();
        if is_up { Ok(()) } else { Err(Fault::new(FaultKind::Transient, "reach the Lease", "outage")) }
    }
}

impl Leases for Operator<'_> {
    async fn lease(&self) -> Result<Option<Lease>, Fault> {
        panic!("a request needs the annotations")
    }

    async fn put_lease(&self, _: &Lease) -> Result<Lease, Fault> {
        panic!("a request needs the annotations")
    }

    async fn annotated_lease(&self) -> Result<Option<AnnotatedLease>, Fault> {
        self.reach_api().await?;
        Ok(self.0.world().annotated_lease())
    }

    async fn put_annotated_lease(&self, new: &AnnotatedLease) -> Result<AnnotatedLease, Fault> {
        self.reach_api().await?;
        let mut world = self.0.world();
        world.check_lease_version(&new.lease)?;
        assert_eq!(world.lease.as_ref(), Some(&new.lease), "lock: a request changes the lock or the record");
        if new.request.is_none() {
            world.request_seen_at = None;
        }
        Ok(world.store_lease(new))
    }
}
