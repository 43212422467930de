//! Swift. Like the real one, it ignores `If-Match`.

use std::fs;

use serde_json::json;

use super::World;
use super::wire::{Reply, Request, page_after};
use crate::{Object, Store};

pub(super) fn handle(world: &mut World, request: &Request, path: &[&str]) -> Reply {
    let not_found = || Reply::bytes(404, "<html><h1>Not Found</h1></html>");
    let [Store::BUCKET, name @ ..] = path else { return not_found() };
    let name = name.join("/");
    match request.method() {
        "GET" if name.is_empty() => {
            let all = world.objects(request.param("prefix")).into_iter();
            let all = all.map(|(name, size)| json!({"name": name, "bytes": size})).collect();
            let (page, _) = page_after(all, "name", request.param("marker"), world.page_size);
            let entries = page
                .into_iter()
                .map(|it| if it["name"].text().ends_with('/') { json!({"subdir": it["name"]}) } else { it });
            Reply::ok(entries.collect())
        }
        "GET" | "HEAD" => {
            fs::read(world.object(&name)).map_or_else(|_| not_found(), |it| Reply::content(request, &it))
        }
        "PUT" if world.put_object(&name, &request.body).is_ok() => Reply::bytes(201, ""),
        "DELETE" if fs::remove_file(world.object(&name)).is_ok() => Reply::bytes(204, ""),
        _ => not_found(),
    }
}
