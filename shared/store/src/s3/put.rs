//! Writes an object with another's encryption and ACL.

use aws_sdk_s3::{
    Client,
    operation::put_object::builders::PutObjectFluentBuilder,
    types::{Grant, Permission},
};
use kops_model::{Fault, FaultKind, variable};

use super::{Bucket, Object};

const CANNED_ACL: &str = "KOPS_STATE_S3_ACL";

impl Bucket {
    /// One request. With `replacing`, it succeeds only while the object is still the one in `like`.
    pub(crate) async fn put(
        &self,
        key: &str,
        url: &str,
        bytes: &[u8],
        like: (&str, &Object),
        replacing: bool,
    ) -> Result<(), Fault> {
        let (client, model) = (self.guess().1.clone(), like.1);
        let request = client
            .put_object()
            .bucket(&self.name)
            .key(key)
            .body(bytes.to_vec().into())
            .set_if_match(model.etag.clone().filter(|_| replacing))
            .set_server_side_encryption(model.encryption.clone())
            .set_ssekms_key_id(model.kms_key.clone());
        let request = match variable::text(CANNED_ACL) {
            Some(canned) => request.acl(canned.trim().into()),
            None => match self.shared_grants(&client, like.0, url).await {
                // A restore must not fail for this. Whoever can afford to refuse asks beforehand.
                Err(fault) if fault.kind == FaultKind::Denied => request,
                grants => with_grants(request, &grants?),
            },
        };
        match self.session.write(&format!("write {url} (s3:PutObject)"), request.send()).await {
            Ok(_) => Ok(()),
            // The caller reads again, and then knows whose write came between.
            Err(failure) if matches!(failure.status(), 409 | 412) => {
                Err(Fault { kind: FaultKind::Transient, ..failure.into() })
            }
            Err(failure) => Err(failure.into()),
        }
    }

    pub(crate) async fn why_acl_unknown(&self, key: &str, url: &str) -> Result<Option<Fault>, Fault> {
        if variable::text(CANNED_ACL).is_some() {
            return Ok(None);
        }
        let client = self.guess().1.clone();
        match self.shared_grants(&client, key, url).await {
            Err(fault) if fault.kind == FaultKind::Denied => Ok(Some(fault)),
            grants => grants.map(|_| None),
        }
    }

    /// An object's grants, if they go beyond its owner's. A service without ACLs has none.
    async fn shared_grants(&self, client: &Client, key: &str, url: &str) -> Result<Vec<Grant>, Fault> {
        let step = format!("read the ACL for {url} (s3:GetObjectAcl)");
        match self.session.read(&step, || client.get_object_acl().bucket(&self.name).key(key).send()).await {
            Ok(acl) => Ok(acl.grants.filter(|grants| grants.len() > 1).unwrap_or_default()),
            Err(failure) if matches!(failure.status(), 400 | 405 | 501) => Ok(Vec::new()),
            Err(failure) => Err(failure.into()),
        }
    }
}

fn with_grants(request: PutObjectFluentBuilder, grants: &[Grant]) -> PutObjectFluentBuilder {
    let header = |permission: Permission| {
        let grantees =
            grants.iter().filter(|grant| grant.permission() == Some(&permission)).filter_map(Grant::grantee);
        let named: Vec<_> = grantees
            .filter_map(|who| {
                who.id().map(|id| format!("id=\"{id}\"")).or(who.uri().map(|uri| format!("uri=\"{uri}\"")))
            })
            .collect();
        (!named.is_empty()).then(|| named.join(", "))
    };
    request
        .set_grant_full_control(header(Permission::FullControl))
        .set_grant_read(header(Permission::Read))
        .set_grant_read_acp(header(Permission::ReadAcp))
        .set_grant_write_acp(header(Permission::WriteAcp))
}
