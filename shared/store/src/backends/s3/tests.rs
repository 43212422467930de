//! A bucket, against small servers that answer as S3 and its likes do.

#[path = "../../../../cloud/src/aws/tests/server.rs"]
mod server;

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use server::Server;

async fn bucket(server: &Server) -> Bucket {
    let session =
        Session::load().await.unwrap().elsewhere(&format!("http://{}", server.address), "key", "secret");
    Bucket::new("state", &session, Some("eu-west-1"), Service::Aws)
}

fn error(status: u16, code: &str) -> (u16, String) {
    (status, format!("<Error><Code>{code}</Code></Error>"))
}

/// An object of `owner`'s with one grant, to `grantee`, and a caller in the account 111.
fn ordinary(request: &str, grantee: &str) -> (u16, String) {
    let body = if request.contains("GetCallerIdentity") {
        "<GetCallerIdentityResponse><GetCallerIdentityResult><Account>111</Account>\
         </GetCallerIdentityResult></GetCallerIdentityResponse>"
            .into()
    } else if request.contains("?acl") {
        format!(
            "<AccessControlPolicy><Owner><ID>owner</ID></Owner><AccessControlList><Grant>\
             <Grantee xmlns:xsi=\"http://www.w3.org/2001/XMLSchema-instance\" xsi:type=\"CanonicalUser\">\
             <ID>{grantee}</ID></Grantee><Permission>FULL_CONTROL</Permission></Grant>\
             </AccessControlList></AccessControlPolicy>"
        )
    } else {
        String::new()
    };
    (200, body)
}

/// Replaces an object, and gives the headers of each write that start with one of `names`.
async fn replace(server: &Server, names: &[&str]) -> Result<Vec<String>, Fault> {
    let bucket = bucket(server).await;
    let old = bucket.object("file", "url").await?.unwrap();
    bucket.put("file", "url", b"new", ("file", &old), old.version.as_deref()).await?;
    let headers = |request: &String| {
        request.lines().filter(|line| names.iter().any(|name| line.starts_with(name))).collect::<String>()
    };
    Ok(server.requests("PUT /").iter().map(headers).collect())
}

const ACL: &[&str] = &["x-amz-acl", "x-amz-grant"];

#[tokio::test]
async fn a_single_grant_is_kept_and_a_private_object_in_our_own_bucket_needs_no_acl() {
    let shared = Server::start(|request| ordinary(request, "other"));
    assert_eq!(replace(&shared, ACL).await.unwrap(), [r#"x-amz-grant-full-control: id="other""#]);
    let private = Server::start(|request| ordinary(request, "owner"));
    assert_eq!(replace(&private, ACL).await.unwrap(), [""]);
}

#[tokio::test]
async fn the_bucket_s_owner_keeps_access_unless_it_is_known_to_be_our_account() {
    for (trigger, status) in [("x-amz-expected-bucket-owner: 111", 403), ("GetCallerIdentity", 500)] {
        let server = Server::start(move |request| match request.contains(trigger) {
            true => error(status, ""),
            false => ordinary(request, "owner"),
        });
        assert_eq!(
            replace(&server, ACL).await.unwrap(),
            ["x-amz-acl: bucket-owner-full-control"],
            "{trigger}"
        );
    }
}

#[tokio::test]
async fn a_denied_acl_is_left_out_only_if_it_was_a_guess() {
    let denying_acls = |trigger: &'static str, status| {
        Server::start(move |request| match request {
            _ if request.contains("x-amz-acl:") => error(403, "AccessDenied"),
            _ if request.contains(trigger) => error(status, ""),
            _ => ordinary(request, "owner"),
        })
    };
    let without_sts = denying_acls("GetCallerIdentity", 500);
    assert_eq!(replace(&without_sts, ACL).await.unwrap(), ["x-amz-acl: bucket-owner-full-control", ""]);
    let in_another_account = denying_acls("x-amz-expected-bucket-owner: 111", 403);
    assert_eq!(replace(&in_another_account, ACL).await.unwrap_err().kind, FaultKind::Denied);
    assert_eq!(in_another_account.requests("PUT /").len(), 1);
}

#[tokio::test]
async fn the_account_is_asked_for_once() {
    let server = Server::start(|request| ordinary(request, "owner"));
    let bucket = bucket(&server).await;
    for _ in 0..2 {
        assert!(bucket.unreadable_acl("file", "url").await.unwrap().is_none());
    }
    assert_eq!(server.requests("GetCallerIdentity").len(), 1);
}

#[tokio::test]
async fn an_expired_token_is_not_taken_for_a_store_without_acls() {
    let server = Server::start(|request| match request.contains("?acl") {
        true => error(400, "ExpiredToken"),
        false => ordinary(request, "owner"),
    });
    assert_eq!(replace(&server, ACL).await.unwrap_err().kind, FaultKind::Credentials);
}

#[tokio::test]
async fn a_store_that_wants_a_bare_etag_still_gets_a_conditional_write() {
    let server = Server::start(|request| match request.contains("if-match: \"") {
        true => error(412, "PreconditionFailed"),
        false => ordinary(request, "owner"),
    });
    assert_eq!(replace(&server, &["if-match"]).await.unwrap(), ["if-match: \"tag\"", "if-match: tag"]);
}

#[tokio::test]
async fn a_throttled_write_is_repeated_and_a_failed_one_is_not() {
    let failing_twice = |status, code: &'static str| {
        let writes = AtomicUsize::new(0);
        Server::start(move |request| {
            match request.starts_with("PUT") && writes.fetch_add(1, Ordering::SeqCst) < 2 {
                true => error(status, code),
                false => ordinary(request, "owner"),
            }
        })
    };
    assert_eq!(replace(&failing_twice(503, "SlowDown"), &[]).await.unwrap().len(), 3);
    assert_eq!(
        replace(&failing_twice(500, "InternalError"), &[]).await.unwrap_err().kind,
        FaultKind::Transient
    );
}

#[tokio::test]
async fn a_denied_key_is_absent_only_if_a_listing_shows_so() {
    let server = Server::start(|request| {
        let page = |body: &str| (200, format!("<ListBucketResult>{body}</ListBucketResult>"));
        let holding = |key| page(&format!("<Contents><Key>{key}</Key><Size>1</Size></Contents>"));
        match request {
            _ if request.contains("continuation-token=more") => holding("late"),
            _ if request.contains("prefix=late") => {
                page("<NextContinuationToken>more</NextContinuationToken>")
            }
            _ if request.contains("prefix=absent") => holding("absent.bak"),
            _ if request.contains("prefix=secret") => holding("secret"),
            _ => error(403, "AccessDenied"),
        }
    });
    let bucket = bucket(&server).await;
    assert!(bucket.object("absent", "url").await.unwrap().is_none());
    for key in ["secret", "late", "unlisted"] {
        let fault = bucket.object(key, "url").await.err().unwrap();
        assert_eq!((fault.kind, &*fault.step), (FaultKind::Denied, "read url (s3:GetObject)"), "{key}");
    }
}
