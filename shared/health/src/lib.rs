//! Decides whether a cluster is healthy, from a snapshot of it. No I/O.
//!
//! [`check_with`] runs every check and returns a [`Report`]. A failure makes the cluster unhealthy, and a
//! warning does not. Failures have the same types, names and messages as in kOps, because scripts match on
//! them. Any further detail goes into the failure's hint, or into a warning.

mod certificates;
pub mod cloud_controller;
mod compat;
mod control_plane;
pub mod diagnosis;
mod machines;
mod pods;
mod report;
pub mod skew;
mod usable;
mod warnings;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

#[allow(deprecated, reason = "its released path")]
pub use compat::check;
use jiff::Timestamp;
use kops_etcd::survey::Survey;
use kops_model::{InstanceId, NodeName, pod::Workload, snapshot::Snapshot, spec::Cluster};
pub use pods::owners_of_dead_pods;
pub use report::{Failure, NodeStatus, Report, Warning};
pub use usable::nodes_that_may_be_dedicated;
pub use warnings::{has_marks_of_a_roll, shows_a_roll};

/// The answers to the questions that a snapshot alone leaves open.
///
/// A snapshot holds only the critical pods, since listing all pods is slow. The caller asks
/// [`owners_of_dead_pods`], [`nodes_that_may_be_dedicated`] and [`shows_a_roll`] what else to read, and puts
/// the results here.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct FollowUp {
    /// The [`owners_of_dead_pods`] that have all the pods they want, and so have replaced the dead ones.
    pub whole_workloads: BTreeSet<Workload>,
    /// The [`nodes_that_may_be_dedicated`] whose pods could not be read. These Nodes are not reported as
    /// failures, but the caller must not call the cluster healthy either.
    pub unread_nodes: BTreeSet<NodeName>,
    /// What the roll's Lease says, if it was read.
    pub roll: Option<Roll>,
    /// What etcd's members say of themselves.
    pub etcd: Survey,
    /// When each CA in the state store expires, by the name of its keyset.
    pub ca_expiries: BTreeMap<String, Timestamp>,
    /// When the certificate expires that the API showed us.
    pub api_certificate_expiry: Option<Timestamp>,
}

/// A roll that has left marks or detached instances.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Roll {
    /// The word for its state, as `rolling-update status` has it.
    pub state: &'static str,
    /// It completes the sentence "A roll …".
    pub description: &'static str,
    /// Who holds its lock.
    pub holder: Option<String>,
    /// The old instances that it keeps as a way back.
    pub kept: BTreeSet<InstanceId>,
}

/// Runs every check. Up to `max_unready` workers may be unready, unable to take pods or not yet joined
/// without making the cluster unhealthy.
pub fn check_with(snapshot: &Snapshot, follow_up: &FollowUp, max_unready: usize) -> Report {
    let mut report = Report::default();
    let unusable = usable::check(snapshot, follow_up, &mut report);
    let tolerated = machines::tolerated_workers(snapshot, &unusable, max_unready, &mut report);
    machines::check(snapshot, &unusable, &tolerated, &mut report);
    pods::check(snapshot, follow_up, &tolerated, &mut report);
    control_plane::check(snapshot, &mut report);
    control_plane::check_survey(snapshot, &follow_up.etcd, &mut report);
    certificates::check(snapshot, follow_up, &mut report);
    warnings::check(snapshot, follow_up.roll.as_ref(), &mut report);
    let api_servers = skew::check(snapshot, &mut report);
    cloud_controller::check(snapshot, api_servers, &mut report);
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
    Failure::new("dns", "apiserver", message).with_hint(Some(hint))
}

#[cfg(test)]
mod tests;
