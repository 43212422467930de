//! The client: how one is made, and how one request is sent, timed and repeated.

use std::{path::Path, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::{Method, header};
use http_body_util::BodyExt;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use kops_model::{Fault, FaultKind, variable};
use kube::{
    client::Body,
    config::{AuthInfo, Cluster},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use crate::{
    Kubeconfig, Minting, Overrides, ProbeHistory,
    failure::{Failure, Refusal},
    session::Session,
    wire::Interner,
};

const JSON: &str = "application/json";
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(750)];
/// The most that is held of one object, well above what etcd stores.
pub(crate) const LARGEST_OBJECT: usize = 16 << 20;

/// A connection to one cluster's API. Clones share credentials and connections.
#[derive(Clone)]
pub struct Client(Arc<Shared>, pub(crate) ProbeHistory);

struct Shared {
    server: String,
    patience: Duration,
    session: Mutex<Session>,
    interner: Interner,
}

/// One request.
#[derive(Clone)]
pub(crate) struct Call {
    /// What it does and where, to follow "could not".
    pub step: String,
    pub method: Method,
    pub path: String,
    pub accept: &'static str,
    pub body: Option<serde_json::Value>,
    /// A deadline for the whole exchange, in place of the one on progress.
    pub limit: Option<Duration>,
}

impl Call {
    pub fn sending(self, method: Method, body: serde_json::Value) -> Self {
        Self { method, body: Some(body), ..self }
    }

    pub fn within(self, limit: Duration) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// Adds a query parameter.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.path.push(if self.path.contains('?') { '&' } else { '?' });
        self.path.extend([name, "="].into_iter().chain(form_urlencoded::byte_serialize(value.as_bytes())));
        self
    }

    fn request(&self) -> http::Result<http::Request<Body>> {
        let mut request = http::Request::builder()
            .method(&self.method)
            .uri(&self.path)
            .header(header::ACCEPT, self.accept)
            .header(header::USER_AGENT, concat!("kops-plugins/", env!("CARGO_PKG_VERSION")));
        if self.body.is_some() {
            let kind = if self.method == Method::PATCH { "application/merge-patch+json" } else { JSON };
            request = request.header(header::CONTENT_TYPE, kind);
        }
        request.body(self.body.as_ref().map_or_else(Body::empty, |body| body.to_string().into_bytes().into()))
    }
}

/// A request under way, which gives up its pool if the connection fails.
struct Exchange<'a> {
    client: &'a Client,
    call: &'a Call,
    generation: u64,
    started: Instant,
    limit: Option<Duration>,
    span: tracing::Span,
}

impl Exchange<'_> {
    async fn wait<T>(&self, progress: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
        let (step, patience) = (&self.call.step, self.client.0.patience);
        let left = self.limit.map_or(patience, |limit| limit.saturating_sub(self.started.elapsed()));
        let failure = match timeout(left, progress).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => Failure::broken(step, &error),
            Err(_) => {
                let cause = format!("no answer in {:?}", self.limit.unwrap_or(patience));
                Fault::new(FaultKind::Transient, step, cause).into()
            }
        };
        self.span.record("error", failure.fault.cause.as_str());
        self.discard(failure.fault.kind == FaultKind::Credentials);
        Err(failure)
    }

    fn discard(&self, refused: bool) {
        // The lock is held for long only during a renewal, which replaces the pool anyway.
        if let Ok(mut session) = self.client.0.session.try_lock() {
            session.discard(self.generation, refused);
        }
    }
}

/// The body of an answer, as it arrives.
pub(crate) struct Answer<'a> {
    exchange: Exchange<'a>,
    pub status: http::StatusCode,
    /// The time on the server's clock.
    pub date: Option<Timestamp>,
    body: Body,
}

impl Answer<'_> {
    /// Lets the body be silent, so long as it ends within `limit` from now.
    pub fn lasting(mut self, limit: Duration) -> Self {
        (self.exchange.started, self.exchange.limit) = (Instant::now(), Some(limit));
        self
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = self.exchange.wait(async { self.body.frame().await.transpose() }).await?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// Gives each whole line to `take`, until the body ends or that fails.
    pub async fn each_line(
        mut self,
        mut take: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut line = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > LARGEST_OBJECT {
                    return Err(Failure::garbled(&self.exchange.call.step, "a line is too long"));
                }
                if line.ends_with(b"\n") {
                    take(&line)?;
                    line.clear();
                }
            }
        }
        Ok(())
    }

    pub async fn whole(mut self) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > LARGEST_OBJECT {
                return Err(Failure::garbled(&self.exchange.call.step, "it is too long"));
            }
        }
        Ok(bytes)
    }
}

impl Client {
    /// A client for `context`, else that of the flags, else the current one.
    ///
    /// Fails if an entry is missing or the credentials are unusable or expired.
    pub async fn from_kubeconfig(
        kubeconfig: &Kubeconfig,
        context: Option<&str>,
        overrides: &Overrides,
    ) -> Result<Self, Fault> {
        let (cluster, user) = kubeconfig.select(context, overrides)?;
        Self::new(cluster, user, None, overrides).await
    }

    /// Whether we run in a pod that has a service account.
    pub fn in_pod() -> bool {
        service_address().is_some() && Path::new(SERVICE_ACCOUNT).join("token").is_file()
    }

    /// A client with the pod's service account. Fails outside a pod.
    pub async fn from_service_account(overrides: &Overrides) -> Result<Self, Fault> {
        let server = service_address().ok_or_else(|| {
            let cause = "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set";
            Fault::new(FaultKind::Credentials, "use the pod's service account", cause)
        })?;
        let certificate_authority = Some(format!("{SERVICE_ACCOUNT}/ca.crt"));
        let cluster = Cluster { server: Some(server), certificate_authority, ..Default::default() };
        let user = AuthInfo { token_file: Some(format!("{SERVICE_ACCOUNT}/token")), ..Default::default() };
        Self::new(cluster, user, None, overrides).await
    }

    /// A client that signs and renews its own administrator certificate. Fails if the CA is unusable.
    ///
    /// It uses the proxy of a kubeconfig entry for the same cluster, else that of the environment.
    pub async fn minted(minting: Minting, overrides: &Overrides) -> Result<Self, Fault> {
        // Minting is the way in when the kubeconfig is no good, so a broken one must not stop it.
        let kubeconfig = Kubeconfig::load(overrides).unwrap_or_default();
        let name = minting.tls_server_name.trim_start_matches("api.internal.");
        let cluster = Cluster {
            server: Some(minting.server.clone()),
            tls_server_name: Some(minting.tls_server_name.clone()).filter(|name| !name.is_empty()),
            certificate_authority_data: minting.trusted_pem.as_ref().map(|pem| STANDARD.encode(pem)),
            proxy_url: kubeconfig.proxy_for(name, &minting.server),
            ..Default::default()
        };
        Self::new(cluster, AuthInfo::default(), Some(minting), overrides).await
    }

    async fn new(
        cluster: Cluster,
        user: AuthInfo,
        minting: Option<Minting>,
        flags: &Overrides,
    ) -> Result<Self, Fault> {
        let config = flags.configure(cluster, user)?;
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let proxy = config.proxy_url.as_ref().map(|proxy| format!(", through the proxy {proxy}"));
        tracing::info!("Kubernetes API: {server}{}", proxy.unwrap_or_default());
        let mut session = Session::new(config, minting);
        session.transport().await?;
        let patience = flags.request_timeout.filter(|limit| !limit.is_zero()).unwrap_or(PATIENCE);
        let shared = Shared { server, patience, session: session.into(), interner: Interner::default() };
        Ok(Self(Arc::new(shared), ProbeHistory::default()))
    }

    /// The API's URL.
    pub fn server(&self) -> &str {
        &self.0.server
    }

    /// Proves with one request that the API answers and knows us.
    pub async fn ping(&self) -> Result<(), Fault> {
        Ok(self.greet().await?)
    }

    /// Why this address or these credentials are of no use, if one request shows that: nothing answers,
    /// or the server does not know who we are. A server that is busy, or that knows us and denies the
    /// request, shows neither.
    pub async fn why_unusable(&self) -> Option<Fault> {
        let Failure { fault, refusal } = self.greet().await.err()?;
        let Some(refusal) = refusal else { return Some(fault) };
        // With anonymous auth on, a caller without credentials gets 403 in place of 401. So does one
        // whose certificate is dropped by a load balancer that terminates TLS.
        let is_anonymous = self.0.session.lock().await.is_anonymous() || refusal.is_for_anonymous();
        (refusal.code == 401 || refusal.code == 403 && is_anonymous).then_some(fault)
    }

    async fn greet(&self) -> Result<(), Failure> {
        // Unlike `/version`, discovery is closed to anonymous callers.
        self.send(&self.call("reach the Kubernetes API", "/api")).await
    }

    /// How long a request may go without progress.
    pub(crate) fn patience(&self) -> Duration {
        self.0.patience
    }

    pub(crate) fn interner(&self) -> &Interner {
        &self.0.interner
    }

    /// A GET of `path`.
    pub(crate) fn call(&self, step: impl std::fmt::Display, path: impl Into<String>) -> Call {
        let step = format!("{step} at {}", self.server());
        Call { step, method: Method::GET, path: path.into(), accept: JSON, body: None, limit: None }
    }

    /// Makes later requests resolve the name and connect afresh.
    pub(crate) fn drop_connections(&self) {
        if let Ok(mut session) = self.0.session.try_lock() {
            session.disconnect();
        }
    }

    /// Sends `call` once, and returns its body if it succeeded.
    pub(crate) async fn open<'a>(&'a self, call: &'a Call) -> Result<Answer<'a>, Failure> {
        let request =
            call.request().map_err(|error| Fault::caused_by(FaultKind::Rejected, &call.step, &error))?;
        let span = tracing::info_span!(
            "kubernetes",
            otel.name = format!("{} {}", call.method, request.uri().path()),
            step = call.step,
            error = tracing::field::Empty,
        );
        let transport = self.0.session.lock().await.transport().await;
        let (transport, generation) =
            transport.inspect_err(|_| _ = span.record("error", "no credentials"))?;
        let exchange =
            Exchange { client: self, call, generation, started: Instant::now(), limit: call.limit, span };
        let response = exchange.wait(transport.send(request)).await;
        let outcome = response.as_ref().map(http::Response::status);
        let outcome =
            outcome.as_ref().map_or_else(|failure| failure.fault.cause.as_str(), |status| status.as_str());
        tracing::debug!(
            "{} {}{}: {outcome} in {:.0?}",
            call.method,
            self.server(),
            call.path,
            exchange.started.elapsed()
        );
        let (head, body) = response?.into_parts();
        if head.status == http::StatusCode::UNAUTHORIZED {
            exchange.discard(true);
        }
        let date = head.headers.get(header::DATE).map(|date| date.as_bytes());
        let date = date.and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
        let answer = Answer { exchange, status: head.status, date, body };
        if head.status.is_success() {
            return Ok(answer);
        }
        answer.exchange.span.record("error", format!("HTTP {}", head.status));
        Err(Failure::refused(&call.step, Refusal::new(head.status.as_u16(), &answer.whole().await?)))
    }

    /// Sends `call` once, for its effect.
    pub(crate) async fn send(&self, call: &Call) -> Result<(), Failure> {
        self.open(call).await?.whole().await.map(drop)
    }

    /// Sends `call` once, for the object that it returns.
    pub(crate) async fn fetch<T: DeserializeOwned>(&self, call: &Call) -> Result<T, Failure> {
        let body = self.open(call).await?.whole().await?;
        serde_json::from_slice(&body).map_err(|error| Failure::garbled(&call.step, error))
    }

    /// Repeats a read after a transient fault, and once after a 401, which renews the credentials.
    pub(crate) async fn retrying<T, F>(&self, read: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let started = Instant::now();
        let mut pauses = PAUSES.into_iter();
        let mut renewed = false;
        loop {
            let failure = match read().await {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            if failure.code() == Some(401) && !std::mem::replace(&mut renewed, true) {
                continue;
            }
            // A silent server gets two tries, not three.
            let in_time = started.elapsed() < self.0.patience.saturating_add(Duration::from_secs(1));
            match pauses.next() {
                Some(pause) if in_time && failure.fault.kind == FaultKind::Transient => sleep(pause).await,
                _ => return Err(failure),
            }
        }
    }
}

fn service_address() -> Option<String> {
    let (host, port) =
        (variable::text("KUBERNETES_SERVICE_HOST")?, variable::text("KUBERNETES_SERVICE_PORT")?);
    Some(if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    })
}
