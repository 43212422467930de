//! The client for the clouds and object stores that speak JSON over HTTP: deadlines, retries and renewal
//! of tokens. Each needs about ten calls, so none has an SDK here.
//!
//! A request names only a path. So a token goes to the configured host alone, whatever a reply links to.

mod refusal;
mod request;
#[cfg(test)]
mod tests;
pub(crate) mod transport;

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use kops_model::{Fault, FaultKind};
use kops_retry::Backoff;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

pub(crate) use self::refusal::require_success;
pub use self::request::{Request, Response, segment};
use self::{refusal::Refusal, transport::Transport};

/// The deadline of a write. The roll's lock counts on it.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// Ends a read whose response never stops arriving. The transport's idle timeout is much shorter.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a read goes on while it is throttled. Google counts its limits by the minute.
const THROTTLING_TIMEOUT: Duration = Duration::from_secs(70);

/// Where one service is, and how to log in to it.
pub(crate) trait Service: Send + Sync {
    /// What the next request needs. This may log in, or wait for the request's turn.
    fn access(&self, is_write: bool) -> BoxFuture<'_, Result<Access, Fault>>;

    /// Forgets the token in these `refused` headers. Returns whether the next one may differ.
    fn renew<'a>(&'a self, _refused: &'a HeaderMap) -> BoxFuture<'a, bool> {
        Box::pin(async { false })
    }

    /// Is told the headers of each response.
    fn observe(&self, _headers: &HeaderMap) {}
}

/// What a request to a [`Service`] is sent with.
pub(crate) struct Access {
    /// The URL that paths are added to.
    pub(crate) base: String,
    pub(crate) headers: HeaderMap,
    pub(crate) transport: Arc<Transport>,
}

/// A client for one service. Clones share its login and its connections.
#[derive(Clone)]
pub struct Client(Arc<dyn Service>);

/// One page of a list.
pub struct Page<T> {
    pub(crate) items: Vec<T>,
    pub(crate) next: Option<String>,
}

impl<T> Page<T> {
    /// `next` is the value that asks for the next page, if there is one.
    pub fn new(items: Vec<T>, next: Option<String>) -> Self {
        Self { items, next }
    }
}

impl Client {
    pub(crate) fn new(service: impl Service + 'static) -> Self {
        Self(Arc::new(service))
    }

    /// Makes a call that changes nothing, and retries transient failures.
    pub fn read<'a>(&'a self, request: &'a Request) -> BoxFuture<'a, Result<Response, Fault>> {
        let second = Duration::from_secs(1);
        let mut throttled = Backoff::new(second / 2, 8 * second).within(THROTTLING_TIMEOUT);
        let mut failing = Backoff::new(second / 5, second).attempts(4).within(10 * second);
        let pause = move |refusal: &Refusal, _| match refusal.fault.kind {
            _ if refusal.is_throttling => throttled.next_pause(),
            FaultKind::Transient => failing.next_pause(),
            _ => None,
        };
        Box::pin(async move {
            kops_retry::retry(|| self.attempt(request, false), pause).await.map_err(|refusal| refusal.fault)
        })
    }

    /// Sends a call that changes something, once.
    pub fn write<'a>(&'a self, request: &'a Request) -> BoxFuture<'a, Result<Response, Fault>> {
        Box::pin(async move { self.attempt(request, true).await.map_err(|refusal| refusal.fault) })
    }

    /// Like [`Client::read`], and parses the answer.
    pub async fn read_json<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Fault> {
        self.read(request).await?.json()
    }

    /// Reads every page. The query parameter `cursor` asks for the next one.
    pub async fn read_pages<T>(
        &self,
        request: &Request,
        cursor: &str,
        parse: impl Fn(&Response) -> Result<Page<T>, Fault>,
    ) -> Result<Vec<T>, Fault> {
        let (mut all, mut seen, mut asked) = (Vec::new(), BTreeSet::new(), request.clone());
        loop {
            let page = parse(&self.read(&asked).await?)?;
            all.extend(page.items);
            let Some(next) = page.next.filter(|next| !next.is_empty()) else { return Ok(all) };
            asked = request.clone().query(cursor, &next);
            if !seen.insert(next) {
                return Err(request.fault(FaultKind::Rejected, "the server's pages go round in a circle"));
            }
        }
    }

    /// A call that is refused for its token has had no effect, so even a write is repeated with a new one.
    async fn attempt(&self, request: &Request, is_write: bool) -> Result<Response, Refusal> {
        let span = tracing::info_span!(
            "cloud",
            otel.name = request.operation(),
            step = request.step(),
            error = tracing::field::Empty
        );
        let (started, mut may_renew) = (Instant::now(), true);
        let result = loop {
            let access = match self.0.access(is_write).await {
                Ok(access) => access,
                Err(fault) => break Err(fault.into()),
            };
            let limit = if is_write { WRITE_TIMEOUT } else { READ_TIMEOUT };
            let response = match access.transport.send(&access.base, &access.headers, request, limit).await {
                Ok(response) => response,
                Err(fault) => break Err(fault.into()),
            };
            self.0.observe(&response.headers);
            let is_expired = response.status == StatusCode::UNAUTHORIZED && std::mem::take(&mut may_renew);
            if !is_expired || !self.0.renew(&access.headers).await {
                break refusal::check(response);
            }
        };
        let outcome = result.as_ref().map_or_else(|refusal| &*refusal.fault.cause, |_| "ok");
        tracing::debug!("{}: {outcome} ({} ms)", request.step(), started.elapsed().as_millis());
        if result.is_err() {
            span.record("error", outcome);
        }
        result
    }
}

/// Leaves out the login.
impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

/// `None` in place of a fault that says that the object does not exist.
pub fn unless_missing<T>(result: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match result {
        Err(fault) if fault.kind == FaultKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The value of a header that holds a secret. `source` names where the secret came from.
pub(crate) fn secret_header(secret: &str, source: &str) -> Result<http::HeaderValue, Fault> {
    let mut value = http::HeaderValue::from_str(secret).map_err(|_| {
        Fault::new(FaultKind::Credentials, format!("use {source}"), "it has a character that no token has")
    })?;
    value.set_sensitive(true);
    Ok(value)
}
