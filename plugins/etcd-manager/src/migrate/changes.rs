//! Keeps a run that may have changed something from reporting that it changed nothing.
//!
//! Exit code 2, the outcomes `refused` and `error`, and the words "nothing was changed" all make that
//! promise. Every write to the store needs a [`WritePermit`], and only [`Changes`] gives one out. A
//! `Changes` exists only inside [`Changes::track`], which sees every error that leaves the run.

use std::{cell::Cell, fmt::Display};

use kops_cli::{Error, Exit};

use super::{
    limit::{self, Interrupt, Limit},
    roll::{Outcome, Summary},
};

/// Whether this run may have written to the store or terminated an instance.
pub(super) struct Changes {
    possible: Cell<bool>,
}

/// Allows one write to the store. The write counts as a change even if it fails, since its reply may
/// have been lost.
pub(super) struct WritePermit(());

/// A summary whose outcome agrees with what the run changed.
pub(super) struct FinalSummary(Summary);

impl FinalSummary {
    pub(super) fn into_inner(self) -> Summary {
        self.0
    }
}

impl Changes {
    /// Runs a command. `?` turns any error into exit 2, which becomes exit 1 here if a change came first.
    pub(super) async fn track<T>(command: impl AsyncFnOnce(&Self) -> Result<T, Error>) -> Result<T, Error> {
        let changes = Self { possible: Cell::new(false) };
        match command(&changes).await {
            Err(error) if error.exit == Exit::Unknown && changes.possible.get() => {
                Err(Error { exit: Exit::No, ..error })
            }
            result => result,
        }
    }

    pub(super) fn permit_write(&self) -> WritePermit {
        self.possible.set(true);
        WritePermit(())
    }

    pub(super) fn note_termination(&self) {
        self.possible.set(true);
    }

    /// Runs reads that a signal or `--timeout` may drop.
    pub(super) async fn read<T>(
        &self,
        limit: &Limit,
        reads: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (exit, why) = match limit.run(reads).await {
            Ok(result) => return result,
            Err(Interrupt::Stopped) => (Exit::Stopped, "stopped".into()),
            Err(timeout @ Interrupt::TimedOut(_)) => (Exit::Unknown, limit::describe(timeout)),
        };
        Err(Error::new(exit, why + self.if_unchanged("; nothing was changed")))
    }

    /// The error of a run that refuses to go on.
    pub(super) fn refusal(&self, why: impl Display) -> Error {
        Error::new(Exit::No, format!("{why}{}", self.if_unchanged(". Nothing was changed")))
    }

    pub(super) fn finalize(&self, mut summary: Summary) -> FinalSummary {
        if self.possible.get() && matches!(summary.outcome, Outcome::Refused | Outcome::Error) {
            summary.outcome = Outcome::Failed;
        }
        FinalSummary(summary)
    }

    fn if_unchanged(&self, words: &'static str) -> &'static str {
        if self.possible.get() { "" } else { words }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn exit_after_an_error(writes: bool) -> Exit {
        let command = async |changes: &Changes| {
            if writes {
                changes.permit_write();
            }
            Ok("not a number".parse::<u8>()?)
        };
        Changes::track(command).await.unwrap_err().exit
    }

    #[tokio::test]
    async fn an_error_after_a_write_does_not_exit_2() {
        assert_eq!(exit_after_an_error(false).await, Exit::Unknown);
        assert_eq!(exit_after_an_error(true).await, Exit::No);
    }
}
