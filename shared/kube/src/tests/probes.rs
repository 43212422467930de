//! The result of a probe for each response, given the responses before it.

use std::sync::{Arc, Mutex};

use jiff::{SignedDuration, Timestamp};
use kops_model::Probe;
use serde_json::json;

use super::serve;
use crate::Client;

const NO_ROUTE: &str = "error trying to reach service: dial tcp 10.0.0.1:3990: connect: no route to host";

/// What the API says of one control-plane node.
struct Node {
    probe: (u16, String),
    pod_is_ready: bool,
    readiness_path: Option<&'static str>,
    /// `None` if reading the Lease fails with `lease_failure`.
    renewed: Option<Timestamp>,
    lease_failure: u16,
}

struct Fixture(Client, Arc<Mutex<Node>>);

fn status(code: u16, message: &str) -> (u16, String) {
    (code, json!({"kind": "Status", "message": message}).to_string())
}

fn ago(seconds: i64) -> Option<Timestamp> {
    Some(Timestamp::now() - SignedDuration::from_secs(seconds))
}

impl Fixture {
    async fn new(probe: (u16, String)) -> Self {
        let node = Node {
            probe,
            pod_is_ready: true,
            readiness_path: Some("/healthz"),
            renewed: ago(5),
            lease_failure: 403,
        };
        let node = Arc::new(Mutex::new(node));
        let served = node.clone();
        let (client, _) = serve(move |path, _| {
            let node = served.lock().unwrap();
            if path.contains("/proxy/") {
                return node.probe.clone();
            }
            if path.contains("/leases/") {
                let lease = |at| (200, json!({"spec": {"renewTime": at}}).to_string());
                return node.renewed.map_or(status(node.lease_failure, "no Leases"), lease);
            }
            let probe = json!({"httpGet": {"path": node.readiness_path}});
            let ready = json!({"type": "Ready", "status": if node.pod_is_ready { "True" } else { "False" }});
            let containers = json!([{"name": "kube-apiserver", "readinessProbe": probe}]);
            let pod = json!({"spec": {"containers": containers}, "status": {"conditions": [ready]}});
            (200, json!({"items": [pod]}).to_string())
        })
        .await;
        Self(client, node)
    }

    async fn probe_after(&self, change: impl FnOnce(&mut Node)) -> Probe {
        change(&mut self.1.lock().unwrap());
        self.0.probe(&"n".into(), "p").await
    }
}

#[track_caller]
fn fails(probe: Probe, words: &str) {
    assert!(matches!(&probe, Probe::Failed(why) if why.contains(words)), "{probe:?}");
}

#[track_caller]
fn falls_back(probe: Probe, words: &str) {
    assert!(matches!(&probe, Probe::Closed(why) if why.contains(words)), "{probe:?}");
}

#[tokio::test]
async fn there_is_no_fallback_for_a_server_that_says_it_is_not_ready() {
    let fixture = Fixture::new((500, "[+]ping ok\n[-]etcd failed: reason withheld\n".into())).await;
    assert_eq!(fixture.probe_after(|_| {}).await, Probe::Failed("failing checks: etcd".into()));
    fails(fixture.probe_after(|node| node.probe = (502, "internal error".into())).await, "HTTP 502");
}

#[tokio::test]
async fn a_proxy_that_fails_is_like_a_closed_port() {
    let fixture = Fixture::new(status(500, "error dialing backend")).await;
    falls_back(fixture.probe_after(|_| {}).await, "HTTP 500");
    fails(fixture.probe_after(|node| node.readiness_path = None).await, "HTTP 500");
}

#[tokio::test]
async fn a_probe_that_was_answered_and_is_now_refused_fails() {
    for code in [400, 401, 403, 404] {
        let fixture = Fixture::new((200, "ok".into())).await;
        assert_eq!(fixture.probe_after(|_| {}).await, Probe::Passed);
        fails(fixture.probe_after(|node| node.probe = status(code, "no")).await, &format!("HTTP {code}"));
        assert_eq!(fixture.probe_after(|node| node.probe = (200, "ok".into())).await, Probe::Passed);
    }
}

#[tokio::test]
async fn a_denial_fails_for_a_new_node_once_any_other_was_probed() {
    let fixture = Fixture::new((200, "ok".into())).await;
    fixture.0.probe(&"other".into(), "p").await;
    fails(fixture.probe_after(|node| node.probe = status(403, "no")).await, "allowed before");
}

#[tokio::test]
async fn without_the_proxy_a_ready_pod_is_enough_unless_its_lease_is_stale() {
    let fixture = Fixture::new(status(403, "no")).await;
    falls_back(fixture.probe_after(|node| node.renewed = None).await, "has a readiness probe");
    falls_back(fixture.probe_after(|node| node.readiness_path = None).await, "has no readiness probe");
    fails(fixture.probe_after(|node| node.renewed = ago(35)).await, "last renewed");
    fails(fixture.probe_after(|node| (node.renewed, node.pod_is_ready) = (None, false)).await, "not Ready");
}

#[tokio::test]
async fn a_closed_port_needs_a_readiness_probe_and_a_fresh_lease() {
    let fixture = Fixture::new(status(503, NO_ROUTE)).await;
    falls_back(fixture.probe_after(|_| {}).await, "port 3990 of n was not reached");
    fails(fixture.probe_after(|node| node.renewed = ago(35)).await, "last renewed");
    fails(fixture.probe_after(|node| node.renewed = None).await, "could not read the Lease");
    fails(
        fixture.probe_after(|node| (node.renewed, node.readiness_path) = (ago(1), None)).await,
        "open port 3990",
    );
    fails(fixture.probe_after(|node| node.readiness_path = Some("/livez")).await, "open port 3990");
}

#[tokio::test]
async fn a_server_that_stops_answering_must_renew_its_lease_to_count_again() {
    let fixture = Fixture::new((200, "ok".into())).await;
    fixture.probe_after(|_| {}).await;
    fails(fixture.probe_after(|node| node.probe = status(503, NO_ROUTE)).await, "has not renewed");
    fails(fixture.probe_after(|_| {}).await, "has not renewed");
    falls_back(fixture.probe_after(|node| node.renewed = ago(0)).await, "Lease is fresh");
}

#[tokio::test]
async fn each_new_outage_needs_a_new_renewal() {
    for answer in [(200, "ok"), (500, "[-]etcd failed")] {
        let fixture = Fixture::new(status(503, NO_ROUTE)).await;
        for seconds in [4, 2, 0] {
            fixture.probe_after(|node| node.probe = (answer.0, answer.1.into())).await;
            let lose =
                |node: &mut Node| (node.probe, node.renewed) = (status(503, NO_ROUTE), ago(seconds + 1));
            fails(fixture.probe_after(lose).await, "has not renewed");
            falls_back(fixture.probe_after(|node| node.renewed = ago(seconds)).await, "Lease is fresh");
        }
    }
}

#[tokio::test]
async fn without_the_proxy_only_a_denied_lease_is_ignored() {
    let fixture = Fixture::new(status(403, "no")).await;
    for code in [404, 429, 500] {
        let probe = fixture.probe_after(|node| (node.renewed, node.lease_failure) = (None, code)).await;
        fails(probe, "could not read the Lease");
    }
}

#[tokio::test]
async fn a_port_that_drops_packets_gets_the_full_timeout_only_once() {
    let fixture = Fixture::new((0, String::new())).await;
    falls_back(fixture.probe_after(|_| {}).await, "no answer in 7s");
    falls_back(fixture.probe_after(|node| node.renewed = ago(0)).await, "no answer in 400ms");
}

#[tokio::test]
async fn a_probe_that_hangs_in_the_proxying_server_is_sent_again() {
    // After the third, only an "ok" that confirms an earlier one counts.
    for (answered, passes) in [(&[1, 2][..], true), (&[1, 3], true), (&[1], false)] {
        let (client, _) = serve(move |path, earlier| match path.contains("/proxy/") {
            true if answered.contains(&earlier) => (200, "ok".into()),
            true => (0, String::new()),
            false => (403, String::new()),
        })
        .await;
        assert_eq!(client.probe(&"n".into(), "p").await == Probe::Passed, passes, "{answered:?}");
    }

    let not_ready = (500, "[-]etcd failed: reason withheld".to_owned());
    let (client, _) =
        serve(move |_, earlier| if earlier == 0 { (0, String::new()) } else { not_ready.clone() }).await;
    assert_eq!(client.probe(&"n".into(), "p").await, Probe::Failed("failing checks: etcd".into()));
}

#[tokio::test]
async fn an_ok_that_the_server_remembers_while_its_etcd_check_hangs_does_not_pass() {
    let (client, _) = serve(|_, earlier| match earlier {
        0 => (0, String::new()),
        1 => (200, "ok".into()),
        _ => (500, "[-]etcd failed: reason withheld".into()),
    })
    .await;
    assert_eq!(client.probe(&"n".into(), "p").await, Probe::Failed("failing checks: etcd".into()));
}
