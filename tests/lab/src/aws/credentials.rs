//! STS and SSO, which issue keys that a test can recognise in later calls.

use std::time::SystemTime;

use super::signing::{ISSUED_SECRET, ISSUED_TOKEN};
use super::wire::{Answer, Failure, Reply, Request, Xml};
use super::world::ACCOUNT;
use super::{Call, World};

pub fn sts(world: &World, call: &Call) -> Answer {
    let prefix = match call.action.as_str() {
        "AssumeRole" => "ASIAROLE",
        "AssumeRoleWithWebIdentity" => "ASIAWEB",
        _ => return Err(Failure::invalid_action(call)),
    };
    let role = call.param("RoleArn").rsplit('/').next().unwrap_or_default();
    let session = call.param("RoleSessionName");
    let mut xml = Xml::default();
    xml.node("Credentials", |x| {
        x.text("AccessKeyId", next_key(world, call, prefix))
            .text("SecretAccessKey", ISSUED_SECRET)
            .text("SessionToken", ISSUED_TOKEN)
            .text("Expiration", world.timestamp(SystemTime::now() + world.credential_lifetime));
    });
    xml.node("AssumedRoleUser", |x| {
        x.text("AssumedRoleId", format_args!("AROALAB:{session}"))
            .text("Arn", format_args!("arn:aws:sts::{ACCOUNT}:assumed-role/{role}/{session}"));
    });
    Ok(Reply::query(call, &xml))
}

pub fn sso(world: &World, call: &Call, request: &Request) -> Answer {
    if !request.header("x-amz-sso_bearer_token").is_some_and(|token| world.sso_tokens.contains(token)) {
        return Err(Failure::new(401, "UnauthorizedException", "Session token not found or invalid"));
    }
    let expiry = world.aws_time(SystemTime::now() + world.credential_lifetime);
    let body = serde_json::json!({ "roleCredentials": {
        "accessKeyId": next_key(world, call, "ASIASSO"),
        "secretAccessKey": ISSUED_SECRET,
        "sessionToken": ISSUED_TOKEN,
        "expiration": expiry.as_second() * 1000,
    }});
    Ok(Reply::new(200, "application/json", body.to_string()))
}

fn next_key(world: &World, call: &Call, prefix: &str) -> String {
    let issued = world.calls.iter().filter(|past| past.action == call.action && past.status == 200).count();
    format!("{prefix}{}", issued + 1)
}
