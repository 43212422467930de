//! One request to the API, described so that it can be sent more than once.

use std::time::Duration;

use http::{HeaderValue, Method, header};
use kube::client::Body;

const JSON: &str = "application/json";

/// The most that is held in memory of one object. It is well above what etcd stores.
pub(crate) const MAX_OBJECT_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(crate) struct Request {
    /// What the request does and where, worded to follow "could not".
    pub step: String,
    pub method: Method,
    /// The path with its query.
    pub path: String,
    /// A limit on the whole exchange. Without one, the client's idle timeout applies to each read.
    pub timeout: Option<Duration>,
    accept: &'static str,
    content_type: Option<HeaderValue>,
    body: Vec<u8>,
}

impl Request {
    pub fn get(step: String, path: String) -> Self {
        Self {
            step,
            method: Method::GET,
            path,
            timeout: None,
            accept: JSON,
            content_type: None,
            body: Vec::new(),
        }
    }

    /// Wraps what one of kube's request builders returned.
    pub fn from_http(step: String, request: http::Request<Vec<u8>>) -> Self {
        let (mut head, body) = request.into_parts();
        // The builders add a `?` even where there is no query.
        let path = head.uri.to_string().trim_end_matches('?').to_owned();
        let content_type = head.headers.remove(header::CONTENT_TYPE);
        Self { method: head.method, content_type, body, ..Self::get(step, path) }
    }

    pub fn accept(self, accept: &'static str) -> Self {
        Self { accept, ..self }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    pub fn query(mut self, name: &str, value: &str) -> Self {
        self.path.push(if self.path.contains('?') { '&' } else { '?' });
        self.path.extend([name, "="].into_iter().chain(form_urlencoded::byte_serialize(value.as_bytes())));
        self
    }

    pub fn to_http(&self) -> http::Result<http::Request<Body>> {
        let mut request = http::Request::builder()
            .method(&self.method)
            .uri(&self.path)
            .header(header::ACCEPT, self.accept)
            .header(header::USER_AGENT, concat!("kops-plugins/", env!("CARGO_PKG_VERSION")));
        if let Some(content_type) = &self.content_type {
            request = request.header(header::CONTENT_TYPE, content_type);
        }
        request.body(if self.body.is_empty() { Body::empty() } else { self.body.clone().into() })
    }
}

/// kube's request builder for the objects of kind `K` in `namespace`, or for a kind without namespaces.
pub(crate) fn builder_for<K: kube::Resource<DynamicType = ()>>(
    namespace: Option<&str>,
) -> kube::core::Request {
    kube::core::Request::new(K::url_path(&(), namespace))
}

/// What kube's request builders return.
pub(crate) type BuildResult = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

/// Serializes `object` as the body for one of kube's request builders.
pub(crate) fn json_body(object: &impl serde::Serialize) -> Result<Vec<u8>, kube::core::request::Error> {
    serde_json::to_vec(object).map_err(kube::core::request::Error::SerializeBody)
}
