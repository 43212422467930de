//! Everything that goes to stderr: notes, timestamped lines and progress bars.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    io::IsTerminal,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::outbox::{self, Canvas, Kind};

static BARS: LazyLock<MultiProgress> = LazyLock::new(|| MultiProgress::with_draw_target(screen()));

/// With fewer columns, names and counts leave no room on a bar for what the roll is waiting for.
const NARROWEST: u16 = 60;

const FRAMES_PER_SECOND: u8 = 20;

fn screen() -> ProgressDrawTarget {
    let is_narrow = console::Term::stderr().size_checked().is_some_and(|(_, columns)| columns < NARROWEST);
    if is_narrow || ProgressDrawTarget::stderr().is_hidden() {
        return ProgressDrawTarget::hidden();
    }
    ProgressDrawTarget::term_like_with_hz(Box::new(Canvas::default()), FRAMES_PER_SECOND)
}

/// `text` with each control character but newline and tab made visible. Names and messages come from
/// the cluster, and must not be able to drive the terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_bidi = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let unsafe_char = |c: char| c.is_control() && c != '\n' && c != '\t' || is_bidi(c);
    if !text.contains(unsafe_char) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if unsafe_char(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown.into()
}

/// [`printable`], on one line and with no tabs.
pub fn one_line(text: &str) -> String {
    printable(text.trim_end()).replace(['\n', '\t'], " ")
}

/// Runs `write` with the progress bars out of the way. Unlike the functions below, a write of the caller's
/// own can block.
pub fn aside<T>(write: impl FnOnce() -> T) -> T {
    BARS.suspend(|| {
        outbox::catch_up(Duration::from_secs(1));
        write()
    })
}

/// Writes a line. With stderr closed there is nobody to tell, so a failure is ignored.
pub fn say(text: &str) {
    outbox::send(Kind::Message, format!("{}\n", printable(text)));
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
    outbox::send(Kind::Progress, format!("{} {}\n", time_of_day(), printable(text)));
}

/// [`log`], for lines that may come in floods, such as a hook's. They are the first that a slow reader
/// loses, and they never push out other lines.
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

/// [`log`], for progress that a bar shows where there are bars.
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
                BARS.set_draw_target(screen());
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

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_made_visible() {
        assert_eq!(super::one_line("a\x1b[2Jb\r\u{9b}\u{202e}\nc\n"), r"a\u{1b}[2Jb\r\u{9b}\u{202e} c");
    }
}
