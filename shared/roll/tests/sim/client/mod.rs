//! One process's connection to the simulated world. Each request takes time, may meet a fault, and is judged.

mod aws;
mod frontend;
mod kube;
mod operator;
mod other_clouds;
mod released;

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::BTreeSet,
};

use kops_etcd::{restore::QueuedRestore, stored::Stored};
use kops_model::{Fault, FaultKind, InstanceId, cloud::Backend};
use kops_provider::{Provider, async_trait, aws::AwsProvider};
use kops_roll::{StateStore, event::Event, report::DetailedEvent};
use tokio::sync::watch;

pub use self::operator::Operator;
use self::other_clouds::OtherCloud;
use crate::{
    cloud::CloudKind,
    faults::{Mishap, Op},
    harness::{Sim, pause},
    world::{Ms, SECOND, World, Write},
    write_logs,
};

pub struct Client<'a> {
    sim: &'a Sim,
    pub run: usize,
    pub killed: watch::Sender<bool>,
    pub stop: watch::Sender<bool>,
    pub events: RefCell<Vec<(Ms, Event)>>,
    pub detailed_events: RefCell<Vec<(Ms, DetailedEvent)>>,
    viewed: Cell<u64>,
    /// When its last reading of the fleet began.
    read_fleet_at: Cell<Ms>,
}

impl<'a> Client<'a> {
    pub fn new(sim: &'a Sim, run: usize) -> Self {
        let (killed, stop, events, detailed_events, viewed, read_fleet_at) = Default::default();
        Self { sim, run, killed, stop, events, detailed_events, viewed, read_fleet_at }
    }

    fn world(&self) -> RefMut<'_, World> {
        self.sim.world()
    }

    async fn travel(&self) {
        let most = self.world().delays.request;
        let delay = self.world().rng.i64(1..=most);
        pause(delay).await;
    }

    async fn die<T>(&self, how: &str, op: Op) -> T {
        self.world().strike(format!("crash {how} {op:?}"));
        self.killed.send_replace(true);
        std::future::pending().await
    }

    async fn request<T>(
        &self,
        op: Op,
        serve: impl FnOnce(&mut World) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let fault = |kind, cause| Fault::new(kind, format!("call {op:?}"), cause);
        let optional = matches!(op, Op::ReadExtra | Op::ReadProtection | Op::AskExtra);
        let writes = !optional && !matches!(op, Op::ReadCloud | Op::ReadCluster | Op::ReadLease);
        let sent = self.sim.now();
        if writes {
            self.world().judge_sending(self.run, op);
            self.travel().await;
        }
        let refusal = self.world().refusal(op);
        let mishap = if refusal.is_none() { self.world().mishap(op) } else { None };
        if matches!(mishap, Some(Mishap::CrashDuring)) {
            return self.die("during", op).await;
        }
        let stall = if let Some(Mishap::Stall(time)) = mishap { time } else { 0 };
        if stall > 0 {
            self.world().strike("stall");
            self.world().tell(format!("{op:?} stalls for {stall} ms"));
        }
        if stall > 0 && writes {
            pause(stall).await;
            assert!(self.sim.now() < sent + 30 * SECOND, "lock: {op:?} arrives later than a takeover could");
        }
        let mut result = match refusal {
            Some((kind, cause)) => Err(fault(kind, cause)),
            None => serve(&mut self.world()),
        };
        let lose = writes && refusal.is_none() && self.sim.chance(|faults| faults.lost);
        if lose || matches!(mishap, Some(Mishap::LostReply)) {
            self.world().strike(format!("lost reply to {op:?}"));
            self.world().tell(format!("lost the reply to {op:?}"));
            result = Err(fault(FaultKind::Transient, "timeout"));
        }
        let crash = matches!(mishap, Some(Mishap::CrashAfter));
        match mishap {
            Some(Mishap::Stop) => _ = self.stop.send_replace(true),
            Some(Mishap::Then(change)) => self.world().after(0, change),
            _ => {}
        }
        if writes && op != Op::PutLease {
            self.world().settle();
        }
        if crash {
            return self.die("after", op).await;
        }
        self.travel().await;
        if stall > 0 && !writes {
            pause(stall).await;
        }
        // The roll has a way around each of these.
        let needed = !optional && !matches!(op, Op::TerminateInPool | Op::Register);
        if refusal.is_some_and(|(kind, _)| kind == FaultKind::Denied) && needed {
            let mut world = self.world();
            let now = world.now;
            world.faults.told_no.entry(self.run).or_insert(now);
        }
        result
    }

    async fn cloud<T>(&self, read: impl FnOnce(&mut World) -> T) -> Result<T, Fault> {
        self.request(Op::ReadCloud, |world| Ok(read(world))).await
    }

    async fn extra<T>(&self, read: impl FnOnce(&mut World) -> T) -> Result<T, Fault> {
        self.request(Op::ReadExtra, |world| Ok(read(world))).await
    }

    async fn cluster<T>(&self, read: impl FnOnce(&mut World) -> T) -> Result<T, Fault> {
        self.request(Op::ReadCluster, |world| Ok(read(world))).await
    }

    /// A write to one instance or its Node. It is judged before `apply`, unless `refuse` turns it down.
    async fn write<T>(
        &self,
        op: Op,
        name: &str,
        refuse: impl FnOnce(&World, usize) -> Option<FaultKind>,
        apply: impl FnOnce(&mut World, usize) -> T,
    ) -> Result<T, Fault> {
        let find = |world: &World| if op >= Op::ReadCluster { world.host_of(name) } else { world.find(name) };
        if matches!(op, Op::Tag | Op::Detach | Op::Cordon) {
            let vm = find(&self.world());
            self.world().judge_beginning(self.run, vm);
        }
        self.request(op, |world| {
            let vm = find(world);
            if let Some(kind) = refuse(world, vm) {
                return Err(Fault::new(kind, format!("call {op:?} on {name}"), "it is in the wrong state"));
            }
            world.tell(format!("run {} WRITES {op:?} {name}", self.run));
            write_logs::log(world.now, self.run, format_args!("{op:?} {name}"));
            world.judge(self.run, op, vm);
            world.judge_age(op, self.read_fleet_at.get());
            world.writes.push(Write { at: world.now, run: self.run, op, vm });
            let value = apply(world, vm);
            world.judge_marks(vm);
            Ok(value)
        })
        .await
    }
}

fn never(_: &World, _: usize) -> Option<FaultKind> {
    None
}

/// What all kinds of cloud have in common.
impl Client<'_> {
    /// For a cloud that detaches, this is the product's own AWS provider.
    pub fn provider(&self) -> Box<dyn Provider + '_> {
        let world = self.world();
        match world.cloud {
            CloudKind::Detaches => Box::new(AwsProvider::new(self, world.specs().into())),
            kind => Box::new(OtherCloud { client: self, kind }),
        }
    }

    async fn read_backends(&self, is_group: impl Fn(&World, usize) -> bool) -> Result<Vec<Backend>, Fault> {
        self.cloud(|world| {
            let group = (0..world.groups.len()).find(|group| is_group(world, *group)).unwrap();
            let all = world.targets.read(world.now);
            all.iter().filter(|(of, _)| *of == group).map(|(_, backend)| backend.clone()).collect()
        })
        .await
    }

    async fn read_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        self.cloud(|world| world.vms.iter().filter(|vm| vm.has_volumes).map(|vm| vm.id.clone()).collect())
            .await
    }

    async fn deregister_backends(&self, backends: &[Backend]) -> Result<(), Fault> {
        self.write(Op::Deregister, backends[0].id.as_str(), never, |world, vm| _ = world.deregister(vm)).await
    }

    async fn register_backends(&self, backends: &[Backend]) -> Result<(), Fault> {
        let refuse = |world: &World, vm: usize| (!world.vms[vm].runs()).then_some(FaultKind::Rejected);
        self.write(Op::Register, backends[0].id.as_str(), refuse, |world, vm| {
            world.vms[vm].ports = backends.iter().map(|backend| backend.port.unwrap_or(80)).collect();
            world.register(vm);
        })
        .await
    }
}

#[async_trait(?Send)]
impl StateStore for Client<'_> {
    async fn etcd(&self) -> Result<Option<Stored>, Fault> {
        self.extra(|world| world.stored_etcd.clone()).await
    }

    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault> {
        let restore = |backup| QueuedRestore::new("main", backup, "s3://state/control/1/_command.json");
        self.extra(|world| world.queued_restore.map(restore).into_iter().collect()).await
    }
}
