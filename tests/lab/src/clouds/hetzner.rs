//! Hetzner Cloud's API, with its limit on calls.

use serde_json::{Value, json};

use super::specs::{IMAGE, MACHINE_TYPE};
use super::wire::{Reply, Request};
use super::{SECRET, Server, State, World};
use crate::{Lab, Role};

const CLUSTER_LABEL: &str = "kops.k8s.io/cluster";

fn error(status: u16, code: &str, message: &str) -> Reply {
    Reply::json(status, json!({"error": {"code": code, "message": message, "details": {}}}))
}

pub(super) fn handle(world: &mut World, request: &Request, path: &[&str]) -> Reply {
    let limit = world.calls_per_hour;
    let regained =
        world.calls.first().map_or(0.0, |first| first.at.elapsed().as_secs_f64() * f64::from(limit) / 3600.0);
    let remaining = limit.saturating_sub((world.calls.len() as u32).saturating_sub(regained as u32));
    let reply = match path {
        _ if request.header("authorization") != format!("Bearer {SECRET}") => {
            error(401, "unauthorized", "unable to authenticate")
        }
        _ if world.is_denied(request) => {
            error(403, "token_readonly", "not allowed because the token is read-only")
        }
        _ if remaining == 0 || world.is_throttled() => {
            error(429, "rate_limit_exceeded", "limit of requests reached")
        }
        ["v1", "servers", id, rest @ ..] => call_server(world, request, id, rest),
        ["v1", kind] => list(world, request, kind),
        _ => error(404, "not_found", "not found"),
    };
    reply.with("ratelimit-limit", limit).with("ratelimit-remaining", remaining)
}

fn id(world: &World, name: &str) -> u64 {
    world.kind.id_of(name).parse().unwrap_or_default()
}

fn call_server(world: &mut World, request: &Request, id: &str, path: &[&str]) -> Reply {
    let Some(server) = world.find(id) else { return error(404, "not_found", "server not found") };
    let action = |command| json!({"action": {"id": 1, "command": command, "status": "running", "progress": 0, "resources": [], "error": null}});
    match (request.method(), path) {
        ("GET" | "PUT", []) => {
            let server = server.clone();
            Reply::ok(json!({"server": show(world, &server)}))
        }
        _ if server.state == State::Deleting => {
            error(423, "locked", "the server is locked by another action")
        }
        ("POST", ["actions", "shutdown"]) => {
            server.enter(State::Stopping);
            Reply::json(201, action("shutdown_server"))
        }
        ("DELETE", []) if server.protected => error(423, "protected", "the server is protected"),
        ("DELETE", []) => {
            server.enter(State::Deleting);
            Reply::ok(action("delete_server"))
        }
        _ => error(404, "not_found", "not found"),
    }
}

fn show(world: &World, server: &Server) -> Value {
    let group = &world.groups[&server.group];
    let role = if group.role == Role::ControlPlane { "ControlPlane" } else { "Node" };
    let mut labels = json!({CLUSTER_LABEL: Lab::CLUSTER, "kops.k8s.io/instance-group": server.group, "kops.k8s.io/instance-role": role});
    if server.version != group.version {
        labels["kops.k8s.io/needs-update"] = "".into();
    }
    json!({
        "id": id(world, &server.name), "name": server.name, "labels": labels,
        "created": format!("{:.0}", server.created.display_with_offset(jiff::tz::Offset::UTC)),
        "status": match server.state {
            State::Starting => "initializing",
            State::Running => "running",
            State::Stopping => "stopping",
            State::Off | State::Failed => "off",
            State::Deleting => "deleting",
        },
        "public_net": {"ipv4": null, "ipv6": null, "floating_ips": [], "firewalls": []},
        "private_net": [{"network": 1, "ip": server.address, "alias_ips": [], "mac_address": "86:00:00:00:00:01"}],
        "protection": {"delete": server.protected, "rebuild": server.protected},
    })
}

fn list(world: &World, request: &Request, kind: &str) -> Reply {
    let labels = json!({CLUSTER_LABEL: Lab::CLUSTER});
    let mut all: Vec<_> = match kind {
        "servers" => {
            let stranger =
                json!({"id": 1, "name": "stranger", "labels": {"kops.k8s.io/instance-group": "nodes"}});
            world.servers.iter().map(|server| show(world, server)).chain([stranger]).collect()
        }
        "volumes" => {
            let volume = |(etcd, group, holder): (&str, &str, Option<&Server>)| {
                let (name, labels) = (
                    format!("{group}.etcd-{etcd}"),
                    json!({CLUSTER_LABEL: Lab::CLUSTER, "kops.k8s.io/volume-role": etcd}),
                );
                json!({"id": id(world, &name), "name": name, "labels": labels, "server": holder.map(|it| id(world, &it.name))})
            };
            world.etcd_volumes().into_iter().map(volume).collect()
        }
        "load_balancers" => {
            let public = json!({"enabled": true, "ipv4": {"ip": world.api_address, "dns_ptr": null}, "ipv6": {"ip": null, "dns_ptr": null}});
            vec![
                json!({"id": 1, "name": format!("api.{}", Lab::CLUSTER), "labels": labels, "public_net": public}),
            ]
        }
        "images" => vec![json!({"id": 1, "name": IMAGE})],
        "server_types" => vec![json!({"id": 1, "name": MACHINE_TYPE})],
        "networks" | "firewalls" => vec![json!({"id": 1, "name": Lab::CLUSTER, "labels": labels})],
        _ => return error(404, "not_found", "not found"),
    };
    if let Some((label, value)) = request.param("label_selector").split_once('=') {
        all.retain(|item| item["labels"][label] == value);
    }
    all.retain(|item| request.param("name").is_empty() || item["name"] == request.param("name"));
    let (page, size) = (request.param("page").parse().unwrap_or(1_usize).max(1), world.page_size);
    let last = all.len().div_ceil(size).max(1);
    let pages = json!({
        "page": page, "per_page": size, "previous_page": (page > 1).then(|| page - 1),
        "next_page": (page < last).then_some(page + 1), "last_page": last, "total_entries": all.len(),
    });
    Reply::ok(
        json!({kind: Vec::from_iter(all.into_iter().skip((page - 1) * size).take(size)), "meta": {"pagination": pages}}),
    )
}
