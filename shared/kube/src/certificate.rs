//! Reads when a certificate expires.

use jiff::Timestamp;
use rustls::pki_types::{CertificateDer, pem::PemObject};

/// When the first certificate in `pem` expires. `None` if there is none that can be read.
pub fn expiry_of_pem(pem: &[u8]) -> Option<Timestamp> {
    expiry(&CertificateDer::from_pem_slice(pem).ok()?)
}

pub(crate) fn expiry(certificate: &CertificateDer) -> Option<Timestamp> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    Timestamp::from_second(parsed.validity().not_after.timestamp()).ok()
}
