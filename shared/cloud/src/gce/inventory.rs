//! Lists what a cluster has on GCE, for a dump.

use std::collections::BTreeSet;

use futures::{future::LocalBoxFuture, join};
use kops_model::{Fault, InstanceId};
use serde_json::{Value, json};

use super::{
    Gce,
    fleet::metadata,
    machines::Placement,
    names::{self, last_segment},
};
use crate::{
    Host, Hosts, Inventory, Kind, Progress, Resource,
    inventory::Lister,
    json, locked,
    rest::{Request, segment},
};

const INSTANCES: Kind = Kind::listed("instances", "Instance");
const NETWORKS: Kind = Kind::listed("networks", "Network");
const SUBNETS: Kind = Kind::listed("subnets", "Subnet");
/// Other metadata, such as the user data, may hold credentials.
const HARMLESS_METADATA: [&str; 4] =
    ["cluster-name", "created-by", "instance-template", "kops-k8s-io-instance-group-name"];

fn drop_private_metadata(owner: &mut Value) {
    if let Some(Value::Array(items)) = owner.pointer_mut("/metadata/items") {
        items.retain(|item| HARMLESS_METADATA.iter().any(|key| item["key"] == *key));
    }
}

fn host(instance: &Value) -> Option<Host> {
    let labels = instance["labels"].as_object().into_iter().flatten();
    let roles = labels.filter_map(|(key, _)| key.strip_prefix("k8s-io-role-"));
    let roles: BTreeSet<_> =
        roles.map(|role| if role == "master" { "control-plane" } else { role }).collect();
    let interfaces = || json::items(&instance["networkInterfaces"]);
    let public = interfaces().flat_map(|it| json::items(&it["accessConfigs"])).map(|config| &config["natIP"]);
    let private = interfaces().flat_map(|it| [&it["networkIP"], &it["ipv6Address"]]);
    let mut licenses = json::items(&instance["disks"]).flat_map(|disk| json::items(&disk["licenses"]));
    let is_ubuntu = licenses.any(|license| json::text(license).is_some_and(|url| url.contains("ubuntu")));
    Some(Host {
        // A Node's provider id has only the name.
        id: json::text(&instance["name"])?.into(),
        roles: roles.into_iter().map(str::to_owned).collect(),
        running: instance["status"] == "RUNNING",
        public_addresses: public.filter_map(json::scalar).collect(),
        private_addresses: private.filter_map(json::scalar).collect(),
        ssh_user: Some(if is_ubuntu { "ubuntu" } else { "admin" }.into()),
    })
}

impl Gce {
    fn is_ours(&self, owner: &Value) -> bool {
        metadata(owner, "cluster-name").map(str::trim) == Some(self.cluster())
    }

    async fn whole_instances(&self) -> Result<Vec<Value>, Fault> {
        let mut instances: Vec<Value> =
            self.list_in_region("instances", |request| self.labelled(request)).await?;
        instances.retain(|instance| self.is_ours(instance));
        for instance in &mut instances {
            drop_private_metadata(instance);
            if let (Some(name), Some(zone)) = (json::scalar(&instance["name"]), json::text(&instance["zone"]))
            {
                let placement = Placement { zone: last_segment(zone).into(), group: None };
                locked(&self.cache).placements.entry(name).or_insert(placement);
            }
        }
        Ok(instances)
    }

    async fn whole_templates(&self) -> Result<Vec<Value>, Fault> {
        let mut templates: Vec<Value> = self.list(self.list_templates(), "items").await?;
        templates.retain(|template| self.is_ours(&template["properties"]));
        templates.iter_mut().filter_map(|it| it.get_mut("properties")).for_each(drop_private_metadata);
        Ok(templates)
    }

    /// Each with its members and their launch errors.
    async fn whole_managed_groups(&self) -> Result<Vec<Value>, Fault> {
        let mut found = Vec::new();
        for (_, group) in self.managed_groups().await? {
            let step = format!("read {} (compute.instanceGroupManagers.get)", group.name);
            let path = self.group_path(&group, "");
            let mut whole =
                Value::Object(self.api.read_json(&Request::get(step, path.trim_end_matches('/'))).await?);
            whole["managedInstances"] =
                self.list::<Value>(self.list_members(&group), "managedInstances").await?.into();
            found.push(whole);
        }
        Ok(found)
    }

    /// The resources of a `kind` whose `field` names the cluster's network.
    async fn in_network(&self, scope: &str, kind: &str, field: &str) -> Result<Vec<Value>, Fault> {
        let step = format!("list the {kind} of {} (compute.{kind}.list)", self.cluster());
        let path = format!("projects/{}/{scope}/{kind}", segment(&self.network_project));
        let network = self.network.clone().unwrap_or_else(|| names::network(self.cluster()));
        let mut all: Vec<Value> = self.list(Request::get(step, path), "items").await?;
        all.retain(|it| json::text(&it[field]).map(last_segment) == Some(&network));
        Ok(all)
    }
}

impl Inventory for Gce {
    fn cloud_name(&self) -> &'static str {
        "GCE"
    }

    fn hosts(&self) -> LocalBoxFuture<'_, Result<Hosts, Fault>> {
        Box::pin(async {
            let machines = self.whole_instances().await?.iter().filter_map(host).collect();
            Ok(Hosts { machines, bastion_balancer: None })
        })
    }

    fn list_resources<'a>(&'a self, detailed: bool, report: &'a dyn Fn(Progress)) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            let (lister, region) =
                (Lister { detailed, report }, format!("regions/{}", segment(&self.region)));
            let instances = async {
                self.whole_instances().await.inspect(|found| lister.running(found.iter().filter_map(host)))
            };
            join!(
                lister.list(INSTANCES, "name", Box::pin(instances)),
                lister.list(NETWORKS, "name", Box::pin(self.in_network("global", "networks", "name"))),
                lister.list(SUBNETS, "name", Box::pin(self.in_network(&region, "subnetworks", "network"))),
                lister.list(
                    Kind::extra("firewalls"),
                    "name",
                    Box::pin(self.in_network("global", "firewalls", "network"))
                ),
                lister.list(
                    Kind::extra("managed-instance-groups"),
                    "name",
                    Box::pin(self.whole_managed_groups())
                ),
                lister.list(Kind::extra("instance-templates"), "name", Box::pin(self.whole_templates())),
                lister.list(Kind::extra("disks"), "name", Box::pin(self.disks())),
                lister.list(Kind::extra("forwarding-rules"), "name", Box::pin(self.forwarding_rules())),
            );
        })
    }

    fn listing_section(&self, kind: Kind, found: &[Resource]) -> Option<(&'static str, Value)> {
        match kind {
            NETWORKS => Some(("vpc", json!({"id": found.first()?.id}))),
            SUBNETS => Some(("subnets", found.iter().map(|it| json!({"id": it.id})).collect())),
            _ => None,
        }
    }

    /// On GCE, kOps lists only the instances there, and wraps them in nothing.
    fn listing_entry(&self, kind: Kind, resource: Resource) -> Option<Value> {
        (kind == INSTANCES).then_some(resource.raw)
    }

    fn console<'a>(&'a self, id: &'a InstanceId) -> LocalBoxFuture<'a, Result<String, Fault>> {
        Box::pin(self.serial_port(id))
    }
}
