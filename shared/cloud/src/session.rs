//! The user's AWS settings and credentials, shared by every client.

use std::sync::Arc;

use aws_config::{
    BehaviorVersion, ConfigLoader, Region, SdkConfig, environment::EnvironmentVariableRegionProvider,
    identity::IdentityCache, meta::region::RegionProviderChain, profile::ProfileFileRegionProvider,
    retry::RetryConfig, stalled_stream_protection::StalledStreamProtectionConfig, sts::AssumeRoleProvider,
    timeout::TimeoutConfig,
};
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_types::{sdk_config::Builder, service_config::ServiceConfigKey};
use kops_model::{Fault, variable};

use crate::{
    credentials::{Keys, Source},
    transport::{CONNECT_TIMEOUT, Transport},
};

/// Settings, credentials and connections. Clones share them.
#[derive(Debug, Clone)]
pub struct Session {
    config: Arc<SdkConfig>,
    region: Option<Region>,
    pub(crate) keys: Keys,
    pub(crate) transport: Transport,
}

/// The SDK's own loader, kept from asking the instance metadata service for a region.
pub(crate) fn loader(transport: &Transport, region: Option<Region>) -> ConfigLoader {
    aws_config::defaults(BehaviorVersion::latest())
        .http_client(transport.clone())
        .region(region.unwrap_or(Region::from_static("us-east-1")))
}

impl Session {
    /// Reads the environment and the profile. Credentials are not fetched until a call needs them.
    pub async fn load() -> Result<Self, Fault> {
        let transport = Transport::new(variable::path("AWS_CA_BUNDLE").as_deref())?;
        let regions = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
            .or_else(ProfileFileRegionProvider::new());
        let region = regions.region().await.filter(|region| !region.as_ref().is_empty());
        let config = Box::pin(loader(&transport, region.clone()).no_credentials().load()).await;
        let source = Source::Chain(transport.clone(), region.clone());
        Ok(Self::new(config.into_builder(), region, Keys::new(source), transport))
    }

    /// Retries, deadlines and the credential cache are ours, so the SDK's are switched off.
    fn new(config: Builder, region: Option<Region>, keys: Keys, transport: Transport) -> Self {
        let config = config
            .credentials_provider(SharedCredentialsProvider::new(keys.clone()))
            .identity_cache(IdentityCache::no_cache())
            .retry_config(RetryConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .timeout_config(
                TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).disable_read_timeout().build(),
            );
        Self { config: Arc::new(config.build()), region, keys, transport }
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

    /// A session with a service that is not AWS. It shares the connections, and no setting or key.
    pub fn elsewhere(&self, endpoint: &str, key_id: &str, secret: &str) -> Self {
        let config = SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(self.transport.clone())
            .endpoint_url(endpoint);
        let source = Source::Fixed(Credentials::new(key_id, secret, None, None, "S3_ENDPOINT"));
        Self::new(config, None, Keys::new(source), self.transport.clone())
    }

    /// A session that acts as the role `arn`.
    pub(crate) async fn assuming(&self, arn: &str, region: &str) -> Self {
        let config = self.config(region).into_builder().retry_config(RetryConfig::standard()).build();
        let provider = Box::pin(AssumeRoleProvider::builder(arn).configure(&config).build()).await;
        let source =
            Source::Role { arn: arn.to_owned(), provider: Box::new(provider), base: self.keys.clone() };
        Self::new(self.config.to_builder(), self.region.clone(), Keys::new(source), self.transport.clone())
    }
}
