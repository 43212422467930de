//! Kubernetes credentials, lists, watches and writes.
//!
//! The `kube` crate supplies configuration, transport and request builders. Lists are cut down to the
//! model's types as they arrive, so memory follows what is kept, not the size of the JSON. Every request
//! has a timeout, and every error is, or converts to, a [`kops_model::Fault`].
//!
//! An `async fn` is compiled again in each crate that calls it. The public ones therefore leave their
//! heavy work to private functions that return a `BoxFuture`, which are compiled once.

mod access_review;
mod certificate;
mod client;
mod compat;
mod connect;
mod download;
mod error;
mod etcd;
mod evict;
mod exec;
mod kubeconfig;
mod lease;
mod list;
mod mint;
mod overrides;
mod port_forward;
mod probe;
mod probe_history;
mod read;
mod reflector;
mod request;
mod send;
mod session;
mod split;
mod store;
#[cfg(test)]
mod tests;
mod unready_pods;
mod watch_cache;
mod wire;
mod workloads;
mod write;
mod write_check;

pub use certificate::expiry_of_pem;
pub use client::Client;
#[allow(deprecated, reason = "its released path")]
pub use compat::Mirror;
pub use error::RequestError;
pub use etcd::{EtcdClient, EtcdCredentials};
pub use kubeconfig::Kubeconfig;
pub use mint::Minting;
pub use overrides::Overrides;
pub use probe_history::ProbeHistory;
pub use read::NodeWithAddresses;
pub use watch_cache::WatchCache;
