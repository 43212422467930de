//! The real cluster behind the traits that a roll acts through.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use kops_cloud::Cloud;
use kops_etcd::{control_files::LostControlFiles, restore::QueuedRestore, stored::Stored, survey::Survey};
use kops_kube::{Client, WatchCache};
use kops_model::{
    Fault, FaultKind, GroupName, KubeView, NodeName, Probe,
    cloud::Capabilities,
    lease::{AnnotatedLease, Lease},
    marks::NodePatch,
    node::Node,
    pod::{Eviction, Pod},
    scheduling::{BoundVolume, Scheduling},
    snapshot::Snapshot,
    spec::{GroupDetails, Specs, UnappliedEdits},
};
use kops_provider::{Provider, async_trait};
use kops_roll::{Clients, Cluster, Leases, PlanError, Right, StateStore};
use kops_store::{SpecFiles, Store};

use crate::{
    connection::Connection,
    etcd::{EtcdAccess, survey_through_api},
    rights::{KubeRequest, Rights},
};

/// A cluster that is open for a roll.
pub struct Live {
    /// What the state store has on the cluster and its groups.
    pub specs: Arc<Specs>,
    store: Option<Store>,
    spec_files: Option<SpecFiles>,
    provider: Arc<dyn Provider + Send + Sync>,
    /// The clients behind the provider, which only `compat` calls directly.
    pub(crate) cloud: Cloud,
    /// Absent with `--cloudonly`.
    client: Option<Client>,
    /// Started on first use, since a plan with nothing to do needs no pods.
    watch_cache: OnceLock<WatchCache>,
    is_preview: bool,
    rights: Rights,
}

impl Connection {
    /// Opens the store and the cloud, and unless `cloud_only` the API.
    pub async fn open_for_roll(&self, cloud_only: bool) -> Result<Live, PlanError> {
        let open_cloud = async {
            let (specs, store) = (self.specs().await?, self.store().await?.cloned());
            Ok::<_, Fault>((specs, store, self.cloud_clients().await?.clone()))
        };
        // An error of the store or the cloud comes first, since `--cloudonly` would not get past it either.
        let open_api = async { Ok(if cloud_only { None } else { Some(self.client().await.cloned()) }) };
        let ((specs, store, cloud), client) =
            futures::try_join!(open_cloud, open_api).map_err(PlanError::Cloud)?;
        Ok(Live {
            provider: cloud.provider(specs.clone()),
            client: client.transpose().map_err(PlanError::Kubernetes)?,
            specs,
            store,
            spec_files: self.spec_files.get().cloned(),
            cloud,
            watch_cache: OnceLock::new(),
            is_preview: false,
            rights: Rights::default(),
        })
    }
}

impl Live {
    /// For a plan that is only shown. It reads the pods much faster, and they may be a moment old.
    pub fn for_preview(self) -> Self {
        Self { is_preview: true, ..self }
    }

    /// How its cloud replaces machines.
    pub fn capabilities(&self) -> Capabilities {
        self.provider.capabilities()
    }

    /// What `kops_roll` plans and runs with.
    pub fn clients(&self) -> Clients<'_, Self> {
        Clients::new(&*self.provider, self, self)
    }

    fn client(&self) -> Result<&Client, Fault> {
        self.client
            .as_ref()
            .ok_or_else(|| Fault::new(FaultKind::Rejected, "reach Kubernetes", "--cloudonly leaves it alone"))
    }

    fn watch_cache(&self) -> Result<&WatchCache, Fault> {
        let client = self.client()?;
        let start = if self.is_preview { WatchCache::start_for_preview } else { WatchCache::start };
        Ok(self.watch_cache.get_or_init(|| start(client.clone())))
    }
}

#[async_trait(?Send)]
impl StateStore for Live {
    async fn etcd(&self) -> Result<Option<Stored>, Fault> {
        let Some(store) = &self.store else { return Ok(None) };
        store.etcd(&self.specs.cluster).await.map(Some)
    }

    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault> {
        let no_store = || Fault::new(FaultKind::NotFound, "look for them", "there is no state store");
        self.store.as_ref().ok_or_else(no_store)?.queued_restores(&self.specs.cluster).await
    }

    async fn lost_control_files(&self) -> Result<Vec<LostControlFiles>, Fault> {
        let Some(store) = &self.store else { return Ok(Vec::new()) };
        store.lost_control_files(&self.specs.cluster).await
    }

    fn group_details(&self) -> BTreeMap<GroupName, GroupDetails> {
        self.spec_files.as_ref().map(SpecFiles::group_details).unwrap_or_default()
    }

    async fn unapplied_edits(&self) -> Result<Option<UnappliedEdits>, Fault> {
        let (Some(store), Some(files)) = (&self.store, &self.spec_files) else { return Ok(None) };
        store.unapplied_edits(&self.specs.cluster, files).await
    }
}

impl Cluster for Live {
    async fn view(&self) -> Result<KubeView, Fault> {
        self.rights.check(KubeRequest::ReadWatchCache, self.watch_cache()?.view().await)
    }

    async fn scheduling(&self) -> Result<Option<Scheduling>, Fault> {
        self.watch_cache()?.scheduling().await.map(Some)
    }

    async fn bound_volumes(&self) -> Result<Option<Vec<BoundVolume>>, Fault> {
        self.client()?.bound_volumes().await.map(Some)
    }

    async fn changed(&self) {
        match self.watch_cache.get() {
            Some(cache) => cache.changed().await,
            None => std::future::pending().await,
        }
    }

    fn resync(&self) {
        if let Some(cache) = self.watch_cache.get() {
            cache.resync();
        }
    }

    async fn probe(&self, node: &NodeName, pod: &str) -> Probe {
        match self.client() {
            Ok(client) => client.probe(node, pod).await,
            Err(fault) => Probe::Failed(fault.cause),
        }
    }

    async fn survey_etcd(&self, snapshot: &Snapshot, ask_members: bool) -> Survey {
        let Some(client) = &self.client else { return Survey::default() };
        if !ask_members {
            return survey_through_api(client).await;
        }
        EtcdAccess::open(self.store.as_ref(), &self.specs.cluster).await.survey(client, snapshot).await
    }

    async fn allowed(&self, right: Right) -> Result<bool, Fault> {
        let allowed = self
            .client()?
            .allowed(right.verb, right.group, right.resource, right.namespace, right.name)
            .await?;
        if allowed && (right.verb, right.resource) == ("delete", "nodes") {
            self.rights.record_allowed(KubeRequest::DeleteNode);
        }
        if allowed && right.resource == "pods/eviction" {
            for request in KubeRequest::DRAIN {
                self.rights.record_allowed(request);
            }
        }
        Ok(allowed)
    }

    async fn nodes(&self) -> Result<Vec<Arc<Node>>, Fault> {
        self.rights.check(KubeRequest::ListNodes, self.client()?.nodes().await)
    }

    async fn node(&self, name: &NodeName) -> Result<Option<Node>, Fault> {
        self.rights.check(KubeRequest::GetNode, self.client()?.node(name).await)
    }

    async fn pods_on(&self, name: &NodeName) -> Result<Vec<Arc<Pod>>, Fault> {
        self.rights.check(KubeRequest::ListPodsOnNode, self.client()?.pods_on(name).await)
    }

    async fn control_plane_pods(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.rights.check(KubeRequest::ListControlPlanePods, self.client()?.control_plane_pods().await)
    }

    async fn heartbeat(&self, name: &NodeName) -> Result<Option<String>, Fault> {
        self.rights.check(KubeRequest::GetNodeLease, self.client()?.heartbeat(name).await)
    }

    async fn patch_node(&self, name: &NodeName, patch: &NodePatch) -> Result<(), Fault> {
        self.rights.check(KubeRequest::PatchNode, self.client()?.patch_node(name, patch).await)
    }

    async fn delete_node(&self, node: &Node) -> Result<(), Fault> {
        self.rights.check(KubeRequest::DeleteNode, self.client()?.delete_node(node).await)
    }

    async fn evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.rights.check(KubeRequest::Evict, self.client()?.evict(pod).await)
    }

    async fn would_evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.rights.check(KubeRequest::DryRunEvict, self.client()?.would_evict(pod).await)
    }

    async fn record_event(
        &self,
        node: &Node,
        reason: &str,
        message: &str,
        warning: bool,
    ) -> Result<(), Fault> {
        self.rights.check(
            KubeRequest::CreateEvent,
            self.client()?.record_event(node, reason, message, warning).await,
        )
    }
}

impl Leases for Live {
    async fn lease(&self) -> Result<Option<Lease>, Fault> {
        self.rights.check(KubeRequest::GetLease, self.client()?.lease().await)
    }

    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault> {
        self.rights.check(KubeRequest::PutLease, self.client()?.put_lease(lease).await)
    }

    async fn annotated_lease(&self) -> Result<Option<AnnotatedLease>, Fault> {
        self.rights.check(KubeRequest::GetLease, self.client()?.annotated_lease().await)
    }

    async fn put_annotated_lease(&self, new: &AnnotatedLease) -> Result<AnnotatedLease, Fault> {
        self.rights.check(KubeRequest::PutLease, self.client()?.put_annotated_lease(new).await)
    }
}
