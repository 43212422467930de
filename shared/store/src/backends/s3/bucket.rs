//! Reads from one bucket, and finds its region.

use std::{
    ops::Range,
    sync::{Mutex, OnceLock, PoisonError},
};

use aws_sdk_s3::{
    Client,
    config::{RequestChecksumCalculation, ResponseChecksumValidation},
};
use kops_cloud::{Failure, Session};
use kops_model::{Fault, FaultKind};

use crate::backend::Object;

/// The key in an object's metadata for its kind of server-side encryption.
pub(super) const ENCRYPTION: &str = "encryption";
/// The key in an object's metadata for the KMS key that encrypts it.
pub(super) const KMS_KEY: &str = "kms-key";

/// Who runs a bucket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Service {
    Aws,
    /// Another service that speaks S3's protocol.
    Compatible,
}

#[derive(Debug)]
pub(super) struct Bucket {
    pub(super) name: String,
    pub(super) session: Session,
    pub(super) service: Service,
    /// For the region that the bucket is thought to be in. A response can correct that.
    regional: Mutex<RegionalClient>,
    /// The AWS account that we act in, once STS has told it.
    pub(super) account: OnceLock<String>,
}

#[derive(Debug, Clone)]
pub(super) struct RegionalClient {
    pub(super) region: String,
    pub(super) client: Client,
}

/// The SDK chooses path-style by itself for an endpoint that is an IP address.
fn regional_client(session: &Session, region: &str, service: Service) -> RegionalClient {
    let on_aws = service == Service::Aws;
    let config = aws_sdk_s3::config::Builder::from(&session.config(region))
        .force_path_style(!on_aws)
        // Some other services refuse the checksums that S3 itself takes.
        .request_checksum_calculation(if on_aws {
            RequestChecksumCalculation::WhenSupported
        } else {
            RequestChecksumCalculation::WhenRequired
        })
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    RegionalClient { region: region.to_owned(), client: Client::from_conf(config.build()) }
}

impl Bucket {
    /// `region` is where the first request goes.
    pub(super) fn new(name: &str, session: &Session, region: Option<&str>, service: Service) -> Self {
        let regional = Mutex::new(regional_client(session, region.unwrap_or("us-east-1"), service));
        Self { name: name.to_owned(), session: session.clone(), service, regional, account: OnceLock::new() }
    }

    /// The object `key`, which faults call `url`. `None` only if S3 shows that there is none.
    pub(super) async fn object(&self, key: &str, url: &str) -> Result<Option<Object>, Fault> {
        let step = &format!("read {url} (s3:GetObject)");
        let call = |client: Client| async move {
            let get = || async {
                let object = client.get_object().bucket(&self.name).key(key).send().await?;
                let bytes = object.body.collect().await.map_err(|error| Failure::broken(&error))?.to_vec();
                let encryption =
                    object.server_side_encryption.map(|kind| (ENCRYPTION, kind.as_str().to_owned()));
                let kms_key = object.ssekms_key_id.map(|id| (KMS_KEY, id));
                let metadata = encryption.into_iter().chain(kms_key).collect();
                Ok::<_, Failure>(Object { bytes, version: object.e_tag, metadata })
            };
            self.session.read(step, get).await
        };
        match self.in_its_region(call).await {
            Err(failure) if failure.code() == "NoSuchKey" => Ok(None),
            // S3 admits that a key is missing only to those who may list the whole bucket. For a caller who
            // may list only a prefix, a listing shows whether the key exists.
            Err(failure) if failure.code() == "AccessDenied" => match self.size(key, url).await {
                Ok(None) => Ok(None),
                Err(fault) if fault.kind == FaultKind::Transient => Err(fault),
                Ok(Some(_)) | Err(_) => Err(failure.into()),
            },
            result => Ok(Some(result?)),
        }
    }

    pub(super) async fn range(&self, key: &str, url: &str, range: Range<u64>) -> Result<Vec<u8>, Fault> {
        let (step, header) = (&format!("read {url} (s3:GetObject)"), &super::super::range_header(&range));
        let call = |client: Client| async move {
            let get = || async {
                let object = client.get_object().bucket(&self.name).key(key).range(header).send().await?;
                Ok::<_, Failure>(
                    object.body.collect().await.map_err(|error| Failure::broken(&error))?.to_vec(),
                )
            };
            self.session.read(step, get).await
        };
        Ok(self.in_its_region(call).await?)
    }

    pub(super) async fn size(&self, key: &str, url: &str) -> Result<Option<u64>, Fault> {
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

    /// The names directly below the folder `key`.
    pub(super) async fn list(&self, key: &str, url: &str) -> Result<Vec<String>, Fault> {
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

    pub(super) fn regional(&self) -> RegionalClient {
        self.regional.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Makes `call`, and once more if its failure shows the bucket to be in another region.
    async fn in_its_region<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        call: impl Fn(Client) -> F,
    ) -> Result<T, Failure> {
        let first = self.regional();
        let failure = match call(first.client.clone()).await {
            Err(failure) if self.service == Service::Aws => failure,
            result => return result,
        };
        let region = match failure.bucket_region() {
            Some(region) => Some(region.to_owned()),
            None if matches!(failure.status(), 301 | 307 | 400) => self.ask_region(&first.client).await,
            None => None,
        };
        let region = region.filter(|region| *region != first.region).ok_or(failure)?;
        let second = regional_client(&self.session, &region, Service::Aws);
        *self.regional.lock().unwrap_or_else(PoisonError::into_inner) = second.clone();
        call(second.client).await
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
