//! Finds the user's credentials where kOps would.
//!
//! kOps uses AWS' SDK for Go. The one for Rust knows fewer variables and ranks the sources differently, so
//! left to itself it could sign as someone else.

use std::{
    error::Error,
    fmt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use aws_config::{
    BehaviorVersion, ConfigLoader, Region, SdkConfig, profile::ProfileSet, timeout::TimeoutConfig,
};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, error::CredentialsError},
};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::error::ErrorMetadata;
use aws_types::os_shim_internal::{Env, Fs};
use kops_model::{Fault, FaultKind, variable};

use super::{
    failure::{Failure, causes},
    transport::Transport,
};

/// The settings by which a profile gets credentials other than its own keys.
const PROFILE_SOURCES: [&str; 6] =
    ["role_arn", "credential_source", "sso_session", "sso_start_url", "login_session", "credential_process"];

fn first_variable(names: [&str; 2]) -> Option<String> {
    names.into_iter().find_map(variable::text)
}

fn profile_name() -> String {
    first_variable(["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]).unwrap_or_else(|| "default".into())
}

/// The SDK's own loader, on the chosen profile and kept from asking the metadata service for a region.
pub(crate) fn loader(transport: &Transport, region: Option<Region>) -> ConfigLoader {
    aws_config::defaults(BehaviorVersion::latest())
        .http_client(transport.clone())
        .profile_name(profile_name())
        .region(region.unwrap_or(Region::from_static("us-east-1")))
}

/// The chosen profile, as the shared files have it now.
pub(crate) struct Profile {
    pub(crate) name: String,
    /// Absent if the files cannot be parsed. The SDK says why, should credentials be needed from them.
    files: Option<ProfileSet>,
}

impl Profile {
    pub(crate) async fn read() -> Self {
        let (name, fs, env, paths) = (profile_name(), Fs::real(), Env::real(), Default::default());
        let files = aws_config::profile::load(&fs, &env, &paths, Some(name.clone().into())).await;
        Self { name, files: files.ok() }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.files.as_ref()?.get(key).filter(|value| !value.is_empty())
    }

    fn is_missing(&self) -> bool {
        self.files.as_ref().is_some_and(|files| files.get_profile(&self.name).is_none())
    }

    /// Its own keys, unless they only serve to assume a role.
    fn keys(&self) -> Option<Credentials> {
        if self.get("role_arn").is_some() {
            return None;
        }
        let (id, secret) = (self.get("aws_access_key_id")?, self.get("aws_secret_access_key")?);
        Some(Credentials::new(id, secret, self.get("aws_session_token").map(Into::into), None, "profile"))
    }
}

fn keys_in_environment() -> Option<Credentials> {
    let id = first_variable(["AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY"])?;
    let secret = first_variable(["AWS_SECRET_ACCESS_KEY", "AWS_SECRET_KEY"])?;
    Some(Credentials::new(id, secret, variable::text("AWS_SESSION_TOKEN"), None, "environment"))
}

/// Where the user's credentials come from, in the order of precedence.
pub(crate) enum Identity {
    Environment(Credentials),
    WebToken { token_file: PathBuf, role: String },
    ProfileKeys { profile: String, keys: Credentials },
    Profile(String),
    Container,
    Instance,
}

impl Identity {
    pub(crate) async fn choose() -> Result<Self, Failure> {
        let refuse = |cause: String| Failure::new(FaultKind::Credentials, cause);
        if let Some(keys) = keys_in_environment() {
            return Ok(Self::Environment(keys));
        }
        if let Some(token_file) = variable::path("AWS_WEB_IDENTITY_TOKEN_FILE") {
            let role = variable::text("AWS_ROLE_ARN")
                .ok_or_else(|| refuse("AWS_WEB_IDENTITY_TOKEN_FILE is set and AWS_ROLE_ARN is not".into()))?;
            return Ok(Self::WebToken { token_file, role });
        }
        let profile = Profile::read().await;
        // A mistyped name must not lead on to the machine's own role.
        if profile.is_missing() && variable::text("AWS_PROFILE").is_some() {
            let name = profile.name;
            return Err(refuse(format!(
                "no AWS credentials found for the profile {name:?}, which does not exist; check AWS_PROFILE"
            )));
        }
        if let Some(keys) = profile.keys() {
            return Ok(Self::ProfileKeys { profile: profile.name, keys });
        }
        if profile.files.is_none() || PROFILE_SOURCES.iter().any(|key| profile.get(key).is_some()) {
            return Ok(Self::Profile(profile.name));
        }
        match first_variable(["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"])
        {
            Some(_) => Ok(Self::Container),
            None => Ok(Self::Instance),
        }
    }

    pub(crate) async fn credentials(
        self,
        transport: &Transport,
        region: Option<Region>,
    ) -> Result<Credentials, Failure> {
        let timeouts = TimeoutConfig::builder().operation_attempt_timeout(Duration::from_secs(7));
        let loader = loader(transport, region).timeout_config(timeouts.build());
        match self {
            Self::Environment(keys) | Self::ProfileKeys { keys, .. } => Ok(keys),
            Self::WebToken { token_file, role } => {
                let config = loader.no_credentials().load().await;
                assume_with_token(&config, token_file, &role).await.map_err(|failure| {
                    let what =
                        format!("the role {role} could not be assumed (sts:AssumeRoleWithWebIdentity)");
                    failure.for_credentials(&what, "check AWS_ROLE_ARN and AWS_WEB_IDENTITY_TOKEN_FILE")
                })
            }
            // For these three the SDK's chain has the same order. A new chain reads the files again, and
            // so sees a login that happened since.
            Self::Profile(_) | Self::Container | Self::Instance => {
                let chain = loader.load().await.credentials_provider().ok_or_else(none_found)?;
                chain.provide_credentials().await.map_err(|error| match error {
                    CredentialsError::CredentialsNotLoaded(_) => none_found(),
                    error => provider_failure(
                        "no AWS credentials could be loaded",
                        &error,
                        "check the profile or log in again",
                    ),
                })
            }
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Environment(_) => f.write_str("the keys in the environment"),
            Self::WebToken { role, .. } => write!(f, "the role {role}, by web identity"),
            Self::ProfileKeys { profile, .. } | Self::Profile(profile) => {
                write!(f, "the profile {profile:?}")
            }
            Self::Container => f.write_str("the container's role"),
            Self::Instance => f.write_str("the instance's role, since nothing else is configured"),
        }
    }
}

async fn assume_with_token(
    config: &SdkConfig,
    token_file: PathBuf,
    role: &str,
) -> Result<Credentials, Failure> {
    let token = tokio::fs::read_to_string(&token_file).await.map_err(|error| {
        Failure::new(FaultKind::Credentials, format!("{}: {error}", token_file.display()))
    })?;
    let session = variable::text("AWS_ROLE_SESSION_NAME").unwrap_or_else(|| "kops-plugins".into());
    let request = aws_sdk_sts::Client::new(config).assume_role_with_web_identity();
    let answer =
        request.role_arn(role).role_session_name(session).web_identity_token(token.trim()).send().await?;
    let keys =
        answer.credentials.ok_or_else(|| Failure::new(FaultKind::Transient, "the answer has no keys"))?;
    let expiry = SystemTime::try_from(keys.expiration).ok();
    Ok(Credentials::new(keys.access_key_id, keys.secret_access_key, Some(keys.session_token), expiry, "sts"))
}

/// The failure of one of the SDK's credential providers. `what` says what could not be done.
pub(crate) fn provider_failure(what: &str, error: &CredentialsError, advice: &str) -> Failure {
    let code = causes(error).find_map(|cause| cause.downcast_ref::<ErrorMetadata>()?.code());
    let failure = match code {
        Some(code) => Failure::from_response(0, code, "", None),
        None if causes(error).any(|cause| cause.is::<ConnectorError>()) => {
            Failure::new(FaultKind::Transient, "")
        }
        None => Failure::new(FaultKind::Credentials, ""),
    };
    let cause = Fault::caused_by(failure.kind, "", error.source().unwrap_or(error)).cause;
    let cause =
        cause.replace("an error occurred while loading credentials: ", "").replace("service error: ", "");
    Failure { cause: cause.into(), ..failure }.for_credentials(what, advice)
}

pub(crate) fn none_found() -> Failure {
    let profile = first_variable(["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]);
    let profile = profile.map(|name| format!(" for the profile {name:?}")).unwrap_or_default();
    let advice = "log in, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    Failure::new(FaultKind::Credentials, format!("no AWS credentials found{profile}; {advice}"))
}
