//! Reads a cluster for every command here: the state store, which they all need, and the live members.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::try_join_all;
use kops_cli::{Error, Exit, flags::ClusterFlags};
use kops_cluster::Connection;
use kops_etcd::{manifest::Layout, member, stored::Stored};
use kops_model::{
    Fault, FaultKind, GroupName, NodeName, Skipped, Snapshot, spec::Specs, version::split_image,
};
use kops_store::Store;
use serde_json::Value;

const ONE_EVENT: &str = "/api/v1/namespaces/kube-system/events?limit=1";

/// A cluster with a state store.
pub(crate) struct Sources {
    pub(crate) connection: Connection,
    pub(crate) store: Store,
    pub(crate) specs: Arc<Specs>,
}

/// One look at a cluster.
pub(crate) struct View {
    pub(crate) stored: Stored,
    pub(crate) snapshot: Snapshot,
    /// The live sources that failed. With any, no member can be said to serve.
    pub(crate) errors: Vec<Fault>,
    pub(crate) skipped: Vec<Skipped>,
    /// The etcd-manager pod of each group and etcd cluster.
    pub(crate) pods: BTreeMap<(GroupName, String), LivePod>,
}

/// What a member's mirror pod shows of the manifest that its node runs.
#[derive(Debug, Clone)]
pub(crate) struct LivePod {
    pub(crate) node: NodeName,
    pub(crate) layout: Layout,
    pub(crate) manager_image: String,
    /// The images that it has run or mounted.
    pub(crate) images: Vec<String>,
}

impl LivePod {
    /// An API server without the `ImageVolume` gate strips image volumes from the mirror pod, so they
    /// are told by the lack of init containers beside an image that has no etcd of its own.
    fn new(node: NodeName, pod: &Value, ran: bool) -> Self {
        let strings = |list: &str, pointer: &str| {
            let items = pod["spec"][list].as_array().into_iter().flatten();
            items.filter_map(|item| Some(item.pointer(pointer)?.as_str()?.to_owned())).collect::<Vec<_>>()
        };
        let manager_image = strings("containers", "/image").pop().unwrap_or_default();
        let (copied, mounted) = (strings("initContainers", "/image"), strings("volumes", "/image/reference"));
        let layout = match () {
            () if !copied.is_empty() => Layout::InitContainers,
            () if mounted.is_empty() && !split_image(&manager_image).0.ends_with("-slim") => Layout::Bundled,
            () => Layout::ImageVolumes,
        };
        Self {
            node,
            layout,
            manager_image,
            images: if ran { [copied, mounted].concat() } else { Vec::new() },
        }
    }
}

impl Sources {
    pub(crate) async fn open(flags: &ClusterFlags) -> Result<Self, Error> {
        let connection = Connection::new(flags.locate(false)?).with_alternative("`migrate -f` still rewrites a manifest, and `kubectl kops-validate --no-cloud` checks etcd's pods");
        let no_store = || {
            Error::new(
                Exit::Unknown,
                "etcd's manifests and backups are in the state store; set KOPS_STATE_STORE or pass --state",
            )
        };
        let store = connection.store().await?.ok_or_else(no_store)?.clone();
        let specs = connection.specs().await?;
        if specs.cluster.spec.etcd_clusters.is_empty() {
            return Err(Error::new(
                Exit::Unknown,
                format!("the spec of {} has no etcdClusters", specs.cluster.name),
            ));
        }
        Ok(Self { connection, store, specs })
    }

    pub(crate) async fn look(&self) -> Result<View, Fault> {
        let (stored, inspection) =
            futures::try_join!(self.store.etcd(&self.specs.cluster), self.connection.inspect())?;
        let (snapshot, mut errors) = (inspection.snapshot, inspection.errors);
        let pods = self.pods(&snapshot).await.map_err(|fault| errors.push(fault)).unwrap_or_default();
        let mut skipped = Vec::from_iter(member::closed_proxy_note(&snapshot));
        // An API server's own readiness may cover only the main cluster.
        if snapshot.kube.is_some() {
            match self.connection.client().await?.get_json(ONE_EVENT).await {
                Err(fault) if fault.kind == FaultKind::Denied => {
                    skipped.push(Skipped::new("etcd events", fault))
                }
                read => errors.extend(read.err()),
            }
        }
        Ok(View { skipped, stored, snapshot, errors, pods })
    }

    async fn pods(&self, snapshot: &Snapshot) -> Result<BTreeMap<(GroupName, String), LivePod>, Fault> {
        let mut wanted = Vec::new();
        for group in member::groups(snapshot) {
            for node in group
                .instances
                .iter()
                .filter(|instance| member::is_live(instance))
                .filter_map(|i| i.node.as_ref())
            {
                for etcd in member::clusters_of(snapshot, group) {
                    let pod = member::static_pod(
                        snapshot,
                        &node.name,
                        &format!("{}{etcd}", member::MANAGER_PREFIX),
                    );
                    wanted.extend(pod.map(|pod| ((group.name().clone(), etcd.to_owned()), &node.name, pod)));
                }
            }
        }
        let read = wanted.into_iter().map(async |(key, node, pod)| {
            let whole = self
                .connection
                .client()
                .await?
                .get_json(&format!("/api/v1/namespaces/kube-system/pods/{}", pod.name))
                .await?;
            Ok::<_, Fault>(whole.map(|whole| (key, LivePod::new(node.clone(), &whole, pod.ready))))
        });
        Ok(try_join_all(read).await?.into_iter().flatten().collect())
    }
}

impl View {
    /// The etcd-manager pods of `group`.
    pub(crate) fn pods_of(&self, group: &GroupName) -> impl Iterator<Item = &LivePod> {
        self.pods.iter().filter(move |((name, _), _)| name == group).map(|(_, pod)| pod)
    }

    /// Why the member in `group` does not serve: `Some(None)` if it does, and `None` if that is unknown.
    pub(crate) fn why_down(&self, group: &GroupName) -> Option<Option<String>> {
        let down = match self.snapshot.group(group) {
            Some(group) => member::why_group_down(&self.snapshot, group),
            None => Some(member::Down::NoInstance),
        };
        match down {
            Some(member::Down::NoInstance) if self.snapshot.cloud_seen => {
                Some(down.map(|down| down.to_string()))
            }
            _ if self.snapshot.kube.is_none() => None,
            None if !self.errors.is_empty() => None,
            down => Some(down.map(|down| down.to_string())),
        }
    }
}
