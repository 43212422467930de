//! What a [`Store`](crate::Store) needs from the service that keeps its files.

use std::{collections::BTreeMap, fmt::Debug, ops::Range};

use futures::future::BoxFuture;
use kops_model::Fault;

/// A call to a backend. It is boxed, so a backend's code is compiled once and not in each plugin.
pub(crate) type Call<'a, T> = BoxFuture<'a, Result<T, Fault>>;

/// Where a file or folder is.
pub(crate) struct Location {
    /// Its path in the backend, such as below the root of a bucket. Slashes may be doubled or trail.
    pub(crate) path: String,
    /// What messages call it.
    pub(crate) url: String,
}

impl Location {
    /// Its name in a bucket. A doubled or trailing slash would be a part of that, so those are dropped.
    pub(crate) fn key(&self) -> String {
        self.path.split('/').filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
    }

    /// What the names of this folder's children begin with.
    pub(crate) fn prefix(&self) -> String {
        let key = self.key();
        if key.is_empty() { key } else { key + "/" }
    }
}

/// A file as it was read.
pub(crate) struct Object {
    pub(crate) bytes: Vec<u8>,
    /// A value that changes with each write, if the backend has one.
    pub(crate) version: Option<String>,
    /// What else the backend must keep when it replaces the file, such as its encryption.
    pub(crate) metadata: BTreeMap<&'static str, String>,
}

/// Why a write to a file would lose its ACL.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct UnreadableAcl {
    /// The denial of the request for the ACL.
    pub fault: Fault,
    /// What the user can do about it, in the terms of the store's service.
    pub remedy: &'static str,
}

/// One bucket, container or file system. It retries reads itself, and leaves retries of writes to the store.
pub(crate) trait Backend: Debug + Send + Sync {
    /// A name that two backends share only if they hold the same files.
    fn id(&self) -> String;

    /// `None` only if the file is known not to exist.
    fn read<'a>(&'a self, file: &'a Location) -> Call<'a, Option<Object>>;

    /// These bytes of a file that exists. The range is not empty, and lies within the file.
    fn read_range<'a>(&'a self, file: &'a Location, range: Range<u64>) -> Call<'a, Vec<u8>>;

    /// The size in bytes, if the file exists. It must need no right to read the file.
    fn size<'a>(&'a self, file: &'a Location) -> Call<'a, Option<u64>>;

    /// The names of the direct children, those of folders ending in `/`. Empty if the folder is absent.
    fn list<'a>(&'a self, folder: &'a Location) -> Call<'a, Vec<String>>;

    /// Replaces the file that was read as `old`, and keeps its encryption and access rights. If it has
    /// changed since, the fault is transient, so that the store reads it again.
    fn write_if_unchanged<'a>(&'a self, file: &'a Location, old: &'a Object, bytes: &'a [u8])
    -> Call<'a, ()>;

    /// Creates or replaces a file, with the encryption and access rights of `reference`, which must exist.
    fn write_like<'a>(&'a self, file: &'a Location, reference: &'a Location, bytes: &'a [u8])
    -> Call<'a, ()>;

    /// Deletes a file. One that is already gone is no error.
    fn delete<'a>(&'a self, file: &'a Location) -> Call<'a, ()>;

    /// Whether a write would lose the file's ACL, because we may not read it.
    fn unreadable_acl<'a>(&'a self, _file: &'a Location) -> Call<'a, Option<UnreadableAcl>> {
        Box::pin(async { Ok(None) })
    }
}
