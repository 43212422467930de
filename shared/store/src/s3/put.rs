//! Writes an object with another's encryption and ACL.

use kops_model::{Fault, FaultKind};

use super::{Bucket, Object, acl::Acl};

impl Bucket {
    /// Writes at most once. With `replacing`, it succeeds only while the object is still the one in `like`.
    pub(crate) async fn put(
        &self,
        key: &str,
        url: &str,
        bytes: &[u8],
        like: (&str, &Object),
        replacing: bool,
    ) -> Result<(), Fault> {
        let acl = match self.acl_like(like.0, url).await {
            // A restore must not fail for this. Whoever can afford to refuse asks beforehand.
            Err(fault) if fault.kind == FaultKind::Denied => Acl::Default,
            acl => acl?,
        };
        let etag = if replacing { like.1.etag.as_deref() } else { None };
        match self.put_with_acl(key, url, bytes, like.1, etag, &acl).await {
            // A role that may not set an ACL must not be kept from writing by one that we only guessed at.
            Err(fault) if fault.kind == FaultKind::Denied && matches!(acl, Acl::Precaution) => {
                self.put_with_acl(key, url, bytes, like.1, etag, &Acl::Default).await
            }
            result => result,
        }
    }

    async fn put_with_acl(
        &self,
        key: &str,
        url: &str,
        bytes: &[u8],
        model: &Object,
        etag: Option<&str>,
        acl: &Acl,
    ) -> Result<(), Fault> {
        let client = self.guess().1.clone();
        let step = match acl {
            Acl::Default => format!("write {url} (s3:PutObject)"),
            Acl::Canned(_) | Acl::Grants(_) | Acl::Precaution => {
                format!("write {url} with an ACL, which also needs s3:PutObjectAcl (s3:PutObject)")
            }
        };
        let send = |if_match: Option<&str>| {
            let request = client
                .put_object()
                .bucket(&self.name)
                .key(key)
                .body(bytes.to_vec().into())
                .set_if_match(if_match.map(Into::into))
                .set_server_side_encryption(model.encryption.clone())
                .set_ssekms_key_id(model.kms_key.clone());
            acl.apply(request).send()
        };
        let mut result = self.session.write_despite_throttling(&step, || send(etag)).await;
        // Some stores compare the header with the bare ETag, and so refuse although nothing has changed.
        let bare = etag.map(|etag| etag.trim_matches('"'));
        if bare != etag && result.as_ref().is_err_and(|failure| failure.status() == 412) {
            let unchanged = self.object(key, url).await?.is_some_and(|now| now.etag.as_deref() == etag);
            if unchanged {
                result = self.session.write_despite_throttling(&step, || send(bare)).await;
            }
        }
        match result {
            Ok(_) => Ok(()),
            // The caller reads again, and then knows whose write came between.
            Err(failure) if matches!(failure.status(), 409 | 412) => {
                Err(Fault { kind: FaultKind::Transient, ..failure.into() })
            }
            Err(failure) => Err(failure.into()),
        }
    }
}
