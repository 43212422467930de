//! The client against a scripted server on loopback.

mod probes;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use kops_model::{
    FaultKind,
    lease::Lease,
    pod::{Eviction, Pod},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::{Client, Kubeconfig, Overrides, WatchCache};

type Requests = Arc<Mutex<Vec<String>>>;

/// A client of a new server. `script` gets each request's path and the number of earlier requests, and
/// returns the status and the body. For status 0 the server never answers.
async fn serve(script: impl Fn(&str, usize) -> (u16, String) + Send + 'static) -> (Client, Requests) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = Some(format!("http://{}", listener.local_addr().unwrap()));
    let requests = Requests::default();
    let log = requests.clone();
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut head = [0; 4096];
            let length = stream.read(&mut head).await.unwrap_or_default();
            let Some(path) = str::from_utf8(&head[..length]).unwrap().split(' ').nth(1) else { continue };
            let (code, body) = script(path, log.lock().unwrap().len());
            log.lock().unwrap().push(path.into());
            if code != 0 {
                let head =
                    format!("HTTP/1.1 {code} X\r\nconnection: close\r\ncontent-length: {}", body.len());
                _ = stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await;
            }
            open.push(stream);
        }
    });
    let flags = Overrides { server, request_timeout: Some(Duration::from_secs(60)), ..Default::default() };
    (Client::from_kubeconfig(&Kubeconfig::default(), None, &flags).await.unwrap(), requests)
}

fn list(name: &str, next: &str) -> (u16, String) {
    let metadata = json!({"resourceVersion": "1", "continue": next});
    (200, json!({"kind": "List", "metadata": metadata, "items": [{"metadata": {"name": name}}]}).to_string())
}

#[tokio::test]
async fn a_list_outlives_an_expired_token_and_a_page_that_is_cut_short() {
    let (client, _) = serve(|_, earlier| match earlier {
        0 => list("stale", "t1"),
        1 => (410, String::new()),
        2 => list("a", "t2"),
        3 => (200, r#"{"kind":"List","metadata":{},"items":[{"metadata":{"name":"half"}},"#.into()),
        _ => list("b", ""),
    })
    .await;
    assert!(client.nodes().await.unwrap().iter().map(|node| node.name.as_str()).eq(["a", "b"]));
}

#[tokio::test]
async fn reads_are_repeated_and_writes_are_not() {
    for (code, reads) in [(503, 3), (401, 2), (403, 1)] {
        let (client, requests) = serve(move |_, _| (code, String::new())).await;
        client.nodes().await.unwrap_err();
        assert_eq!(requests.lock().unwrap().len(), reads);
        assert_ne!(client.evict(&Pod { name: "p".into(), ..Pod::default() }).await, Ok(Eviction::Accepted));
        assert_eq!(requests.lock().unwrap().len(), reads + 1);
    }
}

#[tokio::test]
async fn silence_is_a_transient_fault() {
    let (client, _) = serve(|_, _| (0, String::new())).await;
    let request = client.get_request("wait", "/").timeout(Duration::from_millis(50));
    let error = client.send(&request).await.err().unwrap();
    assert_eq!((error.fault.kind, &*error.fault.cause), (FaultKind::Transient, "no answer in 50ms"));
}

#[tokio::test]
async fn a_read_that_hangs_is_repeated_on_a_server_that_answers() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = Some(format!("http://{}", listener.local_addr().unwrap()));
    // A load balancer gives the first two connections to a server that never answers.
    tokio::spawn(async move {
        for connection in 0.. {
            let (mut stream, _) = listener.accept().await.unwrap();
            tokio::spawn(async move {
                let (_, body) = list("a", "");
                let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                while stream.read(&mut [0; 4096]).await.is_ok_and(|length| length > 0) {
                    if connection >= 2 {
                        _ = stream.write_all(answer.as_bytes()).await;
                    }
                }
            });
        }
    });
    let flags = Overrides { server, request_timeout: Some(Duration::from_secs(1)), ..Default::default() };
    let client = Client::from_kubeconfig(&Kubeconfig::default(), None, &flags).await.unwrap();
    assert_eq!(client.nodes().await.unwrap().len(), 1);
}

#[tokio::test]
async fn one_timeout_causes_one_search_however_many_requests_follow() {
    let (client, requests) =
        serve(|path, _| if path == "/silent" { (0, String::new()) } else { list("a", "") }).await;
    let silent = client.get_request("wait", "/silent").timeout(Duration::from_millis(200));
    assert!(client.send(&silent).await.is_err());

    futures::future::try_join_all((0..10).map(|_| client.nodes())).await.unwrap();
    assert_eq!(requests.lock().unwrap().iter().filter(|path| path.ends_with("limit=1")).count(), 3);
}

#[tokio::test]
async fn without_a_table_validation_reads_the_full_list() {
    let (client, _) = serve(|path, _| {
        let pod = |name, class| json!({"metadata": {"name": name}, "spec": {"priorityClassName": class}});
        let items = [pod("critical", "system-node-critical"), pod("plain", "")];
        match path {
            _ if path.contains("includeObject") => (406, String::new()),
            _ if path.contains("kube-system") => list("apiserver", ""),
            _ => (200, json!({"kind": "PodList", "metadata": {}, "items": items}).to_string()),
        }
    })
    .await;
    assert!(
        client.pods_for_validation().await.unwrap().iter().map(|pod| &pod.name).eq(["apiserver", "critical"])
    );
}

#[tokio::test]
async fn the_watch_cache_follows_events_lists_again_after_410_and_reports_an_outage() {
    let stage = Arc::new(Mutex::new("watch"));
    let current = stage.clone();
    let event = |kind: &str, object| (200, format!("{}\n", json!({"type": kind, "object": object})));
    let (client, _) = serve(move |path, _| match (*current.lock().unwrap(), path.contains("watch")) {
        _ if path.contains("budgets") => (403, String::new()),
        ("down", _) => (503, String::new()),
        ("watch", false) => list("a", ""),
        ("watch", true) => event("ADDED", json!({"metadata": {"name": "b", "resourceVersion": "2"}})),
        (_, true) if path.contains("resourceVersion=2") => event("ERROR", json!({"code": 410})),
        (_, true) => (403, String::new()),
        (_, false) => list("c", ""),
    })
    .await;
    let cache = WatchCache::start(client);
    for (name, expected) in [("watch", Some("ab")), ("expired", Some("c")), ("down", None)] {
        *stage.lock().unwrap() = name;
        cache.resync();
        let reached = async {
            loop {
                let view = cache.view().await.ok().inspect(|view| assert!(view.budgets.is_none()));
                let names =
                    view.map(|view| view.nodes.iter().map(|node| node.name.as_str()).collect::<String>());
                if names.as_deref() == expected {
                    break;
                }
                cache.changed().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), reached).await.expect(name);
    }
}

#[tokio::test]
async fn reads_can_run_in_tasks_of_their_own() {
    let (client, _) =
        serve(|path, _| if path.contains("/leases/") { (200, "{}".into()) } else { list("a", "") }).await;
    let task = tokio::spawn(async move {
        let node = "a".into();
        client.ping().await?;
        client.pods_for_validation().await?;
        client.workloads().await?;
        client.heartbeat(&node).await?;
        client.probe(&node, "p").await;
        client.pods_on(&node).await?;
        client.node(&node).await
    });
    assert!(task.await.unwrap().unwrap().is_some());
}

#[tokio::test]
async fn budgets_that_cannot_be_read_are_absent_and_stop_nothing() {
    let (client, _) = serve(|path, _| match path {
        _ if path.contains("budgets") => (500, String::new()),
        _ if path.contains("watch") => (0, String::new()),
        _ => list("a", ""),
    })
    .await;
    let view = WatchCache::start(client).view().await.unwrap();
    assert!(view.budgets.is_none() && view.nodes.len() == 1);
}

#[tokio::test]
async fn a_404_from_a_proxy_is_not_an_absent_lease_or_an_empty_list() {
    let (client, _) = serve(|_, _| (404, "no such route".into())).await;
    client.lease().await.unwrap_err();
    client.heartbeat(&"n".into()).await.unwrap_err();
    client.list_served_json("/api/v1/nodes", Some).await.unwrap_err();
}

#[tokio::test]
async fn an_empty_object_is_not_a_free_lock_and_the_write_that_got_it_may_have_been_applied() {
    let (client, _) = serve(|_, _| (200, "{}".into())).await;
    assert_eq!(client.lease().await.unwrap_err().kind, FaultKind::Rejected);
    assert_eq!(client.put_lease(&Lease::default()).await.unwrap_err().kind, FaultKind::Transient);
}

#[tokio::test]
async fn only_a_server_that_does_not_know_us_makes_credentials_unusable() {
    for (code, is_unusable) in [(200, false), (401, true), (403, true), (429, false), (503, false)] {
        let (anonymous, _) = serve(move |_, _| (code, String::new())).await;
        assert_eq!(anonymous.why_unusable().await.is_some(), is_unusable, "{code}");
    }
}

#[tokio::test]
async fn a_node_is_listed_with_its_first_valid_address_of_each_type() {
    let addresses = json!([
        {"type": "Hostname", "address": "10.0.0.9"},
        {"type": "InternalIP", "address": "not an address"},
        {"type": "InternalIP", "address": "10.0.0.1"},
        {"type": "InternalIP", "address": "10.0.0.2"},
    ]);
    let node = json!({"metadata": {"name": "n"}, "status": {"addresses": addresses}});
    let list = json!({"kind": "NodeList", "metadata": {}, "items": [node]});
    let (client, _) = serve(move |_, _| (200, list.to_string())).await;
    let nodes = client.nodes_with_addresses().await.unwrap();
    assert_eq!((nodes[0].internal_ip, nodes[0].external_ip), (Some([10, 0, 0, 1].into()), None));
}
