//! Everything that goes to stdout.

use std::{io::IsTerminal, time::Duration};

use console::{Style, Term};
use serde::Serialize;

pub use crate::format::Format;
use crate::{
    Error, Exit,
    format::{event_text, is_streaming, json, start_streaming},
    layout,
    outbox::{self, Kind},
    terminal,
};

/// How long [`print()`] waits to learn whether its text could be written.
const WRITE_TIMEOUT: Duration = Duration::from_millis(500);

impl Format {
    /// Prints `value`, or for a table the text that `table` makes.
    pub fn print(self, value: &impl Serialize, table: impl FnOnce() -> String) -> Result<(), Error> {
        match self {
            Self::Table => print_for_people(&table()),
            Self::Json => print(&(json(value)? + "\n")),
            Self::Yaml => print(&kops_model::yaml::to_string(value)?),
        }
    }

    /// Like [`Format::print`]. The last line of the table is a verdict, which a terminal shows in green or red.
    pub fn print_with_verdict(
        self,
        value: &impl Serialize,
        is_good: bool,
        table: impl FnOnce() -> String,
    ) -> Result<(), Error> {
        if self != Self::Table || !std::io::stdout().is_terminal() {
            return self.print(value, table);
        }
        let text = table();
        let (rest, verdict) = text.split_at(text.trim_end().rfind('\n').map_or(0, |at| at + 1));
        let style = if is_good { Style::new().green() } else { Style::new().red() };
        print_verbatim(&format!("{}{}\n", fit(rest), style.bold().apply_to(fit(verdict.trim_end()))))
    }
}

fn fit(text: &str) -> String {
    let text = terminal::printable(text);
    layout::columns(&Term::stdout()).map_or_else(|| text.to_string(), |columns| layout::fit(&text, columns))
}

/// Like [`print()`], for tables and sentences. On a terminal they are fitted to its width.
pub fn print_for_people(text: &str) -> Result<(), Error> {
    print_verbatim(&fit(text))
}

/// Writes `text`. A reader that has gone away is no error, and does not change the exit code. A slow
/// reader gets the rest in the background, and the process waits for that before it exits.
pub fn print(text: &str) -> Result<(), Error> {
    print_verbatim(&terminal::printable(text))
}

/// As [`print()`], but byte for byte, for printing the user's own file.
pub fn print_verbatim(text: &str) -> Result<(), Error> {
    if is_streaming() {
        outbox::send(Kind::Event, text.into());
        return Ok(());
    }
    // Through `| grep` the text reaches the terminal too, so a bar that has ended must be gone by then.
    outbox::wait_until_written(WRITE_TIMEOUT);
    outbox::send(Kind::Result, text.into());
    outbox::wait_until_written(WRITE_TIMEOUT);
    check_written()
}

/// Prints one event of a command that changes things, with the time. A table has no events.
///
/// From the first call on, stdout is a log and no longer a result: nothing waits for its reader, the oldest
/// events are dropped if it falls far behind, and a failure to write it is only a warning.
pub fn stream(format: Format, event: &impl Serialize) {
    start_streaming(format);
    match event_text(format, event) {
        Ok(text) => outbox::send(Kind::Event, text),
        Err(error) => terminal::say_once(&format!("Warning: {}", error.message)),
    }
    warn_of_failure();
}

/// Fails if a write has failed since the last call.
pub(crate) fn check_written() -> Result<(), Error> {
    match outbox::take_stdout_failure() {
        Some(error) => Err(Error::new(Exit::Unknown, format!("could not write the result: {error}"))),
        None => Ok(()),
    }
}

pub(crate) fn warn_of_failure() {
    if let Err(error) = check_written() {
        terminal::say_once(&format!("Warning: {}", error.message));
    }
}
