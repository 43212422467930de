//! Reads the specs and the live data from the state store, the cloud and the API server.

mod api;
mod store;

use std::collections::BTreeMap;

use futures::join;
use kops_cloud::Cloud;
use kops_cluster::Connection;
use kops_health::skew::Agent;
use kops_model::{Fault, KubeView, cloud::Fleet, snapshot::Snapshot};
use kops_provider::Reading;
use serde_json::Value;

use self::api::ApiData;
pub(super) use self::store::{next_versions, specs};
use super::{
    check::Check,
    input::Documents,
    live::{LiveData, Need},
    rules,
};

/// Reads all that the rules may need, in parallel. A read that fails is recorded, and stops no other.
pub(super) async fn live_data(connection: &Connection, documents: &Documents, check: &Check) -> LiveData {
    let spec = &documents.cluster["spec"];
    let read_api =
        async { if check.cloud_only { Ok(None) } else { api::read(connection, spec).await.map(Some) } };
    let (api_data, (fleet, balancers), image_names, backups, last_kops, completed_spec, next_instances) = join!(
        read_api,
        read_cloud(connection, spec),
        rules::image_names(connection, documents),
        store::backups(connection, check),
        store::last_kops(connection),
        store::completed_spec(connection),
        store::next_instances(connection)
    );

    let from_api = match api_data {
        Ok(None) => Ok(LiveData::default()),
        Ok(Some(data)) => assign_groups(connection, data, fleet.as_ref().ok().and_then(Option::as_ref)).await,
        Err(fault) => Err(fault),
    };
    let mut live = from_api.unwrap_or_else(|fault| api::unavailable(&fault));
    // No rule reads the fleet, but an error in reading it must still keep the check from passing.
    live.value_or_empty(fleet);
    live.outdated_balancers = live.record(Need::LoadBalancers, balancers);
    // The rules have a second source for these two, or else tell the user to look.
    (live.image_names, live.backups) = (image_names.unwrap_or_default(), backups.unwrap_or_default());
    live.last_kops = live.value_or_empty(last_kops);
    live.next_instances = live.record(Need::NextInstances, next_instances);
    live.record_objects(Need::CompletedSpec, completed_spec.map(|spec| vec![spec]));
    live
}

/// Finds the instance group of each Node and of each kube-proxy. Fails if the Nodes turn out to belong to
/// another cluster than the specs.
async fn assign_groups(
    connection: &Connection,
    data: ApiData,
    fleet: Option<&Fleet>,
) -> Result<LiveData, Fault> {
    let ApiData { mut live, kube_proxies } = data;
    if let Ok(specs) = connection.specs().await {
        let kube = KubeView { nodes: live.nodes.clone(), ..KubeView::default() };
        let snapshot = Snapshot::new(specs, fleet, Some(kube), Default::default());
        snapshot.check_identity()?;
        live.assign_node_groups(&snapshot);
    }
    let nodes: BTreeMap<_, _> = live.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    live.kube_proxies = kube_proxies
        .iter()
        .filter_map(|proxy| Some(Agent::on(nodes.get(proxy.node.as_str())?, &proxy.version)))
        .collect();
    Ok(live)
}

/// The instances, and the outdated load balancers. A cloud that has no provider is not read.
async fn read_cloud(
    connection: &Connection,
    spec: &Value,
) -> (Result<Option<Fleet>, Fault>, Result<Vec<String>, Fault>) {
    if connection
        .specs()
        .await
        .is_ok_and(|specs| specs.cluster.cloud().is_some_and(|cloud| !Cloud::supports(cloud)))
    {
        return (Ok(None), Ok(Vec::new()));
    }
    let balancers = rules::outdated_balancers(connection, spec);
    join!(async { connection.cloud().await?.fleet(Reading::Fresh).await.map(Some) }, balancers)
}
