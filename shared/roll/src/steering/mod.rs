//! How an operator steers a roll: by settings before it starts, and by requests while it runs.

mod estimate;
mod progress;
mod request;
mod stage;
mod state;

use std::time::Duration;

use jiff::Timestamp;

pub use self::{
    estimate::Estimate,
    progress::{InFlight, LastResult, Progress, Task},
    request::{Ask, Request, RequestError, send_request},
    stage::{ForeseenUpdate, Stage},
    state::{State, Traces},
};

/// The settings of a run that a [`Policy`](crate::Policy) does not hold.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Steering {
    /// How long each group must be healthy after its last drain. Its drained instances are kept until then.
    /// `None` goes on with the soak of an earlier run that has kept instances, and zero ends that soak.
    pub soak: Option<Duration>,
    /// Whether there is a check to run after each group's first drain, and during its soak.
    pub check: bool,
    /// Take the roll back if it fails.
    pub rollback_on_failure: bool,
    /// Begin no more than this many instances.
    pub limit: Option<usize>,
    /// Begin no instance that cannot be expected to finish by then.
    pub until: Option<Timestamp>,
    /// Also select the instances that were launched longer ago than this.
    pub older_than: Option<Duration>,
    /// Take an unfinished roll back, in place of rolling.
    pub rollback: bool,
    /// Set if the roll is one of a [`Series`](crate::Series), whose lock it then takes over and hands back.
    pub stage: Option<Stage>,
    /// Also select what this update will make outdated. Such a plan is for showing and for its blockers, and
    /// must not be run.
    pub foreseen: Option<ForeseenUpdate>,
}
