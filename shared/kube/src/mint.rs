//! Client certificates, signed in memory with one of the cluster's CAs.

use std::{error::Error, time::Duration};

use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SignatureAlgorithm,
};
use rustls::{
    SignatureScheme,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, Signer},
};

/// A certificate is valid from this long ago, in case the server's clock is behind ours.
const BACKDATE: Duration = Duration::from_secs(48 * 3600);

/// What a client needs in order to sign its own administrator certificates and reach the API with them.
#[derive(Clone)]
pub struct Minting {
    /// The API's URL.
    pub server: String,
    /// The name that the server's certificate must have.
    pub tls_server_name: String,
    /// The roots to trust. `None` means the system's.
    pub trusted_pem: Option<String>,
    /// The certificate of the CA that signs.
    pub ca_certificate_pem: String,
    /// The CA's private key: PKCS#1, SEC1 or PKCS#8.
    pub ca_key_pem: String,
    /// How long each certificate is valid. The client signs a new one before the old one expires.
    pub lifetime: Duration,
}

/// The CA's key. With ring, rcgen reads only PKCS#8, whereas rustls reads all three forms.
struct CaKey {
    signer: Box<dyn Signer>,
    algorithm: &'static SignatureAlgorithm,
    public_key: Vec<u8>,
}

impl rcgen::PublicKeyData for CaKey {
    fn der_bytes(&self) -> &[u8] {
        &self.public_key
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.algorithm
    }
}

impl rcgen::SigningKey for CaKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.signer.sign(message).map_err(|_| rcgen::Error::RemoteKeyError)
    }
}

/// A CA's certificate and key, both in PEM.
pub(crate) struct Authority<'a> {
    pub certificate_pem: &'a str,
    pub key_pem: &'a str,
}

impl Authority<'_> {
    fn issuer(&self) -> Result<Issuer<'static, CaKey>, Box<dyn Error>> {
        let certificate = CertificateDer::from_pem_slice(self.certificate_pem.as_bytes())
            .map_err(|error| format!("the CA's certificate is unreadable: {error}"))?;
        let key = PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes())
            .map_err(|_| "the CA's key is not a private key in PEM")?;
        let key = rustls::crypto::ring::sign::any_supported_type(&key)
            .map_err(|error| format!("the CA's key is unusable: {error}"))?;
        let public_key = x509_parser::parse_x509_certificate(&certificate)?
            .1
            .public_key()
            .subject_public_key
            .data
            .to_vec();
        CertifiedKey::new(vec![certificate.clone()], key.clone())
            .keys_match()
            .map_err(|error| format!("the CA's key does not belong to its certificate: {error}"))?;
        let (signer, algorithm) = [
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
            (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
            (SignatureScheme::ED25519, &rcgen::PKCS_ED25519),
        ]
        .into_iter()
        .find_map(|(scheme, algorithm)| Some((key.choose_scheme(&[scheme])?, algorithm)))
        .ok_or("the CA's key is of an unknown type")?;
        Ok(Issuer::from_ca_cert_der(&certificate, CaKey { signer, algorithm, public_key })?)
    }

    /// A new certificate and its key, both in PEM. It names the local user, for the server's audit log.
    pub fn mint(&self, group: Option<&str>, lifetime: Duration) -> Result<(String, String), Box<dyn Error>> {
        let user = ["USER", "LOGNAME", "USERNAME"].into_iter().find_map(kops_model::variable::text);
        let now = time::OffsetDateTime::now_utc();
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        params
            .distinguished_name
            .push(DnType::CommonName, user.map_or("kubecfg".into(), |user| format!("kubecfg-{user}")));
        params.not_before = now - BACKDATE;
        params.not_after = (lifetime.try_into().ok())
            .and_then(|lifetime| now.checked_add(lifetime))
            .ok_or("the certificate's lifetime is too long")?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok((params.signed_by(&key, &self.issuer()?)?.pem(), key.serialize_pem()))
    }
}

impl Minting {
    /// A new administrator certificate and its key, both in PEM.
    pub(crate) fn mint(&self) -> Result<(String, String), Box<dyn Error>> {
        let ca = Authority { certificate_pem: &self.ca_certificate_pem, key_pem: &self.ca_key_pem };
        ca.mint(Some("system:masters"), self.lifetime)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A CA with an RSA key in PKCS#1, made for this test. Ring cannot generate one.
    const RSA_CA: &str = include_str!("tests/rsa-ca.pem");

    fn minting(certificate: &str, key: &str) -> Minting {
        Minting {
            server: String::new(),
            tls_server_name: String::new(),
            trusted_pem: None,
            ca_certificate_pem: certificate.into(),
            ca_key_pem: key.into(),
            lifetime: Duration::from_secs(3600),
        }
    }

    fn ecdsa_ca() -> (String, KeyPair) {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        (params.self_signed(&key).unwrap().pem(), key)
    }

    #[test]
    fn every_form_of_key_signs_an_administrator_that_the_ca_vouches_for() {
        let (ca, key) = ecdsa_ca();
        // In a P-256 key, the SEC1 form follows 29 bytes of PKCS#8 wrapping.
        let sec1 = pem::encode(&pem::Pem::new("EC PRIVATE KEY", &key.serialize_der()[29..]));
        for (ca, key) in [(RSA_CA, RSA_CA), (&ca, &key.serialize_pem()), (&ca, &sec1)] {
            let minted = minting(ca, key).mint().unwrap().0;
            let minted = CertificateDer::from_pem_slice(minted.as_bytes()).unwrap();
            let ca = CertificateDer::from_pem_slice(ca.as_bytes()).unwrap();
            let parse = |der| x509_parser::parse_x509_certificate(der).unwrap().1;
            let (minted, ca) = (parse(&minted), parse(&ca));
            minted.verify_signature(Some(ca.public_key())).unwrap();
            assert!(minted.validity().is_valid() && minted.issuer() == ca.subject());
            let subject = minted.subject().to_string();
            assert!(subject.starts_with("O=system:masters, CN=kubecfg"), "{subject}");
        }
    }

    #[test]
    fn the_key_of_another_ca_is_refused() {
        let error = minting(&ecdsa_ca().0, RSA_CA).mint().unwrap_err();
        assert!(error.to_string().contains("does not belong"), "{error}");
    }
}
