//! Sends one request. The HTTP client is set up on first use, since loading the system's TLS roots takes
//! longer than a whole check of a small cluster.

use std::{path::Path, sync::OnceLock, time::Duration};

use http::HeaderMap;
use kops_model::{Fault, FaultKind, duration};
use reqwest::{Certificate, redirect::Policy};

use super::{Request, Response};
use crate::address::is_local;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a server may send nothing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESPONSE_BYTES: usize = 128 << 20;

/// Which servers to trust.
#[derive(Default)]
pub(crate) enum Trust {
    #[default]
    SystemRoots,
    Only(Vec<Certificate>),
    /// The user has turned the check off.
    Anyone,
}

impl Trust {
    /// The certificates in the PEM file at `path`, which `setting` names.
    pub(crate) fn bundle(setting: &str, path: &Path) -> Result<Self, Fault> {
        let step = format!("read {setting} {}", path.display());
        let unusable = |error: &dyn std::error::Error| Fault::caused_by(FaultKind::Rejected, &step, error);
        let pem = std::fs::read(path).map_err(|error| unusable(&error))?;
        let certificates = Certificate::from_pem_bundle(&pem).map_err(|error| unusable(&error))?;
        if certificates.is_empty() {
            return Err(Fault::new(FaultKind::Rejected, step, "it holds no PEM certificate"));
        }
        Ok(Self::Only(certificates))
    }
}

#[derive(Default)]
pub(crate) struct Transport {
    trust: Trust,
    /// By whether it has TLS, and then by whether it leaves out the proxy.
    clients: [[OnceLock<reqwest::Client>; 2]; 2],
}

/// reqwest and Google's library take rustls' provider from the process, and panic without one. The client
/// for Kubernetes then uses it too, and wants X25519 first.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, and is our one TLS stack")]
pub(crate) fn install_tls_provider() {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    _ = provider.install_default();
}

impl Transport {
    pub(crate) fn new(trust: Trust) -> Self {
        Self { trust, ..Self::default() }
    }

    fn client(&self, url: &str) -> reqwest::Result<&reqwest::Client> {
        let (has_tls, is_direct) = (!url.starts_with("http:"), is_local(url));
        let slot = &self.clients[usize::from(has_tls)][usize::from(is_direct)];
        if let Some(client) = slot.get() {
            return Ok(client);
        }
        install_tls_provider();
        let builder = reqwest::Client::builder()
            .user_agent(concat!("kops-plugins/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(IDLE_TIMEOUT);
        let builder = match &self.trust {
            _ if !has_tls => builder.tls_certs_only([]),
            Trust::SystemRoots => builder,
            Trust::Only(certificates) => builder.tls_certs_only(certificates.clone()),
            Trust::Anyone => builder.tls_danger_accept_invalid_certs(true),
        };
        let client = if is_direct { builder.no_proxy() } else { builder }.build()?;
        Ok(slot.get_or_init(|| client))
    }

    /// Any whole response is a success here, whatever its status.
    pub(crate) async fn send(
        &self,
        base: &str,
        headers: &HeaderMap,
        request: &Request,
        limit: Duration,
    ) -> Result<Response, Fault> {
        let url = format!("{}/{}", base.trim_end_matches('/'), request.path);
        let failed = |error: reqwest::Error| {
            let kind = if error.is_builder() { FaultKind::Rejected } else { FaultKind::Transient };
            let cause = Fault::caused_by(kind, "", &error.without_url()).cause;
            request.fault(kind, format!("{}: {cause}", kops_model::url::without_credentials(base)))
        };
        let exchange = async {
            let mut builder = self.client(&url).map_err(failed)?.request(request.method.clone(), &url);
            for (name, value) in &request.headers {
                builder = builder.header(*name, value);
            }
            if matches!(request.method, http::Method::POST | http::Method::PUT) {
                // Google refuses a POST without a length, even an empty one.
                builder = builder.header("content-length", request.body.len()).body(request.body.clone());
            }
            let mut response = builder.headers(headers.clone()).send().await.map_err(failed)?;
            let mut body = Vec::new();
            while let Some(chunk) = response.chunk().await.map_err(failed)? {
                if body.len() + chunk.len() > MAX_RESPONSE_BYTES {
                    let cause = format!("the answer is larger than {} MiB", MAX_RESPONSE_BYTES >> 20);
                    return Err(request.fault(FaultKind::Rejected, cause));
                }
                body.extend_from_slice(&chunk);
            }
            let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
            Ok(Response { status, headers, body, step: request.step().to_owned() })
        };
        tokio::time::timeout(limit, exchange).await.unwrap_or_else(|_| {
            Err(request.fault(FaultKind::Transient, format!("no answer in {}", duration::show(limit))))
        })
    }
}
