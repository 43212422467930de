//! The front proxy, which clients take for the API server. It simulates outages and logs each request.

mod listener;
mod port_forward;
mod relay;
mod tls;
mod upstream;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tokio::sync::watch;

use crate::builder::Shape;
use crate::pki::Authority;
use crate::servers::Servers;
use crate::{Fleet, Locked};
use relay::Relay;
use upstream::Upstreams;

/// How the API behaves towards its clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiState {
    /// Requests are answered, as long as a majority of etcd members serves. Otherwise as `Refuse`.
    Up,
    /// Open connections are reset and new ones refused. The port stays reserved.
    Refuse,
    /// Nothing is read or written on any connection, as if packets were dropped. They resume on `Up`.
    Hang,
    /// Open connections are reset, and so is each new one.
    Reset,
    /// Open connections are reset, and each request on a new one gets 500 or 503, in turn.
    ServerErrors,
}

/// What the front answers in the API server's place.
#[derive(Clone, Debug)]
pub enum Reply {
    /// A `Status` with this code and message.
    Failure(u16, String),
    /// 200 with this body.
    Json(Value),
    /// Nothing, for as long as the client waits.
    Silence,
}

/// A request that the front has answered.
#[derive(Clone, Debug)]
pub struct ApiRequest {
    /// When the answer began.
    pub at: Instant,
    /// Such as `PATCH`.
    pub method: String,
    /// The path with its query.
    pub path: String,
    /// The certificate's common name or the token's subject; empty without valid credentials of either form.
    pub user: String,
    /// The HTTP status.
    pub status: u16,
    /// Bytes of the response body sent so far.
    pub bytes: usize,
}

impl ApiRequest {
    /// Whether it asked for a change. Dry runs and access reviews do not.
    pub fn is_write(&self) -> bool {
        let (path, query) = self.path.split_once('?').unwrap_or((&self.path, ""));
        self.method != "GET" && !query.contains("dryRun=") && !path.ends_with("reviews")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Conditions {
    wanted: ApiState,
    quorum: bool,
    address: Ipv4Addr,
    /// Raising it resets every open connection.
    cuts: u64,
}

impl Conditions {
    fn state(&self) -> ApiState {
        if self.wanted == ApiState::Up && !self.quorum { ApiState::Refuse } else { self.wanted }
    }
}

/// Tells the listener and every connection how to behave.
#[derive(Clone)]
pub(crate) struct Switch(watch::Sender<Conditions>);

impl Switch {
    pub fn new() -> Self {
        let conditions =
            Conditions { wanted: ApiState::Up, quorum: true, address: Ipv4Addr::LOCALHOST, cuts: 0 };
        Self(watch::Sender::new(conditions))
    }

    pub fn cut(&self) {
        self.change(|conditions| conditions.cuts += 1);
    }

    pub fn set_quorum(&self, quorum: bool) {
        self.change(|conditions| conditions.quorum = quorum);
    }

    fn now(&self) -> Conditions {
        *self.0.borrow()
    }

    fn change(&self, edit: impl FnOnce(&mut Conditions)) {
        self.0.send_if_modified(|conditions| {
            let before = *conditions;
            edit(conditions);
            let state = conditions.state();
            if state != before.state() && !matches!(state, ApiState::Up | ApiState::Hang) {
                conditions.cuts += 1;
            }
            *conditions != before
        });
    }
}

/// Controls the front. A clone can be moved into a callback or a thread.
///
/// Client certificates of the cluster's CA and bearer tokens both reach real RBAC; any other
/// certificate, or an expired one, gets 401. Ending a control-plane instance cuts open connections.
///
/// Before a real quorum it is also the load balancer. Each connection goes to one API server, and ends
/// with it. As in kOps the health check is TCP, so a server that has lost its etcd stays in rotation.
#[derive(Clone)]
pub struct Front {
    port: u16,
    ca_bundle: String,
    switch: Switch,
    /// What the listener has acted on.
    applied: watch::Receiver<Conditions>,
    relay: Arc<Relay>,
}

impl Front {
    pub(crate) fn start(
        cluster: &str,
        ca: &Authority,
        servers: &Servers,
        fleet: Fleet,
        switch: Switch,
        shape: Shape,
    ) -> Result<Self> {
        let tls = tls::Tls::new(ca, cluster, None)?;
        let upstreams = Upstreams::new(servers, ca)?;
        let relay = Arc::new(Relay::new(tls, upstreams, servers, fleet, switch.clone(), shape));
        let (port, applied) = listener::start(&switch, relay.clone())?;
        Ok(Self { port, ca_bundle: BASE64_STANDARD.encode(ca.pem()), switch, applied, relay })
    }

    /// Where it listens now: `https://127.0.0.1:PORT`, until it moves.
    pub fn url(&self) -> String {
        format!("https://{}:{}", self.switch.now().address, self.port)
    }

    /// The `caBundle` by which the API server trusts the front as a webhook.
    pub fn ca_bundle(&self) -> &str {
        &self.ca_bundle
    }

    /// Its port, which never changes.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Starts or ends an outage, and returns once that holds.
    pub fn set_api(&self, state: ApiState) {
        self.change(|conditions| conditions.wanted = state);
    }

    /// On a real quorum, gives the next connection to this API server, counted from 0.
    pub fn begin_at_server(&self, index: usize) {
        self.relay.upstreams.turns.set_turn(index);
    }

    /// Resets every open connection, watches too. New ones work.
    pub fn cut_connections(&self) {
        self.change(|conditions| conditions.cuts += 1);
    }

    /// Moves from 127.0.0.1 to 127.0.0.2, or back. The old address refuses new connections, and open
    /// ones go silent until they are cut.
    pub fn move_api(&self) {
        self.change(|conditions| {
            let is_home = conditions.address == Ipv4Addr::LOCALHOST;
            conditions.address = if is_home { listener::OTHER_ADDRESS } else { Ipv4Addr::LOCALHOST };
        });
    }

    /// Whether the front answers `pods/kube-apiserver-<node>:3990/proxy/readyz`, as it does by default:
    /// 200 if that node's member serves, 500 if not, 503 if the instance is gone. The API server's 401,
    /// 403 and 404 come first. Switched off, clients get its 400.
    pub fn set_readyz_proxy(&self, open: bool) {
        self.relay.answers_readyz.store(open, Ordering::SeqCst);
    }

    /// Has a port-forward to this port of a node find nothing that listens. Any other to an etcd-manager pod
    /// reaches that node's member of a real quorum, or else the lab's one etcd.
    pub fn close_port(&self, node: &str, port: u16) {
        self.relay.closed_ports.locked().insert((node.into(), port));
    }

    pub(crate) fn replace_certificate(
        &self,
        ca: &Authority,
        cluster: &str,
        expiry: jiff::Timestamp,
    ) -> Result<()> {
        *self.relay.tls.locked() = Arc::new(tls::Tls::new(ca, cluster, Some(expiry))?);
        Ok(())
    }

    /// Lets a caller without credentials through as `system:anonymous`, as `--anonymous-auth` does.
    pub fn allow_anonymous(&self, allowed: bool) {
        self.relay.allows_anonymous.store(allowed, Ordering::SeqCst);
    }

    /// Calls `answer` with each request's path, query included, and JSON body. If it returns a reply, the front
    /// sends that, to any caller, instead of asking the API server. This replaces any earlier `answer`.
    pub fn intercept(&self, answer: impl Fn(&str, &Value) -> Option<Reply> + Send + Sync + 'static) {
        *self.relay.interceptor.locked() = Some(Arc::new(answer));
    }

    /// Answers `nodes/<node>/proxy/<path>` with `body`, to anyone. Other paths of a kubelet get 503.
    pub fn serve_from_node(&self, node: &str, path: &str, body: &[u8]) {
        self.relay.node_files.locked().insert(format!("{node}/proxy/{path}"), body.to_vec());
    }

    /// Answers each request for a pod's log, whoever asks. Until then no kubelet can be reached.
    /// `answer` turns the path and query into a status and a body.
    pub fn play_kubelets(&self, answer: impl Fn(&str) -> (u16, String) + Send + Sync + 'static) {
        *self.relay.kubelets.locked() = Some(Arc::new(answer));
    }

    /// Every request answered so far, oldest first. The lab's own do not pass here.
    pub fn requests(&self) -> Vec<ApiRequest> {
        self.relay.log.locked().clone()
    }

    /// The requests that asked for a change, whether or not it was made.
    pub fn writes(&self) -> Vec<ApiRequest> {
        self.requests().into_iter().filter(ApiRequest::is_write).collect()
    }

    /// Calls back after each request has taken effect, and before its client hears of it.
    /// The callback may block, and may use the lab. One that owns an `Arc<Lab>` keeps the lab and its slot
    /// alive for good; a `Weak` does not.
    pub fn after_request(&self, callback: impl Fn(&ApiRequest) + Send + Sync + 'static) {
        self.relay.callbacks.locked().push(Arc::new(callback));
    }

    fn change(&self, edit: impl FnOnce(&mut Conditions)) {
        self.switch.change(edit);
        let deadline = Instant::now() + Duration::from_secs(30);
        while *self.applied.borrow() != self.switch.now() {
            assert!(Instant::now() < deadline, "the front could not listen on {}", self.url());
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
