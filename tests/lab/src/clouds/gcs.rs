//! Cloud Storage's JSON API, for a bucket whose objects have ACLs.

use std::fs;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use super::World;
use super::gce::{error, not_found};
use super::wire::{Reply, Request, page_after};
use crate::{Object, Store};

impl World {
    /// The ACL of an object. That of one which kOps wrote lets the machines read it.
    pub fn acl(&self, name: &str) -> Value {
        let mut acl = default_acl();
        acl.push(json!({"entity": "user-machines@example.test", "role": "READER"}));
        self.acls.get(name).cloned().unwrap_or(acl.into())
    }

    /// 0 if the object does not exist.
    fn generation(&self, name: &str) -> String {
        let modified =
            fs::metadata(self.object(name)).and_then(|metadata| metadata.modified()).unwrap_or(UNIX_EPOCH);
        modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string()
    }
}

fn default_acl() -> Vec<Value> {
    vec![json!({"entity": "project-owners-1", "role": "OWNER"})]
}

pub(super) fn handle(world: &mut World, request: &Request, path: &[&str]) -> Reply {
    match (request.method(), path) {
        ("GET", ["b", Store::BUCKET, "o"]) => list(world, request),
        ("POST", ["b", Store::BUCKET, "o"]) => {
            upload(world, request).unwrap_or_else(|| error(400, "invalid", "Bad upload"))
        }
        (method, ["b", Store::BUCKET, "o", name, rest @ ..]) => {
            let Ok(content) = fs::read(world.object(name)) else { return not_found(name) };
            match (method, rest) {
                ("GET", ["acl"]) => Reply::ok(json!({"items": world.acl(name)})),
                ("GET", []) if request.param("alt") == "media" => {
                    Reply::content(request, &content).with("x-goog-generation", world.generation(name))
                }
                ("GET", []) => {
                    let mut object = json!({"name": name, "generation": world.generation(name), "size": content.len().to_string()});
                    if request.param("projection") == "full" && !world.denied.iter().any(|it| it == "/acl") {
                        object["acl"] = world.acl(name);
                    }
                    Reply::ok(object)
                }
                ("DELETE", []) if fs::remove_file(world.object(name)).is_ok() => Reply::bytes(204, ""),
                _ => not_found(name),
            }
        }
        _ => not_found(request.head.uri.path()),
    }
}

fn list(world: &World, request: &Request) -> Reply {
    let all = world.objects(request.param("prefix")).into_iter();
    let all = all.map(|(name, size)| json!({"name": name, "size": size.to_string()})).collect();
    let (page, next) = page_after(all, "name", request.param("pageToken"), world.page_size);
    let (folders, items): (Vec<_>, Vec<_>) =
        page.into_iter().partition(|it| it["name"].text().ends_with('/'));
    let mut body = json!({"items": items, "prefixes": Vec::from_iter(folders.iter().map(|it| &it["name"]))});
    next.into_iter().for_each(|token| body["nextPageToken"] = token.into());
    Reply::ok(body)
}

/// A multipart upload of text. Without an ACL, the object gets the bucket's default.
fn upload(world: &mut World, request: &Request) -> Option<Reply> {
    let boundary = request.header("content-type").strip_prefix("multipart/related; boundary=")?;
    let body = format!("\r\n{}", str::from_utf8(&request.body).ok()?);
    let delimiter = format!("\r\n--{boundary}");
    let mut parts = body.split(&delimiter).filter_map(|part| Some(part.split_once("\r\n\r\n")?.1));
    let (metadata, content): (Value, _) = (serde_json::from_str(parts.next()?).ok()?, parts.next()?);
    let (name, condition) = (metadata["name"].as_str()?, request.param("ifGenerationMatch"));
    if !condition.is_empty() && condition != world.generation(name) {
        return Some(error(412, "conditionNotMet", "A precondition failed."));
    }
    world.put_object(name, content.as_bytes()).ok()?;
    world.acls.insert(name.into(), metadata.get("acl").cloned().unwrap_or(default_acl().into()));
    Some(Reply::ok(json!({"name": name, "generation": world.generation(name)})))
}
