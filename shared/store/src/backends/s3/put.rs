//! Writes an object with another's encryption and ACL, or deletes one.

use kops_model::{Fault, FaultKind};

use super::{
    acl::Acl,
    bucket::{Bucket, ENCRYPTION, KMS_KEY},
};
use crate::backend::Object;

impl Bucket {
    pub(super) async fn delete(&self, key: &str, url: &str) -> Result<(), Fault> {
        // A listing finds the bucket's region, and shows that there is something to delete.
        if self.size(key, url).await?.is_some() {
            let request = self.regional().client.delete_object().bucket(&self.name).key(key);
            let step = format!("delete {url} (s3:DeleteObject)");
            self.session.write_despite_throttling(&step, || request.clone().send()).await?;
        }
        Ok(())
    }

    /// Writes at most once. With an `etag`, it succeeds only if the object still has that.
    pub(super) async fn put(
        &self,
        key: &str,
        url: &str,
        bytes: &[u8],
        (reference_key, reference): (&str, &Object),
        etag: Option<&str>,
    ) -> Result<(), Fault> {
        let acl = match self.acl_like(reference_key, url).await {
            // A rollback must not fail for this. A caller that can still refuse checks the ACL beforehand.
            Err(fault) if fault.kind == FaultKind::Denied => Acl::Default,
            acl => acl?,
        };
        match self.put_with_acl(key, url, bytes, reference, etag, &acl).await {
            // That ACL was only a guess, so it must not stop a role that may not set ACLs from writing.
            Err(fault) if fault.kind == FaultKind::Denied && matches!(acl, Acl::InCaseOfOtherOwner) => {
                self.put_with_acl(key, url, bytes, reference, etag, &Acl::Default).await
            }
            result => result,
        }
    }

    async fn put_with_acl(
        &self,
        key: &str,
        url: &str,
        bytes: &[u8],
        reference: &Object,
        etag: Option<&str>,
        acl: &Acl,
    ) -> Result<(), Fault> {
        let client = self.regional().client;
        let step = match acl {
            Acl::Default => format!("write {url} (s3:PutObject)"),
            Acl::Canned(_) | Acl::Grants(_) | Acl::InCaseOfOtherOwner => {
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
                .set_server_side_encryption(
                    reference.metadata.get(ENCRYPTION).map(|kind| kind.as_str().into()),
                )
                .set_ssekms_key_id(reference.metadata.get(KMS_KEY).cloned());
            acl.apply(request).send()
        };
        let mut result = self.session.write_despite_throttling(&step, || send(etag)).await;
        // Some stores compare the header with the bare ETag, and so refuse although nothing has changed.
        let bare = etag.map(|etag| etag.trim_matches('"'));
        if bare != etag && result.as_ref().is_err_and(|failure| failure.status() == 412) {
            let unchanged = self.object(key, url).await?.is_some_and(|now| now.version.as_deref() == etag);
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
