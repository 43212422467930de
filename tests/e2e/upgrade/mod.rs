//! `kubectl kops-validate upgrade`, against a real control plane and from files alone.

mod feature_gates;
mod live;
mod offline;

use kops_lab::Object;
use serde_json::Value;

/// The entries of a report's `findings` or `ignored` that have this id.
fn with_id<'a>(list: &'a Value, id: &str) -> Vec<&'a Value> {
    list.each().filter(|finding| finding["id"] == id).collect()
}
