//! The command lines of the control plane's programs, and the certificates that they name.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::builder::Shape;
use crate::pki::Authority;
use crate::process::Server;

/// Those that workloads, budgets and Nodes need. Attach-detach is left out: the kubelets report volumes.
const CONTROLLERS: &str = "deployment,replicaset,daemonset,statefulset,job,disruption,nodelifecycle,\
    taint-eviction-controller,podgc,garbagecollector,namespace,serviceaccount,clusterrole-aggregation,\
    persistentvolume-binder,pvc-protection,pv-protection";

/// Starts programs in one folder, which has their certificates, data and logs.
#[derive(Clone)]
pub(super) struct Programs {
    pub bin: PathBuf,
    pub dir: PathBuf,
    pub shape: Shape,
}

/// Where an etcd member listens.
#[derive(Clone, Copy)]
pub(super) struct EtcdAddresses {
    pub client: SocketAddr,
    /// For clients with a certificate from `etcd-clients-ca`, as under etcd-manager.
    pub tls: SocketAddr,
    pub peer: SocketAddr,
}

impl Programs {
    /// Creates `dir`. The API servers' certificate is valid for `hosts`.
    pub fn prepare(
        &self,
        ca: &Authority,
        front_ca: &Authority,
        etcd_ca: &Authority,
        hosts: &[String],
    ) -> Result<()> {
        let serving = ca.server(&hosts.iter().map(String::as_str).collect::<Vec<_>>())?;
        let to_kubelets = ca.client("kubelet-api", "system:masters")?;
        let etcd = etcd_ca.etcd_server()?;
        let tokens = rcgen::KeyPair::generate()?;
        fs::create_dir(&self.dir)?;
        for (name, pem) in [
            ("ca.crt", ca.pem()),
            ("front-ca.crt", front_ca.pem()),
            ("serving.crt", serving.certificate.pem()),
            ("serving.key", serving.key.serialize_pem()),
            ("kubelet-api.crt", to_kubelets.certificate.pem()),
            ("kubelet-api.key", to_kubelets.key.serialize_pem()),
            ("etcd-ca.crt", etcd_ca.pem()),
            ("etcd.crt", etcd.certificate.pem()),
            ("etcd.key", etcd.key.serialize_pem()),
            ("tokens.key", tokens.serialize_pem()),
            ("tokens.pub", tokens.public_key_pem()),
        ] {
            fs::write(self.dir.join(name), pem)?;
        }
        Ok(())
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// Starts the member `index` of `members`. It takes up the data that it left, if any.
    pub fn etcd(&self, members: &[EtcdAddresses], index: usize) -> Result<Server> {
        let EtcdAddresses { client, tls, peer } = members[index];
        let peers: Vec<_> = members
            .iter()
            .enumerate()
            .map(|(n, member)| format!("etcd-{n}=http://{}", member.peer))
            .collect();
        // A lone member is never restarted, and elects itself. A quorum has a quota that a test can fill.
        let tuning = match members {
            [_] => {
                "--unsafe-no-fsync --heartbeat-interval=50 --election-timeout=250 --quota-backend-bytes=4294967296"
            }
            _ => "--quota-backend-bytes=33554432",
        };
        let flags = format!(
            "--name=etcd-{index} --data-dir=etcd-{index} --logger=zap --log-level=error {tuning} \
             --listen-client-urls=http://{client},https://{tls} --cert-file=etcd.crt --key-file=etcd.key \
             --client-cert-auth --trusted-ca-file=etcd-ca.crt \
             --advertise-client-urls=http://{client} --listen-peer-urls=http://{peer} \
             --initial-advertise-peer-urls=http://{peer} --initial-cluster={}",
            peers.join(",")
        );
        self.start("etcd", index, &flags)
    }

    /// Starts an API server that uses only this member, as on a node that kOps builds.
    pub fn api_server(&self, address: SocketAddr, etcd: SocketAddr, index: usize) -> Result<Server> {
        let (ip, port) = (address.ip(), address.port());
        let access = match self.shape {
            Shape::RealNodes => {
                "--authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
                 --kubelet-client-certificate=kubelet-api.crt --kubelet-client-key=kubelet-api.key \
                 --kubelet-preferred-address-types=InternalIP"
            }
            Shape::Simulated | Shape::RealQuorum => "--authorization-mode=RBAC",
        };
        // The prefix keeps us out of another lab's data if its etcd won the port. With WatchList, a
        // watch from no version awaits a progress report that this etcd never sends, and times out.
        let flags = format!(
            "--etcd-servers=http://{etcd} --etcd-prefix=/lab-{port} --bind-address={ip} \
             --advertise-address={ip} --secure-port={port} --endpoint-reconciler-type=none \
             --tls-cert-file=serving.crt --tls-private-key-file=serving.key --client-ca-file=ca.crt \
             --anonymous-auth=false {access} --requestheader-client-ca-file=front-ca.crt \
             --requestheader-allowed-names=front --requestheader-username-headers=X-Remote-User \
             --requestheader-group-headers=X-Remote-Group --service-account-key-file=tokens.pub \
             --service-account-signing-key-file=tokens.key --service-cluster-ip-range=100.64.0.0/16 \
             --service-account-issuer=https://kubernetes.default.svc --allow-privileged \
             --disable-admission-plugins=ServiceAccount --enable-priority-and-fairness=false \
             --profiling=false --feature-gates=WatchList=false"
        );
        self.start("kube-apiserver", index, &flags)
    }

    /// Starts the scheduler, and controllers that call a Node unready after `grace` without a Lease renewal.
    pub fn controllers(&self, grace: Duration) -> Result<[Server; 2]> {
        let common = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=500 \
                      --kube-api-burst=1000";
        let (grace, period) = (grace.as_millis(), (grace / 8).as_millis());
        let for_services = if self.shape == Shape::RealNodes { ",endpointslice" } else { "" };
        let flags = format!(
            "{common} --controllers={CONTROLLERS}{for_services} --node-monitor-grace-period={grace}ms \
             --node-monitor-period={period}ms"
        );
        Ok([self.start("kube-controller-manager", 0, &flags)?, self.start("kube-scheduler", 0, common)?])
    }

    fn start(&self, program: &str, index: usize, flags: &str) -> Result<Server> {
        let mut command = Command::new(self.bin.join(program));
        // Fewer collections: a lab is short of processor time, not of memory.
        command.args(flags.split_whitespace()).current_dir(&self.dir).env_clear().env("GOGC", "200");
        Server::start(command, self.dir.join(format!("{program}-{index}.log")))
    }
}
