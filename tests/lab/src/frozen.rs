//! Writes a healthy cluster once, as objects that nothing will change. This is how a lab gets large.
//!
//! The API server takes milliseconds over each pod. So only the first few workers get theirs through
//! it, and the others get copies of the stored bytes, put straight into etcd.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, Request, header};
use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::builder::KopsTraits;
use crate::client::{Client, MERGE, pod_path};
use crate::objects::{self, Containers, LEASES, NODES, PODS};
use crate::servers::Servers;
use crate::workloads::DAEMON;
use crate::{Lab, Machine, Object, Role};

const WRITERS: usize = 16;
/// How many workers are copied from. No two of them run the same service.
const ORIGINALS: usize = 7;
/// etcd's limit on the operations of one transaction.
const BATCH: usize = 128;

/// Every machine gets a Node, its static pods and a critical daemon pod. Workers are filled to `pods_each`.
pub(crate) async fn write(
    servers: &mut Servers,
    machines: &[Machine],
    pods_each: usize,
    traits: KopsTraits,
) -> Result<()> {
    let client = &servers.admin.clone();
    (stream::iter(machines).map(Ok))
        .try_for_each_concurrent(WRITERS, |machine| async move {
            let node = write_node(client, machine, traits).await?;
            for app in objects::static_apps(machine.role) {
                let pod = objects::static_pod(app, &node);
                write_pod(client, machine, &pod).await?;
            }
            if machine.role != Role::Node {
                write_pod(client, machine, &daemon(machine)).await?;
            }
            anyhow::Ok(())
        })
        .await?;

    let workers: Vec<_> = machines.iter().filter(|machine| machine.role == Role::Node).collect();
    let (first, others) = workers.split_at(ORIGINALS.min(workers.len()));
    let originals = first.iter().enumerate().map(|(index, machine)| fill(servers, machine, index, pods_each));
    let originals = try_join_all(originals).await?;
    let copies = others.iter().zip(originals.iter().cycle());
    let copies: Vec<_> =
        copies.flat_map(|(machine, pods)| pods.iter().map(|pod| (pod, &machine.id))).collect();
    for batch in copies.chunks(BATCH) {
        let puts: Vec<_> = batch.iter().map(|(pod, node)| pod.copy_to(node)).collect::<Result<_>>()?;
        let done = etcd(servers, "txn", json!({"success": puts})).await?;
        // This list is answered only once the API server's cache has the batch. Waiting keeps the cache from
        // lagging.
        let version = done["header"]["revision"].text();
        let cached = format!("{PODS}?fieldSelector=spec.nodeName%3Dnone&resourceVersion={version}");
        servers.wait_for("the copied pods", async || client.get(&cached).await.is_ok()).await?;
    }
    Ok(())
}

async fn fill(servers: &Servers, worker: &Machine, index: usize, pods: usize) -> Result<Vec<Stored>> {
    let mut stored = vec![Stored::create(servers, worker, &daemon(worker)).await?];
    for serial in 1..pods {
        let service =
            pod("default", &format!("service-{}", index * pods + serial), "ReplicaSet", worker, serial);
        stored.push(Stored::create(servers, worker, &service).await?);
    }
    Ok(stored)
}

fn daemon(machine: &Machine) -> Value {
    let mut daemon = pod("kube-system", DAEMON, "DaemonSet", machine, 0);
    daemon["spec"]["priorityClassName"] = json!("system-node-critical");
    daemon
}

async fn write_node(client: &Client, machine: &Machine, traits: KopsTraits) -> Result<Value> {
    let node = objects::node(machine, objects::node_ready(Some(true)), traits);
    let created = client.post(NODES, &node).await?;
    // Admission taints a new Node as not ready, and no controller is here to lift that.
    client
        .patch(&format!("{NODES}/{}", machine.id), &json!({"spec": {"taints": node["spec"]["taints"]}}))
        .await?;
    client.post(LEASES, &objects::lease(&created)).await?;
    Ok(created)
}

/// Returns the pod's uid.
async fn write_pod(client: &Client, machine: &Machine, pod: &Value) -> Result<String> {
    let collection = format!("/api/v1/namespaces/{}/pods", pod.namespace());
    let created = client.post(&collection, pod).await?;
    let status = Containers::Running { ready: true }.status(pod, machine).to_string();
    client.call(Method::PATCH, &format!("{}/status", pod_path(pod)), MERGE, status).await?;
    Ok(created["metadata"]["uid"].text().into())
}

/// A pod as the API server stored it.
struct Stored {
    key: String,
    bytes: Vec<u8>,
    node: String,
    uid: String,
}

impl Stored {
    async fn create(servers: &Servers, machine: &Machine, pod: &Value) -> Result<Self> {
        let uid = write_pod(&servers.admin, machine, pod).await?;
        let key = format!("/lab-{}/pods/{}/{}", servers.address.port(), pod.namespace(), pod.name());
        let found = etcd(servers, "range", json!({"key": BASE64_STANDARD.encode(&key)})).await?;
        let value = found["kvs"][0]["value"].as_str().with_context(|| format!("etcd has no {key}"))?;
        Ok(Self { key, bytes: BASE64_STANDARD.decode(value)?, node: machine.id.clone(), uid })
    }

    /// The etcd operation that puts a copy of the pod on `node`. The host address stays that of the original.
    fn copy_to(&self, node: &str) -> Result<Value> {
        let mut bytes = self.bytes.clone();
        let uid = format!("{}{:012x}", &self.uid[..24], fastrand::u64(..1 << 48));
        overwrite(&mut bytes, &self.node, node)?;
        overwrite(&mut bytes, &self.uid, &uid)?;
        let key = BASE64_STANDARD.encode(self.key.replace(&self.node, node));
        Ok(json!({"requestPut": {"key": key, "value": BASE64_STANDARD.encode(bytes)}}))
    }
}

/// Protobuf stays valid as long as no string changes its length.
fn overwrite(mut bytes: &mut [u8], old: &str, new: &str) -> Result<()> {
    ensure!(old.len() == new.len(), "{new} is not as long as {old}");
    while let Some(at) = bytes.windows(old.len()).position(|window| window == old.as_bytes()) {
        bytes[at..at + new.len()].copy_from_slice(new.as_bytes());
        bytes = &mut bytes[at + new.len()..];
    }
    Ok(())
}

/// One call to etcd's JSON gateway.
async fn etcd(servers: &Servers, verb: &str, body: Value) -> Result<Value> {
    let call = async {
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(TcpStream::connect(servers.etcd).await?)).await?;
        tokio::spawn(connection);
        let request = Request::post(format!("/v3/kv/{verb}")).header(header::HOST, servers.etcd.to_string());
        let response = sender.send_request(request.body(body.to_string())?).await?;
        let (status, answer) = (response.status(), response.into_body().collect().await?.to_bytes());
        ensure!(status.is_success(), "etcd answered {status}: {}", String::from_utf8_lossy(&answer));
        Ok(serde_json::from_slice(&answer)?)
    };
    tokio::time::timeout(Lab::TIMEOUT, call).await.context("etcd did not answer")?
}

/// A pod of everyday size: about 5 kB of JSON once it has a status and managed fields.
fn pod(namespace: &str, app: &str, owner: &str, machine: &Machine, serial: usize) -> Value {
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}});
    let token = json!({"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}});
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": format!("{app}-{}-{serial}", machine.id), "namespace": namespace,
            "labels": {"app": app, "pod-template-hash": "7c9d5b6f48"},
            "annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": "8080"},
            "ownerReferences": [{
                "apiVersion": "apps/v1", "kind": owner, "name": app, "uid": format!("uid-of-{app}"),
                "controller": true, "blockOwnerDeletion": true,
            }],
        },
        "spec": {
            "nodeName": machine.id, "serviceAccountName": "default",
            "containers": [{
                "name": "main", "image": format!("registry.test/{app}:1"),
                "ports": [{"name": "http", "containerPort": 8080}],
                "env": [{"name": "LOG_LEVEL", "value": "info"}, {"name": "SERVICE", "value": app}],
                "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "128Mi"}},
                "readinessProbe": probe, "livenessProbe": probe,
                "volumeMounts": [{"name": "api-access", "mountPath": "/var/run/secrets/api", "readOnly": true}],
            }],
            "volumes": [{"name": "api-access", "projected": {"sources": [token]}}],
        },
    })
}
