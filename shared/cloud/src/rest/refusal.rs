//! Turns an error response into a fault.

use http::StatusCode;
use kops_model::{Fault, FaultKind};
use serde_json::Value;

use super::Response;

/// The rest of a longer message is left out.
const MAX_MESSAGE_LENGTH: usize = 600;

pub(super) struct Refusal {
    pub(super) fault: Fault,
    pub(super) is_throttling: bool,
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self { fault, is_throttling: false }
    }
}

pub(crate) fn require_success(response: Response) -> Result<Response, Fault> {
    check(response).map_err(|refusal| refusal.fault)
}

pub(super) fn check(response: Response) -> Result<Response, Refusal> {
    if response.status.is_success() {
        return Ok(response);
    }
    let body: Value = response.json().unwrap_or_default();
    // Google gives a reason and Hetzner a code. OpenStack has only the status.
    let code = body["error"]["errors"][0]["reason"].as_str().or(body["error"]["code"].as_str());
    let (kind, is_throttling) = classify(response.status, code.unwrap_or_default());
    let status = response.status.as_u16();
    let label = code.map_or(format!("HTTP {status}"), |code| format!("HTTP {status}, {code}"));
    let message = message(&body).or(response.status.canonical_reason()).unwrap_or("it was refused");
    let message: String = message.trim().trim_end_matches('.').chars().take(MAX_MESSAGE_LENGTH).collect();
    Err(Refusal { fault: Fault::new(kind, response.step, format!("{message} ({label})")), is_throttling })
}

/// Octavia has a `faultstring`. All others have one object with a `message`, under a key of their choice.
fn message(body: &Value) -> Option<&str> {
    body["faultstring"].as_str().or_else(|| body.as_object()?.values().find_map(|it| it["message"].as_str()))
}

/// The kind of the fault, and whether it is throttling.
fn classify(status: StatusCode, code: &str) -> (FaultKind, bool) {
    let kind = match (status.as_u16(), code) {
        // Google throttles with 403, and Swift with 498.
        (429 | 498, _) | (_, "rateLimitExceeded" | "userRateLimitExceeded") => {
            return (FaultKind::Transient, true);
        }
        (408 | 500.., _) | (_, "resourceNotReady") => FaultKind::Transient,
        (_, "protected" | "quotaExceeded") => FaultKind::Rejected,
        (401, _) => FaultKind::Credentials,
        (403, _) => FaultKind::Denied,
        (404, _) => FaultKind::NotFound,
        (409 | 412 | 423, _) => FaultKind::Conflict,
        _ => FaultKind::Rejected,
    };
    (kind, false)
}
