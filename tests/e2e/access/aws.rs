//! Which keys, regions and endpoints the calls to AWS get.

use std::{collections::BTreeSet, process::Command};

use kops_lab::aws::Call;
use serde_json::json;

use super::{
    Environment,
    account::{Account, BUCKET, CLUSTER, KEY, REGION, empty_aws},
};
use crate::plugin::Launch;

/// Each service that answered, with the key that signed for it.
fn signers(calls: &[Call]) -> Vec<String> {
    let answered = calls.iter().filter(|call| call.status == 200);
    let pairs: BTreeSet<_> = answered.map(|call| format!("{} {}", call.service, call.access_key)).collect();
    pairs.into_iter().map(|pair| pair.trim().to_owned()).collect()
}

#[test]
fn a_bucket_in_another_region_is_read_without_the_right_to_ask_where_it_is() {
    let account = Account::new();
    account.aws.with(|world| {
        world.create_bucket(BUCKET, "ap-south-1");
        world.faults.denied.insert("s3:GetBucketLocation".into());
    });
    assert_eq!(account.preview("").with("AWS_REGION", "us-west-2").run().exits(0).json()["cluster"], CLUSTER);
    for call in account.take_calls().iter().filter(|call| call.status == 200) {
        assert_eq!(call.region, if call.service == "s3" { "ap-south-1" } else { REGION }, "{call:?}");
    }
}

#[test]
fn a_store_at_its_own_endpoint_and_aws_each_get_only_their_requests_and_keys() {
    let (account, store) = (Account::new(), empty_aws());
    let buckets = account.aws.with(|world| std::mem::take(&mut world.buckets));
    store.with(|world| world.buckets = buckets);
    let command = account.preview("").with("S3_ENDPOINT", store.url()).with("S3_REGION", REGION);
    command.with("S3_ACCESS_KEY_ID", "LOCAL").with("S3_SECRET_ACCESS_KEY", "dummy").run().exits(0);
    let (to_store, to_aws) = (store.with(|world| world.calls.clone()), account.take_calls());
    assert!(to_store.iter().chain(&to_aws).all(|call| call.status == 200));
    assert_eq!(signers(&to_store), ["s3 LOCAL"]);
    assert_eq!(signers(&to_aws), [format!("autoscaling {KEY}"), format!("ec2 {KEY}")]);
}

#[test]
fn the_role_of_kops_aws_role_arn_serves_the_cloud_and_not_the_store() {
    let account = Account::new();
    account.preview("").with("KOPS_AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/kops").run().exits(0);
    let expected = ["autoscaling ASIAROLE1", "ec2 ASIAROLE1", &format!("s3 {KEY}"), &format!("sts {KEY}")];
    assert_eq!(signers(&account.take_calls()), expected);
}

/// A preview by a user who has logged in to an `sso-session`.
fn logged_in(account: &Account) -> Command {
    let profile = format!(
        "[default]\nsso_session = work\nsso_account_id = 123456789012\nsso_role_name = Admin\n\n\
         [sso-session work]\nsso_region = {REGION}\nsso_start_url = {}/start\n",
        account.aws.url()
    );
    account.write(".aws/config", &profile);
    // The file is named by the SHA-1 of the session's name.
    let token = json!({"accessToken": "token", "expiresAt": "2100-01-01T00:00:00Z"});
    account.write(".aws/sso/cache/e274eeff768c6396088ec6eb091f4bf4d47ab1e0.json", &token.to_string());
    account.aws.with(|world| world.sso_tokens.insert("token".into()));
    account.preview("").without("AWS_ACCESS_KEY_ID").without("AWS_SECRET_ACCESS_KEY")
}

#[test]
fn an_sso_session_with_a_cached_token_needs_no_other_setting() {
    let account = Account::new();
    logged_in(&account).run().exits(0);
    assert_eq!(
        signers(&account.take_calls()),
        ["autoscaling ASIASSO1", "ec2 ASIASSO1", "s3 ASIASSO1", "sso"]
    );
}

/// Lets `key` expire once the store has been read.
fn expire_midway(account: &Account, key: &'static str) {
    account.aws.before_call(Box::new(move |call, world| {
        if matches!(call.service.as_str(), "ec2" | "autoscaling") {
            world.faults.expired_keys.insert(key.into());
        }
    }));
}

#[test]
fn credentials_that_expire_midway_are_renewed_where_their_source_allows() {
    let account = Account::new();
    expire_midway(&account, "ASIASSO1");
    logged_in(&account).run().exits(0);
    assert_eq!(
        signers(&account.take_calls()),
        ["autoscaling ASIASSO2", "ec2 ASIASSO2", "s3 ASIASSO1", "s3 ASIASSO2", "sso"]
    );
}

#[test]
fn credentials_that_expire_midway_and_cannot_be_renewed_are_called_expired() {
    let account = Account::new();
    expire_midway(&account, KEY);
    account.preview("").run().exits(2).says("the credentials have expired, so log in again");
}
