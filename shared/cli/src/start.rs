//! Runs a plugin's work, and turns its end into a message and an exit code.

use std::{fmt::Display, process::ExitCode};

use tokio::runtime::Runtime;

use crate::{Stop, child, outbox, terminal, trace};

/// How a command ended. The numbers are a contract.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// Healthy, done, nothing to do, or a plan was shown.
    Yes = 0,
    /// Unhealthy, blocked, refused, or a change failed or timed out.
    No = 1,
    /// It could not find out, and changed nothing.
    Unknown = 2,
    /// The operator stopped it.
    Stopped = 3,
}

/// An end that comes with a message. Any other error converts to one with [`Exit::Unknown`].
#[derive(Debug)]
pub struct Error {
    /// The exit code.
    pub exit: Exit,
    /// What went wrong.
    pub message: String,
}

impl Error {
    /// An error with its own exit code.
    pub fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, message: message.to_string() }
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(Exit::Unknown, error)
    }
}

/// Sets up output, logging, tracing and signals, and runs `work` to its end.
pub fn start(verbosity: u8, work: impl AsyncFnOnce(Stop) -> Result<Exit, Error>) -> ExitCode {
    let (runtime, stop) = match set_up(verbosity) {
        Ok(ready) => ready,
        Err(error) => return end(Err(error), || false),
    };
    let result = runtime.block_on(Box::pin(async {
        let result = work(stop.clone()).await;
        child::finish_all().await;
        result
    }));
    // The runtime listens for signals, so it must outlast the wait for a slow reader.
    let code = end(result, || stop.is_requested());
    // A name lookup or a read of stdin cannot be cancelled, and must not keep the process alive.
    runtime.shutdown_background();
    code
}

fn set_up(verbosity: u8) -> Result<(Runtime, Stop), Error> {
    outbox::open()?;
    trace::begin(verbosity)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let stop = runtime.block_on(async { Stop::listen() })?;
    Ok((runtime, stop))
}

fn end(result: Result<Exit, Error>, is_stopped: impl Fn() -> bool) -> ExitCode {
    let exit = result.unwrap_or_else(|error| {
        terminal::say(&format!("Error: {}", error.message));
        error.exit
    });
    trace::finish(exit);
    ExitCode::from(outbox::close(exit, is_stopped) as u8)
}
