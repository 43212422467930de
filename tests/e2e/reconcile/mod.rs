//! `kops-rolling-update reconcile`, with a stand-in for kOps.

mod refusals;
mod stand_in;
mod steering;
mod upgrade;

use kops_lab::Lab;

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
