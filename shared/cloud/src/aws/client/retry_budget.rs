//! How often, and after what pauses, a failed call is made again.

use std::time::Duration;

use kops_model::FaultKind;
use kops_retry::Backoff;

use super::{download::IDLE_TIMEOUT, failure::Failure};

/// What is left of one call's retries. Throttling has a budget of its own, since it is worth a long wait.
pub(crate) struct RetryBudget {
    /// How many more attempts may end in a transient failure other than throttling.
    failures_left: u32,
    /// How much more time those attempts may take.
    failure_time_left: Duration,
    /// How much longer we wait for throttling to end.
    throttling_time_left: Duration,
    backoff: Backoff,
}

impl RetryBudget {
    /// For a read that the command cannot do without.
    pub(crate) fn required_read() -> Self {
        Self {
            failures_left: 6,
            failure_time_left: IDLE_TIMEOUT * 2,
            // kOps waits up to about 190 s, over 13 attempts.
            throttling_time_left: Duration::from_secs(200),
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(8)),
        }
    }

    /// For a read whose failure costs only a check or an explanation, and should not hold the command up.
    pub(crate) fn optional_read() -> Self {
        Self {
            failures_left: 4,
            failure_time_left: IDLE_TIMEOUT,
            throttling_time_left: Duration::from_secs(30),
            ..Self::required_read()
        }
    }

    /// For a write. After any failure but throttling, AWS may have carried it out.
    pub(crate) fn only_for_throttling() -> Self {
        Self { failures_left: 1, ..Self::required_read() }
    }

    /// How long to wait after an attempt that `took` so long to end in `failure`. `None` to give up.
    pub(crate) fn pause(&mut self, failure: &Failure, took: Duration) -> Option<Duration> {
        if failure.kind != FaultKind::Transient {
            return None;
        }
        let pause = self.backoff.next_pause()?;
        if failure.is_throttling() {
            self.throttling_time_left = self.throttling_time_left.checked_sub(took + pause)?;
            return Some(pause);
        }
        self.failures_left = self.failures_left.saturating_sub(1);
        // A long download that broke was making progress for most of its time, which does not count.
        self.failure_time_left = self.failure_time_left.saturating_sub(took.min(IDLE_TIMEOUT));
        (self.failures_left > 0 && !self.failure_time_left.is_zero()).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The attempts made and the seconds spent when each takes `took` to end in `failure`.
    fn spend(mut budget: RetryBudget, failure: &Failure, took: Duration) -> (u32, u64) {
        let (mut attempts, mut total) = (1, took);
        while let Some(pause) = budget.pause(failure, took) {
            (attempts, total) = (attempts + 1, total + pause + took);
        }
        (attempts, total.as_secs())
    }

    #[test]
    fn throttling_is_waited_out_as_long_as_kops_would_and_a_denial_is_final() {
        let throttled = Failure::from_response(400, "Throttling", "", None);
        for budget in [RetryBudget::required_read(), RetryBudget::only_for_throttling()] {
            assert!(matches!(spend(budget, &throttled, Duration::ZERO), (_, 190..=200)));
        }
        let denied = Failure::from_response(403, "AccessDenied", "", None);
        assert_eq!(spend(RetryBudget::required_read(), &denied, Duration::ZERO), (1, 0));
    }

    #[test]
    fn a_dead_endpoint_is_given_up_soon_and_sooner_for_an_optional_read() {
        let failure = Failure::from_response(500, "InternalFailure", "", None);
        assert!(matches!(spend(RetryBudget::required_read(), &failure, Duration::ZERO), (6, 1..=3)));
        assert_eq!(spend(RetryBudget::required_read(), &failure, IDLE_TIMEOUT), (2, 24));
        assert_eq!(spend(RetryBudget::optional_read(), &failure, Duration::ZERO), (4, 0));
        assert_eq!(spend(RetryBudget::optional_read(), &failure, IDLE_TIMEOUT), (1, 12));
        assert_eq!(spend(RetryBudget::only_for_throttling(), &failure, Duration::ZERO), (1, 0));
    }

    #[test]
    fn a_long_download_that_breaks_is_tried_again() {
        let failure = Failure::new(FaultKind::Transient, "reset");
        assert_eq!(spend(RetryBudget::required_read(), &failure, Duration::from_secs(60)).0, 2);
    }
}
