//! What ends a run early: a signal, or the one deadline that `--timeout` sets for all its steps.

use std::{future::pending, time::Duration};

use futures::future::LocalBoxFuture;
use kops_cli::Stop;
use kops_model::duration::show;
pub(super) use kops_roll::Interrupt;
use tokio::time::Instant;

/// Tells whether the user has asked for a stop.
pub(super) trait StopSignal {
    fn is_requested(&self) -> bool;
    /// Resolves once a stop has been asked for, and at once ever after.
    fn requested(&self) -> LocalBoxFuture<'_, ()>;
}

impl StopSignal for Stop {
    fn is_requested(&self) -> bool {
        Stop::is_requested(self)
    }

    fn requested(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(Stop::requested(self))
    }
}

/// The two sources of an [`Interrupt`]: the stop signal and the deadline.
pub(super) struct Interrupts {
    stop: Box<dyn StopSignal>,
    pub(super) began: Instant,
    timeout: Option<Duration>,
}

impl Interrupts {
    pub(super) fn new(stop: impl StopSignal + 'static, timeout: Option<Duration>) -> Self {
        Self { stop: Box::new(stop), began: Instant::now(), timeout }
    }

    /// Why the run must end now, if it must.
    pub(super) fn current(&self) -> Option<Interrupt> {
        if self.stop.is_requested() {
            return Some(Interrupt::Stopped);
        }
        let timeout = self.timeout?;
        (self.began.elapsed() >= timeout).then_some(Interrupt::TimedOut(timeout))
    }

    /// Runs `work` until it finishes or the run must end. Past the deadline it does not even start.
    pub(super) async fn race<T>(&self, work: impl Future<Output = T>) -> Result<T, Interrupt> {
        if let Some(interrupt) = self.current() {
            return Err(interrupt);
        }
        kops_roll::until_interrupted(self.stop.requested(), self.began, self.timeout, work).await
    }

    /// Resolves once the run must end.
    pub(super) async fn wait(&self) -> Interrupt {
        let Err(interrupt) = self.race(pending::<std::convert::Infallible>()).await;
        interrupt
    }
}

pub(super) fn describe(interrupt: Interrupt) -> String {
    match interrupt {
        Interrupt::Stopped => "the run was stopped".into(),
        Interrupt::TimedOut(timeout) => format!("the run did not finish within --timeout {}", show(timeout)),
    }
}
