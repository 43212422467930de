//! The clouds that a cluster can run on. Each has a folder of its own.

mod address;
mod api_access;
mod aws;
mod cloud;
mod compat;
mod console_text;
mod etcd_volumes;
mod gce;
mod hetzner;
mod hosts;
mod inventory;
mod json;
mod openstack;
mod options;
pub mod rest;
mod server_groups;
mod sessions;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use api_access::{ApiAccess, ApiTls};
pub use aws::{
    Aws,
    client::{Failure, Session},
};
pub use cloud::Cloud;
pub use gce::Gce;
pub use hetzner::Hetzner;
pub use hosts::{Host, Hosts};
pub use inventory::{Inventory, Kind, Progress, Resource};
pub use openstack::OpenStack;
pub use options::ConnectOptions;
pub use sessions::Sessions;

/// How many calls of one kind are under way at once.
const MAX_CONCURRENT_CALLS: usize = 8;

/// Locks a cache. A panic elsewhere leaves it usable, since each change to it is whole.
fn locked<T>(cache: &Mutex<T>) -> MutexGuard<'_, T> {
    cache.lock().unwrap_or_else(PoisonError::into_inner)
}
