//! Writes, and the Lease. Each is exactly one request: only the caller knows whether to repeat it.

use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use kops_model::{
    Fault, NodeName,
    lease::{self, Lease},
    marks::NodePatch,
    node::Node,
};
use serde::Deserialize;
use serde_json::json;

use crate::{Client, failure::unless_deleted, wire::Meta};

const EVENT_LIMIT: Duration = Duration::from_secs(3);
const LEASE_LIMIT: Duration = Duration::from_secs(5);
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
        Ok(unless_deleted(self.fetch::<WireLease>(&call).await)?.map(Into::into))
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
