//! One cache of credentials for all clients. Unlike the SDK's, it can be told that they have expired.

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_config::{Region, sts::AssumeRoleProvider, timeout::TimeoutConfig};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, error::CredentialsError, future},
};
use aws_smithy_runtime_api::client::result::ConnectorError;
use kops_model::{Fault, FaultKind, variable};
use tokio::sync::Mutex;

use crate::{Failure, session::loader, transport::Transport};

/// How long before their end credentials are replaced.
const MARGIN: Duration = Duration::from_secs(300);
/// How long a failed fetch stands, so that concurrent calls do not each repeat it.
const PAUSE: Duration = Duration::from_secs(2);
/// Long enough for a credential process to ask its user for a code.
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Where credentials come from.
#[derive(Debug)]
pub(crate) enum Source {
    Chain(Transport, Option<Region>),
    Role { arn: String, provider: Box<AssumeRoleProvider>, base: Keys },
    Fixed(Credentials),
}

impl Source {
    async fn fetch(&self) -> Result<Credentials, Failure> {
        match self {
            Self::Fixed(credentials) => Ok(credentials.clone()),
            // A chain reads the profile once. A new one sees keys that another tool has written since.
            Self::Chain(transport, region) => {
                let timeouts = TimeoutConfig::builder().operation_attempt_timeout(Duration::from_secs(7));
                let config = loader(transport, region.clone()).timeout_config(timeouts.build()).load().await;
                let chain = config.credentials_provider().ok_or_else(none_found)?;
                chain.provide_credentials().await.map_err(|error| match error {
                    CredentialsError::CredentialsNotLoaded(_) => none_found(),
                    error => explain(
                        "no AWS credentials could be loaded",
                        &error,
                        "check the profile or log in again",
                    ),
                })
            }
            Self::Role { arn, provider, base } => {
                let used = Box::pin(base.get()).await?;
                let mut assumed = provider.provide_credentials().await;
                if assumed.is_err() && Box::pin(base.renew(&used)).await {
                    assumed = provider.provide_credentials().await;
                }
                let what = format!("the role {arn} could not be assumed (sts:AssumeRole)");
                assumed.map_err(|error| {
                    explain(&what, &error, "check KOPS_AWS_ROLE_ARN and the role's trust policy")
                })
            }
        }
    }
}

fn none_found() -> Failure {
    let profile =
        variable::text("AWS_PROFILE").map(|name| format!(" for the profile {name:?}")).unwrap_or_default();
    let advice = "log in, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    Failure::new(FaultKind::Credentials, format!("no AWS credentials found{profile}; {advice}"))
}

fn explain(what: &str, error: &CredentialsError, advice: &str) -> Failure {
    let unreachable = std::iter::successors(error.source(), |&error| error.source())
        .any(|error| error.is::<ConnectorError>());
    let kind = if unreachable { FaultKind::Transient } else { FaultKind::Credentials };
    let cause = Fault::caused_by(kind, "", error.source().unwrap_or(error)).cause;
    let cause =
        cause.replace("an error occurred while loading credentials: ", "").replace("service error: ", "");
    Failure::new(kind, format!("{what}: {cause}; {advice}"))
}

#[derive(Debug)]
struct Held {
    outcome: Result<Credentials, Failure>,
    /// By the wall clock, which unlike a monotonic one goes on while a laptop sleeps.
    until: Option<SystemTime>,
}

/// The cache. Clones share it.
#[derive(Debug, Clone)]
pub(crate) struct Keys(Arc<(Source, Mutex<Option<Held>>)>);

impl Keys {
    pub(crate) fn new(source: Source) -> Self {
        Self(Arc::new((source, Mutex::default())))
    }

    /// Credentials that are good for now.
    pub(crate) async fn get(&self) -> Result<Credentials, Failure> {
        let (source, held) = &*self.0;
        let mut held = held.lock().await;
        if let Some(held) =
            held.as_ref().filter(|held| held.until.is_none_or(|until| SystemTime::now() < until))
        {
            return held.outcome.clone();
        }
        let fetched =
            tokio::time::timeout(FETCH_TIMEOUT, Box::pin(source.fetch())).await.unwrap_or_else(|_| {
                Err(Failure::new(
                    FaultKind::Credentials,
                    "the source of AWS credentials did not answer in time",
                ))
            });
        let old = held.take().and_then(|held| held.outcome.ok());
        held.insert(choose(fetched, old, SystemTime::now())).outcome.clone()
    }

    /// Drops `refused`, which AWS calls expired, and says whether the source has others.
    pub(crate) async fn renew(&self, refused: &Credentials) -> bool {
        let same = |other: &Credentials| {
            (other.access_key_id(), other.session_token())
                == (refused.access_key_id(), refused.session_token())
        };
        self.0.1.lock().await.take_if(|held| held.outcome.as_ref().is_ok_and(same));
        self.get().await.is_ok_and(|fresh| !same(&fresh))
    }
}

/// What to hold after a fetch. If an early refresh fails, the old credentials serve to their end.
fn choose(fetched: Result<Credentials, Failure>, old: Option<Credentials>, now: SystemTime) -> Held {
    let ended = |credentials: &Credentials| credentials.expiry().is_some_and(|end| end <= now);
    let expired = |detail: String| {
        Failure::new(FaultKind::Credentials, format!("the AWS credentials have expired{detail}"))
    };
    let outcome = match (fetched, old) {
        (Ok(fresh), _) if !ended(&fresh) => {
            let life = fresh.expiry().and_then(|end| end.duration_since(now).ok());
            return Held { until: life.map(|life| now + (life - MARGIN.min(life / 2))), outcome: Ok(fresh) };
        }
        (_, Some(old)) if !ended(&old) => Ok(old),
        (Ok(_), _) => Err(expired("; log in again".into())),
        (Err(failure), Some(_)) => Err(Failure { kind: failure.kind, ..expired(format!(", and {failure}")) }),
        (Err(failure), None) => Err(failure),
    };
    Held { outcome, until: Some(now + PAUSE) }
}

impl ProvideCredentials for Keys {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async { self.get().await.map_err(CredentialsError::provider_error) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn ending(seconds: u64) -> Credentials {
        Credentials::new("id", "secret", None, Some(at(seconds)), "test")
    }

    #[test]
    fn credentials_are_replaced_before_their_end() {
        assert_eq!(choose(Ok(ending(3600)), None, at(0)).until, Some(at(3300)));
        assert_eq!(choose(Ok(ending(60)), None, at(0)).until, Some(at(30)));
    }

    #[test]
    fn old_credentials_outlive_a_failed_refresh_until_they_expire() {
        assert!(choose(Err(none_found()), Some(ending(60)), at(59)).outcome.is_ok());
        let failure = choose(Err(none_found()), Some(ending(60)), at(60)).outcome.unwrap_err();
        assert!(failure.to_string().contains("expired"));
    }

    #[test]
    fn credentials_that_arrive_expired_are_called_so() {
        assert!(choose(Ok(ending(1)), None, at(2)).outcome.unwrap_err().to_string().contains("expired"));
    }
}
