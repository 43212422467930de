//! A store in a container of OpenStack Swift.
//!
//! Swift has no compare-and-swap. The store reads a file just before it replaces it, and this reads it back
//! afterwards. That catches another writer who comes later, but one who comes in between is overwritten.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use http::Method;
use kops_cloud::{
    Sessions,
    rest::{Client, Page, Request, Response, segment, unless_missing},
};
use kops_model::{Fault, FaultKind};
use serde::Deserialize;

use super::{bucket_and_prefix, exact_range, range_header};
use crate::backend::{Backend, Call, Location, Object};

#[derive(Debug)]
struct Swift {
    container: String,
    api: Client,
}

/// An object, or with `subdir` a folder.
#[derive(Deserialize)]
struct Entry {
    #[serde(alias = "subdir")]
    name: String,
}

pub(super) fn open(
    _: &str,
    rest: &str,
    sessions: &Sessions,
    step: &str,
) -> Result<(Arc<dyn Backend>, String), Fault> {
    let (container, prefix) = bucket_and_prefix(rest, "container", step)?;
    Ok((Arc::new(Swift { container, api: Client::swift(sessions) }), prefix))
}

impl Swift {
    /// Without `X-Newest`, any one replica answers, and it may be behind.
    fn request(&self, method: Method, verb: &str, file: &Location) -> Request {
        let key = Vec::from_iter(file.key().split('/').map(segment)).join("/");
        let path = format!("{}/{key}", segment(&self.container));
        Request::new(method, format!("{verb} {} (Swift)", file.url), path).header("x-newest", "true")
    }

    async fn put(&self, file: &Location, bytes: &[u8]) -> Result<(), Fault> {
        let request =
            self.request(Method::PUT, "write", file).body("application/octet-stream", bytes.to_vec());
        self.api.write(&request).await?;
        match self.read(file).await? {
            Some(found) if found.bytes == bytes => Ok(()),
            _ => Err(request.fault(FaultKind::Conflict, "someone else has changed it at the same time")),
        }
    }
}

impl Backend for Swift {
    fn id(&self) -> String {
        format!("swift://{}", self.container)
    }

    fn read<'a>(&'a self, file: &'a Location) -> Call<'a, Option<Object>> {
        Box::pin(async {
            let response = unless_missing(self.api.read(&self.request(Method::GET, "read", file)).await)?;
            Ok(response.map(|it| Object { bytes: it.into_bytes(), version: None, metadata: BTreeMap::new() }))
        })
    }

    fn read_range<'a>(&'a self, file: &'a Location, range: Range<u64>) -> Call<'a, Vec<u8>> {
        Box::pin(async move {
            let request = self.request(Method::GET, "read", file).header("range", range_header(&range));
            exact_range(&request, self.api.read(&request).await?.into_bytes(), &range)
        })
    }

    /// Rights are those of the whole container, and a listing may lag.
    fn size<'a>(&'a self, file: &'a Location) -> Call<'a, Option<u64>> {
        Box::pin(async {
            let response = unless_missing(self.api.read(&self.request(Method::HEAD, "read", file)).await)?;
            Ok(response.and_then(|response| response.header("content-length")?.parse().ok()))
        })
    }

    fn list<'a>(&'a self, folder: &'a Location) -> Call<'a, Vec<String>> {
        Box::pin(async {
            let prefix = folder.prefix();
            let request = Request::get(format!("list {} (Swift)", folder.url), segment(&self.container));
            let request = request.query("format", "json").query("delimiter", "/").query("prefix", &prefix);
            // Only an empty page shows the end. Some servers give it as no body at all.
            let parse = |response: &Response| {
                let entries: Vec<Entry> = if response.is_empty() { Vec::new() } else { response.json()? };
                let next = entries.last().map(|entry| entry.name.clone());
                Ok(Page::new(entries, next))
            };
            let entries = self.api.read_pages(&request.header("x-newest", "true"), "marker", parse).await?;
            let children = entries.iter().filter_map(|entry| entry.name.strip_prefix(&prefix));
            Ok(children.filter(|name| !name.is_empty()).map(str::to_owned).collect())
        })
    }

    fn write_if_unchanged<'a>(&'a self, file: &'a Location, _: &'a Object, bytes: &'a [u8]) -> Call<'a, ()> {
        Box::pin(self.put(file, bytes))
    }

    fn write_like<'a>(&'a self, file: &'a Location, _: &'a Location, bytes: &'a [u8]) -> Call<'a, ()> {
        Box::pin(self.put(file, bytes))
    }

    fn delete<'a>(&'a self, file: &'a Location) -> Call<'a, ()> {
        Box::pin(async {
            unless_missing(self.api.write(&self.request(Method::DELETE, "delete", file)).await).map(drop)
        })
    }
}
