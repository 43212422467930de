//! The real cluster behind the traits that a roll acts through.

#![allow(deprecated, reason = "the roll still reads the released snapshot")]

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use kops_cloud::Aws;
use kops_etcd::{restore::QueuedRestore, stored::Stored};
use kops_kube::{Client, WatchCache};
use kops_model::{
    Fault, FaultKind, InstanceId, KubeView, NodeName, Probe,
    fleet::{Balancer, Fleet, Target},
    lease::Lease,
    marks::NodePatch,
    node::Node,
    pod::{Eviction, Pod},
    spec::Specs,
};
use kops_roll::{
    SurveyError,
    world::{Cloud, Cluster, Leases, Right},
};
use kops_store::Store;

use crate::{
    Connection,
    rights::{KubeRequest, Rights},
};

/// A cluster that is open for a roll.
pub struct Live {
    /// Its stored specs.
    pub specs: Arc<Specs>,
    store: Option<Store>,
    aws: Aws,
    /// Absent with `--cloudonly`.
    client: Option<Client>,
    /// Started on first use, since a plan with nothing to do needs no pods.
    watch_cache: OnceLock<WatchCache>,
    rights: Rights,
}

impl Connection {
    /// Opens the store and the cloud, and unless `cloud_only` the API.
    pub async fn open(&self, cloud_only: bool) -> Result<Live, SurveyError> {
        let cloud = async {
            Ok::<_, Fault>((self.specs().await?, self.store().await?.cloned(), self.aws().await?.clone()))
        };
        let client = async { Ok(if cloud_only { None } else { Some(self.client().await.cloned()) }) };
        let ((specs, store, aws), client) = futures::try_join!(cloud, client).map_err(SurveyError::Cloud)?;
        let client = client.transpose().map_err(SurveyError::Kubernetes)?;
        Ok(Live { specs, store, aws, client, watch_cache: OnceLock::new(), rights: Rights::default() })
    }
}

impl Live {
    fn client(&self) -> Result<&Client, Fault> {
        self.client
            .as_ref()
            .ok_or_else(|| Fault::new(FaultKind::Rejected, "reach Kubernetes", "--cloudonly leaves it alone"))
    }
}

/// Implements each method by calling the one of the same name on `$target`.
macro_rules! forward {
    ($this:ident => $target:expr; $(fn $name:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        async fn $name(&self, $($argument: $kind),*) -> Result<$value, Fault> {
            let $this = self;
            $target.$name($($argument),*).await
        }
    )*};
}

impl Cloud for Live {
    async fn fleet(&self) -> Result<Fleet, Fault> {
        self.aws.fleet_reusing_templates().await
    }

    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault> {
        let no_store = || Fault::new(FaultKind::NotFound, "look for them", "there is no state store");
        self.store.as_ref().ok_or_else(no_store)?.queued_restores(&self.specs.cluster).await
    }

    async fn stored_etcd(&self) -> Result<Option<Stored>, Fault> {
        let Some(store) = &self.store else { return Ok(None) };
        store.etcd(&self.specs.cluster).await.map(Some)
    }

    forward! { live => live.aws;
        fn fleet_watching(pools: &BTreeSet<String>) -> Fleet;
        fn is_protected_from_termination(id: &InstanceId) -> bool;
        fn register_targets(balancer: &Balancer, targets: &[Target]) -> ();
        fn targets(balancer: &Balancer) -> Vec<Target>;
        fn etcd_volume_holders() -> BTreeSet<InstanceId>;
        fn launch_error(pool: &str) -> Option<String>;
        fn active_refresh(pool: &str) -> Option<String>;
        fn console_tail(id: &InstanceId) -> String;
        fn may_terminate(id: &InstanceId) -> ();
        fn may_tag(id: &InstanceId) -> ();
        fn tag_detached(id: &InstanceId, pool: &str) -> ();
        fn untag_detached(id: &InstanceId) -> ();
        fn detach(pool: &str, id: &InstanceId) -> ();
        fn terminate(id: &InstanceId) -> ();
        fn terminate_in_pool(id: &InstanceId) -> ();
        fn deregister(balancer: &Balancer, targets: &[Target]) -> ();
        fn register(balancer: &Balancer, id: &InstanceId) -> ();
    }
}

impl Cluster for Live {
    async fn view(&self) -> Result<KubeView, Fault> {
        let client = self.client()?;
        let cache = self.watch_cache.get_or_init(|| WatchCache::start(client.clone()));
        self.rights.check(KubeRequest::ReadWatchCache, cache.view().await)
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

    async fn allowed(&self, right: Right) -> Result<bool, Fault> {
        let allowed = self
            .client()?
            .allowed(right.verb, right.group, right.resource, right.namespace, right.name)
            .await?;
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
}
