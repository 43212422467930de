//! Certificate authorities, and what they sign.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// kOps issues RSA-2048 certificates, and a handshake here should cost what it does there. ring cannot make
/// such a key, so all share this one. It opens nothing without a certificate from a lab's own CA.
const LEAF_KEY: &str = include_str!("leaf-key.pem");

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, which loopback does not need")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate with its key.
pub(crate) struct Identity {
    pub certificate: rcgen::Certificate,
    pub key: KeyPair,
}

impl Authority {
    pub fn new(name: &str) -> Result<Self> {
        Self::expiring(name, None)
    }

    pub fn expiring(name: &str, expiry: Option<Timestamp>) -> Result<Self> {
        let mut params = subject(name, &[], expiry)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self(CertifiedIssuer::self_signed(
            params,
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
        )?))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn key_pem(&self) -> String {
        self.0.key().serialize_pem()
    }

    pub fn roots(&self) -> Result<Arc<RootCertStore>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone())?;
        Ok(Arc::new(roots))
    }

    pub fn server(&self, hosts: &[&str]) -> Result<Identity> {
        self.expiring_server(hosts, None)
    }

    pub fn expiring_server(&self, hosts: &[&str], expiry: Option<Timestamp>) -> Result<Identity> {
        self.sign(subject("kubernetes-master", hosts, expiry)?, &[ExtendedKeyUsagePurpose::ServerAuth])
    }

    /// As etcd-manager issues it. etcd's JSON gateway also uses it as a client of its own member.
    pub fn etcd_server(&self) -> Result<Identity> {
        let usages = [ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        self.sign(subject("etcd", &["127.0.0.1"], None)?, &usages)
    }

    pub fn client(&self, user: &str, group: &str) -> Result<Identity> {
        let mut params = subject(user, &[], None)?;
        params.distinguished_name.push(DnType::OrganizationName, group);
        self.sign(params, &[ExtendedKeyUsagePurpose::ClientAuth])
    }

    fn sign(&self, mut params: CertificateParams, usages: &[ExtendedKeyUsagePurpose]) -> Result<Identity> {
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = usages.into();
        let key = KeyPair::from_pem(LEAF_KEY)?;
        Ok(Identity { certificate: params.signed_by(&key, &self.0)?, key })
    }
}

impl Identity {
    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate.der().clone()]
    }

    pub fn key_der(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.serialize_der().into())
    }
}

fn subject(name: &str, hosts: &[&str], expiry: Option<Timestamp>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts.iter().map(|&host| host.into()).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // Go counts the time left in 64 bits of nanoseconds, which rcgen's default year overflows.
    params.not_after = rcgen::date_time_ymd(2150, 1, 1);
    if let Some(expiry) = expiry {
        params.not_after = std::time::SystemTime::from(expiry).into();
    }
    Ok(params)
}
