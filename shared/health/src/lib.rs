//! Turns a snapshot into findings. No I/O.
//!
//! Failures have kOps' types, names and messages, since scripts match on them. What we know beyond
//! that goes into a failure's hint, or into a warning.

pub mod cloud_controller;
mod control_plane;
mod machines;
mod pods;
mod report;
pub mod skew;
mod warnings;

use std::net::IpAddr;

use kops_model::{Snapshot, spec::Cluster};
pub use report::{Failure, NodeStatus, Report, Warning};

/// Judges a cluster. Up to `max_unready` workers may be unready or unjoined without failing it.
pub fn check(snapshot: &Snapshot, max_unready: usize) -> Report {
    let mut report = Report::default();
    let tolerated = machines::tolerated(snapshot, max_unready, &mut report);
    machines::check(snapshot, &tolerated, &mut report);
    pods::check(snapshot, &tolerated, &mut report);
    control_plane::check(snapshot, &mut report);
    warnings::check(snapshot, &mut report);
    let span = skew::check(snapshot, &mut report);
    cloud_controller::check(snapshot, span, &mut report);
    report.skipped.extend(kops_etcd::member::closed_proxy_note(snapshot));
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
