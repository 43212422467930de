//! Lists what a cluster has on Hetzner Cloud, for a dump.

use futures::{future::LocalBoxFuture, join};
use kops_model::{Fault, InstanceId, Role};
use kops_provider::unsupported;
use serde_json::Value;

use super::Hetzner;
use crate::{Host, Hosts, Inventory, Kind, Progress, Resource, inventory::Lister, json};

fn host(server: &Value) -> Option<Host> {
    let role =
        json::text(&server["labels"]["kops.k8s.io/instance-role"]).and_then(|role| role.parse::<Role>().ok());
    Some(Host {
        id: json::scalar(&server["id"])?.into(),
        roles: role.map(|role| role.lower().to_owned()).into_iter().collect(),
        running: server["status"] == "running",
        public_addresses: json::scalar(&server["public_net"]["ipv4"]["ip"]).into_iter().collect(),
        private_addresses: json::items(&server["private_net"])
            .filter_map(|it| json::scalar(&it["ip"]))
            .collect(),
        ssh_user: Some("root".into()),
    })
}

impl Inventory for Hetzner {
    fn cloud_name(&self) -> &'static str {
        "Hetzner"
    }

    fn hosts(&self) -> LocalBoxFuture<'_, Result<Hosts, Fault>> {
        Box::pin(async {
            let machines = self.labelled("servers").await?.iter().filter_map(host).collect();
            Ok(Hosts { machines, bastion_balancer: None })
        })
    }

    fn list_resources<'a>(&'a self, detailed: bool, report: &'a dyn Fn(Progress)) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            let lister = Lister { detailed, report };
            let servers = async {
                self.labelled("servers").await.inspect(|found| lister.running(found.iter().filter_map(host)))
            };
            let extra = |name, kind| lister.list(Kind::extra(name), "id", Box::pin(self.labelled(kind)));
            join!(
                lister.list(Kind::listed("servers", "server"), "id", Box::pin(servers)),
                extra("volumes", "volumes"),
                extra("load-balancers", "load_balancers"),
                extra("networks", "networks"),
                extra("firewalls", "firewalls"),
            );
        })
    }

    fn listing_section(&self, _: Kind, _: &[Resource]) -> Option<(&'static str, Value)> {
        None
    }

    fn has_consoles(&self) -> bool {
        false
    }

    fn console<'a>(&'a self, id: &'a InstanceId) -> LocalBoxFuture<'a, Result<String, Fault>> {
        Box::pin(async move { Err(unsupported(format!("read the console of {id}"))) })
    }
}
