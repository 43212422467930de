//! The user's AWS settings and credentials, shared by every client.

use std::{
    path::PathBuf,
    sync::{Arc, Once},
};

use aws_config::{
    BehaviorVersion, Region, SdkConfig, identity::IdentityCache, meta::region::ProvideRegion,
    profile::ProfileFileRegionProvider, retry::RetryConfig,
    stalled_stream_protection::StalledStreamProtectionConfig, sts::AssumeRoleProvider,
    timeout::TimeoutConfig,
};
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_smithy_async::time::SystemTimeSource;
use aws_types::{sdk_config::Builder, service_config::ServiceConfigKey};
use futures::future::BoxFuture;
use kops_model::{Fault, variable};
use tokio::sync::OnceCell;

use super::{
    credentials::{CredentialCache, Source},
    failure::Failure,
    identity::{Profile, loader},
    transport::{CONNECT_TIMEOUT, CaBundle, Transport},
};
use crate::Sessions;

/// The user's AWS settings, credentials and connections. Clones share them.
#[derive(Debug, Clone)]
pub struct Session {
    config: Arc<SdkConfig>,
    region: Option<Region>,
    pub(crate) credentials: CredentialCache,
    pub(crate) transport: Transport,
}

/// The certificates to trust in place of the system's, if any are configured.
fn ca_bundle(profile: &Profile) -> Option<CaBundle> {
    if let Some(path) = variable::path("AWS_CA_BUNDLE") {
        return Some(CaBundle { setting: "AWS_CA_BUNDLE".into(), path });
    }
    let path = PathBuf::from(profile.get("ca_bundle")?);
    Some(CaBundle { setting: format!("the profile {:?}'s ca_bundle", profile.name), path })
}

async fn configured_region(profile: &Profile) -> Option<Region> {
    if let Some(name) = variable::text("AWS_REGION").or_else(|| variable::text("AWS_DEFAULT_REGION")) {
        return Some(Region::new(name));
    }
    let provider = ProfileFileRegionProvider::builder().profile_name(&profile.name).build();
    ProvideRegion::region(&provider).await.filter(|region| !region.as_ref().is_empty())
}

type Slot = OnceCell<Result<Session, Fault>>;

impl From<Session> for Sessions {
    fn from(session: Session) -> Self {
        let sessions = Self::default();
        // A new slot is empty, so this cannot fail.
        _ = sessions.slot::<Slot>().set(Ok(session));
        sessions
    }
}

impl Session {
    /// Reads the environment and the profile. Credentials are not fetched until a call needs them.
    pub async fn load() -> Result<Self, Fault> {
        Self::shared(&Sessions::default()).await
    }

    /// The AWS session in `sessions`. The first call loads it, and a failure is remembered.
    // Boxed, so that the SDK's loader is compiled here and not again in each crate that awaits it.
    pub fn shared(sessions: &Sessions) -> BoxFuture<'static, Result<Self, Fault>> {
        let slot = sessions.slot::<Slot>();
        Box::pin(async move { slot.get_or_init(Self::from_environment).await.clone() })
    }

    async fn from_environment() -> Result<Self, Fault> {
        let profile = Profile::read().await;
        let (transport, region) = (Transport::new(ca_bundle(&profile))?, configured_region(&profile).await);
        let config = Box::pin(loader(&transport, region.clone()).no_credentials().load()).await;
        let source =
            Source::User { transport: transport.clone(), region: region.clone(), logged: Once::new() };
        Ok(Self::new(config.into_builder(), region, source, transport))
    }

    /// Retries, deadlines, the clock's correction and the credential cache are ours, so the SDK's are off.
    pub(crate) fn new(config: Builder, region: Option<Region>, source: Source, transport: Transport) -> Self {
        let credentials = CredentialCache::new(source, transport.clock.clone());
        let config = config
            .http_client(transport.clone())
            .time_source(transport.clock.clone())
            .disable_clock_skew_correction(true)
            .credentials_provider(SharedCredentialsProvider::new(credentials.clone()))
            .identity_cache(IdentityCache::no_cache())
            .retry_config(RetryConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .timeout_config(
                TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).disable_read_timeout().build(),
            );
        Self { config: Arc::new(config.build()), region, credentials, transport }
    }

    /// The region that the environment or the profile names.
    pub fn region(&self) -> Option<&str> {
        self.region.as_ref().map(Region::as_ref)
    }

    /// Settings for an SDK client in `region`, whose calls are then made through [`Session::read`].
    pub fn config(&self, region: &str) -> SdkConfig {
        self.config.to_builder().region(Region::new(region.to_owned())).build()
    }

    /// The endpoint that is configured for the service with this SDK id, or for all services.
    pub fn endpoint(&self, service: &str) -> Option<String> {
        let key =
            ServiceConfigKey::builder().service_id(service).env("AWS_ENDPOINT_URL").profile("endpoint_url");
        let own =
            self.config.service_config().zip(key.build().ok()).and_then(|(all, key)| all.load_config(key));
        own.or_else(|| self.config.endpoint_url().map(str::to_owned))
    }

    /// The id of the AWS account that this session acts in. It needs no right.
    pub async fn account(&self, region: &str) -> Result<Option<String>, Failure> {
        let request = aws_sdk_sts::Client::new(&self.config(region)).get_caller_identity();
        let step = "find the account of the credentials (sts:GetCallerIdentity)";
        Ok(self.read_optional(step, || request.clone().send()).await?.account)
    }

    /// A session with a service that is not AWS. It shares the connections, and no setting, key or clock.
    pub fn elsewhere(&self, endpoint: &str, key_id: &str, secret: &str) -> Self {
        let config = SdkConfig::builder().behavior_version(BehaviorVersion::latest()).endpoint_url(endpoint);
        let source = Source::Fixed(Credentials::new(key_id, secret, None, None, "S3_ENDPOINT"));
        Self::new(config, None, source, self.transport.with_own_clock())
    }

    /// A session that acts as the role `arn`.
    pub(crate) async fn assume_role(&self, arn: &str, region: &str) -> Self {
        tracing::info!("AWS role, from KOPS_AWS_ROLE_ARN: {arn}");
        // The SDK makes this call by itself, so it also retries it and corrects its time.
        let config = self
            .config(region)
            .into_builder()
            .retry_config(RetryConfig::standard())
            .time_source(SystemTimeSource::new())
            .disable_clock_skew_correction(false)
            .build();
        let provider = Box::pin(AssumeRoleProvider::builder(arn).configure(&config).build()).await;
        let source = Source::Role {
            arn: arn.to_owned(),
            provider: Box::new(provider),
            base: self.credentials.clone(),
        };
        Self::new(self.config.to_builder(), self.region.clone(), source, self.transport.clone())
    }
}
