//! How far our latest attempt to connect to the Kubernetes API got.

use jiff::Timestamp;

/// The result of an attempt to open a connection. It tells a closed route from a server that is down.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contact {
    /// The API's name did not resolve.
    NoAddress,
    /// Nothing came back, as when a firewall drops packets.
    NoAnswer,
    /// The connection was refused, or closed before TLS had begun.
    Refused,
    /// A server answered. Its certificate expires at this time, if we saw it.
    Answered(Option<Timestamp>),
}
