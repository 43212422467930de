//! Starts the lab that a [`Builder`] describes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;
use tokio::task::spawn_blocking;

use crate::aws::{Aws, EndedBy, GroupSetup};
use crate::builder::{Shape, setup, zone};
use crate::clouds::Cloud;
use crate::front::Switch;
use crate::kubelet::{Handles, Kubelet};
use crate::machine::Machines;
use crate::pki::Authority;
use crate::process::{Scratch, Slot};
use crate::real_nodes::{self, NodeConfig, RealNodes};
use crate::recorder::{Checker, Termination};
use crate::servers::Servers;
use crate::{Builder, Fleet, Front, Lab, Machine, Object, Power, Recorder, Role, Store};
use crate::{etcd, frozen, kubeconfig, objects, termination_handler, tools, workloads};

impl Builder {
    pub(crate) fn try_start(self) -> Result<Lab> {
        self.check_shape()?;
        let bin = tools::kubernetes()?;
        let (slot, scratch) = (Slot::take(self.shape == Shape::RealQuorum)?, Scratch::new()?);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let ca = Arc::new(Authority::new("kubernetes-ca")?);
        let mut servers = runtime.block_on(Servers::start(&bin, scratch.path(), &ca, self.shape))?;
        if self.frozen_pods.is_none() {
            servers.start_controllers(self.timing.node_grace)?;
        }

        let aws = runtime.block_on(Aws::start(Lab::REGION))?;
        let switch = Switch::new();
        let fleet = Fleet::new(self.timing, self.kops_traits, switch.clone(), self.shape);
        let groups = self.fill_cloud(&aws, &fleet);
        let cloud = self.start_other_cloud(&groups, scratch.path())?;
        let mut machines: Machines = match (self.machines.clone(), cloud.clone(), aws.clone()) {
            (Some(machines), ..) => machines,
            (None, Some(cloud), _) => Arc::new(move || cloud.with(|world| world.machines())),
            (None, None, aws) => {
                Arc::new(move || aws.with(|world| world.instances.values().map(Machine::from).collect()))
            }
        };
        fleet.sync(&machines());
        let front = runtime.block_on(async {
            Front::start(Lab::CLUSTER, &ca, &servers, fleet.clone(), switch, self.shape)
        })?;
        if let Some(quorum) = &servers.quorum {
            let _in_runtime = runtime.enter();
            quorum.follow(&fleet, groups.iter().take(self.control_plane).map(|it| it.name.clone()).collect());
        }

        let folder = self.local_store.then(|| scratch.path().join("state"));
        let store = Store { cluster: Lab::CLUSTER.into(), aws, folder, cloud: self.kops_traits.cloud };
        store.fill(&groups, &ca, front.port(), self.kops_traits.group_labels);
        if let Some(cloud) = &cloud {
            cloud.with(|world| world.api_address = format!("127.0.0.1:{}", front.port()));
            cloud.adapt_specs(&store);
        }
        store.write_keyset("etcd-clients-ca", &servers.etcd_ca);
        if self.etcd_manifests {
            store.fill_etcd(&groups);
            machines = etcd::booting(machines, store.clone(), fleet.clone());
        }
        for (path, settings) in &self.rolling_updates {
            store.edit(path, |object| object["spec"]["rollingUpdate"] = settings.clone());
        }
        std::fs::create_dir_all(scratch.path().join("home"))?;
        let admin = kubeconfig::certificate_user(&ca.client(Lab::ADMIN, "system:masters")?);
        kubeconfig::write(&scratch.path().join("kubeconfig"), Lab::CLUSTER, &front.url(), &ca, admin)?;

        let mut real_nodes = None;
        if self.shape == Shape::RealNodes {
            let (api, grace) = (servers.address, self.timing.node_grace);
            let config = NodeConfig::new(ca.clone(), api, store.clone(), grace, scratch.path())?;
            real_nodes = Some(RealNodes::new(config, &scratch.path().join("machines")));
        }
        let recorder = match self.frozen_pods {
            Some(pods) => {
                let joined: Vec<_> =
                    fleet.hosts().into_iter().filter(|it| it.joined).map(|it| it.machine).collect();
                runtime.block_on(frozen::write(&mut servers, &joined, pods, self.kops_traits))?;
                None
            }
            None => {
                let started = self.start_nodes(&mut servers, &fleet, &store, machines, real_nodes.clone());
                Some(runtime.block_on(started)?)
            }
        };
        recorder.iter().for_each(Recorder::restart);
        recorder.iter().filter(|_| cloud.is_some()).for_each(|recorder| recorder.allow_unavailable(1));
        Ok(Lab {
            runtime,
            real_nodes,
            servers,
            front,
            fleet,
            store,
            cloud,
            recorder,
            ca,
            bin,
            scratch,
            _slot: slot,
        })
    }

    /// The simulated AWS has the same groups, from which the recorder takes their sizes.
    fn start_other_cloud(&self, groups: &[GroupSetup], folder: &Path) -> Result<Option<Cloud>> {
        let Some(kind) = self.kops_traits.cloud else { return Ok(None) };
        let cloud = Cloud::start(kind, folder)?;
        cloud.with(|world| {
            for group in groups {
                world.add_group(&group.name, group.role, group.size);
                world.group(&group.name).version += u64::from(self.outdated);
            }
        });
        Ok(Some(cloud))
    }

    fn check_shape(&self) -> Result<()> {
        let is_plain = self.frozen_pods.is_none() && !self.is_on_other_cloud();
        ensure!(is_plain || self.shape == Shape::Simulated, "a frozen lab, or another cloud, is simulated");
        match self.shape {
            Shape::Simulated => {}
            Shape::RealQuorum => ensure!(self.control_plane == 3, "a real quorum has three members"),
            Shape::RealNodes => real_nodes::require_sandbox()?,
        }
        Ok(())
    }

    fn is_on_other_cloud(&self) -> bool {
        self.machines.is_some() || self.kops_traits.cloud.is_some()
    }

    fn fill_cloud(&self, aws: &Aws, fleet: &Fleet) -> Vec<GroupSetup> {
        let control_plane = (0..self.control_plane)
            .map(|n| setup(&format!("control-plane-{}", zone(n)), Role::ControlPlane, 1, n));
        let mut groups: Vec<_> = control_plane.chain(self.groups.iter().cloned()).collect();
        aws.with(|world| {
            world.timing = self.timing.aws;
            if self.shape == Shape::RealNodes {
                world.network = real_nodes::NETWORK;
            }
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
    async fn start_nodes(
        &self,
        servers: &mut Servers,
        fleet: &Fleet,
        store: &Store,
        machines: Machines,
        real_nodes: Option<RealNodes>,
    ) -> Result<Recorder> {
        let client = servers.admin.clone();
        if self.kops_traits.targets_await_nodes {
            tokio::spawn(report_joined(store.aws.clone(), fleet.clone(), real_nodes.clone()));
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
        let handles = lab.clone();
        let boot = move |id: String| match real_nodes.clone() {
            Some(real_nodes) => drop(tokio::spawn(real_nodes.follow(id, handles.clone()))),
            None => drop(tokio::spawn(Kubelet::run(id, handles.clone()))),
        };
        hosts.iter().for_each(|host| boot(host.machine.id.clone()));
        tokio::spawn(follow_machines(machines, self.is_on_other_cloud(), lab.clone(), boot));
        tokio::spawn(termination_handler::run(store.aws.clone(), lab.clone()));

        let roles: Vec<_> = hosts.iter().filter(|host| host.joined).map(|host| host.machine.role).collect();
        let is_schedulable = |node: &Value| {
            let is_starting =
                |key: &str| matches!(key, "node.kubernetes.io/not-ready" | objects::UNINITIALIZED_TAINT);
            node.is_ready() && !node["spec"]["taints"].each().any(|taint| is_starting(taint["key"].text()))
        };
        // Pods that were created earlier would all land on the first schedulable Node.
        servers
            .wait_for("the Nodes", async || lab.nodes.matching(is_schedulable).len() >= roles.len())
            .await?;
        let has_workers = roles.contains(&Role::Node);
        let mut add_ons = workloads::add_ons(has_workers, self.shape);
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
async fn report_joined(aws: Aws, fleet: Fleet, real_nodes: Option<RealNodes>) {
    let report = move || {
        let joined = if let Some(nodes) = &real_nodes {
            real_nodes::health_checks(
                nodes,
                &fleet,
                &aws.with(|world| world.joined.clone()).unwrap_or_default(),
            )
        } else {
            fleet.hosts().into_iter().filter(|host| host.joined).map(|host| host.machine.id).collect()
        };
        aws.with(|world| world.joined = Some(joined));
    };
    loop {
        // A test may keep the world locked for a while, which must not stall the runtime.
        drop(spawn_blocking(report.clone()).await);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn follow_machines(machines: Machines, is_other_cloud: bool, lab: Handles, boot: impl Fn(String)) {
    loop {
        let (list, began) = (machines.clone(), Instant::now());
        let Ok(listed) = spawn_blocking(move || list()).await else { return };
        if is_other_cloud {
            let live: BTreeSet<_> = listed
                .iter()
                .filter(|it| it.power <= Power::Running)
                .map(|it| (&it.id, &it.address))
                .collect();
            for host in lab
                .fleet
                .hosts()
                .into_iter()
                .filter(|it| !it.is_gone() && !live.contains(&(&it.machine.id, &it.machine.address)))
            {
                let termination =
                    Termination { machine: host.machine, by_call: true, still_in_balancers: Vec::new() };
                lab.recorder.0.terminated(termination);
            }
        }
        for id in lab.fleet.sync(&listed) {
            lab.recorder.0.launched(&id);
            boot(id);
        }
        // Poll a slow cloud, such as moto, less often.
        tokio::time::sleep((began.elapsed() * 2).clamp(Duration::from_millis(40), Duration::from_secs(1)))
            .await;
    }
}
