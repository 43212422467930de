//! The real control plane: etcd, the API servers and, if wanted, the controllers and the scheduler.

mod programs;
mod quorum;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use http::Method;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::builder::Shape;
use crate::client::{Client, JSON};
use crate::pki::{Authority, Identity};
use crate::process::{Server, free_port, is_port_clash};
use crate::{kubeconfig, real_nodes};
use programs::{EtcdAddresses, Programs};
pub use quorum::Quorum;
pub(crate) use quorum::Sidecar;

pub(crate) struct Servers {
    /// Has every right, and reaches an API server that is ready.
    pub admin: Client,
    /// Where `admin` and the controllers connect.
    pub address: SocketAddr,
    /// The first member. Its keys start with `/lab-` and the port of the API servers.
    pub etcd: SocketAddr,
    /// Where the first member serves with TLS.
    pub etcd_tls: SocketAddr,
    pub etcd_ca: Authority,
    pub api_servers: Vec<ApiServer>,
    pub quorum: Option<Quorum>,
    /// The front-proxy client certificate, with which the front may act as any user.
    pub front_identity: Identity,
    programs: Programs,
    running: Vec<Server>,
}

/// An API server, as a load balancer sees it.
#[derive(Clone)]
pub(crate) struct ApiServer {
    pub address: SocketAddr,
    pub health: watch::Sender<Health>,
}

/// What health checks last found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Health {
    Down,
    /// It passes a TCP check, which is all that kOps' load balancer asks.
    Listening,
    /// It passes `/readyz`.
    Ready,
}

impl ApiServer {
    pub fn is_at_least(&self, health: Health) -> bool {
        *self.health.borrow() >= health
    }

    /// Ends once it is less healthy than that.
    pub fn falls_below(&self, health: Health) -> impl Future<Output = ()> + use<> {
        let mut changes = self.health.subscribe();
        async move { _ = changes.wait_for(|now| *now < health).await }
    }
}

impl Servers {
    /// Starts etcd and the API servers under `dir`, and waits until they are ready.
    pub async fn start(bin: &Path, dir: &Path, ca: &Authority, shape: Shape) -> Result<Self> {
        let mut attempt = 1;
        loop {
            let dir: PathBuf = dir.join(format!("servers-{attempt}"));
            match Self::try_start(Programs { bin: bin.into(), dir, shape }, ca).await {
                Err(error) if attempt < 5 && is_port_clash(&error) => attempt += 1,
                outcome => return outcome,
            }
        }
    }

    async fn try_start(programs: Programs, ca: &Authority) -> Result<Self> {
        let (api_servers, members) = addresses(programs.shape)?;
        let (admin, front_ca) = (ca.client("lab", "system:masters")?, Authority::new("front-ca")?);
        let hosts = api_servers.iter().map(|server| server.address.ip().to_string());
        let etcd_ca = Authority::new("etcd-clients-ca")?;
        programs.prepare(ca, &front_ca, &etcd_ca, &hosts.chain(["127.0.0.1".into()]).collect::<Vec<_>>())?;

        let (client, address, quorum) = if programs.shape == Shape::RealQuorum {
            let quorum = Quorum::start(&programs, &api_servers, &members, ca, &admin)?;
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let address = listener.local_addr()?;
            tokio::spawn(quorum::balance_among_ready(listener, api_servers.clone()));
            (Client::new(address, ca, Some(&admin))?.retrying(), address, Some(quorum))
        } else {
            let address = api_servers[0].address;
            (Client::new(address, ca, Some(&admin))?, address, None)
        };
        let user = kubeconfig::certificate_user(&admin);
        kubeconfig::write(&programs.kubeconfig(), "lab", &format!("https://{address}"), ca, user)?;
        let mut servers = Self {
            admin: client,
            address,
            etcd: members[0].client,
            etcd_tls: members[0].tls,
            etcd_ca,
            api_servers,
            quorum,
            front_identity: front_ca.client("front", "lab")?,
            programs,
            running: Vec::new(),
        };
        if servers.quorum.is_none() {
            servers.start_lone_member(members[0]).await?;
        }
        servers.wait_until_ready().await?;
        Ok(servers)
    }

    async fn start_lone_member(&mut self, etcd: EtcdAddresses) -> Result<()> {
        self.running.push(self.programs.etcd(&[etcd], 0)?);
        self.wait_for("etcd", async || TcpStream::connect(etcd.client).await.is_ok()).await?;
        self.running.push(self.programs.api_server(self.address, etcd.client, 0)?);
        self.api_servers[0].health.send_replace(Health::Ready);
        Ok(())
    }

    async fn wait_until_ready(&mut self) -> Result<()> {
        let (admin, all) = (self.admin.clone(), self.api_servers.clone());
        self.wait_for("the API servers", async || all.iter().all(|it| it.is_at_least(Health::Ready))).await?;
        for path in ["/readyz", "/api/v1/namespaces/kube-node-lease", "/api/v1/namespaces/default"] {
            let answers = async || admin.call(Method::GET, path, JSON, String::new()).await.is_ok();
            self.wait_for(path, answers).await?;
        }
        Ok(())
    }

    /// Starts the controllers, which call a Node unready after `grace` without a Lease renewal.
    pub fn start_controllers(&mut self, grace: Duration) -> Result<()> {
        self.running.extend(self.programs.controllers(grace)?);
        Ok(())
    }

    /// Polls until `done`, and fails early if a server exits.
    pub async fn wait_for(&mut self, what: &str, done: impl AsyncFn() -> bool) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(240);
        loop {
            // Whatever took our port may accept a connection and never answer.
            let done = tokio::time::timeout(Duration::from_secs(10), done()).await.unwrap_or(false);
            self.running.iter_mut().try_for_each(Server::ensure_running)?;
            self.quorum.iter().try_for_each(Quorum::ensure_running)?;
            if done {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "gave up waiting for {what}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

/// Chooses where each API server and its etcd member listen.
fn addresses(shape: Shape) -> Result<(Vec<ApiServer>, Vec<EtcdAddresses>)> {
    let (api, client, tls, peer) = (free_port()?, free_port()?, free_port()?, free_port()?);
    // A quorum has loopback addresses of its own, so that nothing takes a member's port while it is down.
    let (second, third) = (fastrand::u8(100..200), fastrand::u8(..));
    let hosts: Vec<(Ipv4Addr, Ipv4Addr)> = match shape {
        Shape::Simulated => vec![(Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST)],
        Shape::RealNodes => vec![(real_nodes::GATEWAY, Ipv4Addr::LOCALHOST)],
        Shape::RealQuorum => {
            (1..=3).map(|n| Ipv4Addr::new(127, second, third, n)).map(|ip| (ip, ip)).collect()
        }
    };
    let of_host = |(api_ip, etcd_ip)| {
        let server = ApiServer { address: (api_ip, api).into(), health: watch::Sender::new(Health::Down) };
        let [client, tls, peer] = [client, tls, peer].map(|port| (etcd_ip, port).into());
        (server, EtcdAddresses { client, tls, peer })
    };
    Ok(hosts.into_iter().map(of_host).unzip())
}
