//! The kinds of store. A URL's scheme chooses one, whichever cloud the cluster runs on.

mod local;
mod s3;

use std::sync::Arc;

use kops_cloud::Sessions;
use kops_model::Fault;

use crate::backend::Backend;

/// What the user is told when no backend has a URL's scheme.
pub(crate) const SUPPORTED: &str = "S3, S3-compatible ones and local folders";

/// Gives the backend for a URL and the store's path in it, without a request. `rest` follows the `://`,
/// and `step` is for a fault.
type Opener = fn(
    scheme: &str,
    rest: &str,
    sessions: &Sessions,
    step: &str,
) -> Result<(Arc<dyn Backend>, String), Fault>;

/// How to open a store whose URL has `scheme`, if it is supported.
pub(crate) fn opener(scheme: &str) -> Option<Opener> {
    match scheme {
        "file" => Some(local::open),
        "s3" | "do" | "hos" | "scw" | "linode" => Some(s3::open),
        _ => None,
    }
}
