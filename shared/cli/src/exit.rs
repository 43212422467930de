//! How a command ends: its exit code, and the message of an error.

use std::fmt::Display;

/// How a command ended. The numbers are a contract.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// Healthy, done, nothing to do, or a plan was shown.
    Yes = 0,
    /// Unhealthy, blocked, refused, or a change failed or timed out.
    No = 1,
    /// The command could not find out, and changed nothing.
    Unknown = 2,
    /// The user stopped the command.
    Stopped = 3,
}

/// An error that ends a command. Any other error converts to one with [`Exit::Unknown`].
#[derive(Debug)]
pub struct Error {
    /// The code with which the process exits.
    pub exit: Exit,
    /// What is printed after `Error: `.
    pub message: String,
}

impl Error {
    /// An error with its own exit code.
    pub fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, message: message.to_string() }
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(Exit::Unknown, error)
    }
}
