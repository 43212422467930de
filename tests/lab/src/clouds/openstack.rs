//! Keystone, Nova, Neutron and Cinder.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::specs::{IMAGE, MACHINE_TYPE};
use super::wire::{Reply, Request, page_after};
use super::{PROJECT, REGION, SECRET, Server, State, World, octavia, swift};
use crate::{Lab, Role};

/// Each service's type in the catalog, and its path.
const SERVICES: [(&str, &str); 6] = [
    ("compute", "compute/v2.1"),
    ("network", "network"),
    ("image", "image"),
    ("load-balancer", "load-balancer"),
    ("block-storage", "volume/v3"),
    ("object-store", "swift/v1/AUTH_lab"),
];

fn error(status: u16, kind: &str, message: &str) -> Reply {
    Reply::json(status, json!({kind: {"code": status, "message": message}}))
}

fn not_found() -> Reply {
    error(404, "itemNotFound", "The resource could not be found.")
}

pub(super) fn handle(world: &mut World, request: &Request, path: &[&str]) -> Reply {
    let version = |id: &str, path: &str| json!({"id": id, "status": "CURRENT", "links": [{"rel": "self", "href": format!("{}/{path}", world.url)}]});
    match path {
        ["identity", "v3", "auth", "tokens"] => return log_in(world, &request.json["auth"]),
        ["compute", "v2.1"] => {
            let mut nova = version("v2.1", "compute/v2.1");
            (nova["min_version"], nova["version"]) = ("2.1".into(), "2.47".into());
            return Reply::ok(json!({"version": nova}));
        }
        ["volume", "v3"] => return Reply::ok(json!({"versions": [version("v3.0", "volume/v3")]})),
        [service] => return Reply::ok(json!({"versions": [version("v2.0", &format!("{service}/v2.0"))]})),
        _ => {}
    }
    if !world.tokens.contains(request.header("x-auth-token")) {
        return error(401, "error", "The request you have made requires authentication.");
    }
    if world.is_denied(request) {
        return error(403, "forbidden", "Policy doesn't allow this to be performed.");
    }
    match (request.method(), path) {
        (_, ["swift", "v1", "AUTH_lab", rest @ ..]) => swift::handle(world, request, rest),
        _ if world.is_throttled() => error(429, "overLimit", "Too many requests."),
        (_, ["compute", "v2.1", "servers", rest @ ..]) => nova(world, request, rest),
        (_, ["load-balancer", "v2.0" | "v2", "lbaas", rest @ ..]) => octavia::handle(world, request, rest),
        ("GET", ["compute", "v2.1", "flavors", "detail"]) => {
            page(world, request, "flavors", vec![json!({"id": "1", "name": MACHINE_TYPE})])
        }
        ("GET", ["image", "v2", "images"]) => {
            let found = (request.param("name") == IMAGE).then(|| json!({"id": "1", "name": IMAGE}));
            page(world, request, "images", Vec::from_iter(found))
        }
        ("GET", ["volume", "v3", "volumes", "detail"]) => page(world, request, "volumes", volumes(world)),
        ("GET", ["network", "v2.0", "floatingips"]) => {
            let address = json!({"id": "address-1", "port_id": octavia::VIP_PORT, "floating_ip_address": world.api_address});
            let is_wanted = ["", octavia::VIP_PORT].contains(&request.param("port_id"));
            page(world, request, "floatingips", Vec::from_iter(is_wanted.then_some(address)))
        }
        ("GET", ["network", "v2.0", "ports"]) => {
            let port = |it: &Server| json!({"id": format!("port-{}", it.address), "device_id": world.kind.id_of(&it.name)});
            page(world, request, "ports", world.servers.iter().map(port).collect())
        }
        _ => not_found(),
    }
}

/// The catalog also has a region in which nothing answers.
fn log_in(world: &mut World, auth: &Value) -> Reply {
    let identity = &auth["identity"];
    let by_password =
        identity["password"]["user"]["password"] == SECRET && auth["scope"]["project"].is_object();
    let by_credential = identity["application_credential"]["secret"] == SECRET && auth["scope"].is_null();
    if !by_password && !by_credential {
        return error(401, "error", "The request you have made requires authentication.");
    }
    let catalog = SERVICES.map(|(kind, path)| {
        let endpoint = |region, interface, path| {
            json!({"region": region, "region_id": region, "interface": interface, "url": format!("{}/{path}", world.url)})
        };
        let endpoints = [endpoint("other", "public", "nowhere"), endpoint(REGION, "admin", "nowhere"), endpoint(REGION, "public", path)];
        json!({"type": kind, "name": kind, "endpoints": endpoints})
    });
    let token = json!({
        "expires_at": format!("{:.6}", Timestamp::now() + Duration::from_hours(1)), "catalog": catalog,
        "project": {"id": PROJECT, "name": PROJECT}, "user": {"id": "lab", "name": "lab"},
    });
    Reply::json(201, json!({"token": token})).with("x-subject-token", world.new_token())
}

fn nova(world: &mut World, request: &Request, path: &[&str]) -> Reply {
    let (id, rest) = match path {
        ["detail"] => {
            let stranger = json!({"id": "0", "name": "stranger", "status": "ACTIVE", "metadata": {"KopsInstanceGroup": "nodes"}});
            let servers = world.servers.iter().map(|it| show(world, it)).chain([stranger]).collect();
            return page(world, request, "servers", servers);
        }
        [id, rest @ ..] => (id, rest),
        [] => return not_found(),
    };
    let Some(server) = world.find(id).cloned() else { return not_found() };
    match (request.method(), rest) {
        ("GET", []) => Reply::ok(json!({"server": show(world, &server)})),
        ("POST", ["action"]) if request.json["os-getConsoleOutput"].is_object() => {
            Reply::ok(json!({"output": world.console}))
        }
        ("DELETE", []) if server.protected => {
            error(409, "conflictingRequest", &format!("Instance {id} is locked"))
        }
        ("DELETE", []) => {
            world.check_has_left_pools(&server);
            world
                .find(id)
                .filter(|it| it.state != State::Deleting)
                .into_iter()
                .for_each(|it| it.enter(State::Deleting));
            Reply::bytes(204, "")
        }
        _ => not_found(),
    }
}

fn show(world: &World, server: &Server) -> Value {
    let group = &world.groups[&server.group];
    let created = format!("{:.0}", server.created);
    let has_run = !matches!(server.state, State::Starting | State::Failed);
    let mut shown = json!({
        "id": world.kind.id_of(&server.name), "name": server.name, "created": created, "locked": server.protected,
        "status": match server.state {
            _ if server.is_in_error => "ERROR",
            State::Starting => "BUILD",
            State::Running | State::Stopping | State::Deleting => "ACTIVE",
            State::Off => "SHUTOFF",
            State::Failed => "ERROR",
        },
        "OS-EXT-STS:task_state": (server.state == State::Deleting).then_some("deleting"),
        "OS-EXT-STS:power_state": u8::from(server.state == State::Running),
        "OS-SRV-USG:launched_at": has_run.then(|| created.replace('Z', ".000000")),
        "OS-EXT-SRV-ATTR:user_data": SECRET,
        "addresses": {Lab::CLUSTER: [{"addr": server.address, "version": 4, "OS-EXT-IPS:type": "fixed"}]},
        "metadata": {
            "k8s": Lab::CLUSTER, "KopsInstanceGroup": server.group, "cluster_generation": "0",
            "ig_generation": server.version.to_string(),
            "KopsRole": if group.role == Role::ControlPlane { "ControlPlane".into() } else { format!("{:?}", group.role) },
        },
    });
    if server.state == State::Failed {
        shown["fault"] = json!({"code": 500, "message": group.launch_error});
    }
    shown
}

fn volumes(world: &World) -> Vec<Value> {
    let volume = |(etcd, group, holder): (&str, &str, Option<&Server>)| {
        json!({
            "id": format!("{group}-{etcd}"), "metadata": {"KubernetesCluster": Lab::CLUSTER, format!("k8s.io/etcd/{etcd}"): "a/a"},
            "attachments": Vec::from_iter(holder.map(|it| json!({"server_id": world.kind.id_of(&it.name)}))),
        })
    };
    world.etcd_volumes().into_iter().map(volume).collect()
}

pub(super) fn page(world: &World, request: &Request, key: &str, all: Vec<Value>) -> Reply {
    let (items, next) = page_after(all, "id", request.param("marker"), world.page_size);
    let mut body = json!({key: items});
    if let Some(marker) = next {
        let href = format!("{}{}?marker={marker}", world.url, request.head.uri.path());
        body[format!("{key}_links")] = json!([{"rel": "next", "href": href}]);
    }
    Reply::ok(body)
}
