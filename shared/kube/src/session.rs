//! A client's current credentials and connection pool. Each is replaced when it expires or fails.

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use kops_model::{Fault, FaultKind};
use kube::config::AuthInfo;
use rustls::crypto::CryptoProvider;
use secrecy::ExposeSecret;

use crate::{
    certificate::expiry_of_pem,
    connect::{self, LastContact},
    exec,
    mint::Minting,
};

/// Credentials are renewed this long before they expire, or halfway there if that is later.
const RENEWAL_MARGIN: SignedDuration = SignedDuration::from_secs(60);

pub struct Session {
    /// Its `auth_info` may hold no credentials, but only name their source, such as an exec plugin.
    config: kube::Config,
    minting: Option<Minting>,
    credentials: Option<Credentials>,
    pool: Option<kube::Client>,
    /// Increases with each new pool, so that requests that fail together replace their pool only once.
    generation: u64,
    /// How many of the next requests first search for an API server that works.
    pub searches_due: u8,
    pub contact: LastContact,
}

/// Credentials that are ready to send.
struct Credentials {
    user: AuthInfo,
    expires_at: Option<Timestamp>,
    renew_at: Option<Timestamp>,
}

/// What a failed request has shown to be no longer usable.
#[derive(Clone, Copy, PartialEq)]
pub enum Discard {
    Connections,
    ConnectionsAndCredentials,
}

/// Makes X25519 the first choice of key exchange, as it is for kubectl. rustls would offer P-384, which
/// takes ring many times as long.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, and is our one TLS stack")]
pub(crate) fn tls_provider() -> CryptoProvider {
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    provider
}

impl Session {
    pub fn new(config: kube::Config, minting: Option<Minting>) -> Self {
        // A provider that the program has installed itself stays.
        _ = tls_provider().install_default();
        Self {
            config,
            minting,
            credentials: None,
            pool: None,
            generation: 0,
            searches_due: 0,
            contact: LastContact::default(),
        }
    }

    /// The transport to use now, and its generation. Fails if there are no usable credentials.
    pub async fn transport(&mut self) -> Result<(kube::Client, u64), Fault> {
        self.renew_credentials_if_due().await?;
        if let Some(pool) = &self.pool {
            return Ok((pool.clone(), self.generation));
        }
        let mut config = self.config.clone();
        config.auth_info =
            self.credentials.as_ref().map(|credentials| credentials.user.clone()).unwrap_or_default();
        let pool = connect::new_transport(config, self.contact.clone())
            .map_err(|error| self.fault(error.to_string()))?;
        self.generation += 1;
        Ok((self.pool.insert(pool).clone(), self.generation))
    }

    /// If the renewal fails, credentials that have not yet expired stay in use until they do.
    async fn renew_credentials_if_due(&mut self) -> Result<(), Fault> {
        let is_due = match &self.credentials {
            Some(credentials) => credentials.renew_at.is_some_and(|time| time <= Timestamp::now()),
            None => true,
        };
        if !is_due {
            return Ok(());
        }
        match (self.obtain_credentials().await, &mut self.credentials) {
            (Ok(new), _) => {
                self.credentials = Some(new);
                self.pool = None;
            }
            (Err(cause), Some(old)) if old.expires_at.is_some_and(|time| time > Timestamp::now()) => {
                tracing::debug!("keeping the old credentials for now: {cause}");
                old.renew_at = old.expires_at;
            }
            (Err(cause), _) => return Err(self.fault(cause)),
        }
        Ok(())
    }

    /// Does nothing if the pool of `generation` has already been replaced.
    pub fn discard(&mut self, generation: u64, what: Discard) {
        if generation != self.generation {
            return;
        }
        self.pool = None;
        if what == Discard::ConnectionsAndCredentials {
            self.credentials = None;
        }
    }

    /// Whether requests are sent without any credentials.
    pub fn is_anonymous(&self) -> bool {
        self.credentials.as_ref().is_some_and(|Credentials { user, .. }| {
            user.token.is_none()
                && user.client_certificate.is_none()
                && user.client_certificate_data.is_none()
                && user.username.is_none()
                && user.auth_provider.is_none()
        })
    }

    /// Drops the connection pool, whatever its generation.
    pub fn disconnect(&mut self) {
        self.pool = None;
    }

    fn fault(&self, cause: String) -> Fault {
        let server = self.config.cluster_url.to_string();
        Fault::new(FaultKind::Credentials, format!("sign in to {}", server.trim_end_matches('/')), cause)
    }

    async fn obtain_credentials(&self) -> Result<Credentials, String> {
        let mut user = self.config.auth_info.clone();
        let mut token_expires_at = None;
        let mut reread_at = None;
        user.token.take_if(|token| token.expose_secret().is_empty());
        let plugin = user.exec.take();
        if let Some(minting) = &self.minting {
            let (certificate, key) = minting.mint().map_err(|error| error.to_string())?;
            set_client_certificate(&mut user, &certificate, &key);
        } else if let Some(path) = user.token_file.take() {
            let token = tokio::fs::read_to_string(&path).await;
            user.token =
                Some(token.map_err(|error| format!("the token file {path}: {error}"))?.trim().into());
            // The kubelet replaces a service account's token while we run.
            reread_at = Timestamp::now().checked_add(RENEWAL_MARGIN).ok();
        } else if let Some(plugin) = plugin
            && user.token.is_none()
            && user.client_certificate.is_none()
            && user.client_certificate_data.is_none()
        {
            let status = exec::run(&plugin).await?;
            user.token = status.token.map(Into::into);
            token_expires_at = status.expiration_timestamp;
            if let (Some(certificate), Some(key)) = (&status.client_certificate_data, &status.client_key_data)
            {
                set_client_certificate(&mut user, certificate, key);
            }
        }
        // The transport panics on such a token.
        if user.token.as_ref().is_some_and(|token| token.expose_secret().contains(char::is_control)) {
            return Err("the token holds a line break or another control character".into());
        }
        let now = Timestamp::now();
        let certificate_expires_at = certificate_expiry(&user);
        if let Some(time) = certificate_expires_at.filter(|time| *time <= now) {
            return Err(format!("the client certificate expired at {time}"));
        }
        let expires_at = token_expires_at.into_iter().chain(certificate_expires_at).min();
        let before_expiry = expires_at
            .and_then(|time| time.checked_sub(RENEWAL_MARGIN.min(time.duration_since(now) / 2)).ok());
        Ok(Credentials { user, expires_at, renew_at: before_expiry.into_iter().chain(reread_at).min() })
    }
}

fn set_client_certificate(user: &mut AuthInfo, certificate: &str, key: &str) {
    user.client_certificate_data = Some(STANDARD.encode(certificate));
    user.client_key_data = Some(STANDARD.encode(key).into());
}

/// `None` also for an unreadable certificate, which the transport then reports.
fn certificate_expiry(user: &AuthInfo) -> Option<Timestamp> {
    let pem = match &user.client_certificate_data {
        Some(data) => STANDARD.decode(data).ok()?,
        None => std::fs::read(user.client_certificate.as_ref()?).ok()?,
    };
    expiry_of_pem(&pem)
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

    async fn sign_in_error(user: serde_json::Value) -> String {
        let fault = session(user).transport().await.err().unwrap();
        assert_eq!(fault.kind, FaultKind::Credentials);
        fault.cause
    }

    #[tokio::test]
    async fn an_expired_certificate_says_when() {
        let mut params = rcgen::CertificateParams::default();
        params.not_after = rcgen::date_time_ymd(2020, 3, 4);
        let pem = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
        let cause = sign_in_error(serde_json::json!({"client-certificate-data": STANDARD.encode(pem)})).await;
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
        assert!(sign_in_error(serde_json::json!({"token": "a\nb"})).await.contains("line break"));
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
        for (what, runs) in
            [(Discard::Connections, 1), (Discard::ConnectionsAndCredentials, 1), (Discard::Connections, 2)]
        {
            let generation = session.transport().await.unwrap().1;
            assert_eq!(std::fs::read(&log).unwrap().len(), runs);
            session.discard(generation, what);
        }
        session.credentials.as_mut().unwrap().renew_at = Some(Timestamp::UNIX_EPOCH);
        session.transport().await.unwrap();
        assert_eq!(std::fs::read(&log).unwrap().len(), 3);
    }
}
