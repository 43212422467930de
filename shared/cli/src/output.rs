//! Everything that goes to stdout.

use std::{sync::OnceLock, time::Duration};

use jiff::Timestamp;
use kops_roll::event::Event;
use serde::Serialize;

use crate::{
    Error, Exit,
    outbox::{self, Kind},
    terminal,
};

/// How long [`print()`] waits to learn whether its text could be written.
const CONFIRMATION: Duration = Duration::from_millis(500);

/// Set by the first event of a command that changes things.
static STREAM_FORMAT: OnceLock<Format> = OnceLock::new();

/// The form of a result.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For people.
    #[default]
    #[value(help = None)]
    Table,
    /// JSON.
    #[value(help = None)]
    Json,
    /// YAML.
    #[value(help = None)]
    Yaml,
}

impl Format {
    /// Prints `value`, or for a table the text that `table` makes.
    pub fn print(self, value: &impl Serialize, table: impl FnOnce() -> String) -> Result<(), Error> {
        match self {
            Self::Table => print(&table()),
            Self::Json => print(&(json(value)? + "\n")),
            Self::Yaml => print(&kops_model::yaml::to_string(value)?),
        }
    }
}

/// One line of JSON. The control characters that JSON allows bare are escaped too.
fn json(value: &impl Serialize) -> Result<String, serde_json::Error> {
    let mut text = String::new();
    for c in serde_json::to_string(value)?.chars() {
        match terminal::printable(c.encode_utf8(&mut [0; 4])) {
            std::borrow::Cow::Borrowed(_) => text.push(c),
            std::borrow::Cow::Owned(_) => text += &format!("\\u{:04x}", u32::from(c)),
        }
    }
    Ok(text)
}

/// Writes `text`. A reader that has gone away is no error, and leaves the exit code to the verdict. A slow
/// reader gets the rest in the background, and the process waits for that before it exits.
pub fn print(text: &str) -> Result<(), Error> {
    print_verbatim(&terminal::printable(text))
}

/// As [`print()`], but byte for byte, for giving back a file of the user's own.
pub fn print_verbatim(text: &str) -> Result<(), Error> {
    if is_streaming() {
        outbox::send(Kind::Event, text.into());
        return Ok(());
    }
    // Through `| grep` the text reaches the terminal too, so a bar that has ended must be gone by then.
    outbox::catch_up(CONFIRMATION);
    outbox::send(Kind::Result, text.into());
    outbox::catch_up(CONFIRMATION);
    check_written()
}

/// Prints one event of a command that changes things, with the time. A table has no events.
///
/// From the first call on, stdout is a log and no longer a result: nothing waits for its reader, the oldest
/// events are dropped if it falls far behind, and a failure to write it is only a warning.
pub fn stream(format: Format, event: &impl Serialize) {
    STREAM_FORMAT.get_or_init(|| format);
    match event_text(format, event) {
        Ok(text) => outbox::send(Kind::Event, text),
        Err(error) => terminal::say_once(&format!("Warning: {}", error.message)),
    }
    warn_of_failure();
}

fn event_text(format: Format, event: &impl Serialize) -> Result<String, Error> {
    #[derive(Serialize)]
    struct Timed<T> {
        time: String,
        #[serde(flatten)]
        event: T,
    }
    let timed = Timed { time: format!("{:.3}", Timestamp::now()), event };
    Ok(match format {
        Format::Table => String::new(),
        Format::Json => json(&timed)? + "\n",
        Format::Yaml => format!("---\n{}", terminal::printable(&kops_model::yaml::to_string(&timed)?)),
    })
}

/// A `warning` event in the format of the stream.
pub(crate) fn warning_event(message: String) -> String {
    let format = STREAM_FORMAT.get().copied().unwrap_or_default();
    event_text(format, &Event::Warning { message }).unwrap_or_default()
}

pub(crate) fn is_streaming() -> bool {
    STREAM_FORMAT.get().is_some()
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
