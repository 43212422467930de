//! Stands between a plugin and whoever reads its output, so that no reader can hold the plugin up.
//!
//! Text goes into a backlog of limited size, and a thread writes it out. Stdout and stderr have an outbox
//! each, unless they have one reader: then they share one, which keeps their order.

mod backlog;
mod bars;
mod closing;
mod stream;

use std::{
    io::{self, ErrorKind},
    sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

pub(crate) use self::{
    backlog::Kind,
    bars::Canvas,
    closing::{close, close_at_once},
};
use self::{
    backlog::{Backlog, Piece},
    bars::Frame,
    stream::Stream,
};
use crate::output;

static STDOUT: LazyLock<Outbox> = LazyLock::new(Outbox::default);
static STDERR: LazyLock<Outbox> = LazyLock::new(Outbox::default);
static ONE_READER: LazyLock<bool> = LazyLock::new(stream::have_one_reader);

#[derive(Default)]
struct Outbox {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    backlog: Backlog,
    /// Until there is a thread, whoever sends text also writes it.
    has_thread: bool,
    /// Set while text that has left the backlog is being written.
    writing: bool,
    /// The lines of that text, if it is for stdout.
    stdout_lines_in_flight: usize,
    /// Counts the writes that the reader has let through.
    writes: u64,
    bars: Frame,
    bars_need_drawing: bool,
    rows_on_screen: usize,
    /// Whether a command's result was sent here.
    carries_result: bool,
    /// Set when the command has ended. What still runs in the background is no longer heard.
    closed: bool,
    stdout_lines_dropped: usize,
    /// A failure to write stdout that has not been reported yet.
    stdout_failure: Option<io::Error>,
}

impl State {
    fn has_work(&self) -> bool {
        self.bars_need_drawing || !self.backlog.is_empty()
    }

    fn is_idle(&self) -> bool {
        !self.has_work() && !self.writing
    }

    fn set_bars(&mut self, frame: Frame) {
        self.bars_need_drawing |= self.bars != frame;
        self.bars = frame;
    }

    /// What to write next: the oldest text in place of the bars, or else the bars.
    fn next_writes(&mut self) -> Vec<(Stream, String)> {
        let erase = bars::erase(self.rows_on_screen);
        let Some(Piece { kind, text, dropped_before }) = self.backlog.pop() else {
            (self.rows_on_screen, self.bars_need_drawing) = (self.bars.rows, false);
            return vec![(Stream::Stderr, erase + &self.bars.text)];
        };
        (self.rows_on_screen, self.bars_need_drawing) = (0, self.bars.rows > 0);
        let stream = stream_of(kind);
        if stream == Stream::Stdout {
            self.stdout_lines_in_flight = text.lines().count();
            self.stdout_lines_dropped += dropped_before;
        }
        let gap = match stream {
            _ if dropped_before == 0 => String::new(),
            Stream::Stdout => output::warning_event(dropped_note(dropped_before, "stdout")),
            Stream::Stderr => format!("Warning: {}.\n", dropped_note(dropped_before, "stderr")),
        };
        vec![(Stream::Stderr, erase), (stream, gap), (stream, text)]
    }
}

impl Outbox {
    fn of(stream: Stream) -> &'static Self {
        if stream == Stream::Stdout && !*ONE_READER { &STDOUT } else { &STDERR }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        if state.has_thread {
            self.changed.notify_all();
        } else if !state.writing {
            self.write_all(state);
        }
    }

    /// Writes until nothing is left. The lock is not held during a write.
    fn write_all<'a>(&'a self, mut state: MutexGuard<'a, State>) {
        while state.has_work() {
            state.writing = true;
            let writes = state.next_writes();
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
            (state.writing, state.stdout_lines_in_flight) = (false, 0);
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
    fn wait_until_idle(&self, limit: Duration) -> MutexGuard<'_, State> {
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

fn dropped_note(lines: usize, stream: &str) -> String {
    format!("{lines} line(s) were dropped, because {stream} was not read in time")
}

/// Starts the threads. From here on no sender blocks, and [`close`] must run before the process exits.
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

fn show_bars(frame: Frame) {
    STDERR.change(|state| {
        if !state.closed {
            state.set_bars(frame);
        }
    });
}

/// Waits until both streams are written, for at most `limit`.
pub(crate) fn catch_up(limit: Duration) {
    let deadline = Instant::now() + limit;
    for outbox in [Stream::Stdout, Stream::Stderr].map(Outbox::of) {
        drop(outbox.wait_until_idle(deadline.saturating_duration_since(Instant::now())));
    }
}

/// The latest failure to write stdout, once.
pub(crate) fn take_stdout_failure() -> Option<io::Error> {
    Outbox::of(Stream::Stdout).state().stdout_failure.take()
}
