//! A store in a bucket, on S3 or on a service that speaks its protocol.

mod acl;
mod bucket;
mod put;
#[cfg(test)]
mod tests;

use std::{fmt, ops::Range, sync::Arc};

use kops_cloud::{Session, Sessions};
use kops_model::{Fault, FaultKind, variable};
use tokio::sync::OnceCell;

use self::bucket::{Bucket, Service};
use crate::backend::{Backend, Call, Location, Object, UnreadableAcl};

struct S3 {
    name: String,
    /// Absent for a bucket on AWS.
    endpoint: Option<Endpoint>,
    sessions: Sessions,
    /// Made for the first request, because a store is opened without `await` and loading a session needs it.
    bucket: OnceCell<Bucket>,
}

/// A service other than AWS, as kOps' `S3_` variables describe it.
struct Endpoint {
    url: String,
    key_id: String,
    secret: String,
    region: Option<String>,
}

impl Endpoint {
    fn from_environment(step: &str) -> Result<Option<Self>, Fault> {
        let Some(address) = variable::text("S3_ENDPOINT") else { return Ok(None) };
        let required = |name| {
            let cause = format!("S3_ENDPOINT is set and {name} is not");
            variable::text(name).ok_or_else(|| Fault::new(FaultKind::Credentials, step, cause))
        };
        Ok(Some(Self {
            url: if address.contains("://") { address } else { format!("https://{address}") },
            key_id: required("S3_ACCESS_KEY_ID")?,
            secret: required("S3_SECRET_ACCESS_KEY")?,
            region: variable::text("S3_REGION"),
        }))
    }
}

pub(super) fn open(
    scheme: &str,
    rest: &str,
    sessions: &Sessions,
    step: &str,
) -> Result<(Arc<dyn Backend>, String), Fault> {
    let (name, prefix) = super::bucket_and_prefix(rest, "bucket", step)?;
    let endpoint = Endpoint::from_environment(step)?;
    if endpoint.is_none() && scheme != "s3" {
        let cause = format!("{scheme}:// needs S3_ENDPOINT, S3_ACCESS_KEY_ID and S3_SECRET_ACCESS_KEY");
        return Err(Fault::new(FaultKind::Rejected, step, cause));
    }
    let backend = S3 { name, endpoint, sessions: sessions.clone(), bucket: OnceCell::new() };
    Ok((Arc::new(backend), prefix))
}

impl S3 {
    async fn bucket(&self) -> Result<&Bucket, Fault> {
        let connect = async || {
            let session = Session::shared(&self.sessions).await?;
            Ok(match &self.endpoint {
                None => Bucket::new(&self.name, &session, session.region(), Service::Aws),
                Some(Endpoint { url, key_id, secret, region }) => Bucket::new(
                    &self.name,
                    &session.elsewhere(url, key_id, secret),
                    region.as_deref(),
                    Service::Compatible,
                ),
            })
        };
        self.bucket.get_or_try_init(connect).await
    }
}

impl Backend for S3 {
    fn id(&self) -> String {
        format!("s3://{}", self.name)
    }

    fn read<'a>(&'a self, file: &'a Location) -> Call<'a, Option<Object>> {
        Box::pin(async { self.bucket().await?.object(&file.key(), &file.url).await })
    }

    fn read_range<'a>(&'a self, file: &'a Location, range: Range<u64>) -> Call<'a, Vec<u8>> {
        Box::pin(async { self.bucket().await?.range(&file.key(), &file.url, range).await })
    }

    fn delete<'a>(&'a self, file: &'a Location) -> Call<'a, ()> {
        Box::pin(async { self.bucket().await?.delete(&file.key(), &file.url).await })
    }

    fn size<'a>(&'a self, file: &'a Location) -> Call<'a, Option<u64>> {
        Box::pin(async { self.bucket().await?.size(&file.key(), &file.url).await })
    }

    fn list<'a>(&'a self, folder: &'a Location) -> Call<'a, Vec<String>> {
        Box::pin(async { self.bucket().await?.list(&folder.key(), &folder.url).await })
    }

    fn write_if_unchanged<'a>(
        &'a self,
        file: &'a Location,
        old: &'a Object,
        bytes: &'a [u8],
    ) -> Call<'a, ()> {
        Box::pin(async {
            let key = file.key();
            self.bucket().await?.put(&key, &file.url, bytes, (&key, old), old.version.as_deref()).await
        })
    }

    fn write_like<'a>(
        &'a self,
        file: &'a Location,
        reference: &'a Location,
        bytes: &'a [u8],
    ) -> Call<'a, ()> {
        Box::pin(async {
            let Some(object) = self.read(reference).await? else {
                let cause = format!("{} is gone", reference.url);
                return Err(Fault::new(FaultKind::Rejected, format!("write {}", file.url), cause));
            };
            self.bucket().await?.put(&file.key(), &file.url, bytes, (&reference.key(), &object), None).await
        })
    }

    fn unreadable_acl<'a>(&'a self, file: &'a Location) -> Call<'a, Option<UnreadableAcl>> {
        Box::pin(async { self.bucket().await?.unreadable_acl(&file.key(), &file.url).await })
    }
}

/// Leaves out the endpoint's secret.
impl fmt::Debug for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("S3").field("name", &self.name).finish_non_exhaustive()
    }
}
