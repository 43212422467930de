//! Opens connections to the API server, at whichever of its addresses answers.
//!
//! The name of a kOps cluster's API often has one address for each control-plane node, and keeps that of
//! a terminated one for a while. `kube` would spend the whole connect timeout on the first address.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::future::select_ok;
use http::Uri;
use hyper_rustls::MaybeHttpsStream;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use jiff::Timestamp;
use kops_model::Contact;
use kube::client::{Body, ConfigExt};
use rustls::CertificateError;
use tokio::{
    net::{TcpStream, lookup_host},
    time::{sleep, timeout},
};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

use crate::{certificate, error::root_cause};

/// How long resolving, connecting and the TLS handshake may take together.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an address is tried alone before the next one is tried beside it, as in RFC 8305.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// How the latest attempt to connect ended. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct LastContact(Arc<Mutex<Option<Contact>>>);

impl LastContact {
    pub fn lock(&self) -> MutexGuard<'_, Option<Contact>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn contact_of(attempt: &Result<MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>) -> Contact {
    let error = match attempt {
        Ok(MaybeHttpsStream::Http(_)) => return Contact::Answered(None),
        Ok(MaybeHttpsStream::Https(stream)) => {
            let chain = stream.inner().get_ref().1.peer_certificates();
            return Contact::Answered(chain.and_then(<[_]>::first).and_then(certificate::expiry));
        }
        Err(error) => error,
    };
    match root_cause(&**error).downcast_ref() {
        Some(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
            let seconds = not_after.as_secs().try_into().ok();
            Contact::Answered(seconds.and_then(|seconds| Timestamp::from_second(seconds).ok()))
        }
        Some(_) => Contact::Answered(None),
        None => match error.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::NotFound) => Contact::NoAddress,
            None
            | Some(
                io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable,
            ) => Contact::NoAnswer,
            Some(_) => Contact::Refused,
        },
    }
}

/// A `kube` client with an empty connection pool of its own. Through a proxy it records no `contact`.
pub(crate) fn new_transport(config: kube::Config, contact: LastContact) -> kube::Result<kube::Client> {
    // A proxy resolves the name and chooses the address itself.
    if config.proxy_url.is_some() {
        return kube::Client::try_from(config);
    }
    let tls = config.rustls_https_connector_with_connector(service_fn(dial))?;
    let connector = service_fn(move |uri: Uri| {
        let (connecting, contact) = (tls.clone().oneshot(uri), contact.clone());
        Box::pin(async move {
            // A short `--request-timeout` drops the attempt before it ends.
            contact.lock().get_or_insert(Contact::NoAnswer);
            let attempt = async { timeout(CONNECT_TIMEOUT, connecting).await? }.await;
            *contact.lock() = Some(contact_of(&attempt));
            attempt
        })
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
    let addresses =
        lookup_host((host, port)).await.map_err(|error| io::Error::new(io::ErrorKind::NotFound, error))?;
    let stream = connect_to_any(addresses.collect()).await?;
    stream.set_nodelay(true)?;
    Ok(TokioIo::new(stream))
}

async fn connect_to_any(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    if addresses.is_empty() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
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
