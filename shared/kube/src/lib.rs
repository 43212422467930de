//! Kubernetes credentials, lists, watches and writes.
//!
//! The `kube` crate supplies configuration and transport. Requests are raw and answers are cut down
//! to the model's types as they arrive, so memory follows what is kept, not the size of the JSON.
//! Every request has a deadline, and every error is a [`kops_model::Fault`].

mod client;
mod compat;
mod connect;
mod download;
mod evict;
mod exec;
mod failure;
mod kubeconfig;
mod list;
mod mint;
mod overrides;
mod probe;
mod read;
mod session;
mod split;
mod suspects;
#[cfg(test)]
mod tests;
mod watch_cache;
mod wire;
mod workloads;
mod write;

pub use client::Client;
#[allow(deprecated)]
pub use compat::Mirror;
pub use kubeconfig::Kubeconfig;
pub use mint::Minting;
pub use overrides::Overrides;
pub use probe::ProbeHistory;
pub use watch_cache::WatchCache;
