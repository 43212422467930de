//! One process's connection to the simulated world, with the faults that its requests meet.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeSet,
    future::pending,
    time::Duration,
};

use fastrand::Rng;
use kops_model::{Fault, FaultKind, InstanceId, lease::Lease, snapshot::Group};
use kops_provider::UserDataSource;
use kops_store::UnreadableAcl;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    judge::Judge,
    log::log,
    reading::{self, CONFIG_HASH, api_outage},
    world::{File, KopsUpdate, World},
};
use crate::{
    migrate::{cluster::Cluster, roll::Leases, saved::ManifestRecord, side_effects::WritePermit},
    reading::Reading,
};

/// The kinds of request that a run makes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Request {
    Read,
    TakeLock,
    SaveOriginal,
    WriteManifest,
    Drain,
    Terminate,
    RecordVerified,
    RestoreOriginal,
    TerminateAgain,
    ReleaseLock,
}

impl Request {
    pub(super) const ALL: [Self; 10] = [
        Self::Read,
        Self::TakeLock,
        Self::SaveOriginal,
        Self::WriteManifest,
        Self::Drain,
        Self::Terminate,
        Self::RecordVerified,
        Self::RestoreOriginal,
        Self::TerminateAgain,
        Self::ReleaseLock,
    ];
}

/// What happens right after a chosen request has been applied.
#[derive(Debug, Clone, Copy)]
pub(super) enum Strike {
    Crash,
    Stop,
    LostReply,
    KopsUpdate(KopsUpdate),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Trap {
    pub(super) request: Request,
    /// How many such requests pass first.
    pub(super) skip: usize,
    pub(super) strike: Strike,
}

#[derive(Debug, Default)]
pub(super) struct Faults {
    pub(super) trap: Option<Trap>,
    /// The chance that a request fails. Half of those are applied all the same.
    pub(super) failure_rate: f64,
}

pub(super) struct Client<'a> {
    world: &'a RefCell<World>,
    pub(super) judge: RefCell<Judge>,
    faults: RefCell<Faults>,
    rng: RefCell<Rng>,
    pub(super) crashed: Notify,
    pub(super) stop: tokio::sync::watch::Sender<bool>,
    /// The names of the traps that have struck.
    pub(super) struck: RefCell<BTreeSet<String>>,
}

impl<'a> Client<'a> {
    pub(super) fn new(world: &'a RefCell<World>, judge: Judge, faults: Faults, rng: Rng) -> Self {
        Self {
            world,
            judge: judge.into(),
            faults: faults.into(),
            rng: rng.into(),
            crashed: Notify::new(),
            stop: Default::default(),
            struck: RefCell::default(),
        }
    }

    /// The world, brought up to the present.
    pub(super) fn world(&self) -> RefMut<'a, World> {
        let mut world = self.world.borrow_mut();
        world.catch_up();
        if !world.api_answers() {
            self.judge.borrow_mut().api_was_down = true;
        }
        world
    }

    pub(super) async fn request<T>(
        &self,
        request: Request,
        apply: impl FnOnce(&mut World, &mut Judge) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let failure = || Fault::new(FaultKind::Transient, format!("{request:?}"), "it timed out");
        let latency = Duration::from_millis(self.rng.borrow_mut().u64(10..300));
        let fails = self.rng.borrow_mut().f64() < self.faults.borrow().failure_rate;
        sleep(latency).await;
        if fails && self.rng.borrow_mut().bool() {
            return Err(failure());
        }
        let result = {
            let mut world = self.world();
            apply(&mut world, &mut self.judge.borrow_mut())
        };
        if request != Request::Read {
            log(format!("{:?} {request:?}: {:?}", self.world().began.elapsed(), result.as_ref().err()));
        }
        match self.spring_trap(request) {
            Some(Strike::Crash) => {
                self.crashed.notify_one();
                pending().await
            }
            Some(Strike::Stop) => _ = self.stop.send_replace(true),
            Some(Strike::LostReply) => return Err(failure()),
            Some(Strike::KopsUpdate(update)) => self.world().kops_update(update),
            None => {}
        }
        sleep(latency).await;
        if fails { Err(failure()) } else { result }
    }

    fn spring_trap(&self, request: Request) -> Option<Strike> {
        let mut faults = self.faults.borrow_mut();
        let trap = faults.trap.as_mut().filter(|trap| trap.request == request)?;
        if trap.skip > 0 {
            trap.skip -= 1;
            return None;
        }
        let strike = faults.trap.take()?.strike;
        self.struck.borrow_mut().insert(format!("{strike:?} after {request:?}"));
        Some(strike)
    }

    pub(super) async fn terminate(&self, request: Request, id: &InstanceId) -> Result<(), Fault> {
        let terminate = |world: &mut World, judge: &mut Judge| {
            if let Some(member) = world.members.iter().position(|member| member.machine.id == *id) {
                judge.check_termination(world, member);
                world.replace_instance(member, Instant::now());
            }
            Ok(())
        };
        self.request(request, terminate).await
    }
}

impl Leases for Client<'_> {
    async fn lease(&self) -> Result<Option<Lease>, Fault> {
        let world = self.world();
        if world.api_answers() { Ok(world.lease.clone()) } else { Err(api_outage()) }
    }

    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault> {
        let put = |world: &mut World, _: &mut Judge| {
            if !world.api_answers() {
                return Err(api_outage());
            }
            let version = world.lease.as_ref().map_or("", |current| &current.resource_version);
            if version != lease.resource_version {
                return Err(Fault::new(FaultKind::Conflict, "write the Lease", "it has changed"));
            }
            let resource_version = (version.parse().unwrap_or(0) + 1).to_string();
            Ok(world.lease.insert(Lease { resource_version, ..lease.clone() }).clone())
        };
        let holder = self.world().lease.as_ref().and_then(|current| current.holder.clone());
        if lease.holder.is_none() {
            self.request(Request::ReleaseLock, put).await
        } else if lease.holder != holder {
            self.request(Request::TakeLock, put).await
        } else {
            let mut world = self.world();
            put(&mut world, &mut self.judge.borrow_mut())
        }
    }
}

impl Cluster for Client<'_> {
    async fn connect(&self) -> Result<(), Fault> {
        Ok(())
    }

    async fn read(&self) -> Result<Reading, Fault> {
        self.request(Request::Read, |world, _| Ok(reading::read(world))).await
    }

    async fn user_data(&self, _: &Group) -> Result<Option<String>, Fault> {
        Ok(Some(CONFIG_HASH.into()))
    }

    async fn user_data_source(&self) -> Result<UserDataSource, Fault> {
        Ok(UserDataSource::default())
    }

    async fn fails_health_checks(&self, group: &Group, instance: &InstanceId) -> Result<bool, Fault> {
        let world = self.world();
        let member = &world.members[world.index_of(group.name())];
        Ok(world.has_load_balancer && member.machine.id == *instance && !member.serves())
    }

    async fn read_manifest(&self, url: &str) -> Result<Option<Vec<u8>>, Fault> {
        self.request(Request::Read, |world, _| Ok(Some(world.manifest(url).text.clone().into()))).await
    }

    async fn unreadable_acl(&self, _: &str) -> Result<Option<UnreadableAcl>, Fault> {
        Ok(None)
    }

    async fn read_saved(&self) -> Result<Vec<Result<ManifestRecord, Fault>>, Fault> {
        self.request(Request::Read, |world, _| Ok(world.saved.values().cloned().map(Ok).collect())).await
    }

    async fn save(&self, saved: &ManifestRecord, _: WritePermit) -> Result<(), Fault> {
        let save = |world: &mut World, judge: &mut Judge| {
            judge.check_save(world, saved);
            world.saved.insert(saved.url.clone(), saved.clone());
            Ok(())
        };
        self.request(if saved.verified { Request::RecordVerified } else { Request::SaveOriginal }, save).await
    }

    async fn swap_manifest(&self, url: &str, old: &str, new: &str, _: WritePermit) -> Result<(), Fault> {
        let restores = new.contains("initContainers");
        let swap = |world: &mut World, judge: &mut Judge| {
            let current = world.manifest(url);
            if current.text == new {
                return Ok(());
            }
            if current.text != old {
                return Err(Fault::new(FaultKind::Conflict, format!("write {url}"), "it has changed"));
            }
            let file = File::new(new.into(), if restores { None } else { Some(current) });
            judge.check_manifest_write(world, url, &file);
            let (member, etcd) = world.locate(url);
            world.members[member].stored[etcd] = file;
            Ok(())
        };
        self.request(if restores { Request::RestoreOriginal } else { Request::WriteManifest }, swap).await
    }
}
