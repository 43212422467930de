//! Everything that goes to stderr: notes, timestamped lines and progress bars.

use std::{
    collections::BTreeSet,
    io::IsTerminal,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

pub use crate::printable::{one_line, printable};
use crate::{
    layout,
    outbox::{self, Canvas, Kind},
};

static BARS: LazyLock<MultiProgress> = LazyLock::new(|| MultiProgress::with_draw_target(draw_target()));

/// With fewer columns, names and counts leave no room on a bar for what the roll is waiting for.
const MIN_COLUMNS: u16 = 60;

const FRAMES_PER_SECOND: u8 = 20;

fn draw_target() -> ProgressDrawTarget {
    let is_narrow = console::Term::stderr().size_checked().is_some_and(|(_, columns)| columns < MIN_COLUMNS);
    if is_narrow || ProgressDrawTarget::stderr().is_hidden() {
        return ProgressDrawTarget::hidden();
    }
    ProgressDrawTarget::term_like_with_hz(Box::new(Canvas::default()), FRAMES_PER_SECOND)
}

/// Runs `write` while the progress bars are off the screen. What it writes directly can block on a slow
/// reader, which the functions below never do.
pub fn aside<T>(write: impl FnOnce() -> T) -> T {
    BARS.suspend(|| {
        outbox::wait_until_written(Duration::from_secs(1));
        write()
    })
}

/// Writes a line, which a terminal gets wrapped at words. With stderr closed there is nobody to tell, so a
/// failure is ignored.
pub fn say(text: &str) {
    outbox::send(Kind::Message, fit(text));
}

fn fit(text: &str) -> String {
    let text = printable(text);
    let fitted = layout::columns(&console::Term::stderr()).map(|columns| layout::fit(&text, columns));
    format!("{}\n", fitted.as_deref().unwrap_or(&text))
}

/// Writes a line unless the same one has been written before.
pub fn say_once(text: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().is_ok_and(|mut said| said.insert(text.to_owned())) {
        say(text);
    }
}

/// Writes a line that starts with the time, in UTC.
pub fn log(text: &str) {
    outbox::send(Kind::Progress, fit(&format!("{} {text}", time_of_day())));
}

/// Like [`log`], for lines that may be very many, such as a hook's. They are dropped first if the reader is
/// slow, and never cause other lines to be dropped.
pub fn log_details(prefix: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) {
    const BATCH_BYTES: usize = 4096;
    let (start, mut batch) = (format!("{} {prefix}", time_of_day()), String::new());
    for line in lines {
        batch.extend([&start, &*printable(line.as_ref()), "\n"]);
        if batch.len() >= BATCH_BYTES {
            outbox::send(Kind::Detail, std::mem::take(&mut batch));
        }
    }
    outbox::send(Kind::Detail, batch);
}

fn time_of_day() -> String {
    let format = if std::io::stderr().is_terminal() { "%H:%M:%S" } else { "%Y-%m-%dT%H:%M:%SZ" };
    jiff::Timestamp::now().strftime(format).to_string()
}

/// Like [`log`], but silent on a terminal with progress bars, which show the same progress.
pub fn log_without_bars(text: &str) {
    if !draws_bars() {
        log(text);
    }
}

/// Whether stderr is a terminal that shows progress bars. Elsewhere progress must be logged.
pub fn draws_bars() -> bool {
    !BARS.is_hidden()
}

/// Takes the progress bars off the screen until the result is dropped, to make room for a prompt.
pub fn hide_bars() -> impl Drop {
    struct Hidden {
        were_drawn: bool,
    }
    impl Drop for Hidden {
        fn drop(&mut self) {
            if self.were_drawn {
                BARS.set_draw_target(draw_target());
            }
        }
    }
    let were_drawn = draws_bars();
    _ = BARS.clear();
    BARS.set_draw_target(ProgressDrawTarget::hidden());
    Hidden { were_drawn }
}

/// Adds a line of live progress below `after`, or else at the bottom. It goes away when it is dropped.
pub fn bar(template: &str, length: usize, after: Option<&ProgressBar>) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar =
        ProgressBar::hidden().with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
    bar.set_length(length as u64);
    let bar = match after {
        Some(after) if draws_bars() => BARS.insert_after(after, bar),
        _ => BARS.add(bar),
    };
    if draws_bars() {
        bar.enable_steady_tick(Duration::from_millis(120));
    }
    bar
}
