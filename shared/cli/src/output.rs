//! Everything that goes to stdout.

use std::io::{ErrorKind, Write};

use serde::Serialize;

use crate::{Error, Exit, terminal};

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

/// Writes `text`. A reader that has gone away is no error, and leaves the exit code to the verdict.
pub fn print(text: &str) -> Result<(), Error> {
    print_verbatim(&terminal::printable(text))
}

/// As [`print()`], but byte for byte, for giving back a file of the user's own.
pub fn print_verbatim(text: &str) -> Result<(), Error> {
    let mut stdout = std::io::stdout();
    match terminal::aside(|| stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::new(Exit::Unknown, format!("could not write the result: {error}")))
        }
        _ => Ok(()),
    }
}
