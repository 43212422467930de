//! Plans and carries out a rolling update. It links neither Kubernetes nor a cloud.
//!
//! [`make_plan`] selects the instances and finds what would block them. [`run_plan`] then loops:
//!
//! 1. `run::read` reads the cluster into a snapshot.
//! 2. `observe` updates the run's state, which has one record for each instance, from that snapshot.
//! 3. `decide` returns the actions that are safe now, and what everything else is waiting for.
//! 4. `run::execute` carries those actions out through the [`Clients`].
//!
//! All progress is kept in the cluster and in the cloud, so running the command again is the whole recovery.

pub mod blocker;
mod clients;
mod compat;
mod context;
pub mod decide;
pub mod event;
mod frontend;
mod interrupt;
mod limits;
mod lock;
mod observe;
pub mod plan;
mod policy;
mod preflight;
mod record;
pub mod report;
mod run;
mod state;
pub mod steering;
mod wait;
mod workloads;

pub use clients::{Clients, Cluster, Leases, Right, StateStore};
#[allow(deprecated, reason = "their released paths")]
pub use compat::{Memory, SurveyError, check_rights, run, survey, world};
pub use frontend::{Answer, Frontend, Hook};
pub use interrupt::{Interrupt, until_interrupted};
pub use kops_provider::Depth;
pub use limits::Limits;
pub use lock::{HeldLock, with_lock};
pub use plan::Plan;
pub use policy::{OwnPod, Policy, Selection, WorkloadWait};
pub use preflight::{LOCK_CHECK, PlanError, make_plan, make_steered_plan};
pub use record::Record;
pub use run::{Series, run_and_report, run_plan};
pub use wait::{Wait, WaitKind};
