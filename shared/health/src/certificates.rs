//! Warns of certificates that will expire, and fails for those that have.

use std::time::Duration;

use jiff::Timestamp;
use kops_etcd::member_health::is_live;
use kops_model::{
    Role, duration,
    snapshot::{Group, Instance, Snapshot},
};

use crate::{Failure, FollowUp, Report};

const KIND: &str = "Certificate";
const DAY: Duration = Duration::from_hours(24);
const WARN_AHEAD: Duration = DAY.saturating_mul(60);
/// kOps gives a machine's certificates between these two lifetimes, and issues new ones at each boot.
const SHORTEST_LIFETIME: Duration = DAY.saturating_mul(455);
pub(crate) const LONGEST_LIFETIME: Duration = DAY.saturating_mul(485);

const ROTATE: &str = "see https://kops.sigs.k8s.io/operations/rotate-secrets/";
const REPLACE_CONTROL_PLANE: &str =
    "replace the control-plane nodes, or renew the load balancer's certificate if it has one";

pub(crate) fn date(time: Timestamp) -> String {
    time.strftime("%F").to_string()
}

pub(crate) fn check(snapshot: &Snapshot, follow_up: &FollowUp, report: &mut Report) {
    let mut check_one = |name: &str, what: &str, expires: Timestamp, remedy: &str| {
        let left = duration::since(snapshot.taken, expires);
        if left.is_zero() {
            let message = format!("{what} expired on {}", date(expires));
            report.failures.push(Failure::new(KIND, name, message).with_hint(Some(remedy.into())));
        } else if left <= WARN_AHEAD {
            let days = left.as_secs().div_ceil(DAY.as_secs());
            report.warn(
                KIND,
                name,
                format!("{what} expires on {}, within {days} day(s); {remedy}", date(expires)),
            );
        }
    };
    for (name, expires) in &follow_up.ca_expiries {
        check_one(name, &format!("the CA {name}"), *expires, ROTATE);
    }
    if let Some(expires) = follow_up.api_certificate_expiry {
        check_one("apiserver", "the API's certificate", expires, REPLACE_CONTROL_PLANE);
    }
    for group in snapshot.groups.iter().filter(|group| group.role() != Role::Bastion) {
        check_machines(snapshot, group, report);
    }
}

/// The cloud does not show a reboot. So a machine that is past the age and still works gets only a warning.
fn check_machines(snapshot: &Snapshot, group: &Group, report: &mut Report) {
    let age =
        |instance: &Instance| duration::since(instance.launched.unwrap_or(snapshot.taken), snapshot.taken);
    let old: Vec<_> = group
        .instances
        .iter()
        .filter(|it| is_live(it) && age(it) >= SHORTEST_LIFETIME - WARN_AHEAD)
        .collect();
    let Some(launched) = old.iter().filter_map(|instance| instance.launched).min() else { return };
    let (first, last) = (date(launched + SHORTEST_LIFETIME), date(launched + LONGEST_LIFETIME));
    let message = format!(
        "the certificates of {} instance(s) run out, the first between {first} and {last}, unless a reboot has \
         renewed them; replace them with `kubectl kops-rolling-update --older-than 365d`",
        old.len()
    );
    report.warn(KIND, group.name(), message);
    let has_stopped_working =
        |it: &Instance| snapshot.kube.is_some() && !it.node.as_ref().is_some_and(|node| node.is_ready());
    for instance in old.into_iter().filter(|it| age(it) >= LONGEST_LIFETIME && has_stopped_working(it)) {
        let days = age(instance).as_secs() / DAY.as_secs();
        let message =
            format!("machine \"{}\" is {days} days old, and its certificates have expired", instance.id);
        report.failures.push(Failure::new(KIND, &instance.id, message).in_group(group));
    }
}
