//! The HTTP client under every AWS call. It is set up on first use, since loading the system's TLS roots
//! takes longer than a whole check of a small cluster.

use std::{
    collections::HashMap,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode},
};
use aws_smithy_runtime_api::client::{
    dns::SharedDnsResolver,
    http::{HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector},
    orchestrator::HttpRequest,
    runtime_components::RuntimeComponents,
};
use kops_model::{Fault, FaultKind};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{
    addresses::{Addresses, SystemResolver},
    clock::Clock,
    download,
};
use crate::address::{host_of, is_local};

/// How long a connection may take to open, TLS included.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// What two requests must have in common to share a pool of connections.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Route {
    tls: bool,
    /// Absent if the URL has an IP address.
    host_name: Option<String>,
    direct: bool,
    connect_timeout: Duration,
    read_timeout: Option<Duration>,
}

/// A file of certificates, and the setting that names it.
pub(crate) struct CaBundle {
    pub(crate) setting: String,
    pub(crate) path: PathBuf,
}

/// A client whose clones share their connections.
#[derive(Debug, Clone)]
pub(crate) struct Transport {
    pub(crate) clock: Clock,
    pub(crate) resolver: SharedDnsResolver,
    trust: Arc<TlsContext>,
    pools: Arc<Mutex<HashMap<Route, (Connector, Addresses)>>>,
    connect_timeout: Duration,
    read_timeout: Option<Duration>,
}

impl Transport {
    /// A client that trusts the certificates in `bundle`, or else the system's.
    pub(crate) fn new(bundle: Option<CaBundle>) -> Result<Self, Fault> {
        let trust = match bundle {
            None => TlsContext::default(),
            Some(CaBundle { setting, path }) => trust_only(&path).map_err(|error| {
                Fault::caused_by(FaultKind::Rejected, format!("read {setting} {}", path.display()), &*error)
            })?,
        };
        Ok(Self {
            clock: Clock::default(),
            resolver: SharedDnsResolver::new(SystemResolver),
            trust: Arc::new(trust),
            pools: Arc::default(),
            connect_timeout: CONNECT_TIMEOUT,
            read_timeout: None,
        })
    }

    /// A clone for a server that is not AWS, and so has its own clock skew.
    pub(crate) fn with_own_clock(&self) -> Self {
        Self { clock: Clock::default(), ..self.clone() }
    }

    fn pool(&self, route: &Route) -> (Connector, Addresses) {
        let mut timeouts = HttpConnectorSettings::builder().connect_timeout(route.connect_timeout);
        timeouts.set_read_timeout(route.read_timeout);
        let proxy = if route.direct { ProxyConfig::disabled() } else { ProxyConfig::from_env() };
        let builder = Connector::builder().connector_settings(timeouts.build()).proxy_config(proxy);
        let addresses = Addresses::new(self.resolver.clone());
        // Only the connector with TLS takes a resolver. It speaks plain HTTP too.
        if !route.tls && route.host_name.is_none() {
            return (builder.build_http(), addresses);
        }
        let builder =
            builder.tls_provider(Provider::rustls(CryptoMode::Ring)).tls_context((*self.trust).clone());
        (builder.build_with_resolver(addresses.clone()), addresses)
    }
}

/// Each certificate is checked here because the SDK panics on one that it cannot parse.
fn trust_only(path: &Path) -> Result<TlsContext, Box<dyn std::error::Error>> {
    let pem = std::fs::read(path)?;
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(&pem) {
        roots.add(certificate?)?;
    }
    if roots.is_empty() {
        return Err("it holds no PEM certificate".into());
    }
    Ok(TlsContext::builder().with_trust_store(TrustStore::empty().with_pem_certificate(pem)).build()?)
}

impl HttpConnector for Transport {
    fn call(&self, mut request: HttpRequest) -> HttpConnectorFuture {
        let route = Route {
            tls: !request.uri().starts_with("http:"),
            host_name: Some(host_of(request.uri())).filter(|host| host.parse::<IpAddr>().is_err()),
            direct: is_local(request.uri()),
            connect_timeout: self.connect_timeout,
            read_timeout: self.read_timeout,
        };
        // These are the calls to EC2, Auto Scaling and load balancers, whose XML compresses well. S3 is
        // left out: an object must arrive as it is stored.
        let is_query = request.method() == "POST";
        if is_query {
            request.headers_mut().insert("accept-encoding", "gzip");
        }
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        let (connector, addresses) = pools.entry(route).or_insert_with_key(|route| self.pool(route));
        let (skipped, addresses, clock) = (addresses.skipped(), addresses.clone(), self.clock.clone());
        let sent = connector.call(request);
        HttpConnectorFuture::new(async move {
            let head = download::with_idle_timeout(sent).await.flatten();
            if head.as_ref().is_err_and(|error| error.is_timeout()) {
                addresses.timed_out(skipped);
            }
            let mut response = head?;
            clock.correct_signing_time(&response);
            if is_query {
                clock.correct_timestamps(&response);
            }
            download::receive(&mut response).await?;
            if is_query {
                download::unpack(&mut response)?;
            }
            Ok(response)
        })
    }
}

impl HttpClient for Transport {
    fn http_connector(&self, settings: &HttpConnectorSettings, _: &RuntimeComponents) -> SharedHttpConnector {
        let connect_timeout = settings.connect_timeout().unwrap_or(CONNECT_TIMEOUT);
        SharedHttpConnector::new(Self {
            connect_timeout,
            read_timeout: settings.read_timeout(),
            ..self.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_without_certificates_is_refused_by_name() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml");
        let text =
            Transport::new(Some(CaBundle { setting: "AWS_CA_BUNDLE".into(), path })).unwrap_err().to_string();
        assert!(text.contains("AWS_CA_BUNDLE") && text.ends_with("it holds no PEM certificate"), "{text}");
    }
}
