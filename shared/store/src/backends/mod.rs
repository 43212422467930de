//! The kinds of store. A URL's scheme chooses one, whichever cloud the cluster runs on.

mod gcs;
mod local;
mod s3;
mod swift;

use std::{ops::Range, sync::Arc};

use kops_cloud::{Sessions, rest::Request};
use kops_model::{Fault, FaultKind};

use crate::backend::Backend;

/// What the user is told when no backend has a URL's scheme.
pub(crate) const SUPPORTED: &str = "s3://, S3-compatible ones, gs://, swift:// and local folders";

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
        "gs" => Some(gcs::open),
        "swift" => Some(swift::open),
        _ => None,
    }
}

/// Splits what follows a URL's `://`. `noun` is what the service calls a bucket.
fn bucket_and_prefix(rest: &str, noun: &str, step: &str) -> Result<(String, String), Fault> {
    match rest.split_once('/').unwrap_or((rest, "")) {
        ("", _) => Err(Fault::new(FaultKind::Rejected, step, format!("it names no {noun}"))),
        (bucket, prefix) => Ok((bucket.into(), prefix.into())),
    }
}

fn range_header(range: &Range<u64>) -> String {
    format!("bytes={}-{}", range.start, range.end - 1)
}

/// Fails if a server has ignored the range, or the file has changed.
fn exact_range(request: &Request, bytes: Vec<u8>, range: &Range<u64>) -> Result<Vec<u8>, Fault> {
    let (got, wanted) = (bytes.len() as u64, range.end - range.start);
    if got != wanted {
        return Err(request
            .fault(FaultKind::Rejected, format!("the server gave {got} bytes for a range of {wanted}")));
    }
    Ok(bytes)
}
