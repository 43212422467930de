//! Client certificates as the API server treats them: any passes the handshake, and each request is judged.

use std::sync::Arc;

use anyhow::Result;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group::X25519;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{Acceptor, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use crate::pki::{self, Authority};

pub(super) struct Tls {
    usual: Arc<ServerConfig>,
    only_x25519: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl Tls {
    pub fn new(ca: &Authority, cluster: &str, expiry: Option<jiff::Timestamp>) -> Result<Self> {
        let verifier = WebPkiClientVerifier::builder_with_provider(ca.roots()?, pki::provider()).build()?;
        let hosts = ["127.0.0.1", "127.0.0.2", "localhost", &format!("api.internal.{cluster}")];
        let serving = ca.expiring_server(&hosts, expiry)?;
        let config = |provider| -> Result<_> {
            let config = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(Arc::new(DeferredVerifier(verifier.clone())))
                .with_single_cert(serving.chain(), serving.key_der())?;
            Ok(Arc::new(config))
        };
        let only_x25519 = CryptoProvider { kx_groups: vec![X25519], ..Arc::unwrap_or_clone(pki::provider()) };
        Ok(Self { usual: config(pki::provider())?, only_x25519: config(only_x25519.into())?, verifier })
    }

    /// The API server takes the key exchange that a client begins with. rustls would answer X25519 by
    /// asking for P-384, which costs a round trip and several times the work.
    pub async fn accept<'a>(&self, tcp: &'a mut TcpStream) -> Result<TlsStream<&'a mut TcpStream>> {
        let begun = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
        let first = begun.client_hello().named_groups().and_then(|groups| groups.first().copied());
        let config = if first == Some(X25519.name()) { &self.only_x25519 } else { &self.usual };
        Ok(begun.into_stream(config.clone()).await?)
    }

    /// The user and groups of a certificate that the cluster's CA vouches for at this moment.
    pub fn identify(&self, chain: &[CertificateDer<'_>]) -> Option<(String, Vec<String>)> {
        let (leaf, intermediates) = chain.split_first()?;
        self.verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).ok()?;
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let subject = certificate.subject();
        let groups = subject.iter_organization().filter_map(|group| group.as_str().ok().map(String::from));
        Some((subject.iter_common_name().next()?.as_str().ok()?.into(), groups.collect()))
    }
}

/// Checks that the client holds its key, and leaves the chain to [`Tls::identify`].
#[derive(Debug)]
struct DeferredVerifier(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for DeferredVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
