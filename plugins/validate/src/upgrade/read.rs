//! Reads the state store, the cloud and the API for the rules.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::{
    future::{join_all, try_join_all},
    join,
};
use kops_cli::{Error, Exit};
use kops_cluster::Connection;
use kops_health::skew::{self, Agent};
use kops_kube::Client;
use kops_model::{
    Fault, FaultKind, KubeView, Role, Snapshot, fleet::Fleet, node::Node, version::Version, yaml,
};
use serde_json::{Value, json};

use super::{
    input::Documents,
    live::{DeprecatedApi, LiveData, LiveWorkload, Need},
};

/// The objects that rules ask for by name.
const NAMED: [(Need, &str); 5] = [
    (Need::DnsConfigMap, "/api/v1/namespaces/kube-system/configmaps/kube-dns"),
    (Need::DnsBudget, "/apis/policy/v1/namespaces/kube-system/poddisruptionbudgets/kube-dns"),
    (Need::EbsCsiBinding, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/ebs-csi-node-binding"),
    (Need::SystemNamespace, "/api/v1/namespaces/kube-system"),
    (Need::SnapshotApi, "/apis/snapshot.storage.k8s.io"),
];
/// What only the API can tell, besides [`NAMED`].
const LISTED: [Need; 6] = [
    Need::Nodes,
    Need::KubeProxies,
    Need::Workloads,
    Need::DeprecatedApis,
    Need::CalicoPools,
    Need::NfsVolumes,
];

/// The Node and the version of each kube-proxy.
type Proxies = Vec<(String, Version)>;

/// The stored Cluster and InstanceGroups, whole.
pub(super) async fn specs(connection: &Connection) -> Result<Documents, Error> {
    let no_store =
        || Error::new(Exit::Unknown, "the specs are needed: set KOPS_STATE_STORE, or pass --state or -f");
    let store = connection.store().await?.ok_or_else(no_store)?;
    let specs = connection.specs().await?;
    let name = &specs.cluster.name;
    let groups = specs.groups.iter().map(|group| format!("{name}/instancegroup/{}", group.name));
    let read = async |path: String| {
        Ok::<_, Fault>((format!("{}/{path}", store.url()), store.read(&path).await?.unwrap_or_default()))
    };
    Documents::parse(
        &try_join_all([format!("{name}/config")].into_iter().chain(groups).map(read)).await?,
        Some(name),
    )
}

/// Reads all that the rules may need. What cannot be read is noted, and stops nothing.
pub(super) async fn live_data(connection: &Connection, documents: &Documents) -> LiveData {
    let spec = &documents.cluster["spec"];
    // A server that is down is asked once, and gives every rule the same reason.
    let api = async {
        let client = connection.client().await?;
        let version = match client.get_json("/version").await {
            Err(fault) if fault.kind == FaultKind::Denied => None,
            answer => answer?.and_then(|it| it["gitVersion"].as_str()?.parse().ok()),
        };
        Ok(from_api(client, version, spec).await)
    };
    let (api, (fleet, balancers), last_kops, completed, next_instances) = join!(
        api,
        from_cloud(connection, spec),
        last_kops(connection),
        completed(connection),
        next_instances(connection)
    );

    let specs = connection.specs().await;
    let api = api.and_then(|(mut live, proxies): (LiveData, Proxies)| {
        if let Ok(specs) = specs {
            let fleet = fleet.as_ref().ok().and_then(Option::as_ref);
            let kube = KubeView { nodes: live.nodes.clone(), ..KubeView::default() };
            let snapshot = Snapshot::join(specs, fleet, Some(kube), Default::default());
            snapshot.check_identity()?;
            live.assign_node_groups(&snapshot);
        }
        let by_name: BTreeMap<&str, &Arc<Node>> =
            live.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
        live.kube_proxies = proxies
            .iter()
            .filter_map(|(node, version)| Some(Agent::on(by_name.get(&**node)?, version)))
            .collect();
        Ok(live)
    });
    let mut live = api.unwrap_or_else(|fault: Fault| {
        let mut live = LiveData::default();
        for need in LISTED.into_iter().chain(NAMED.map(|(need, _)| need)) {
            live.record::<()>(need, Err(fault.clone()));
        }
        live
    });
    live.optional(fleet);
    live.nlbs_without_security_group = live.record(Need::LoadBalancers, balancers);
    live.last_kops = live.optional(last_kops);
    live.next_instances = live.record(Need::NextInstances, next_instances);
    let completed = live.record(Need::CompletedSpec, completed);
    live.objects.insert(Need::CompletedSpec, vec![completed]);
    live
}

/// The instances, and the load balancers without a security group. Other clouds than AWS are not read.
async fn from_cloud(
    connection: &Connection,
    spec: &Value,
) -> (Result<Option<Fleet>, Fault>, Result<Vec<String>, Fault>) {
    if connection.specs().await.is_ok_and(|specs| specs.cluster.cloud().is_some_and(|cloud| cloud != "aws")) {
        return (Ok(None), Ok(Vec::new()));
    }
    let balancers = async {
        if spec["api"]["loadBalancer"].is_null() && spec["topology"]["bastion"].is_null() {
            return Ok(Vec::new());
        }
        connection.aws().await?.balancers_without_security_group().await
    };
    join!(async { connection.aws().await?.fleet().await.map(Some) }, balancers)
}

/// What `parse` makes of the first of `paths` that exists below the cluster's `configBase`.
async fn stored<T>(
    connection: &Connection,
    paths: &[String],
    parse: fn(&[u8]) -> Result<T, String>,
) -> Result<Option<T>, Fault> {
    let Some(store) = connection.store().await? else { return Ok(None) };
    store.config_base(&connection.specs().await?.cluster)?.read_first(paths, parse).await
}

fn document(bytes: &[u8]) -> Result<Value, String> {
    let all = yaml::documents(bytes).map_err(|error| error.to_string())?;
    all.into_iter().find(Value::is_object).ok_or_else(|| "it holds no object".into())
}

async fn last_kops(connection: &Connection) -> Result<Option<Version>, Fault> {
    stored(connection, &["kops-version.txt".into()], |bytes| String::from_utf8_lossy(bytes).parse()).await
}

async fn completed(connection: &Connection) -> Result<Value, Fault> {
    let found =
        stored(connection, &["cluster-completed.spec".into(), "cluster.spec".into()], document).await?;
    let absent = || Fault::new(FaultKind::NotFound, "read cluster-completed.spec", "the store has none");
    found.map(|mut cluster| cluster["spec"].take()).ok_or_else(absent)
}

/// The Kubernetes that a nodeup configuration installs. Older ones tell only by the kubelet's URL.
fn installs(bytes: &[u8]) -> Result<Option<Version>, String> {
    let config = document(bytes)?;
    let assets = config["Assets"].as_object().into_iter().flat_map(|by_arch| by_arch.values());
    let urls = assets.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
    let releases =
        urls.filter(|url| url.ends_with("/kubelet")).filter_map(|url| Some(url.split_once("/bin/")?.0));
    Ok(config["KubernetesVersion"].as_str().into_iter().chain(releases).find_map(|text| text.parse().ok()))
}

/// A group that has no configuration has never been applied, and launches nothing.
async fn next_instances(connection: &Connection) -> Result<BTreeSet<Agent>, Fault> {
    let specs = connection.specs().await?;
    let launching =
        specs.groups.iter().filter(|it| it.spec.role != Role::Bastion && it.spec.max_size != Some(0));
    let reads = launching.map(|group| async move {
        let role = group.spec.role;
        let folders = [role.lower()].into_iter().chain((role == Role::ControlPlane).then_some("master"));
        let paths: Vec<_> =
            folders.map(|folder| format!("igconfig/{folder}/{}/nodeupconfig.yaml", group.name)).collect();
        let serves_api = matches!(role, Role::ControlPlane | Role::ApiServer);
        let version = stored(connection, &paths, installs).await?.flatten();
        Ok::<_, Fault>(version.map(|it| Agent {
            group: group.name.to_string(),
            minor: it.minor(),
            serves_api,
        }))
    });
    let next: BTreeSet<_> = try_join_all(reads).await?.into_iter().flatten().collect();
    let absent = || {
        Fault::new(
            FaultKind::NotFound,
            "read igconfig/",
            "no group has a nodeupconfig.yaml that names its Kubernetes",
        )
    };
    Some(next).filter(|next| !next.is_empty()).ok_or_else(absent)
}

/// Reads the API, whose answering server runs `version`.
async fn from_api(client: &Client, version: Option<Version>, spec: &Value) -> (LiveData, Proxies) {
    let proxy = |pod: Value| {
        let image = pod["spec"]["containers"][0]["image"].as_str()?;
        Some((
            pod["spec"]["nodeName"].as_str()?.to_owned(),
            Version::of_image(image).filter(|it| it.major() == 1)?,
        ))
    };
    let pools = async {
        if spec["networking"]["calico"].is_null() {
            return Ok(Vec::new());
        }
        client.list_json("/apis/crd.projectcalico.org/v1/ippools", Some).await
    };
    let nfs = |volume: Value| volume["spec"]["nfs"].is_object().then(|| json!(volume["metadata"]["name"]));
    let (nodes, pods, proxies, templates, samples, pools, volumes, named) = join!(
        client.nodes(),
        client.control_plane_pods(),
        client.list_served_json(
            "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-proxy",
            proxy
        ),
        templates(client, version.as_ref().map_or(u64::MAX, Version::minor)),
        client.metric(DeprecatedApi::METRIC),
        pools,
        client.list_served_json("/api/v1/persistentvolumes", nfs),
        join_all(NAMED.map(|(_, path)| client.get_json(path))),
    );

    let mut live = LiveData::default();
    live.nodes = live.record(Need::Nodes, nodes);
    let pods = live.optional(pods);
    live.api_servers = skew::api_servers(&live.nodes, &pods);
    live.api_servers.extend(version);
    let proxies = live.record(Need::KubeProxies, proxies);
    live.workloads = live.record(Need::Workloads, templates);
    live.deprecated_apis =
        live.record(Need::DeprecatedApis, samples).iter().filter_map(|it| DeprecatedApi::parse(it)).collect();
    let named = NAMED.into_iter().zip(named).map(|((need, _), read)| (need, read.map(Vec::from_iter)));
    for (need, read) in named.chain([(Need::CalicoPools, pools), (Need::NfsVolumes, volumes)]) {
        let objects = live.record(need, read);
        live.objects.insert(need, objects);
    }
    (live, proxies)
}

/// The workloads, from the APIs that serve them in Kubernetes 1.`minor`.
async fn templates(client: &Client, minor: u64) -> Result<Vec<LiveWorkload>, Fault> {
    let since = |first, api, before| if minor >= first { api } else { before };
    let kinds = [
        ("Deployment", since(9, "apps/v1", "extensions/v1beta1")),
        ("DaemonSet", since(9, "apps/v1", "extensions/v1beta1")),
        ("StatefulSet", since(9, "apps/v1", "apps/v1beta1")),
        ("CronJob", since(21, "batch/v1", "batch/v1beta1")),
    ];
    let lists = kinds.map(|(kind, api)| async move {
        let path = format!("/apis/{api}/{}s", kind.to_lowercase());
        client.list_served_json(&path, |object| Some(LiveWorkload::of(kind, &object))).await
    });
    Ok(try_join_all(lists).await?.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodeup_configuration_tells_its_version_by_a_field_or_by_the_kubelets_url() {
        let minor = |text: &str| installs(text.as_bytes()).unwrap().map(|version| version.minor());
        assert_eq!(minor("KubernetesVersion: 1.30.0"), Some(30));
        assert_eq!(
            minor("Assets: {amd64: ['ab@https://dl.k8s.io/release/v1.24.3/bin/linux/amd64/kubelet']}"),
            Some(24)
        );
        assert_eq!(minor("ClusterName: a"), None);
    }
}
