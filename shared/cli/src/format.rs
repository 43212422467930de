//! The output formats, and the text of an event in each.

use std::{borrow::Cow, sync::OnceLock};

use jiff::Timestamp;
use kops_roll::event::Event;
use serde::Serialize;

use crate::{Error, printable::printable};

/// Set by the first event of a command that changes things.
static STREAM_FORMAT: OnceLock<Format> = OnceLock::new();

/// The form of a result.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For people.
    #[default]
    #[value(help = None)]
    Table,
    /// JSON on one line.
    #[value(help = None)]
    Json,
    /// YAML with sorted keys.
    #[value(help = None)]
    Yaml,
}

/// One line of JSON. Control characters are escaped even where JSON does not require it.
pub(crate) fn json(value: &impl Serialize) -> Result<String, serde_json::Error> {
    let mut text = String::new();
    for c in serde_json::to_string(value)?.chars() {
        match printable(c.encode_utf8(&mut [0; 4])) {
            Cow::Borrowed(_) => text.push(c),
            Cow::Owned(_) => text += &format!("\\u{:04x}", u32::from(c)),
        }
    }
    Ok(text)
}

/// `event` with the current time. The table format has no events, so its text is empty.
pub(crate) fn event_text(format: Format, event: &impl Serialize) -> Result<String, Error> {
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
        Format::Yaml => format!("---\n{}", printable(&kops_model::yaml::to_string(&timed)?)),
    })
}

/// A `warning` event in the format of the stream.
pub(crate) fn warning_event(message: String) -> String {
    let format = STREAM_FORMAT.get().copied().unwrap_or_default();
    event_text(format, &Event::Warning { message }).unwrap_or_default()
}

/// Records that stdout carries events from now on. The first call decides their format.
pub(crate) fn start_streaming(format: Format) {
    STREAM_FORMAT.get_or_init(|| format);
}

/// Whether stdout carries events, and not a result.
pub(crate) fn is_streaming() -> bool {
    STREAM_FORMAT.get().is_some()
}
