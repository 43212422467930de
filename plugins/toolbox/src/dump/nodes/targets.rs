//! Which machines there are, how each is reached, and which matter most.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use kops_cloud::{Host, Hosts};
use kops_model::{Fault, InstanceId, node::instance_behind};
use serde_json::Value;
use tokio::time::timeout;

use super::ssh_config::Endpoint;
use crate::{bundle::Name, dump::Dump};

/// The order of visits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    ControlPlane,
    NeverJoined,
    Unready,
    Other,
    Stopped,
}

/// A Node, an instance, or both.
pub(super) struct Target {
    pub(super) folder: Name,
    pub(super) rank: Rank,
    pub(super) node: Option<String>,
    pub(super) instance: Option<InstanceId>,
    pub(super) running: bool,
    /// Parsed, so that nothing else can reach ssh in its place.
    pub(super) address: Option<IpAddr>,
    pub(super) public: bool,
    pub(super) image_user: Option<String>,
}

struct Node {
    name: String,
    instance: InstanceId,
    control_plane: bool,
    ready: bool,
    external: Option<IpAddr>,
    internal: Option<IpAddr>,
}

impl Node {
    fn read(node: Value) -> Option<Self> {
        let status = |list: &str| node["status"][list].as_array().into_iter().flatten();
        let address = |kind: &str| {
            status("addresses")
                .filter(|it| it["type"] == kind)
                .find_map(|it| it["address"].as_str()?.parse().ok())
        };
        let has_role =
            |role| node["metadata"]["labels"].get(format!("node-role.kubernetes.io/{role}")).is_some();
        let name = node["metadata"]["name"].as_str()?;
        Some(Self {
            name: name.to_owned(),
            instance: instance_behind(node["spec"]["providerID"].as_str().unwrap_or_default(), name),
            control_plane: ["control-plane", "master", "api-server"].into_iter().any(has_role),
            ready: status("conditions").any(|it| it["type"] == "Ready" && it["status"] == "True"),
            external: address("ExternalIP"),
            internal: address("InternalIP"),
        })
    }
}

/// Every machine that either source knows, in the order of visits, and the cluster's jump host.
pub(super) async fn find(dump: &Dump<'_>) -> (Vec<Target>, Option<Endpoint>) {
    let (nodes, hosts) = futures::join!(
        source(dump, "registered", async {
            dump.connection.client().await?.list_served_json("/api/v1/nodes", Node::read).await
        }),
        source(dump, "instances", async { dump.connection.inventory().await?.hosts().await }),
    );
    let bastion = hosts.as_ref().and_then(bastion);
    let machines = hosts.iter().flat_map(|hosts| &hosts.machines);
    let mut unmatched: BTreeMap<_, _> = machines.map(|host| (host.id.as_str(), host)).collect();
    let registered = nodes.iter().flatten();
    let mut targets: Vec<_> =
        registered.map(|node| target(Some(node), unmatched.remove(node.instance.as_str()), true)).collect();
    targets.extend(unmatched.into_values().map(|host| target(None, Some(host), nodes.is_some())));
    targets.sort_by(|a, b| (a.rank, &a.folder).cmp(&(b.rank, &b.folder)));
    (targets, bastion)
}

/// A source that hangs must leave time to visit what the other one knows.
async fn source<T>(dump: &Dump<'_>, name: &str, read: impl Future<Output = Result<T, Fault>>) -> Option<T> {
    let name = Name::new(["nodes", name]);
    match timeout((dump.flags.timeout / 4).min(Duration::from_mins(1)), read).await {
        Ok(Ok(found)) => return Some(found),
        Ok(Err(fault)) => dump.bundle.fail(&name, fault),
        Err(_) => dump.bundle.fail(&name, "the list did not arrive in time"),
    }
    None
}

fn target(node: Option<&Node>, host: Option<&Host>, nodes_known: bool) -> Target {
    let has_role = |role| host.is_some_and(|host| plays(host, role));
    let public = node.and_then(|node| node.external).or_else(|| first(&host?.public_addresses));
    let address = public.or_else(|| node?.internal).or_else(|| first(&host?.private_addresses));
    let running = host.is_none_or(|host| host.running);
    let rank = match node {
        _ if node.is_some_and(|node| node.control_plane)
            || has_role("control-plane")
            || has_role("apiserver") =>
        {
            Rank::ControlPlane
        }
        _ if !running => Rank::Stopped,
        None if nodes_known && !has_role("bastion") => Rank::NeverJoined,
        Some(node) if !node.ready => Rank::Unready,
        _ => Rank::Other,
    };
    let name = node.map(|node| node.name.clone()).or(address.map(|address| address.to_string()));
    Target {
        folder: Name::of_node(name.as_deref().or(host.map(|host| host.id.as_str())).unwrap_or_default()),
        rank,
        node: node.map(|node| node.name.clone()),
        instance: host.map(|host| host.id.clone()),
        running,
        address,
        public: public.is_some(),
        image_user: host.and_then(|host| host.ssh_user.clone()),
    }
}

/// The bastions' load balancer, else a bastion with a public address, else a control-plane node with one.
fn bastion(hosts: &Hosts) -> Option<Endpoint> {
    let playing = |role| hosts.machines.iter().filter(move |host| host.running && plays(host, role));
    let public =
        |host: &Host| Endpoint::new(first(&host.public_addresses)?.to_string(), host.ssh_user.clone());
    let user = playing("bastion").find_map(|host| host.ssh_user.clone());
    let balancer = hosts.bastion_balancer.clone().and_then(|name| Endpoint::new(name, user));
    balancer.or_else(|| playing("bastion").chain(playing("control-plane")).find_map(public))
}

fn plays(host: &Host, role: &str) -> bool {
    host.roles.iter().any(|it| it == role)
}

fn first(addresses: &[String]) -> Option<IpAddr> {
    addresses.iter().find_map(|address| address.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_without_a_provider_id_is_tied_to_its_instance_by_name() {
        let node = serde_json::json!({"metadata": {"name": "i-abc.eu-west-1.compute.internal"}});
        assert_eq!(Node::read(node).unwrap().instance.as_str(), "i-abc");
    }
}
