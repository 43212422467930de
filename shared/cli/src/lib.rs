//! What every plugin shares: flags, parsing, output, progress, signals and exit codes.

pub mod child;
mod completion;
pub mod diagnosis;
mod exit;
mod flag_lookup;
pub mod flags;
mod format;
mod help;
pub mod input;
mod klog;
mod layout;
pub mod markdown;
mod outbox;
pub mod output;
mod parse;
mod printable;
pub mod progress;
mod start;
mod stop;
pub mod table;
pub mod terminal;
pub mod trace;
mod waits;

pub use completion::Complete;
pub use exit::{Error, Exit};
pub use parse::{command, parse};
pub use start::start;
pub use stop::Stop;
pub use waits::{name_of_this_run, own_pod};
