//! Everything that goes to stderr: notes, timestamped lines and progress bars.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    io::{IsTerminal, Write},
    sync::{LazyLock, Mutex},
    time::Duration,
};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(|| MultiProgress::with_draw_target(screen()));

/// With fewer columns, names and counts leave no room on a bar for what the roll is waiting for.
const NARROWEST: u16 = 60;

fn screen() -> ProgressDrawTarget {
    match console::Term::stderr().size_checked() {
        Some((_, columns)) if columns < NARROWEST => ProgressDrawTarget::hidden(),
        _ => ProgressDrawTarget::stderr(),
    }
}

/// `text` with each control character but newline and tab made visible. Names and messages come from
/// the cluster, and must not be able to drive the terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_bidi = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let unsafe_char = |c: char| c.is_control() && c != '\n' && c != '\t' || is_bidi(c);
    if !text.contains(unsafe_char) {
        return text.into();
    }
    let escape = |c: char| if unsafe_char(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// [`printable`], on one line and with no tabs.
pub fn one_line(text: &str) -> String {
    printable(text.trim_end()).replace(['\n', '\t'], " ")
}

/// Runs `write` with the progress bars out of the way.
pub fn aside<T>(write: impl FnOnce() -> T) -> T {
    BARS.suspend(write)
}

/// Writes a line. With stderr closed there is nobody to tell, so a failure is ignored.
pub fn say(text: &str) {
    _ = aside(|| writeln!(std::io::stderr(), "{}", printable(text)));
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
    let format = if std::io::stderr().is_terminal() { "%H:%M:%S" } else { "%Y-%m-%dT%H:%M:%SZ" };
    say(&format!("{} {text}", jiff::Timestamp::now().strftime(format)));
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
                BARS.set_draw_target(ProgressDrawTarget::stderr());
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
