//! The etcd manifests, boot configuration and backups in the store, and how a booting machine loads them.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::aws::GroupSetup;
use crate::machine::Machines;
use crate::tools::KUBERNETES_VERSION;
use crate::{Fleet, Object, Power, Role, Store, or_panic};

const CLUSTERS: [&str; 2] = ["main", "events"];
const ETCD_VERSION: &str = "3.5.21";

impl Store {
    /// The credential in each manifest's `env`.
    pub const ETCD_SECRET: &str = "lab-secret-for-backups";

    /// The path of a member's manifest.
    pub fn manifest_path(etcd: &str, group: &str) -> String {
        format!("manifests/etcd/{etcd}-{group}.yaml")
    }

    /// The path of a control-plane group's boot configuration.
    pub fn node_config_path(group: &str) -> String {
        format!("igconfig/control-plane/{group}/nodeupconfig.yaml")
    }

    /// A manifest in which init containers provide etcd 3.5.23, also as 3.5.7 and 3.5.21.
    /// `base` is the cluster's folder in the store.
    pub fn etcd_manifest(base: &str, etcd: &str, group: &str) -> String {
        let values =
            [("${BASE}", base), ("${ETCD}", etcd), ("${GROUP}", group), ("${SECRET}", Self::ETCD_SECRET)];
        let template = include_str!("etcd-manifest.yaml").to_owned();
        values.iter().fold(template, |text, (name, value)| text.replace(name, value))
    }

    /// Compresses a snapshot, as etcd-manager does.
    pub fn gzip(snapshot: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        or_panic(encoder.write_all(snapshot).and_then(|()| encoder.finish()).map_err(Into::into))
    }

    /// Adds a complete backup of this age, and returns its name. Its snapshot has a database's magic number
    /// and etcd's checksum, and no data.
    pub fn back_up(&self, etcd: &str, age: Duration, version: &str) -> String {
        let mut snapshot: Vec<_> = (0..=u8::MAX).cycle().take(4096).collect();
        snapshot[16..20].copy_from_slice(&0xED0C_DAED_u32.to_le_bytes());
        snapshot.extend(ring::digest::digest(&ring::digest::SHA256, &snapshot).as_ref());
        self.back_up_file(etcd, age, version, &Self::gzip(&snapshot))
    }

    /// The same with this content as its `etcd.backup.gz`.
    pub fn back_up_file(&self, etcd: &str, age: Duration, version: &str, file: &[u8]) -> String {
        let name = format!("{:.0}-000001", Timestamp::now() - age);
        self.write_bytes(&format!("backups/etcd/{etcd}/{name}/etcd.backup.gz"), file);
        let meta = json!({"etcdVersion": version}).to_string();
        self.write(&format!("backups/etcd/{etcd}/{name}/_etcd_backup.meta"), &meta);
        name
    }

    /// Puts the hash of a group's boot configuration in its user data, as kOps does after changing it.
    /// No instance becomes outdated.
    pub fn sync_user_data(&self, group: &str) {
        let config = self.read(&Self::node_config_path(group)).unwrap_or_default();
        let hash = BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, config.as_bytes()));
        self.aws.with(|world| {
            if let Some(template) = world.templates.get_mut(&format!("{group}.masters.{}", self.cluster)) {
                template.user_data =
                    format!("#!/bin/bash\ncat > kube_env.yaml <<END\nNodeupConfigHash: {hash}\nEND\n");
            }
        });
    }

    pub(crate) fn fill_etcd(&self, groups: &[GroupSetup]) {
        let base = format!("{}/{}", self.url(), self.cluster);
        let groups: Vec<_> = groups.iter().filter(|group| group.role == Role::ControlPlane).collect();
        for GroupSetup { name, .. } in &groups {
            for etcd in CLUSTERS {
                self.write(&Self::manifest_path(etcd, name), &Self::etcd_manifest(&base, etcd, name));
            }
            let config = json!({
                "KubernetesVersion": KUBERNETES_VERSION,
                "KubeletConfig": {"featureGates": {"ImageVolume": "true"}},
                "containerdConfig": {"version": "2.1.4"},
                "etcdManifests": CLUSTERS.map(|etcd| format!("{base}/{}", Self::manifest_path(etcd, name))),
            });
            self.write_yaml(&Self::node_config_path(name), &config);
            self.sync_user_data(name);
        }
        for etcd in CLUSTERS {
            let spec = json!({"memberCount": groups.len(), "etcdVersion": ETCD_VERSION}).to_string();
            self.write(&format!("backups/etcd/{etcd}/control/etcd-cluster-spec"), &spec);
            self.write(&format!("backups/etcd/{etcd}/control/etcd-cluster-created"), r#"{"timestamp":1}"#);
            self.back_up(etcd, Duration::from_mins(1), ETCD_VERSION);
        }
    }
}

/// Lists `machines`, and has each control-plane one load its manifests when it is first seen running.
pub(crate) fn booting(machines: Machines, store: Store, fleet: Fleet) -> Machines {
    let booting = move || {
        let listed = machines();
        for machine in listed.iter().filter(|it| it.role == Role::ControlPlane && it.power == Power::Running)
        {
            for etcd in CLUSTERS.into_iter().filter(|etcd| fleet.manifest(&machine.id, etcd).is_none()) {
                let text = store.read(&Store::manifest_path(etcd, &machine.group)).unwrap_or_default();
                let has_image_volumes =
                    spec(&text)["volumes"].each().any(|volume| volume["image"].is_object());
                fleet.load_manifest(&machine.id, etcd, text, has_image_volumes);
            }
        }
        listed
    };
    booting();
    Arc::new(booting)
}

fn spec(manifest: &str) -> Value {
    serde_yaml::from_str::<Value>(manifest).unwrap_or_default()["spec"].clone()
}

/// Makes a mirror pod show its manifest. An API server without the `ImageVolume` gate strips image volumes.
pub(crate) fn mirror(manifest: &str, pod: &mut Value) {
    for (key, value) in spec(manifest).as_object().into_iter().flatten() {
        pod["spec"][key] = value.clone();
    }
}
