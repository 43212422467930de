//! The time by AWS' clock. AWS refuses a signature whose time is more than a few minutes off its own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::SystemTime,
};

use aws_smithy_async::time::TimeSource;
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_types::{DateTime, date_time::Format};
use jiff::{SignedDuration, Timestamp};

/// A smaller error, in seconds, is refused by no service.
const SIGNING_TOLERANCE: i64 = 120;
/// A smaller error, in seconds, may be the answer's travel time.
const READING_TOLERANCE: i64 = 20;

/// This machine's clock, and how far answers have shown AWS' to be from it. Clones share that.
#[derive(Debug, Clone, Default)]
pub(crate) struct Clock {
    /// The seconds to add for a signature. Only refusals change it, so that a cache or a proxy with a wrong
    /// clock cannot spoil signatures that work.
    signing: Arc<AtomicI64>,
    /// The seconds by which the times in answers are ahead.
    reading: Arc<AtomicI64>,
}

/// How many seconds the `Date` of a `response` that has just begun to arrive is ahead of this machine.
fn lead(response: &HttpResponse) -> Option<i64> {
    let date = DateTime::from_str(response.headers().get("date")?, Format::HttpDate).ok()?;
    Some(date.secs() - DateTime::from(SystemTime::now()).secs())
}

impl Clock {
    /// The seconds that are added to this machine's time for a signature.
    pub(crate) fn offset(&self) -> i64 {
        self.signing.load(Ordering::Relaxed)
    }

    /// Corrects the time of signatures, if `response` is a refusal whose `Date` shows it to be wrong.
    pub(crate) fn learn_from_refusal(&self, response: &HttpResponse) {
        if may_be_about_the_time(response.status().as_u16())
            && let Some(lead) = lead(response)
            && (lead - self.offset()).abs() > SIGNING_TOLERANCE
        {
            tracing::info!("AWS' clock is {lead:+} s from this machine's; signing with AWS' time");
            self.signing.store(lead, Ordering::Relaxed);
        }
    }

    /// Notes the `Date` of an answer whose times will go through [`Clock::to_local`].
    pub(crate) fn learn_from_answer(&self, response: &HttpResponse) {
        if let Some(lead) = lead(response)
            && (lead - self.reading.load(Ordering::Relaxed)).abs() > READING_TOLERANCE
        {
            self.reading.store(lead, Ordering::Relaxed);
        }
    }

    /// What this machine's clock showed at a `time` that AWS reports. Without this, a clock that is fast
    /// would make an instance that is still booting look overdue.
    pub(crate) fn to_local(&self, time: Timestamp) -> Timestamp {
        time.checked_sub(SignedDuration::from_secs(self.reading.load(Ordering::Relaxed))).unwrap_or(time)
    }
}

/// Whether a wrong time can cause this status. The codes differ by service, and a `HEAD` gets none.
pub(crate) fn may_be_about_the_time(status: u16) -> bool {
    matches!(status, 400 | 401 | 403)
}

impl TimeSource for Clock {
    fn now(&self) -> SystemTime {
        let local = SystemTime::now();
        let mut corrected = DateTime::from(local);
        corrected.set_seconds(corrected.secs() + self.offset());
        corrected.try_into().unwrap_or(local)
    }
}
