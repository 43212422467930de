//! `kubectl kops-etcd-manager`.

mod backups;
mod defrag;
mod file;
mod migrate;
mod recovery;
mod refusals;
mod status;

use std::{collections::BTreeMap, process::Command};

use kops_lab::{Lab, Store};

use crate::plugin::{SHORT_DELAYS, kubectl};

const SAVED: &str = "backups/kops-plugins/etcd-manifests";

pub fn etcd(lab: &Lab, args: &str) -> Command {
    kubectl(lab, &format!("kops-etcd-manager {args}"))
}

pub fn migrate(lab: &Lab, args: &str) -> Command {
    etcd(lab, &format!("migrate --yes {} {args}", SHORT_DELAYS.join(" ")))
}

fn key(path: &str) -> String {
    format!("{}/{path}", Lab::CLUSTER)
}

/// Every file of the cluster, by its path.
fn files(lab: &Lab) -> BTreeMap<String, String> {
    lab.aws().with(|world| {
        let objects = world.buckets[Store::BUCKET].objects.iter();
        objects
            .map(|(name, object)| {
                (name.replacen(&key(""), "", 1), String::from_utf8_lossy(&object.body).into())
            })
            .collect()
    })
}

/// Every file but the saved originals.
fn kops_files(lab: &Lab) -> BTreeMap<String, String> {
    files(lab).into_iter().filter(|(path, _)| !path.starts_with(SAVED)).collect()
}

pub fn remove(lab: &Lab, prefix: &str) {
    lab.aws().with(|world| {
        let objects = &mut world.buckets.get_mut(Store::BUCKET).unwrap().objects;
        objects.retain(|name, _| !name.starts_with(&key(prefix)));
    });
}

fn node(lab: &Lab, group: &str) -> String {
    lab.instances(group).remove(0)
}
