//! Turns the stored specs of a cluster on AWS into those of one on this cloud.

use serde_json::{Value, json};

use super::{Cloud, CloudKind, PROJECT, REGION};
use crate::Store;

pub(super) const IMAGE: &str = "ubuntu-24.04";
pub(super) const MACHINE_TYPE: &str = "medium";

impl Cloud {
    pub(crate) fn adapt_specs(&self, store: &Store) {
        let (kind, groups) = self.with(|world| (world.kind, world.groups.clone()));
        let adapt_cluster = |cluster: &mut Value| {
            let spec = &mut cluster["spec"];
            spec["cloudProvider"] = kind.name().into();
            spec["api"] = json!({"loadBalancer": {"type": "Public"}});
            spec["masterPublicName"] = Value::Null;
            spec["subnets"] =
                json!([{"name": REGION, "region": REGION, "type": "Public", "cidr": "172.20.0.0/19"}]);
            match kind {
                CloudKind::Gce => spec["project"] = PROJECT.into(),
                CloudKind::OpenStack => {
                    spec["cloudConfig"] = json!({"openstack": {"loadbalancer": {"useOctavia": true}}})
                }
                CloudKind::Hetzner => {}
            }
        };
        store.edit("config", adapt_cluster);
        store.edit("cluster-completed.spec", adapt_cluster);
        for (name, group) in groups {
            store.edit(&format!("instancegroup/{name}"), |document| {
                document["metadata"]["generation"] = group.version.into();
                let spec = &mut document["spec"];
                (spec["subnets"], spec["zones"]) = (json!([REGION]), json!(group.zones));
                (spec["image"], spec["machineType"]) = (IMAGE.into(), MACHINE_TYPE.into());
            });
        }
    }

    /// Does what an edit of the group and `kops update cluster` do.
    pub(crate) fn outdate(&self, store: &Store, group: &str) {
        let version = self.with(|world| {
            world.group(group).version += 1;
            world.group(group).version
        });
        store.edit(&format!("instancegroup/{group}"), |document| {
            document["metadata"]["generation"] = version.into()
        });
    }
}
