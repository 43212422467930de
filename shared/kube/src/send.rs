//! Sends a request and reads its response, under a timeout. Reads are retried, and writes never are.

use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, join_all};
use http::{StatusCode, header};
use http_body_util::BodyExt;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use kops_model::{Fault, FaultKind};
use kube::client::Body;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use crate::{
    client::Client,
    error::{ErrorResponse, RequestError},
    request::{MAX_OBJECT_BYTES, Request},
    session::Discard,
};

/// The pauses before the second and the third attempt of a read.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(750)];
/// Each timeout leads to a search for an API server that works, but no more than this many are due at once.
const MAX_SEARCHES_DUE: u8 = 4;
/// How long an API server that works may take to list one Node.
const SMALL_READ_TIMEOUT: Duration = Duration::from_secs(1);
/// A load balancer spreads new connections, so it is unlikely to give all of a search's to one server.
const NEW_CONNECTIONS: usize = 3;

/// A request that has been sent, and whose response has not been read to its end.
struct InFlight<'a> {
    client: &'a Client,
    request: &'a Request,
    /// Identifies the connection pool that carries the request.
    generation: u64,
    started: Instant,
    /// Counts from `started`. If it is `None`, the client's idle timeout applies to each wait.
    timeout: Option<Duration>,
    span: tracing::Span,
}

impl InFlight<'_> {
    /// Waits for the next part of the response. After a failure the connection pool is discarded, so
    /// that the next request resolves the server's name again.
    async fn wait<T>(&self, next: impl Future<Output = kube::Result<T>>) -> Result<T, RequestError> {
        let (step, idle_timeout) = (&self.request.step, self.client.idle_timeout());
        let time_left =
            self.timeout.map_or(idle_timeout, |total| total.saturating_sub(self.started.elapsed()));
        let error = match timeout(time_left, next).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => RequestError::from_transport(step, &error),
            Err(_) => {
                if let Ok(mut session) = self.client.session().try_lock() {
                    session.searches_due = MAX_SEARCHES_DUE.min(session.searches_due + 1);
                }
                let cause = format!("no answer in {:?}", self.timeout.unwrap_or(idle_timeout));
                Fault::new(FaultKind::Transient, step, cause).into()
            }
        };
        self.span.record("error", error.fault.cause.as_str());
        self.discard(match error.fault.kind {
            FaultKind::Credentials => Discard::ConnectionsAndCredentials,
            _ => Discard::Connections,
        });
        Err(error)
    }

    fn discard(&self, what: Discard) {
        // The lock is held for long only while credentials are renewed, which replaces the pool anyway.
        if let Ok(mut session) = self.client.session().try_lock() {
            session.discard(self.generation, what);
        }
    }
}

/// A response whose body is still to be read.
pub(crate) struct Response<'a> {
    in_flight: InFlight<'a>,
    pub status: StatusCode,
    /// The time on the server's clock.
    pub date: Option<Timestamp>,
    body: Body,
}

impl Response<'_> {
    /// Replaces the idle timeout with a limit on the whole body, counted from now.
    pub fn with_body_timeout(mut self, timeout: Duration) -> Self {
        self.in_flight.started = Instant::now();
        self.in_flight.timeout = Some(timeout);
        self
    }

    /// The next part of the body, or `None` at its end.
    pub fn chunk(&mut self) -> BoxFuture<'_, Result<Option<Bytes>, RequestError>> {
        Box::pin(async move {
            let frame = self.in_flight.wait(async { self.body.frame().await.transpose() }).await?;
            Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
        })
    }

    /// Calls `on_line` with each complete line, until the body ends or `on_line` fails.
    pub async fn for_each_line(
        mut self,
        mut on_line: impl FnMut(&[u8]) -> Result<(), RequestError>,
    ) -> Result<(), RequestError> {
        let mut line = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_OBJECT_BYTES {
                    return Err(RequestError::malformed(&self.in_flight.request.step, "a line is too long"));
                }
                if line.ends_with(b"\n") {
                    on_line(&line)?;
                    line.clear();
                }
            }
        }
        Ok(())
    }

    /// The whole body.
    pub async fn bytes(mut self) -> Result<Vec<u8>, RequestError> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > MAX_OBJECT_BYTES {
                return Err(RequestError::malformed(&self.in_flight.request.step, "it is too long"));
            }
        }
        Ok(bytes)
    }

    /// The whole body, parsed.
    pub async fn json<T: DeserializeOwned>(self) -> Result<T, RequestError> {
        let step = &self.in_flight.request.step;
        serde_json::from_slice(&self.bytes().await?).map_err(|error| RequestError::malformed(step, error))
    }
}

impl Client {
    /// Sends `request` once. Fails unless the status is 2xx. Each timeout makes one later request
    /// search for an API server that works first.
    pub(crate) fn send<'a>(
        &'a self,
        request: &'a Request,
    ) -> BoxFuture<'a, Result<Response<'a>, RequestError>> {
        Box::pin(async move {
            let mut session = self.session().lock().await;
            let must_search = session.searches_due > 0;
            if must_search {
                session.searches_due -= 1;
                // A login may take longer than the search's timeout.
                session.transport().await?;
            }
            drop(session);
            if must_search {
                self.search_for_working_servers().await;
            }
            self.send_at_once(request).await
        })
    }

    /// Like [`send`](Self::send), but it never searches first.
    pub(crate) fn send_at_once<'a>(
        &'a self,
        request: &'a Request,
    ) -> BoxFuture<'a, Result<Response<'a>, RequestError>> {
        Box::pin(async move {
            let response = self.send_for_any_status(request).await?;
            let status = response.status;
            if status.is_success() {
                return Ok(response);
            }
            if status == StatusCode::UNAUTHORIZED {
                response.in_flight.discard(Discard::ConnectionsAndCredentials);
            }
            response.in_flight.span.record("error", format!("HTTP {status}"));
            let body = response.bytes().await?;
            Err(RequestError::from_response(&request.step, ErrorResponse::new(status.as_u16(), &body)))
        })
    }

    async fn send_for_any_status<'a>(&'a self, request: &'a Request) -> Result<Response<'a>, RequestError> {
        let Request { step, method, path, .. } = request;
        let http_request =
            request.to_http().map_err(|error| Fault::caused_by(FaultKind::Rejected, step, &error))?;
        let span = tracing::info_span!(
            "kubernetes",
            otel.name = format!("{method} {}", http_request.uri().path()),
            step = step,
            error = tracing::field::Empty,
        );
        let (transport, generation) = self
            .session()
            .lock()
            .await
            .transport()
            .await
            .inspect_err(|_| _ = span.record("error", "no credentials"))?;
        let started = Instant::now();
        let in_flight =
            InFlight { client: self, request, generation, started, timeout: request.timeout, span };
        let result = in_flight.wait(transport.send(http_request)).await;
        let outcome = match &result {
            Ok(response) => response.status().as_str().to_owned(),
            Err(error) => error.fault.cause.clone(),
        };
        tracing::debug!("{method} {}{path}: {outcome} in {:.0?}", self.server(), started.elapsed());
        let (head, body) = result?.into_parts();
        let date = head
            .headers
            .get(header::DATE)
            .and_then(|date| DateTimeParser::new().parse_timestamp(date.as_bytes()).ok());
        Ok(Response { in_flight, status: head.status, date, body })
    }

    /// Sends a write once, and returns the response's body. After a 2xx the write has been applied, so a
    /// failure to read the body is transient: that kind tells the caller that it may have been.
    pub(crate) async fn send_write(&self, request: &Request) -> Result<Vec<u8>, RequestError> {
        self.send(request).await?.bytes().await.map_err(RequestError::into_transient)
    }

    /// Reads one object, with retries.
    pub(crate) async fn read_json<T: DeserializeOwned>(&self, request: &Request) -> Result<T, RequestError> {
        self.retry_read(|| async { self.send(request).await?.json().await }).await
    }

    /// Retries `read` twice after a transient fault. It also retries once after a 401, since the next
    /// request renews the credentials.
    pub(crate) async fn retry_read<T, F>(&self, read: impl Fn() -> F) -> Result<T, RequestError>
    where
        F: Future<Output = Result<T, RequestError>>,
    {
        let started = Instant::now();
        // This leaves a server that never answers two attempts, not three.
        let retry_window = self.idle_timeout().saturating_add(Duration::from_secs(1));
        let mut pauses = RETRY_PAUSES.into_iter();
        let mut has_retried_401 = false;
        kops_retry::retry(read, |error, _| {
            if error.status() == Some(401) && !has_retried_401 {
                has_retried_401 = true;
                return Some(Duration::ZERO);
            }
            let may_retry = error.fault.kind == FaultKind::Transient && started.elapsed() < retry_window;
            if may_retry { pauses.next() } else { None }
        })
        .await
    }

    /// Fills the pool with connections to API servers that answer.
    ///
    /// kOps' load balancer checks only that a server listens, so it keeps one that has lost its etcd. Reads
    /// hang there, even small ones, and a request that is given up closes its connection. `/readyz` would
    /// not do: it may answer 500 at once, which keeps the connection in the pool.
    fn search_for_working_servers(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            // The request's own timeout would discard the pool, so it is set never to fire first.
            let request = self
                .get_request("find an API server that works", "/api/v1/nodes")
                .query("limit", "1")
                .timeout(3 * SMALL_READ_TIMEOUT);
            let ask = |_| timeout(SMALL_READ_TIMEOUT, self.send_at_once(&request));
            // Reading a body frees its connection, so none is read before each request has tried its own.
            let responses = join_all((0..NEW_CONNECTIONS).map(ask)).await.into_iter().flatten().flatten();
            join_all(responses.map(|response| timeout(SMALL_READ_TIMEOUT, response.bytes()))).await;
        })
    }
}
