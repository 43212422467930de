//! Opens a store, and reads the files below it through its backend.

use std::sync::Arc;

use kops_cloud::Sessions;
use kops_model::{Fault, FaultKind, spec::Cluster};

use crate::{
    backend::{Backend, Location},
    backends,
};

/// A folder of kOps state. Clones share the backend and its connections.
#[derive(Debug, Clone)]
pub struct Store {
    url: String,
    pub(crate) backend: Arc<dyn Backend>,
    /// The folder's path in the backend.
    path: String,
    /// For opening the other stores that a spec names.
    sessions: Sessions,
}

/// The scheme of `url`, and what follows the `://`. A URL without a scheme is a local path.
fn split_scheme(url: &str) -> (&str, &str) {
    url.split_once("://").unwrap_or(("file", url))
}

impl Store {
    /// The store at `url`. Reads nothing, and fails if the URL or its settings cannot be used. The first
    /// request loads a session into `sessions`, if the backend needs one.
    pub fn new(url: &str, sessions: &Sessions) -> Result<Self, Fault> {
        let step = format!("open the state store {url:?}");
        let (scheme, rest) = split_scheme(url);
        let Some(open) = backends::opener(scheme) else {
            let cause = format!("{scheme}:// stores are not supported, only {}", backends::SUPPORTED);
            return Err(Fault::new(FaultKind::Rejected, step, cause));
        };
        let (backend, path) = open(scheme, rest, sessions, &step)?;
        let url = if rest == "/" { url } else { url.strip_suffix('/').unwrap_or(url) };
        Ok(Self { url: url.to_owned(), backend, path, sessions: sessions.clone() })
    }

    /// Whether `url` names a kind of store that we can read.
    pub fn supports(url: &str) -> bool {
        backends::opener(split_scheme(url).0).is_some()
    }

    /// The store's URL, without a trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub(crate) fn url_of(&self, path: &str) -> String {
        format!("{}/{path}", self.url)
    }

    pub(crate) fn locate(&self, path: &str) -> Location {
        Location { path: format!("{}/{path}", self.path), url: self.url_of(path) }
    }

    /// The content of the file at `path` below the store, if there is one.
    pub async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Fault> {
        Ok(self.backend.read(&self.locate(path)).await?.map(|object| object.bytes))
    }

    /// What `parse` makes of the first of `paths` that exists. Its error becomes a fault of that file.
    pub async fn read_first<T, E: ToString>(
        &self,
        paths: &[impl AsRef<str>],
        parse: impl Fn(&[u8]) -> Result<T, E>,
    ) -> Result<Option<T>, Fault> {
        for path in paths.iter().map(AsRef::as_ref) {
            if let Some(bytes) = self.read(path).await? {
                return parse(&bytes).map(Some).map_err(|error| self.invalid_file(path, error));
            }
        }
        Ok(None)
    }

    /// The sorted names of the direct children of `path`, those of folders ending in `/`. Empty if it is absent.
    pub async fn list(&self, path: &str) -> Result<Vec<String>, Fault> {
        let mut names = self.backend.list(&self.locate(path)).await?;
        names.sort();
        Ok(names)
    }

    /// The size of the file at `path`, if there is one. It needs no right to read the file.
    pub(crate) async fn size(&self, path: &str) -> Result<Option<u64>, Fault> {
        self.backend.size(&self.locate(path)).await
    }

    /// The content of the file at `url`, which may be in another store.
    pub async fn read_url(&self, url: &str) -> Result<Option<Vec<u8>>, Fault> {
        let (folder, name) = self.split_url(url)?;
        folder.read(name).await
    }

    /// The folder and name of the file at `url`.
    pub(crate) fn split_url<'a>(&self, url: &'a str) -> Result<(Self, &'a str), Fault> {
        let (folder, name) = url.rsplit_once('/').unwrap_or((".", url));
        Ok((self.open_folder(folder)?, name))
    }

    /// The folder in which kOps keeps what it generates for `cluster`.
    pub fn config_base(&self, cluster: &Cluster) -> Result<Self, Fault> {
        self.folder(cluster, None, "")
    }

    /// The folder that a field of `cluster` names, or else `default` below its `configBase`.
    pub fn folder(&self, cluster: &Cluster, field: Option<&str>, default: &str) -> Result<Self, Fault> {
        let is_set = |url: &&str| !url.is_empty();
        let url = match (field.filter(is_set), cluster.spec.config_base.as_deref().filter(is_set)) {
            (Some(url), _) => url.to_owned(),
            (None, Some(base)) => format!("{}/{default}", base.trim_end_matches('/')),
            (None, None) => self.url_of(&format!("{}/{default}", cluster.name)),
        };
        self.open_folder(url.trim_end_matches('/'))
    }

    fn open_folder(&self, url: &str) -> Result<Self, Fault> {
        // A folder below this store shares its backend, which has connections open and knows its region.
        match url.strip_prefix(&self.url_of("")) {
            Some(path) => Ok(Self {
                url: url.trim_end_matches('/').to_owned(),
                path: self.locate(path).path,
                ..self.clone()
            }),
            None => Self::new(url, &self.sessions),
        }
    }

    /// The fault of a file that was read and cannot be used.
    pub(crate) fn invalid_file(&self, path: &str, cause: impl ToString) -> Fault {
        Fault::new(FaultKind::Rejected, format!("read {}", self.url_of(path)), cause.to_string())
    }
}
