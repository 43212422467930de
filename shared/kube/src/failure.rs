//! Sorts refusals and transport errors into the kinds of [`Fault`].

use std::{error::Error, io};

use kops_model::{Fault, FaultKind};
use rustls::AlertDescription;
use serde::Deserialize;

/// A fault, with what the server said if it answered.
#[derive(Debug)]
pub struct Failure {
    pub fault: Fault,
    pub refusal: Option<Box<Refusal>>,
}

/// An answer that is not a success.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Refusal {
    /// `Status` if the API server itself spoke.
    pub kind: String,
    pub code: u16,
    /// The Status' message, or else the whole body.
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

impl Refusal {
    pub fn new(code: u16, body: &[u8]) -> Self {
        let status = serde_json::from_slice(body).ok().filter(|status: &Self| status.kind == "Status");
        let plain = || Self { message: String::from_utf8_lossy(body).into_owned(), ..Self::default() };
        Self { code, ..status.unwrap_or_else(plain) }
    }

    /// Whether the API server's authorizer, such as RBAC, denied it. Admission also answers 403.
    pub fn is_from_authorizer(&self) -> bool {
        self.code == 403 && self.message.contains("forbidden: User \"") && self.message.contains("\" cannot ")
    }

    /// Whether the API server took us for the anonymous user.
    pub fn is_for_anonymous(&self) -> bool {
        self.message.contains("User \"system:anonymous\"")
    }

    /// Whether the API server itself spoke, and not a proxy before it or a pod behind it.
    pub fn is_from_api_server(&self) -> bool {
        self.kind == "Status"
    }

    /// The message of its cause with this reason.
    pub fn cause(&self, reason: &str) -> Option<&str> {
        self.details.causes.iter().find(|cause| cause.reason == reason).map(|cause| cause.message.as_str())
    }
}

impl Failure {
    pub fn refused(step: &str, refusal: Refusal) -> Self {
        let kind = match refusal.code {
            401 => FaultKind::Credentials,
            403 => FaultKind::Denied,
            404 => FaultKind::NotFound,
            409 => FaultKind::Conflict,
            408 | 429 | 500.. => FaultKind::Transient,
            _ => FaultKind::Rejected,
        };
        let cause = format!("{} (HTTP {})", one_line(&refusal.message), refusal.code);
        Self { fault: Fault::new(kind, step, cause.trim_start()), refusal: Some(refusal.into()) }
    }

    /// A request that got no whole answer.
    pub fn broken(step: &str, error: &(dyn Error + 'static)) -> Self {
        // An I/O error leaves the error that it wraps out of its chain of sources.
        let chain = std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as &(dyn Error + 'static)),
            None => error.source(),
        });
        let root = chain.last().unwrap_or(error);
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

    /// A success whose body is not what Kubernetes sends.
    pub fn garbled(step: &str, cause: impl std::fmt::Display) -> Self {
        Fault::new(FaultKind::Rejected, step, one_line(&format!("unexpected answer: {cause}"))).into()
    }

    /// The HTTP status, if there was one.
    pub fn code(&self) -> Option<u16> {
        self.refusal.as_ref().map(|refusal| refusal.code)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { fault, refusal: None }
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        failure.fault
    }
}

/// `text` on one line of bounded length, with nothing that a terminal would obey.
pub fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(" ").chars().take(500).collect()
}

/// What was read, or `None` if the API answered that there is no such thing.
pub fn unless_absent<T>(read: Result<T, Failure>) -> Result<Option<T>, Fault> {
    match read {
        Err(failure) if failure.code() == Some(404) => Ok(None),
        read => Ok(Some(read?)),
    }
}

/// Like [`unless_absent`], for an object of a kind that every cluster serves. A 404 from a proxy on the
/// way says nothing of such an object.
pub fn unless_deleted<T>(read: Result<T, Failure>) -> Result<Option<T>, Fault> {
    match read {
        Err(failure) if !failure.refusal.as_deref().is_some_and(Refusal::is_from_api_server) => {
            Err(failure.fault)
        }
        read => unless_absent(read),
    }
}

#[cfg(test)]
mod tests {
    use FaultKind::*;

    use super::*;

    #[test]
    fn statuses_are_sorted_by_what_to_do_next() {
        let kinds = [401, 403, 404, 409, 429, 503, 422, 302]
            .map(|code| Failure::refused("", Refusal::new(code, b"")).fault.kind);
        assert_eq!(
            kinds,
            [Credentials, Denied, NotFound, Conflict, Transient, Transient, Rejected, Rejected]
        );
        let fault = Failure::refused("list", Refusal::new(502, b"Bad\r\nGateway\n")).fault;
        assert_eq!(fault.cause, "Bad Gateway (HTTP 502)");
    }

    #[test]
    fn tls_errors_are_found_inside_io_errors() {
        let kind =
            |tls: rustls::Error| Failure::broken("", &io::Error::other(io::Error::other(tls))).fault.kind;
        assert_eq!(kind(rustls::CertificateError::UnknownIssuer.into()), Rejected);
        assert_eq!(kind(rustls::Error::AlertReceived(AlertDescription::CertificateExpired)), Credentials);
        assert_eq!(
            Failure::broken("", &io::Error::from(io::ErrorKind::ConnectionReset)).fault.kind,
            Transient
        );
    }
}
