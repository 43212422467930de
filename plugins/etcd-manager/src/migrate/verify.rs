//! Tells a new member that has failed from one that is still starting, over a series of reads.

use std::time::Duration;

use kops_model::InstanceId;
use tokio::time::Instant;

use super::replacement_status::{DownMember, ReplacementStatus};

pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How many reads in a row must fail before the migration gives up on reading.
pub(super) const READ_TRIES: u32 = 3;
/// How long a member must be seen down without a break, unless `--validation-timeout` is shorter. It
/// gives a Node time to report in again after an outage of the API.
const MIN_DOWN_TIME: Duration = Duration::from_mins(1);

pub(super) enum Verdict {
    /// Read again.
    Pending,
    Serving,
    Error(VerifyError),
}

/// Why a group could not be verified. Only a member that has failed is a reason to revert.
pub(super) enum VerifyError {
    MemberFailed(DownMember),
    /// Its node did not load the migrated manifests.
    OldLayout,
    /// The reads showed neither that it serves nor that it has failed.
    Inconclusive,
}

/// Watches the new member of a group whose roll has ended.
pub(super) struct Verifier {
    /// When the old instance went, or when this run began to wait for the new one.
    waiting_since: Instant,
    validation_timeout: Duration,
    mode: Mode,
    reads: u32,
    unknown_in_a_row: u32,
    /// The instance that the latest reads have all shown down, and since when.
    down_since: Option<(InstanceId, Instant)>,
}

enum Mode {
    ReadOnce,
    Watch { began: Instant },
}

impl Verifier {
    /// Reads until there is a verdict, or none is to be expected.
    pub(super) fn watch(waiting_since: Instant, validation_timeout: Duration, now: Instant) -> Self {
        Self { mode: Mode::Watch { began: now }, ..Self::read_once(waiting_since, validation_timeout) }
    }

    /// One read can show that the member serves, but never that it has failed.
    pub(super) fn read_once(waiting_since: Instant, validation_timeout: Duration) -> Self {
        let mode = Mode::ReadOnce;
        Self { waiting_since, validation_timeout, mode, reads: 0, unknown_in_a_row: 0, down_since: None }
    }

    pub(super) fn has_read(&self) -> bool {
        self.reads > 0
    }

    /// How long to wait before the next read.
    pub(super) fn pause(&self) -> Duration {
        if self.has_read() { POLL_INTERVAL } else { Duration::ZERO }
    }

    pub(super) fn observe(&mut self, status: ReplacementStatus, now: Instant) -> Verdict {
        self.reads += 1;
        self.unknown_in_a_row =
            if matches!(status, ReplacementStatus::Unknown(_)) { self.unknown_in_a_row + 1 } else { 0 };
        let has_failed = self.has_failed(&status, now);
        match status {
            ReplacementStatus::Serving => Verdict::Serving,
            ReplacementStatus::OldLayout => Verdict::Error(VerifyError::OldLayout),
            ReplacementStatus::Down(down) if has_failed => Verdict::Error(VerifyError::MemberFailed(down)),
            ReplacementStatus::Down(_) | ReplacementStatus::Unknown(_) if self.gives_up(now) => {
                Verdict::Error(VerifyError::Inconclusive)
            }
            ReplacementStatus::Down(_) | ReplacementStatus::Unknown(_) => Verdict::Pending,
        }
    }

    fn has_failed(&mut self, status: &ReplacementStatus, now: Instant) -> bool {
        let ReplacementStatus::Down(down) = status else {
            self.down_since = None;
            return false;
        };
        let down_for = match &self.down_since {
            Some((instance, since)) if *instance == down.instance => now - *since,
            _ => {
                self.down_since = Some((down.instance.clone(), now));
                return false;
            }
        };
        // An instance that launched late gets its whole time too. Its age comes from the cloud's clock,
        // so the age may lengthen the wait but never shorten it.
        let had_its_time = self.is_overdue(now) && down.age.max(down_for) >= self.validation_timeout;
        had_its_time && down_for >= MIN_DOWN_TIME.min(self.validation_timeout)
    }

    fn gives_up(&self, now: Instant) -> bool {
        let Mode::Watch { began } = self.mode else { return true };
        // Without this limit, instances that the cloud keeps replacing would be watched for ever.
        let longest = self.validation_timeout.saturating_mul(3).max(POLL_INTERVAL * READ_TRIES * 2);
        (self.unknown_in_a_row >= READ_TRIES && self.is_overdue(now)) || now - began > longest
    }

    fn is_overdue(&self, now: Instant) -> bool {
        now - self.waiting_since >= self.validation_timeout
    }
}

/// Whether the hook after a replacement reads again, when read number `reads` did not show the member
/// serving. The roll has just seen the new node serve, so one bad read must not stop the migration.
pub(super) fn retry_after_replace(
    status: &ReplacementStatus,
    reads: u32,
    elapsed: Duration,
    validation_timeout: Duration,
) -> bool {
    matches!(status, ReplacementStatus::Down(_) | ReplacementStatus::Unknown(_))
        && (reads < READ_TRIES || elapsed < validation_timeout)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_mins(1);

    /// The minute at which the member counts as failed, with one read a minute and 15 minutes allowed.
    fn fails_at(read: impl Fn(u32) -> ReplacementStatus) -> Option<u32> {
        let began = Instant::now();
        let mut verifier = Verifier::watch(began, 15 * MINUTE, began);
        (0..60).find(|&minute| verifier.has_failed(&read(minute), began + minute * MINUTE))
    }

    fn down(instance: &str, age: u32) -> ReplacementStatus {
        let (instance, age) = (instance.into(), age * MINUTE);
        ReplacementStatus::Down(DownMember { instance, why: String::new(), age, api_is_down: false })
    }

    #[test]
    fn a_member_fails_only_once_it_has_had_its_whole_time_and_is_seen_down_without_a_break() {
        let unknown = || ReplacementStatus::Unknown(String::new());
        assert_eq!(fails_at(|minute| down("a", minute)), Some(15));
        assert_eq!(fails_at(|minute| if minute < 10 { unknown() } else { down("a", minute - 10) }), Some(25));
        assert_eq!(fails_at(|minute| if minute < 10 { down("a", minute) } else { down("b", 0) }), Some(25));
        assert_eq!(fails_at(|minute| if minute < 20 { unknown() } else { down("a", minute) }), Some(21));
        assert_eq!(fails_at(|minute| if minute % 2 == 0 { unknown() } else { down("a", minute) }), None);
        // Our clock is an hour ahead of the cloud's, and then far behind it.
        assert_eq!(fails_at(|minute| down("a", minute + 60)), Some(15));
        assert_eq!(fails_at(|_| down("a", 0)), Some(15));
    }
}
