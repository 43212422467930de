//! Reads. Each is repeated after a transient fault, and fails with the last one.

use std::sync::Arc;

use http::Method;
use kops_model::{Fault, NodeName, budget::Budget, node::Node, pod::Pod};
use serde_json::{Value, json};

use crate::{
    Client,
    client::Call,
    failure::{unless_absent, unless_deleted},
    list::Reading,
    wire::{Resource, WireBudget, WireNode, WirePod},
};

const CONTROL_PLANE: &str = "k8s-app in (kube-apiserver,kube-controller-manager,kube-scheduler,\
    etcd-manager-main,etcd-manager-events,etcd-manager-cilium,etcd-manager-leases)";

impl Client {
    /// The request that lists every `R`.
    pub(crate) fn listing<R: Resource>(&self) -> Call {
        self.call(format_args!("list {}", R::PLURAL), R::PATH)
    }

    async fn all<R: Resource>(&self, call: Call) -> Result<Vec<Arc<R::Model>>, Fault> {
        Ok(self.list(&call, Reading::Consistent, |item: R| Some(item.into_model(self.interner()))).await?.0)
    }

    /// The object or list at `path`, whole, or `None` if the API has none there.
    pub async fn get_json(&self, path: &str) -> Result<Option<Value>, Fault> {
        let call = self.call(format_args!("read {path}"), path);
        unless_absent(self.retrying(|| self.fetch(&call)).await)
    }

    /// What `keep` makes of each item of the list at `path`. Nothing, if the API serves no such list.
    pub async fn list_json<T>(&self, path: &str, keep: impl Fn(Value) -> Option<T>) -> Result<Vec<T>, Fault> {
        let list = self.list(&self.call(format_args!("list {path}"), path), Reading::Consistent, keep).await;
        Ok(unless_absent(list)?.unwrap_or_default().0)
    }

    /// The same as [`Self::list_json`], for a list that the API must serve: a 404 is a fault.
    pub async fn list_served_json<T>(
        &self,
        path: &str,
        keep: impl Fn(Value) -> Option<T>,
    ) -> Result<Vec<T>, Fault> {
        Ok(self.list(&self.call(format_args!("list {path}"), path), Reading::Consistent, keep).await?.0)
    }

    /// The samples of the metric `name`, as the API server that answers prints them. The rest of the
    /// page, which runs to megabytes, is dropped as it arrives.
    pub async fn metric(&self, name: &str) -> Result<Vec<String>, Fault> {
        let call = Call { accept: "text/plain", ..self.call("read /metrics", "/metrics") };
        let prefix = format!("{name}{{");
        let read = || async {
            let mut samples = Vec::new();
            let take = |line: &[u8]| {
                if line.starts_with(prefix.as_bytes()) {
                    samples.push(String::from_utf8_lossy(line.trim_ascii_end()).into_owned());
                }
                Ok(())
            };
            self.open(&call).await?.each_line(take).await.map(|()| samples)
        };
        Ok(self.retrying(read).await?)
    }

    /// Every Node, read consistently.
    pub async fn nodes(&self) -> Result<Vec<Arc<Node>>, Fault> {
        self.all::<WireNode>(self.listing::<WireNode>()).await
    }

    /// One Node, read consistently. It is a list, since kOps' role may not `get` a Node.
    pub async fn node(&self, name: &NodeName) -> Result<Option<Node>, Fault> {
        let call = self.call(format_args!("read Node {name}"), WireNode::PATH);
        let nodes =
            self.all::<WireNode>(call.with("fieldSelector", &format!("metadata.name={name}"))).await?;
        Ok(nodes.into_iter().find(|node| node.name == *name).map(Arc::unwrap_or_clone))
    }

    /// The pods bound to `node`, read consistently.
    pub async fn pods_on(&self, node: &NodeName) -> Result<Vec<Arc<Pod>>, Fault> {
        let call = self.call(format_args!("list the pods on {node}"), WirePod::PATH);
        self.all::<WirePod>(call.with("fieldSelector", &format!("spec.nodeName={node}"))).await
    }

    /// Every pod, read consistently.
    pub async fn all_pods(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.all::<WirePod>(self.listing::<WirePod>()).await
    }

    /// The pods of the API servers, controller managers, schedulers and etcd, read consistently.
    pub async fn control_plane_pods(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        let call = self.call("list the control plane's pods", "/api/v1/namespaces/kube-system/pods");
        self.all::<WirePod>(call.with("labelSelector", CONTROL_PLANE)).await
    }

    /// Every disruption budget, read consistently.
    pub async fn budgets(&self) -> Result<Vec<Arc<Budget>>, Fault> {
        self.all::<WireBudget>(self.listing::<WireBudget>()).await
    }

    /// When `node` last renewed its Lease, if it has one.
    pub async fn heartbeat(&self, node: &NodeName) -> Result<Option<String>, Fault> {
        let call = self.node_lease(node);
        let lease = unless_deleted(self.retrying(|| self.fetch::<Value>(&call)).await)?;
        Ok(lease.and_then(|lease| lease["spec"]["renewTime"].as_str().map(Into::into)))
    }

    /// The request that reads the Lease of `node`.
    pub(crate) fn node_lease(&self, node: &NodeName) -> Call {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
        self.call(format_args!("read the Lease of Node {node}"), path)
    }

    /// Whether we may do `verb` to `resource`, which may name a subresource: `pods/eviction`.
    pub async fn allowed(
        &self,
        verb: &str,
        group: &str,
        resource: &str,
        namespace: Option<&str>,
        name: Option<&str>,
    ) -> Result<bool, Fault> {
        let step = format!("ask for the right to {verb} {resource}");
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": {
                "verb": verb, "group": group, "resource": resource, "subresource": subresource,
                "namespace": namespace, "name": name,
            }},
        });
        let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        let call = self.call(step, path).sending(Method::POST, review);
        Ok(self.retrying(|| self.fetch::<Value>(&call)).await?["status"]["allowed"] == true)
    }
}
