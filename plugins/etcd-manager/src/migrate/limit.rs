//! What ends a run early: a signal, or the one deadline that `--timeout` sets for all its steps.

use std::{fmt, time::Duration};

use kops_cli::{Error, Exit, Stop};
use kops_model::duration::show;
use tokio::time::{Instant, sleep};

pub(super) struct Limit {
    pub(super) stop: Stop,
    pub(super) began: Instant,
    pub(super) timeout: Option<Duration>,
}

/// Why a step was given up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Cut {
    Stopped,
    TimedOut(Duration),
}

impl Limit {
    pub(super) fn new(stop: Stop, timeout: Option<Duration>) -> Self {
        Self { stop, began: Instant::now(), timeout }
    }

    /// What is left of `--timeout`.
    pub(super) fn remaining(&self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.saturating_sub(self.began.elapsed()))
    }

    /// Why the run must end now, if it must.
    pub(super) fn cut(&self) -> Option<Cut> {
        match self.timeout {
            _ if self.stop.is_requested() => Some(Cut::Stopped),
            Some(timeout) if self.began.elapsed() >= timeout => Some(Cut::TimedOut(timeout)),
            _ => None,
        }
    }

    /// Resolves once the run must end.
    pub(super) async fn reached(&self) -> Cut {
        if let Some(cut) = self.cut() {
            return cut;
        }
        tokio::select! {
            biased;
            () = self.stop.requested() => Cut::Stopped,
            () = sleep(self.remaining().unwrap_or_default()), if self.timeout.is_some() => {
                Cut::TimedOut(self.timeout.unwrap_or_default())
            }
        }
    }

    /// Runs `work` until it ends or the run must.
    pub(super) async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T, Cut> {
        tokio::select! {
            biased;
            cut = self.reached() => Err(cut),
            value = work => Ok(value),
        }
    }

    /// [`Limit::run`], for what comes before the first change.
    pub(super) async fn read<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        self.run(work).await.unwrap_or_else(|cut| match cut {
            Cut::Stopped => Err(Error::new(Exit::Stopped, "stopped; nothing was changed")),
            Cut::TimedOut(_) => Err(Error::new(Exit::Unknown, format!("{cut}; nothing was changed"))),
        })
    }
}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => f.write_str("the run was stopped"),
            Self::TimedOut(timeout) => {
                write!(f, "the run did not finish within --timeout {}", show(*timeout))
            }
        }
    }
}
