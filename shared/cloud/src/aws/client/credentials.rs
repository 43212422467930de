//! One cache of credentials for all clients. Unlike the SDK's, it can be told that they have expired.

use std::{
    sync::{Arc, Once},
    time::{Duration, SystemTime},
};

use aws_config::{Region, sts::AssumeRoleProvider};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, error::CredentialsError, future},
};
use aws_smithy_async::time::TimeSource;
use kops_model::FaultKind;
use tokio::sync::Mutex;

use super::{
    clock::Clock,
    failure::Failure,
    identity::{Identity, provider_failure},
    transport::Transport,
};

/// How long before they expire credentials are replaced.
const REFRESH_MARGIN: Duration = Duration::from_secs(300);
/// How long a failed fetch is cached, so that concurrent calls do not each repeat it.
const FAILURE_TTL: Duration = Duration::from_secs(2);
/// Long enough for a credential process to ask its user for a code.
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Where credentials come from.
#[derive(Debug)]
pub(crate) enum Source {
    User { transport: Transport, region: Option<Region>, logged: Once },
    Role { arn: String, provider: Box<AssumeRoleProvider>, base: CredentialCache },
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
                    provider_failure(&what, &error, "check KOPS_AWS_ROLE_ARN and the role's trust policy")
                })
            }
        }
    }
}

#[derive(Debug)]
struct Entry {
    outcome: Result<Credentials, Failure>,
    /// When to fetch again. This is by the wall clock, which unlike a monotonic one goes on while a laptop sleeps.
    until: Option<SystemTime>,
}

/// Fetches credentials when the cached ones are about to expire. Clones share the cache.
#[derive(Debug, Clone)]
pub(crate) struct CredentialCache {
    source: Arc<Source>,
    entry: Arc<Mutex<Option<Entry>>>,
    clock: Clock,
}

impl CredentialCache {
    pub(crate) fn new(source: Source, clock: Clock) -> Self {
        Self { source: Arc::new(source), entry: Arc::default(), clock }
    }

    /// Credentials that have not expired.
    pub(crate) async fn get(&self) -> Result<Credentials, Failure> {
        let mut entry = self.entry.lock().await;
        if let Some(cached) = &*entry
            && cached.until.is_none_or(|until| self.clock.now() < until)
        {
            return cached.outcome.clone();
        }
        let fetched =
            tokio::time::timeout(FETCH_TIMEOUT, Box::pin(self.source.fetch())).await.unwrap_or_else(|_| {
                Err(Failure::new(
                    FaultKind::Credentials,
                    "the source of AWS credentials did not answer in time",
                ))
            });
        let old = entry.take().and_then(|old| old.outcome.ok());
        entry.insert(next_entry(fetched, old, self.clock.now())).outcome.clone()
    }

    /// Drops `refused`, which AWS calls expired, and says whether the source has others.
    pub(crate) async fn renew(&self, refused: &Credentials) -> bool {
        let same = |other: &Credentials| {
            (other.access_key_id(), other.session_token())
                == (refused.access_key_id(), refused.session_token())
        };
        self.entry.lock().await.take_if(|entry| entry.outcome.as_ref().is_ok_and(same));
        self.get().await.is_ok_and(|fresh| !same(&fresh))
    }
}

/// What to cache after a fetch. If an early refresh fails, the old credentials are used until they expire.
fn next_entry(fetched: Result<Credentials, Failure>, old: Option<Credentials>, now: SystemTime) -> Entry {
    let has_expired = |credentials: &Credentials| credentials.expiry().is_some_and(|end| end <= now);
    let expired = |detail: String| {
        Failure::new(FaultKind::Credentials, format!("the AWS credentials have expired{detail}"))
    };
    let outcome = match (fetched, old) {
        (Ok(fresh), _) if !has_expired(&fresh) => {
            let lifetime = fresh.expiry().and_then(|end| end.duration_since(now).ok());
            return Entry {
                until: lifetime.map(|lifetime| now + (lifetime - REFRESH_MARGIN.min(lifetime / 2))),
                outcome: Ok(fresh),
            };
        }
        (_, Some(old)) if !has_expired(&old) => Ok(old),
        (Ok(_), _) => Err(expired("; log in again, or check this machine's clock".into())),
        (Err(failure), Some(_)) => {
            Err(Failure { cause: expired(format!(", and {failure}")).cause, ..failure })
        }
        (Err(failure), None) => Err(failure),
    };
    Entry { outcome, until: Some(now + FAILURE_TTL) }
}

impl ProvideCredentials for CredentialCache {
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
    use crate::aws::client::identity::none_found;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn ending(seconds: u64) -> Credentials {
        Credentials::new("id", "secret", None, Some(at(seconds)), "test")
    }

    #[test]
    fn credentials_are_replaced_before_their_end() {
        assert_eq!(next_entry(Ok(ending(3600)), None, at(0)).until, Some(at(3300)));
        assert_eq!(next_entry(Ok(ending(60)), None, at(0)).until, Some(at(30)));
    }

    #[test]
    fn old_credentials_outlive_a_failed_refresh_until_they_expire() {
        assert!(next_entry(Err(none_found()), Some(ending(60)), at(59)).outcome.is_ok());
        let failure = next_entry(Err(none_found()), Some(ending(60)), at(60)).outcome.unwrap_err();
        assert!(failure.to_string().contains("expired"));
    }

    #[test]
    fn credentials_that_arrive_expired_are_called_so() {
        assert!(next_entry(Ok(ending(1)), None, at(2)).outcome.unwrap_err().to_string().contains("expired"));
    }
}
