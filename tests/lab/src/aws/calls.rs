//! The log of calls, and the faults that are injected before a call reaches its service.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use super::wire::{Answer, Failure, Reply, Request};
use super::{World, autoscaling, balancing, credentials, ec2, s3, signing};

/// One request, as the server saw it.
#[derive(Clone, Debug)]
pub struct Call {
    /// The IAM prefix: `ec2`, `autoscaling`, `elasticloadbalancing`, `s3`, `sts` or `sso`.
    pub service: String,
    /// The API's name for it, such as `TerminateInstances` or `ListObjectsV2`.
    pub action: String,
    /// Parameters as on the wire, such as `InstanceId.1`. S3 calls also have `Bucket`, `Key` and any `If-Match`.
    pub params: BTreeMap<String, String>,
    /// The key that signed it; empty if unsigned.
    pub access_key: String,
    /// The region it was signed for; empty if unsigned.
    pub region: String,
    /// The HTTP status of the answer.
    pub status: u16,
    /// When it was handled.
    pub at: Instant,
}

impl Call {
    /// Whether it asks for a change. A dry run does not.
    pub fn is_write(&self) -> bool {
        let reads = ["Describe", "Get", "Head", "List", "AssumeRole"];
        !self.is_dry_run() && !reads.iter().any(|verb| self.action.starts_with(verb))
    }

    /// The right that it needs, such as `ec2:TerminateInstances` or `s3:ListBucket`.
    pub fn iam_action(&self) -> String {
        let action = match self.action.as_str() {
            "HeadBucket" | "ListObjectsV2" => "ListBucket",
            "HeadObject" => "GetObject",
            other => other,
        };
        format!("{}:{action}", self.service)
    }

    /// Whether any parameter has this value, such as an instance id.
    pub fn mentions(&self, value: &str) -> bool {
        self.params.values().any(|v| v == value)
    }

    pub(super) fn is_dry_run(&self) -> bool {
        self.service == "ec2" && self.flag("DryRun")
    }
}

/// What goes wrong. By default, nothing. Throttling and random failures spare STS and SSO.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// Rights that are denied, as [`Call::iam_action`] spells them, or `service:*`. Dry runs fail too.
    pub denied: BTreeSet<String>,
    /// Throttles every n-th entry of `World::calls`.
    pub throttle_every: Option<u32>,
    /// The share of calls throttled at random, from 0 to 1. The seed is fixed.
    pub throttle_rate: f64,
    /// The share of calls that get a 500. Half of the writes among them are carried out first.
    pub fail_rate: f64,
    /// The most items on a page of any list that can be paged, whatever the caller asks for.
    pub page_size: Option<usize>,
    /// Access keys that are refused as expired.
    pub expired_keys: BTreeSet<String>,
    /// The delay before each call is handled.
    pub latency: Duration,
}

impl World {
    pub(super) fn call(&mut self, form: &str) -> (u16, String) {
        let (mut head, ()) = http::Request::new(()).into_parts();
        head.method = http::Method::POST;
        let checked = std::mem::replace(&mut self.checks_signatures, false);
        let reply = self.handle(&Request { head, body: form.to_owned().into() });
        self.checks_signatures = checked;
        (reply.status, String::from_utf8_lossy(&reply.body).into())
    }

    /// Runs hooks, applies faults, carries the call out and records it.
    pub(super) fn handle(&mut self, request: &Request) -> Reply {
        let mut call = request.call();
        for hook in self.call_hooks.clone() {
            hook(&call, self);
        }
        let mut reply = self.answer(&call, request).unwrap_or_else(|failure| failure.reply(&call));
        if let Some(bucket) = self.buckets.get(call.param("Bucket"))
            && (call.action == "HeadBucket" || reply.status == 301)
        {
            reply.headers.push(("x-amz-bucket-region", bucket.region.clone()));
        }
        reply.headers.push(("date", self.http_date(SystemTime::now())));
        if call.service == "ec2" && request.accepts_gzip() {
            reply.gzip();
        }
        call.status = reply.status;
        self.calls.push(call);
        reply
    }

    fn answer(&mut self, call: &Call, request: &Request) -> Answer {
        let service = call.service.as_str();
        if self.checks_signatures {
            signing::check(self, call, request)?;
        }
        if self.faults.expired_keys.contains(&call.access_key) {
            return Err(expired(service));
        }
        let spared = matches!(service, "sts" | "sso");
        let is_nth = |n: u32| (self.calls.len() + 1).is_multiple_of(n as usize);
        if !spared
            && (self.faults.throttle_every.is_some_and(is_nth) || self.dice.f64() < self.faults.throttle_rate)
        {
            return Err(throttled(service));
        }
        if service == "s3" {
            s3::check_region(self, call)?;
        }
        if [call.iam_action(), format!("{service}:*")].iter().any(|right| self.faults.denied.contains(right))
        {
            return Err(denied(call));
        }
        if self.failing.contains(&call.iam_action()) {
            return Err(internal(service));
        }
        if !spared && self.dice.f64() < self.faults.fail_rate {
            if call.is_write() && self.dice.bool() {
                drop(self.dispatch(call, request));
            }
            return Err(internal(service));
        }
        self.dispatch(call, request)
    }

    fn dispatch(&mut self, call: &Call, request: &Request) -> Answer {
        match call.service.as_str() {
            "autoscaling" => autoscaling::answer(self, call),
            "ec2" => ec2::answer(self, call),
            "elasticloadbalancing" => balancing::answer(self, call),
            "s3" => s3::answer(self, call, request),
            "sts" => credentials::sts(self, call),
            "sso" => credentials::sso(self, call, request),
            _ => Err(Failure::invalid_action(call)),
        }
    }
}

fn internal(service: &str) -> Failure {
    let code = if matches!(service, "ec2" | "s3") { "InternalError" } else { "InternalFailure" };
    Failure::new(500, code, "An internal error has occurred")
}

fn expired(service: &str) -> Failure {
    match service {
        "ec2" => Failure::new(400, "RequestExpired", "Request has expired."),
        "s3" => Failure::new(400, "ExpiredToken", "The provided token has expired."),
        _ => Failure::new(403, "ExpiredToken", "The security token included in the request is expired"),
    }
}

fn throttled(service: &str) -> Failure {
    match service {
        "ec2" => Failure::new(503, "RequestLimitExceeded", "Request limit exceeded."),
        "s3" => Failure::new(503, "SlowDown", "Please reduce your request rate."),
        _ => Failure::new(400, "Throttling", "Rate exceeded"),
    }
}

fn denied(call: &Call) -> Failure {
    let (account, right) = (super::world::ACCOUNT, call.iam_action());
    let why = format!("User: arn:aws:iam::{account}:user/lab is not authorized to perform: {right}");
    match call.service.as_str() {
        "ec2" => {
            let message = format!("You are not authorized to perform this operation. {why}");
            Failure::new(403, "UnauthorizedOperation", message)
        }
        "sso" => Failure::new(403, "ForbiddenException", "No access"),
        _ => Failure::new(403, "AccessDenied", why),
    }
}
