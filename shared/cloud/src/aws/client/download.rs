//! Receives the body of a response, with an idle timeout and a size limit, and decompresses it.

use std::{io::Read, time::Duration};

use aws_smithy_runtime_api::client::{orchestrator::HttpResponse, result::ConnectorError};
use aws_smithy_types::body::SdkBody;
use flate2::read::GzDecoder;
use http_body_util::BodyExt;
use kops_model::FaultKind;

use super::failure::Failure;

/// How long a server may send nothing, before its answer or within it.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(12);
/// The largest response that we ask for is about a fortieth of this.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// Waits for the next thing that the server sends.
pub(crate) async fn with_idle_timeout<T>(next: impl Future<Output = T>) -> Result<T, ConnectorError> {
    tokio::time::timeout(IDLE_TIMEOUT, next)
        .await
        .map_err(|_| ConnectorError::timeout(Failure::timed_out(IDLE_TIMEOUT).into()))
}

/// Replaces the stream in `response` with all its bytes.
pub(crate) async fn receive(response: &mut HttpResponse) -> Result<(), ConnectorError> {
    let (mut stream, mut body) = (response.take_body(), Vec::new());
    while let Some(frame) = with_idle_timeout(stream.frame()).await? {
        if let Some(data) = frame.map_err(ConnectorError::io)?.data_ref() {
            body.extend_from_slice(data);
        }
        check_size(&body)?;
    }
    *response.body_mut() = SdkBody::from(body);
    Ok(())
}

/// Unpacks a `response` that has been received, if it is compressed.
pub(crate) fn unpack(response: &mut HttpResponse) -> Result<(), ConnectorError> {
    if response.headers().get("content-encoding") != Some("gzip") {
        return Ok(());
    }
    let mut body = Vec::new();
    let mut unpacked =
        GzDecoder::new(response.body().bytes().unwrap_or_default()).take(MAX_RESPONSE_BYTES as u64 + 1);
    unpacked.read_to_end(&mut body).map_err(|error| ConnectorError::io(error.into()))?;
    check_size(&body)?;
    response.headers_mut().remove("content-encoding");
    response.headers_mut().remove("content-length");
    *response.body_mut() = SdkBody::from(body);
    Ok(())
}

fn check_size(body: &[u8]) -> Result<(), ConnectorError> {
    if body.len() <= MAX_RESPONSE_BYTES {
        return Ok(());
    }
    let failure =
        Failure::new(FaultKind::Rejected, format!("the answer is over {} MiB", MAX_RESPONSE_BYTES >> 20));
    Err(ConnectorError::other(failure.into(), None))
}
