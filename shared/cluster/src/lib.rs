//! A live cluster: finds it, joins store, cloud and Kubernetes into a snapshot, and lets a roll act on it.

mod connection;
mod credentials;
mod follow_up;
mod inspect;
mod live;
mod locate;
mod rights;

pub use connection::Connection;
pub use inspect::Inspection;
pub use live::Live;
pub use locate::{Located, Request};
