//! Describes a lab, and starts it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::aws::{self, Aws, EndedBy, GroupSetup};
use crate::front::Switch;
use crate::kubelet::{Handles, Kubelet};
use crate::machine::Machines;
use crate::objects;
use crate::pki::Authority;
use crate::process::{Scratch, Slot};
use crate::recorder::{Checker, Termination};
use crate::servers::Servers;
use crate::{Fleet, Front, Lab, Machine, Object, Power, Recorder, Role, Store};
use crate::{etcd, frozen, kubeconfig, or_panic, termination_handler, tools, workloads};

/// How long things take. Change a few with `Timing { boot, ..Timing::default() }`.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// From a running instance to a Ready Node. 300 ms by default.
    pub boot: Duration,
    /// From a scheduled pod to a Ready one. 100 ms.
    pub pod_start: Duration,
    /// How long a deleted pod stays Terminating. 100 ms.
    pub pod_stop: Duration,
    /// Until an etcd member serves, once its node has joined and its predecessor has terminated. 200 ms.
    pub member_start: Duration,
    /// From the end of an instance to the deletion of its Node and pods. 500 ms.
    pub node_removal: Duration,
    /// Until a silent Node is `Unknown`. Leases are renewed five times as often. 10 s, since on a busy
    /// machine much less makes healthy Nodes flap.
    pub node_grace: Duration,
    /// The delays of AWS.
    pub aws: aws::Timing,
}

impl Default for Timing {
    fn default() -> Self {
        let ms = Duration::from_millis;
        Self {
            boot: ms(300),
            pod_start: ms(100),
            pod_stop: ms(100),
            member_start: ms(200),
            node_removal: ms(500),
            node_grace: ms(10_000),
            aws: aws::Timing::default(),
        }
    }
}

/// The ways in which a lab is like a cluster that kOps builds. See [`Builder::tidy`].
#[derive(Clone, Copy)]
pub(crate) struct KopsTraits {
    pub group_labels: bool,
    pub startup_taints: Duration,
    termination_hooks: bool,
    single_replica_add_ons: bool,
    slow_detaches: bool,
    targets_await_nodes: bool,
}

/// The description of a lab. It begins as one control-plane node, with no workers and nothing outdated.
pub struct Builder {
    control_plane: usize,
    groups: Vec<GroupSetup>,
    target_groups: Vec<(String, Duration)>,
    never_joined: Vec<String>,
    /// By path in the store.
    rolling_updates: Vec<(String, Value)>,
    outdated: bool,
    local_store: bool,
    etcd_manifests: bool,
    frozen_pods: Option<usize>,
    timing: Timing,
    kops_traits: KopsTraits,
    machines: Option<Machines>,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            control_plane: 1,
            groups: Vec::new(),
            target_groups: Vec::new(),
            never_joined: Vec::new(),
            rolling_updates: Vec::new(),
            outdated: false,
            local_store: false,
            etcd_manifests: false,
            frozen_pods: None,
            timing: Timing::default(),
            kops_traits: KopsTraits {
                group_labels: false,
                startup_taints: Duration::from_millis(500),
                termination_hooks: true,
                single_replica_add_ons: true,
                slow_detaches: true,
                targets_await_nodes: true,
            },
            machines: None,
        }
    }

    /// This many groups of one node: `control-plane-us-east-1a`, `control-plane-us-east-1b` and so on.
    pub fn control_plane(mut self, nodes: usize) -> Self {
        self.control_plane = nodes;
        self
    }

    /// Adds a group of workers.
    pub fn workers(self, name: &str, size: usize) -> Self {
        self.group(name, Role::Node, size)
    }

    /// Adds a group of any role. Groups take the zones a, b and c in turn.
    pub fn group(mut self, name: &str, role: Role, size: usize) -> Self {
        self.groups.push(setup(name, role, size, self.groups.len() % 3));
        self
    }

    /// Puts a group's instances in the target group `<group>`, which drains for this long.
    pub fn target_group(mut self, group: &str, deregistration_delay: Duration) -> Self {
        self.target_groups.push((group.into(), deregistration_delay));
        self
    }

    /// Keeps the first of a group's [`Lab::instances`], launched a day ago, from ever joining.
    pub fn never_joined(mut self, group: &str) -> Self {
        self.never_joined.push(group.into());
        self
    }

    /// Makes every instance outdated. For one group, see [`Lab::outdate`].
    pub fn outdated(mut self) -> Self {
        self.outdated = true;
        self
    }

    /// The cluster's `rollingUpdate`, such as `json!({"maxSurge": 2})`.
    pub fn rolling_update(mut self, settings: Value) -> Self {
        self.rolling_updates.push(("config".into(), settings));
        self
    }

    /// One group's `rollingUpdate`.
    pub fn group_rolling_update(mut self, group: &str, settings: Value) -> Self {
        self.rolling_updates.push((format!("instancegroup/{group}"), settings));
        self
    }

    /// How long things take.
    pub fn timing(mut self, timing: Timing) -> Self {
        self.timing = timing;
        self
    }

    /// Turns off these traits of a cluster that kOps builds, which a lab has by default:
    /// - Every group has a termination hook of 300 s. A handler completes it once it has drained the Node.
    /// - No Node has the label `kops.k8s.io/instancegroup`.
    /// - New Nodes have start-up taints for a moment.
    /// - `coredns-autoscaler` and `ebs-csi-controller` have one replica each. The latter runs on the control
    ///   plane, tolerates everything and has a budget of `maxUnavailable: 1`.
    /// - A detach takes a while: see [`World::detach_delay`](aws::World::detach_delay).
    /// - A new instance is no healthy target of a load balancer until its Node has joined.
    pub fn tidy(mut self) -> Self {
        self.kops_traits = KopsTraits {
            group_labels: true,
            startup_taints: Duration::ZERO,
            termination_hooks: false,
            single_replica_add_ons: false,
            slow_detaches: false,
            targets_await_nodes: false,
        };
        self
    }

    /// Labels each Node with `kops.k8s.io/instancegroup`, through `nodeLabels` in its group's spec.
    pub fn group_labels(mut self) -> Self {
        self.kops_traits.group_labels = true;
        self
    }

    /// How long a new Node keeps its start-up taints. 500 ms by default; with zero it has none.
    pub fn startup_taints(mut self, time: Duration) -> Self {
        self.kops_traits.startup_taints = time;
        self
    }

    /// Keeps the state store in a folder instead of the simulated S3.
    pub fn local_store(mut self) -> Self {
        self.local_store = true;
        self
    }

    /// Stores etcd manifests with init containers, a boot configuration that suits image volumes, and
    /// fresh backups. Each control-plane machine loads its manifests as it boots, and its mirror pods show them.
    pub fn etcd_manifests(mut self) -> Self {
        self.etcd_manifests = true;
        self
    }

    /// Runs only etcd and the API server, with healthy Nodes and pods written once: this many on each
    /// worker, of which one is a critical daemon. Nothing reacts to a change, and there is no recorder.
    pub fn frozen(mut self, pods_per_worker: usize) -> Self {
        self.frozen_pods = Some(pods_per_worker);
        self
    }

    /// Runs kubelets on the machines of another cloud, such as moto. `list` is polled, and may block.
    ///
    /// Declare the same groups here, for the store and the recorder, and give commands that cloud's
    /// `AWS_ENDPOINT_URL`. The store moves to a folder. Each machine that ends counts as terminated by a call.
    pub fn machines(mut self, list: impl Fn() -> Vec<Machine> + Send + Sync + 'static) -> Self {
        self.machines = Some(Arc::new(list));
        self.local_store()
    }

    /// Waits for a slot, starts the lab and returns once it is healthy. Panics if it cannot.
    ///
    /// In `kube-system` run the critical DaemonSet `kube-proxy`, and `coredns` with 2 replicas and a
    /// budget of 50%. All add-ons have their name as the label `app`.
    pub fn start(self) -> Lab {
        or_panic(self.try_start().context("could not start"))
    }

    fn try_start(self) -> Result<Lab> {
        let bin = tools::kubernetes()?;
        let (slot, scratch) = (Slot::take()?, Scratch::new()?);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let ca = Authority::new("kubernetes-ca")?;
        let mut servers = runtime.block_on(Servers::start(&bin, scratch.path(), &ca))?;
        if self.frozen_pods.is_none() {
            servers.start_controllers(self.timing.node_grace)?;
        }

        let aws = runtime.block_on(Aws::start(Lab::REGION))?;
        let switch = Switch::new();
        let fleet = Fleet::new(self.timing, self.kops_traits, switch.clone());
        let groups = self.fill_cloud(&aws, &fleet);
        let mut machines = self.machines.clone().unwrap_or_else(|| {
            let aws = aws.clone();
            Arc::new(move || aws.with(|world| world.instances.values().map(Machine::from).collect()))
        });
        fleet.sync(&machines());
        let front =
            runtime.block_on(async { Front::start(Lab::CLUSTER, &ca, &servers, fleet.clone(), switch) })?;

        let folder = self.local_store.then(|| scratch.path().join("state"));
        let store = Store { cluster: Lab::CLUSTER.into(), aws, folder };
        store.fill(&groups, &ca, front.port(), self.kops_traits.group_labels);
        if self.etcd_manifests {
            store.fill_etcd(&groups);
            machines = etcd::booting(machines, store.clone(), fleet.clone());
        }
        for (path, settings) in &self.rolling_updates {
            store.edit(path, |object| object["spec"]["rollingUpdate"] = settings.clone());
        }
        std::fs::create_dir(scratch.path().join("home"))?;
        let admin = kubeconfig::certificate_user(&ca.client(Lab::ADMIN, "system:masters")?);
        kubeconfig::write(&scratch.path().join("kubeconfig"), Lab::CLUSTER, &front.url(), &ca, admin)?;

        let recorder = match self.frozen_pods {
            Some(pods) => {
                let joined: Vec<_> =
                    fleet.hosts().into_iter().filter(|it| it.joined).map(|it| it.machine).collect();
                runtime.block_on(frozen::write(
                    &mut servers,
                    &joined,
                    pods,
                    self.kops_traits.group_labels,
                ))?;
                None
            }
            None => Some(runtime.block_on(self.start_simulation(&mut servers, &fleet, &store, machines))?),
        };
        recorder.iter().for_each(Recorder::restart);
        Ok(Lab { runtime, servers, front, fleet, store, recorder, ca, bin, scratch, _slot: slot })
    }

    fn fill_cloud(&self, aws: &Aws, fleet: &Fleet) -> Vec<GroupSetup> {
        let control_plane = (0..self.control_plane)
            .map(|n| setup(&format!("control-plane-{}", zone(n)), Role::ControlPlane, 1, n));
        let mut groups: Vec<_> = control_plane.chain(self.groups.iter().cloned()).collect();
        aws.with(|world| {
            world.timing = self.timing.aws;
            if !self.kops_traits.slow_detaches {
                world.detach_delay = Duration::ZERO;
            }
            for group in &mut groups {
                for (name, delay) in self.target_groups.iter().filter(|(name, _)| *name == group.name) {
                    group.target_groups.push(world.add_target_group(name, *delay));
                }
                let asg = world.add_group(group.clone());
                if !self.kops_traits.termination_hooks {
                    world.group(&asg).termination_hook = None;
                }
                let absent = self.never_joined.iter().filter(|name| **name == group.name).count();
                world.members(&asg).iter().take(absent).for_each(|id| fleet.block_from_joining(id, true));
                if self.outdated {
                    world.outdate(&asg);
                }
            }
        });
        groups
    }

    /// Starts the recorder, the kubelets and the add-ons, and waits for all of them.
    async fn start_simulation(
        &self,
        servers: &mut Servers,
        fleet: &Fleet,
        store: &Store,
        machines: Machines,
    ) -> Result<Recorder> {
        let client = servers.admin.clone();
        if self.kops_traits.targets_await_nodes {
            tokio::spawn(report_joined(store.aws.clone(), fleet.clone()));
        }
        let checker = Checker::start(&client, fleet.clone(), store.clone(), machines.clone());
        let (nodes, pods) = (checker.nodes.clone(), checker.pods.clone());
        let (for_nodes, for_pods) = (fleet.clone(), fleet.clone());
        nodes.listen(move |_, node| for_nodes.wake_kubelet(node.name()));
        pods.listen(move |old, new| for_pods.wake_kubelet(if new.is_null() { old } else { new }.node_name()));
        report_terminations(&store.aws, &checker, fleet.clone());

        let recorder = Recorder(checker);
        let lab = Handles { client, fleet: fleet.clone(), nodes, pods, recorder };
        let hosts = fleet.hosts();
        for host in &hosts {
            tokio::spawn(Kubelet::run(host.machine.id.clone(), lab.clone()));
        }
        tokio::spawn(follow_machines(machines, self.machines.is_some(), lab.clone()));
        tokio::spawn(termination_handler::run(store.aws.clone(), lab.clone()));

        let roles: Vec<_> = hosts.iter().filter(|host| host.joined).map(|host| host.machine.role).collect();
        let is_schedulable = |node: &Value| {
            node.is_ready()
                && !node["spec"]["taints"].each().any(|it| it["key"] == "node.kubernetes.io/not-ready")
        };
        // Pods that were created earlier would all land on the first schedulable Node.
        servers
            .wait_for("the Nodes", async || lab.nodes.matching(is_schedulable).len() >= roles.len())
            .await?;
        let has_workers = roles.contains(&Role::Node);
        let mut add_ons = workloads::add_ons(has_workers);
        let per_node = roles.iter().map(|&role| objects::static_apps(role).len() + 1);
        let mut expected = per_node.sum::<usize>() + workloads::DNS_REPLICAS;
        if self.kops_traits.single_replica_add_ons && roles.contains(&Role::ControlPlane) {
            add_ons.extend(workloads::single_replica_add_ons(has_workers));
            expected += workloads::SINGLE_REPLICA_ADD_ONS;
        }
        for add_on in add_ons {
            lab.client.apply(&add_on).await?;
        }
        let allows_one = |budget: &Value| budget["status"]["disruptionsAllowed"] == 1;
        let is_healthy = async || {
            lab.pods.matching(Value::is_ready).len() >= expected
                && (lab.client.list("/apis/policy/v1/poddisruptionbudgets").await)
                    .is_ok_and(|all| all.iter().all(allows_one))
        };
        servers.wait_for("the add-ons", is_healthy).await?;
        Ok(lab.recorder)
    }
}

fn zone(index: usize) -> String {
    format!("{}{}", Lab::REGION, ('a'..='z').nth(index).unwrap_or('z'))
}

fn setup(name: &str, role: Role, size: usize, zone_index: usize) -> GroupSetup {
    GroupSetup { zone: zone(zone_index), ..GroupSetup::new(Lab::CLUSTER, name, role, size) }
}

/// Stops a machine before the call that terminated it is answered, so that the caller never sees it still running.
fn report_terminations(aws: &Aws, checker: &Arc<Checker>, fleet: Fleet) {
    let checker = Arc::downgrade(checker);
    aws.on_end(Box::new(move |instance| {
        let (Some(checker), Some(ending)) = (checker.upgrade(), &instance.ended) else { return };
        let (by_call, still_in_balancers) = (ending.by != EndedBy::Cloud, ending.still_in_balancers.clone());
        checker.terminated(Termination { machine: instance.into(), by_call, still_in_balancers });
        if ending.by == EndedBy::Ec2Call {
            fleet.power_off(&instance.id);
        }
    }));
}

/// Tells the load balancers' health checks which machines would answer them.
async fn report_joined(aws: Aws, fleet: Fleet) {
    loop {
        let joined =
            fleet.hosts().into_iter().filter(|host| host.joined).map(|host| host.machine.id).collect();
        let aws = aws.clone();
        // A test may keep the world locked for a while, which must not stall the runtime.
        drop(tokio::task::spawn_blocking(move || aws.with(|world| world.joined = Some(joined))).await);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn follow_machines(machines: Machines, is_other_cloud: bool, lab: Handles) {
    loop {
        let (list, began) = (machines.clone(), Instant::now());
        let Ok(listed) = tokio::task::spawn_blocking(move || list()).await else { return };
        if is_other_cloud {
            let live: BTreeSet<_> =
                listed.iter().filter(|it| it.power <= Power::Running).map(|it| &it.id).collect();
            for host in
                lab.fleet.hosts().into_iter().filter(|it| !it.is_gone() && !live.contains(&it.machine.id))
            {
                let termination =
                    Termination { machine: host.machine, by_call: true, still_in_balancers: Vec::new() };
                lab.recorder.0.terminated(termination);
            }
        }
        for id in lab.fleet.sync(&listed) {
            tokio::spawn(Kubelet::run(id, lab.clone()));
        }
        // Poll a slow cloud, such as moto, less often.
        tokio::time::sleep((began.elapsed() * 2).clamp(Duration::from_millis(40), Duration::from_secs(1)))
            .await;
    }
}
