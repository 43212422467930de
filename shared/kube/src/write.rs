//! Writes, and the Lease. Each is exactly one request: only the caller knows whether to repeat it.

use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use kops_model::{
    Fault, FaultKind, NodeName,
    lease::{self, Lease},
    marks::NodePatch,
    node::Node,
    pod::{Eviction, Pod},
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    Client,
    failure::{Failure, one_line, unless_absent},
    wire::Meta,
};

const EVENT_LIMIT: Duration = Duration::from_secs(3);
const LEASE_LIMIT: Duration = Duration::from_secs(5);
/// The API server repeats an eviction whose UID differs for this long before it says so.
const SERVER_RETRIES: Duration = Duration::from_secs(10);
const COMPONENT: &str = "kops-rolling-update";

#[derive(Deserialize)]
struct WireLease {
    metadata: Meta,
    #[serde(default)]
    spec: LeaseSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LeaseSpec {
    holder_identity: Option<String>,
    acquire_time: Option<Timestamp>,
    renew_time: Option<Timestamp>,
    lease_duration_seconds: u32,
}

impl From<WireLease> for Lease {
    fn from(WireLease { mut metadata, spec }: WireLease) -> Self {
        Self {
            record: metadata.annotations.remove(lease::RECORD),
            resource_version: metadata.resource_version,
            holder: spec.holder_identity.filter(|holder| !holder.is_empty()),
            acquired: spec.acquire_time,
            renewed: spec.renew_time,
            seconds: spec.lease_duration_seconds,
        }
    }
}

impl Client {
    /// Applies `patch`. Fails with a conflict if the Node has changed since it was made.
    pub async fn patch_node(&self, name: &NodeName, patch: &NodePatch) -> Result<(), Fault> {
        let call = self.call(format_args!("patch Node {name}"), format!("/api/v1/nodes/{name}"));
        Ok(self.send(&call.sending(Method::PATCH, patch.to_json())).await?)
    }

    /// Asks for the eviction of this very pod, never of a later one with its name.
    pub async fn evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        let (namespace, name) = (&pod.traits.namespace, &pod.name);
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction");
        let call = self.call(format_args!("evict pod {pod}"), path).sending(Method::POST, eviction);
        let call = call.within(self.patience().saturating_add(SERVER_RETRIES));
        self.send(&call).await.map_or_else(judge_eviction, |()| Ok(Eviction::Accepted))
    }

    /// Records an Event on `node`, where `kubectl describe` shows it.
    pub async fn record_event(
        &self,
        node: &Node,
        reason: &str,
        message: &str,
        warning: bool,
    ) -> Result<(), Fault> {
        let now = format!("{:.0}", Timestamp::now());
        let event = json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"generateName": format!("{}-", node.name)},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid},
            "type": if warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
            "source": {"component": COMPONENT}, "reportingComponent": COMPONENT,
            "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        let call = self
            .call(format_args!("record an Event on Node {}", node.name), "/api/v1/namespaces/default/events");
        Ok(self.send(&call.sending(Method::POST, event).within(EVENT_LIMIT)).await?)
    }

    /// The Lease, if it exists.
    pub async fn lease(&self) -> Result<Option<Lease>, Fault> {
        let call = self.call(lease_step("read"), format!("{}/{}", leases(), lease::NAME)).within(LEASE_LIMIT);
        Ok(unless_absent(self.fetch::<WireLease>(&call).await)?.map(Into::into))
    }

    /// Creates the Lease, or updates it if `new` has a version. Fails with a conflict if another was first.
    pub async fn put_lease(&self, new: &Lease) -> Result<Lease, Fault> {
        let micros = |time: Option<Timestamp>| time.map(|time| format!("{time:.6}"));
        let body = json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
            "metadata": {
                "namespace": lease::NAMESPACE, "name": lease::NAME, "resourceVersion": new.resource_version,
                "annotations": new.record.as_ref().map(|record| json!({lease::RECORD: record})),
            },
            "spec": {
                "holderIdentity": new.holder, "acquireTime": micros(new.acquired), "renewTime": micros(new.renewed),
                "leaseDurationSeconds": (new.seconds > 0).then_some(new.seconds),
            },
        });
        let call = if new.resource_version.is_empty() {
            self.call(lease_step("create"), leases()).sending(Method::POST, body)
        } else {
            self.call(lease_step("update"), format!("{}/{}", leases(), lease::NAME))
                .sending(Method::PUT, body)
        };
        Ok(self.fetch::<WireLease>(&call.within(LEASE_LIMIT)).await?.into())
    }
}

fn leases() -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", lease::NAMESPACE)
}

fn lease_step(verb: &str) -> String {
    format!("{verb} Lease {}/{}", lease::NAMESPACE, lease::NAME)
}

/// Tells apart the answers to an eviction that share a status code.
fn judge_eviction(Failure { fault, refusal }: Failure) -> Result<Eviction, Fault> {
    // What a proxy on the way says is no news of the pod.
    let Some(refusal) = refusal.filter(|refusal| refusal.kind == "Status") else { return Err(fault) };
    let says = |words: &str| refusal.message.contains(words);
    let budget = refusal.cause("DisruptionBudget");
    match refusal.code {
        404 => Ok(Eviction::Gone),
        409 if says("UID in") => Ok(Eviction::Gone),
        429 if budget.is_some() || says("disruption budget") => {
            Ok(Eviction::Refused(one_line(budget.unwrap_or(&refusal.message))))
        }
        403 if refusal.cause("NamespaceTerminating").is_some() || says("is being terminated") => {
            Err(Fault { kind: FaultKind::Transient, ..fault })
        }
        // The budget's status is in disorder, which its controller mends.
        403 if refusal.message.starts_with("poddisruptionbudget") => {
            Ok(Eviction::Refused(one_line(&refusal.message)))
        }
        500 if says("more than one PodDisruptionBudget") => Err(Fault { kind: FaultKind::Rejected, ..fault }),
        _ => Err(fault),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::failure::Refusal;

    fn judge(code: u16, body: &str) -> Result<Eviction, FaultKind> {
        judge_eviction(Failure::refused("evict", Refusal::new(code, body.as_bytes())))
            .map_err(|fault| fault.kind)
    }

    fn status(code: u16, message: &str, cause: &str) -> Result<Eviction, FaultKind> {
        let details = json!({"causes": [{"reason": cause, "message": "web needs 2"}]});
        judge(code, &json!({"kind": "Status", "message": message, "details": details}).to_string())
    }

    #[test]
    fn a_pod_is_gone_only_if_the_api_server_says_so() {
        assert_eq!(status(404, "not found", ""), Ok(Eviction::Gone));
        assert_eq!(status(409, "the UID in the precondition does not match", ""), Ok(Eviction::Gone));
        assert_eq!(status(409, "the object has been modified", ""), Err(FaultKind::Conflict));
        assert_eq!(judge(404, "no such route"), Err(FaultKind::NotFound));
    }

    #[test]
    fn refusals_that_share_a_code_are_told_apart() {
        assert_eq!(status(429, "", "DisruptionBudget"), Ok(Eviction::Refused("web needs 2".into())));
        assert_eq!(judge(429, "Too many requests"), Err(FaultKind::Transient));
        assert_eq!(status(403, "", "NamespaceTerminating"), Err(FaultKind::Transient));
        assert_eq!(status(403, "forbidden", ""), Err(FaultKind::Denied));
        assert_eq!(
            status(500, "This pod has more than one PodDisruptionBudget", ""),
            Err(FaultKind::Rejected)
        );
        assert_eq!(status(500, "etcd timed out", ""), Err(FaultKind::Transient));
    }
}
