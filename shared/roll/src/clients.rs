//! How a roll reaches the cluster. A live cluster implements these traits, and so does the simulator.
//!
//! A write is one request with no retry. After a failure the roll reads the cluster and decides again, so
//! no write is repeated on the strength of an old reading. Every method must return within a deadline.

#![allow(async_fn_in_trait, reason = "a roll runs on one task, so its futures need not be Send")]

use std::{collections::BTreeMap, sync::Arc};

use kops_etcd::{control_files::LostControlFiles, restore::QueuedRestore, stored::Stored, survey::Survey};
use kops_model::{
    Fault, FaultKind, GroupName, KubeView, NodeName, Probe,
    lease::{AnnotatedLease, Lease},
    marks::NodePatch,
    node::Node,
    pod::{Eviction, Pod},
    scheduling::{BoundVolume, Scheduling},
    snapshot::Snapshot,
    spec::{GroupDetails, UnappliedEdits},
};
use kops_provider::{LoadBalancers, Provider, Surges, async_trait};

/// The cloud, the state store and Kubernetes of one cluster.
pub struct Clients<'a, K> {
    pub(crate) cloud: &'a dyn Provider,
    pub(crate) store: &'a dyn StateStore,
    pub(crate) kube: &'a K,
}

impl<K> Clone for Clients<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Clients<'_, K> {}

impl<'a, K> Clients<'a, K> {
    /// With `--cloudonly`, `kube` is never called.
    pub fn new(cloud: &'a dyn Provider, store: &'a dyn StateStore, kube: &'a K) -> Self {
        Self { cloud, store, kube }
    }

    pub(crate) fn surges(&self) -> Result<&'a dyn Surges, Fault> {
        self.cloud.surges().ok_or_else(|| kops_provider::unsupported("launch a replacement first"))
    }

    pub(crate) fn load_balancers(&self) -> Result<&'a dyn LoadBalancers, Fault> {
        self.cloud.load_balancers().ok_or_else(|| kops_provider::unsupported("reach the load balancers"))
    }
}

/// What a plan reads from the state store, besides the specs.
#[async_trait(?Send)]
pub trait StateStore {
    /// etcd's manifests and backups. `None` if there is no state store.
    async fn etcd(&self) -> Result<Option<Stored>, Fault>;
    /// The restores that etcd-manager would carry out once it has elected a leader.
    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault>;
    /// The control files that etcd's backup stores have lost. By default none are looked for.
    async fn lost_control_files(&self) -> Result<Vec<LostControlFiles>, Fault> {
        Ok(Vec::new())
    }
    /// Further fields of the groups' specs. Nothing is assumed of a group that is left out.
    fn group_details(&self) -> BTreeMap<GroupName, GroupDetails> {
        BTreeMap::new()
    }
    /// The edits of the Cluster that have not been applied. By default none are looked for.
    async fn unapplied_edits(&self) -> Result<Option<UnappliedEdits>, Fault> {
        Ok(None)
    }
}

/// The Kubernetes API. Only [`Cluster::view`] and [`Cluster::scheduling`] may be stale.
pub trait Cluster {
    /// All Nodes, pods and budgets, from the watch cache. Good for waiting, but not for starting a disruption.
    async fn view(&self) -> Result<KubeView, Fault>;
    /// What each pod needs and each Node offers, from the watch cache. With `None`, the default, a plan
    /// does not look at where pods can go.
    async fn scheduling(&self) -> Result<Option<Scheduling>, Fault> {
        Ok(None)
    }
    /// Lists the PersistentVolumes that are bound to a claim. With `None`, the default, a plan does not look
    /// at volumes.
    async fn bound_volumes(&self) -> Result<Option<Vec<BoundVolume>>, Fault> {
        Ok(None)
    }
    /// Resolves once the cache differs from the last view. This is the only method without a deadline.
    async fn changed(&self);
    /// Tells the cache that it has fallen behind.
    fn resync(&self);
    /// Lists all Nodes.
    async fn nodes(&self) -> Result<Vec<Arc<Node>>, Fault>;
    /// Gets one Node, if it exists.
    async fn node(&self, name: &NodeName) -> Result<Option<Node>, Fault>;
    /// Lists the pods that are bound to a Node.
    async fn pods_on(&self, name: &NodeName) -> Result<Vec<Arc<Pod>>, Fault>;
    /// Lists the static pods of the control plane.
    async fn control_plane_pods(&self) -> Result<Vec<Arc<Pod>>, Fault>;
    /// Asks one API server whether it is ready.
    async fn probe(&self, node: &NodeName, pod: &str) -> Probe;
    /// Finds out whether etcd stores writes, and with `ask_members` what each member says. By default
    /// nothing is asked.
    async fn survey_etcd(&self, _snapshot: &Snapshot, _ask_members: bool) -> Survey {
        Survey::default()
    }
    /// When a Node last renewed its Lease.
    async fn heartbeat(&self, name: &NodeName) -> Result<Option<String>, Fault>;
    /// Whether an access review says that we have a right.
    async fn allowed(&self, right: Right) -> Result<bool, Fault>;
    /// Changes a Node, or fails with a conflict if it has changed since the patch was made.
    async fn patch_node(&self, name: &NodeName, patch: &NodePatch) -> Result<(), Fault>;
    /// Deletes `node`, but not a later Node with the same name. One that is already gone is no error.
    async fn delete_node(&self, node: &Node) -> Result<(), Fault> {
        Err(not_offered(format!("delete Node {}", node.name)))
    }
    /// Asks for a pod's eviction.
    async fn evict(&self, pod: &Pod) -> Result<Eviction, Fault>;
    /// Makes a dry run of a pod's eviction.
    async fn would_evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        Err(not_offered(format!("try the eviction of pod {pod}")))
    }
    /// Records a Kubernetes Event on a Node.
    async fn record_event(
        &self,
        node: &Node,
        reason: &str,
        message: &str,
        warning: bool,
    ) -> Result<(), Fault>;
}

pub(crate) fn not_offered(step: impl Into<String>) -> Fault {
    Fault::new(FaultKind::Rejected, step, "this connection does not offer it")
}

/// A right in Kubernetes.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the fields are those of an access review")]
pub struct Right {
    pub verb: &'static str,
    pub group: &'static str,
    pub resource: &'static str,
    pub namespace: Option<&'static str>,
    pub name: Option<&'static str>,
}

/// The Lease that is the roll's lock.
pub trait Leases {
    /// Gets the Lease, if it exists.
    async fn lease(&self) -> Result<Option<Lease>, Fault>;
    /// Creates or replaces the Lease, or fails with a conflict.
    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault>;
    /// Like [`Leases::lease`], with the annotations by which a roll is steered. By default there are none.
    async fn annotated_lease(&self) -> Result<Option<AnnotatedLease>, Fault> {
        Ok(self.lease().await?.map(Into::into))
    }
    /// Like [`Leases::put_lease`], with those annotations. By default they are not stored.
    async fn put_annotated_lease(&self, new: &AnnotatedLease) -> Result<AnnotatedLease, Fault> {
        self.put_lease(&new.lease).await.map(Into::into)
    }
}
