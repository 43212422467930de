//! A live cluster: finds it, joins store, cloud and Kubernetes into a snapshot, and lets a roll act on it.

mod certificates;
mod compat;
mod connection;
mod credentials;
mod diagnose;
mod etcd;
mod follow_up;
mod inspect;
mod live;
mod locate;
mod rights;
mod verdict;

#[allow(deprecated, reason = "its released path")]
pub use compat::Inspection;
pub use connection::Connection;
pub use etcd::EtcdAccess;
pub use inspect::ClusterReading;
pub use live::Live;
pub use locate::{Located, Request};
pub use verdict::{Validation, Verdict, validate, validate_once};
