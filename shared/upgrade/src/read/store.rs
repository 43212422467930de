//! Reads from the kOps state store.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::once,
    time::Duration,
};

use futures::future::try_join_all;
use jiff::Timestamp;
use kops_cli::{Error, Exit};
use kops_cluster::Connection;
use kops_health::skew::Agent;
use kops_model::{Fault, FaultKind, Role, duration, spec::InstanceGroup, version::Version, yaml};
use serde_json::Value;

use crate::{check::Check, input::Documents};

/// Reads the Cluster and its InstanceGroups as untyped JSON. The connection's own typed specs lack most of
/// the fields that the rules check.
pub(crate) async fn specs(connection: &Connection) -> Result<Documents, Error> {
    let no_store = || {
        Error::new(
            Exit::Unknown,
            "the specs are needed: set KOPS_STATE_STORE, or pass --state; `kops-validate upgrade` also takes -f",
        )
    };
    let store = connection.store().await?.ok_or_else(no_store)?;
    let specs = connection.specs().await?;
    let name = &specs.cluster.name;
    let group_paths = specs.groups.iter().map(|group| format!("{name}/instancegroup/{}", group.name));
    let read = async |path: String| {
        Ok::<_, Fault>((format!("{}/{path}", store.url()), store.read(&path).await?.unwrap_or_default()))
    };
    let files = try_join_all(once(format!("{name}/config")).chain(group_paths).map(read)).await?;
    Documents::parse(&files, Some(name))
}

/// The kOps that last updated the cluster, if the store records it.
pub(super) async fn last_kops(connection: &Connection) -> Result<Option<Version>, Fault> {
    read_first(connection, &["kops-version.txt".into()], |bytes| String::from_utf8_lossy(bytes).parse()).await
}

/// The `spec` that kOps last applied, with its defaults filled in. Older releases call the file `cluster.spec`.
pub(super) async fn completed_spec(connection: &Connection) -> Result<Value, Fault> {
    let paths = ["cluster-completed.spec".into(), "cluster.spec".into()];
    match read_first(connection, &paths, parse_object).await? {
        Some(mut cluster) => Ok(cluster["spec"].take()),
        None => Err(Fault::new(FaultKind::NotFound, "read cluster-completed.spec", "the store has none")),
    }
}

/// By the name of each etcd cluster, the age of its newest backup, or why its backups are stale.
pub(super) async fn backups(
    connection: &Connection,
    check: &Check,
) -> Result<BTreeMap<String, Result<Duration, String>>, Fault> {
    /// No rule asks for the backups before this kOps minor.
    const FIRST_KOPS_THAT_MOVES_ETCD: u64 = 34;
    let Some(store) = connection.store().await? else { return Ok(BTreeMap::new()) };
    if check.kops.minor() < FIRST_KOPS_THAT_MOVES_ETCD {
        return Ok(BTreeMap::new());
    }
    let (stored, now) = (store.etcd(&connection.specs().await?.cluster).await?, Timestamp::now());
    let ages = stored.backups.iter().map(|(etcd, backups)| {
        let age = backups.newest.as_ref().map(|newest| duration::since(newest.time, now));
        let why_stale = backups.why_stale(stored.backup_interval(etcd), now);
        (etcd.clone(), why_stale.map_or(Ok(age.unwrap_or_default()), Err))
    });
    Ok(ages.collect())
}

/// The kubelet that each group would install on an instance launched now.
pub(super) async fn next_instances(connection: &Connection) -> Result<BTreeSet<Agent>, Fault> {
    let kubelet = |(group, version): (InstanceGroup, Version)| Agent {
        group: group.name.to_string(),
        minor: version.minor(),
        serves_api: matches!(group.spec.role, Role::ControlPlane | Role::ApiServer),
    };
    let kubelets: BTreeSet<_> = next_versions(connection).await?.into_iter().map(kubelet).collect();
    if kubelets.is_empty() {
        return Err(Fault::new(
            FaultKind::NotFound,
            "read igconfig/",
            "no group has a nodeupconfig.yaml that names its Kubernetes",
        ));
    }
    Ok(kubelets)
}

/// The groups that can launch a Node, each with the Kubernetes that it would get.
pub(crate) async fn next_versions(connection: &Connection) -> Result<Vec<(InstanceGroup, Version)>, Fault> {
    let specs = connection.specs().await?;
    let groups =
        specs.groups.iter().filter(|it| it.spec.role != Role::Bastion && it.spec.max_size != Some(0));
    let read = async |group: &InstanceGroup| {
        Ok::<_, Fault>(next_version(connection, group).await?.map(|version| (group.clone(), version)))
    };
    Ok(try_join_all(groups.map(read)).await?.into_iter().flatten().collect())
}

/// Reads the configuration that nodeup, kOps' installer, fetches when an instance of `group` boots. A group
/// without one has never been applied, and launches nothing.
async fn next_version(connection: &Connection, group: &InstanceGroup) -> Result<Option<Version>, Fault> {
    let role = group.spec.role;
    let path_in = |folder| format!("igconfig/{folder}/{}/nodeupconfig.yaml", group.name);
    let mut paths = vec![path_in(role.lower())];
    if role == Role::ControlPlane {
        paths.push(path_in("master"));
    }
    Ok(read_first(connection, &paths, parse_nodeup_version).await?.flatten())
}

/// The Kubernetes version that a nodeup configuration installs. Older configurations have no field for it,
/// and name it only in the kubelet's download URL.
fn parse_nodeup_version(bytes: &[u8]) -> Result<Option<Version>, String> {
    let config = parse_object(bytes)?;
    let assets = config["Assets"].as_object().into_iter().flat_map(|by_arch| by_arch.values());
    let urls = assets.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
    let releases =
        urls.filter(|url| url.ends_with("/kubelet")).filter_map(|url| Some(url.split_once("/bin/")?.0));
    Ok(config["KubernetesVersion"].as_str().into_iter().chain(releases).find_map(|text| text.parse().ok()))
}

fn parse_object(bytes: &[u8]) -> Result<Value, String> {
    let all = yaml::documents(bytes).map_err(|error| error.to_string())?;
    all.into_iter().find(Value::is_object).ok_or_else(|| "it holds no object".into())
}

/// Reads and parses the first of `paths` that exists below the cluster's `configBase`.
async fn read_first<T>(
    connection: &Connection,
    paths: &[String],
    parse: fn(&[u8]) -> Result<T, String>,
) -> Result<Option<T>, Fault> {
    let Some(store) = connection.store().await? else { return Ok(None) };
    store.config_base(&connection.specs().await?.cluster)?.read_first(paths, parse).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_object_past_a_yaml_limit_is_refused() {
        assert!(parse_object("[".repeat(60_000).as_bytes()).unwrap_err().contains("limit of 64"));
    }

    #[test]
    fn a_nodeup_configuration_tells_its_version_by_a_field_or_by_the_kubelets_url() {
        let minor =
            |text: &str| parse_nodeup_version(text.as_bytes()).unwrap().map(|version| version.minor());
        assert_eq!(minor("KubernetesVersion: 1.30.0"), Some(30));
        assert_eq!(
            minor("Assets: {amd64: ['ab@https://dl.k8s.io/release/v1.24.3/bin/linux/amd64/kubelet']}"),
            Some(24)
        );
        assert_eq!(minor("ClusterName: a"), None);
    }
}
