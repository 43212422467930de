//! Lists what a cluster has on OpenStack, for a dump.

use futures::{future::LocalBoxFuture, join};
use kops_model::{Fault, InstanceId};
use serde_json::Value;

use super::{OpenStack, list, servers::Server};
use crate::{Host, Hosts, Inventory, Kind, Progress, Resource, inventory::Lister, rest::Request};

impl OpenStack {
    fn host(&self, server: &Server) -> Host {
        let group = self.groups.specs.groups.iter().find(|spec| spec.name == server.group());
        let image = group.and_then(|group| group.spec.image.as_deref()).unwrap_or_default().to_lowercase();
        let users = [("ubuntu", "ubuntu"), ("debian", "debian"), ("flatcar", "core"), ("rocky", "rocky")];
        Host {
            id: server.id(),
            roles: server.role().map(str::to_owned).into_iter().collect(),
            running: server.runs(),
            public_addresses: server.addresses("floating"),
            private_addresses: server.addresses("fixed"),
            ssh_user: users.into_iter().find(|(maker, _)| image.contains(maker)).map(|(_, user)| user.into()),
        }
    }

    async fn ports(&self) -> Result<Vec<Value>, Fault> {
        let request = Request::get(format!("list the ports of {} (Neutron)", self.cluster()), "ports");
        list(&self.neutron, request.query("tags", &format!("KubernetesCluster={}", self.cluster())), "ports")
            .await
    }

    async fn own_pools(&self) -> Result<Vec<Value>, Fault> {
        if !self.has_load_balancers {
            return Ok(Vec::new());
        }
        Ok(self.pools_with_members(&self.servers().await?).await?.own)
    }
}

impl Inventory for OpenStack {
    fn cloud_name(&self) -> &'static str {
        "OpenStack"
    }

    fn hosts(&self) -> LocalBoxFuture<'_, Result<Hosts, Fault>> {
        Box::pin(async {
            let machines = self.servers().await?.iter().map(|server| self.host(server)).collect();
            Ok(Hosts { machines, bastion_balancer: None })
        })
    }

    fn list_resources<'a>(&'a self, detailed: bool, report: &'a dyn Fn(Progress)) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            let lister = Lister { detailed, report };
            let servers = async {
                let servers = self.servers().await?;
                lister.running(servers.iter().map(|server| self.host(server)));
                Ok(servers.into_iter().map(|server| server.0).collect())
            };
            join!(
                lister.list(Kind::listed("servers", "Instance"), "id", Box::pin(servers)),
                lister.list(Kind::extra("volumes"), "id", Box::pin(self.volumes())),
                lister.list(Kind::extra("ports"), "id", Box::pin(self.ports())),
                lister.list(Kind::extra("load-balancers"), "id", Box::pin(self.api_load_balancers())),
                lister.list(Kind::extra("pools"), "id", Box::pin(self.own_pools())),
            );
        })
    }

    fn listing_section(&self, _: Kind, _: &[Resource]) -> Option<(&'static str, Value)> {
        None
    }

    fn console<'a>(&'a self, id: &'a InstanceId) -> LocalBoxFuture<'a, Result<String, Fault>> {
        Box::pin(self.console_output(id))
    }
}
