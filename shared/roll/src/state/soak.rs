//! What a run knows of one group's soak.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

/// The most time between two runs of `--check` during a soak.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

/// The time for which a group must be healthy without a break.
#[derive(Debug, Clone)]
pub(crate) struct Soak {
    /// The time of day at which it began.
    pub(crate) began: Timestamp,
    /// How many of the group's new nodes were ready then. Nodes that an autoscaler adds later need not be.
    pub(crate) ready_nodes: usize,
    pub(crate) healthy_for: Duration,
    /// Up to when that is counted. Absent while the clock stands still.
    counted_until: Option<Instant>,
    /// What `healthy_for` was when `--check` last began a run that passed.
    checked_at: Option<Duration>,
    /// How often the group has stopped being healthy.
    pub(crate) restarts: u32,
    /// Why it last did.
    pub(crate) last_problem: String,
    pub(crate) has_passed: bool,
}

impl Soak {
    pub(crate) fn new(began: Timestamp, ready_nodes: usize) -> Self {
        let (healthy_for, counted_until, checked_at, restarts, last_problem, has_passed) = Default::default();
        Self {
            began,
            ready_nodes,
            healthy_for,
            counted_until,
            checked_at,
            restarts,
            last_problem,
            has_passed,
        }
    }

    /// Whether its clock is running.
    pub(crate) fn is_counting(&self) -> bool {
        !self.has_passed && self.counted_until.is_some()
    }

    pub(crate) fn count_healthy_time(&mut self, now: Instant) {
        self.healthy_for += self.counted_until.replace(now).map_or(Duration::ZERO, |since| now - since);
    }

    /// Stops the clock, and keeps what it has counted.
    pub(crate) fn stop_clock(&mut self) {
        self.counted_until = None;
    }

    /// A break while the clock stands still, as in a pause, is not held against the group.
    pub(crate) fn restart(&mut self, problem: String) {
        if self.counted_until.is_some() {
            self.restarts += 1;
            self.last_problem = problem;
        }
        (self.healthy_for, self.counted_until, self.checked_at) = Default::default();
    }

    /// The check runs at the start of a soak of this `length`, at intervals, and at its end.
    pub(crate) fn check_is_due(&self, length: Duration) -> bool {
        let interval = CHECK_INTERVAL.min(length / 4);
        self.checked_at.is_none_or(|last| last < length && self.healthy_for >= length.min(last + interval))
    }

    pub(crate) fn record_check(&mut self) {
        self.checked_at = Some(self.healthy_for);
    }
}
