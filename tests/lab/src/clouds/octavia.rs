//! Octavia: the pool of the API, which kOps keeps, and that of a Service, which the cloud controller keeps.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::openstack::page;
use super::wire::{Reply, Request};
use super::{CloudKind, Server, State, World};
use crate::{Lab, Role};

pub(super) const VIP_PORT: &str = "port-of-the-api";
const API_POOL: &str = "api";
const SERVICE_POOL: &str = "service";
/// How long open connections go on after a member has got the weight 0.
const CONNECTIONS_LAST: Duration = Duration::from_secs(19);
/// How long a load balancer refuses changes after one.
const UPDATE_TIME: Duration = Duration::from_millis(300);

pub(super) struct PoolMember {
    pool: &'static str,
    name: String,
    address: String,
    weight: u64,
    changed: Instant,
}

impl PoolMember {
    fn new(pool: &'static str, name: String, server: &Server) -> Self {
        Self { pool, name, address: server.address.clone(), weight: 1, changed: Instant::now() }
    }
}

impl World {
    /// The names of the members that have the weight 0.
    pub fn drained_members(&self) -> Vec<String> {
        self.pool_members.iter().filter(|it| it.weight == 0).map(|it| it.name.clone()).collect()
    }

    fn servers_of(&self, role: Role) -> impl Iterator<Item = &Server> {
        self.servers.iter().filter(move |it| self.groups[&it.group].role == role)
    }

    /// What kOps' apply does: each control-plane group has a member, with the weight 1.
    pub(super) fn add_api_members(&mut self) {
        let servers = self.servers_of(Role::ControlPlane).filter(|_| self.kind == CloudKind::OpenStack);
        let members: Vec<_> = servers
            .map(|it| PoolMember::new(API_POOL, format!("{}-{}", Lab::CLUSTER, it.group), it))
            .collect();
        self.pool_members.retain(|member| member.pool != API_POOL);
        self.pool_members.extend(members);
    }

    pub(super) fn follow_nodes_in_service_pool(&mut self) {
        let workers =
            self.servers_of(Role::Node).filter(|it| self.has_service_pool && it.state == State::Running);
        let mut wanted: Vec<_> =
            workers.map(|it| PoolMember::new(SERVICE_POOL, it.name.clone(), it)).collect();
        self.pool_members
            .retain(|it| it.pool != SERVICE_POOL || wanted.iter().any(|other| other.name == it.name));
        wanted.retain(|it| self.pool_members.iter().all(|other| other.name != it.name));
        self.pool_members.extend(wanted);
    }

    /// A pool's only member may stay, since nothing else could serve.
    pub(super) fn check_has_left_pools(&mut self, server: &Server) {
        let has_traffic = |it: &PoolMember| it.weight > 0 || it.changed.elapsed() < CONNECTIONS_LAST;
        for member in self.pool_members.iter().filter(|it| it.address == server.address && has_traffic(it)) {
            if server.state == State::Running
                && self.pool_members.iter().filter(|it| it.pool == member.pool).count() > 1
            {
                self.violations
                    .push(format!("{} was deleted with traffic from the pool {}", server.name, member.pool));
            }
        }
    }

    fn show_pool_member(&self, member: &PoolMember) -> Value {
        let runs = self.servers.iter().any(|it| it.address == member.address && it.state == State::Running);
        let is_pending = member.weight == 0 && member.changed.elapsed() < UPDATE_TIME;
        json!({
            "id": member.name, "name": member.name, "address": member.address, "weight": member.weight,
            "protocol_port": if member.pool == API_POOL { 443 } else { 30_080 }, "admin_state_up": true,
            "provisioning_status": if is_pending { "PENDING_UPDATE" } else { "ACTIVE" },
            "operating_status": if !runs { "ERROR" } else if member.weight == 0 { "DRAINING" } else { "ONLINE" },
        })
    }
}

pub(super) fn handle(world: &mut World, request: &Request, path: &[&str]) -> Reply {
    let error =
        |status, message: &str| Reply::json(status, json!({"faultcode": "Client", "faultstring": message}));
    match (request.method(), path) {
        ("GET", ["loadbalancers"]) => {
            let name = format!("api.{}", Lab::CLUSTER);
            let balancer = json!({"id": "balancer-1", "name": name, "vip_port_id": VIP_PORT});
            page(
                world,
                request,
                "loadbalancers",
                Vec::from_iter(["", &name].contains(&request.param("name")).then_some(balancer)),
            )
        }
        ("GET", ["pools"]) => page(
            world,
            request,
            "pools",
            [API_POOL, SERVICE_POOL].map(|id| json!({"id": id, "name": id})).into(),
        ),
        ("GET", ["pools", pool, "members"]) => {
            let members = world.pool_members.iter().filter(|member| member.pool == *pool);
            page(world, request, "members", members.map(|member| world.show_pool_member(member)).collect())
        }
        ("PUT", ["pools", ..]) if Instant::now() < world.balancer_busy_until => {
            error(409, "The load balancer is immutable and cannot be updated.")
        }
        ("PUT", ["pools", pool, "members", id]) => {
            let index = world.pool_members.iter().position(|it| it.pool == *pool && it.name == *id);
            let (Some(index), Some(weight)) = (index, request.json["member"]["weight"].as_u64()) else {
                return error(404, "The member was not found.");
            };
            (world.pool_members[index].weight, world.pool_members[index].changed) = (weight, Instant::now());
            world.balancer_busy_until = Instant::now() + UPDATE_TIME;
            Reply::ok(json!({"member": world.show_pool_member(&world.pool_members[index])}))
        }
        _ => error(404, "Not Found"),
    }
}
