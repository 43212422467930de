//! Repeats a failed call, with exponential backoff.
//!
//! Most callers need only [`Backoff::retry`]. A caller that treats some errors differently from others
//! chooses each pause itself, in [`retry`]. An attempt is never cut short, so it needs its own timeout.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// The pauses between the attempts of one call, and when to give up.
///
/// Each pause is twice as long as the one before. Jitter shortens it by up to half, so that calls which
/// failed together do not come back together.
#[derive(Debug, Clone)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
    retries_left: Option<u32>,
    deadline: Option<Instant>,
}

impl Backoff {
    /// Pauses that grow from `first` to `longest`. They never run out, unless a limit is added.
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first.min(longest), longest, retries_left: None, deadline: None }
    }

    /// Allows at most `attempts`, counting the first.
    pub fn attempts(self, attempts: u32) -> Self {
        Self { retries_left: Some(attempts.saturating_sub(1)), ..self }
    }

    /// Gives up at the first failure that comes `time` or more from now.
    pub fn within(self, time: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(time), ..self }
    }

    /// How long to wait before the next attempt. `None` once a limit is reached.
    pub fn next_pause(&mut self) -> Option<Duration> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return None;
        }
        if let Some(left) = &mut self.retries_left {
            *left = left.checked_sub(1)?;
        }
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = self.next.saturating_mul(2).min(self.longest);
        Some(pause)
    }

    /// Calls `attempt` until it succeeds, a limit is reached, or its error is not retryable. Fails with
    /// the last error.
    pub async fn retry<T, E, F: Future<Output = Result<T, E>>>(
        mut self,
        attempt: impl FnMut() -> F,
        mut is_retryable: impl FnMut(&E) -> bool,
    ) -> Result<T, E> {
        retry(attempt, |error, _| if is_retryable(error) { self.next_pause() } else { None }).await
    }
}

/// Calls `attempt` until it succeeds or `choose_pause` returns `None`. Fails with the last error.
///
/// `choose_pause` gets each error, and how long the attempt took.
pub async fn retry<T, E, F: Future<Output = Result<T, E>>>(
    mut attempt: impl FnMut() -> F,
    mut choose_pause: impl FnMut(&E, Duration) -> Option<Duration>,
) -> Result<T, E> {
    loop {
        let started = Instant::now();
        let error = match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        match choose_pause(&error, started.elapsed()) {
            Some(pause) => sleep(pause).await,
            None => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Retries a call that takes 10 s and fails with the number of the attempt.
    async fn last_attempt(backoff: Backoff, is_retryable: fn(&u32) -> bool) -> u32 {
        let mut count = 0;
        let attempt = || {
            count += 1;
            async move {
                sleep(10 * SECOND).await;
                Err::<(), _>(count)
            }
        };
        backoff.retry(attempt, is_retryable).await.unwrap_err()
    }

    #[test]
    fn pauses_double_up_to_the_longest_and_jitter_takes_at_most_half() {
        let mut backoff = Backoff::new(SECOND, 5 * SECOND);
        for full in [1, 2, 4, 5, 5].map(Duration::from_secs) {
            assert!((full / 2..=full).contains(&backoff.next_pause().unwrap()));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_ends_at_either_limit_or_with_an_error_that_is_final() {
        let backoff = || Backoff::new(SECOND, SECOND);
        assert_eq!(last_attempt(backoff().attempts(4), |_| true).await, 4);
        assert_eq!(last_attempt(backoff().attempts(4).within(15 * SECOND), |_| true).await, 2);
        assert_eq!(last_attempt(backoff().attempts(4), |count| *count < 3).await, 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_success_ends_the_retries() {
        let mut results = [Err(()), Ok(1), Ok(2)].into_iter();
        let attempt = || std::future::ready(results.next().unwrap());
        assert_eq!(retry(attempt, |(), _| Some(SECOND)).await, Ok(1));
    }
}
