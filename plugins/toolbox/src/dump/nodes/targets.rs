//! Which machines there are, how each is reached, and which matter most.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use kops_cloud::{Host, Hosts};
use kops_kube::NodeWithAddresses;
use kops_model::{
    Fault, InstanceId, Role,
    node::{Node, instance_behind},
};
use tokio::time::timeout;

use super::ssh_config::Endpoint;
use crate::{bundle::BundlePath, dump::Dump};

/// Machines are visited in this order, and `--max-nodes` leaves out the last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    ControlPlane,
    NeverJoined,
    Unready,
    Other,
    Stopped,
}

/// A machine to collect files from. The API may know it as a Node, the cloud as an instance, or both.
pub(super) struct Target {
    pub(super) folder: BundlePath,
    pub(super) priority: Priority,
    /// Its role, its instance, and what is wrong with it.
    pub(super) description: String,
    pub(super) node: Option<String>,
    pub(super) instance: Option<InstanceId>,
    pub(super) running: bool,
    /// An `IpAddr`, so that no other text from the cluster can reach the command line of ssh.
    pub(super) address: Option<IpAddr>,
    /// Whether `address` is public, so that it needs no bastion.
    pub(super) public: bool,
    pub(super) image_user: Option<String>,
}

/// Every machine that either source knows, in the order of visits, and the cluster's jump host.
pub(super) async fn find(dump: &Dump<'_>) -> (Vec<Target>, Option<Endpoint>) {
    let (nodes, hosts) = futures::join!(
        read_or_record(dump, "registered", async {
            dump.connection.client().await?.nodes_with_addresses().await
        }),
        read_or_record(dump, "instances", async { dump.connection.inventory().await?.hosts().await }),
    );
    let bastion = hosts.as_ref().and_then(bastion);
    let machines = hosts.iter().flat_map(|hosts| &hosts.machines);
    let mut unmatched: BTreeMap<_, _> = machines.map(|host| (host.id.as_str(), host)).collect();
    let registered = nodes.iter().flatten();
    let mut targets: Vec<_> = registered
        .map(|listed| target(Some(listed), unmatched.remove(instance_of(&listed.node).as_str()), true))
        .collect();
    targets.extend(unmatched.into_values().map(|host| target(None, Some(host), nodes.is_some())));
    targets.sort_by(|a, b| (a.priority, &a.folder).cmp(&(b.priority, &b.folder)));
    (targets, bastion)
}

/// Has a timeout of its own, so that if the API or the cloud hangs, there is time to visit what the other lists.
async fn read_or_record<T>(
    dump: &Dump<'_>,
    name: &str,
    read: impl Future<Output = Result<T, Fault>>,
) -> Option<T> {
    let name = BundlePath::new(["nodes", name]);
    match timeout((dump.flags.timeout / 4).min(Duration::from_mins(1)), read).await {
        Ok(Ok(found)) => return Some(found),
        Ok(Err(fault)) => dump.bundle.fail(&name, fault),
        Err(_) => dump.bundle.fail(&name, "the list did not arrive in time"),
    }
    None
}

fn instance_of(node: &Node) -> InstanceId {
    instance_behind(&node.provider_id, node.name.as_str())
}

fn target(listed: Option<&NodeWithAddresses>, host: Option<&Host>, nodes_known: bool) -> Target {
    let node = listed.map(|listed| &listed.node);
    let host_has_role = |role| host.is_some_and(|host| has_role(host, role));
    let public = listed.and_then(|listed| listed.external_ip).or_else(|| first_ip(&host?.public_addresses));
    let address = public.or_else(|| listed?.internal_ip).or_else(|| first_ip(&host?.private_addresses));
    let running = host.is_none_or(|host| host.running);
    let priority = match node {
        _ if node.is_some_and(|node| node.role() != Role::Node)
            || host_has_role("control-plane")
            || host_has_role("apiserver") =>
        {
            Priority::ControlPlane
        }
        _ if !running => Priority::Stopped,
        None if nodes_known && !host_has_role("bastion") => Priority::NeverJoined,
        Some(node) if node.ready_status() != "True" => Priority::Unready,
        _ => Priority::Other,
    };
    let name = node.map(|node| node.name.to_string()).or(address.map(|address| address.to_string()));
    Target {
        folder: BundlePath::of_node(
            name.as_deref().or(host.map(|host| host.id.as_str())).unwrap_or_default(),
        ),
        priority,
        description: describe(node.map(|node| &**node), host, nodes_known),
        node: node.map(|node| node.name.to_string()),
        instance: host.map(|host| host.id.clone()),
        running,
        address,
        public: public.is_some(),
        image_user: host.and_then(|host| host.ssh_user.clone()),
    }
}

fn describe(node: Option<&Node>, host: Option<&Host>, nodes_known: bool) -> String {
    let role = node.map(|node| node.role().lower()).or_else(|| Some(host?.roles.first()?.as_str()));
    let trouble = match node {
        _ if host.is_some_and(|host| !host.running) => Some("not running"),
        None if nodes_known && role != Some("bastion") => Some("never joined"),
        Some(node) if !node.is_ready() => Some("not ready"),
        _ => None,
    };
    let parts = [role.or(Some("role unknown")), host.map(|host| host.id.as_str()), trouble];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The bastions' load balancer, else a bastion with a public address, else a control-plane node with one.
fn bastion(hosts: &Hosts) -> Option<Endpoint> {
    let running_with = |role| hosts.machines.iter().filter(move |host| host.running && has_role(host, role));
    let public =
        |host: &Host| Endpoint::new(first_ip(&host.public_addresses)?.to_string(), host.ssh_user.clone());
    let user = running_with("bastion").find_map(|host| host.ssh_user.clone());
    let balancer = hosts.bastion_balancer.clone().and_then(|name| Endpoint::new(name, user));
    balancer.or_else(|| running_with("bastion").chain(running_with("control-plane")).find_map(public))
}

fn has_role(host: &Host, role: &str) -> bool {
    host.roles.iter().any(|it| it == role)
}

fn first_ip(addresses: &[String]) -> Option<IpAddr> {
    addresses.iter().find_map(|address| address.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_without_a_provider_id_is_tied_to_its_instance_by_name() {
        let node = Node { name: "i-abc.eu-west-1.compute.internal".into(), ..Node::default() };
        assert_eq!(instance_of(&node).as_str(), "i-abc");
    }
}
