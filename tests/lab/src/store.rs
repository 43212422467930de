//! The cluster's state store, in the simulated S3 or in a folder.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::aws::{Aws, GroupSetup, IMAGE_NAME};
use crate::clouds::CloudKind;
use crate::objects::GROUP_LABEL;
use crate::pki::Authority;
use crate::tools::KUBERNETES_VERSION;
use crate::{Role, or_panic};

const API_VERSION: &str = "kops.k8s.io/v1alpha2";
pub(crate) const KOPS_VERSION: &str = "1.34.1";
const CREATED: &str = "2025-01-01T00:00:00Z";

/// The stored files. Paths are relative to the cluster's folder: `config`, `instancegroup/<name>`,
/// `cluster-completed.spec`, `kops-version.txt`, and `pki/private/<CA>/keyset.yaml` for `kubernetes-ca` and `etcd-clients-ca`.
///
/// The spec's `masterPublicName` is the front's address and port, so a minted certificate finds it.
#[derive(Clone)]
pub struct Store {
    pub(crate) cluster: String,
    pub(crate) aws: Aws,
    /// `None` for S3.
    pub(crate) folder: Option<PathBuf>,
    /// The cloud that serves it, if that is not AWS.
    pub(crate) cloud: Option<CloudKind>,
}

impl Store {
    /// The bucket in the simulated S3.
    pub const BUCKET: &str = "lab-state";

    /// The value for `KOPS_STATE_STORE`.
    pub fn url(&self) -> String {
        match (self.cloud, &self.folder) {
            (Some(cloud), _) => cloud.store_url(),
            (None, Some(folder)) => format!("file://{}", folder.display()),
            (None, None) => format!("s3://{}", Self::BUCKET),
        }
    }

    /// A file's text, if it exists.
    pub fn read(&self, path: &str) -> Option<String> {
        let key = format!("{}/{path}", self.cluster);
        match &self.folder {
            Some(folder) => fs::read_to_string(folder.join(key)).ok(),
            None => {
                self.aws.with(|world| String::from_utf8(world.object(Self::BUCKET, &key)?.body.clone()).ok())
            }
        }
    }

    /// Creates or overwrites a file.
    pub fn write(&self, path: &str, text: &str) {
        self.write_bytes(path, text.as_bytes());
    }

    /// The same for a file that is not text.
    pub fn write_bytes(&self, path: &str, bytes: &[u8]) {
        let key = format!("{}/{path}", self.cluster);
        let Some(folder) = &self.folder else {
            return self.aws.with(|world| world.put_object(Self::BUCKET, &key, bytes));
        };
        let file = folder.join(key);
        let written = file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&file, bytes));
        or_panic(written.with_context(|| format!("could not write {}", file.display())));
    }

    /// Changes a YAML file: `store.edit("config", |config| config["spec"]["kubernetesVersion"] = json!("1.35.0"))`.
    pub fn edit(&self, path: &str, edit: impl FnOnce(&mut Value)) {
        let mut document = or_panic(self.document(path));
        edit(&mut document);
        self.write_yaml(path, &document);
    }

    /// Adds the keyset of a CA that nothing uses, and that expires at this time.
    pub fn add_ca(&self, name: &str, expiry: jiff::Timestamp) {
        self.write_keyset(name, &or_panic(Authority::expiring(name, Some(expiry))));
    }

    pub(crate) fn write_keyset(&self, name: &str, ca: &Authority) {
        self.write_yaml(&format!("pki/private/{name}/keyset.yaml"), &keyset(name, ca));
    }

    pub(crate) fn document(&self, path: &str) -> Result<Value> {
        Ok(serde_yaml::from_str(&self.read(path).with_context(|| format!("the store has no {path}"))?)?)
    }

    pub(crate) fn write_yaml(&self, path: &str, document: &Value) {
        self.write(path, &or_panic(serde_yaml::to_string(document).map_err(Into::into)));
    }

    pub(crate) fn fill(&self, groups: &[GroupSetup], ca: &Authority, api_port: u16, group_labels: bool) {
        let config = self.config(groups, api_port);
        self.write_yaml("config", &config);
        self.write_yaml("cluster-completed.spec", &config);
        self.write("kops-version.txt", KOPS_VERSION);
        self.write_keyset("kubernetes-ca", ca);
        for group in groups {
            let mut document = instance_group(group);
            if group_labels {
                document["spec"]["nodeLabels"] = json!({GROUP_LABEL: group.name});
            }
            self.write_yaml(&format!("instancegroup/{}", group.name), &document);
        }
    }

    fn config(&self, groups: &[GroupSetup], api_port: u16) -> Value {
        let zones: BTreeSet<_> = groups.iter().map(|group| &group.zone).collect();
        let subnets = zones.iter().enumerate().map(|(index, zone)| {
            json!({"name": zone, "zone": zone, "type": "Public", "cidr": format!("172.20.{}.0/19", index * 32)})
        });
        let members: Vec<_> = (groups.iter().filter(|group| group.role == Role::ControlPlane))
            .map(|group| json!({"name": group.name.rsplit('-').next(), "instanceGroup": group.name}))
            .collect();
        json!({
            "apiVersion": API_VERSION, "kind": "Cluster",
            "metadata": {"name": self.cluster, "creationTimestamp": CREATED},
            "spec": {
                "api": {"dns": {}}, "authorization": {"rbac": {}}, "channel": "stable", "cloudProvider": "aws",
                "configBase": format!("{}/{}", self.url(), self.cluster),
                "etcdClusters": [{"name": "main", "etcdMembers": members}, {"name": "events", "etcdMembers": members}],
                "iam": {"legacy": false}, "kubelet": {"anonymousAuth": false},
                "kubernetesVersion": KUBERNETES_VERSION,
                "masterPublicName": format!("127.0.0.1:{api_port}"),
                "networkCIDR": "172.20.0.0/16", "networking": {"cilium": {}}, "nonMasqueradeCIDR": "100.64.0.0/10",
                "subnets": subnets.collect::<Vec<_>>(), "topology": {"dns": {"type": "Public"}},
            },
        })
    }
}

fn instance_group(group: &GroupSetup) -> Value {
    let role = match group.role {
        Role::ControlPlane => "Master",
        Role::ApiServer => "APIServer",
        Role::Node => "Node",
        Role::Bastion => "Bastion",
    };
    json!({
        "apiVersion": API_VERSION, "kind": "InstanceGroup",
        "metadata": {"name": group.name, "creationTimestamp": CREATED, "labels": {"kops.k8s.io/cluster": group.cluster}},
        "spec": {
            "role": role, "minSize": group.size, "maxSize": group.size, "machineType": "t3.medium",
            "image": format!("099720109477/{IMAGE_NAME}"),
            "subnets": [group.zone],
        },
    })
}

fn keyset(name: &str, ca: &Authority) -> Value {
    const ID: &str = "7456123098456123098456123098";
    json!({
        "apiVersion": API_VERSION, "kind": "Keyset", "metadata": {"name": name},
        "spec": {"type": "Keypair", "primaryId": ID, "keys": [{
            "id": ID,
            "publicMaterial": BASE64_STANDARD.encode(ca.pem()),
            "privateMaterial": BASE64_STANDARD.encode(ca.key_pem()),
        }]},
    })
}
