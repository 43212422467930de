//! A small Kubernetes client on JSON values, so that the lab shares no client with the product.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::Locked;
use crate::pki::{self, Authority, Identity};

pub(crate) const MERGE: &str = "application/merge-patch+json";
const STRATEGIC: &str = "application/strategic-merge-patch+json";
pub(crate) const JSON: &str = "application/json";
const RETRY_FOR: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Client {
    address: SocketAddr,
    tls: TlsConnector,
    idle: Arc<Mutex<Vec<SendRequest<Full<Bytes>>>>>,
    retries: bool,
}

impl Client {
    pub fn new(address: SocketAddr, ca: &Authority, identity: Option<&Identity>) -> Result<Self> {
        let config = rustls::ClientConfig::builder_with_provider(pki::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(ca.roots()?);
        let config = match identity {
            Some(identity) => config.with_client_auth_cert(identity.chain(), identity.key_der())?,
            None => config.with_no_client_auth(),
        };
        Ok(Self { address, tls: Arc::new(config).into(), idle: Arc::default(), retries: false })
    }

    /// The same client, which outlasts the death of an API server and the election of an etcd leader.
    pub fn retrying(self) -> Self {
        Self { retries: true, ..self }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Sends a request, on an idle connection if there is one, and leaves the body to be streamed.
    pub async fn send(&self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        request.headers_mut().insert(header::HOST, self.address.to_string().parse()?);
        let idle = std::iter::from_fn(|| self.idle.locked().pop()).find(SendRequest::is_ready);
        let mut connection = match idle {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let response = connection.send_request(request).await?;
        let idle = self.idle.clone();
        tokio::spawn(async move {
            if connection.ready().await.is_ok() {
                idle.locked().push(connection);
            }
        });
        Ok(response)
    }

    async fn connect(&self) -> Result<SendRequest<Full<Bytes>>> {
        let tcp = TcpStream::connect(self.address).await?;
        tcp.set_nodelay(true)?;
        let tls = self.tls.connect(self.address.ip().into(), tcp).await?;
        let (sender, connection) = http1::handshake(TokioIo::new(tls)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }

    /// The status and body of the answer, whatever they are.
    pub async fn exchange(
        &self,
        method: Method,
        path: &str,
        media: &str,
        body: String,
    ) -> Result<(u16, Bytes)> {
        let deadline = Instant::now() + RETRY_FOR;
        loop {
            let answer = self.exchange_once(&method, path, media, body.clone()).await;
            let has_failed = !matches!(answer, Ok((..500, _)));
            if !(self.retries && has_failed && Instant::now() < deadline) {
                return answer;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn exchange_once(
        &self,
        method: &Method,
        path: &str,
        media: &str,
        body: String,
    ) -> Result<(u16, Bytes)> {
        let request = Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, media);
        let request = request.header(header::USER_AGENT, "kops-lab").body(Full::from(body))?;
        let answer = tokio::time::timeout(Duration::from_secs(90), async {
            let response = self.send(request).await?;
            anyhow::Ok((response.status().as_u16(), response.into_body().collect().await?.to_bytes()))
        });
        answer.await.unwrap_or_else(|late| Err(late.into())).with_context(|| format!("{method} {path}"))
    }

    /// The body of a successful answer.
    pub async fn call(&self, method: Method, path: &str, media: &str, body: String) -> Result<Bytes> {
        let (status, body) = self.exchange(method.clone(), path, media, body).await?;
        ensure!(status < 300, "{method} {path} answered {status}: {}", String::from_utf8_lossy(&body));
        Ok(body)
    }

    async fn json(&self, method: Method, path: &str, media: &str, body: String) -> Result<Value> {
        Ok(serde_json::from_slice(&self.call(method, path, media, body).await?)?)
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.json(Method::GET, path, JSON, String::new()).await
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(path).await?["items"].take())?)
    }

    pub async fn post(&self, path: &str, object: &Value) -> Result<Value> {
        self.json(Method::POST, path, JSON, object.to_string()).await
    }

    pub async fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.json(Method::PATCH, path, MERGE, patch.to_string()).await
    }

    /// Patches the status as a kubelet does, keeping the conditions that others have set.
    pub async fn patch_status(&self, path: &str, patch: &Value) -> Result<Value> {
        self.json(Method::PATCH, &format!("{path}/status"), STRATEGIC, patch.to_string()).await
    }

    /// Deletes an object, unless it is gone already or the preconditions in `options` no longer hold.
    pub async fn delete(&self, path: &str, options: &Value) -> Result<()> {
        let (status, body) = self.exchange(Method::DELETE, path, JSON, options.to_string()).await?;
        let said = String::from_utf8_lossy(&body);
        ensure!(matches!(status, 200..300 | 404 | 409), "DELETE {path} answered {status}: {said}");
        Ok(())
    }

    /// Creates or updates an object of any kind that the server knows.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        let version = object["apiVersion"].as_str().context("the object has no apiVersion")?;
        let root = if version == "v1" { "/api/v1".into() } else { format!("/apis/{version}") };
        let known = self.get(&root).await?;
        let resource = (known["resources"].each())
            .find(|resource| resource["kind"] == object["kind"] && !resource["name"].text().contains('/'))
            .with_context(|| format!("{version} has no kind {}", object["kind"]))?;
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        let scope =
            if resource["namespaced"] == true { format!("/namespaces/{namespace}") } else { String::new() };
        let (plural, name) = (resource["name"].text(), object.name());
        let path = format!("{root}{scope}/{plural}/{name}?fieldManager=kops-lab&force=true");
        self.json(Method::PATCH, &path, "application/apply-patch+yaml", object.to_string()).await
    }
}

/// Reads the common fields of Kubernetes objects. What is absent reads as empty or false.
pub trait Object {
    /// This value as a string.
    fn text(&self) -> &str;
    /// The elements of this array.
    fn each(&self) -> std::slice::Iter<'_, Value>;
    /// `metadata.name`.
    fn name(&self) -> &str;
    /// `metadata.namespace`.
    fn namespace(&self) -> &str;
    /// The Node that this pod is bound to.
    fn node_name(&self) -> &str;
    /// Whether this pod or Node has the condition `Ready`.
    fn is_ready(&self) -> bool;
    /// Whether this Node is marked unschedulable.
    fn is_cordoned(&self) -> bool;
    /// Whether this object is being deleted.
    fn is_terminating(&self) -> bool;
    /// Whether this pod has run to its end.
    fn is_finished(&self) -> bool;
}

impl Object for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn each(&self) -> std::slice::Iter<'_, Value> {
        self.as_array().map(|items| items.iter()).unwrap_or_default()
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    fn namespace(&self) -> &str {
        self["metadata"]["namespace"].text()
    }

    fn node_name(&self) -> &str {
        self["spec"]["nodeName"].text()
    }

    fn is_ready(&self) -> bool {
        self["status"]["conditions"].each().any(|it| it["type"] == "Ready" && it["status"] == "True")
    }

    fn is_cordoned(&self) -> bool {
        self["spec"]["unschedulable"] == true
    }

    fn is_terminating(&self) -> bool {
        self["metadata"]["deletionTimestamp"].is_string()
    }

    fn is_finished(&self) -> bool {
        matches!(self["status"]["phase"].text(), "Succeeded" | "Failed")
    }
}

pub(crate) fn pod_path(pod: &Value) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", pod.namespace(), pod.name())
}

pub(crate) fn pods_on_path(node: &str) -> String {
    format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")
}
