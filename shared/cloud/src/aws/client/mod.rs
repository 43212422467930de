//! How a call reaches AWS: settings, credentials, signing, connections, retries and errors.
//!
//! A read is retried here. A write is one request, and its caller reads the state again before a retry.

mod addresses;
mod call;
mod clock;
mod credentials;
pub(super) mod download;
pub(super) mod ec2;
pub(super) mod element;
pub(super) mod failure;
pub(super) mod identity;
mod retry_budget;
mod session;
mod transport;

pub use failure::Failure;
pub use session::Session;
