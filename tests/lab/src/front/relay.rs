//! Passes one request on to the API server under the caller's identity, and logs it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use super::port_forward::{self, Tunnel};
use super::tls::Tls;
use super::upstream::{Upstream, Upstreams};
use super::{ApiRequest, ApiState, Reply, Switch};
use crate::builder::Shape;
use crate::client::JSON;
use crate::objects::SYSTEM_PODS;
use crate::servers::{Servers, Sidecar};
use crate::{Fleet, Locked, Quorum};

type Answer = Response<BoxBody<Bytes, hyper::Error>>;
type Kubelets = Arc<dyn Fn(&str) -> (u16, String) + Send + Sync>;
type Interceptor = Arc<dyn Fn(&str, &Value) -> Option<Reply> + Send + Sync>;
type Callback = Arc<dyn Fn(&ApiRequest) + Send + Sync>;

pub(super) struct Relay {
    pub tls: Mutex<Arc<Tls>>,
    pub closed_ports: Mutex<BTreeSet<(String, u16)>>,
    pub answers_readyz: AtomicBool,
    pub allows_anonymous: AtomicBool,
    pub interceptor: Mutex<Option<Interceptor>>,
    pub node_files: Mutex<BTreeMap<String, Vec<u8>>>,
    pub log: Mutex<Vec<ApiRequest>>,
    pub callbacks: Mutex<Vec<Callback>>,
    pub kubelets: Mutex<Option<Kubelets>>,
    pub upstreams: Upstreams,
    sidecar: Option<Sidecar>,
    lone_etcd: SocketAddr,
    fleet: Fleet,
    switch: Switch,
    shape: Shape,
}

impl Relay {
    pub fn new(
        tls: Tls,
        upstreams: Upstreams,
        servers: &Servers,
        fleet: Fleet,
        switch: Switch,
        shape: Shape,
    ) -> Self {
        let (log, kubelets, callbacks) = Default::default();
        Self {
            tls: Mutex::new(tls.into()),
            closed_ports: Mutex::default(),
            answers_readyz: true.into(),
            allows_anonymous: false.into(),
            interceptor: Mutex::default(),
            node_files: Mutex::default(),
            kubelets,
            log,
            callbacks,
            upstreams,
            sidecar: servers.quorum.as_ref().map(Quorum::sidecar),
            lone_etcd: servers.etcd_tls,
            fleet,
            switch,
            shape,
        }
    }

    pub async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        chain: &[CertificateDer<'_>],
        upstream: &Upstream,
    ) -> Answer {
        let mut identity = self.tls.locked().identify(chain);
        let has_credentials = !chain.is_empty() || request.headers().contains_key(header::AUTHORIZATION);
        if !has_credentials && self.allows_anonymous.load(Ordering::SeqCst) {
            identity = Some(("system:anonymous".into(), vec!["system:unauthenticated".into()]));
        }
        let user =
            identity.as_ref().map(|(user, _)| user.clone()).or_else(|| token_subject(request.headers()));
        let (method, path) = (request.method().to_string(), request.uri().to_string());
        let response = if self.switch.now().state() == ApiState::ServerErrors {
            match self.log.locked().len() % 2 {
                0 => {
                    failure(StatusCode::INTERNAL_SERVER_ERROR, "InternalError", "etcdserver: leader changed")
                }
                _ => unavailable("the server is currently unable to handle the request"),
            }
        } else {
            self.forward(request, identity, upstream)
                .await
                .unwrap_or_else(|error| unavailable(&format!("{error:#}")))
        };

        let status = response.status().as_u16();
        let entry =
            ApiRequest { at: Instant::now(), method, path, user: user.unwrap_or_default(), status, bytes: 0 };
        let index = {
            let mut log = self.log.locked();
            log.push(entry.clone());
            log.len() - 1
        };
        let callbacks = self.callbacks.locked().clone();
        if !callbacks.is_empty() {
            let _ = tokio::task::spawn_blocking(move || callbacks.iter().for_each(|call| call(&entry))).await;
        }
        response.map(|body| {
            BoxBody::new(body.map_frame(move |frame| {
                self.log.locked()[index].bytes += frame.data_ref().map_or(0, Bytes::len);
                frame
            }))
        })
    }

    async fn forward(
        &self,
        request: Request<Incoming>,
        identity: Option<(String, Vec<String>)>,
        upstream: &Upstream,
    ) -> Result<Answer> {
        let (mut parts, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let interceptor = self.interceptor.locked().clone();
        let reply = interceptor.and_then(|answer| {
            answer(&parts.uri.to_string(), &serde_json::from_slice(&body).unwrap_or_default())
        });
        match reply {
            None => {}
            Some(Reply::Failure(code, message)) => {
                return Ok(failure(StatusCode::from_u16(code)?, "", &message));
            }
            Some(Reply::Json(body)) => return Ok(whole(StatusCode::OK, JSON, body.to_string())),
            Some(Reply::Silence) => std::future::pending().await,
        }
        if self.shape != Shape::RealNodes
            && let Some(answer) = self.answer_for_kubelet(&parts.uri)?
        {
            return Ok(answer);
        }
        let probed =
            if self.answers_readyz.load(Ordering::SeqCst) { readyz_node(parts.uri.path()) } else { None };
        let forwarded =
            port_forward::target(&parts.uri).zip(parts.headers.get(header::SEC_WEBSOCKET_KEY).cloned());
        for name in ["x-remote-user", "x-remote-group", "connection", "upgrade", "transfer-encoding"] {
            parts.headers.remove(name);
        }
        if let Some((user, groups)) = &identity {
            parts.headers.insert("x-remote-user", HeaderValue::from_bytes(user.as_bytes())?);
            for group in groups {
                parts.headers.append("x-remote-group", group.parse()?);
            }
        }
        let client = if identity.is_some() { &upstream.trusted } else { &upstream.plain };
        let response = client.send(Request::from_parts(parts, Full::new(body))).await?;
        // Without the request for an upgrade, the API server checks the caller and the pod, and dials nothing.
        if let Some(((node, port), key)) = forwarded
            && response.status() == StatusCode::BAD_REQUEST
        {
            return self.open_tunnel(node, port, &key);
        }
        // No simulated pod has an address, so 400 means that the caller is allowed and the pod exists.
        match probed {
            Some(node) if response.status() == StatusCode::BAD_REQUEST && self.shape != Shape::RealNodes => {
                self.answer_for_sidecar(&node).await
            }
            _ => Ok(response.map(BoxBody::new)),
        }
    }

    /// Neither logs nor the node proxy are passed on, since the API server would dial the Node's address.
    fn answer_for_kubelet(&self, uri: &Uri) -> Result<Option<Answer>> {
        if is_pod_log(uri.path()) {
            let Some(answer) = self.kubelets.locked().clone() else { return Ok(Some(no_route())) };
            let (status, text) = answer(&uri.to_string());
            return Ok(Some(whole(StatusCode::from_u16(status)?, "text/plain", text)));
        }
        let path = uri.path().strip_prefix("/api/v1/nodes/").filter(|path| path.contains("/proxy/"));
        Ok(path.map(|path| match self.node_files.locked().get(path) {
            Some(body) => {
                Response::new(BoxBody::new(Full::from(body.clone()).map_err(|never| match never {})))
            }
            None => no_route(),
        }))
    }

    fn open_tunnel(&self, node: String, port: u16, key: &HeaderValue) -> Result<Answer> {
        let Some(host) = self.fleet.host(&node).filter(|host| !host.is_gone()) else { return Ok(no_route()) };
        let to = match &self.sidecar {
            _ if self.closed_ports.locked().contains(&(node.clone(), port)) => None,
            Some(quorum) => quorum.etcd_of(&node),
            None => host.runs_etcd().then_some(self.lone_etcd),
        };
        let response = Response::builder()
            .status(StatusCode::SWITCHING_PROTOCOLS)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()))
            .header(header::SEC_WEBSOCKET_PROTOCOL, port_forward::PROTOCOL);
        Ok(response.extension(Tunnel { port, to }).body(BoxBody::default())?)
    }

    async fn answer_for_sidecar(&self, node: &str) -> Result<Answer> {
        let Some(host) = self.fleet.host(node).filter(|host| !host.is_gone()) else { return Ok(no_route()) };
        let (status, text) = match &self.sidecar {
            Some(sidecar) => sidecar.readyz(node).await,
            None if host.serves() => (200, "ok".into()),
            None => (500, "[+]ping ok\n[-]etcd failed: reason withheld\nreadyz check failed\n".into()),
        };
        Ok(whole(StatusCode::from_u16(status)?, "text/plain", String::from_utf8(text.into())?))
    }
}

fn is_pod_log(path: &str) -> bool {
    let parts: Vec<_> = path.split('/').skip(3).collect();
    matches!(parts[..], ["namespaces", _, "pods", _, "log"])
}

fn readyz_node(path: &str) -> Option<String> {
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    let pod = path.strip_prefix(SYSTEM_PODS)?.strip_suffix(":3990/proxy/readyz")?;
    Some(pod.strip_prefix("/kube-apiserver-")?.into())
}

/// Only for the log: the API server is the one to verify the token.
fn token_subject(headers: &HeaderMap) -> Option<String> {
    let claims = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split('.').nth(1)?;
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
    claims["sub"].as_str().map(String::from)
}

fn no_route() -> Answer {
    unavailable("error trying to reach service: connect: no route to host")
}

fn unavailable(message: &str) -> Answer {
    failure(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
}

fn failure(code: StatusCode, reason: &str, message: &str) -> Answer {
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "reason": reason, "message": message, "code": code.as_u16(),
    });
    whole(code, JSON, status.to_string())
}

fn whole(status: StatusCode, media: &'static str, body: String) -> Answer {
    let mut response = Response::new(BoxBody::new(Full::from(body).map_err(|never| match never {})));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media));
    response
}
