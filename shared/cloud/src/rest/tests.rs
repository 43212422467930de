use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use super::*;
use crate::aws::tests::server::Server;

/// A service whose token is the number of its renewals.
struct Counting(String, AtomicUsize);

impl Service for Counting {
    fn access(&self, _: bool) -> BoxFuture<'_, Result<Access, Fault>> {
        let headers = HeaderMap::from_iter([(http::header::AUTHORIZATION, self.1.load(SeqCst).into())]);
        Box::pin(async { Ok(Access { base: self.0.clone(), headers, transport: Arc::default() }) })
    }

    fn renew<'a>(&'a self, _: &'a HeaderMap) -> BoxFuture<'a, bool> {
        self.1.fetch_add(1, SeqCst);
        Box::pin(async { true })
    }
}

fn client(server: &Server) -> Client {
    Client::new(Counting(format!("http://{}", server.address), 0.into()))
}

#[tokio::test]
async fn each_cloud_s_errors_get_their_kind_and_message() {
    let google = |reason| json!({"error": {"message": "No.", "errors": [{"reason": reason}]}});
    let hetzner = |code| json!({"error": {"message": "No.", "code": code}});
    for (status, body, kind) in [
        (403, google("rateLimitExceeded"), FaultKind::Transient),
        (403, google("forbidden"), FaultKind::Denied),
        (400, google("resourceNotReady"), FaultKind::Transient),
        (423, hetzner("locked"), FaultKind::Conflict),
        (423, hetzner("protected"), FaultKind::Rejected),
        (409, json!({"conflictingRequest": {"code": 409, "message": "No."}}), FaultKind::Conflict),
        (404, json!({"faultstring": "No."}), FaultKind::NotFound),
    ] {
        let server = Server::start(move |_| (status, body.to_string()));
        let fault = client(&server).write(&Request::post("do it", "a")).await.err().unwrap();
        assert_eq!((fault.kind, server.requests("POST").len()), (kind, 1));
        assert!(fault.cause.starts_with(&format!("No (HTTP {status}")), "{fault}");
    }
}

#[tokio::test]
async fn a_refused_token_is_renewed_once() {
    let server =
        Server::start(|request| (if request.contains("authorization: 1") { 200 } else { 401 }, "{}".into()));
    assert!(client(&server).write(&Request::post("do it", "a")).await.is_ok());
    let never = Server::start(|_| (401, String::new()));
    let fault = client(&never).read(&Request::get("read it", "a")).await.err().unwrap();
    assert_eq!((fault.kind, never.requests("GET").len()), (FaultKind::Credentials, 2));
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let other = Server::start(|_| (200, "{}".into()));
    let head = format!("HTTP/1.1 307 X\r\nlocation: http://{}/\r\ncontent-length: 0\r\n\r\n", other.address);
    let server = Server::raw(move |_, stream| std::io::Write::write_all(stream, head.as_bytes()));
    assert!(client(&server).read(&Request::get("read it", "a")).await.is_err());
    assert_eq!(other.requests(""), [""; 0]);
}

#[tokio::test]
async fn pages_that_go_round_in_a_circle_end() {
    let server = Server::start(|_| (200, "{}".into()));
    let parse = |_: &Response| Ok(Page { items: vec![Value::Null], next: Some("a/b".into()) });
    let fault = client(&server).read_pages(&Request::get("list it", "a"), "page", parse).await.unwrap_err();
    assert_eq!(fault.cause, "the server's pages go round in a circle");
    assert_eq!(server.requests("GET /a?page=a%2Fb ").len(), 1);
}
