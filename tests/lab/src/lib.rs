//! A throwaway kOps cluster on loopback, for tests, benchmarks and the demo.
//!
//! etcd, the API server, the controllers and the scheduler are real. The cloud and the kubelets are
//! simulated. A proxy, the [`Front`], simulates outages of the API server. A [`Recorder`] lists unsafe acts.
//! [`Builder::real_quorum`] and [`Builder::real_nodes`] make more of it real.
//! The lab shares no code with the plugins, so that it cannot share their mistakes.
//!
//! By default it has the hooks, taints and delays of a cluster that kOps builds. [`Builder::tidy`] removes them.
//!
//! The API blocks, so tests are plain `#[test]` functions. It panics on failure, as an assertion does.
//! A Node is named after its instance: one string stands for both.
//!
//! ```no_run
//! use kops_lab::{Budget, Lab};
//!
//! let lab = Lab::builder().control_plane(3).workers("nodes-a", 3).outdated().start();
//! lab.deploy("web", 3, Budget::MaxUnavailable(1));
//! let roll = lab.kubectl("target/debug").args(["kops-rolling-update", "--yes"]).status();
//! assert!(roll.is_ok_and(|status| status.success()));
//! lab.recorder().assert_no_violations();
//! assert!(lab.recorder().leftovers().is_empty());
//! ```
//!
//! | Variable | Meaning |
//! |---|---|
//! | `KUBEBUILDER_ASSETS` | A folder with the Kubernetes programs. Unset, they are installed on first use |
//! | `KOPS_LAB_SLOTS` | How many labs one process runs at once, 3 by default. Further ones wait |

pub mod annotation;
pub mod aws;
mod balancer;
mod builder;
mod client;
pub mod clouds;
mod compat;
mod etcd;
mod fleet;
mod front;
mod frozen;
mod kubeconfig;
mod kubelet;
mod lab;
mod machine;
mod moto;
mod objects;
mod pki;
mod process;
pub mod real_nodes;
mod recorder;
mod servers;
mod sshd;
mod start;
mod store;
mod termination_handler;
pub mod tools;
mod watch_cache;
mod workloads;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use aws::Role;
pub use builder::{Builder, Timing};
pub use client::Object;
pub use fleet::{EtcdFault, Fleet};
pub use front::{ApiRequest, ApiState, Front, Reply};
pub use lab::Lab;
pub use machine::{Machine, Power};
pub use moto::Moto;
pub use process::spawn;
pub use recorder::{Event, EventKind, Recorder};
pub use servers::Quorum;
pub use sshd::Sshd;
pub use store::Store;
pub use workloads::Budget;

/// Ignores a poisoned lock, so that further panics do not hide the first failed assertion.
trait Locked<T> {
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[track_caller]
fn or_panic<T>(result: anyhow::Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("lab: {error:#}"),
    }
}
