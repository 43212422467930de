//! The state of an outbox, and the thread that writes it out.

use std::{
    io::{self, ErrorKind},
    sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use super::{
    backlog::{Backlog, Kind, Piece},
    frame::{self, Frame},
    stream::{Stream, has_one_reader},
};
use crate::format;

static STDOUT: LazyLock<Outbox> = LazyLock::new(Outbox::default);
static STDERR: LazyLock<Outbox> = LazyLock::new(Outbox::default);

/// How much of each kind of text is kept for a reader that is skipped ahead.
const LAST_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Outbox {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    backlog: Backlog,
    /// Until there is a thread, whoever sends text also writes it.
    has_thread: bool,
    /// Text that has left the backlog and is being written now.
    in_flight: Option<InFlight>,
    /// How many writes have completed, which shows whether the reader still reads.
    pub(super) writes: u64,
    bars: Frame,
    bars_need_drawing: bool,
    rows_on_screen: usize,
    /// Whether a command's result was sent here.
    pub(super) carries_result: bool,
    /// Set when the command has ended. Bars, and the lines of hooks and `-v`, are ignored from then on.
    closed: bool,
    stdout_lines_dropped: usize,
    /// A failure to write stdout that has not been reported yet.
    stdout_failure: Option<io::Error>,
}

#[derive(Default)]
struct InFlight {
    stdout_lines: usize,
}

impl State {
    fn has_work(&self) -> bool {
        self.bars_need_drawing || !self.backlog.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.has_work() && self.in_flight.is_none()
    }

    fn set_bars(&mut self, frame: Frame) {
        self.bars_need_drawing |= self.bars != frame;
        self.bars = frame;
    }

    pub(super) fn close(&mut self) {
        self.closed = true;
        self.set_bars(Frame::default());
    }

    /// Drops all but the last lines of hooks and `-v`, and after a signal also of progress and events.
    pub(super) fn skip_to_last_lines(&mut self, stopped: bool) {
        self.backlog.trim(Kind::Detail, LAST_BYTES);
        if stopped {
            self.backlog.trim(Kind::Progress, LAST_BYTES);
            self.backlog.trim(Kind::Event, LAST_BYTES);
        }
    }

    /// Empties the backlog, and counts the lines of stdout that were in it.
    pub(super) fn drop_backlog(&mut self) {
        if let Some(in_flight) = &mut self.in_flight {
            self.stdout_lines_dropped += std::mem::take(&mut in_flight.stdout_lines);
        }
        while let Some(piece) = self.backlog.pop() {
            if stream_of(piece.kind) == Stream::Stdout {
                self.stdout_lines_dropped += piece.dropped_before + piece.text.lines().count();
            }
        }
    }

    /// Takes what to write next: the oldest text, which replaces the bars on screen, or else the bars.
    fn begin_write(&mut self) -> Vec<(Stream, String)> {
        let in_flight = self.in_flight.insert(InFlight::default());
        let erase = frame::erase(self.rows_on_screen);
        let Some(Piece { kind, text, dropped_before }) = self.backlog.pop() else {
            (self.rows_on_screen, self.bars_need_drawing) = (self.bars.rows, false);
            return vec![(Stream::Stderr, erase + &self.bars.text)];
        };
        (self.rows_on_screen, self.bars_need_drawing) = (0, self.bars.rows > 0);
        let stream = stream_of(kind);
        if stream == Stream::Stdout {
            in_flight.stdout_lines = text.lines().count();
            self.stdout_lines_dropped += dropped_before;
        }
        let warning = match stream {
            _ if dropped_before == 0 => String::new(),
            Stream::Stdout => format::warning_event(dropped_note(dropped_before, "stdout")),
            Stream::Stderr => format!("Warning: {}.\n", dropped_note(dropped_before, "stderr")),
        };
        vec![(Stream::Stderr, erase), (stream, warning), (stream, text)]
    }
}

impl Outbox {
    pub(super) fn of(stream: Stream) -> &'static Self {
        if stream == Stream::Stdout && !has_one_reader() { &STDOUT } else { &STDERR }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        if state.has_thread {
            self.changed.notify_all();
        } else if state.in_flight.is_none() {
            self.write_all(state);
        }
    }

    /// Writes until nothing is left. The lock is not held during a write.
    fn write_all<'a>(&'a self, mut state: MutexGuard<'a, State>) {
        while state.has_work() {
            let writes = state.begin_write();
            drop(state);
            for (stream, text) in writes.iter().filter(|(_, text)| !text.is_empty()) {
                // With stderr broken there is nobody to tell, and a reader that has gone away is no error.
                if let Err(error) = stream.write(text, || self.state().writes += 1)
                    && *stream == Stream::Stdout
                    && error.kind() != ErrorKind::BrokenPipe
                {
                    self.state().stdout_failure = Some(error);
                }
            }
            state = self.state();
            state.in_flight = None;
        }
        self.changed.notify_all();
    }

    fn write_for_ever(&self) {
        loop {
            let state = self.changed.wait_while(self.state(), |state| !state.has_work());
            self.write_all(state.unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Waits until everything is written, for at most `limit`.
    pub(super) fn wait_until_idle(&self, limit: Duration) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.state(), limit, |state| !state.is_idle());
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

fn stream_of(kind: Kind) -> Stream {
    match kind {
        Kind::Result | Kind::Event => Stream::Stdout,
        Kind::Message | Kind::Progress | Kind::Detail => Stream::Stderr,
    }
}

pub(crate) fn dropped_note(lines: usize, stream: &str) -> String {
    format!("{lines} line(s) were dropped, because {stream} was not read in time")
}

/// Starts the threads. From here on no sender blocks, and both streams must be flushed before the process exits.
pub(crate) fn open() -> io::Result<()> {
    for outbox in [Stream::Stdout, Stream::Stderr].map(Outbox::of) {
        let mut state = outbox.state();
        state.closed = false;
        if !state.has_thread {
            thread::Builder::new().name("output".into()).spawn(|| outbox.write_for_ever())?;
            state.has_thread = true;
        }
    }
    Ok(())
}

/// Queues `text` for the stream that its kind belongs on.
pub(crate) fn send(kind: Kind, text: String) {
    Outbox::of(stream_of(kind)).change(|state| {
        if text.is_empty() || state.closed && kind == Kind::Detail {
            return;
        }
        state.carries_result |= kind == Kind::Result;
        state.backlog.push(kind, text);
    });
}

pub(super) fn show_bars(frame: Frame) {
    STDERR.change(|state| {
        if !state.closed {
            state.set_bars(frame);
        }
    });
}

/// Waits until both streams are written, for at most `limit`.
pub(crate) fn wait_until_written(limit: Duration) {
    let deadline = Instant::now() + limit;
    for outbox in [Stream::Stdout, Stream::Stderr].map(Outbox::of) {
        drop(outbox.wait_until_idle(deadline.saturating_duration_since(Instant::now())));
    }
}

/// How many lines of stdout have been dropped so far.
pub(crate) fn stdout_lines_dropped() -> usize {
    Outbox::of(Stream::Stdout).state().stdout_lines_dropped
}

/// Takes the latest failure to write stdout, so that it is reported once.
pub(crate) fn take_stdout_failure() -> Option<io::Error> {
    Outbox::of(Stream::Stdout).state().stdout_failure.take()
}
