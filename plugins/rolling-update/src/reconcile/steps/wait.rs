//! How a step waits: under the lock, with a deadline, and open to a pause or a stop.

use std::time::Duration;

use kops_cli::Error;
use kops_model::duration::show;
use kops_roll::{
    Frontend, Interrupt, WaitKind,
    event::{Event, Outcome},
    until_interrupted,
};
use tokio::time::{Instant, sleep};

use super::{EarlyEnd, Steps, failed};

const POLL_INTERVAL: Duration = Duration::from_secs(3);

impl Steps<'_> {
    /// Tries a read until it succeeds. Giving up at the first error would leave the cluster half upgraded.
    pub(super) async fn read<T>(&self, read: impl AsyncFn() -> Result<T, Error>) -> Result<T, EarlyEnd> {
        self.wait_for(WaitKind::Outage, async || read().await.map_err(no_answer)).await
    }

    pub(super) async fn wait_for<T>(
        &self,
        kind: WaitKind,
        look: impl AsyncFn() -> Result<T, String>,
    ) -> Result<T, EarlyEnd> {
        self.poll(kind, look).await?.map_err(failed)
    }

    /// Repeats `look`, whose error says what is awaited. The inner error is that `--validation-timeout` ran out.
    pub(super) async fn poll<T>(
        &self,
        kind: WaitKind,
        look: impl AsyncFn() -> Result<T, String>,
    ) -> Result<Result<T, String>, EarlyEnd> {
        let limit = self.upgrade.job.policy.validation_timeout;
        let (mut waited, mut last_message) = (Duration::ZERO, String::new());
        loop {
            let began = Instant::now();
            let message = match self.interruptible(self.series.hold_during(look())).await? {
                Ok(value) => return Ok(Ok(value)),
                Err(message) => message,
            };
            waited += began.elapsed();
            if waited >= limit {
                return Ok(Err(format!("gave up after waiting {} for {message}", show(limit))));
            }
            if message != last_message {
                self.console.emit(Event::Waiting {
                    group: None,
                    instance: None,
                    kind,
                    message: message.clone(),
                });
            }
            self.interruptible(sleep(POLL_INTERVAL)).await?;
            waited += POLL_INTERVAL;
            self.check_may_go_on(&message).await?;
            last_message = message;
        }
    }

    pub(super) async fn check_may_go_on(&self, next: &str) -> Result<(), EarlyEnd> {
        let checked = self.interruptible(self.series.check_may_go_on(next)).await?;
        checked.map_err(|(outcome, why)| EarlyEnd::Other(outcome, Some(why)))
    }

    pub(super) async fn interruptible<T>(&self, work: impl Future<Output = T>) -> Result<T, EarlyEnd> {
        let timeout = self.upgrade.job.policy.timeout;
        until_interrupted(self.stop.requested(), self.began, timeout, work).await.map_err(interrupted)
    }
}

fn interrupted(interrupt: Interrupt) -> EarlyEnd {
    match interrupt {
        Interrupt::Stopped => EarlyEnd::Other(Outcome::Stopped, None),
        Interrupt::TimedOut(limit) => {
            failed(format!("the reconcile did not finish within --timeout {}", show(limit)))
        }
    }
}

pub(super) fn no_answer(error: Error) -> String {
    format!("a good answer: {}", error.message)
}
