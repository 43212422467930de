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

/// A smaller difference, in seconds, may be the answer's travel time, and no service refuses it.
const TOLERANCE: i64 = 120;

/// This machine's clock, plus the correction that a server's refusal showed. Clones share it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Clock(Arc<AtomicI64>);

impl Clock {
    /// The seconds that are added to this machine's time.
    pub(crate) fn offset(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Takes the time from the `Date` of a refusal. Other answers are ignored, so that a cache or a proxy
    /// with a wrong clock cannot spoil signatures that work.
    pub(crate) fn learn_from(&self, response: &HttpResponse) {
        if !may_be_about_the_time(response.status().as_u16()) {
            return;
        }
        let date = response.headers().get("date").map(|date| DateTime::from_str(date, Format::HttpDate));
        let Some(Ok(date)) = date else { return };
        let offset = date.secs() - DateTime::from(SystemTime::now()).secs();
        if (offset - self.offset()).abs() > TOLERANCE {
            tracing::info!("AWS' clock is {offset:+} s from this machine's; signing with AWS' time");
            self.0.store(offset, Ordering::Relaxed);
        }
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
