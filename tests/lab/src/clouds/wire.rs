//! Requests and replies, and the log of both.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::Object;

/// One request, with its answer.
#[derive(Clone, Debug)]
pub struct Call {
    /// Such as `GET`.
    pub method: String,
    /// As it was sent, with its query.
    pub path: String,
    /// The body, or `Null` if it is not JSON.
    pub request: Value,
    /// The status of the answer.
    pub status: u16,
    /// The answer, or `Null` if it is not JSON.
    pub reply: Value,
    /// When it came.
    pub at: Instant,
}

impl Call {
    /// Whether `METHOD path` holds `text`.
    pub fn is(&self, text: &str) -> bool {
        format!("{} {}", self.method, self.path).contains(text)
    }
}

pub(super) struct Request {
    pub head: http::request::Parts,
    pub body: Bytes,
    pub json: Value,
    segments: Vec<String>,
    query: BTreeMap<String, String>,
}

impl Request {
    pub fn new(head: http::request::Parts, body: Bytes) -> Self {
        let segments = head.uri.path().split('/').filter(|segment| !segment.is_empty());
        Self {
            segments: segments
                .map(|segment| percent_decode_str(segment).decode_utf8_lossy().into())
                .collect(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
            json: serde_json::from_slice(&body).unwrap_or_default(),
            head,
            body,
        }
    }

    pub fn method(&self) -> &str {
        self.head.method.as_str()
    }

    pub fn segments(&self) -> Vec<&str> {
        self.segments.iter().map(String::as_str).collect()
    }

    /// Empty if it is absent.
    pub fn param(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn log(&self, reply: &Reply) -> Call {
        Call {
            method: self.method().into(),
            path: self.head.uri.to_string(),
            request: self.json.clone(),
            status: reply.status,
            reply: serde_json::from_slice(&reply.body).unwrap_or_default(),
            at: Instant::now(),
        }
    }
}

pub(super) struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn bytes(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
    }

    pub fn json(status: u16, body: Value) -> Self {
        Self::bytes(status, body.to_string()).with("content-type", "application/json")
    }

    pub fn ok(body: Value) -> Self {
        Self::json(200, body)
    }

    /// An object's content, or the part of it that `request` asks for.
    pub fn content(request: &Request, content: &[u8]) -> Self {
        let range = request.header("range").strip_prefix("bytes=").and_then(|range| range.split_once('-'));
        let range = range.and_then(|(first, last)| content.get(first.parse().ok()?..=last.parse().ok()?));
        range.map_or_else(|| Self::bytes(200, content), |part| Self::bytes(206, part))
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

/// The page of `items` that follows the one whose `key` is `after`, and the last key on it if more follow.
pub(super) fn page_after(
    mut items: Vec<Value>,
    key: &str,
    after: &str,
    size: usize,
) -> (Vec<Value>, Option<String>) {
    items.sort_by(|a, b| a[key].text().cmp(b[key].text()));
    items.retain(|item| item[key].text() > after);
    let next = (items.len() > size).then(|| items[size - 1][key].text().to_owned());
    items.truncate(size);
    (items, next)
}
