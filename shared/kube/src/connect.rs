//! Opens connections to the API server, at whichever of its addresses answers.
//!
//! The name of a kOps cluster's API often has one address for each control-plane node, and keeps that of
//! a terminated one for a while. `kube` would spend the whole connect timeout on the first address.

use std::{io, net::SocketAddr, time::Duration};

use futures::future::select_ok;
use http::Uri;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::client::{Body, ConfigExt};
use tokio::{
    net::{TcpStream, lookup_host},
    time::{sleep, timeout},
};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

/// How long resolving, connecting and the TLS handshake may take together.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an address is tried alone before the next one is tried beside it, as in RFC 8305.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// A `kube` client with an empty connection pool of its own.
pub(crate) fn new_transport(config: kube::Config) -> kube::Result<kube::Client> {
    // A proxy resolves the name and chooses the address itself.
    if config.proxy_url.is_some() {
        return kube::Client::try_from(config);
    }
    let tls = config.rustls_https_connector_with_connector(service_fn(dial))?;
    let connector = service_fn(move |uri: Uri| {
        let connecting = tls.clone().oneshot(uri);
        Box::pin(async move { timeout(CONNECT_TIMEOUT, connecting).await? })
    });
    let http: legacy::Client<_, Body> =
        legacy::Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, config.default_namespace))
}

async fn dial(uri: Uri) -> io::Result<TokioIo<TcpStream>> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("http") { 80 } else { 443 });
    let stream = connect_to_any(lookup_host((host, port)).await?.collect()).await?;
    stream.set_nodelay(true)?;
    Ok(TokioIo::new(stream))
}

async fn connect_to_any(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    if addresses.is_empty() {
        return Err(io::Error::other("the name has no address"));
    }
    let attempts = addresses.into_iter().zip(0..).map(|(address, index)| {
        Box::pin(async move {
            if index > 0 {
                sleep(ATTEMPT_DELAY * index).await;
            }
            TcpStream::connect(address).await
        })
    });
    Ok(select_ok(attempts).await?.0)
}
