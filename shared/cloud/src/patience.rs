//! How often, and after what pauses, a failed call is made again.

use std::time::Duration;

use kops_model::FaultKind;

use crate::{Failure, download::SILENCE};

/// What is left of one call's allowance for failure.
pub(crate) struct Patience {
    /// How many more attempts may fail in a passing way, throttling aside.
    faults: u32,
    /// How much longer such attempts may take.
    failing: Duration,
    /// How much longer we may wait for throttling to end.
    throttled: Duration,
    /// The longest that the last pause could have been.
    backoff: Duration,
}

impl Patience {
    const LONGEST_PAUSE: Duration = Duration::from_secs(8);
    /// kOps waits up to about 190 s, over 13 attempts.
    const THROTTLING: Duration = Duration::from_secs(200);

    /// For a read that the command cannot do without.
    pub(crate) fn needed() -> Self {
        Self {
            faults: 6,
            failing: SILENCE * 2,
            throttled: Self::THROTTLING,
            backoff: Duration::from_millis(50),
        }
    }

    /// For a read whose failure costs only a check or an explanation, and should not hold the command up.
    pub(crate) fn optional() -> Self {
        Self { faults: 4, failing: SILENCE, throttled: Duration::from_secs(30), ..Self::needed() }
    }

    /// For a write, which after any other failure may have been carried out.
    pub(crate) fn only_for_throttling() -> Self {
        Self { faults: 1, ..Self::needed() }
    }

    /// How long to wait after an attempt that `took` so long to end in `failure`, if another is due.
    pub(crate) fn pause(&mut self, failure: &Failure, took: Duration) -> Option<Duration> {
        if failure.kind != FaultKind::Transient {
            return None;
        }
        self.backoff = (self.backoff * 2).min(Self::LONGEST_PAUSE);
        let pause = self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
        if failure.is_throttling() {
            self.throttled = self.throttled.checked_sub(took + pause)?;
            return Some(pause);
        }
        self.faults = self.faults.saturating_sub(1);
        // A long download that broke was not failing all that time.
        self.failing = self.failing.saturating_sub(took.min(SILENCE));
        (self.faults > 0 && !self.failing.is_zero()).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The attempts made and the seconds spent when each takes `took` to end in `failure`.
    fn spend(mut patience: Patience, failure: &Failure, took: Duration) -> (u32, u64) {
        let (mut attempts, mut total) = (1, took);
        while let Some(pause) = patience.pause(failure, took) {
            (attempts, total) = (attempts + 1, total + pause + took);
        }
        (attempts, total.as_secs())
    }

    #[test]
    fn throttling_is_waited_out_as_long_as_kops_would_and_a_denial_is_final() {
        let throttled = Failure::answered(400, "Throttling", "", None);
        for patience in [Patience::needed(), Patience::only_for_throttling()] {
            assert!(matches!(spend(patience, &throttled, Duration::ZERO), (_, 190..=200)));
        }
        let denied = Failure::answered(403, "AccessDenied", "", None);
        assert_eq!(spend(Patience::needed(), &denied, Duration::ZERO), (1, 0));
    }

    #[test]
    fn a_dead_endpoint_is_given_up_soon_and_sooner_for_an_optional_read() {
        let failure = Failure::answered(500, "InternalFailure", "", None);
        assert!(matches!(spend(Patience::needed(), &failure, Duration::ZERO), (6, 1..=3)));
        assert_eq!(spend(Patience::needed(), &failure, SILENCE), (2, 24));
        assert_eq!(spend(Patience::optional(), &failure, Duration::ZERO), (4, 0));
        assert_eq!(spend(Patience::optional(), &failure, SILENCE), (1, 12));
        assert_eq!(spend(Patience::only_for_throttling(), &failure, Duration::ZERO), (1, 0));
    }

    #[test]
    fn a_long_download_that_breaks_is_tried_again() {
        let failure = Failure::new(FaultKind::Transient, "reset");
        assert_eq!(spend(Patience::needed(), &failure, Duration::from_secs(60)).0, 2);
    }
}
