//! A store's URL, and reading files below it in a bucket or a local folder.

use std::{io, path::PathBuf, sync::Arc};

use kops_cloud::Session;
use kops_model::{Fault, FaultKind, spec::Cluster};

use crate::s3::Bucket;

/// A folder of kOps state. Clones share connections and what is known of the bucket.
#[derive(Debug, Clone)]
pub struct Store {
    url: String,
    pub(crate) place: Place,
    session: Session,
}

#[derive(Debug, Clone)]
pub(crate) enum Place {
    Folder(PathBuf),
    Bucket { bucket: Arc<Bucket>, prefix: String },
}

impl Store {
    /// The store at `url`. Reads nothing, and fails if the URL or its settings cannot be used.
    pub fn open(url: &str, session: &Session) -> Result<Self, Fault> {
        let step = format!("open the state store {url:?}");
        let rejected = |cause: &str| Err(Fault::new(FaultKind::Rejected, &step, cause));
        let (scheme, rest) = url.split_once("://").unwrap_or(("file", url));
        let place = match (scheme, rest.split_once('/').unwrap_or((rest, ""))) {
            ("file", _) if rest.is_empty() => return rejected("it names no folder"),
            ("file", _) => Place::Folder(rest.into()),
            (_, ("", _)) if Self::supports(url) => return rejected("it names no bucket"),
            (_, (name, prefix)) if Self::supports(url) => {
                let bucket = Arc::new(Bucket::new(scheme, name, session, &step)?);
                Place::Bucket { bucket, prefix: join(prefix, "") }
            }
            _ => {
                return rejected(&format!(
                    "{scheme}:// stores are not supported, only S3, S3-compatible ones and local folders"
                ));
            }
        };
        let url = if rest.len() > 1 { url.strip_suffix('/').unwrap_or(url) } else { url };
        Ok(Self { url: url.to_owned(), place, session: session.clone() })
    }

    /// Whether `url` names a kind of store that we can read.
    pub fn supports(url: &str) -> bool {
        let schemes = ["file", "s3", "do", "hos", "scw", "linode"];
        url.split_once("://").is_none_or(|(scheme, _)| schemes.contains(&scheme))
    }

    /// The store's URL, without a trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub(crate) fn url_of(&self, path: &str) -> String {
        format!("{}/{path}", self.url)
    }

    /// The content of the file at `path` below the store, if there is one.
    pub async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Fault> {
        let url = self.url_of(path);
        match &self.place {
            Place::Bucket { bucket, prefix } => {
                Ok(bucket.object(&join(prefix, path), &url).await?.map(|object| object.bytes))
            }
            Place::Folder(root) => local(tokio::fs::read(root.join(path)), format!("read {url}")).await,
        }
    }

    /// What `parse` makes of the first of `paths` that exists. Its error becomes a fault of that file.
    pub async fn read_first<T, E: ToString>(
        &self,
        paths: &[impl AsRef<str>],
        parse: impl Fn(&[u8]) -> Result<T, E>,
    ) -> Result<Option<T>, Fault> {
        for path in paths.iter().map(AsRef::as_ref) {
            if let Some(bytes) = self.read(path).await? {
                return parse(&bytes).map(Some).map_err(|error| self.broken(path, error));
            }
        }
        Ok(None)
    }

    /// The sorted names of the direct children of `path`, those of folders ending in `/`. Empty if it is absent.
    pub async fn list(&self, path: &str) -> Result<Vec<String>, Fault> {
        let url = self.url_of(path);
        let mut names = match &self.place {
            Place::Bucket { bucket, prefix } => bucket.list(&join(prefix, path), &url).await?,
            Place::Folder(root) => {
                local(children(root.join(path)), format!("list {url}")).await?.unwrap_or_default()
            }
        };
        names.sort();
        Ok(names)
    }

    /// The size of the file at `path`, if there is one. It needs no right to read the file.
    pub(crate) async fn size(&self, path: &str) -> Result<Option<u64>, Fault> {
        let url = self.url_of(path);
        match &self.place {
            Place::Bucket { bucket, prefix } => bucket.size(&join(prefix, path), &url).await,
            Place::Folder(root) => Ok(local(tokio::fs::metadata(root.join(path)), format!("read {url}"))
                .await?
                .map(|file| file.len())),
        }
    }

    /// The content of the file at `url`, which may be in another store.
    pub async fn read_url(&self, url: &str) -> Result<Option<Vec<u8>>, Fault> {
        let (folder, name) = self.file(url)?;
        folder.read(name).await
    }

    /// The folder and name of the file at `url`.
    pub(crate) fn file<'a>(&self, url: &'a str) -> Result<(Self, &'a str), Fault> {
        let (folder, name) = url.rsplit_once('/').unwrap_or((".", url));
        Ok((self.at(folder)?, name))
    }

    /// The folder in which kOps keeps what it generates for `cluster`.
    pub fn config_base(&self, cluster: &Cluster) -> Result<Self, Fault> {
        self.folder(cluster, None, "")
    }

    /// The folder that a field of `cluster` names, or else `default` below its `configBase`.
    pub fn folder(&self, cluster: &Cluster, field: Option<&str>, default: &str) -> Result<Self, Fault> {
        let given = |url: &&str| !url.is_empty();
        let url = match (field.filter(given), cluster.spec.config_base.as_deref().filter(given)) {
            (Some(url), _) => url.to_owned(),
            (None, Some(base)) => format!("{}/{default}", base.trim_end_matches('/')),
            (None, None) => self.url_of(&format!("{}/{default}", cluster.name)),
        };
        self.at(url.trim_end_matches('/'))
    }

    fn at(&self, url: &str) -> Result<Self, Fault> {
        // Below this store the bucket's client serves, and its region need not be found again.
        if let (Place::Bucket { bucket, prefix }, Some(path)) =
            (&self.place, url.strip_prefix(&self.url_of("")))
        {
            let place = Place::Bucket { bucket: bucket.clone(), prefix: join(prefix, path) };
            return Ok(Self {
                url: url.trim_end_matches('/').to_owned(),
                place,
                session: self.session.clone(),
            });
        }
        Self::open(url, &self.session)
    }

    /// The fault of a file that was read and cannot be used.
    pub(crate) fn broken(&self, path: &str, cause: impl ToString) -> Fault {
        let mut cause = cause.to_string();
        // These are the YAML parser's words for a mistake that cannot be seen in an editor.
        if cause.contains("cannot start any token") {
            cause += "; look for a tab in the indentation, or a stray symbol";
        }
        Fault::new(FaultKind::Rejected, format!("read {}", self.url_of(path)), cause)
    }
}

/// The key of `path` below `prefix`, with no slash to spare.
pub(crate) fn join(prefix: &str, path: &str) -> String {
    prefix.split('/').chain(path.split('/')).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
}

async fn children(folder: PathBuf) -> io::Result<Vec<String>> {
    let name = |entry: io::Result<std::fs::DirEntry>| {
        let entry = entry?;
        Ok(format!("{}{}", entry.file_name().display(), if entry.path().is_dir() { "/" } else { "" }))
    };
    tokio::task::spawn_blocking(move || folder.read_dir()?.map(name).collect()).await?
}

/// The span of one use of a local folder. A bucket's requests get theirs where they are sent.
pub(crate) fn span(step: &str) -> tracing::Span {
    tracing::info_span!("local store", step, error = tracing::field::Empty)
}

async fn local<T>(work: impl Future<Output = io::Result<T>>, step: String) -> Result<Option<T>, Fault> {
    let span = span(&step);
    let result = work.await.inspect_err(|error| _ = span.record("error", error.to_string()));
    result.map(Some).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound => Ok(None),
        io::ErrorKind::PermissionDenied => Err(Fault::caused_by(FaultKind::Denied, step, &error)),
        _ => Err(Fault::caused_by(FaultKind::Rejected, step, &error)),
    })
}
