//! A tunnel to one port of a pod, as `kubectl port-forward` opens it.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kops_model::{Fault, FaultKind};
use kube::{Api, api::Portforwarder};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use crate::{
    client::Client,
    error::{ErrorResponse, RequestError, one_line},
};

/// The kubelet may close the stream a moment before it says why.
const ERROR_DELAY: Duration = Duration::from_millis(500);

/// Dropping it closes the tunnel.
pub(crate) struct Tunnel {
    forwarder: Portforwarder,
    port: u16,
}

impl Tunnel {
    /// Why the node could not forward the port, if it says so. Call this once the stream has failed.
    pub async fn error(&mut self) -> Option<String> {
        let error = timeout(ERROR_DELAY, self.forwarder.take_error(self.port)?).await.ok()??;
        Some(one_line(&error))
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.forwarder.abort();
    }
}

impl Client {
    /// Opens a tunnel to a pod in `kube-system`. The caller sets the deadline.
    pub(crate) async fn port_forward(
        &self,
        step: &str,
        pod: &str,
        port: u16,
    ) -> Result<(Tunnel, impl AsyncRead + AsyncWrite + Unpin + Send + use<>), Fault> {
        let (transport, _) = self.session().lock().await.transport().await?;
        let opened = Api::<Pod>::namespaced(transport, "kube-system").portforward(pod, &[port]).await;
        tracing::debug!("port-forward to {pod}:{port}: {}", if opened.is_ok() { "open" } else { "failed" });
        let mut forwarder = opened.map_err(|error| match error {
            kube::Error::Api(status) => {
                RequestError::from_response(step, ErrorResponse::new(status.code, status.message.as_bytes()))
            }
            error => RequestError::from_transport(step, &error),
        })?;
        let stream = forwarder.take_stream(port);
        let stream =
            stream.ok_or_else(|| Fault::new(FaultKind::Rejected, step, "the tunnel has no stream"))?;
        Ok((Tunnel { forwarder, port }, stream))
    }
}
