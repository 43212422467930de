//! One cache of credentials for all clients. Unlike the SDK's, it can be told that they have expired.

use std::{
    error::Error,
    sync::{Arc, Once},
    time::{Duration, SystemTime},
};

use aws_config::{Region, sts::AssumeRoleProvider};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, error::CredentialsError, future},
};
use aws_smithy_async::time::TimeSource;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::error::ErrorMetadata;
use kops_model::{Fault, FaultKind};
use tokio::sync::Mutex;

use crate::{Failure, clock::Clock, identity::Identity, transport::Transport};

/// How long before their end credentials are replaced.
const MARGIN: Duration = Duration::from_secs(300);
/// How long a failed fetch stands, so that concurrent calls do not each repeat it.
const PAUSE: Duration = Duration::from_secs(2);
/// Long enough for a credential process to ask its user for a code.
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Where credentials come from.
#[derive(Debug)]
pub(crate) enum Source {
    User { transport: Transport, region: Option<Region>, logged: Once },
    Role { arn: String, provider: Box<AssumeRoleProvider>, base: Keys },
    Fixed(Credentials),
}

impl Source {
    async fn fetch(&self) -> Result<Credentials, Failure> {
        match self {
            Self::Fixed(credentials) => Ok(credentials.clone()),
            Self::User { transport, region, logged } => {
                let identity = Identity::choose().await?;
                logged.call_once(|| tracing::info!("AWS credentials: {identity}"));
                identity.credentials(transport, region.clone()).await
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

/// Why `what` happened, from the error of one of the SDK's providers.
pub(crate) fn explain(what: &str, error: &CredentialsError, advice: &str) -> Failure {
    let causes = || std::iter::successors(error.source(), |&error| error.source());
    let code = causes().find_map(|cause| cause.downcast_ref::<ErrorMetadata>()?.code());
    let failure = match code {
        Some(code) => Failure::answered(0, code, "", None),
        None if causes().any(|cause| cause.is::<ConnectorError>()) => Failure::new(FaultKind::Transient, ""),
        None => Failure::new(FaultKind::Credentials, ""),
    };
    let cause = Fault::caused_by(failure.kind, "", error.source().unwrap_or(error)).cause;
    let cause =
        cause.replace("an error occurred while loading credentials: ", "").replace("service error: ", "");
    Failure { cause: cause.into(), ..failure }.of_credentials(what, advice)
}

#[derive(Debug)]
struct Held {
    outcome: Result<Credentials, Failure>,
    /// By the wall clock, which unlike a monotonic one goes on while a laptop sleeps.
    until: Option<SystemTime>,
}

/// The cache. Clones share it.
#[derive(Debug, Clone)]
pub(crate) struct Keys(Arc<(Source, Mutex<Option<Held>>, Clock)>);

impl Keys {
    pub(crate) fn new(source: Source, clock: Clock) -> Self {
        Self(Arc::new((source, Mutex::default(), clock)))
    }

    /// Credentials that are good for now.
    pub(crate) async fn get(&self) -> Result<Credentials, Failure> {
        let (source, held, clock) = &*self.0;
        let mut held = held.lock().await;
        if let Some(held) = held.as_ref().filter(|held| held.until.is_none_or(|until| clock.now() < until)) {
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
        held.insert(choose(fetched, old, clock.now())).outcome.clone()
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
        (Ok(_), _) => Err(expired("; log in again, or check this machine's clock".into())),
        (Err(failure), Some(_)) => {
            Err(Failure { cause: expired(format!(", and {failure}")).cause, ..failure })
        }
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
    use crate::identity::none_found;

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
