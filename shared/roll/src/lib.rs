//! Plans and carries out a rolling update. It links neither Kubernetes nor a cloud.
//!
//! A roll is a loop. [`survey`] makes the [`Plan`]. [`run`] then observes the cluster, asks the plain
//! function [`decide::next`] what to do, and acts through the traits in [`world`]. All progress is on
//! the cluster and in the cloud, so running the command again is the whole recovery.

#![allow(deprecated, reason = "the roll still reads the released snapshot")]

pub mod blocker;
mod compat;
mod critical;
pub mod decide;
pub mod event;
mod interrupt;
mod limits;
mod lock;
mod memory;
mod new_nodes;
pub mod plan;
mod policy;
mod record;
mod rights;
mod run;
mod survey;
mod usable;
mod workloads;
pub mod world;

pub use interrupt::{Interrupt, until_interrupted};
pub use limits::Limits;
pub use lock::{HeldLock, with_lock};
pub use memory::Memory;
pub use plan::Plan;
pub use policy::{OwnPod, Policy, Selection, WorkloadWait};
pub use record::Record;
pub use rights::check_rights;
pub use run::{run, run_since};
pub use survey::{LOCK_CHECK, SurveyError, survey};
