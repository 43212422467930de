//! Turns an error from AWS or the network into a kind of fault and a cause of one line.

use std::{error::Error, fmt, io, time::Duration};

use aws_smithy_runtime_api::client::{endpoint, orchestrator::HttpResponse, result::SdkError};
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use kops_model::{Fault, FaultKind};

/// A failed call to AWS. A caller can check its code and status before it turns it into a [`Fault`].
#[derive(Debug, Clone)]
pub struct Failure {
    pub(crate) kind: FaultKind,
    pub(crate) step: Box<str>,
    pub(crate) cause: Box<str>,
    pub(crate) code: Box<str>,
    pub(crate) validation: Option<ValidationError>,
    pub(crate) status: u16,
    pub(crate) bucket_region: Option<Box<str>>,
}

/// The meanings of Auto Scaling's `ValidationError` that we act on. They share one code, so only AWS'
/// message tells them apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ValidationError {
    /// No scaling group has the instance.
    UnknownInstance,
    /// The instance's lifecycle state does not allow the call at the moment.
    WrongLifecycleState,
    /// The instance is not in the scaling group that the call names.
    NotInGroup,
}

impl ValidationError {
    fn parse(message: &str) -> Option<Self> {
        const PHRASES: [(&str, ValidationError); 7] = [
            ("not part of", ValidationError::NotInGroup),
            ("instance id not found", ValidationError::UnknownInstance),
            ("no managed instance", ValidationError::UnknownInstance),
            ("not in inservice", ValidationError::WrongLifecycleState),
            ("not in the inservice", ValidationError::WrongLifecycleState),
            ("not in correct state", ValidationError::WrongLifecycleState),
            ("not in a valid state", ValidationError::WrongLifecycleState),
        ];
        let message = one_line(message).to_lowercase();
        PHRASES.into_iter().find(|(phrase, _)| message.contains(phrase)).map(|(_, meaning)| meaning)
    }
}

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The errors below `error`, outermost first.
pub(crate) fn causes(error: &dyn Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(error.source(), |&cause| cause.source())
}

impl Failure {
    pub(crate) fn new(kind: FaultKind, cause: impl AsRef<str>) -> Self {
        let cause = one_line(cause.as_ref()).into();
        Self {
            kind,
            step: "".into(),
            cause,
            code: "".into(),
            validation: None,
            status: 0,
            bucket_region: None,
        }
    }

    /// A failure that `error` and the errors below it explain.
    pub(crate) fn caused_by(kind: FaultKind, error: &dyn Error) -> Self {
        Self::new(kind, Fault::caused_by(kind, "", error).cause)
    }

    /// A request that was given up after `waited`.
    pub(crate) fn timed_out(waited: Duration) -> Self {
        let cause = format!("no answer in {waited:.0?}; check the network, proxy and endpoint");
        Self::new(FaultKind::Transient, cause)
    }

    /// Rewords this as a failure to get credentials, which `what` describes. A transient one stays transient.
    pub(crate) fn for_credentials(self, what: &str, advice: &str) -> Self {
        let cause = format!("{what}: {}; {advice}", self.cause);
        match self.kind {
            FaultKind::Transient => Self { code: self.code, ..Self::new(self.kind, cause) },
            _ => Self::new(FaultKind::Credentials, cause),
        }
    }

    /// A request whose connection failed before the whole response had arrived.
    pub fn broken(error: &dyn Error) -> Self {
        if let Some(ours) = causes(error).find_map(|cause| cause.downcast_ref::<Self>()) {
            return ours.clone();
        }
        let root = causes(error).last().unwrap_or(error).to_string();
        if causes(error).any(is_certificate_error) {
            return Self::new(FaultKind::Rejected, format!("{root}; check the endpoint and AWS_CA_BUNDLE"));
        }
        Self::new(
            FaultKind::Transient,
            format!("the connection failed: {root}; check the network, proxy and endpoint"),
        )
    }

    /// An error response. `code` and `message` are empty where the answer has none.
    pub(crate) fn from_response(status: u16, code: &str, message: &str, request: Option<&str>) -> Self {
        let (kind, advice) = classify(status, code);
        let mut cause = if code.is_empty() { format!("HTTP {status}") } else { code.to_owned() };
        // The encoded part of a denial is a kilobyte that only STS can read.
        let message = message.split("Encoded authorization failure").next().unwrap_or_default();
        let message = message.trim().trim_end_matches('.');
        if !message.is_empty() {
            cause += &format!(": {message}");
        }
        cause.extend(request.map(|id| format!(" (request id {id})")));
        cause.extend(advice.map(|advice| format!("; {advice}")));
        let validation = if code == "ValidationError" { ValidationError::parse(message) } else { None };
        Self { code: code.into(), validation, status, ..Self::new(kind, cause) }
    }

    /// AWS' error code, or an empty string.
    pub fn code(&self) -> &str {
        &self.code
    }

    /// The answer's HTTP status, or 0.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// Where S3 says that the bucket is.
    pub fn bucket_region(&self) -> Option<&str> {
        self.bucket_region.as_deref()
    }

    pub(crate) fn is_throttling(&self) -> bool {
        is_throttling(self.status, &self.code)
    }

    pub(crate) fn is_expiry(&self) -> bool {
        is_expiry(&self.code)
    }
}

fn is_throttling(status: u16, code: &str) -> bool {
    status == 429
        || code.contains("Throttl")
        || matches!(
            code,
            "RequestLimitExceeded" | "SlowDown" | "TooManyRequestsException" | "PriorRequestNotComplete"
        )
}

/// `RequestExpired` is EC2's word for an expired session token.
fn is_expiry(code: &str) -> bool {
    matches!(code, "ExpiredToken" | "ExpiredTokenException" | "RequestExpired" | "TokenRefreshRequired")
}

fn classify(status: u16, code: &str) -> (FaultKind, Option<&'static str>) {
    use FaultKind::{Credentials, Denied, NotFound, Rejected, Transient};
    const DENIED: Option<&str> = Some("check that your IAM policy allows this action");
    match code {
        _ if is_throttling(status, code) => {
            (Transient, Some("AWS is throttling this account, so try again later"))
        }
        _ if is_expiry(code) => (Credentials, Some("the credentials have expired, so log in again")),
        "AuthFailure"
        | "InvalidClientTokenId"
        | "InvalidAccessKeyId"
        | "InvalidToken"
        | "SignatureDoesNotMatch"
        | "IncompleteSignature"
        | "MissingAuthenticationToken"
        | "UnrecognizedClientException"
        | "RequestTimeTooSkewed" => (Credentials, Some("check the credentials and this machine's clock")),
        "AccessDenied" | "AccessDeniedException" | "UnauthorizedOperation" => (Denied, DENIED),
        "ScalingActivityInProgress"
        | "ResourceContention"
        | "RequestTimeout"
        | "InternalError"
        | "InternalFailure"
        | "ServiceUnavailable"
        | "Unavailable" => (Transient, None),
        "NoSuchBucket" => (NotFound, Some("check the state store's URL")),
        _ if code.contains("NotFound") || code.starts_with("NoSuch") => (NotFound, None),
        _ => match status {
            401 => (Credentials, None),
            403 => (Denied, DENIED),
            408 | 500 | 502.. => (Transient, None),
            _ => (Rejected, None),
        },
    }
}

impl<E: ProvideErrorMetadata + Error + 'static> From<SdkError<E, HttpResponse>> for Failure {
    fn from(error: SdkError<E, HttpResponse>) -> Self {
        if let Some(ours) = causes(&error).find_map(|cause| cause.downcast_ref::<Self>()) {
            return ours.clone();
        }
        match (&error, error.raw_response()) {
            (_, Some(response)) if !response.status().is_success() => {
                let header = |name| response.headers().get(name);
                let request = error.meta().extra("aws_request_id");
                let request = request.or(header("x-amzn-requestid")).or(header("x-amz-request-id"));
                let request = request.or_else(|| {
                    let body = str::from_utf8(response.body().bytes()?).ok()?;
                    Some(body.split_once("<RequestId>")?.1.split_once('<')?.0)
                });
                let (code, message) = (error.code().unwrap_or_default(), error.message().unwrap_or_default());
                let bucket_region = header("x-amz-bucket-region").map(Box::from);
                Self {
                    bucket_region,
                    ..Self::from_response(response.status().as_u16(), code, message, request)
                }
            }
            (SdkError::DispatchFailure(failure), _)
                if !failure.is_user() && !causes(&error).any(is_endpoint_error) =>
            {
                Self::broken(&error)
            }
            (_, Some(_)) | (SdkError::TimeoutError(_), _) => Self::caused_by(FaultKind::Transient, &error),
            _ => Self::caused_by(FaultKind::Rejected, &error),
        }
    }
}

/// The SDK reports endpoint settings that it cannot use as a failure to dispatch, like a network error.
fn is_endpoint_error(error: &(dyn Error + 'static)) -> bool {
    error.is::<aws_smithy_http::endpoint::ResolveEndpointError>()
        || error.is::<endpoint::error::ResolveEndpointError>()
}

fn is_certificate_error(error: &(dyn Error + 'static)) -> bool {
    // The `source` of an I/O error skips the error that it wraps.
    if let Some(wrapped) = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        return is_certificate_error(wrapped);
    }
    matches!(
        error.downcast_ref(),
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented)
    )
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl Error for Failure {}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::new(failure.kind, failure.step, failure.cause)
    }
}

/// Counts a call as a success if its failure is `harmless`.
pub(crate) fn succeed_if<T>(
    result: Result<T, Failure>,
    harmless: impl Fn(&Failure) -> bool,
) -> Result<(), Fault> {
    match result {
        Err(failure) if !harmless(&failure) => Err(failure.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use aws_smithy_runtime_api::client::result::ConnectorError;

    use super::*;

    #[test]
    fn the_code_decides_the_kind_and_then_the_status() {
        for (status, code, kind) in [
            (400, "Throttling", FaultKind::Transient),
            (503, "RequestLimitExceeded", FaultKind::Transient),
            (400, "ScalingActivityInProgress", FaultKind::Transient),
            (502, "", FaultKind::Transient),
            (403, "UnauthorizedOperation", FaultKind::Denied),
            (403, "InvalidClientTokenId", FaultKind::Credentials),
            (400, "InvalidInstanceID.NotFound", FaultKind::NotFound),
            (400, "OperationNotPermitted", FaultKind::Rejected),
            (404, "", FaultKind::Rejected),
        ] {
            assert_eq!(Failure::from_response(status, code, "", None).kind, kind, "{status} {code}");
        }
    }

    #[test]
    fn a_bad_certificate_is_final_and_a_host_called_certificate_is_not() {
        let kind =
            |error: io::Error| Failure::broken(&ConnectorError::io(io::Error::other(error).into())).kind;
        let untrusted = rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer);
        assert_eq!(kind(io::Error::other(untrusted)), FaultKind::Rejected);
        assert_eq!(kind(io::Error::other("certificate.example is unreachable")), FaultKind::Transient);
    }

    #[test]
    fn a_cause_is_one_line_with_code_message_request_and_advice() {
        assert_eq!(
            Failure::from_response(400, "RequestExpired", "Too\n late.", Some("r-1")).to_string(),
            "RequestExpired: Too late (request id r-1); the credentials have expired, so log in again"
        );
    }
}
