//! Turns a snapshot into findings. No I/O.
//!
//! Failures have kOps' types, names and messages, since scripts match on them. What we know beyond
//! that goes into a failure's hint, or into a warning.

pub mod cloud_controller;
mod compat;
mod control_plane;
mod machines;
mod pods;
mod report;
pub mod skew;
mod usable;
mod warnings;

use std::{collections::BTreeSet, net::IpAddr};

#[allow(deprecated, reason = "its released path")]
pub use compat::check;
use kops_model::{NodeName, pod::Workload, snapshot::Snapshot, spec::Cluster};
pub use pods::owners_of_dead_pods;
pub use report::{Failure, NodeStatus, Report, Warning};
pub use usable::nodes_that_may_be_dedicated;

/// What further reads found out about a snapshot's oddities.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct FollowUp {
    /// Those of the [`owners_of_dead_pods`] that were seen to have all their pods.
    pub whole_workloads: BTreeSet<Workload>,
    /// Those of the [`nodes_that_may_be_dedicated`] whose pods could not be added to the snapshot. They
    /// prove no failure, and the caller must not call the cluster healthy.
    pub unread_nodes: BTreeSet<NodeName>,
}

/// Checks a cluster, with what further reads have found. Up to `max_unready` workers may be unready,
/// unusable or unjoined without failing it.
pub fn check_with(snapshot: &Snapshot, follow_up: &FollowUp, max_unready: usize) -> Report {
    let mut report = Report::default();
    let unusable = usable::check(snapshot, follow_up, &mut report);
    let tolerated = machines::tolerated(snapshot, &unusable, max_unready, &mut report);
    machines::check(snapshot, &unusable, &tolerated, &mut report);
    pods::check(snapshot, follow_up, &tolerated, &mut report);
    control_plane::check(snapshot, &mut report);
    warnings::check(snapshot, &mut report);
    let span = skew::check(snapshot, &mut report);
    cloud_controller::check(snapshot, span, &mut report);
    report.skipped.extend(kops_etcd::member_health::closed_proxy_note(snapshot));
    report.skipped.extend(snapshot.skipped_outdated_check());
    report.sort();
    report
}

/// The failure for an API name that still resolves to kOps' `placeholder` address.
pub fn dns_failure(cluster: &Cluster, placeholder: IpAddr) -> Failure {
    let external = cluster.spec.external_dns.provider.as_deref() == Some("external-dns");
    let component = if external { "external-dns" } else { "dns-controller" };
    let message = format!(
        "Validation Failed\n\nThe API's DNS name still resolves to {placeholder}, the placeholder that kOps \
         creates. {component} replaces it once a control-plane node is up, which takes 5-10 minutes."
    );
    let hint = format!("if it lasts, read the logs of {component} on a control-plane node");
    Failure::new("dns", "apiserver", message).hint(Some(hint))
}

#[cfg(test)]
mod tests;
