//! Keeps a run that may have changed something from reporting that it changed nothing.
//!
//! Exit code 2, the outcomes `refused` and `error`, and the words "nothing was changed" all make that
//! promise. Every write to the store needs a [`WritePermit`], and only [`SideEffects`] gives one out.
//! A `SideEffects` exists only inside [`SideEffects::track`], which sees every error that leaves the run.

use std::{cell::Cell, fmt::Display};

use kops_cli::{Error, Exit};

use super::{
    interrupt::{self, Interrupt, Interrupts},
    roll::{Outcome, Summary},
};

/// Whether this run may have written to the store or terminated an instance.
pub(super) struct SideEffects {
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

impl SideEffects {
    /// Runs a command. `?` turns any error into exit 2, which becomes exit 1 here if a change came first.
    pub(super) async fn track<T>(command: impl AsyncFnOnce(&Self) -> Result<T, Error>) -> Result<T, Error> {
        let side_effects = Self { possible: Cell::new(false) };
        match command(&side_effects).await {
            Err(error) if error.exit == Exit::Unknown && side_effects.possible.get() => {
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

    /// Runs `reads` until a signal or `--timeout` drops them. The error then says whether anything was changed.
    pub(super) async fn run_interruptible<T>(
        &self,
        interrupts: &Interrupts,
        reads: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (exit, why) = match interrupts.race(reads).await {
            Ok(result) => return result,
            Err(Interrupt::Stopped) => (Exit::Stopped, "stopped".into()),
            Err(timeout @ Interrupt::TimedOut(_)) => (Exit::Unknown, interrupt::describe(timeout)),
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
        let command = async |side_effects: &SideEffects| {
            if writes {
                side_effects.permit_write();
            }
            Ok("not a number".parse::<u8>()?)
        };
        SideEffects::track(command).await.unwrap_err().exit
    }

    #[tokio::test]
    async fn an_error_after_a_write_does_not_exit_2() {
        assert_eq!(exit_after_an_error(false).await, Exit::Unknown);
        assert_eq!(exit_after_an_error(true).await, Exit::No);
    }
}
