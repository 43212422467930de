//! What the state store says about etcd.

use std::{collections::BTreeMap, time::Duration};

use kops_model::{
    GroupName,
    version::Version,
    yaml::{self, or_default},
};
use serde::Deserialize;

use crate::{
    backup::{Backups, DEFAULT_INTERVAL},
    manifest::{Manifest, Refusal},
};

/// The manifests, node configurations and backups of one cluster.
#[derive(Debug, Clone, Default)]
pub struct Stored {
    /// The version of kOps that last updated the cluster.
    pub last_kops: Option<Version>,
    /// The groups that run etcd members, sorted by name.
    pub groups: Vec<StoredGroup>,
    /// The backups, by the name of their etcd cluster.
    pub backups: BTreeMap<String, Backups>,
}

impl Stored {
    /// How often an etcd cluster is backed up. If its members' manifests differ, the longest interval.
    pub fn backup_interval(&self, etcd: &str) -> Duration {
        let manifests =
            self.groups.iter().flat_map(|group| &group.manifests).filter(|stored| stored.etcd == etcd);
        manifests
            .filter_map(|stored| stored.parsed.as_ref().ok())
            .map(Manifest::backup_interval)
            .max()
            .unwrap_or(DEFAULT_INTERVAL)
    }
}

/// What a control-plane group's next instance boots with.
#[derive(Debug, Clone)]
pub struct StoredGroup {
    /// The name of the instance group.
    pub name: GroupName,
    /// Its `nodeupconfig.yaml`, if the store has it.
    pub config: Option<NodeConfig>,
    /// Its manifests, one for each etcd cluster.
    pub manifests: Vec<StoredManifest>,
}

/// The static pod manifest of one etcd member.
#[derive(Debug, Clone)]
pub struct StoredManifest {
    /// The name of its etcd cluster, such as `main`.
    pub etcd: String,
    /// The URL that the node loads it from.
    pub url: String,
    /// The whole file, which can hold credentials.
    pub text: String,
    /// The parsed manifest, or why its layout is not understood.
    pub parsed: Result<Manifest, Refusal>,
}

/// The parts of a group's `nodeupconfig.yaml` that decide whether image volumes work.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct NodeConfig {
    /// The SHA-256 of the file in base64, as the group's user data must name it.
    #[serde(skip)]
    pub hash: String,
    /// The URLs of the manifests that the node loads.
    #[serde(rename = "etcdManifests", deserialize_with = "or_default")]
    pub manifests: Vec<String>,
    #[serde(rename = "KubernetesVersion")]
    pub(crate) kubernetes: Option<String>,
    #[serde(rename = "KubeletConfig", deserialize_with = "or_default")]
    pub(crate) kubelet: Kubelet,
    #[serde(rename = "containerdConfig", deserialize_with = "or_default")]
    pub(crate) containerd: Containerd,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Kubelet {
    #[serde(deserialize_with = "or_default")]
    pub(crate) feature_gates: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Containerd {
    pub(crate) version: Option<String>,
    pub(crate) skip_install: bool,
    pub(crate) packages: Option<serde::de::IgnoredAny>,
}

impl NodeConfig {
    /// Parses a `nodeupconfig.yaml`. The caller supplies its `hash`.
    pub fn parse(bytes: &[u8], hash: String) -> Result<Self, yaml::YamlError> {
        Ok(Self { hash, ..yaml::parse(bytes)? })
    }
}
