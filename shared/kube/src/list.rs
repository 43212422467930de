//! Lists, paged and streamed. A list is returned whole or not at all.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use kops_model::{Fault, FaultKind, pod::Pod};
use kops_retry::Backoff;
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    client::Client,
    error::RequestError,
    request::Request,
    split::Splitter,
    wire::{Resource, WirePod},
};

const PAGE_SIZE: &str = "500";
/// How many times a list is begun, if its continue token keeps expiring.
const MAX_ATTEMPTS: u32 = 3;

/// A list or a table without its items.
#[derive(Deserialize)]
pub struct Envelope {
    pub kind: String,
    pub metadata: ListMeta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMeta {
    pub resource_version: String,
    /// Empty on the last page.
    #[serde(rename = "continue")]
    pub continue_token: String,
}

/// How fresh a list must be, and whether a page that fails is retried.
#[derive(Clone, Copy, PartialEq)]
pub enum ListMode<'a> {
    Consistent,
    ConsistentWithoutRetry,
    /// From the API server's cache, no older than this resource version. `0` accepts any version.
    Cached(&'a str),
}

pub struct List<T> {
    pub items: Vec<T>,
    /// Where a watch can begin.
    pub resource_version: String,
}

impl Client {
    /// The request that lists every `R` in the cluster.
    pub(crate) fn list_request<R: Resource>(&self) -> Request {
        self.get_request(format_args!("list {}", R::PLURAL), R::PATH)
    }

    /// Lists pods, and keeps those that `keep` accepts.
    pub(crate) fn list_pods<'a>(
        &'a self,
        request: Request,
        mode: ListMode<'a>,
        keep: &'a (dyn Fn(&WirePod) -> bool + Sync),
    ) -> BoxFuture<'a, Result<Vec<Arc<Pod>>, Fault>> {
        Box::pin(async move {
            let convert = |pod: WirePod| keep(&pod).then(|| pod.into_model(self.interner()));
            Ok(self.list(&request, mode, convert).await?.items)
        })
    }

    /// Reads every page, and keeps what `convert` returns for each item. If a page is retried or the
    /// list starts over, `convert` sees some items again.
    pub(crate) async fn list<W: DeserializeOwned, T>(
        &self,
        request: &Request,
        mode: ListMode<'_>,
        convert: impl Fn(W) -> Option<T>,
    ) -> Result<List<T>, RequestError> {
        let is_expired = |error: &RequestError| error.status() == Some(410);
        let no_pause = Backoff::new(Duration::ZERO, Duration::ZERO).attempts(MAX_ATTEMPTS);
        match no_pause.retry(|| self.read_pages(request, mode, &convert), is_expired).await {
            Err(error) if is_expired(&error) => Err(error.into_transient()),
            result => result,
        }
    }

    async fn read_pages<W: DeserializeOwned, T>(
        &self,
        request: &Request,
        mode: ListMode<'_>,
        convert: &impl Fn(W) -> Option<T>,
    ) -> Result<List<T>, RequestError> {
        let add_item = |page: &mut Vec<T>, array: &str, item: &[u8]| {
            if array == "items" {
                page.extend(convert(serde_json::from_slice(item)?));
            }
            Ok(())
        };
        let (mut items, mut continue_token) = (Vec::new(), String::new());
        loop {
            let page_request = page_request(request.clone(), mode, &continue_token);
            let read = || self.read_page(&page_request, &add_item);
            let (page, Envelope { kind, metadata }) = match mode {
                ListMode::ConsistentWithoutRetry => read().await?,
                ListMode::Consistent | ListMode::Cached(_) => self.retry_read(read).await?,
            };
            if !kind.ends_with("List") {
                return Err(RequestError::malformed(&request.step, format!("a {kind}, not a list")));
            }
            items.extend(page);
            if metadata.continue_token.is_empty() {
                return Ok(List { items, resource_version: metadata.resource_version });
            }
            if metadata.continue_token == continue_token {
                return Err(RequestError::malformed(&request.step, "the same page twice"));
            }
            continue_token = metadata.continue_token;
        }
    }

    /// Sends `request` once. `add_item` gets a new `P`, and each item's JSON with the name of its array.
    pub(crate) async fn read_page<P: Default>(
        &self,
        request: &Request,
        add_item: impl Fn(&mut P, &str, &[u8]) -> serde_json::Result<()>,
    ) -> Result<(P, Envelope), RequestError> {
        let mut response = self.send(request).await?;
        let (mut splitter, mut page) = (Splitter::default(), P::default());
        while let Some(chunk) = response.chunk().await? {
            splitter
                .feed(&chunk, &mut |array, item| add_item(&mut page, array, item))
                .map_err(|error| RequestError::malformed(&request.step, error))?;
        }
        Ok((page, parse_envelope(&request.step, splitter.envelope())?))
    }
}

fn page_request(request: Request, mode: ListMode<'_>, continue_token: &str) -> Request {
    if !continue_token.is_empty() {
        return request.query("limit", PAGE_SIZE).query("continue", continue_token);
    }
    match mode {
        // No limit is set, because with one the API server would return exactly this version.
        ListMode::Cached(version) => request.query("resourceVersion", version),
        ListMode::Consistent | ListMode::ConsistentWithoutRetry => request.query("limit", PAGE_SIZE),
    }
}

fn parse_envelope(step: &str, json: &[u8]) -> Result<Envelope, RequestError> {
    serde_json::from_slice(json).map_err(|error| {
        if error.is_eof() {
            Fault::new(FaultKind::Transient, step, "the answer was cut short").into()
        } else {
            RequestError::malformed(step, error)
        }
    })
}
