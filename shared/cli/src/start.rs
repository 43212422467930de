//! Runs a plugin's work, and turns its result into a message and an exit code.

use std::{io::IsTerminal, process::ExitCode};

use tokio::runtime::Runtime;

use crate::{
    Error, Exit, Stop, child, format,
    outbox::{self, Stream},
    output, terminal, trace,
};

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
    if std::io::stdout().is_terminal() {
        kops_model::duration::round_for_people();
    }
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
    ExitCode::from(finish_output(exit, is_stopped) as u8)
}

/// Waits for the readers of stdout and stderr. Returns `exit`, unless the result was not written whole.
fn finish_output(mut exit: Exit, is_stopped: impl Fn() -> bool) -> Exit {
    outbox::close();
    let is_written = outbox::flush(Stream::Stdout, &is_stopped);
    let dropped_lines = outbox::stdout_lines_dropped();
    if format::is_streaming() {
        // The exit code says what happened to the cluster, so lost events are only a warning.
        output::warn_of_failure();
        if dropped_lines > 0 {
            terminal::say(&format!("Warning: {}.", outbox::dropped_note(dropped_lines, "stdout")));
        }
    } else if let Err(error) = check_result_written(dropped_lines) {
        terminal::say(&format!("Error: {}", error.message));
        exit = error.exit;
    }
    // A reader that stopped taking stdout will not take stderr either.
    if is_written || !outbox::has_one_reader() {
        outbox::flush(Stream::Stderr, &is_stopped);
    }
    exit
}

fn check_result_written(dropped_lines: usize) -> Result<(), Error> {
    if dropped_lines > 0 {
        return Err(Error::new(Exit::Stopped, "stopped before the whole result was read"));
    }
    output::check_written()
}
