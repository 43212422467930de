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

/// No service refuses a signature whose time is off by fewer seconds than this.
const SIGNING_TOLERANCE: i64 = 120;
/// A skew of fewer seconds than this may be only the time that the response took to arrive.
const TIMESTAMP_TOLERANCE: i64 = 20;

/// This machine's clock, with its skew from AWS' clock as seen in responses. Clones share the skew.
#[derive(Debug, Clone, Default)]
pub(crate) struct Clock {
    /// The seconds to add for a signature. Only refusals change it, so that a cache or a proxy with a wrong
    /// clock cannot spoil signatures that work.
    signing: Arc<AtomicI64>,
    /// The seconds by which the times in answers are ahead.
    timestamps: Arc<AtomicI64>,
}

/// How many seconds the `Date` of a `response` that has just begun to arrive is ahead of this machine.
fn skew(response: &HttpResponse) -> Option<i64> {
    let date = DateTime::from_str(response.headers().get("date")?, Format::HttpDate).ok()?;
    Some(date.secs() - DateTime::from(SystemTime::now()).secs())
}

impl Clock {
    /// The seconds that are added to this machine's time for a signature.
    pub(crate) fn offset(&self) -> i64 {
        self.signing.load(Ordering::Relaxed)
    }

    /// Corrects the time of signatures, if `response` is a refusal whose `Date` shows it to be wrong.
    pub(crate) fn correct_signing_time(&self, response: &HttpResponse) {
        if may_be_clock_skew(response.status().as_u16())
            && let Some(skew) = skew(response)
            && (skew - self.offset()).abs() > SIGNING_TOLERANCE
        {
            tracing::info!("AWS' clock is {skew:+} s from this machine's; signing with AWS' time");
            self.signing.store(skew, Ordering::Relaxed);
        }
    }

    /// Notes the `Date` of an answer whose times will go through [`Clock::to_local`].
    pub(crate) fn correct_timestamps(&self, response: &HttpResponse) {
        if let Some(skew) = skew(response)
            && (skew - self.timestamps.load(Ordering::Relaxed)).abs() > TIMESTAMP_TOLERANCE
        {
            self.timestamps.store(skew, Ordering::Relaxed);
        }
    }

    /// What this machine's clock showed at a `time` that AWS reports. Without this, a clock that is fast
    /// would make an instance that is still booting look overdue.
    pub(crate) fn to_local(&self, time: Timestamp) -> Timestamp {
        time.checked_sub(SignedDuration::from_secs(self.timestamps.load(Ordering::Relaxed))).unwrap_or(time)
    }
}

/// Whether a wrong time can cause this status. The codes differ by service, and a `HEAD` gets none.
pub(crate) fn may_be_clock_skew(status: u16) -> bool {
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
