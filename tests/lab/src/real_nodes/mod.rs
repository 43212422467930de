//! Real nodes: each instance is a set of namespaces with its own kubelet, containerd and kube-proxy.
//!
//! They run only inside a [`sandbox`], whose network has no route out.

mod cloud_controller;
mod disk;
mod images;
mod node_config;
pub mod sandbox;
mod traffic;
mod virtual_machine;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::fleet::Host;
use crate::kubelet::Handles;
use crate::{Locked, Role, or_panic};
pub use disk::install;
pub use images::APP_IMAGE;
pub(crate) use node_config::{NodeConfig, run_real_kube_proxy};
pub use traffic::{Tally, Traffic};
pub(crate) use traffic::{health_checks, send};
use virtual_machine::VirtualMachine;

/// The sandbox's own address on the machines' network. The API server listens there.
pub(crate) const GATEWAY: Ipv4Addr = Ipv4Addr::new(172, 20, 255, 1);
/// The first two bytes of every machine's address.
pub(crate) const NETWORK: [u8; 2] = [172, 20];
/// The port of the sidecar that answers for an API server.
const HEALTH_PORT: u16 = 3990;
const POLL: Duration = Duration::from_millis(100);

/// The machines of a lab with [real nodes](crate::Builder::real_nodes).
#[derive(Clone)]
pub struct RealNodes {
    config: Arc<NodeConfig>,
    /// Each machine has a folder here, which outlasts it.
    dir: PathBuf,
    running: Arc<Mutex<BTreeMap<String, Arc<VirtualMachine>>>>,
    /// The node port that the load balancer sends to, once there is traffic.
    traffic_port: Arc<OnceLock<u16>>,
}

impl RealNodes {
    /// Runs a shell script as root on a node, and returns what it prints. Panics if it fails.
    #[track_caller]
    pub fn run(&self, node: &str, script: &str) -> String {
        or_panic(self.machine(node).and_then(|machine| machine.run(script)))
    }

    /// Where a node's `/var/log` is. It can be read after the node has ended.
    pub fn logs(&self, node: &str) -> PathBuf {
        self.dir.join(node).join("var/log")
    }

    /// The private key that logs in to every node as `ubuntu`.
    pub fn ssh_key(&self) -> PathBuf {
        self.config.ssh_key()
    }

    pub(crate) fn new(config: NodeConfig, dir: &Path) -> Self {
        Self {
            config: Arc::new(config),
            dir: dir.into(),
            running: Arc::default(),
            traffic_port: Arc::default(),
        }
    }

    fn machine(&self, node: &str) -> Result<Arc<VirtualMachine>> {
        self.running.locked().get(node).cloned().with_context(|| format!("{node} is not running"))
    }

    /// Boots an instance, runs it until it ends, and cuts its power.
    pub(crate) async fn follow(self, id: String, lab: Handles) {
        let live_host = || lab.fleet.host(&id).filter(|host| !host.is_gone());
        // A control-plane machine waits for its predecessor's volumes, as etcd-manager does.
        let can_boot = |host: &Host| host.joined && (host.machine.role == Role::Node || host.holds_volumes());
        while live_host().is_some_and(|host| !can_boot(&host)) {
            sleep(POLL).await;
        }
        let Some(host) = live_host() else { return };
        let tasks = async {
            tokio::join!(cloud_controller::set_up_node(&host.machine, &lab), measure_member(&host, &lab));
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = self.run_until_gone(&host, &lab) => outcome,
            never = tasks => never,
        };
        if let Err(error) = outcome {
            // The sandbox holds one scenario, which could now only run into its deadline.
            eprintln!("lab: the machine {id} failed: {error:#}");
            std::process::exit(1);
        }
        let machine = self.running.locked().remove(&id);
        drop(spawn_blocking(move || machine.map(|machine| machine.cut_power())).await);
        cloud_controller::remove_node(&id, &lab).await;
    }

    async fn run_until_gone(&self, host: &Host, lab: &Handles) -> Result<()> {
        let id = &host.machine.id;
        let (nodes, instance) = (self.clone(), host.machine.clone());
        let boot = move || VirtualMachine::boot(&instance, &nodes.config, &nodes.dir.join(&instance.id));
        let machine = Arc::new(spawn_blocking(boot).await??);
        self.running.locked().insert(id.clone(), machine.clone());

        let mut kubelet_is_dead = false;
        while let Some(host) = lab.fleet.host(id).filter(|host| !host.is_gone()) {
            machine.ensure_running()?;
            if host.faults.dead != kubelet_is_dead {
                kubelet_is_dead = host.faults.dead;
                let machine = machine.clone();
                spawn_blocking(move || machine.set_kubelet_dead(kubelet_is_dead)).await??;
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}

/// Tells the fleet whether the etcd on a control-plane node answers.
async fn measure_member(host: &Host, lab: &Handles) {
    let Ok(address) = host.machine.address.parse::<Ipv4Addr>() else { return };
    if host.machine.role != Role::ControlPlane {
        return;
    }
    loop {
        let answers = spawn_blocking(move || traffic::get((address, HEALTH_PORT).into(), "/readyz").is_ok());
        let answers = answers.await.unwrap_or(false);
        lab.fleet.set_measured(&host.machine.id, answers, answers);
        sleep(POLL * 3).await;
    }
}

/// Fails unless this process is in a sandbox, where the machines' addresses can reach nothing else.
pub(crate) fn require_sandbox() -> Result<()> {
    ensure!(sandbox::is_inside(), "real nodes run only inside `real_nodes::sandbox::run`");
    Ok(())
}
