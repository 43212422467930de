//! The current credentials and the connections made with them, each replaced when it is spent.

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use kops_model::{Fault, FaultKind};
use kube::config::AuthInfo;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use secrecy::ExposeSecret;

use crate::{Minting, connect, exec};

/// Credentials are renewed this long before they expire, or halfway there if that is later.
const MARGIN: SignedDuration = SignedDuration::from_secs(60);

/// Settings, credentials and a pool of connections.
pub struct Session {
    /// The settings as given, which may only say where credentials come from.
    base: kube::Config,
    minting: Option<Minting>,
    grant: Option<Grant>,
    pool: Option<kube::Client>,
    /// Counts pools, so that requests that fail together replace theirs only once.
    generation: u64,
}

/// Credentials that are ready to send.
struct Grant {
    user: AuthInfo,
    expires: Option<Timestamp>,
    renew: Option<Timestamp>,
}

/// Makes X25519 the first choice of key exchange, as it is for kubectl. rustls would offer P-384, which
/// takes ring many times as long. A provider that the program has installed itself stays.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, and is our one TLS stack")]
fn prefer_x25519() {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    _ = provider.install_default();
}

impl Session {
    pub fn new(base: kube::Config, minting: Option<Minting>) -> Self {
        prefer_x25519();
        Self { base, minting, grant: None, pool: None, generation: 0 }
    }

    /// The transport to use now, and its generation. Fails if there are no usable credentials.
    pub async fn transport(&mut self) -> Result<(kube::Client, u64), Fault> {
        let now = Timestamp::now();
        if self.grant.as_ref().is_none_or(|grant| grant.renew.is_some_and(|renew| renew <= now)) {
            match (self.obtain().await, &mut self.grant) {
                (Ok(grant), _) => (self.grant, self.pool) = (Some(grant), None),
                (Err(cause), Some(old)) if old.expires.is_some_and(|expires| expires > Timestamp::now()) => {
                    tracing::debug!("keeping the old credentials for now: {cause}");
                    old.renew = old.expires;
                }
                (Err(cause), _) => return Err(self.fault(cause)),
            }
        }
        if let Some(pool) = &self.pool {
            return Ok((pool.clone(), self.generation));
        }
        let mut config = self.base.clone();
        config.auth_info = self.grant.as_ref().map(|grant| grant.user.clone()).unwrap_or_default();
        let pool = connect::new_transport(config).map_err(|error| self.fault(error.to_string()))?;
        self.generation += 1;
        Ok((self.pool.insert(pool).clone(), self.generation))
    }

    /// Forgets the connections of `generation`, and its credentials too if they were `refused`.
    pub fn discard(&mut self, generation: u64, refused: bool) {
        if generation == self.generation {
            self.pool = None;
            self.grant.take_if(|_| refused);
        }
    }

    /// Whether the requests say nothing of who we are.
    pub fn is_anonymous(&self) -> bool {
        self.grant.as_ref().is_some_and(|Grant { user, .. }| {
            user.token.is_none()
                && user.client_certificate.is_none()
                && user.client_certificate_data.is_none()
                && user.username.is_none()
                && user.auth_provider.is_none()
        })
    }

    /// Forgets the current connections.
    pub fn disconnect(&mut self) {
        self.pool = None;
    }

    fn fault(&self, cause: String) -> Fault {
        let server = self.base.cluster_url.to_string();
        Fault::new(FaultKind::Credentials, format!("sign in to {}", server.trim_end_matches('/')), cause)
    }

    async fn obtain(&self) -> Result<Grant, String> {
        let mut user = self.base.auth_info.clone();
        let mut expires = None;
        let mut reread = None;
        user.token.take_if(|token| token.expose_secret().is_empty());
        let plugin = user.exec.take();
        if let Some(minting) = &self.minting {
            let (certificate, key) = minting.mint().map_err(|error| error.to_string())?;
            set_identity(&mut user, &certificate, &key);
        } else if let Some(path) = user.token_file.take() {
            let token = tokio::fs::read_to_string(&path).await;
            user.token =
                Some(token.map_err(|error| format!("the token file {path}: {error}"))?.trim().into());
            // The kubelet replaces a service account's token while we run.
            reread = Timestamp::now().checked_add(MARGIN).ok();
        } else if let Some(plugin) = plugin
            && user.token.is_none()
            && user.client_certificate.is_none()
            && user.client_certificate_data.is_none()
        {
            let granted = exec::run(&plugin).await?;
            user.token = granted.token.map(Into::into);
            expires = granted.expiration_timestamp;
            if let (Some(certificate), Some(key)) =
                (&granted.client_certificate_data, &granted.client_key_data)
            {
                set_identity(&mut user, certificate, key);
            }
        }
        // The transport panics on such a token.
        if user.token.as_ref().is_some_and(|token| token.expose_secret().contains(char::is_control)) {
            return Err("the token holds a line break or another control character".into());
        }
        let now = Timestamp::now();
        let certificate_ends = certificate_expiry(&user);
        if let Some(ended) = certificate_ends.filter(|ends| *ends <= now) {
            return Err(format!("the client certificate expired at {ended}"));
        }
        let expires = expires.into_iter().chain(certificate_ends).min();
        let early = expires.and_then(|ends| ends.checked_sub(MARGIN.min(ends.duration_since(now) / 2)).ok());
        Ok(Grant { user, expires, renew: early.into_iter().chain(reread).min() })
    }
}

fn set_identity(user: &mut AuthInfo, certificate: &str, key: &str) {
    user.client_certificate_data = Some(STANDARD.encode(certificate));
    user.client_key_data = Some(STANDARD.encode(key).into());
}

/// When the client certificate ends. One that is unreadable is left for the transport to report.
fn certificate_expiry(user: &AuthInfo) -> Option<Timestamp> {
    let pem = match &user.client_certificate_data {
        Some(data) => STANDARD.decode(data).ok()?,
        None => std::fs::read(user.client_certificate.as_ref()?).ok()?,
    };
    let der = CertificateDer::from_pem_slice(&pem).ok()?;
    Timestamp::from_second(x509_parser::parse_x509_certificate(&der).ok()?.1.validity().not_after.timestamp())
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn session(user: serde_json::Value) -> Session {
        let mut config = kube::Config::new("https://api.test".parse().unwrap());
        config.root_cert = Some(Vec::new());
        config.auth_info = serde_json::from_value(user).unwrap();
        Session::new(config, None)
    }

    async fn refusal(user: serde_json::Value) -> String {
        let fault = session(user).transport().await.err().unwrap();
        assert_eq!(fault.kind, FaultKind::Credentials);
        fault.cause
    }

    #[tokio::test]
    async fn an_expired_certificate_says_when() {
        let mut params = rcgen::CertificateParams::default();
        params.not_after = rcgen::date_time_ymd(2020, 3, 4);
        let pem = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
        let cause = refusal(serde_json::json!({"client-certificate-data": STANDARD.encode(pem)})).await;
        assert_eq!(cause, "the client certificate expired at 2020-03-04T00:00:00Z");
    }

    #[test]
    fn x25519_is_offered_first_and_the_other_groups_stay() {
        use rustls::{NamedGroup, crypto::CryptoProvider};
        session(serde_json::json!({}));
        let groups = CryptoProvider::get_default().unwrap().kx_groups.iter().map(|group| group.name());
        let groups = Vec::from_iter(groups);
        assert_eq!(groups[0], NamedGroup::X25519);
        assert!(groups.contains(&NamedGroup::secp256r1) && groups.contains(&NamedGroup::secp384r1));
    }

    #[tokio::test]
    async fn a_token_with_a_line_break_is_refused() {
        assert!(refusal(serde_json::json!({"token": "a\nb"})).await.contains("line break"));
    }

    #[cfg(unix)]
    #[tokio::test]
    async fn a_plugin_runs_again_only_when_its_token_is_refused_or_due() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("runs");
        let script =
            r#"echo >> "$0"; echo '{"status":{"token":"t","expirationTimestamp":"2200-01-01T00:00:00Z"}}'"#;
        let mut session =
            session(serde_json::json!({"exec": {"command": "sh", "args": ["-c", script, log]}}));
        for (refused, runs) in [(false, 1), (true, 1), (false, 2)] {
            let generation = session.transport().await.unwrap().1;
            assert_eq!(std::fs::read(&log).unwrap().len(), runs);
            session.discard(generation, refused);
        }
        session.grant.as_mut().unwrap().renew = Some(Timestamp::UNIX_EPOCH);
        session.transport().await.unwrap();
        assert_eq!(std::fs::read(&log).unwrap().len(), 3);
    }
}
