//! Keeps our calls within Hetzner's limit, which the cluster's own controllers share.

use std::time::Duration;

use http::HeaderMap;
use tokio::time::Instant;

/// A project gets this many calls an hour, unless its responses say otherwise.
const DEFAULT_LIMIT: u32 = 3600;
/// So many calls go out at once. That is enough for a check or a dump.
const BURST: u32 = 20;

/// When calls may go out. Beyond a burst we take two thirds of the project's rate, and a quarter once its
/// reserve is down to a sixth.
#[derive(Debug)]
pub(super) struct Pace {
    interval: Duration,
    burst: u32,
    /// When the calls so far will have been paid for.
    paid_up: Instant,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            interval: Duration::from_hours(1) / DEFAULT_LIMIT * 3 / 2,
            burst: BURST,
            paid_up: Instant::now(),
        }
    }
}

impl Pace {
    /// How long a call must still wait. If that is not at all, the call is counted. A write never waits,
    /// since the decision that it rests on would go stale.
    pub(super) fn wait_for_turn(&mut self, is_write: bool) -> Option<Duration> {
        let now = Instant::now();
        let wait = self.paid_up.duration_since(now).saturating_sub(self.interval * (self.burst - 1));
        if !wait.is_zero() && !is_write {
            return Some(wait);
        }
        self.paid_up = self.paid_up.max(now) + self.interval;
        None
    }

    pub(super) fn observe(&mut self, headers: &HeaderMap) {
        let number = |name| headers.get(name)?.to_str().ok()?.parse::<u32>().ok();
        let (Some(limit @ 1..), Some(remaining)) = (number("ratelimit-limit"), number("ratelimit-remaining"))
        else {
            return;
        };
        let (per_call, is_low) = (Duration::from_hours(1) / limit, remaining < limit / 6);
        (self.interval, self.burst) =
            if is_low { (per_call * 4, BURST / 4) } else { (per_call * 3 / 2, BURST) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many reads go out in ten minutes.
    async fn reads(mut pace: Pace) -> u32 {
        let (began, mut count) = (Instant::now(), 0);
        while began.elapsed() < Duration::from_mins(10) {
            match pace.wait_for_turn(false) {
                Some(wait) => tokio::time::sleep(wait).await,
                None => count += 1,
            }
        }
        count
    }

    #[tokio::test(start_paused = true)]
    async fn the_controllers_keep_a_third_of_the_calls_and_more_when_few_are_left() {
        assert_eq!(reads(Pace::default()).await, 400 + BURST - 1);
        let mut pace = Pace::default();
        let headers = [("ratelimit-limit", 3600), ("ratelimit-remaining", 500)];
        pace.observe(
            &headers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.into())).collect(),
        );
        assert_eq!(reads(pace).await, 100 + 50 + BURST / 4 - 1);
    }
}
