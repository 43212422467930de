//! How to reach a cluster's instances over SSH.

use kops_model::InstanceId;

/// A cluster's instances and its bastion.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Hosts {
    /// The instances that have not terminated, by id.
    pub machines: Vec<Host>,
    /// The DNS name of the bastion's load balancer, if there is one and it can be looked up.
    pub bastion_balancer: Option<String>,
}

/// What SSH needs to know of one instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    /// The cloud's id, which the Node's provider id contains.
    pub id: InstanceId,
    /// The roles that kOps tagged it with, sorted. `master` is given as `control-plane`.
    pub roles: Vec<String>,
    /// False while it starts, stops or is stopped.
    pub running: bool,
    /// The public address of each of its network interfaces.
    pub public_addresses: Vec<String>,
    /// Its IPv6 address and then its private IPv4 address, as far as it has them.
    pub private_addresses: Vec<String>,
    /// The usual user of its image, if the image is of a known maker and can be looked up.
    pub ssh_user: Option<String>,
}
