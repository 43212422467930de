//! The plugins choose the same AWS credentials as kOps, and sign with AWS' time.

use std::{collections::BTreeSet, process::Command};

use super::{Environment, account::Account};
use crate::plugin::Launch;

const ROLE: &str = "arn:aws:iam::123456789012:role/job";

/// A preview by a user with no keys in the environment, and the profiles `default` and `staging`.
fn with_profiles(account: &Account) -> Command {
    let keys = |name, key| format!("[{name}]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n");
    account.write(".aws/credentials", &(keys("default", "AKIADEFAULT") + &keys("staging", "AKIASTAGING")));
    account.preview("-v 1").without("AWS_ACCESS_KEY_ID").without("AWS_SECRET_ACCESS_KEY")
}

fn with_web_identity(account: &Account) -> Command {
    let token = account.write("token", "token\n");
    with_profiles(account).with("AWS_WEB_IDENTITY_TOKEN_FILE", token).with("AWS_ROLE_ARN", ROLE)
}

/// Runs `command`, which must name `source` and sign with no other key than `key`.
#[track_caller]
fn assert_signs_as(account: &Account, command: Command, key: &str, source: &str) {
    command.run().exits(0).says(&format!("AWS credentials: {source}"));
    let keys: BTreeSet<_> = account.take_calls().into_iter().map(|call| call.access_key).collect();
    assert_eq!(Vec::from_iter(keys.iter().filter(|key| !key.is_empty())), [key]);
}

#[test]
fn the_profile_is_that_of_aws_profile_or_else_aws_default_profile() {
    let account = Account::new();
    let staging = || with_profiles(&account).with("AWS_DEFAULT_PROFILE", "staging");
    assert_signs_as(&account, staging(), "AKIASTAGING", "the profile \"staging\"");
    assert_signs_as(&account, staging().with("AWS_PROFILE", ""), "AKIASTAGING", "the profile \"staging\"");
    assert_signs_as(
        &account,
        staging().with("AWS_PROFILE", "default"),
        "AKIADEFAULT",
        "the profile \"default\"",
    );
    staging().with("AWS_PROFILE", "stagin").run().exits(2).says("\"stagin\", which does not exist");
    staging().with("AWS_DEFAULT_PROFILE", "stagin").run().exits(2).says("no AWS credentials found");
    assert_eq!(account.take_calls().len(), 0);
}

#[test]
fn keys_in_the_environment_come_before_a_web_identity_and_that_before_any_profile() {
    let account = Account::new();
    let web = || with_web_identity(&account).with("AWS_PROFILE", "staging");
    assert_signs_as(&account, web(), "ASIAWEB1", &format!("the role {ROLE}, by web identity"));
    let old_names = web().with("AWS_ACCESS_KEY", "AKIAOLD").with("AWS_SECRET_KEY", "dummy");
    assert_signs_as(&account, old_names, "AKIAOLD", "the keys in the environment");
    web().without("AWS_ROLE_ARN").run().exits(2).says("AWS_ROLE_ARN is not");
}

#[test]
fn a_profile_s_own_keys_come_before_its_process_and_its_role_before_its_keys() {
    let account = Account::new();
    let role = format!("[profile staging]\nrole_arn = {ROLE}\nsource_profile = default\n");
    account.write(".aws/config", &format!("[default]\ncredential_process = false\n{role}"));
    assert_signs_as(&account, with_profiles(&account), "AKIADEFAULT", "the profile \"default\"");
    with_profiles(&account).with("AWS_DEFAULT_PROFILE", "staging").run().exits(0);
    assert!(account.take_calls().iter().all(|call| call.service == "sts" || call.access_key == "ASIAROLE1"));
}

#[test]
fn the_chosen_profile_s_ca_bundle_counts_unless_the_variable_names_another() {
    let account = Account::new();
    let (ours, other) = (account.write("ours.pem", ""), account.write("other.pem", ""));
    account.write(".aws/config", &format!("[profile staging]\nca_bundle = {}\n", ours.display()));
    with_profiles(&account).run().exits(0);
    let staging = || with_profiles(&account).with("AWS_DEFAULT_PROFILE", "staging");
    staging().run().exits(2).says(&format!("the profile \"staging\"'s ca_bundle {}", ours.display()));
    staging()
        .with("AWS_CA_BUNDLE", &other)
        .run()
        .exits(2)
        .says(&format!("AWS_CA_BUNDLE {}", other.display()));
}

#[test]
fn a_wrong_clock_is_corrected_for_every_service() {
    // Seven minutes is too much for EC2 and Auto Scaling. Two hours is too much for S3 and STS as well, and
    // makes a role's new keys look expired.
    for seconds in [420, -420, 7200, -7200] {
        let account = Account::new();
        account.aws.with(|world| world.clock_ahead_seconds = seconds);
        account.preview("-v 1").run().exits(0).says("signing with AWS' time");
        account.preview("").with("KOPS_AWS_ROLE_ARN", ROLE).run().exits(0);
    }
}
