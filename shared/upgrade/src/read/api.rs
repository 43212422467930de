//! Reads from the Kubernetes API server.

use futures::{
    future::{join_all, try_join_all},
    join,
};
use kops_cluster::Connection;
use kops_health::skew;
use kops_kube::Client;
use kops_model::{Fault, FaultKind, version::Version};
use serde_json::{Value, json};

use crate::live::{DeprecatedApi, LiveData, LiveWorkload, Need};

/// The needs that are one object each, with that object's path.
const SINGLE_OBJECTS: [(Need, &str); 5] = [
    (Need::DnsConfigMap, "/api/v1/namespaces/kube-system/configmaps/kube-dns"),
    (Need::DnsBudget, "/apis/policy/v1/namespaces/kube-system/poddisruptionbudgets/kube-dns"),
    (Need::EbsCsiBinding, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/ebs-csi-node-binding"),
    (Need::SystemNamespace, "/api/v1/namespaces/kube-system"),
    (Need::SnapshotApi, "/apis/snapshot.storage.k8s.io"),
];
/// The other needs that [`read`] fills.
const LISTS: [Need; 6] = [
    Need::Nodes,
    Need::KubeProxies,
    Need::Workloads,
    Need::DeprecatedApis,
    Need::CalicoPools,
    Need::NfsVolumes,
];

const KUBE_PROXY_PODS: &str = "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-proxy";

/// What the API server told us.
pub(super) struct ApiData {
    pub(super) live: LiveData,
    /// The live data holds kube-proxy versions by group, so these wait until each Node's group is known.
    pub(super) kube_proxies: Vec<KubeProxy>,
}

pub(super) struct KubeProxy {
    pub(super) node: String,
    pub(super) version: Version,
}

impl KubeProxy {
    /// Returns `None` if the pod is not scheduled, or its image's tag is not a Kubernetes version.
    fn parse(pod: Value) -> Option<Self> {
        let image = pod["spec"]["containers"][0]["image"].as_str()?;
        Some(Self {
            node: pod["spec"]["nodeName"].as_str()?.to_owned(),
            version: Version::of_image(image).filter(|version| version.major() == 1)?,
        })
    }
}

/// Reads every need that the API server can answer. This fails only if the server cannot be reached; an
/// error in a single read is recorded in the result.
pub(super) async fn read(connection: &Connection, spec: &Value) -> Result<ApiData, Fault> {
    let client = connection.client().await?;
    // This request goes first and alone, so that a server that is down is asked only once.
    let version = server_version(client).await?;
    let (nodes, control_plane_pods, kube_proxies, workloads, samples, calico_pools, nfs_volumes, objects) = join!(
        client.nodes(),
        client.control_plane_pods(),
        client.list_served_json(KUBE_PROXY_PODS, KubeProxy::parse),
        list_workloads(client, version.as_ref()),
        client.metric(DeprecatedApi::METRIC),
        list_calico_pools(client, spec),
        client.list_served_json("/api/v1/persistentvolumes", name_if_nfs),
        join_all(SINGLE_OBJECTS.map(|(_, path)| client.get_json(path))),
    );

    let mut live = LiveData::default();
    live.nodes = live.record(Need::Nodes, nodes);
    let control_plane_pods = live.value_or_empty(control_plane_pods);
    live.api_servers = skew::api_servers(&live.nodes, &control_plane_pods);
    live.api_servers.extend(version);
    let kube_proxies = live.record(Need::KubeProxies, kube_proxies);
    live.workloads = live.record(Need::Workloads, workloads);
    let samples = live.record(Need::DeprecatedApis, samples);
    live.deprecated_apis = samples.iter().filter_map(|sample| DeprecatedApi::parse(sample)).collect();
    for ((need, _), object) in SINGLE_OBJECTS.into_iter().zip(objects) {
        live.record_objects(need, object.map(Vec::from_iter));
    }
    live.record_objects(Need::CalicoPools, calico_pools);
    live.record_objects(Need::NfsVolumes, nfs_volumes);
    Ok(ApiData { live, kube_proxies })
}

/// Live data in which every need that [`read`] fills has failed with `fault`.
pub(super) fn unavailable(fault: &Fault) -> LiveData {
    let mut live = LiveData::default();
    for need in LISTS.into_iter().chain(SINGLE_OBJECTS.map(|(need, _)| need)) {
        live.record::<()>(need, Err(fault.clone()));
    }
    live
}

/// The version of the API server that answers, or `None` if it does not tell us.
async fn server_version(client: &Client) -> Result<Option<Version>, Fault> {
    match client.get_json("/version").await {
        Ok(info) => Ok(info.and_then(|info| info["gitVersion"].as_str()?.parse().ok())),
        Err(fault) if fault.kind == FaultKind::Denied => Ok(None),
        Err(fault) => Err(fault),
    }
}

/// Lists each kind of workload from the API that serves it in `version`, or from today's API if the version
/// is not known.
async fn list_workloads(client: &Client, version: Option<&Version>) -> Result<Vec<LiveWorkload>, Fault> {
    let is_before = |minor| version.is_some_and(|version| version.minor() < minor);
    let kinds = [
        ("Deployment", if is_before(9) { "extensions/v1beta1" } else { "apps/v1" }),
        ("DaemonSet", if is_before(9) { "extensions/v1beta1" } else { "apps/v1" }),
        ("StatefulSet", if is_before(9) { "apps/v1beta1" } else { "apps/v1" }),
        ("CronJob", if is_before(21) { "batch/v1beta1" } else { "batch/v1" }),
    ];
    let lists = kinds.map(|(kind, api)| async move {
        let path = format!("/apis/{api}/{}s", kind.to_lowercase());
        client.list_served_json(&path, |object| Some(LiveWorkload::parse(kind, &object))).await
    });
    Ok(try_join_all(lists).await?.into_iter().flatten().collect())
}

async fn list_calico_pools(client: &Client, spec: &Value) -> Result<Vec<Value>, Fault> {
    if spec["networking"]["calico"].is_null() {
        return Ok(Vec::new());
    }
    client.list_json("/apis/crd.projectcalico.org/v1/ippools", Some).await
}

fn name_if_nfs(volume: Value) -> Option<Value> {
    volume["spec"]["nfs"].is_object().then(|| json!(volume["metadata"]["name"]))
}
