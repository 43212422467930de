//! OpenStack. It has no groups: a server's metadata names its cluster and its instance group.

mod inventory;
mod login;
mod pools;
mod provider;
mod servers;
mod settings;

use std::{collections::BTreeMap, sync::Mutex};

use kops_model::{Fault, GroupName, spec::GroupSpec};
use serde_json::Value;

use self::{login::Api, pools::Pools, servers::Server};
use crate::{
    ConnectOptions, json,
    rest::{Client, Page, Request, Response},
    server_groups::ServerGroups,
};

/// One cluster's resources on OpenStack.
#[derive(Debug)]
pub struct OpenStack {
    nova: Client,
    neutron: Client,
    octavia: Client,
    cinder: Client,
    glance: Client,
    groups: ServerGroups,
    /// `metadata.generation` of the stored Cluster and of each InstanceGroup.
    cluster_generation: u64,
    group_generations: BTreeMap<GroupName, u64>,
    /// Whether the spec has `cloudConfig.openstack.loadbalancer`.
    has_load_balancers: bool,
    /// As they were last read.
    servers: Mutex<Vec<Server>>,
    pools: Mutex<Pools>,
}

impl OpenStack {
    /// Makes no call.
    pub(crate) fn connect(options: &ConnectOptions<'_>) -> Result<Self, Fault> {
        let documents = (options.documents)();
        if documents.cluster.is_null() {
            return Err(options.rejected("on OpenStack, only the state store has the groups' sizes".into()));
        }
        let config = &documents.cluster["spec"]["cloudConfig"]["openstack"];
        let client = |api| login::client(api, options.sessions, config["insecureSkipVerify"] == true);
        let generation = |document: &Value| document["metadata"]["generation"].as_u64().unwrap_or(0);
        Ok(Self {
            nova: client(Api::Nova),
            neutron: client(Api::Neutron),
            octavia: client(Api::Octavia),
            cinder: client(Api::Cinder),
            glance: client(Api::Glance),
            groups: ServerGroups::new(options),
            cluster_generation: generation(&documents.cluster),
            group_generations: documents
                .groups
                .iter()
                .map(|(name, group)| (name.clone(), generation(group)))
                .collect(),
            has_load_balancers: !config["loadbalancer"].is_null(),
            servers: Mutex::default(),
            pools: Mutex::default(),
        })
    }

    fn cluster(&self) -> &str {
        self.groups.cluster()
    }

    /// The volumes that have the cluster's name in their metadata.
    async fn volumes(&self) -> Result<Vec<Value>, Fault> {
        let request =
            Request::get(format!("list the volumes of {} (Cinder)", self.cluster()), "volumes/detail");
        let mut volumes = list(&self.cinder, request, "volumes").await?;
        volumes.retain(|volume| volume["metadata"]["KubernetesCluster"] == self.cluster());
        Ok(volumes)
    }

    /// kOps finds both by name, and needs exactly one image.
    async fn what_is_missing(&self, spec: &GroupSpec) -> Result<Option<String>, Fault> {
        if let Some(name) = &spec.machine_type {
            let flavors =
                list(&self.nova, Request::get("list the flavors (Nova)", "flavors/detail"), "flavors")
                    .await?;
            if flavors.iter().all(|flavor| flavor["name"] != *name) {
                return Ok(Some(format!("flavor {name:?}")));
            }
        }
        let Some(name) = &spec.image else { return Ok(None) };
        let request = Request::get(format!("find the image {name} (Glance)"), "images").query("name", name);
        let images = list(&self.glance, request, "images").await?;
        Ok((images.len() != 1).then(|| format!("single image named {name:?}")))
    }

    async fn api_load_balancers(&self) -> Result<Vec<Value>, Fault> {
        if !self.has_load_balancers {
            return Ok(Vec::new());
        }
        let public_name =
            self.groups.specs.cluster.spec.master_public_name.clone().filter(|name| !name.is_empty());
        let name = public_name.unwrap_or_else(|| format!("api.{}", self.cluster()));
        let request = Request::get(format!("find the load balancer {name} (Octavia)"), "lbaas/loadbalancers");
        list(&self.octavia, request.query("name", &name), "loadbalancers").await
    }

    /// The floating IP of the API's load balancer. Without one, an address of the control plane.
    pub(crate) async fn api_host(&self) -> Result<Option<String>, Fault> {
        if !self.has_load_balancers {
            let servers = self.servers().await?;
            let control_plane = servers.iter().filter(|it| it.role() == Some("control-plane") && it.runs());
            return Ok(control_plane.flat_map(|server| server.addresses("fixed")).min());
        }
        for port in self.api_load_balancers().await?.iter().filter_map(|it| json::text(&it["vip_port_id"])) {
            let request = Request::get(
                format!("find the API's address of {} (Neutron)", self.cluster()),
                "floatingips",
            );
            let addresses = list(&self.neutron, request.query("port_id", port), "floatingips").await?;
            if let Some(address) = addresses.iter().find_map(|it| json::scalar(&it["floating_ip_address"])) {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }
}

/// Every page of the list `key`. The next page begins after the last id, which is also what its link says.
async fn list(client: &Client, request: Request, key: &str) -> Result<Vec<Value>, Fault> {
    let parse = |response: &Response| {
        let mut body: Value = response.json()?;
        let has_more = json::items(&body[format!("{key}_links")]).any(|link| link["rel"] == "next");
        let Some(Value::Array(items)) = body.get_mut(key).map(Value::take) else {
            return Err(response.unexpected(&format!("it has no {key}")));
        };
        let next = items.last().filter(|_| has_more).and_then(|last| json::scalar(&last["id"]));
        Ok(Page { items, next })
    };
    client.read_pages(&request, "marker", parse).await
}
