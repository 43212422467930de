//! Works out the ACL with which a new object is open to the same readers as an old one.

use aws_sdk_s3::{
    operation::put_object::builders::PutObjectFluentBuilder,
    types::{Grant, ObjectCannedAcl, Permission},
};
use kops_model::{Fault, FaultKind, variable};

use super::bucket::{Bucket, RegionalClient, Service};
use crate::backend::UnreadableAcl;

const CANNED_ACL: &str = "KOPS_STATE_S3_ACL";

/// The ACL that a write asks for.
pub(super) enum Acl {
    /// None, so the write needs no right to set an ACL.
    Default,
    Canned(ObjectCannedAcl),
    Grants(Vec<Grant>),
    /// Full control for the bucket's owner, in case that is another account than ours.
    InCaseOfOtherOwner,
}

/// Which AWS account a bucket is in.
enum Owner {
    Us,
    Another,
    Unknown,
}

impl Acl {
    pub(super) fn apply(&self, request: PutObjectFluentBuilder) -> PutObjectFluentBuilder {
        match self {
            Self::Default => request,
            Self::Canned(canned) => request.acl(canned.clone()),
            Self::InCaseOfOtherOwner => request.acl(ObjectCannedAcl::BucketOwnerFullControl),
            Self::Grants(grants) => request
                .set_grant_full_control(grantees(grants, Permission::FullControl))
                .set_grant_read(grantees(grants, Permission::Read))
                .set_grant_read_acp(grantees(grants, Permission::ReadAcp))
                .set_grant_write_acp(grantees(grants, Permission::WriteAcp)),
        }
    }
}

/// Those who have `permission`, as a header lists them.
fn grantees(grants: &[Grant], permission: Permission) -> Option<String> {
    let named: Vec<_> = grants
        .iter()
        .filter(|grant| grant.permission() == Some(&permission))
        .filter_map(Grant::grantee)
        .filter_map(|who| {
            who.id().map(|id| format!("id=\"{id}\"")).or(who.uri().map(|uri| format!("uri=\"{uri}\"")))
        })
        .collect();
    (!named.is_empty()).then(|| named.join(", "))
}

impl Bucket {
    pub(super) async fn unreadable_acl(&self, key: &str, url: &str) -> Result<Option<UnreadableAcl>, Fault> {
        let remedy = "allow s3:GetObjectAcl, or set KOPS_STATE_S3_ACL to the canned ACL that kOps uses";
        match self.acl_like(key, url).await {
            Err(fault) if fault.kind == FaultKind::Denied => Ok(Some(UnreadableAcl { fault, remedy })),
            acl => acl.map(|_| None),
        }
    }

    /// The ACL that gives the object at `url` the same readers as the one at `key`.
    pub(super) async fn acl_like(&self, key: &str, url: &str) -> Result<Acl, Fault> {
        if let Some(canned) = variable::text(CANNED_ACL) {
            return Ok(Acl::Canned(canned.trim().into()));
        }
        let step = format!("read the ACL for {url} (s3:GetObjectAcl)");
        let request = self.regional().client.get_object_acl().bucket(&self.name).key(key);
        let acl = match self.session.read(&step, || request.clone().send()).await {
            Ok(acl) => acl,
            Err(failure) => {
                let (status, fault) = (failure.status(), Fault::from(failure));
                let has_no_acls = fault.kind == FaultKind::Rejected && matches!(status, 400 | 405 | 501);
                return if has_no_acls { Ok(Acl::Default) } else { Err(fault) };
            }
        };
        let owner = acl.owner().and_then(|owner| owner.id());
        let is_owner =
            |grant: &Grant| grant.grantee().is_some_and(|who| who.uri().is_none() && who.id() == owner);
        if !acl.grants().iter().all(is_owner) {
            return Ok(Acl::Grants(acl.grants().to_vec()));
        }
        // The object is private, and what we write is private to us. From another account than the
        // bucket's, that would lock the cluster's nodes out.
        Ok(match self.owner(key, &step).await? {
            Owner::Us => Acl::Default,
            Owner::Another => Acl::Canned(ObjectCannedAcl::BucketOwnerFullControl),
            Owner::Unknown => Acl::InCaseOfOtherOwner,
        })
    }

    /// S3 does not tell who owns a bucket, but denies a request that expects the wrong owner.
    async fn owner(&self, key: &str, step: &str) -> Result<Owner, Fault> {
        if self.service == Service::Compatible {
            return Ok(Owner::Us);
        }
        let RegionalClient { region, client } = self.regional();
        let account = match self.account.get() {
            Some(account) => account,
            None => match self.session.account(&region).await.map_err(Fault::from) {
                Ok(Some(account)) => self.account.get_or_init(|| account),
                // AWS never rejects this call, so the endpoint belongs to another service.
                Err(fault) if fault.kind == FaultKind::Rejected => return Ok(Owner::Us),
                Ok(None) | Err(_) => return Ok(Owner::Unknown),
            },
        };
        let request = client.get_object_acl().bucket(&self.name).key(key).expected_bucket_owner(account);
        match self.session.read(step, || request.clone().send()).await {
            Ok(_) => Ok(Owner::Us),
            Err(failure) if failure.status() == 403 => Ok(Owner::Another),
            Err(failure) => Err(failure.into()),
        }
    }
}
