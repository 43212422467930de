//! Cluster and InstanceGroup objects in their stored form, v1alpha2. Unknown fields are ignored.

mod details;
mod edits;
pub(crate) mod taint_fields;

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, de};

use self::taint_fields::TaintFields;
pub use self::{
    details::{GroupDetails, SpecDocuments},
    edits::UnappliedEdits,
};
#[allow(deprecated, reason = "its released path")]
pub use crate::compat::region_of_zone;
use crate::{GroupName, yaml, yaml::or_default};

/// Why a stored object cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum SpecError {
    /// The YAML is not well-formed, is past a limit, or a field has the wrong type.
    #[error(transparent)]
    Yaml(#[from] yaml::YamlError),
    /// The object has the wrong kind, `apiVersion` or name.
    #[error("{0}")]
    Content(String),
}

/// The parts of an object's metadata that we read.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Metadata {
    #[serde(deserialize_with = "or_default")]
    name: String,
    #[serde(deserialize_with = "or_default")]
    labels: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored<S> {
    api_version: String,
    kind: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    metadata: Metadata,
    spec: S,
}

/// Reads an object of `kind` that is stored under `name`.
fn read<S: de::DeserializeOwned>(bytes: &[u8], kind: &str, name: &str) -> Result<Stored<S>, SpecError> {
    #[derive(Deserialize)]
    struct Head {
        kind: Option<String>,
    }
    let input = yaml::Input::new(bytes)?;
    let mut stored: Stored<S> = match input.parse() {
        Ok(stored) => stored,
        Err(error) => {
            // A file of another kind is reported as that, and not by the first field that does not fit.
            let head: Option<Head> = input.parse()?;
            check_kind(head.and_then(|head| head.kind).as_deref(), kind)?;
            return Err(error.into());
        }
    };
    check_kind(stored.kind.as_deref(), kind)?;
    // The released spec types have no field for taints, so those need a pass of their own.
    stored.metadata.labels.extend(input.parse::<Stored<TaintFields>>()?.spec.label());
    let wrong = |problem| Err(SpecError::Content(problem));
    if !matches!(stored.api_version.as_str(), "kops.k8s.io/v1alpha2" | "kops/v1alpha2") {
        return wrong(format!("its apiVersion is {}, not kops.k8s.io/v1alpha2", stored.api_version));
    }
    if !stored.metadata.name.is_empty() && stored.metadata.name != name {
        return wrong(format!("its metadata.name is {:?}, not {name:?}", stored.metadata.name));
    }
    Ok(stored)
}

fn check_kind(found: Option<&str>, expected: &str) -> Result<(), SpecError> {
    match found {
        Some(found) if found == expected => Ok(()),
        Some(found) => Err(SpecError::Content(format!("its kind is {found}, not {expected}"))),
        None => Err(SpecError::Content(format!("it has no kind; expected {expected}"))),
    }
}

/// A cluster with its instance groups.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Specs {
    /// The object at `<cluster>/config` in the state store.
    pub cluster: Cluster,
    /// Its groups, sorted by name. Empty when there is no state store.
    pub groups: Vec<InstanceGroup>,
}

/// A kOps Cluster.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Cluster {
    /// The cluster's DNS name, which is also its folder in the state store.
    pub name: String,
    /// `metadata.labels`, and an entry for [`SPEC_TAINTS`](crate::taints::SPEC_TAINTS) if there are taints.
    pub labels: BTreeMap<String, String>,
    /// The spec as the user wrote it, without kOps' defaults.
    pub spec: ClusterSpec,
}

impl Cluster {
    /// A cluster of which only the name is known.
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// Reads the `config` of the cluster `name`. Fails if it is malformed or describes something else.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self, SpecError> {
        let stored = read(bytes, "Cluster", name)?;
        Ok(Self { name: name.to_owned(), labels: stored.metadata.labels, spec: stored.spec })
    }

    /// The cloud it runs on, such as `aws`, if the spec says.
    pub fn cloud(&self) -> Option<&str> {
        self.labels.get("alpha.kops.k8s.io/cloud").or(self.spec.cloud_provider.as_ref()).map(String::as_str)
    }
}

/// Whether `address` is one that kOps puts in DNS until the API has a real one.
pub fn is_dns_placeholder(address: &std::net::IpAddr) -> bool {
    matches!(address.to_string().as_str(), "203.0.113.123" | "fd00:dead:add::")
}

/// The fields of a cluster's spec that we act on.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "the fields are kOps' own")]
pub struct ClusterSpec {
    pub cloud_provider: Option<String>,
    pub kubernetes_version: Option<String>,
    pub config_base: Option<String>,
    pub key_store: Option<String>,
    pub master_public_name: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub subnets: Vec<Subnet>,
    #[serde(deserialize_with = "or_default")]
    pub api: Api,
    #[serde(deserialize_with = "or_default")]
    pub external_dns: ExternalDns,
    #[serde(deserialize_with = "or_default")]
    pub etcd_clusters: Vec<EtcdCluster>,
    #[serde(deserialize_with = "or_default")]
    pub rolling_update: RollingUpdate,
    #[serde(deserialize_with = "or_default")]
    pub assets: Assets,
    #[serde(deserialize_with = "or_default")]
    pub containerd: Containerd,
    #[serde(deserialize_with = "or_default")]
    pub cloud_controller_manager: CloudControllerManager,
}

/// Declares a section of a spec whose fields are all optional.
macro_rules! section {
    ($(#[$doc:meta])* $name:ident { $($(#[$attr:meta])* $field:ident: $kind:ty),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Default, PartialEq, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        #[allow(missing_docs, reason = "the fields are kOps' own")]
        pub struct $name {
            $($(#[$attr])* #[serde(deserialize_with = "or_default")] pub $field: $kind),*
        }
    };
}

section! {
    /// An entry of `spec.subnets`.
    Subnet { name: String, zone: Option<String> }
}
section! {
    /// `spec.assets`.
    Assets { container_proxy: Option<String>, container_registry: Option<String> }
}
section! {
    /// `spec.containerd`.
    Containerd { version: Option<String> }
}
section! {
    /// `spec.cloudControllerManager`.
    CloudControllerManager { image: Option<String> }
}
section! {
    /// `spec.api`.
    Api { load_balancer: Option<ApiLoadBalancer> }
}
section! {
    /// `spec.api.loadBalancer`.
    ApiLoadBalancer { class: Option<String>, ssl_certificate: Option<String> }
}
section! {
    /// `spec.externalDns`.
    ExternalDns { provider: Option<String> }
}
section! {
    /// An entry of `spec.etcdClusters`.
    EtcdCluster { name: String, version: Option<String>, etcd_members: Vec<EtcdMember>, backups: EtcdBackups }
}
section! {
    /// An entry of `etcdMembers`.
    EtcdMember { name: String, instance_group: GroupName }
}
section! {
    /// `etcdClusters[].backups`.
    EtcdBackups { backup_store: Option<String> }
}
section! {
    /// `rollingUpdate`, of a cluster or a group.
    RollingUpdate { max_surge: Option<Amount>, max_unavailable: Option<Amount>, drain_and_terminate: Option<bool> }
}

impl RollingUpdate {
    /// These settings, with each unset field taken from `fallback`.
    pub fn or(&self, fallback: &Self) -> Self {
        Self {
            max_surge: self.max_surge.or(fallback.max_surge),
            max_unavailable: self.max_unavailable.or(fallback.max_unavailable),
            drain_and_terminate: self.drain_and_terminate.or(fallback.drain_and_terminate),
        }
    }
}

/// A number of instances, or a share of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Amount {
    /// This many.
    Count(u32),
    /// This many in a hundred.
    Percent(u32),
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = match text.strip_suffix('%') {
            Some(share) => share.parse().map(Self::Percent),
            None => text.parse().map(Self::Count),
        };
        parsed.map_err(|_| format!("{text:?} is neither a whole number nor a percentage such as 25%"))
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}

/// A kOps InstanceGroup.
#[derive(Debug, Clone, PartialEq)]
pub struct InstanceGroup {
    /// The group's name in kOps, such as `nodes-a`. Its pool in the cloud has a longer name.
    pub name: GroupName,
    /// `metadata.labels`, and an entry for [`SPEC_TAINTS`](crate::taints::SPEC_TAINTS) if there are taints.
    pub labels: BTreeMap<String, String>,
    /// The spec as the user wrote it, without kOps' defaults.
    pub spec: GroupSpec,
}

impl InstanceGroup {
    /// A group of which only name and role are known.
    pub fn named(name: GroupName, role: Role) -> Self {
        let spec = GroupSpec {
            role,
            manager: None,
            image: None,
            machine_type: None,
            min_size: None,
            max_size: None,
            subnets: Vec::new(),
            rolling_update: RollingUpdate::default(),
        };
        Self { name, labels: BTreeMap::new(), spec }
    }

    /// Reads `instancegroup/<name>`. Fails if it is malformed or describes something else.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self, SpecError> {
        let stored = read(bytes, "InstanceGroup", name)?;
        Ok(Self { name: name.into(), labels: stored.metadata.labels, spec: stored.spec })
    }

    /// Whether Karpenter launches its instances, in place of a scaling group.
    pub fn is_karpenter(&self) -> bool {
        self.spec.manager.as_deref() == Some("Karpenter")
    }
}

/// The fields of a group's spec that we act on or show. It serializes in kOps' internal form.
#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs, reason = "the fields are kOps' own")]
pub struct GroupSpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manager: Option<String>,
    pub role: Role,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_type: Option<String>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub subnets: Vec<String>,
    #[serde(default, deserialize_with = "or_default", skip_serializing)]
    pub rolling_update: RollingUpdate,
}

/// What a group's machines do. Roles sort in the order in which they are rolled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Role {
    /// An SSH jump host. It does not join the cluster as a Node.
    Bastion,
    /// etcd, an API server and the controllers.
    #[serde(alias = "Master")]
    ControlPlane,
    /// etcd alone. Experimental in kOps.
    Etcd,
    /// An API server alone.
    #[serde(rename = "APIServer")]
    ApiServer,
    /// The scheduler alone. Experimental in kOps.
    Scheduler,
    /// The controller manager alone. Experimental in kOps.
    KubeControllerManager,
    /// A worker.
    Node,
}

impl Role {
    /// The form used in flags and node tables, such as `control-plane`.
    pub fn lower(self) -> &'static str {
        match self {
            Self::Bastion => "bastion",
            Self::ControlPlane => "control-plane",
            Self::Etcd => "etcd",
            Self::ApiServer => "apiserver",
            Self::Scheduler => "scheduler",
            Self::KubeControllerManager => "kubecontrollermanager",
            Self::Node => "node",
        }
    }

    /// Whether kOps has yet to define how such a group is found in the cloud and replaced.
    pub fn is_experimental(self) -> bool {
        matches!(self, Self::Etcd | Self::Scheduler | Self::KubeControllerManager)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ApiServer => f.write_str("APIServer"),
            other => write!(f, "{other:?}"),
        }
    }
}

impl FromStr for Role {
    type Err = String;

    /// Reads a role as flags and tags spell it: in any case, singular or plural.
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        Ok(match lower.strip_suffix('s').unwrap_or(&lower) {
            "control-plane" | "controlplane" | "master" => Self::ControlPlane,
            "apiserver" | "api-server" => Self::ApiServer,
            "node" => Self::Node,
            "bastion" => Self::Bastion,
            "etcd" => Self::Etcd,
            "scheduler" => Self::Scheduler,
            "kubecontrollermanager" => Self::KubeControllerManager,
            _ => {
                return Err(format!(
                    "invalid instance group role {text:?}; use control-plane, apiserver, node or bastion"
                ));
            }
        })
    }
}

#[cfg(test)]
mod tests;
