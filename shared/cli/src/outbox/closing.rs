//! How long a command that has ended waits for its readers.

use std::time::{Duration, Instant};

use super::{
    stream::Stream,
    writer::{Outbox, State, wait_until_written},
};
use crate::format;

/// How long a reader may take nothing before the process exits without it. A reader that is still behind
/// after this long is skipped ahead to the last lines.
const READER_TIMEOUT: Duration = Duration::from_secs(20);
/// The timeout after a signal, whose sender may follow it with SIGKILL.
const READER_TIMEOUT_AFTER_SIGNAL: Duration = Duration::from_secs(3);
/// How long the process waits, after a second signal, for its last message to be written.
const LAST_MESSAGE_TIMEOUT: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(100);

/// Erases the bars, and ignores background output from now on.
pub(crate) fn close() {
    Outbox::of(Stream::Stderr).change(State::close);
}

/// Waits for as long as the reader of `stream` keeps reading. Returns whether everything was written.
pub(crate) fn flush(stream: Stream, is_stopped: &impl Fn() -> bool) -> bool {
    let (outbox, began) = (Outbox::of(stream), Instant::now());
    let (mut last_progress, mut last_read) = (None, began);
    loop {
        let mut state = outbox.wait_until_idle(POLL);
        if state.is_idle() {
            return true;
        }
        let progress = Some((state.writes, stream.unread()));
        if progress != last_progress {
            (last_progress, last_read) = (progress, Instant::now());
        }
        let stopped = is_stopped();
        // A result has no timeout: it is the command's whole purpose, and a pager may hold it for an hour.
        if state.carries_result && !format::is_streaming() && !stopped {
            continue;
        }
        let timeout = if stopped { READER_TIMEOUT_AFTER_SIGNAL } else { READER_TIMEOUT };
        if last_read.elapsed() >= timeout {
            state.drop_backlog();
            return false;
        }
        if began.elapsed() >= timeout {
            state.skip_to_last_lines(stopped);
        }
    }
}

/// Closes and waits briefly for the last lines, for a process that must exit now.
pub(crate) fn close_at_once() {
    Outbox::of(Stream::Stderr).change(|state| {
        state.close();
        state.skip_to_last_lines(true);
    });
    wait_until_written(LAST_MESSAGE_TIMEOUT);
}
