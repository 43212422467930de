//! One bucket, on S3 or on a service that speaks its protocol.

mod acl;
mod put;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use aws_sdk_s3::{
    Client,
    config::{RequestChecksumCalculation, ResponseChecksumValidation},
    types::ServerSideEncryption,
};
use kops_cloud::{Failure, Session};
use kops_model::{Fault, FaultKind, variable};

#[derive(Debug)]
pub(crate) struct Bucket {
    name: String,
    session: Session,
    on_aws: bool,
    /// The region that the bucket is thought to be in, and a client for it.
    guess: Mutex<(String, Client)>,
    /// The AWS account that we act in, once STS has told it.
    account: OnceLock<String>,
}

/// An object, with what a write needs to take its place.
pub(crate) struct Object {
    pub(crate) bytes: Vec<u8>,
    etag: Option<String>,
    encryption: Option<ServerSideEncryption>,
    kms_key: Option<String>,
}

/// The SDK chooses path-style by itself for an endpoint that is an IP address.
fn client(session: &Session, region: &str, on_aws: bool) -> Client {
    let config = aws_sdk_s3::config::Builder::from(&session.config(region))
        .force_path_style(!on_aws)
        // Some other services refuse the checksums that S3 itself takes.
        .request_checksum_calculation(if on_aws {
            RequestChecksumCalculation::WhenSupported
        } else {
            RequestChecksumCalculation::WhenRequired
        })
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    Client::from_conf(config.build())
}

impl Bucket {
    /// The bucket `name`, at `S3_ENDPOINT` if that is set. A fault is one of `step`.
    pub(crate) fn new(scheme: &str, name: &str, aws: &Session, step: &str) -> Result<Self, Fault> {
        let endpoint = variable::text("S3_ENDPOINT");
        let (session, region) = match &endpoint {
            None if scheme == "s3" => (aws.clone(), aws.region().map(str::to_owned)),
            None => {
                let cause =
                    format!("{scheme}:// needs S3_ENDPOINT, S3_ACCESS_KEY_ID and S3_SECRET_ACCESS_KEY");
                return Err(Fault::new(FaultKind::Rejected, step, cause));
            }
            Some(endpoint) => {
                let key = |name| {
                    let cause = format!("S3_ENDPOINT is set and {name} is not");
                    variable::text(name).ok_or_else(|| Fault::new(FaultKind::Credentials, step, cause))
                };
                let url =
                    if endpoint.contains("://") { endpoint.clone() } else { format!("https://{endpoint}") };
                (
                    aws.elsewhere(&url, &key("S3_ACCESS_KEY_ID")?, &key("S3_SECRET_ACCESS_KEY")?),
                    variable::text("S3_REGION"),
                )
            }
        };
        let (region, on_aws) = (region.unwrap_or_else(|| "us-east-1".into()), endpoint.is_none());
        let client = client(&session, &region, on_aws);
        Ok(Self {
            name: name.to_owned(),
            session,
            on_aws,
            guess: Mutex::new((region, client)),
            account: OnceLock::new(),
        })
    }

    /// The object `key`, which faults call `url`. `None` only if S3 shows that there is none.
    pub(crate) async fn object(&self, key: &str, url: &str) -> Result<Option<Object>, Fault> {
        let step = &format!("read {url} (s3:GetObject)");
        let call = |client: Client| async move {
            let get = || async {
                let object = client.get_object().bucket(&self.name).key(key).send().await?;
                let bytes = object.body.collect().await.map_err(|error| Failure::broken(&error))?.to_vec();
                Ok::<_, Failure>(Object {
                    bytes,
                    etag: object.e_tag,
                    encryption: object.server_side_encryption,
                    kms_key: object.ssekms_key_id,
                })
            };
            self.session.read(step, get).await
        };
        match self.in_its_region(call).await {
            Err(failure) if failure.code() == "NoSuchKey" => Ok(None),
            // S3 admits that a key is missing only to those who may list the whole bucket. With the right to
            // list only a prefix, a listing has to tell.
            Err(failure) if failure.code() == "AccessDenied" => match self.size(key, url).await {
                Ok(None) => Ok(None),
                Err(fault) if fault.kind == FaultKind::Transient => Err(fault),
                Ok(Some(_)) | Err(_) => Err(failure.into()),
            },
            result => Ok(Some(result?)),
        }
    }

    pub(crate) async fn size(&self, key: &str, url: &str) -> Result<Option<u64>, Fault> {
        let step = &format!("list {url} (s3:ListBucket)");
        let call = |client: Client| async move {
            let request = &client.list_objects_v2().bucket(&self.name).prefix(key).max_keys(1);
            let page = |token| async move {
                let page = request.clone().set_continuation_token(token).send().await?;
                // The key sorts before all others that begin with it. A page can be empty and not the last.
                let found = page.contents.unwrap_or_default();
                let next = if found.is_empty() { page.next_continuation_token } else { None };
                Ok::<_, Failure>((found, next))
            };
            self.session.read_pages(step, page).await
        };
        let found = self.in_its_region(call).await?;
        let object = found.iter().find(|object| object.key() == Some(key));
        Ok(object.map(|object| object.size().unwrap_or_default().try_into().unwrap_or_default()))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.name == other.name
    }

    /// The names directly below the folder `key`.
    pub(crate) async fn list(&self, key: &str, url: &str) -> Result<Vec<String>, Fault> {
        let step = &format!("list {url} (s3:ListBucket)");
        let prefix = &if key.is_empty() { String::new() } else { format!("{key}/") };
        let call = |client: Client| async move {
            let request = &client.list_objects_v2().bucket(&self.name).prefix(prefix).delimiter("/");
            let page = |token| async move {
                let page = request.clone().set_continuation_token(token).send().await?;
                let files = page.contents().iter().filter_map(|object| object.key());
                let keys = files.chain(page.common_prefixes().iter().filter_map(|folder| folder.prefix()));
                let names = keys.filter_map(|key| key.strip_prefix(prefix)).filter(|name| !name.is_empty());
                Ok::<_, Failure>((names.map(str::to_owned).collect(), page.next_continuation_token))
            };
            self.session.read_pages(step, page).await
        };
        Ok(self.in_its_region(call).await?)
    }

    fn guess(&self) -> MutexGuard<'_, (String, Client)> {
        self.guess.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes `call`, and once more if its failure shows the bucket to be in another region.
    async fn in_its_region<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        call: impl Fn(Client) -> F,
    ) -> Result<T, Failure> {
        let (tried, first) = self.guess().clone();
        let failure = match call(first.clone()).await {
            Err(failure) if self.on_aws => failure,
            result => return result,
        };
        let region = match failure.bucket_region() {
            Some(region) => Some(region.to_owned()),
            None if matches!(failure.status(), 301 | 307 | 400) => self.ask_region(&first).await,
            None => None,
        };
        let region = region.filter(|region| *region != tried).ok_or(failure)?;
        let second = client(&self.session, &region, true);
        *self.guess() = (region, second.clone());
        call(second).await
    }

    /// `HeadBucket` names the region even when it is denied, so it needs no right.
    async fn ask_region(&self, client: &Client) -> Option<String> {
        let step = format!("find the region of the bucket {} (s3:ListBucket)", self.name);
        match self.session.read(&step, || client.head_bucket().bucket(&self.name).send()).await {
            Ok(answer) => answer.bucket_region,
            Err(failure) => failure.bucket_region().map(str::to_owned),
        }
    }
}
