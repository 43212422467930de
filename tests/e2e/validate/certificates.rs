//! Certificates that will expire, or have.

use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use kops_lab::Object;
use serde_json::Value;

use super::{column, set_condition, validate};
use crate::labs::small_frozen_lab;

fn in_days(days: i64) -> Timestamp {
    Timestamp::now() + SignedDuration::from_hours(24 * days)
}

#[track_caller]
fn assert_only(findings: &Value, name: &str, date: Timestamp) {
    assert_eq!((column(findings, "type"), column(findings, "name")), (vec!["Certificate"], vec![name]));
    assert!(findings[0]["message"].text().contains(&date.strftime("%F").to_string()), "{findings}");
}

#[test]
fn a_ca_and_the_apis_certificate_warn_60_days_ahead_and_fail_once_expired() {
    let lab = small_frozen_lab();
    let expire_ca = |at| lab.store().add_ca("etcd-peers-ca-main", at);
    let expire_api = |at| lab.expire_api_certificate_at(at);
    for (name, expire) in [("etcd-peers-ca-main", &expire_ca as &dyn Fn(_)), ("apiserver", &expire_api)] {
        let (soon, past) = (in_days(30), in_days(-2));
        expire(soon);
        assert_only(&validate(&lab, "-o json").exits(0).json()["warnings"], name, soon);
        expire(past);
        assert_only(&validate(&lab, "-o json").exits(1).json()["failures"], name, past);
        expire(in_days(61));
        assert_eq!(validate(&lab, "-o json").exits(0).json()["warnings"], Value::Null);
    }
}

#[test]
fn old_machines_get_the_date_on_which_their_certificates_run_out() {
    let lab = small_frozen_lab();
    let node = &lab.instances("nodes")[0];
    let age = |days: u32| {
        let launched = SystemTime::now() - Duration::from_hours(24) * days;
        lab.aws().with(|world| world.instance(node).launched = launched);
        Timestamp::try_from(launched).unwrap() + SignedDuration::from_hours(455 * 24)
    };
    age(394);
    assert_eq!(validate(&lab, "-o json").exits(0).json()["warnings"], Value::Null);
    for days in [450, 490] {
        let first_expiry = age(days);
        assert_only(&validate(&lab, "-o json").exits(0).json()["warnings"], "nodes", first_expiry);
    }
    set_condition(&lab, node, "Ready", "Unknown");
    validate(&lab, "").exits(1).prints("is 490 days old, and its certificates have expired");
}
