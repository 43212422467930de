//! A request to a service, and its response.

use http::{HeaderMap, Method, StatusCode};
use kops_model::{Fault, FaultKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A name as one segment of a path.
pub fn segment(name: &str) -> String {
    utf8_percent_encode(name, RESERVED).to_string()
}

/// A call, without the host and the credentials.
#[derive(Clone)]
pub struct Request {
    pub(super) method: Method,
    /// With its query.
    pub(super) path: String,
    pub(super) headers: Vec<(&'static str, String)>,
    pub(super) body: Vec<u8>,
    step: String,
}

impl Request {
    /// `step` follows "could not" in a fault, and ends with the operation or the right in brackets. `path`
    /// is below the service's URL, and already encoded.
    pub fn new(method: Method, step: impl Into<String>, path: impl Into<String>) -> Self {
        Self { method, path: path.into(), headers: Vec::new(), body: Vec::new(), step: step.into() }
    }

    /// A `GET`.
    pub fn get(step: impl Into<String>, path: impl Into<String>) -> Self {
        Self::new(Method::GET, step, path)
    }

    /// A `POST`.
    pub fn post(step: impl Into<String>, path: impl Into<String>) -> Self {
        Self::new(Method::POST, step, path)
    }

    /// Adds a query parameter.
    pub fn query(mut self, name: &str, value: &str) -> Self {
        let separator = if self.path.contains('?') { '&' } else { '?' };
        self.path = format!("{}{separator}{name}={}", self.path, segment(value));
        self
    }

    /// Adds a header.
    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// Sets the body and its media type.
    pub fn body(self, media_type: &str, body: Vec<u8>) -> Self {
        Self { body, ..self }.header("content-type", media_type)
    }

    pub(crate) fn json(self, body: &Value) -> Self {
        self.body("application/json", body.to_string().into_bytes())
    }

    pub(super) fn step(&self) -> &str {
        &self.step
    }

    pub(super) fn operation(&self) -> &str {
        self.step.rsplit_once('(').map_or(&self.step, |(_, operation)| operation.trim_end_matches(')'))
    }

    /// A fault of this call.
    pub fn fault(&self, kind: FaultKind, cause: impl Into<String>) -> Fault {
        Fault::new(kind, &self.step, cause)
    }
}

/// A whole response.
pub struct Response {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) body: Vec<u8>,
    pub(super) step: String,
}

impl Response {
    /// A header's value, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Whether it has no body.
    pub fn is_empty(&self) -> bool {
        self.body.is_empty()
    }

    /// The body.
    pub fn into_bytes(self) -> Vec<u8> {
        self.body
    }

    /// The body, parsed.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        serde_json::from_slice(&self.body).map_err(|error| self.unexpected(&error))
    }

    pub(crate) fn unexpected(&self, error: &dyn std::fmt::Display) -> Fault {
        Fault::new(FaultKind::Rejected, &self.step, format!("the answer is not what this API gives: {error}"))
    }
}
