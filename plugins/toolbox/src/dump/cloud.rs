//! The cloud's resources: kOps' listing, and a file for each kind.

use kops_cloud::{Host, Inventory, Kind, Progress, Resource};
use serde_json::{Value, json};

use super::Dump;
use crate::bundle::{Name, Status};

pub(super) async fn collect(dump: &Dump<'_>) {
    match dump.connection.inventory().await {
        Ok(cloud) => cloud.list_resources(dump.flags.saves(), &|progress| note(dump, cloud, progress)).await,
        Err(fault) => dump.bundle.fail(&Name::new(["cloud"]), fault),
    }
}

fn note(dump: &Dump<'_>, cloud: &dyn Inventory, progress: Progress) {
    let (bundle, syntax) = (dump.bundle, dump.flags.output);
    let file = |kind: Kind| Name::new(["cloud", &format!("{}.{}", kind.name, syntax.extension())]);
    match progress {
        Progress::Asked(kind) => {
            bundle.fail(&file(kind), format!("{} had not answered when the dump ended", cloud.cloud_name()))
        }
        Progress::Blocked(kind, by) => bundle.skip(&file(kind), format!("it needs {}", file(by).as_str())),
        Progress::Running(hosts) => set(dump, "instances", hosts.into_iter().map(instance).collect()),
        Progress::Answered(kind, Err(fault)) => bundle.fail(&file(kind), fault),
        Progress::Answered(kind, Ok(found)) => {
            if dump.flags.saves() {
                bundle.put_object(&file(kind), found.iter().map(|it| it.raw.clone()).collect(), syntax);
            } else {
                bundle.record(&file(kind), Status::Ok, None);
            }
            if let Some((key, section)) = cloud.listing_section(kind, &found) {
                set(dump, key, section);
            }
            list(dump, kind, found);
        }
    }
}

fn list(dump: &Dump<'_>, kind: Kind, found: Vec<Resource>) {
    let Some(listed_as) = kind.listed_as else { return };
    let earlier = dump.listing.borrow_mut().remove("resources");
    let mut all = if let Some(Value::Array(earlier)) = earlier { earlier } else { Vec::new() };
    all.extend(found.into_iter().map(|it| json!({"id": it.id, "type": listed_as, "raw": it.raw})));
    all.sort_by(|a, b| (a["type"].as_str(), a["id"].as_str()).cmp(&(b["type"].as_str(), b["id"].as_str())));
    set(dump, "resources", all.into());
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

fn set(dump: &Dump<'_>, key: &str, value: Value) {
    if !is_empty(&value) {
        dump.listing.borrow_mut().insert(key.to_owned(), value);
    }
}

/// As in kOps, one private address is given, and only for want of a public one.
fn instance(host: Host) -> Value {
    let private = host.private_addresses.first().filter(|_| host.public_addresses.is_empty());
    let fields = [
        ("name", json!(host.id.as_str())),
        ("privateAddresses", json!(private.as_slice())),
        ("publicAddresses", json!(host.public_addresses)),
        ("roles", json!(host.roles)),
        ("sshUser", json!(host.ssh_user)),
    ];
    fields.into_iter().filter(|(_, value)| !is_empty(value)).collect()
}
