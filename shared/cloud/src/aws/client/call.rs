//! Makes calls: deadlines, retries and renewal of credentials, the same for every service.
//!
//! The SDK's retries are not used. Its retry quota runs out under steady throttling. It also has only one
//! limit on attempts, but a throttled call needs many and a dead endpoint few.

use std::time::Duration;

use kops_model::FaultKind;
use tokio::time::{Instant, timeout};

use super::{clock::may_be_clock_skew, failure::Failure, retry_budget::RetryBudget, session::Session};

/// The deadline of a write. The roll's lock counts on it.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// Ends a read whose response never stops arriving. The transport's idle timeout is much shorter.
const READ_TIMEOUT: Duration = Duration::from_secs(300);

impl Session {
    /// Makes a call that changes nothing, and retries transient failures. `step` names it in a fault.
    pub async fn read<T, E: Into<Failure>, F: Future<Output = Result<T, E>>>(
        &self,
        step: &str,
        request: impl Fn() -> F,
    ) -> Result<T, Failure> {
        self.retry(step, READ_TIMEOUT, RetryBudget::required_read(), request).await
    }

    /// Like [`Session::read`] for a call that the command can do without. It is given up sooner.
    pub(crate) async fn read_optional<T, E: Into<Failure>, F: Future<Output = Result<T, E>>>(
        &self,
        step: &str,
        request: impl Fn() -> F,
    ) -> Result<T, Failure> {
        self.retry(step, READ_TIMEOUT, RetryBudget::optional_read(), request).await
    }

    /// Like [`Session::write`], and again while it is throttled, since a throttled call has no effect.
    pub async fn write_despite_throttling<T, E: Into<Failure>, F: Future<Output = Result<T, E>>>(
        &self,
        step: &str,
        request: impl Fn() -> F,
    ) -> Result<T, Failure> {
        self.retry(step, WRITE_TIMEOUT, RetryBudget::only_for_throttling(), request).await
    }

    async fn retry<T, E: Into<Failure>, F: Future<Output = Result<T, E>>>(
        &self,
        step: &str,
        limit: Duration,
        mut budget: RetryBudget,
        request: impl Fn() -> F,
    ) -> Result<T, Failure> {
        let attempt = || self.attempt(step, limit, Box::pin(request()));
        kops_retry::retry(attempt, |failure, took| budget.pause(failure, took)).await
    }

    /// Reads every page. `request` takes a page's token and gives its items and the next token.
    pub async fn read_pages<T, E: Into<Failure>, F: Future<Output = Result<(Vec<T>, Option<String>), E>>>(
        &self,
        step: &str,
        request: impl Fn(Option<String>) -> F,
    ) -> Result<Vec<T>, Failure> {
        let (mut all, mut token, mut seen) = (Vec::new(), None, Vec::new());
        loop {
            let (items, next) = self.read(step, || request(token.clone())).await?;
            all.extend(items);
            match next.filter(|next| !next.is_empty()) {
                None => return Ok(all),
                Some(next) if seen.contains(&next) => {
                    let failure =
                        Failure::new(FaultKind::Rejected, "the server's pages go round in a circle");
                    return Err(Failure { step: step.into(), ..failure });
                }
                next => token = next,
            }
            seen.extend(token.clone());
        }
    }

    /// Sends `request` once.
    pub fn write<T, E: Into<Failure>>(
        &self,
        step: &str,
        request: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, Failure>> {
        self.attempt(step, WRITE_TIMEOUT, Box::pin(request))
    }

    /// Sends `request` once. A refusal becomes transient if the next attempt will differ: our clock has
    /// been corrected, or expired credentials have been renewed.
    async fn attempt<T, E: Into<Failure>>(
        &self,
        step: &str,
        limit: Duration,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Failure> {
        let with_step = |failure| Failure { step: step.into(), ..failure };
        // A step ends with its IAM action, in brackets.
        let action = step.rsplit_once('(').map_or(step, |(_, action)| action.trim_end_matches(')'));
        let span = tracing::info_span!("aws", otel.name = action, step, error = tracing::field::Empty);
        let credentials = self
            .credentials
            .get()
            .await
            .map_err(with_step)
            .inspect_err(|_| _ = span.record("error", "no credentials"))?;
        let (started, offset_when_signed) = (Instant::now(), self.transport.clock.offset());
        let mut result = match timeout(limit, request).await {
            Ok(answer) => answer.map_err(E::into),
            Err(_) => Err(Failure::timed_out(limit)),
        };
        let outcome = result.as_ref().map_or_else(|failure| &*failure.cause, |_| "ok");
        tracing::debug!("{step}: {outcome} ({} ms)", started.elapsed().as_millis());
        if let Err(failure) = &result {
            // AWS' message may quote the signed request, with its session token.
            match failure.status() {
                0 => span.record("error", &*failure.cause),
                status => span.record("error", format!("HTTP {status} {}", failure.code())),
            };
        }
        if let Err(failure) = &mut result {
            let clock_was_wrong =
                may_be_clock_skew(failure.status()) && self.transport.clock.offset() != offset_when_signed;
            if clock_was_wrong || failure.is_expiry() && self.credentials.renew(&credentials).await {
                failure.kind = FaultKind::Transient;
            }
        }
        result.map_err(with_step)
    }
}
