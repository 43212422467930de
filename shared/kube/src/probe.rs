//! Asks one API server whether it is ready, and decides what may stand in where it cannot be asked.
//!
//! The question goes through the pod proxy to the health check sidecar of that server's pod. Some users
//! may not use the proxy, and some clouds close the sidecar's port between control-plane nodes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use kops_model::{NodeName, Probe, duration};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use crate::{Client, failure::Failure};

/// The port of the sidecar that passes health checks to its own API server.
const HEALTH_PORT: u16 = 3990;
const LIMIT: Duration = Duration::from_secs(5);
/// The limit for a port that has stayed silent before.
const SHORT_LIMIT: Duration = Duration::from_millis(400);
/// A silent port gets the whole limit again after this long, in case it is only slow.
const SILENCE_LASTS: Duration = Duration::from_mins(2);
/// A kubelet renews its Lease every 10 s, so this allows one missed renewal.
const FRESH_LEASE: Duration = Duration::from_secs(25);

/// What earlier probes have shown. Clones share it.
#[derive(Clone, Default)]
pub struct ProbeHistory(Arc<Mutex<History>>);

#[derive(Default)]
struct History {
    /// Whether any probe has got past the API server's authorizer.
    was_allowed: bool,
    nodes: BTreeMap<NodeName, NodeHistory>,
}

#[derive(Default, Clone, Copy)]
struct NodeHistory {
    /// Whether its sidecar has ever answered.
    has_answered: bool,
    /// When it last stayed silent for the whole limit.
    silent_at: Option<Instant>,
    /// Whether its port has ever seemed closed. That decides only how long a probe waits.
    seemed_closed: bool,
    /// The renewal that its Lease showed when it was first not reached after its last answer.
    renewal_when_lost: Option<Timestamp>,
    /// Whether it has renewed its Lease since then, which shows that it had not died.
    outlived_loss: bool,
}

impl ProbeHistory {
    fn with<T>(&self, node: &NodeName, edit: impl FnOnce(&mut bool, &mut NodeHistory) -> T) -> T {
        let history = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        edit(&mut history.was_allowed, history.nodes.entry(node.clone()).or_default())
    }
}

/// What became of one request to the sidecar. Each but the first holds the cause.
enum Outcome {
    Ready,
    NotReady(String),
    /// We lack the right to use the pod proxy.
    Denied(String),
    /// The pod proxy does not serve this pod or this path.
    NotServed(String),
    /// The pod proxy could not connect to the port.
    NotReached(String),
    /// Nothing came back in time.
    Silent(String),
    /// Our credentials were refused.
    Unauthorized(String),
    /// The API server that should have passed the question on failed.
    NotPassedOn(String),
}

impl Outcome {
    fn of(Failure { fault, refusal }: Failure) -> Self {
        let Some(refusal) = refusal else { return Self::NotPassedOn(fault.cause) };
        let lines = refusal.message.lines();
        let failing: Vec<_> = lines.filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
        if !failing.is_empty() {
            return Self::NotReady(format!("failing checks: {}", failing.join(", ")));
        }
        match refusal.code {
            401 => Self::Unauthorized(fault.cause),
            403 => Self::Denied(fault.cause),
            400 | 404 => Self::NotServed(fault.cause),
            // The API server has no status or reason of its own for a proxy that cannot connect.
            503 if refusal.message.contains("trying to reach service") => Self::NotReached(fault.cause),
            500.. if !refusal.is_from_api_server() => Self::NotReady(fault.cause),
            _ => Self::NotPassedOn(fault.cause),
        }
    }
}

/// The last renewal of a Node's Lease.
struct Renewal {
    at: Timestamp,
    /// By the API server's clock, since ours may be wrong.
    age: Duration,
}

/// Why the last renewal is not known.
enum NoRenewal {
    /// We lack the right to read the Lease.
    Denied(String),
    Unknown(String),
}

impl Renewal {
    fn require_fresh(&self) -> Result<(), String> {
        if self.age > FRESH_LEASE {
            return Err(format!("its Node's Lease was last renewed {} ago", duration::show(self.age)));
        }
        Ok(())
    }
}

impl Client {
    /// The same client, judging its probes by what `history` holds and adding to that.
    pub fn with_probe_history(mut self, history: ProbeHistory) -> Self {
        self.1 = history;
        self
    }

    /// Asks the API server on `node`, whose pod is `pod_name`, whether it is ready. The answer is
    /// [`Probe::Closed`] if it cannot be asked and its pod's readiness may stand in.
    pub async fn probe(&self, node: &NodeName, pod_name: &str) -> Probe {
        let past = self.1.with(node, |_, past| *past);
        let was_silent = past.silent_at.is_some_and(|at| at.elapsed() < SILENCE_LASTS);
        let outcome = self.ask_sidecar(node, pod_name, if was_silent { SHORT_LIMIT } else { LIMIT }).await;
        let was_allowed = self.1.with(node, |was_allowed, past| {
            match outcome {
                Outcome::Ready | Outcome::NotReady(_) => {
                    (*was_allowed, past.has_answered) = (true, true);
                    // Having outlived one loss says nothing about the next.
                    (past.renewal_when_lost, past.outlived_loss) = (None, false);
                    // The server that is asked may reach its own port and no other, so one quick pass does
                    // not show that the port is open. A server that is not ready must be heard out.
                    if matches!(outcome, Outcome::NotReady(_)) || !past.seemed_closed {
                        past.silent_at = None;
                    }
                }
                Outcome::NotReached(_) => *was_allowed = true,
                Outcome::Silent(_) if !was_silent => past.silent_at = Some(Instant::now()),
                _ => {}
            }
            *was_allowed
        });
        let (cause, stand_in) = match outcome {
            Outcome::Ready => return Probe::Passed,
            Outcome::NotReady(cause) | Outcome::Unauthorized(cause) => return Probe::Failed(cause),
            Outcome::NotPassedOn(cause) => match self.stand_in_for_closed_port(node, pod_name).await {
                Ok(ground) => (cause, Ok(ground)),
                Err(_) => return Probe::Failed(cause),
            },
            // An API server that has just started denies everything until its caches have filled.
            Outcome::Denied(cause) if was_allowed => {
                return Probe::Failed(format!("the probe was allowed before, and now gives: {cause}"));
            }
            Outcome::NotServed(cause) if past.has_answered => {
                return Probe::Failed(format!("the probe was answered before, and now gives: {cause}"));
            }
            Outcome::Denied(cause) | Outcome::NotServed(cause) => {
                (cause, self.stand_in_without_proxy(node, pod_name).await)
            }
            Outcome::NotReached(cause) | Outcome::Silent(cause) => (
                format!("port {HEALTH_PORT} of {node} was not reached: {cause}"),
                self.stand_in_for_closed_port(node, pod_name).await,
            ),
        };
        match stand_in {
            Ok(ground) => Probe::Closed(format!("{cause}; {ground}")),
            Err(objection) => Probe::Failed(format!("{cause}; {objection}")),
        }
    }

    async fn ask_sidecar(&self, node: &NodeName, pod_name: &str, limit: Duration) -> Outcome {
        let path = format!("/api/v1/namespaces/kube-system/pods/{pod_name}:{HEALTH_PORT}/proxy/readyz");
        // The limit is kept here, since a request that runs into its own gives up the pool of connections.
        let call = self.call(format_args!("probe the API server on {node}"), path).within(2 * limit);
        let ask = async {
            let answer = self.open(&call).await?;
            if answer.status != http::StatusCode::OK {
                return Ok(Outcome::NotReady(format!("HTTP {}", answer.status)));
            }
            answer.whole().await.map(|_| Outcome::Ready)
        };
        match timeout(limit, ask).await {
            Ok(answer) => answer.unwrap_or_else(Outcome::of),
            Err(_) => Outcome::Silent(format!("no answer in {limit:?}")),
        }
    }

    /// Without the proxy we have only kOps' own rights, which must be enough. So a Ready pod stands in, as
    /// it does for kOps, but if we may read the Lease, that must show that the pod's status is current.
    async fn stand_in_without_proxy(&self, node: &NodeName, pod_name: &str) -> Result<&'static str, String> {
        let (has_probe, renewal) = futures::join!(self.ready_pod_has_probe(pod_name), self.renewal(node));
        match renewal {
            Ok(renewal) => renewal.require_fresh()?,
            Err(NoRenewal::Denied(_)) => {}
            Err(NoRenewal::Unknown(why)) => return Err(why),
        }
        if has_probe? {
            return Ok("the API server's pod has a readiness probe that covers etcd");
        }
        Ok("the API server's pod has no readiness probe, so it shows only that the server runs")
    }

    /// A dead machine looks like a closed port, and its pods stay Ready for most of a minute. So the pod's
    /// readiness must cover etcd, and the kubelet that reports it must be alive.
    async fn stand_in_for_closed_port(
        &self,
        node: &NodeName,
        pod_name: &str,
    ) -> Result<&'static str, String> {
        let (has_probe, renewal) = futures::join!(self.ready_pod_has_probe(pod_name), self.renewal(node));
        if !has_probe? {
            return Err(format!(
                "its pod has no readiness probe, as before kOps 1.31, so open port {HEALTH_PORT} between the control-plane nodes"
            ));
        }
        let renewal = renewal.map_err(|(NoRenewal::Denied(why) | NoRenewal::Unknown(why))| why)?;
        renewal.require_fresh()?;
        // A server that has answered before has more likely died than had its port closed.
        let may_have_died = self.1.with(node, |_, past| {
            past.seemed_closed = true;
            past.outlived_loss |= *past.renewal_when_lost.get_or_insert(renewal.at) != renewal.at;
            past.has_answered && !past.outlived_loss
        });
        if may_have_died {
            return Err("it answered before, and its Node has not renewed its Lease since".into());
        }
        Ok("its API server's pod has kOps' readiness probe and its Node's Lease is fresh")
    }

    /// Whether the API server's pod has a readiness probe that covers etcd. Fails if it is not Ready.
    async fn ready_pod_has_probe(&self, pod_name: &str) -> Result<bool, String> {
        // It is a list, since kOps' role may not `get` a pod.
        let call = self.call(format_args!("read pod {pod_name}"), "/api/v1/namespaces/kube-system/pods");
        let call = call.with("fieldSelector", &format!("metadata.name={pod_name}")).within(LIMIT);
        let read = timeout(LIMIT, self.retrying(|| self.fetch::<Value>(&call))).await;
        let read = read.map_err(|_| format!("we could not {}: no answer in {LIMIT:?}", call.step))?;
        let list = read.map_err(|failure| format!("we {}", failure.fault))?;
        let each = |pointer: &str| list.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        if !each("/items/0/status/conditions").any(|it| it["type"] == "Ready" && it["status"] == "True") {
            return Err("its pod is not Ready".into());
        }
        // kOps asks `/healthz` from 1.31 on. Like `/readyz`, that reads from etcd.
        Ok(each("/items/0/spec/containers").any(|container| {
            let path = container["readinessProbe"]["httpGet"]["path"].as_str();
            container["name"] == "kube-apiserver" && matches!(path, Some("/healthz" | "/readyz"))
        }))
    }

    async fn renewal(&self, node: &NodeName) -> Result<Renewal, NoRenewal> {
        let call = self.node_lease(node).within(LIMIT);
        let unread = |failure: Failure| match failure.code() {
            Some(403) => NoRenewal::Denied(format!("we {}", failure.fault)),
            _ => NoRenewal::Unknown(format!("we {}", failure.fault)),
        };
        let answer = self.open(&call).await.map_err(unread)?;
        let now = answer.date.unwrap_or_else(Timestamp::now);
        let lease: Value = serde_json::from_slice(&answer.whole().await.map_err(unread)?).unwrap_or_default();
        let at = lease["spec"]["renewTime"].as_str().and_then(|time| time.parse().ok());
        let at = at.ok_or_else(|| NoRenewal::Unknown("its Node's Lease has never been renewed".into()))?;
        Ok(Renewal { at, age: now.duration_since(at).unsigned_abs() })
    }
}
