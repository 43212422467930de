//! The real control plane: etcd, the API server and, if wanted, the controllers and the scheduler.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use http::Method;
use tokio::net::TcpStream;

use crate::client::{Client, JSON};
use crate::kubeconfig;
use crate::pki::{Authority, Identity};
use crate::process::{Server, free_port, is_port_clash};

/// Those that workloads, budgets and Nodes need. Attach-detach is left out: the kubelets report volumes.
const CONTROLLERS: &str = "deployment,replicaset,daemonset,statefulset,job,disruption,nodelifecycle,\
    taint-eviction-controller,podgc,garbagecollector,namespace,serviceaccount,clusterrole-aggregation,\
    persistentvolume-binder,pvc-protection,pv-protection";

pub(crate) struct Servers {
    /// Straight to the API server, with every right.
    pub admin: Client,
    pub address: SocketAddr,
    /// Its keys start with `/lab-` and the port of `address`.
    pub etcd: SocketAddr,
    /// The front-proxy client certificate, with which the front may act as any user.
    pub front_identity: Identity,
    bin: PathBuf,
    dir: PathBuf,
    running: Vec<Server>,
}

impl Servers {
    /// Starts etcd and the API server under `dir`, and waits until they are ready.
    pub async fn start(bin: &Path, dir: &Path, ca: &Authority) -> Result<Self> {
        let mut attempt = 1;
        loop {
            match Self::try_start(bin, dir.join(format!("servers-{attempt}")), ca).await {
                Err(error) if attempt < 5 && is_port_clash(&error) => attempt += 1,
                outcome => return outcome,
            }
        }
    }

    async fn try_start(bin: &Path, dir: PathBuf, ca: &Authority) -> Result<Self> {
        let (etcd, peer, port) = (free_port()?, free_port()?, free_port()?);
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let admin = ca.client("lab", "system:masters")?;
        let (serving, front_ca) = (ca.server(&["127.0.0.1"])?, Authority::new("front-ca")?);
        let tokens = rcgen::KeyPair::generate()?;
        fs::create_dir(&dir)?;
        for (name, pem) in [
            ("ca.crt", ca.pem()),
            ("front-ca.crt", front_ca.pem()),
            ("serving.crt", serving.certificate.pem()),
            ("serving.key", serving.key.serialize_pem()),
            ("tokens.key", tokens.serialize_pem()),
            ("tokens.pub", tokens.public_key_pem()),
        ] {
            fs::write(dir.join(name), pem)?;
        }
        let user = kubeconfig::certificate_user(&admin);
        kubeconfig::write(&dir.join("kubeconfig"), "lab", &format!("https://{address}"), ca, user)?;
        let mut servers = Self {
            admin: Client::new(address, ca, Some(&admin))?,
            address,
            etcd: (Ipv4Addr::LOCALHOST, etcd).into(),
            front_identity: front_ca.client("front", "lab")?,
            bin: bin.into(),
            dir,
            running: Vec::new(),
        };

        let (etcd_url, peer_url) = (format!("http://127.0.0.1:{etcd}"), format!("http://127.0.0.1:{peer}"));
        servers.run(
            "etcd",
            &format!(
                "--data-dir=etcd --unsafe-no-fsync --logger=zap --log-level=error --heartbeat-interval=50 \
                 --election-timeout=250 --quota-backend-bytes=4294967296 --listen-client-urls={etcd_url} \
                 --advertise-client-urls={etcd_url} --listen-peer-urls={peer_url} \
                 --initial-advertise-peer-urls={peer_url} --initial-cluster=default={peer_url}"
            ),
        )?;
        servers
            .wait_for("etcd", async || TcpStream::connect((Ipv4Addr::LOCALHOST, etcd)).await.is_ok())
            .await?;
        // The prefix keeps us out of another lab's data if its etcd won the port. With WatchList, a
        // watch from no version awaits a progress report that this etcd never sends, and times out.
        servers.run(
            "kube-apiserver",
            &format!(
                "--etcd-servers={etcd_url} --etcd-prefix=/lab-{port} --bind-address=127.0.0.1 \
                 --advertise-address=127.0.0.1 --secure-port={port} --endpoint-reconciler-type=none \
                 --tls-cert-file=serving.crt --tls-private-key-file=serving.key --client-ca-file=ca.crt \
                 --anonymous-auth=false --authorization-mode=RBAC --requestheader-client-ca-file=front-ca.crt \
                 --requestheader-allowed-names=front --requestheader-username-headers=X-Remote-User \
                 --requestheader-group-headers=X-Remote-Group --service-account-key-file=tokens.pub \
                 --service-account-signing-key-file=tokens.key --service-cluster-ip-range=100.64.0.0/16 \
                 --service-account-issuer=https://kubernetes.default.svc --allow-privileged \
                 --disable-admission-plugins=ServiceAccount --enable-priority-and-fairness=false \
                 --profiling=false --feature-gates=WatchList=false"
            ),
        )?;
        let admin = servers.admin.clone();
        for path in ["/readyz", "/api/v1/namespaces/kube-node-lease", "/api/v1/namespaces/default"] {
            let answers = async || admin.call(Method::GET, path, JSON, String::new()).await.is_ok();
            servers.wait_for(path, answers).await?;
        }
        Ok(servers)
    }

    /// Starts the controllers, which call a Node unready after `grace` without a Lease renewal.
    pub fn start_controllers(&mut self, grace: Duration) -> Result<()> {
        let common = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=500 \
                      --kube-api-burst=1000";
        let (grace, period) = (grace.as_millis(), (grace / 8).as_millis());
        self.run(
            "kube-controller-manager",
            &format!(
                "{common} --controllers={CONTROLLERS} --node-monitor-grace-period={grace}ms \
                 --node-monitor-period={period}ms"
            ),
        )?;
        self.run("kube-scheduler", common)
    }

    /// Polls until `done`, and fails early if a server exits.
    pub async fn wait_for(&mut self, what: &str, done: impl AsyncFn() -> bool) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(240);
        loop {
            // Whatever took our port may accept a connection and never answer.
            let done = tokio::time::timeout(Duration::from_secs(10), done()).await.unwrap_or(false);
            self.running.iter_mut().try_for_each(Server::ensure_running)?;
            if done {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "gave up waiting for {what}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    fn run(&mut self, program: &str, flags: &str) -> Result<()> {
        let mut command = Command::new(self.bin.join(program));
        // Fewer collections: a lab is short of processor time, not of memory.
        command.args(flags.split_whitespace()).current_dir(&self.dir).env_clear().env("GOGC", "200");
        self.running.push(Server::start(command, self.dir.join(format!("{program}.log")))?);
        Ok(())
    }
}
