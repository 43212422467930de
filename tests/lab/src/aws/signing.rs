//! Checks Signature Version 4 as AWS does: the secret, the session token, the body and the time.

use std::time::SystemTime;

use jiff::{SignedDuration, Timestamp};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use ring::{digest, hmac};

use super::wire::{Failure, Request};
use super::{Call, World};

/// The secret and the session token of every key that STS and SSO issue.
pub const ISSUED_SECRET: &str = "lab-secret";
pub const ISSUED_TOKEN: &str = "lab-session";
const ISSUED_KEYS: [&str; 3] = ["ASIAROLE", "ASIASSO", "ASIAWEB"];
/// What a key that is not in `World::secrets` may be signed with.
const USUAL_SECRETS: [&str; 2] = ["lab", "dummy"];

const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub fn check(world: &World, call: &Call, request: &Request) -> Result<(), Failure> {
    if call.service == "sso" || call.action == "AssumeRoleWithWebIdentity" {
        return Ok(());
    }
    let Some(authorization) = request.header("authorization") else { return Err(unsigned(call)) };
    let signed = Signed::read(authorization, request).ok_or_else(|| mismatch(call))?;
    let is_issued = ISSUED_KEYS.iter().any(|prefix| call.access_key.starts_with(prefix));
    let secrets = match world.secrets.get(&call.access_key) {
        Some(secret) => vec![secret.as_str()],
        None if is_issued && request.header("x-amz-security-token") != Some(ISSUED_TOKEN) => {
            return Err(unknown_key(call));
        }
        None if is_issued => vec![ISSUED_SECRET],
        None => USUAL_SECRETS.to_vec(),
    };
    let is_for_this_service = signed.scope.split('/').nth(2) == Some(&call.service);
    if !is_for_this_service || !secrets.iter().any(|secret| signed.was_made_with(secret)) {
        return Err(mismatch(call));
    }
    if payload_hash(request).len() == 64 && payload_hash(request) != sha256(&request.body) {
        let message = "The provided 'x-amz-content-sha256' header does not match what was computed.";
        return Err(Failure::new(400, "XAmzContentSHA256Mismatch", message));
    }
    check_time(call, signed.at, world.aws_time(SystemTime::now()))
}

/// What a request claims, and the text that it should have signed.
struct Signed<'a> {
    /// `DATE/REGION/SERVICE/aws4_request`
    scope: &'a str,
    signature: &'a str,
    at: Timestamp,
    text: String,
}

impl<'a> Signed<'a> {
    fn read(authorization: &'a str, request: &Request) -> Option<Self> {
        let fields = authorization.strip_prefix("AWS4-HMAC-SHA256 ")?.split(',');
        let field = |name: &str| fields.clone().find_map(|field| field.trim().strip_prefix(name));
        let (_, scope) = field("Credential=")?.split_once('/')?;
        let time = request.header("x-amz-date")?;
        let at = jiff::civil::DateTime::strptime(TIME_FORMAT, time).ok()?;
        let canonical = canonical_request(request, field("SignedHeaders=")?)?;
        Some(Self {
            scope,
            signature: field("Signature=")?,
            at: jiff::tz::Offset::UTC.to_timestamp(at).ok()?,
            text: format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(canonical.as_bytes())),
        })
    }

    fn was_made_with(&self, secret: &str) -> bool {
        let sign = |key: Vec<u8>, text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
        };
        let key = self.scope.split('/').fold(format!("AWS4{secret}").into_bytes(), sign);
        hex(&sign(key, &self.text)) == self.signature
    }
}

/// `None` if the host is not signed, or if a signed header was not sent.
fn canonical_request(request: &Request, signed_headers: &str) -> Option<String> {
    signed_headers.split(';').find(|name| *name == "host")?;
    let encode =
        |text| utf8_percent_encode(&percent_decode_str(text).decode_utf8_lossy(), ESCAPED).to_string();
    // Only S3 has paths, and S3 encodes them once.
    let path: Vec<_> = request.head.uri.path().split('/').map(encode).collect();
    let mut query: Vec<_> = (request.head.uri.query().unwrap_or_default().split_terminator('&'))
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(name, value)| (encode(name), encode(value)))
        .collect();
    query.sort();
    let query: Vec<_> = query.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let mut headers = String::new();
    for name in signed_headers.split(';') {
        let words: Vec<_> = request.header(name)?.split_whitespace().collect();
        headers += &format!("{name}:{}\n", words.join(" "));
    }
    let (method, payload) = (&request.head.method, payload_hash(request));
    Some(format!("{method}\n{}\n{}\n{headers}\n{signed_headers}\n{payload}", path.join("/"), query.join("&")))
}

/// S3 is told the hash, or a word such as `UNSIGNED-PAYLOAD`. The other services work it out.
fn payload_hash(request: &Request) -> String {
    request.header("x-amz-content-sha256").map_or_else(|| sha256(&request.body), String::from)
}

fn check_time(call: &Call, signed: Timestamp, now: Timestamp) -> Result<(), Failure> {
    let minutes = if matches!(call.service.as_str(), "s3" | "sts") { 15 } else { 5 };
    let (limit, skew) = (SignedDuration::from_mins(minutes), now.duration_since(signed).abs());
    if skew <= limit {
        return Ok(());
    }
    Err(match call.service.as_str() {
        "s3" => {
            let message = "The difference between the request time and the current time is too large.";
            Failure::new(403, "RequestTimeTooSkewed", message)
        }
        // EC2 gives the same error for a moderate clock skew as for a wrong secret.
        "ec2" if skew <= SignedDuration::from_mins(15) => mismatch(call),
        "ec2" => Failure::new(400, "RequestExpired", "Request has expired."),
        _ => {
            let (verdict, side, bound, sign) = if signed < now {
                ("expired", "now earlier", now - limit, '-')
            } else {
                ("not yet current", "still later", now + limit, '+')
            };
            let [signed, bound, now] = [signed, bound, now].map(|time| time.strftime(TIME_FORMAT));
            let message =
                format!("Signature {verdict}: {signed} is {side} than {bound} ({now} {sign} {minutes} min.)");
            Failure::new(403, "SignatureDoesNotMatch", message)
        }
    })
}

fn mismatch(call: &Call) -> Failure {
    if call.service == "ec2" {
        return Failure::new(
            401,
            "AuthFailure",
            "AWS was not able to validate the provided access credentials",
        );
    }
    let message = "The request signature we calculated does not match the signature you provided.";
    Failure::new(403, "SignatureDoesNotMatch", message)
}

fn unknown_key(call: &Call) -> Failure {
    match call.service.as_str() {
        "ec2" => mismatch(call),
        "s3" => {
            let message = "The AWS Access Key Id you provided does not exist in our records.";
            Failure::new(403, "InvalidAccessKeyId", message)
        }
        _ => Failure::new(
            403,
            "InvalidClientTokenId",
            "The security token included in the request is invalid.",
        ),
    }
}

fn unsigned(call: &Call) -> Failure {
    match call.service.as_str() {
        "ec2" => {
            Failure::new(400, "MissingParameter", "The request must contain the parameter AWSAccessKeyId")
        }
        "s3" => Failure::new(403, "AccessDenied", "Access Denied"),
        _ => Failure::new(403, "MissingAuthenticationToken", "Request is missing Authentication Token"),
    }
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
