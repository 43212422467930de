//! Compute Engine's API, and the exchange of a federated identity for a token.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::managed_groups::template_name;
use super::wire::{Reply, Request, page_after};
use super::{PROJECT, REGION, SECRET, Server, State, World, gcs};
use crate::{Lab, Object, Role, Store};

pub(super) fn error(status: u16, reason: &str, message: &str) -> Reply {
    let errors = [json!({"domain": "global", "reason": reason, "message": message})];
    Reply::json(status, json!({"error": {"code": status, "message": message, "errors": errors}}))
}

pub(super) fn not_found(name: &str) -> Reply {
    error(404, "notFound", &format!("The resource '{name}' was not found"))
}

/// The URLs in replies have another host than the API.
pub(super) fn link(path: &str) -> String {
    format!("https://www.googleapis.com/compute/v1/projects/{PROJECT}/{path}")
}

pub(super) fn id(server: &Server) -> String {
    (7_000_000_000_000_000_000 + server.number).to_string()
}

pub(super) fn status(server: &Server) -> &'static str {
    match server.state {
        State::Starting => "STAGING",
        State::Running => "RUNNING",
        State::Stopping | State::Deleting => "STOPPING",
        State::Off | State::Failed => "TERMINATED",
    }
}

fn dashed_name() -> String {
    Lab::CLUSTER.replace('.', "-")
}

pub(super) fn handle(world: &mut World, request: &Request, path: &[&str]) -> Reply {
    if path == ["token"] {
        if !String::from_utf8_lossy(&request.body).contains(SECRET) {
            return Reply::json(400, json!({"error": "invalid_grant"}));
        }
        return Reply::ok(json!({
            "access_token": world.new_token(), "token_type": "Bearer", "expires_in": 3600,
            "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
        }));
    }
    if !world.tokens.contains(request.header("authorization").trim_start_matches("Bearer ")) {
        return error(401, "authError", "Invalid Credentials");
    }
    if world.is_denied(request) {
        return error(403, "forbidden", "A required permission is missing");
    }
    match path {
        ["storage", "v1", rest @ ..] | ["upload", "storage", "v1", rest @ ..] => {
            gcs::handle(world, request, rest)
        }
        _ if world.is_throttled() => error(403, "rateLimitExceeded", "Rate Limit Exceeded"),
        ["compute", "v1", "projects", PROJECT, rest @ ..] => compute(world, request, rest),
        _ => not_found(request.head.uri.path()),
    }
}

fn compute(world: &mut World, request: &Request, path: &[&str]) -> Reply {
    let network = link(&format!("global/networks/{}", dashed_name()));
    let in_network =
        |name: &str| vec![json!({"name": format!("{name}-{}", dashed_name()), "network": network})];
    let items = match (request.method(), path) {
        (_, ["zones", zone, "instanceGroupManagers", name, method @ ..]) => {
            return world.call_managed_group(request, zone, name, &method.concat());
        }
        ("POST", ["zones", _, "operations", name, "wait"]) => {
            return world.operations.get(*name).cloned().map_or_else(|| not_found(name), Reply::ok);
        }
        ("GET", ["zones", zone, "instances", name, rest @ ..]) => {
            return match (world.servers.iter().find(|it| it.name == *name && it.zone == *zone), rest) {
                (Some(server), []) => Reply::ok(only_fields(request, instance(world, server))),
                (Some(_), ["serialPort"]) => Reply::ok(json!({"contents": world.console})),
                _ => not_found(name),
            };
        }
        ("GET", ["zones"]) => {
            let zones = "abc".chars().map(|letter| format!("{REGION}-{letter}")).chain(["other1-a".into()]);
            zones.map(|name| json!({"name": name})).collect()
        }
        ("GET", ["zones", zone, _]) if world.unreachable_zone.as_deref() == Some(zone) => {
            return error(503, "backendError", "The zone is unavailable");
        }
        ("GET", ["zones", zone, kind]) => in_zone(world, zone, kind),
        ("GET", ["global", "instanceTemplates"]) => templates(world),
        ("GET", ["global", "networks"]) => vec![json!({"name": "default"}), json!({"name": dashed_name()})],
        ("GET", ["global", "firewalls"]) => in_network("https-api"),
        ("GET", ["regions", REGION, "subnetworks"]) => in_network(REGION),
        ("GET", ["regions", REGION, "forwardingRules"]) => {
            let rule = |name: &str, scheme, address: &str| json!({"name": name, "loadBalancingScheme": scheme, "IPAddress": address, "labels": labels()});
            vec![
                rule("api-internal", "INTERNAL", "127.0.0.0"),
                rule("api-public", "EXTERNAL", &world.api_address),
            ]
        }
        _ => return not_found(request.head.uri.path()),
    };
    page(world, request, "items", items)
}

fn labels() -> Value {
    json!({"k8s-io-cluster-name": dashed_name()})
}

/// Its user data has the hash of the boot configuration in the store, as after `kops update cluster`.
fn metadata(world: &World, group: &str) -> Value {
    let config = fs::read(world.object(&format!("{}/{}", Lab::CLUSTER, Store::node_config_path(group))));
    let hash =
        BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, &config.unwrap_or_default()));
    json!({"items": [
        {"key": "cluster-name", "value": Lab::CLUSTER},
        {"key": "kops-k8s-io-instance-group-name", "value": group},
        {"key": "user-data", "value": format!("#!/bin/bash\n# {SECRET}\nNodeupConfigHash: {hash}\n")},
    ]})
}

fn instance(world: &World, server: &Server) -> Value {
    let mut labels = labels();
    let roles: &[&str] = match world.groups[&server.group].role {
        Role::ControlPlane => &["control-plane", "master"],
        Role::ApiServer => &["apiserver"],
        Role::Node => &["node"],
        Role::Bastion => &["bastion"],
    };
    roles.iter().for_each(|role| labels[format!("k8s-io-role-{role}")] = json!(role));
    json!({
        "kind": "compute#instance", "id": id(server), "name": server.name, "status": status(server),
        "zone": link(&format!("zones/{}", server.zone)), "labels": labels, "metadata": metadata(world, &server.group),
        "creationTimestamp": format!("{:.3}", server.created.display_with_offset(jiff::tz::offset(-8))),
        "networkInterfaces": [{"networkIP": server.address}],
        "disks": [{"boot": true, "licenses": ["https://www.googleapis.com/compute/v1/projects/ubuntu-os-cloud/global/licenses/ubuntu-2404-lts"]}],
    })
}

fn templates(world: &World) -> Vec<Value> {
    let versions =
        world.groups.iter().flat_map(|(name, group)| (1..=group.version).map(move |version| (name, version)));
    let template = |(group, version): (&String, u64)| json!({"name": template_name(group, version), "properties": {"metadata": metadata(world, group)}});
    versions.map(template).collect()
}

fn disks(world: &World) -> Vec<Value> {
    let disk = |(etcd, group, holder): (&str, &str, Option<&Server>)| {
        let (zone, mut labels) = (&world.groups[group].zones[0], labels());
        labels[format!("k8s-io-etcd-{etcd}")] = "a-2fa".into();
        let users = Vec::from_iter(holder.map(|it| link(&format!("zones/{zone}/instances/{}", it.name))));
        json!({"name": format!("{group}-etcd-{etcd}"), "zone": link(&format!("zones/{zone}")), "labels": labels, "users": users})
    };
    world.etcd_volumes().into_iter().map(disk).collect()
}

fn in_zone(world: &World, zone: &str, kind: &str) -> Vec<Value> {
    let mut all: Vec<_> = match kind {
        "instances" => world.servers.iter().map(|server| instance(world, server)).collect(),
        "disks" => disks(world),
        _ => {
            let places =
                world.groups.iter().flat_map(|(name, it)| it.zones.iter().map(move |zone| (name, zone)));
            places.map(|(group, zone)| world.show_managed_group(group, zone)).collect()
        }
    };
    all.retain(|item| item["zone"].text().ends_with(zone));
    all
}

/// An empty list is left out of the answer.
pub(super) fn page(world: &World, request: &Request, key: &str, mut all: Vec<Value>) -> Reply {
    if let Some((label, value)) =
        request.param("filter").strip_prefix("labels.").and_then(|it| it.split_once('='))
    {
        all.retain(|item| item["labels"][label] == value);
    }
    let (items, next) = page_after(all, "name", request.param("pageToken"), world.page_size);
    let mut body = next.map_or(json!({}), |token| json!({"nextPageToken": token}));
    if !items.is_empty() {
        body[key] = items.into_iter().map(|item| only_fields(request, item)).collect();
    }
    Reply::ok(body)
}

/// Keeps those of a resource's own fields that `fields` names.
fn only_fields(request: &Request, mut resource: Value) -> Value {
    let wanted: Vec<_> =
        request.param("fields").split([',', '(', ')', '/']).filter(|it| !it.is_empty()).collect();
    if let (Some(fields), false) = (resource.as_object_mut(), wanted.is_empty()) {
        fields.retain(|name, _| wanted.contains(&name.as_str()));
    }
    resource
}
