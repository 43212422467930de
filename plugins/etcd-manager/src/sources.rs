//! Connects to a cluster and its state store, and reads both. Every command here needs the store.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::try_join_all;
use kops_cli::{Error, Exit, flags::ClusterFlags};
use kops_cluster::{ClusterReading, Connection};
use kops_etcd::member_health;
use kops_model::{
    Fault, FaultKind, Skipped,
    snapshot::Snapshot,
    spec::{EtcdCluster, Specs},
};
use kops_store::{NewestBackup, Store};

use crate::reading::{LivePod, LivePods, Reading};

const ONE_EVENT: &str = "/api/v1/namespaces/kube-system/events?limit=1";

/// A cluster with a state store.
pub(crate) struct Sources {
    pub(crate) connection: Connection,
    pub(crate) store: Store,
    pub(crate) specs: Arc<Specs>,
}

/// A reading, with the details that only `status` shows.
pub(crate) struct FullReading {
    pub(crate) reading: Reading,
    pub(crate) cluster: ClusterReading,
    pub(crate) newest_backups: BTreeMap<String, NewestBackup>,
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

    /// The etcd cluster that `--etcd` names, or all of them. `main` is the first.
    pub(crate) fn etcd_clusters(&self, name: Option<&str>) -> Result<Vec<&EtcdCluster>, Error> {
        let all = &self.specs.cluster.spec.etcd_clusters;
        let mut chosen: Vec<_> =
            all.iter().filter(|etcd| name.is_none_or(|name| etcd.name == name)).collect();
        chosen.sort_by_key(|etcd| (etcd.name != "main", &etcd.name));
        if chosen.is_empty() {
            let names: Vec<_> = all.iter().map(|etcd| etcd.name.as_str()).collect();
            let message =
                format!("there is no etcd cluster {:?}, only {}", name.unwrap_or_default(), names.join(", "));
            return Err(Error::new(Exit::Unknown, message));
        }
        Ok(chosen)
    }

    pub(crate) async fn read(&self) -> Result<Reading, Fault> {
        Ok(self.read_in_full().await?.reading)
    }

    pub(crate) async fn read_in_full(&self) -> Result<FullReading, Fault> {
        let cluster = &self.specs.cluster;
        let read_newest = cluster.spec.etcd_clusters.iter().map(async |etcd| {
            Ok::<_, Fault>((etcd.name.clone(), self.store.newest_backup(cluster, etcd).await?))
        });
        let (mut stored, newest, inspection) =
            futures::try_join!(self.store.etcd(cluster), try_join_all(read_newest), self.connection.read())?;
        for (etcd, newest) in &newest {
            stored.backups.entry(etcd.clone()).or_default().newest = newest.sound.clone();
        }
        let (snapshot, mut errors) = (inspection.snapshot.clone(), inspection.errors.clone());
        let pods = self.read_pods(&snapshot).await.unwrap_or_else(|fault| {
            errors.push(fault);
            LivePods::new()
        });
        let mut skipped = Vec::from_iter(member_health::closed_proxy_note(&snapshot));
        // An API server's `/readyz` may cover only the main etcd cluster. Reading an Event tests `events`.
        if snapshot.kube.is_some() {
            match self.connection.client().await?.get_json(ONE_EVENT).await {
                Ok(_) => {}
                Err(fault) if fault.kind == FaultKind::Denied => {
                    skipped.push(Skipped::new("etcd events", fault))
                }
                Err(fault) => errors.push(fault),
            }
        }
        let reading = Reading { skipped, stored, snapshot, errors, pods };
        Ok(FullReading { reading, cluster: inspection, newest_backups: newest.into_iter().collect() })
    }

    /// Reads each etcd-manager pod in full, since a snapshot has neither init containers nor volumes.
    async fn read_pods(&self, snapshot: &Snapshot) -> Result<LivePods, Fault> {
        let mut wanted = Vec::new();
        for group in member_health::groups(snapshot) {
            let live = group.instances.iter().filter(|instance| member_health::is_live(instance));
            for node in live.filter_map(|instance| instance.node.as_ref()) {
                for etcd in member_health::clusters_of(snapshot, group) {
                    let app = format!("{}{etcd}", member_health::MANAGER_PREFIX);
                    if let Some(pod) = member_health::static_pod(snapshot, &node.name, &app) {
                        wanted.push(((group.name().clone(), etcd.to_owned()), &node.name, pod));
                    }
                }
            }
        }
        let reads = wanted.into_iter().map(async |(key, node, pod)| {
            let path = format!("/api/v1/namespaces/kube-system/pods/{}", pod.name);
            let json = self.connection.client().await?.get_json(&path).await?;
            Ok::<_, Fault>(json.map(|json| (key, LivePod::new(node.clone(), &json, pod.ready))))
        });
        Ok(try_join_all(reads).await?.into_iter().flatten().collect())
    }
}
