//! The cloud's resources: kOps' listing, and a file for each kind.

use kops_cloud::{Host, Inventory, Kind, Progress};
use serde_json::{Value, json};

use super::Dump;
use crate::bundle::{BundlePath, Status};

pub(super) async fn collect(dump: &Dump<'_>) {
    match dump.connection.inventory().await {
        Ok(cloud) => {
            cloud.list_resources(dump.flags.saves(), &|progress| record_progress(dump, cloud, progress)).await
        }
        Err(fault) => dump.bundle.fail(&BundlePath::new(["cloud"]), fault),
    }
}

fn record_progress(dump: &Dump<'_>, cloud: &dyn Inventory, progress: Progress) {
    let (bundle, syntax) = (dump.bundle, dump.flags.output);
    let file = |kind: Kind| BundlePath::new(["cloud", &format!("{}.{}", kind.name, syntax.extension())]);
    match progress {
        Progress::Asked(kind) => {
            bundle.fail(&file(kind), format!("{} had not answered when the dump ended", cloud.cloud_name()))
        }
        Progress::Blocked(kind, by) => bundle.skip(&file(kind), format!("it needs {}", file(by).as_str())),
        Progress::Running(hosts) => {
            set_section(dump, "instances", hosts.into_iter().map(listed_instance).collect())
        }
        Progress::Answered(kind, Err(fault)) => bundle.fail(&file(kind), fault),
        Progress::Answered(kind, Ok(found)) => {
            if dump.flags.saves() {
                bundle.save_object(&file(kind), found.iter().map(|it| it.raw.clone()).collect(), syntax);
            } else {
                bundle.record(&file(kind), Status::Ok, None);
            }
            if let Some((key, section)) = cloud.listing_section(kind, &found) {
                set_section(dump, key, section);
            }
            add_resources(dump, found.into_iter().filter_map(|it| cloud.listing_entry(kind, it)));
        }
    }
}

/// Adds to `resources` in the listing, which stays sorted by type and id.
fn add_resources(dump: &Dump<'_>, entries: impl Iterator<Item = Value>) {
    let earlier = dump.listing.borrow_mut().remove("resources");
    let mut all = if let Some(Value::Array(earlier)) = earlier { earlier } else { Vec::new() };
    all.extend(entries);
    all.sort_by(|a, b| (a["type"].as_str(), a["id"].as_str()).cmp(&(b["type"].as_str(), b["id"].as_str())));
    set_section(dump, "resources", all.into());
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

fn set_section(dump: &Dump<'_>, key: &str, value: Value) {
    if !is_empty(&value) {
        dump.listing.borrow_mut().insert(key.to_owned(), value);
    }
}

/// As in kOps, one private address is given, and only if there is no public one.
fn listed_instance(host: Host) -> Value {
    let private = if host.public_addresses.is_empty() { host.private_addresses.first() } else { None };
    let fields = [
        ("name", json!(host.id.as_str())),
        ("privateAddresses", json!(private.as_slice())),
        ("publicAddresses", json!(host.public_addresses)),
        ("roles", json!(host.roles)),
        ("sshUser", json!(host.ssh_user)),
    ];
    fields.into_iter().filter(|(_, value)| !is_empty(value)).collect()
}
