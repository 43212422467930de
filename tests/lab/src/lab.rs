//! A running lab, and what a test does with it.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::aws::Aws;
use crate::client::{JSON, pods_on_path};
use crate::clouds::{Cloud, CloudKind};
use crate::objects::{self, NODES};
use crate::pki::Authority;
use crate::process::{Scratch, Slot};
use crate::real_nodes::{self, RealNodes, Traffic};
use crate::servers::Servers;
use crate::{
    Budget, Builder, Fleet, Front, Machine, Object, Quorum, Recorder, Store, kubeconfig, or_panic, workloads,
};

/// A running cluster. Dropping it stops its servers and removes its files.
///
/// Its own requests go straight to the API server with every right: they work during an outage, and
/// are not in the front's log. Do not call it from async code.
pub struct Lab {
    // Dropped in this order: tasks, servers, files, and only then the slot.
    pub(crate) runtime: Runtime,
    pub(crate) real_nodes: Option<RealNodes>,
    pub(crate) servers: Servers,
    pub(crate) front: Front,
    pub(crate) fleet: Fleet,
    pub(crate) store: Store,
    pub(crate) cloud: Option<Cloud>,
    pub(crate) recorder: Option<Recorder>,
    pub(crate) ca: Arc<Authority>,
    pub(crate) bin: PathBuf,
    pub(crate) scratch: Scratch,
    pub(crate) _slot: Slot,
}

impl Lab {
    /// The cluster's name.
    pub const CLUSTER: &str = "lab.example.test";
    /// Its region.
    pub const REGION: &str = "us-east-1";
    /// The user of [`Lab::kubeconfig`].
    pub const ADMIN: &str = "admin";
    /// A deadline for [`Lab::wait_until`] that is long enough on a busy machine.
    pub const TIMEOUT: Duration = Duration::from_secs(90);

    /// Begins to describe a lab.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// The simulated AWS.
    pub fn aws(&self) -> &Aws {
        &self.store.aws
    }

    /// The simulated cloud. Panics without [`Builder::cloud`].
    pub fn cloud(&self) -> &Cloud {
        or_panic(self.cloud.as_ref().context("this lab is on AWS"))
    }

    /// Outages of the API, and its request log.
    pub fn front(&self) -> &Front {
        &self.front
    }

    /// Faults of nodes, kubelets and etcd members.
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// The state store.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// What happened, and what harm it did. Panics in a frozen lab.
    pub fn recorder(&self) -> &Recorder {
        or_panic(self.recorder.as_ref().context("a frozen lab has no recorder"))
    }

    /// The real etcd members. Panics without [`Builder::real_quorum`].
    pub fn quorum(&self) -> &Quorum {
        or_panic(self.servers.quorum.as_ref().context("this lab has no real quorum"))
    }

    /// The real machines. Panics without [`Builder::real_nodes`].
    pub fn real_nodes(&self) -> &RealNodes {
        or_panic(self.real_nodes.as_ref().context("this lab has no real nodes"))
    }

    /// Starts requests to a `NodePort` Service in `default`: to its cluster IP from the real node `client`,
    /// and through a load balancer that follows the [target group](Builder::target_group) of `group`.
    pub fn send_traffic(&self, service: &str, client: &str, group: &str) -> Traffic {
        let (service, asg) =
            (self.get(&format!("/api/v1/namespaces/default/services/{service}")), self.asg(group));
        let arn = self.aws().with(|world| world.group(&asg).target_groups.first().cloned());
        let arn = or_panic(arn.with_context(|| format!("{group} has no target group")));
        self.run(real_nodes::send(self.real_nodes(), self.aws(), &service, client, arn))
    }

    /// A folder for the test's own files, which is also `HOME` in [`Lab::env`].
    pub fn home(&self) -> PathBuf {
        self.scratch.path().join("home")
    }

    /// Writes a config with which `ssh` dials nothing, for a dump without an [`Sshd`](crate::Sshd).
    pub fn no_ssh(&self) -> PathBuf {
        let path = self.home().join("ssh-config");
        or_panic(std::fs::write(&path, "Host *\n  ProxyCommand false\n").context("could not write it"));
        path
    }

    /// An administrator's kubeconfig, with one context that is named like the cluster and points at the front.
    pub fn kubeconfig(&self) -> PathBuf {
        self.scratch.path().join("kubeconfig")
    }

    /// A kubeconfig with the token of a service account, which is created if need be. It has only the
    /// rights that the test grants.
    pub fn service_account_kubeconfig(&self, namespace: &str, name: &str) -> PathBuf {
        let metadata = json!({"name": name, "namespace": namespace});
        self.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
        let request = json!({"spec": {"expirationSeconds": 86_400}});
        let token =
            self.post(&format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"), request);
        let path = self.scratch.path().join(format!("kubeconfig-{namespace}-{name}"));
        let user = json!({"token": token["status"]["token"]});
        or_panic(kubeconfig::write(&path, Self::CLUSTER, &self.front.url(), &self.ca, user));
        path
    }

    /// The cluster's CA certificate, as PEM.
    pub fn ca_certificate(&self) -> String {
        self.ca.pem()
    }

    /// The whole environment that a plugin needs, except `PATH`.
    pub fn env(&self) -> BTreeMap<&'static str, String> {
        let mut env = BTreeMap::from([
            ("HOME", self.home().display().to_string()),
            ("KUBECONFIG", self.kubeconfig().display().to_string()),
            ("KOPS_STATE_STORE", self.store.url()),
            ("KOPS_CLUSTER_NAME", Self::CLUSTER.into()),
            ("AWS_ENDPOINT_URL", self.aws().url()),
            ("AWS_ACCESS_KEY_ID", "AKIALAB".into()),
            ("AWS_SECRET_ACCESS_KEY", "lab".into()),
            ("AWS_REGION", Self::REGION.into()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ]);
        env.extend(self.cloud.iter().flat_map(Cloud::env));
        if self.store.cloud == Some(CloudKind::Hetzner) {
            let (key, secret) = (env["AWS_ACCESS_KEY_ID"].clone(), env["AWS_SECRET_ACCESS_KEY"].clone());
            env.extend([("S3_ENDPOINT", self.aws().url()), ("S3_REGION", Self::REGION.into())]);
            env.extend([("S3_ACCESS_KEY_ID", key), ("S3_SECRET_ACCESS_KEY", secret)]);
        }
        env
    }

    /// The real kubectl, with nothing in its environment but [`Lab::env`] and a `PATH` that has `plugin_dir`.
    pub fn kubectl(&self, plugin_dir: impl AsRef<Path>) -> Command {
        // Another cloud has its stand-in for kOps there.
        let home = self.cloud.as_ref().map(|_| self.home());
        let ours = [self.bin.as_path(), plugin_dir.as_ref()].into_iter().chain(home.as_deref());
        let path = env::join_paths(ours.chain(["/usr/local/bin", "/usr/bin", "/bin"].map(Path::new)));
        let mut kubectl = Command::new(self.bin.join("kubectl"));
        kubectl.env_clear().envs(self.env()).env("PATH", or_panic(path.context("bad plugin folder")));
        kubectl
    }

    /// The real etcdctl, for the first etcd member.
    pub fn etcdctl(&self) -> Command {
        let mut etcdctl = Command::new(self.bin.join("etcdctl"));
        etcdctl.env_clear().env("ETCDCTL_ENDPOINTS", format!("http://{}", self.servers.etcd));
        etcdctl
    }

    /// Gives the front a certificate that expires at this time.
    pub fn expire_api_certificate_at(&self, expiry: jiff::Timestamp) {
        or_panic(self.front.replace_certificate(&self.ca, Self::CLUSTER, expiry));
    }

    /// The Auto Scaling name of an instance group.
    pub fn asg(&self, group: &str) -> String {
        let asg = self
            .aws()
            .with(|world| Some(world.groups.values().find(|it| it.instance_group == group)?.name.clone()));
        or_panic(asg.with_context(|| format!("there is no group {group}")))
    }

    /// Sorted ids of a group's attached instances that have not ended.
    pub fn instances(&self, group: &str) -> Vec<String> {
        if let Some(cloud) = &self.cloud {
            return cloud.with(|world| world.names(group));
        }
        let asg = self.asg(group);
        self.aws().with(|world| world.members(&asg))
    }

    /// Sorted names of a group's Ready Nodes.
    pub fn ready_nodes(&self, group: &str) -> Vec<String> {
        let mut nodes = self.list(NODES);
        nodes.retain(|node| self.fleet.host(node.name()).is_some_and(|host| host.machine.group == group));
        nodes.iter().filter(|node| node.is_ready()).map(|node| node.name().into()).collect()
    }

    /// Makes the instances that a group has now outdated.
    pub fn outdate(&self, group: &str) {
        if let Some(cloud) = &self.cloud {
            return cloud.outdate(&self.store, group);
        }
        let asg = self.asg(group);
        self.aws().with(|world| world.outdate(&asg));
    }

    /// Adds a stopped instance to a group's warm pool, with the unready Node it left. Returns its id.
    pub fn add_warm_node(&self, group: &str) -> String {
        let asg = self.asg(group);
        let machine = self.aws().with(|world| {
            let id = world.add_warm(&asg);
            Machine::from(&world.instances[&id])
        });
        self.post(NODES, objects::node(&machine, objects::node_ready(None), self.fleet.kops_traits));
        machine.id
    }

    /// Runs a Deployment labelled `app=<name>` in `default`, and waits until its pods are Ready and its
    /// budget has counted them.
    pub fn deploy(&self, name: &str, replicas: usize, budget: Budget) {
        self.deploy_with(name, replicas, budget, |_| {});
        self.wait_for_deployment(name);
    }

    /// As [`Lab::deploy`], but lets `edit` change the pod template, and does not wait:
    /// `|pod| pod["metadata"]["annotations"][annotation::START_MS] = json!("3000")`.
    pub fn deploy_with(&self, name: &str, replicas: usize, budget: Budget, edit: impl FnOnce(&mut Value)) {
        let mut deployment = workloads::deployment("default", name, replicas);
        edit(&mut deployment["spec"]["template"]);
        for object in budget.covering(&deployment).into_iter().chain([deployment]) {
            self.apply(object);
        }
    }

    /// Waits until all pods of a Deployment in `default` are Ready, and its budget, if any, has counted them.
    pub fn wait_for_deployment(&self, name: &str) {
        let replicas =
            &self.get(&format!("/apis/apps/v1/namespaces/default/deployments/{name}"))["spec"]["replicas"];
        let budget = format!("/apis/policy/v1/namespaces/default/poddisruptionbudgets/{name}");
        self.wait_until(&format!("{name} is ready"), Self::TIMEOUT, || {
            *replicas == self.pods(name).iter().filter(|pod| pod.is_ready() && !pod.is_terminating()).count()
                && self.find(&budget).is_none_or(|budget| budget["status"]["currentHealthy"] == *replicas)
        });
    }

    /// The pods labelled `app=<app>`, in any namespace. See [`Object`] for reading them.
    pub fn pods(&self, app: &str) -> Vec<Value> {
        self.list(&format!("/api/v1/pods?labelSelector=app%3D{app}"))
    }

    /// The pods on a node.
    pub fn pods_on(&self, node: &str) -> Vec<Value> {
        self.list(&pods_on_path(node))
    }

    /// A Node, if it exists.
    pub fn node(&self, name: &str) -> Option<Value> {
        self.find(&format!("{NODES}/{name}"))
    }

    /// Creates or updates an object of any kind, in `default` unless it names a namespace.
    #[track_caller]
    pub fn apply(&self, object: Value) -> Value {
        self.run(self.servers.admin.apply(&object))
    }

    /// The object at a path such as `/api/v1/nodes/NAME`. Like the other verbs, it panics unless that succeeds.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.run(self.servers.admin.get(path))
    }

    /// As [`Lab::get`], but `None` for a 404.
    #[track_caller]
    pub fn find(&self, path: &str) -> Option<Value> {
        let (status, object) = self.request("GET", path, Value::Null);
        assert!(matches!(status, 200 | 404), "GET {path} answered {status}: {object}");
        (status == 200).then_some(object)
    }

    /// The items of a collection.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        self.run(self.servers.admin.list(path))
    }

    /// Creates an object in a collection.
    #[track_caller]
    pub fn post(&self, path: &str, object: Value) -> Value {
        self.run(self.servers.admin.post(path, &object))
    }

    /// Sends a JSON merge patch: `null` removes a key, and an array replaces the old one.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: Value) -> Value {
        self.run(self.servers.admin.patch(path, &patch))
    }

    /// Deletes an object, if it exists. No budget protects a pod from this.
    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.run(self.servers.admin.delete(path, &json!({})));
    }

    /// Any request, with the status and JSON of its answer, whatever they are. `Null` stands for no body.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        self.run(async {
            let body = if body.is_null() { String::new() } else { body.to_string() };
            let (status, answer) = self.servers.admin.exchange(method.parse()?, path, JSON, body).await?;
            Ok((status, serde_json::from_slice(&answer).unwrap_or_default()))
        })
    }

    /// The body of a successful GET, as it came, in the media type `accept`.
    #[track_caller]
    pub fn download(&self, path: &str, accept: &str) -> Bytes {
        self.run(async {
            let request = Request::get(path).header(header::ACCEPT, accept).body(Full::default())?;
            let answer = async {
                let response = self.servers.admin.send(request).await?;
                ensure!(response.status().is_success(), "GET {path} answered {}", response.status());
                Ok(response.into_body().collect().await?.to_bytes())
            };
            tokio::time::timeout(Self::TIMEOUT, answer).await?
        })
    }

    /// Polls until `holds`. Past the deadline it panics and names `what`.
    #[track_caller]
    pub fn wait_until(&self, what: &str, deadline: Duration, mut holds: impl FnMut() -> bool) {
        let began = Instant::now();
        while !holds() {
            assert!(began.elapsed() < deadline, "timed out after {deadline:?} while waiting until {what}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    #[track_caller]
    fn run<T>(&self, work: impl Future<Output = Result<T>>) -> T {
        or_panic(self.runtime.block_on(work))
    }
}
