//! A simulated kubelet: registers its Node, renews its Lease, and starts and stops pods after delays.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use http::Method;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout_at};

use crate::client::{Client, JSON, pod_path, pods_on_path};
use crate::fleet::Host;
use crate::objects::{self, Containers, LEASES, MIRROR_ANNOTATION, NODES, SYSTEM_PODS};
use crate::watch_cache::{WatchCache, version_of};
use crate::{Fleet, Object, Recorder, Role, annotation, etcd};

const RETRY: Duration = Duration::from_millis(200);

/// What all kubelets of a lab share.
#[derive(Clone)]
pub(crate) struct Handles {
    pub client: Client,
    pub fleet: Fleet,
    pub nodes: Arc<WatchCache>,
    pub pods: Arc<WatchCache>,
    pub recorder: Recorder,
}

impl Handles {
    /// Waits until the cloud controller would delete the Node of an instance that has ended.
    pub async fn wait_until_node_may_go(&self, id: &str) {
        let looks_ready = || !self.nodes.matching(|node| node.name() == id && node.is_ready()).is_empty();
        while self.fleet.kops_traits.lingering_nodes && looks_ready() {
            sleep(RETRY).await;
        }
        sleep(self.fleet.timing.node_removal).await;
        // The recorder must list the pods before they go, to check whether the machine was drained.
        self.recorder.wait_for_termination_checks().await;
    }
}

pub(crate) struct Kubelet {
    id: String,
    lab: Handles,
    registered: Option<Instant>,
    /// The taints that its Node registered with, and that have yet to be lifted.
    taints: Vec<Value>,
    lease_due: Instant,
    /// When the next delay runs out.
    wake_at: Instant,
    /// By uid.
    pods: BTreeMap<String, PodClock>,
    /// By uid, the resource version of our last write. A cached copy that is older must not cause a second write.
    written: BTreeMap<String, u64>,
    /// By name: how long a volume outlasts its pod, and since when it has.
    volumes: BTreeMap<String, (Duration, Option<Instant>)>,
}

#[derive(Clone, Copy)]
struct PodClock {
    arrived: Instant,
    stopping: Option<Instant>,
}

impl Kubelet {
    /// Runs the kubelet of a machine, and removes its Node once the machine is gone.
    pub async fn run(id: String, lab: Handles) {
        let now = Instant::now();
        let (taints, pods, written, volumes) = Default::default();
        let mut kubelet =
            Self { id, lab, registered: None, taints, lease_due: now, wake_at: now, pods, written, volumes };
        let address = kubelet.lab.fleet.host(&kubelet.id).map(|host| host.machine.address);
        let is_own = |host: &Host| Some(&host.machine.address) == address.as_ref();
        while let Some(host) =
            kubelet.lab.fleet.host(&kubelet.id).filter(|host| is_own(host) && !host.is_gone())
        {
            kubelet.wake_at = Instant::now() + Duration::from_secs(60);
            if host.joined && !host.faults.dead && kubelet.report(&host).await.is_err() {
                kubelet.wake_at = Instant::now() + RETRY;
            }
            let _ = timeout_at(kubelet.wake_at.into(), host.wakeup.notified()).await;
        }
        kubelet.lab.wait_until_node_may_go(&kubelet.id).await;
        // The cloud controller leaves the Node of a machine whose name is in use again.
        while kubelet.lab.fleet.host(&kubelet.id).is_none_or(|host| is_own(&host))
            && kubelet.remove_node().await.is_err()
        {
            sleep(RETRY).await;
        }
    }

    async fn report(&mut self, host: &Host) -> Result<()> {
        if self.registered.is_none() {
            // kops-controller refuses a worker whose name is that of a Ready Node, and it never asks again.
            let has_ready_node =
                || !self.lab.nodes.matching(|node| node.name() == self.id && node.is_ready()).is_empty();
            if host.is_namesake && host.machine.role == Role::Node && has_ready_node() {
                self.lab.fleet.set_kubelet_dead(&self.id, true);
                return Ok(());
            }
            self.register(host).await?;
        }
        // Like a real kubelet, it does not register again if its Node is deleted.
        let Some(node) = self.lab.nodes.matching(|node| node.name() == self.id).pop() else { return Ok(()) };
        let pods = self.lab.pods.matching(|pod| pod.node_name() == self.id);
        self.renew_lease(&node).await?;
        self.track_volumes(&pods);
        self.report_node(host, &node).await?;
        self.keep_static_pods(host, &node, &pods).await?;
        self.pods.retain(|uid, _| pods.iter().any(|pod| pod["metadata"]["uid"] == *uid));
        for pod in &pods {
            self.report_pod(host, pod).await?;
        }
        self.lift_taints(host, &node).await
    }

    async fn register(&mut self, host: &Host) -> Result<()> {
        let kops_traits = self.lab.fleet.kops_traits;
        self.taints = Vec::from_iter(self.lab.fleet.image_of(&host.machine).stuck_taint);
        if !host.machine.seeded && !kops_traits.startup_taints.is_zero() {
            self.taints.extend(objects::startup_taints());
        }
        // A real kubelet registers before it is ready.
        let ready = objects::node_ready(Some(host.machine.seeded && !host.faults.unready));
        let mut node = objects::node(&host.machine, ready, kops_traits);
        node["spec"]["taints"] = node["spec"]["taints"].each().chain(&self.taints).cloned().collect();
        if let Some(version) = &host.kubelet {
            node["status"]["nodeInfo"]["kubeletVersion"] = json!(format!("v{version}"));
        }
        self.create(NODES, &node).await?;
        self.registered = Some(Instant::now());
        Ok(())
    }

    /// Does the work of the cloud controller and of the agents that own the start-up taints.
    async fn lift_taints(&mut self, host: &Host, node: &Value) -> Result<()> {
        let stuck = self.lab.fleet.image_of(&host.machine).stuck_taint;
        let (kept, lifted): (Vec<_>, Vec<_>) =
            self.taints.iter().cloned().partition(|taint| Some(taint) == stuck.as_ref());
        let due = self.registered.map(|at| at + self.lab.fleet.kops_traits.startup_taints);
        if lifted.is_empty() || !due.is_some_and(|due| self.has_passed(due)) {
            return Ok(());
        }
        let is_lifted = |taint: &Value| lifted.iter().any(|it| it["key"] == taint["key"]);
        let left: Vec<_> = node["spec"]["taints"].each().filter(|taint| !is_lifted(taint)).collect();
        // The patch replaces the whole list. The resource version keeps it from dropping a taint that was
        // just added.
        let version = &node["metadata"]["resourceVersion"];
        let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"taints": left}});
        self.lab.client.patch(&format!("{NODES}/{}", self.id), &patch).await?;
        self.taints = kept;
        Ok(())
    }

    async fn renew_lease(&mut self, node: &Value) -> Result<()> {
        if self.has_passed(self.lease_due) {
            let path = format!("{LEASES}/{}?fieldManager=kubelet&force=true", self.id);
            let lease = objects::lease(node).to_string();
            self.lab.client.call(Method::PATCH, &path, "application/apply-patch+yaml", lease).await?;
            self.lease_due = Instant::now() + self.lab.fleet.timing.node_grace / 5;
            self.wake_at = self.wake_at.min(self.lease_due);
        }
        Ok(())
    }

    fn track_volumes(&mut self, pods: &[Arc<Value>]) {
        for (_, released) in self.volumes.values_mut() {
            released.get_or_insert_with(Instant::now);
        }
        for pod in pods {
            if let Some(linger) = millis(pod, annotation::VOLUME_DETACH_MS) {
                let id = annotation_of(pod, annotation::VOLUME_ID)
                    .map_or(format!("vol-{}", pod.name()), String::from);
                self.volumes.insert(format!("kubernetes.io/csi/ebs.csi.aws.com^{id}"), (linger, None));
            }
        }
        let mut volumes = std::mem::take(&mut self.volumes);
        volumes.retain(|_, (linger, released)| !released.is_some_and(|at| self.has_passed(at + *linger)));
        self.volumes = volumes;
    }

    async fn report_node(&mut self, host: &Host, node: &Value) -> Result<()> {
        let mut status = serde_json::Map::new();
        let ready = objects::node_ready(Some(!host.faults.unready));
        if !node["status"]["conditions"]
            .each()
            .any(|it| it["type"] == "Ready" && it["status"] == ready["status"])
        {
            status.insert("conditions".into(), json!([ready]));
        }
        let attached: Vec<_> =
            self.volumes.keys().map(|name| json!({"name": name, "devicePath": ""})).collect();
        if !node["status"]["volumesAttached"].each().eq(&attached) {
            status.insert("volumesAttached".into(), json!(attached));
        }
        if status.is_empty() {
            return Ok(());
        }
        self.write_status(&format!("{NODES}/{}", self.id), node, json!({"status": status})).await
    }

    async fn keep_static_pods(&self, host: &Host, node: &Value, pods: &[Arc<Value>]) -> Result<()> {
        for &app in objects::static_apps(host.machine.role) {
            let name = format!("{app}-{}", self.id);
            match (pods.iter().find(|pod| pod.name() == name), host.faults.dropped.contains(app)) {
                (Some(pod), true) => self.delete_pod(pod).await?,
                (None, false) => {
                    let mut pod = objects::static_pod(app, node);
                    let cluster = app.strip_prefix("etcd-manager-");
                    if let Some(manifest) = cluster.and_then(|name| self.lab.fleet.manifest(&self.id, name)) {
                        etcd::mirror(&manifest, &mut pod);
                    }
                    self.create(SYSTEM_PODS, &pod).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn report_pod(&mut self, host: &Host, pod: &Value) -> Result<()> {
        let (timing, now) = (self.lab.fleet.timing, Instant::now());
        let uid = pod["metadata"]["uid"].text().to_owned();
        let clock = self.pods.entry(uid).or_insert(PodClock { arrived: now, stopping: None });
        if pod.is_terminating() {
            let since = *clock.stopping.get_or_insert(now);
            return self.stop_pod(host, pod, since).await;
        }
        let started = clock.arrived + millis(pod, annotation::START_MS).unwrap_or(timing.pod_start);
        let is_api_server = annotation_of(pod, MIRROR_ANNOTATION).is_some()
            && pod["metadata"]["labels"]["k8s-app"] == "kube-apiserver";
        let image = self.lab.fleet.image_of(&host.machine);
        let failure = image.failing_apps.get(pod["metadata"]["labels"]["app"].text());
        let containers = match (annotation_of(pod, annotation::WAITING), failure) {
            (Some(reason), _) => Containers::Waiting(reason),
            _ if !self.has_passed(started) => Containers::Waiting("ContainerCreating"),
            (_, Some(reason)) => Containers::Waiting(reason),
            _ => Containers::Running {
                ready: !host.faults.unready
                    && annotation_of(pod, annotation::UNREADY).is_none()
                    && (!is_api_server || host.api_server_looks_ready()),
            },
        };
        if pod.is_finished() || Containers::reported(pod) == Some(containers) {
            return Ok(());
        }
        self.write_status(&pod_path(pod), pod, containers.status(pod, &host.machine)).await
    }

    /// A pod that outlasts its grace period is killed. Either way its last status is written before it goes.
    async fn stop_pod(&mut self, host: &Host, pod: &Value, since: Instant) -> Result<()> {
        let grace = Duration::from_secs(pod["metadata"]["deletionGracePeriodSeconds"].as_u64().unwrap_or(0));
        let needs = millis(pod, annotation::STOP_MS).unwrap_or(self.lab.fleet.timing.pod_stop);
        // With no grace left, only a finalizer still holds it.
        if grace.is_zero() || !self.has_passed(since + needs.min(grace)) {
            return Ok(());
        }
        if !pod.is_finished() {
            let ended = Containers::Ended { was_killed: needs > grace };
            self.write_status(&pod_path(pod), pod, ended.status(pod, &host.machine)).await?;
        }
        self.delete_pod(pod).await
    }

    /// Skips the write while the cache lacks our previous one. The watch wakes the kubelet when that arrives.
    async fn write_status(&mut self, path: &str, object: &Value, mut patch: Value) -> Result<()> {
        let uid = object["metadata"]["uid"].text();
        if self.written.get(uid).is_none_or(|&written| version_of(object) >= written) {
            patch["metadata"] = json!({"uid": uid});
            let answer = self.lab.client.patch_status(path, &patch).await?;
            self.written.insert(uid.into(), version_of(&answer));
        }
        Ok(())
    }

    async fn create(&self, path: &str, object: &Value) -> Result<()> {
        let (status, _) = self.lab.client.exchange(Method::POST, path, JSON, object.to_string()).await?;
        ensure!(matches!(status, 201 | 409), "POST {path} answered {status}");
        Ok(())
    }

    async fn delete_pod(&self, pod: &Value) -> Result<()> {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});
        self.lab.client.delete(&pod_path(pod), &options).await
    }

    /// Does the work of the cloud controller and of pod garbage collection, without their long waits.
    async fn remove_node(&self) -> Result<()> {
        self.lab.client.delete(&format!("{NODES}/{}", self.id), &json!({})).await?;
        // A controller that has not yet seen the Node go may put one more pod on it.
        for pause in [Duration::ZERO, RETRY, RETRY * 5] {
            sleep(pause).await;
            for pod in self.lab.client.list(&pods_on_path(&self.id)).await? {
                self.delete_pod(&pod).await?;
            }
        }
        Ok(())
    }

    /// Whether `moment` has come. If not, the kubelet will wake for it.
    fn has_passed(&mut self, moment: Instant) -> bool {
        let passed = moment <= Instant::now();
        if !passed {
            self.wake_at = self.wake_at.min(moment);
        }
        passed
    }
}

fn annotation_of<'a>(pod: &'a Value, key: &str) -> Option<&'a str> {
    pod["metadata"]["annotations"][key].as_str()
}

fn millis(pod: &Value, key: &str) -> Option<Duration> {
    annotation_of(pod, key)?.parse().ok().map(Duration::from_millis)
}
