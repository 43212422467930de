//! Probes the readiness of one API server, and falls back on its pod's status where that is impossible.
//!
//! The probe goes through the pod proxy to the health check sidecar of that server's pod. Some users
//! may not use the proxy, and some clouds close the sidecar's port between control-plane nodes.

use std::time::Duration;

use futures::future::BoxFuture;
use jiff::Timestamp;
use kops_model::{NodeName, Probe, duration};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::{client::Client, error::RequestError, lease::renew_time, probe_history::ProbeHistory};

/// The port of the sidecar that forwards health checks to its own API server.
const HEALTH_PORT: u16 = 3990;
/// The timeout for reading a pod or a Lease.
const TIMEOUT: Duration = Duration::from_secs(5);
/// `/readyz` can take 4 s to fail, since it has two etcd checks of 2 s. This leaves that to the third probe.
const PROBE_TIMEOUT: Duration = Duration::from_secs(7);
/// The timeout for a port on which a recent probe timed out.
const SHORT_TIMEOUT: Duration = Duration::from_millis(400);
/// A probe that has had no answer for this long is sent again, on another connection. The API server that
/// was to pass it on may be the one that has lost its etcd, and that says nothing about the one we ask.
const EARLY_RESEND: Duration = Duration::from_millis(400);
/// The probe is sent a third time once the first etcd check of each earlier one has had its 2 s.
const LATE_RESEND: Duration = Duration::from_millis(2600);
/// The third can meet the API server without etcd too. So an early "ok" is asked for again after this long,
/// by when both etcd checks would have failed.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(4400);
/// A kubelet renews its Lease every 10 s, so this allows one missed renewal.
const MAX_LEASE_AGE: Duration = Duration::from_secs(25);

/// The result of one request to the sidecar. The strings are causes, for the user.
enum Outcome {
    Ready,
    NotReady(String),
    /// The API server did not accept our credentials.
    Unauthorized(String),
    /// We may not use the pod proxy.
    Forbidden(String),
    /// The pod proxy does not serve this pod or this path.
    NotServed(String),
    /// The pod proxy could not connect to the port.
    Unreachable(String),
    TimedOut(String),
    /// The API server that should have proxied the request failed.
    ProxyFailed(String),
}

impl Outcome {
    fn from_error(RequestError { fault, response }: RequestError) -> Self {
        let Some(response) = response else { return Self::ProxyFailed(fault.cause) };
        // `/readyz` prints a line such as `[-]etcd failed` for each check that fails.
        let lines = response.message.lines();
        let failing: Vec<_> = lines.filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
        if !failing.is_empty() {
            return Self::NotReady(format!("failing checks: {}", failing.join(", ")));
        }
        match response.code {
            401 => Self::Unauthorized(fault.cause),
            403 => Self::Forbidden(fault.cause),
            400 | 404 => Self::NotServed(fault.cause),
            // The API server has no status or reason of its own for a proxy that cannot connect.
            503 if response.message.contains("trying to reach service") => Self::Unreachable(fault.cause),
            500.. if !response.is_from_api_server() => Self::NotReady(fault.cause),
            _ => Self::ProxyFailed(fault.cause),
        }
    }
}

/// Whether the status of the API server's pod may take the place of a probe, and why.
type Fallback = Result<&'static str, String>;

/// The last renewal of a Node's Lease.
struct Renewal {
    time: Timestamp,
    /// By the API server's clock, since ours may be wrong.
    age: Duration,
}

/// Why the last renewal is not known.
enum RenewalError {
    /// We may not read the Lease.
    Forbidden(String),
    Other(String),
}

impl From<RequestError> for RenewalError {
    fn from(error: RequestError) -> Self {
        let message = format!("we {}", error.fault);
        if error.status() == Some(403) { Self::Forbidden(message) } else { Self::Other(message) }
    }
}

impl Renewal {
    fn require_fresh(&self) -> Result<(), String> {
        if self.age > MAX_LEASE_AGE {
            return Err(format!("its Node's Lease was last renewed {} ago", duration::show(self.age)));
        }
        Ok(())
    }
}

impl Client {
    /// The same client, sharing `history` with other clients of the same cluster.
    pub fn with_probe_history(mut self, history: ProbeHistory) -> Self {
        self.probe_history = history;
        self
    }

    /// Asks the API server on `node`, whose pod is `pod_name`, whether it is ready. Returns
    /// [`Probe::Closed`] if the server cannot be asked and its pod's readiness may be used instead.
    pub async fn probe(&self, node: &NodeName, pod_name: &str) -> Probe {
        self.probe_with_fallback(node, pod_name).await
    }

    fn probe_with_fallback<'a>(&'a self, node: &'a NodeName, pod_name: &'a str) -> BoxFuture<'a, Probe> {
        Box::pin(async move {
            let has_answered_before = self.probe_history.of_node(node).has_answered;
            match self.probe_and_record(node, pod_name).await {
                Outcome::Ready => Probe::Passed,
                Outcome::NotReady(cause) | Outcome::Unauthorized(cause) => Probe::Failed(cause),
                // An API server that has just started forbids everything until its caches have filled.
                Outcome::Forbidden(cause) if self.probe_history.was_authorized() => {
                    Probe::Failed(format!("the probe was allowed before, and now gives: {cause}"))
                }
                Outcome::NotServed(cause) if has_answered_before => {
                    Probe::Failed(format!("the probe was answered before, and now gives: {cause}"))
                }
                Outcome::Forbidden(cause) | Outcome::NotServed(cause) => {
                    probe_from_fallback(&cause, self.fallback_without_proxy(node, pod_name).await)
                }
                Outcome::Unreachable(cause) | Outcome::TimedOut(cause) => {
                    let cause = format!("port {HEALTH_PORT} of {node} was not reached: {cause}");
                    probe_from_fallback(&cause, self.fallback_for_closed_port(node, pod_name).await)
                }
                Outcome::ProxyFailed(cause) => match self.fallback_for_closed_port(node, pod_name).await {
                    Ok(reason) => probe_from_fallback(&cause, Ok(reason)),
                    Err(_) => Probe::Failed(cause),
                },
            }
        })
    }

    async fn probe_and_record(&self, node: &NodeName, pod_name: &str) -> Outcome {
        let history = &self.probe_history;
        let timed_out_recently = history.of_node(node).timed_out_recently();
        let limit = if timed_out_recently { SHORT_TIMEOUT } else { PROBE_TIMEOUT };
        let outcome = self.get_readyz(node, pod_name, limit).await;
        match outcome {
            Outcome::Ready => history.record_ready(node),
            Outcome::NotReady(_) => history.record_not_ready(node),
            Outcome::Unreachable(_) => history.record_authorized(),
            Outcome::TimedOut(_) if !timed_out_recently => history.record_timeout(node),
            _ => {}
        }
        outcome
    }

    async fn get_readyz(&self, node: &NodeName, pod_name: &str, limit: Duration) -> Outcome {
        let path = format!("/api/v1/namespaces/kube-system/pods/{pod_name}:{HEALTH_PORT}/proxy/readyz");
        // The request's own timeout would discard the connection pool, so it is set never to fire first.
        let request =
            self.get_request(format_args!("probe the API server on {node}"), path).timeout(2 * limit);
        let get = || async {
            let response = self.send_at_once(&request).await?;
            if response.status != http::StatusCode::OK {
                return Ok(Outcome::NotReady(format!("HTTP {}", response.status)));
            }
            response.bytes().await.map(|_| Outcome::Ready)
        };
        let get = || async { get().await.unwrap_or_else(Outcome::from_error) };
        let resend = |delay| async move {
            sleep(delay).await;
            get().await
        };
        // An API server checks etcd at most once a second, and gives other callers the last result. So while
        // the first probe hangs on an etcd that has just died, an early one may still hear "ok".
        let early = async {
            match resend(EARLY_RESEND).await {
                Outcome::Ready => resend(CONFIRMATION_DELAY).await,
                other => other,
            }
        };
        tokio::select! {
            biased;
            outcome = get() => outcome,
            () = sleep(limit) => Outcome::TimedOut(format!("no answer in {limit:?}")),
            answer @ (Outcome::Ready | Outcome::NotReady(_)) = early => answer,
            answer @ (Outcome::Ready | Outcome::NotReady(_)) = resend(LATE_RESEND) => answer,
        }
    }

    /// A user who has only the permissions that kOps needs cannot use the proxy, and must still be able
    /// to roll. So a Ready pod is enough, as it is for kOps. But if we may read the Node's Lease, it must
    /// be fresh, which shows that the pod's status is current.
    async fn fallback_without_proxy(&self, node: &NodeName, pod_name: &str) -> Fallback {
        let (has_readiness_probe, renewal) =
            futures::join!(self.ready_pod_has_probe(pod_name), self.last_renewal(node));
        match renewal {
            Ok(renewal) => renewal.require_fresh()?,
            Err(RenewalError::Forbidden(_)) => {}
            Err(RenewalError::Other(message)) => return Err(message),
        }
        if has_readiness_probe? {
            return Ok("the API server's pod has a readiness probe that covers etcd");
        }
        Ok("the API server's pod has no readiness probe, so it shows only that the server runs")
    }

    /// A dead machine looks like a closed port, and its pods stay Ready for most of a minute. So the pod's
    /// readiness must cover etcd, and the kubelet that reports it must be alive.
    async fn fallback_for_closed_port(&self, node: &NodeName, pod_name: &str) -> Fallback {
        let (has_readiness_probe, renewal) =
            futures::join!(self.ready_pod_has_probe(pod_name), self.last_renewal(node));
        if !has_readiness_probe? {
            return Err(format!(
                "its pod has no readiness probe, as before kOps 1.31, so open port {HEALTH_PORT} between the control-plane nodes"
            ));
        }
        let renewal =
            renewal.map_err(|(RenewalError::Forbidden(message) | RenewalError::Other(message))| message)?;
        renewal.require_fresh()?;
        if self.probe_history.record_closed_port(node, renewal.time).may_have_died() {
            return Err("it answered before, and its Node has not renewed its Lease since".into());
        }
        Ok("its API server's pod has kOps' readiness probe and its Node's Lease is fresh")
    }

    /// Whether the API server's pod has a readiness probe that covers etcd. Fails if the pod is not Ready.
    async fn ready_pod_has_probe(&self, pod_name: &str) -> Result<bool, String> {
        // The request is a list, since kOps' role may not `get` a pod.
        let request = self
            .get_request(format_args!("read pod {pod_name}"), "/api/v1/namespaces/kube-system/pods")
            .query("fieldSelector", &format!("metadata.name={pod_name}"))
            .timeout(TIMEOUT);
        let list: Value = match timeout(TIMEOUT, self.read_json(&request)).await {
            Ok(Ok(list)) => list,
            Ok(Err(error)) => return Err(format!("we {}", error.fault)),
            Err(_) => return Err(format!("we could not {}: no answer in {TIMEOUT:?}", request.step)),
        };
        let array_at = |pointer: &str| list.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        let is_ready = array_at("/items/0/status/conditions")
            .any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        if !is_ready {
            return Err("its pod is not Ready".into());
        }
        // kOps probes `/healthz` from 1.31 on. Like `/readyz`, that reads from etcd.
        Ok(array_at("/items/0/spec/containers").any(|container| {
            let path = container["readinessProbe"]["httpGet"]["path"].as_str();
            container["name"] == "kube-apiserver" && matches!(path, Some("/healthz" | "/readyz"))
        }))
    }

    async fn last_renewal(&self, node: &NodeName) -> Result<Renewal, RenewalError> {
        let request = self.node_lease_request(node).map_err(RequestError::from)?.timeout(TIMEOUT);
        let response = self.send(&request).await?;
        let now = response.date.unwrap_or_else(Timestamp::now);
        let lease = serde_json::from_slice(&response.bytes().await?).unwrap_or_default();
        let Some(time) = renew_time(lease) else {
            return Err(RenewalError::Other("its Node's Lease has never been renewed".into()));
        };
        Ok(Renewal { time, age: now.duration_since(time).unsigned_abs() })
    }
}

/// `cause` says why the probe itself gave no result.
fn probe_from_fallback(cause: &str, fallback: Fallback) -> Probe {
    match fallback {
        Ok(reason) => Probe::Closed(format!("{cause}; {reason}")),
        Err(reason) => Probe::Failed(format!("{cause}; {reason}")),
    }
}
