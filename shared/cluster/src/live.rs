//! The real cluster behind the traits that a roll acts through.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use kops_cloud::Aws;
use kops_etcd::{restore::QueuedRestore, stored::Stored};
use kops_kube::{Client, Mirror};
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

use crate::{Connection, rights::Rights};

/// A cluster that is open for a roll.
pub struct Live {
    /// Its stored specs.
    pub specs: Arc<Specs>,
    store: Option<Store>,
    aws: Aws,
    /// Absent with `--cloudonly`.
    client: Option<Client>,
    /// Started on first use, since a plan with nothing to do needs no pods.
    mirror: OnceLock<Mirror>,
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
        Ok(Live { specs, store, aws, client, mirror: OnceLock::new(), rights: Rights::default() })
    }
}

impl Live {
    fn as_given<T>(&self, _request: &'static str, result: Result<T, Fault>) -> Result<T, Fault> {
        result
    }

    fn doubting<T>(&self, request: &'static str, result: Result<T, Fault>) -> Result<T, Fault> {
        self.rights.judge(request, result)
    }

    fn client(&self) -> Result<&Client, Fault> {
        self.client
            .as_ref()
            .ok_or_else(|| Fault::new(FaultKind::Rejected, "reach Kubernetes", "--cloudonly leaves it alone"))
    }
}

/// Implements each method by calling the one of the same name on `$target`, and passing its result through `$judge`.
macro_rules! forward {
    ($this:ident => $target:expr, $judge:ident; $(fn $name:ident($($argument:ident: $kind:ty),*) -> $value:ty;)*) => {$(
        async fn $name(&self, $($argument: $kind),*) -> Result<$value, Fault> {
            let $this = self;
            $this.$judge(stringify!($name), $target.$name($($argument),*).await)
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

    forward! { live => live.aws, as_given;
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
        self.doubting("view", self.mirror.get_or_init(|| Mirror::start(client.clone())).view().await)
    }

    async fn changed(&self) {
        match self.mirror.get() {
            Some(mirror) => mirror.changed().await,
            None => std::future::pending().await,
        }
    }

    fn resync(&self) {
        self.mirror.get().into_iter().for_each(Mirror::resync);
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
            ["evict", "patch_node", "node", "pods_on"]
                .into_iter()
                .for_each(|request| self.rights.grant(request));
        }
        Ok(allowed)
    }

    forward! { live => live.client()?, doubting;
        fn nodes() -> Vec<Arc<Node>>;
        fn node(name: &NodeName) -> Option<Node>;
        fn pods_on(name: &NodeName) -> Vec<Arc<Pod>>;
        fn control_plane_pods() -> Vec<Arc<Pod>>;
        fn heartbeat(name: &NodeName) -> Option<String>;
        fn patch_node(name: &NodeName, patch: &NodePatch) -> ();
        fn evict(pod: &Pod) -> Eviction;
        fn would_evict(pod: &Pod) -> Eviction;
        fn record_event(node: &Node, reason: &str, message: &str, warning: bool) -> ();
    }
}

impl Leases for Live {
    forward! { live => live.client()?, doubting;
        fn lease() -> Option<Lease>;
        fn put_lease(lease: &Lease) -> Lease;
    }
}
