//! `kops-rolling-update reconcile`, with a stand-in for kOps.

mod add_ons;
mod refusals;
mod stand_in;
mod steering;
mod upgrade;

use kops_lab::Lab;
use serde_json::json;

use self::stand_in::{StandIn, set_kubernetes_in_spec};

const OLD: &str = "1.33.5";
/// The version of the lab's API server.
const NEW: &str = "1.34.3";

/// A cluster at [`OLD`] whose spec has been edited to [`NEW`], and a kOps that supports that.
fn before_upgrade(lab: &Lab) -> StandIn<'_> {
    let kops = StandIn::install(lab, ("1.33.1", OLD), "1.34.1");
    set_kubernetes_in_spec(lab, NEW);
    kops
}

/// A cluster in which kOps has nothing to change.
fn up_to_date(lab: &Lab) -> StandIn<'_> {
    StandIn::install(lab, ("1.34.1", NEW), "1.34.1")
}

/// Adds the Node of a control-plane machine that is gone, as the cloud controller may leave it for a while.
fn add_stale_node(lab: &Lab) {
    let metadata = json!({"name": "stale", "labels": {"node-role.kubernetes.io/control-plane": ""}});
    let status = json!({"nodeInfo": {"kubeletVersion": format!("v{OLD}")}});
    lab.post(
        "/api/v1/nodes",
        json!({"metadata": metadata, "spec": {"unschedulable": true}, "status": status}),
    );
}
