//! One process's connection to the simulated world, and the faults that lie between them.

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;
use kops_etcd::restore::QueuedRestore;
use kops_model::{
    Fault, FaultKind, InstanceId, KubeView, NodeName, Probe,
    fleet::{Balancer, Fleet, Target, TargetState},
    lease::Lease,
    marks::NodePatch,
    node::Node,
    pod::{Eviction, Pod},
};
use kops_roll::{
    event::{Event, Subject},
    world::{Answer, Cloud, Cluster, Hook, Leases, Operator, Right},
};
use tokio::sync::watch;

use crate::{
    harness::{Sim, pause},
    kube::{RECORD, TAINT},
    world::{CLUSTER, Ms, SECOND, World, Write, timestamp},
    write_logs,
};

/// A kind of request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Op {
    ReadCloud,
    /// A read of the cloud or the store that only adds a check.
    ReadExtra,
    ReadProtection,
    Tag,
    Untag,
    Detach,
    Deregister,
    Register,
    Terminate,
    TerminateInPool,
    ReadCluster,
    /// A request to Kubernetes that the roll can do without.
    AskExtra,
    Taint,
    DisableScaleDown,
    Cordon,
    Unmark,
    Evict,
    ReadLease,
    PutLease,
}

/// What befalls one request.
pub enum Mishap {
    /// The process dies, and the request never arrives.
    CrashDuring,
    /// The request takes effect, and the process dies.
    CrashAfter,
    LostReply,
    /// A write waits this long before it is sent, or the answer to a read takes this long.
    Stall(Ms),
    /// The operator asks for a stop.
    Stop,
    /// The world changes just after it.
    Then(Box<dyn FnOnce(&mut World)>),
}

#[derive(Default)]
pub struct Faults {
    /// Each waits for a request of its kind, after letting this many pass.
    pub mishaps: Vec<(Op, usize, Mishap)>,
    /// Of a hundred requests, how many are throttled, fail, or lose their reply.
    pub throttled: u32,
    pub failing: u32,
    pub lost: u32,
    pub denied: BTreeSet<Op>,
    pub unreachable: BTreeSet<Op>,
    pub api_down_until: Ms,
    /// The instance for which `--before-drain` fails.
    pub failing_hook: Option<&'static str>,
    /// How many more runs of `--after-replace` fail.
    pub failing_after_replace: usize,
    /// How long a hook takes, if not the usual time.
    pub hook_time: Option<Ms>,
    pub answers: VecDeque<Answer>,
    /// When each run was first told of a lasting failure.
    pub told_no: BTreeMap<usize, Ms>,
    /// The faults that have struck.
    pub struck: BTreeSet<String>,
}

impl World {
    pub fn on(&mut self, op: Op, skip: usize, mishap: Mishap) {
        self.faults.mishaps.push((op, skip, mishap));
    }

    pub fn strike(&mut self, fault: impl Into<String>) {
        self.faults.struck.insert(fault.into());
    }

    fn mishap(&mut self, op: Op) -> Option<Mishap> {
        let mishaps = &mut self.faults.mishaps;
        let due =
            mishaps.iter().position(|(on, skip, _)| *on == op && *skip == 0).map(|at| mishaps.remove(at).2);
        mishaps
            .iter_mut()
            .filter(|(on, ..)| *on == op)
            .for_each(|(_, skip, _)| *skip = skip.saturating_sub(1));
        due
    }

    fn refusal(&mut self, op: Op) -> Option<(FaultKind, &'static str)> {
        let in_cluster = op >= Op::ReadCluster;
        let (kind, cause) = if in_cluster && !self.api_is_up() || self.faults.unreachable.contains(&op) {
            (FaultKind::Transient, "outage")
        } else if !in_cluster && self.rng.u32(..100) < self.faults.throttled {
            (FaultKind::Transient, "throttling")
        } else if self.rng.u32(..100) < self.faults.failing {
            (FaultKind::Transient, "server error")
        } else if self.faults.denied.contains(&op) {
            (FaultKind::Denied, "denial")
        } else {
            return None;
        };
        self.strike(cause);
        Some((kind, cause))
    }
}

pub struct Client<'a> {
    sim: &'a Sim,
    pub run: usize,
    pub killed: watch::Sender<bool>,
    pub stop: watch::Sender<bool>,
    pub events: RefCell<Vec<(Ms, Event)>>,
    viewed: Cell<u64>,
    /// When its last reading of the fleet began.
    read_fleet_at: Cell<Ms>,
}

impl<'a> Client<'a> {
    pub fn new(sim: &'a Sim, run: usize) -> Self {
        let (killed, stop, events, viewed, read_fleet_at) = Default::default();
        Self { sim, run, killed, stop, events, viewed, read_fleet_at }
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
        self.request(op, |world| {
            let vm = world.find(name);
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

fn group_of(world: &World, pool: &str) -> usize {
    (0..world.groups.len()).find(|group| world.spec(*group).pool_name(CLUSTER) == pool).unwrap()
}

impl Cloud for Client<'_> {
    async fn fleet(&self) -> Result<Fleet, Fault> {
        self.read_fleet_at.set(self.sim.now());
        self.cloud(|world| {
            let (pools, machines) =
                (world.pools.read(world.now).clone(), world.machines.read(world.now).clone());
            if world.pools.next_change().or(world.machines.next_change()).is_some() {
                world.strike("stale cloud");
            }
            Fleet { pools, machines }
        })
        .await
    }

    async fn targets(&self, balancer: &Balancer) -> Result<Vec<Target>, Fault> {
        self.cloud(|world| {
            let group = (0..world.groups.len()).find(|group| world.balancer(*group) == *balancer).unwrap();
            world
                .targets
                .read(world.now)
                .iter()
                .filter(|(of, _)| *of == group)
                .map(|(_, t)| t.clone())
                .collect()
        })
        .await
    }

    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        self.cloud(|world| world.vms.iter().filter(|vm| vm.has_volumes).map(|vm| vm.id.clone()).collect())
            .await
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

    async fn stored_etcd(&self) -> Result<Option<kops_etcd::stored::Stored>, Fault> {
        self.extra(|_| None).await
    }

    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault> {
        let restore = |backup| QueuedRestore::new("main", backup, "s3://state/control/1/_command.json");
        self.extra(|world| world.queued_restore.map(restore).into_iter().collect()).await
    }

    async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault> {
        self.request(Op::ReadProtection, |world| Ok(world.vms[world.find(id.as_str())].termination_protected))
            .await
    }

    async fn may_terminate(&self, _: &InstanceId) -> Result<(), Fault> {
        self.cloud(|_| ()).await
    }

    async fn may_tag(&self, _: &InstanceId) -> Result<(), Fault> {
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

    async fn terminate_in_pool(&self, id: &InstanceId) -> Result<(), Fault> {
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

    async fn deregister(&self, _: &Balancer, targets: &[Target]) -> Result<(), Fault> {
        self.write(Op::Deregister, targets[0].id.as_str(), never, |world, vm| _ = world.deregister(vm)).await
    }

    async fn register(&self, balancer: &Balancer, id: &InstanceId) -> Result<(), Fault> {
        self.register_targets(balancer, &[Target { id: id.clone(), port: None, state: TargetState::Unused }])
            .await
    }

    async fn register_targets(&self, _: &Balancer, targets: &[Target]) -> Result<(), Fault> {
        let refuse = |world: &World, vm: usize| (!world.vms[vm].runs()).then_some(FaultKind::Rejected);
        self.write(Op::Register, targets[0].id.as_str(), refuse, |world, vm| {
            world.vms[vm].ports = targets.iter().map(|target| target.port.unwrap_or(80)).collect();
            world.register(vm);
        })
        .await
    }
}

impl Cluster for Client<'_> {
    async fn view(&self) -> Result<KubeView, Fault> {
        let world = &mut *self.world();
        // A cache goes on answering for a while before it finds that its watch is broken.
        if !world.api_is_up() && world.rng.bool() {
            return Err(Fault::new(FaultKind::Transient, "watch the cluster", "outage"));
        }
        let view = world.cache.read(world.now).clone();
        self.viewed.set(world.cache.shown);
        if world.cache.next_change().is_some() {
            world.strike("stale cache");
        }
        Ok(view)
    }

    async fn changed(&self) {
        loop {
            let delay = {
                let world = &mut *self.world();
                world.cache.read(world.now);
                if world.cache.shown != self.viewed.get() {
                    return;
                }
                let next = world.next_change().into_iter().chain(world.cache.next_change()).min();
                next.map_or(60 * SECOND, |at| at - world.now)
            };
            pause(delay).await;
        }
    }

    fn resync(&self) {}

    async fn nodes(&self) -> Result<Vec<Arc<Node>>, Fault> {
        self.cluster(|world| world.nodes()).await
    }

    async fn node(&self, name: &NodeName) -> Result<Option<Node>, Fault> {
        self.cluster(|world| world.vms[world.find(name.as_str())].node.as_deref().cloned()).await
    }

    async fn pods_on(&self, name: &NodeName) -> Result<Vec<Arc<Pod>>, Fault> {
        self.cluster(|world| {
            world
                .pods
                .iter()
                .map(|pod| &pod.pod)
                .filter(|pod| pod.node.as_ref() == Some(name))
                .cloned()
                .collect()
        })
        .await
    }

    async fn control_plane_pods(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.cluster(|world| {
            world.pods.iter().map(|pod| &pod.pod).filter(|pod| pod.traits.mirror).cloned().collect()
        })
        .await
    }

    async fn probe(&self, node: &NodeName, _: &str) -> Probe {
        let answer = self.cluster(|world| match world.vms[world.find(node.as_str())].serves {
            _ if world.proxy_closed => Probe::Closed("403".into()),
            true => Probe::Passed,
            false => Probe::Failed("[-]etcd failed".into()),
        });
        answer.await.unwrap_or_else(|fault| Probe::Failed(fault.cause))
    }

    async fn heartbeat(&self, name: &NodeName) -> Result<Option<String>, Fault> {
        self.request(Op::AskExtra, |world| {
            Ok(Some(world.vms[world.find(name.as_str())].silent_since.unwrap_or(world.now).to_string()))
        })
        .await
    }

    async fn allowed(&self, _: Right) -> Result<bool, Fault> {
        self.request(Op::AskExtra, |_| Ok(true)).await
    }

    async fn patch_node(&self, name: &NodeName, patch: &NodePatch) -> Result<(), Fault> {
        let op = match patch.annotations.get(RECORD).and_then(Option::as_deref) {
            _ if patch.taints.iter().flatten().any(|taint| taint.key == TAINT) => Op::Taint,
            Some(record) if record.contains("drain") => Op::Cordon,
            Some(_) => Op::DisableScaleDown,
            None => Op::Unmark,
        };
        let refuse = |world: &World, vm: usize| match &world.vms[vm].node {
            None => Some(FaultKind::NotFound),
            Some(node) => (node.resource_version != patch.resource_version).then_some(FaultKind::Conflict),
        };
        self.write(op, name.as_str(), refuse, |world, vm| world.edit_node(vm, |node| patch.apply(node))).await
    }

    async fn evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.write(Op::Evict, pod.node.as_ref().unwrap().as_str(), never, |world, _| {
            world.evict(&pod.uid, false)
        })
        .await?
    }

    async fn would_evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.request(Op::ReadCluster, |world| world.evict(&pod.uid, true)).await
    }

    async fn record_event(&self, _: &Node, _: &str, _: &str, _: bool) -> Result<(), Fault> {
        self.request(Op::AskExtra, |_| Ok(())).await
    }
}

impl Leases for Client<'_> {
    async fn lease(&self) -> Result<Option<Lease>, Fault> {
        self.request(Op::ReadLease, |world| Ok(world.lease.clone())).await
    }

    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault> {
        self.request(Op::PutLease, |world| {
            if lease.resource_version != world.lease.as_ref().map_or("", |lease| &lease.resource_version) {
                return Err(Fault::new(FaultKind::Conflict, "write the Lease", "it has changed"));
            }
            world.select_forced(lease);
            if world.lease.as_ref().is_none_or(|old| old.record != lease.record) {
                write_logs::log(world.now, self.run, format_args!("record {:?}", lease.record));
            }
            let stored = Lease { resource_version: world.serial().to_string(), ..lease.clone() };
            Ok(world.lease.insert(stored).clone())
        })
        .await
    }
}

impl Operator for Client<'_> {
    fn wall_clock(&self) -> Timestamp {
        timestamp(self.sim.now())
    }

    fn emit(&self, event: Event) {
        self.world().tell(format!("run {} {event:?}", self.run));
        write_logs::log(self.sim.now(), self.run, serde_json::to_string(&event).unwrap());
        self.events.borrow_mut().push((self.sim.now(), event));
    }

    async fn stopped(&self) {
        self.stop.subscribe().wait_for(|stop| *stop).await.unwrap();
    }

    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String> {
        let time = self.world().faults.hook_time.unwrap_or(4 * SECOND);
        pause(time).await;
        let world = &mut *self.world();
        if hook == Hook::AfterReplace && world.faults.failing_after_replace > 0 {
            world.faults.failing_after_replace -= 1;
            world.strike("failing hook");
            world.failed_hook = Some(subject.instance.clone());
            return Err("exit status 1".into());
        }
        if hook == Hook::AfterReplace {
            let vm = world.find(subject.instance.as_str());
            world.vms[vm].hooks_passed += 1;
            world.failed_hook.take_if(|id| *id == subject.instance);
        }
        if hook == Hook::BeforeDrain && world.faults.failing_hook == Some(subject.instance.as_str()) {
            world.faults.told_no.insert(self.run, world.now);
            return Err("exit status 1".into());
        }
        Ok(())
    }

    async fn ask(&self) -> Answer {
        pause(20 * SECOND).await;
        self.world().faults.answers.pop_front().unwrap_or(Answer::Yes)
    }
}
