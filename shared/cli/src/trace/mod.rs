//! Log lines for `-v`, and traces for a file. Both are off unless asked for.
//!
//! Any of our crates may open a `tracing` span. Its field `otel.name` renames it, `error` marks it as
//! failed, and the others become attributes.

mod file;
mod otlp;
mod recorder;

use std::{
    env, io,
    path::PathBuf,
    sync::{OnceLock, mpsc},
    thread,
    time::Duration,
};

use kops_model::url::text_without_credentials;
use tracing::{Level, Metadata};
use tracing_subscriber::{filter::filter_fn, prelude::*};

pub use self::file::FILE_VARIABLES;
use self::{file::TraceFile, recorder::Recorder};
use crate::{Error, Exit, terminal};

/// How long the process waits for the end of the trace to be written.
const FINISH_TIMEOUT: Duration = Duration::from_secs(3);

static RECORDER: OnceLock<Recorder> = OnceLock::new();

/// Starts what the flag and the environment ask for. Fails if the trace file cannot be created.
pub(crate) fn begin(verbosity: u8) -> Result<(), Error> {
    let path = PathBuf::from(env::args_os().next().unwrap_or_default());
    let program = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let file = TraceFile::from_environment(&program)?;
    let recorder = file.map(|file| RECORDER.get_or_init(|| Recorder::new(file, program)).clone());
    if recorder.is_some() {
        thread::Builder::new().spawn(|| {
            loop {
                thread::sleep(Duration::from_secs(1));
                flush();
            }
        })?;
    } else if verbosity == 0 {
        return Ok(());
    }
    let spans = recorder.map(|recorder| recorder.with_filter(filter_fn(|it| is_ours(it) && it.is_span())));
    let level = if verbosity < 2 { Level::INFO } else { Level::DEBUG };
    let lines = (verbosity > 0).then(|| {
        let bare = tracing_subscriber::fmt::layer().without_time().with_level(false).with_target(false);
        bare.with_writer(|| LogWriter)
            .with_filter(filter_fn(move |it| is_ours(it) && it.is_event() && *it.level() <= level))
    });
    _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(spans).with(lines));
    Ok(())
}

/// Writes the spans that have ended.
pub(crate) fn flush() {
    if let Some(recorder) = RECORDER.get() {
        recorder.flush();
    }
}

/// Ends the trace, with the spans that are still open. The wait has a timeout, because the file may
/// be a pipe that nobody reads.
pub(crate) fn finish(exit: Exit) {
    let Some(recorder) = RECORDER.get() else { return };
    let (done, finished) = mpsc::channel();
    _ = thread::Builder::new().spawn(move || {
        recorder.finish(exit);
        _ = done.send(());
    });
    if finished.recv_timeout(FINISH_TIMEOUT).is_err() {
        terminal::say("Warning: the trace is incomplete, since it could not be written in time");
    }
}

/// Only our own crates are logged and traced, because libraries would record headers and credentials.
fn is_ours(metadata: &Metadata<'_>) -> bool {
    metadata.target().starts_with("kops_")
}

/// Sends log lines to stderr. `tracing` passes one whole line to each write.
struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = text_without_credentials(&String::from_utf8_lossy(line));
        terminal::log_details("", [terminal::one_line(&text)]);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
