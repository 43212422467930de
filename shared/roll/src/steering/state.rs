//! Whether a roll is running, as the Lease and the marks show it.

use jiff::Timestamp;
use kops_model::{duration, lease::Lease};
use serde::{Serialize, Serializer};

use crate::{lock::TAKEOVER, record::Record};

/// The state of a cluster's roll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// None is running or unfinished.
    Idle,
    /// Its run has renewed the lock just now.
    Running,
    /// Its run failed or was stopped, and cleaned up.
    Stopped,
    /// Its run died, or was kOps'.
    Abandoned,
    /// It was taken back, and no roll has gone on since.
    RolledBack,
}

/// What a roll has left on Nodes and instances.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Traces {
    /// Nothing.
    None,
    /// Only what a cleanup leaves: detached instances, and those that the record has set aside.
    Tidy,
    /// Marks that a cleanup would have removed.
    Marks,
}

impl State {
    /// The state at the time `now`.
    pub fn of(lease: Option<&Lease>, traces: Traces, now: Timestamp) -> Self {
        let record = lease.and_then(|lease| Record::parse(lease.record.as_deref()?));
        let held = lease.filter(|lease| lease.holder.as_ref().is_some_and(|holder| !holder.is_empty()));
        match (held, record) {
            (Some(held), _) if held.renewed.is_some_and(|at| duration::since(at, now) < TAKEOVER) => {
                Self::Running
            }
            (None, Some(record)) if record.is_rolled_back() => Self::RolledBack,
            (None, Some(_)) if traces != Traces::Marks => Self::Stopped,
            (None, None) if traces == Traces::None => Self::Idle,
            _ => Self::Abandoned,
        }
    }

    /// Its name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Running => "running",
            Self::Stopped => "stopped",
            Self::Abandoned => "abandoned",
            Self::RolledBack => "rolled-back",
        }
    }

    /// It completes the sentence "A roll …".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Idle => "is neither running nor unfinished",
            Self::Running => "is running",
            Self::Stopped => "stopped before it was done",
            Self::Abandoned => "was abandoned",
            Self::RolledBack => "was rolled back",
        }
    }
}

impl Serialize for State {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}
