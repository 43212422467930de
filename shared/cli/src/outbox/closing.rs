//! How long a command that has ended waits for its readers.

use std::time::{Duration, Instant};

use super::{Frame, Kind, Outbox, STDERR, State, Stream, catch_up, dropped_note, stream_of};
use crate::{Error, Exit, output, terminal};

/// How long a reader may take nothing before we leave without it. A reader that is still behind after
/// this long skips to the last lines of the hooks and of `-v`.
const PATIENCE: Duration = Duration::from_secs(20);
/// The same after a signal, whose sender may follow it with SIGKILL. Progress and events are skipped too.
const PATIENCE_WHEN_STOPPED: Duration = Duration::from_secs(3);
/// How long a second signal waits for its own message to be written.
const LAST_CHANCE: Duration = Duration::from_millis(500);
/// How much of each kind is kept for a reader that skips ahead.
const LAST_BYTES: usize = 16 << 10;
const POLL: Duration = Duration::from_millis(100);

impl State {
    fn close(&mut self) {
        self.closed = true;
        self.set_bars(Frame::default());
    }

    fn skip_to_last_lines(&mut self, stopped: bool) {
        self.backlog.trim(Kind::Detail, LAST_BYTES);
        if stopped {
            self.backlog.trim(Kind::Progress, LAST_BYTES);
            self.backlog.trim(Kind::Event, LAST_BYTES);
        }
    }

    /// Empties the backlog, and counts what stdout loses by that.
    fn give_up(&mut self) {
        self.stdout_lines_dropped += std::mem::take(&mut self.stdout_lines_in_flight);
        while let Some(piece) = self.backlog.pop() {
            if stream_of(piece.kind) == Stream::Stdout {
                self.stdout_lines_dropped += piece.dropped_before + piece.text.lines().count();
            }
        }
    }
}

/// Waits for as long as the reader of `stream` keeps reading. Says whether everything was written.
fn drain(stream: Stream, is_stopped: &impl Fn() -> bool) -> bool {
    let (outbox, began) = (Outbox::of(stream), Instant::now());
    let (mut last_seen, mut last_read) = (None, began);
    loop {
        let mut state = outbox.wait_until_idle(POLL);
        if state.is_idle() {
            return true;
        }
        let seen = Some((state.writes, stream.unread()));
        if seen != last_seen {
            (last_seen, last_read) = (seen, Instant::now());
        }
        let stopped = is_stopped();
        // The result is all that such a command is for, and a pager may leave it unread for an hour.
        if state.carries_result && !output::is_streaming() && !stopped {
            continue;
        }
        let patience = if stopped { PATIENCE_WHEN_STOPPED } else { PATIENCE };
        if last_read.elapsed() >= patience {
            state.give_up();
            return false;
        }
        if began.elapsed() >= patience {
            state.skip_to_last_lines(stopped);
        }
    }
}

/// Writes what is left, and gives the exit code: `exit`, unless the result was not written whole.
pub(crate) fn close(mut exit: Exit, is_stopped: impl Fn() -> bool) -> Exit {
    STDERR.change(State::close);
    let written = drain(Stream::Stdout, &is_stopped);
    let dropped = Outbox::of(Stream::Stdout).state().stdout_lines_dropped;
    if output::is_streaming() {
        // The exit code tells what became of the cluster, whatever became of the events.
        output::warn_of_failure();
        if dropped > 0 {
            terminal::say(&format!("Warning: {}.", dropped_note(dropped, "stdout")));
        }
    } else if let Err(error) = check_result(dropped) {
        terminal::say(&format!("Error: {}", error.message));
        exit = error.exit;
    }
    let reader_is_stuck = !written && *super::ONE_READER;
    if !reader_is_stuck {
        drain(Stream::Stderr, &is_stopped);
    }
    exit
}

fn check_result(dropped_lines: usize) -> Result<(), Error> {
    if dropped_lines > 0 {
        return Err(Error::new(Exit::Stopped, "stopped before the whole result was read"));
    }
    output::check_written()
}

/// Gives the last lines a moment, for a process that must exit now.
pub(crate) fn close_at_once() {
    STDERR.change(|state| {
        state.close();
        state.skip_to_last_lines(true);
    });
    catch_up(LAST_CHANCE);
}
