//! The true state of one simulated cluster, its clock, and the late copies that readers get.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt::Display,
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use kops_etcd::stored::Stored;
use kops_model::{
    InstanceId, KubeView, Role,
    cloud::{Backend, BackendState, Power},
    lease::Lease,
    node::Node,
    pod::Pod,
    spec::{Cluster, EtcdCluster, EtcdMember, InstanceGroup, RollingUpdate, Specs},
    taints::SPEC_TAINTS,
};
use kops_provider::aws::{Ec2Instance, ScalingGroup};
use kops_roll::{Policy, blocker::Kind, steering::Steering};

use crate::{
    cloud::{CloudKind, Listed},
    faults::{Faults, Op},
};

/// Milliseconds since the simulation began. Instances from before that have negative launch times.
pub type Ms = i64;
pub const SECOND: Ms = 1000;
pub const MINUTE: Ms = 60 * SECOND;
pub const CLUSTER: &str = "sim.k8s.local";
/// The launch template version that every group wants.
pub const CURRENT: u32 = 2;

pub fn timestamp(at: Ms) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_hours(1000) + SignedDuration::from_millis(at)
}

pub struct Group {
    pub name: String,
    pub role: Role,
    pub karpenter: bool,
    pub settings: RollingUpdate,
    pub target: usize,
    /// Each earlier target, with the time at which it ended.
    pub past_targets: Vec<(Ms, usize)>,
    pub most_members: usize,
    pub warm: usize,
    pub launching: usize,
    pub launch_error: Option<&'static str>,
    pub suspended: BTreeSet<String>,
    pub refreshing: bool,
    /// The deregistration delay of its target group, if it has one.
    pub balancer: Option<Ms>,
    /// How long its termination hook holds an instance.
    pub hook: Ms,
    /// How many pods of a workload that is bound to the group fit on one node.
    pub slots: usize,
    /// New instances never join.
    pub bad_image: bool,
    /// New instances join, but their etcd member stays down.
    pub bad_etcd: bool,
    /// What is wrong with its new nodes, which Kubernetes calls Ready all the same.
    pub defect: Option<Defect>,
    /// How many of its launches are free of that defect, before all the others have it.
    pub good_launches: usize,
    /// The taint that its spec asks for, and its new nodes have.
    pub spec_taint: Option<&'static str>,
}

/// What can be wrong with a Node that is Ready.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Defect {
    /// Application pods crash on it.
    PodsCrash,
    /// They are ready for a moment between crashes, since they have no readiness probe.
    PodsFlap,
    /// They run, and never become ready.
    PodsHang,
    /// They do not fit on it.
    TooSmall,
    /// It has this taint for good.
    Taint(&'static str),
    /// It never passes its load balancer's health check.
    FailsHealthCheck,
}

#[derive(Default)]
pub struct Vm {
    pub id: InstanceId,
    /// The name of its Node. It is the id, unless the instance was recreated under an earlier one's name.
    pub name: String,
    pub group: usize,
    pub version: u32,
    pub launched: Ms,
    /// Its state in its pool, unless it is in none.
    pub lifecycle: Option<&'static str>,
    /// Absent once it has terminated.
    pub power: Option<Power>,
    pub tagged: bool,
    pub protected: bool,
    /// Whether the compute service refuses to terminate it.
    pub termination_protected: bool,
    pub target: Option<BackendState>,
    pub draining_since: Ms,
    /// The ports that it is registered on.
    pub ports: Vec<u16>,
    /// It was detached, and its pool has yet to deregister it.
    pub deregistration_due: bool,
    pub defect: Option<Defect>,
    /// How often `--after-replace` has passed for it.
    pub hooks_passed: usize,
    pub node: Option<Arc<Node>>,
    pub silent_since: Option<Ms>,
    pub has_volumes: bool,
    pub serves: bool,
    /// When something other than a roll last took it out of service.
    pub lost_at: Option<Ms>,
    /// A roll has asked for its termination.
    pub ended: bool,
    /// The operator's selection allows its replacement.
    pub selected: bool,
    /// The operator's selection demands its replacement.
    pub due: bool,
    pub foreign_marks: BTreeSet<&'static str>,
    /// The instance whose surge grew the pool by this one.
    pub surge_of: Option<usize>,
    /// When the pool last lost the instance that its surge had added.
    pub surge_lost_at: Option<Ms>,
    /// Its Node is that of the machine before it, and its own kubelet has not taken that over yet.
    pub has_leftover_node: bool,
    /// A roll has deleted its Node.
    pub node_was_deleted: bool,
    /// A roll has set out on its hook, its surge or its drain.
    pub was_begun: bool,
    /// A roll has reported it as kept.
    pub was_kept: bool,
    /// A rollback has cordoned or tainted it.
    pub was_rejected: bool,
}

impl Vm {
    pub fn runs(&self) -> bool {
        self.power == Some(Power::Running) && !self.lifecycle.is_some_and(|state| state.contains("Terminat"))
    }

    pub fn is_warm(&self) -> bool {
        self.lifecycle == Some("Warmed:Stopped")
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.power, Some(Power::Pending | Power::Running | Power::Stopped))
            && !self.lifecycle.is_some_and(|state| state.contains("Terminat"))
    }

    pub fn is_ready(&self) -> bool {
        self.node.as_ref().is_some_and(|node| node.conditions[0].status == "True")
    }

    pub fn is_cordoned(&self) -> bool {
        self.node.as_ref().is_some_and(|node| node.unschedulable)
    }

    /// Whether a taint that no workload tolerates keeps pods off it.
    pub fn is_tainted(&self) -> bool {
        let mut taints = self.node.iter().flat_map(|node| &node.taints);
        taints.any(|taint| taint.effect != "PreferNoSchedule" && !taint.key.starts_with("team"))
    }

    pub fn is_new(&self) -> bool {
        self.launched >= 0 && self.version == CURRENT && !self.due
    }

    pub fn is_detached(&self) -> bool {
        self.tagged && matches!(self.lifecycle, None | Some("Detaching"))
    }
}

#[derive(Clone, Default)]
pub struct App {
    pub name: &'static str,
    pub kind: &'static str,
    pub replicas: usize,
    /// The only group that it runs in.
    pub group: Option<usize>,
    /// The `minAvailable` of each budget that covers it.
    pub budgets: Vec<usize>,
    pub start: Ms,
    pub stop: Ms,
    /// How long its volume takes to detach, if it has one.
    pub volume: Option<Ms>,
    pub critical: bool,
    pub tolerates_cordon: bool,
    /// The instance that its pods name as their node, so that they skip the scheduler.
    pub pinned_to: Option<usize>,
    /// For how long after the first try an admission webhook refuses to evict its pods.
    pub webhook_delay: Ms,
    pub first_eviction: Option<Ms>,
    /// Its pods crash on any node.
    pub broken: bool,
    /// The instances from which a ready pod of it was evicted, once for each.
    pub evicted_from: Vec<usize>,
    pub fewest_ready: usize,
}

impl App {
    pub fn new(name: &'static str, replicas: usize) -> Self {
        Self { name, kind: "Deployment", replicas, start: 2 * SECOND, stop: 2 * SECOND, ..Self::default() }
    }
}

pub struct LivePod {
    pub pod: Arc<Pod>,
    /// Absent for the pods that belong to their node.
    pub app: Option<usize>,
    pub vm: Option<usize>,
    pub first_crash: Option<Ms>,
}

/// A value as readers see it: each version shows some time after it was true, and never out of order.
#[derive(Default)]
pub struct Lagging<T> {
    versions: VecDeque<(Ms, T)>,
    pub shown: u64,
}

impl<T> Lagging<T> {
    pub fn publish(&mut self, at: Ms, value: T, same: impl Fn(&T, &T) -> bool) {
        if self.versions.back().is_none_or(|(_, last)| !same(last, &value)) {
            self.versions.push_back((at, value));
        }
    }

    pub fn read(&mut self, now: Ms) -> &T {
        while self.next_change().is_some_and(|at| at <= now) {
            self.versions.pop_front();
            self.shown += 1;
        }
        &self.versions[0].1
    }

    pub fn next_change(&self) -> Option<Ms> {
        self.versions.get(1).map(|(at, _)| *at)
    }
}

/// A write that took effect.
#[derive(Debug, Clone)]
pub struct Write {
    pub at: Ms,
    pub run: usize,
    pub op: Op,
    pub vm: usize,
}

#[derive(Default)]
pub struct Delays {
    /// The longest way of a request, or of its reply.
    pub request: Ms,
    /// The most by which each of the cloud's services lags.
    pub cloud: Ms,
    /// The most by which the watch cache lags.
    pub cache: Ms,
    pub launch: Ms,
    pub boot: Ms,
    /// How long a pool takes to notice an instance that was terminated behind its back.
    pub notice: Ms,
    /// How long after a detach the pool deregisters the instance.
    pub detach: Ms,
}

type Change = Box<dyn FnOnce(&mut World)>;

#[derive(Default)]
pub struct World {
    pub now: Ms,
    pub rng: fastrand::Rng,
    agenda: BTreeMap<(Ms, u64), Change>,
    serial: u64,
    pub cloud: CloudKind,
    pub delays: Delays,
    pub faults: Faults,
    /// What the operator asked for.
    pub policy: Policy,
    pub steering: Steering,
    /// The ignored blockers that a policy cannot hold.
    pub ignored: Vec<Kind>,
    pub groups: Vec<Group>,
    pub vms: Vec<Vm>,
    pub apps: Vec<App>,
    pub pods: Vec<LivePod>,
    pub lease: Option<Lease>,
    /// The Lease's annotations for steering.
    pub request: Option<String>,
    pub progress: Option<String>,
    /// Since when the lock's holder has shown that it has seen the request.
    pub request_seen_at: Option<Ms>,
    /// `--check` fails once every old instance of this group has been kept.
    pub fails_check_after_drains: Option<usize>,
    /// For each instance that was begun, the run that did so.
    pub begun_by: Vec<usize>,
    /// When `--check` passed, and for which group.
    pub checks: Vec<(Ms, usize)>,
    pub proxy_closed: bool,
    /// We may not list budgets.
    pub budgets_hidden: bool,
    /// The backup whose restore is queued.
    pub queued_restore: Option<&'static str>,
    pub stored_etcd: Option<Stored>,
    pub pools: Lagging<Vec<ScalingGroup>>,
    pub machines: Lagging<Vec<Ec2Instance>>,
    /// What a cloud that is not like AWS lists: each group's desired size and machines.
    pub listing: Lagging<Vec<(usize, Vec<Listed>)>>,
    pub targets: Lagging<Vec<(usize, Backend)>>,
    pub cache: Lagging<KubeView>,
    pub writes: Vec<Write>,
    /// The instance whose `--after-replace` has failed, and has not passed since.
    pub failed_hook: Option<InstanceId>,
    /// Whether a forced roll has been recorded.
    pub forced: bool,
    pub story: Vec<String>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let delays = Delays {
            request: 10,
            cloud: 0,
            cache: 0,
            launch: 0,
            boot: 30 * SECOND,
            notice: 20 * SECOND,
            detach: 5 * SECOND,
        };
        Self { rng: fastrand::Rng::with_seed(seed), delays, ..Self::default() }
    }

    /// Adds a group of `size` healthy instances, of which the first `outdated` are. Returns its index.
    pub fn add_group(&mut self, name: &str, role: Role, size: usize, outdated: usize) -> usize {
        self.groups.push(Group {
            name: name.into(),
            role,
            karpenter: false,
            settings: RollingUpdate::default(),
            target: size,
            past_targets: Vec::new(),
            most_members: size,
            warm: 0,
            launching: 0,
            launch_error: None,
            suspended: BTreeSet::new(),
            refreshing: false,
            balancer: None,
            hook: 0,
            slots: usize::MAX,
            bad_image: false,
            bad_etcd: false,
            defect: None,
            good_launches: 0,
            spec_taint: None,
        });
        let group = self.groups.len() - 1;
        for n in 0..size {
            let vm = self.add_vm(group, if n < outdated { 1 } else { CURRENT }, "InService", Power::Running);
            self.vms[vm].launched = -600 * MINUTE;
            (self.vms[vm].has_volumes, self.vms[vm].serves) =
                (role == Role::ControlPlane, role == Role::ControlPlane);
            self.join(vm, true);
        }
        group
    }

    pub fn add_control_plane(&mut self, members: usize, outdated: bool) {
        for n in 0..members {
            self.add_group(&format!("cp{n}"), Role::ControlPlane, 1, outdated.into());
        }
    }

    pub fn add_balancer(&mut self, group: usize, delay: Ms) {
        self.groups[group].balancer = Some(delay);
        let members = self.vms.iter_mut().filter(|vm| vm.group == group && vm.runs());
        members.for_each(|vm| vm.target = Some(BackendState::Healthy));
    }

    pub fn add_warm_pool(&mut self, group: usize, version: u32) {
        self.groups[group].warm += 1;
        self.add_vm(group, version, "Warmed:Stopped", Power::Stopped);
    }

    pub fn hand_to_karpenter(&mut self, group: usize) {
        self.groups[group].karpenter = true;
        for vm in self.members(group) {
            self.vms[vm].lifecycle = None;
            if std::mem::replace(&mut self.vms[vm].version, CURRENT) != CURRENT {
                self.annotate(vm);
            }
        }
    }

    /// Instances and their Nodes are named `<group>-<n>`, in the order of their launch.
    pub fn add_vm(&mut self, group: usize, version: u32, lifecycle: &'static str, power: Power) -> usize {
        let own = &self.groups[group];
        let name = format!("{}-{}", own.name, self.members(group).len());
        let lifecycle = if own.karpenter { None } else { Some(lifecycle) };
        let (launched, power) = (self.now, Some(power));
        self.vms.push(Vm {
            id: name.as_str().into(),
            name,
            group,
            version,
            launched,
            lifecycle,
            power,
            ports: vec![80],
            ..Vm::default()
        });
        let members = self.vms.iter().filter(|vm| vm.group == group && vm.power.is_some()).count();
        self.groups[group].most_members = self.groups[group].most_members.max(members);
        self.vms.len() - 1
    }

    /// The operator mends the image, which makes the instances that have a defect outdated.
    pub fn mend_image(&mut self) {
        self.tell("mended the image");
        self.groups.iter_mut().for_each(|group| group.defect = None);
        for vm in 0..self.vms.len() {
            match self.vms[vm].defect {
                Some(_) if self.groups[self.vms[vm].group].karpenter => self.annotate(vm),
                Some(_) => self.vms[vm].version = CURRENT - 1,
                None => {}
            }
        }
        self.select();
        self.settle();
    }

    /// The operator reverts a group's spec. That makes a new template, so all its instances are outdated.
    pub fn revert_spec(&mut self, group: usize) {
        self.tell("reverted the spec");
        self.groups[group].defect = None;
        self.vms.iter_mut().filter(|vm| vm.group == group).for_each(|vm| vm.version = CURRENT - 1);
        self.select();
        self.settle();
    }

    /// Every instance that a group has ever had.
    pub fn members(&self, group: usize) -> Vec<usize> {
        (0..self.vms.len()).filter(|vm| self.vms[*vm].group == group).collect()
    }

    pub fn find(&self, name: &str) -> usize {
        self.vms.iter().position(|vm| vm.id.as_str() == name).unwrap()
    }

    /// The instance that has the Node with this name, or else the latest to have had the name.
    pub fn host_of(&self, node: &str) -> usize {
        let with_name = || (0..self.vms.len()).filter(|vm| self.vms[*vm].name == node);
        with_name().find(|vm| self.vms[*vm].node.is_some()).or(with_name().next_back()).unwrap()
    }

    pub fn role(&self, vm: usize) -> Role {
        self.groups[self.vms[vm].group].role
    }

    pub fn spec(&self, group: usize) -> InstanceGroup {
        let own = &self.groups[group];
        let mut spec = InstanceGroup::named(own.name.as_str().into(), own.role);
        spec.labels.extend(own.spec_taint.map(|key| (SPEC_TAINTS.into(), key.into())));
        spec.spec.rolling_update = own.settings.clone();
        spec.spec.manager = own.karpenter.then(|| "Karpenter".into());
        spec
    }

    pub fn specs(&self) -> Specs {
        let hosts = self.groups.iter().filter(|group| group.role == Role::ControlPlane);
        let etcd_members = hosts
            .map(|g| EtcdMember { name: g.name.clone(), instance_group: g.name.as_str().into() })
            .collect();
        let mut cluster = Cluster::named(CLUSTER);
        cluster.spec.etcd_clusters.push(EtcdCluster {
            name: "main".into(),
            etcd_members,
            ..Default::default()
        });
        Specs { cluster, groups: (0..self.groups.len()).map(|group| self.spec(group)).collect() }
    }

    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn after(&mut self, delay: Ms, change: impl FnOnce(&mut Self) + 'static) {
        let key = (self.now + delay, self.serial());
        self.agenda.insert(key, Box::new(change));
    }

    pub fn next_change(&self) -> Option<Ms> {
        self.agenda.first_key_value().map(|((at, _), _)| *at)
    }

    pub fn advance(&mut self, to: Ms) {
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= to) {
            let ((at, _), change) = entry.remove_entry();
            self.now = at;
            change(self);
            self.settle();
        }
        self.now = to;
    }

    /// Lets every controller react to a change, and starts it on its way to readers.
    pub fn settle(&mut self) {
        self.run_workloads();
        self.run_pools();
        self.publish_cloud();
        self.publish_cluster();
    }

    /// When a change that is made now shows to a reader that lags by up to `lag`.
    pub fn shows_at(&mut self, lag: Ms) -> Ms {
        self.now + self.rng.i64(lag / 4..=lag)
    }

    pub fn tell(&mut self, what: impl Display) {
        self.story.push(format!("{:9.3} {what}", self.now as f64 / 1000.0));
    }
}
