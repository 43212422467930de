//! Reads of Nodes, pods, budgets and arbitrary paths. Each is retried after a transient fault.

use std::{net::IpAddr, sync::Arc};

use futures::future::BoxFuture;
use kops_model::{Fault, NodeName, budget::Budget, node::Node, pod::Pod, scheduling::BoundVolume};
use serde_json::Value;

use crate::{
    client::Client,
    error::none_if_404,
    list::ListMode,
    request::Request,
    wire::{Resource, WireBudget, WireNode, WirePod, WireVolume},
};

const CONTROL_PLANE_SELECTOR: &str = "k8s-app in (kube-apiserver,kube-controller-manager,kube-scheduler,\
    etcd-manager-main,etcd-manager-events,etcd-manager-cilium,etcd-manager-leases)";

/// A Node with the addresses in its status, which the model's [`Node`] leaves out.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct NodeWithAddresses {
    /// The rest of the Node.
    pub node: Arc<Node>,
    /// Its first valid `ExternalIP`.
    pub external_ip: Option<IpAddr>,
    /// Its first valid `InternalIP`.
    pub internal_ip: Option<IpAddr>,
}

impl Client {
    /// The whole object or list at `path`, or `None` after a 404.
    pub async fn get_json(&self, path: &str) -> Result<Option<Value>, Fault> {
        none_if_404(self.read_json(&self.get_request(format_args!("read {path}"), path)).await)
    }

    /// Streams the list at `path` through `keep`, and returns what that keeps. A 404 gives an empty list.
    pub async fn list_json<T>(&self, path: &str, keep: impl Fn(Value) -> Option<T>) -> Result<Vec<T>, Fault> {
        let request = self.get_request(format_args!("list {path}"), path);
        let list = none_if_404(self.list(&request, ListMode::Consistent, keep).await)?;
        Ok(list.map(|list| list.items).unwrap_or_default())
    }

    /// The same as [`Self::list_json`], for a list that the API must serve: a 404 is a fault.
    pub async fn list_served_json<T>(
        &self,
        path: &str,
        keep: impl Fn(Value) -> Option<T>,
    ) -> Result<Vec<T>, Fault> {
        let request = self.get_request(format_args!("list {path}"), path);
        Ok(self.list(&request, ListMode::Consistent, keep).await?.items)
    }

    /// The sample lines of the metric `name`, from whichever API server answers. The rest of the page,
    /// which runs to megabytes, is dropped as it arrives.
    pub async fn metric(&self, name: &str) -> Result<Vec<String>, Fault> {
        let request = self.get_request("read /metrics", "/metrics").accept("text/plain");
        let prefix = format!("{name}{{");
        let read = || async {
            let mut samples = Vec::new();
            let on_line = |line: &[u8]| {
                if line.starts_with(prefix.as_bytes()) {
                    samples.push(String::from_utf8_lossy(line.trim_ascii_end()).into_owned());
                }
                Ok(())
            };
            self.send(&request).await?.for_each_line(on_line).await?;
            Ok(samples)
        };
        Ok(self.retry_read(read).await?)
    }

    /// Every Node, read consistently.
    pub async fn nodes(&self) -> Result<Vec<Arc<Node>>, Fault> {
        self.list_nodes(self.list_request::<WireNode>()).await
    }

    /// Every Node with its addresses, read consistently.
    pub async fn nodes_with_addresses(&self) -> Result<Vec<NodeWithAddresses>, Fault> {
        let request = self.get_request(format_args!("list {}", WireNode::PATH), WireNode::PATH);
        let convert = |node: WireNode| {
            let (external_ip, internal_ip) = (node.ip("ExternalIP"), node.ip("InternalIP"));
            Some(NodeWithAddresses { node: node.into_model(self.interner()), external_ip, internal_ip })
        };
        Ok(self.list(&request, ListMode::Consistent, convert).await?.items)
    }

    /// One Node, read consistently. The request is a list, since kOps' role may not `get` a Node.
    pub async fn node(&self, name: &NodeName) -> Result<Option<Node>, Fault> {
        let request = self.get_request(format_args!("read Node {name}"), WireNode::PATH);
        let nodes = self.list_nodes(request.query("fieldSelector", &format!("metadata.name={name}"))).await?;
        Ok(nodes.into_iter().find(|node| node.name == *name).map(Arc::unwrap_or_clone))
    }

    /// The pods bound to `node`, read consistently.
    pub async fn pods_on(&self, node: &NodeName) -> Result<Vec<Arc<Pod>>, Fault> {
        let request = self
            .get_request(format_args!("list the pods on {node}"), WirePod::PATH)
            .query("fieldSelector", &format!("spec.nodeName={node}"));
        self.list_pods(request, ListMode::Consistent, &|_| true).await
    }

    /// Every pod, read consistently.
    pub async fn all_pods(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.list_pods(self.list_request::<WirePod>(), ListMode::Consistent, &|_| true).await
    }

    /// The pods of the API servers, controller managers, schedulers and etcd, read consistently.
    pub async fn control_plane_pods(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        let request = self
            .get_request("list the control plane's pods", "/api/v1/namespaces/kube-system/pods")
            .query("labelSelector", CONTROL_PLANE_SELECTOR);
        self.list_pods(request, ListMode::Consistent, &|_| true).await
    }

    /// Every disruption budget, read consistently.
    pub async fn budgets(&self) -> Result<Vec<Arc<Budget>>, Fault> {
        let convert = |budget: WireBudget| Some(budget.into_model(self.interner()));
        Ok(self.list(&self.list_request::<WireBudget>(), ListMode::Consistent, convert).await?.items)
    }

    /// Every PersistentVolume that is bound to a claim, read consistently.
    pub async fn bound_volumes(&self) -> Result<Vec<BoundVolume>, Fault> {
        self.list_volumes().await
    }

    fn list_volumes(&self) -> BoxFuture<'_, Result<Vec<BoundVolume>, Fault>> {
        Box::pin(async move {
            let request = self.get_request("list PersistentVolumes", "/api/v1/persistentvolumes");
            Ok(self.list(&request, ListMode::Consistent, WireVolume::into_bound).await?.items)
        })
    }

    fn list_nodes(&self, request: Request) -> BoxFuture<'_, Result<Vec<Arc<Node>>, Fault>> {
        Box::pin(async move {
            let convert = |node: WireNode| Some(node.into_model(self.interner()));
            Ok(self.list(&request, ListMode::Consistent, convert).await?.items)
        })
    }
}
