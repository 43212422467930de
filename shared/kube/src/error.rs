//! Classifies error responses and transport errors into the kinds of [`Fault`].

use std::{error::Error, io};

use kops_model::{Fault, FaultKind};
use rustls::AlertDescription;
use serde::Deserialize;

/// A failed request: the fault to report, and the server's response if there was one.
#[derive(Debug)]
pub struct RequestError {
    pub(crate) fault: Fault,
    pub(crate) response: Option<Box<ErrorResponse>>,
}

/// A response whose status is not 2xx, or the `ERROR` event of a watch.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ErrorResponse {
    /// `Status` if the body is a Kubernetes Status object.
    kind: String,
    pub code: u16,
    /// The message of the Status object, or else the whole body.
    pub message: String,
    details: Details,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Details {
    causes: Vec<Cause>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
    message: String,
}

impl ErrorResponse {
    pub fn new(code: u16, body: &[u8]) -> Self {
        let status = serde_json::from_slice(body).ok().filter(|status: &Self| status.kind == "Status");
        let plain = || Self { message: String::from_utf8_lossy(body).into_owned(), ..Self::default() };
        Self { code, ..status.unwrap_or_else(plain) }
    }

    /// Whether the API server's authorizer, such as RBAC, denied the request. Admission also answers 403.
    pub fn is_from_authorizer(&self) -> bool {
        self.code == 403 && self.message.contains("forbidden: User \"") && self.message.contains("\" cannot ")
    }

    /// Whether the API server took us for the anonymous user.
    pub fn is_for_anonymous(&self) -> bool {
        self.message.contains("User \"system:anonymous\"")
    }

    /// Whether the response came from the API server, not from a proxy in front of it or a pod behind it.
    pub fn is_from_api_server(&self) -> bool {
        self.kind == "Status"
    }

    /// The message of the entry in `details.causes` that has this reason.
    pub fn cause(&self, reason: &str) -> Option<&str> {
        self.details.causes.iter().find(|cause| cause.reason == reason).map(|cause| cause.message.as_str())
    }
}

impl RequestError {
    pub(crate) fn from_response(step: &str, response: ErrorResponse) -> Self {
        let kind = match response.code {
            401 => FaultKind::Credentials,
            403 => FaultKind::Denied,
            404 => FaultKind::NotFound,
            409 => FaultKind::Conflict,
            408 | 429 | 500.. => FaultKind::Transient,
            _ => FaultKind::Rejected,
        };
        let mut cause = format!("{} (HTTP {})", one_line(&response.message), response.code);
        // etcd's error reaches us only as text. The match adds advice, and leaves the kind of fault as it is.
        if response.message.contains("database space exceeded") {
            cause += "; etcd is full (alarm NOSPACE); see `kubectl kops-etcd-manager defrag`";
        }
        Self { fault: Fault::new(kind, step, cause.trim_start()), response: Some(response.into()) }
    }

    /// The connection failed before the whole response had arrived.
    pub(crate) fn from_transport(step: &str, error: &(dyn Error + 'static)) -> Self {
        let root = root_cause(error);
        // rustls reports a TLS connection that ends abruptly only as text. The match changes the
        // wording, not the kind of fault.
        if root.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::UnexpectedEof)
            || root.to_string().contains("close_notify")
        {
            return Fault::new(FaultKind::Transient, step, "the server closed the connection").into();
        }
        if root.is::<tokio::time::error::Elapsed>() {
            let cause = "no answer to our attempt to connect; check the network, VPN and proxy";
            return Fault::new(FaultKind::Transient, step, cause).into();
        }
        let (kind, context) = match root.downcast_ref() {
            Some(rustls::Error::AlertReceived(
                AlertDescription::CertificateExpired
                | AlertDescription::BadCertificate
                | AlertDescription::CertificateRequired
                | AlertDescription::UnknownCA,
            )) => (FaultKind::Credentials, "the server refused our certificate: "),
            Some(rustls::Error::InvalidCertificate(_)) => {
                (FaultKind::Rejected, "the server's certificate is not trusted: ")
            }
            Some(rustls::Error::InvalidMessage(_)) => {
                (FaultKind::Rejected, "the server does not speak TLS: ")
            }
            _ => (FaultKind::Transient, ""),
        };
        Fault::new(kind, step, one_line(&format!("{context}{root}"))).into()
    }

    /// The status was 2xx, but the body is not what Kubernetes sends.
    pub(crate) fn malformed(step: &str, cause: impl std::fmt::Display) -> Self {
        Fault::new(FaultKind::Rejected, step, one_line(&format!("unexpected answer: {cause}"))).into()
    }

    pub(crate) fn into_transient(mut self) -> Self {
        self.fault.kind = FaultKind::Transient;
        self
    }

    /// The HTTP status. `None` if the request failed without an error response.
    pub fn status(&self) -> Option<u16> {
        self.response.as_ref().map(|response| response.code)
    }
}

impl From<Fault> for RequestError {
    fn from(fault: Fault) -> Self {
        Self { fault, response: None }
    }
}

impl From<RequestError> for Fault {
    fn from(error: RequestError) -> Self {
        error.fault
    }
}

/// The innermost error. An I/O error leaves the error that it wraps out of its chain of sources.
pub(crate) fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    let chain = std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    });
    chain.last().unwrap_or(error)
}

/// `text` on one line of bounded length, without control characters.
pub fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(" ").chars().take(500).collect()
}

/// Turns a 404 into `None`, whoever sent it.
pub fn none_if_404<T>(result: Result<T, RequestError>) -> Result<Option<T>, Fault> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.status() == Some(404) => Ok(None),
        Err(error) => Err(error.fault),
    }
}

/// Turns a 404 into `None` only if the API server sent it. This is for kinds that every cluster serves,
/// where a 404 from a proxy does not show that the object is gone.
pub fn none_if_deleted<T>(result: Result<T, RequestError>) -> Result<Option<T>, Fault> {
    match result {
        Err(error) if !error.response.as_deref().is_some_and(ErrorResponse::is_from_api_server) => {
            Err(error.fault)
        }
        result => none_if_404(result),
    }
}

#[cfg(test)]
mod tests {
    use FaultKind::*;

    use super::*;

    #[test]
    fn statuses_are_sorted_by_what_to_do_next() {
        let kinds = [401, 403, 404, 409, 429, 503, 422, 302]
            .map(|code| RequestError::from_response("", ErrorResponse::new(code, b"")).fault.kind);
        assert_eq!(
            kinds,
            [Credentials, Denied, NotFound, Conflict, Transient, Transient, Rejected, Rejected]
        );
        let fault = RequestError::from_response("list", ErrorResponse::new(502, b"Bad\r\nGateway\n")).fault;
        assert_eq!(fault.cause, "Bad Gateway (HTTP 502)");
    }

    #[test]
    fn tls_errors_are_found_inside_io_errors() {
        let kind = |tls: rustls::Error| {
            RequestError::from_transport("", &io::Error::other(io::Error::other(tls))).fault.kind
        };
        assert_eq!(kind(rustls::CertificateError::UnknownIssuer.into()), Rejected);
        assert_eq!(kind(rustls::Error::AlertReceived(AlertDescription::CertificateExpired)), Credentials);
        assert_eq!(
            RequestError::from_transport("", &io::Error::from(io::ErrorKind::ConnectionReset)).fault.kind,
            Transient
        );
    }
}
