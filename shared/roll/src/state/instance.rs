//! What a run knows of one instance.
//!
//! ```text
//!            cordon              terminate                accepted
//! Waiting ───────────► Draining ───────────► Terminating ──────────► Terminated
//!    ▲                  │ ▲  ▲                    │
//!    └─── uncordoned ───┤ │  └───── refused ──────┘
//!                       ▼ │ the soak has passed
//!                       Kept
//!
//! surge: None ──► Marked ──► Requested ──► Started
//! ```
//!
//! A warm instance needs no drain, and goes from `Waiting` to `Terminating`. An instance that the cloud
//! takes away before we ask is `Vanished`, and goes back to `Waiting` if a later reading has it after all.
//! The surge runs beside the phase, since an instance may be drained with or without one.

use std::collections::BTreeMap;

use kops_model::cloud::Balancer;
use tokio::time::Instant;

use super::{drain::Drain, registration::Registration};
use crate::event::Subject;

/// What this run has done to one instance, or has found done. A stale reading may not show that yet, so
/// decisions go by this record where the two differ.
#[derive(Debug, Clone, Default)]
pub(crate) struct InstanceState {
    pub(crate) phase: Phase,
    pub(crate) surge: SurgePhase,
    /// How often its pool has lost the instance that we grew it by.
    pub(crate) surges_undone: u32,
    /// We have tainted its Node or disabled its scale-down, or have given up on that.
    pub(crate) node_is_prepared: bool,
    /// It took over the Node of a selected instance, and we have removed that one's marks.
    pub(crate) inherited_marks_removed: bool,
    pub(crate) before_drain_hook_ran: bool,
    /// Its place in each load balancer of its group.
    pub(crate) registrations: BTreeMap<Balancer, Registration>,
    /// This run or an earlier one has begun its hook, its surge or its drain. It is then finished whatever
    /// a pause, a stop or a limit says.
    pub(crate) has_begun: bool,
    /// When this run began it. Cleared once it is replaced or kept.
    pub(crate) in_flight_since: Option<Instant>,
    /// This run has kept it for a soak, or after a failed check. That stays true when its drain is taken up again.
    pub(crate) was_kept: bool,
    /// The new instance that takes its place, once we have named one.
    pub(crate) replacement: Option<Subject>,
}

/// How far an instance is on its way out. One that is not selected stays in `Waiting`.
#[derive(Debug, Clone, Default)]
pub(crate) enum Phase {
    /// Its drain has not begun.
    #[default]
    Waiting,
    /// Its Node, if it has one, is cordoned.
    Draining(Box<Drain>),
    /// It is drained, and stays so: until its group's soak has passed, or for good in a rollback.
    Kept(Box<Drain>),
    /// We have asked for its termination, and do not know whether that took effect. Only a warm instance
    /// comes here without a drain.
    Terminating(Option<Box<Drain>>),
    /// The cloud has accepted our request to terminate it.
    Terminated,
    /// It went away without our asking.
    Vanished,
}

/// How far we are with launching an instance's replacement while the instance still runs.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum SurgePhase {
    #[default]
    None,
    /// It has the mark by which a run after a crash finds the surge again.
    Marked,
    /// We first asked for its replacement at this time, and do not know whether that took effect.
    Requested(Instant),
    /// The cloud is launching its replacement, or has launched it.
    Started {
        /// When we first asked. Absent if an earlier run did.
        requested: Option<Instant>,
        /// When a reply or a reading last showed the surge.
        confirmed: Instant,
    },
}

impl SurgePhase {
    /// Whether it is at least marked.
    pub(crate) fn is_reserved(self) -> bool {
        self != Self::None
    }

    pub(crate) fn has_started(self) -> bool {
        matches!(self, Self::Started { .. })
    }

    /// When this run first asked for the replacement, whatever the answer.
    pub(crate) fn requested(self) -> Option<Instant> {
        match self {
            Self::None | Self::Marked => None,
            Self::Requested(at) => Some(at),
            Self::Started { requested, .. } => requested,
        }
    }

    pub(crate) fn mark(&mut self) {
        if *self == Self::None {
            *self = Self::Marked;
        }
    }

    pub(crate) fn confirm(&mut self, now: Instant) {
        *self = Self::Started { requested: self.requested(), confirmed: now };
    }
}

impl Phase {
    pub(crate) fn drain(&self) -> Option<&Drain> {
        match self {
            Self::Draining(drain) | Self::Terminating(Some(drain)) => Some(drain),
            Self::Waiting | Self::Kept(_) | Self::Terminating(None) | Self::Terminated | Self::Vanished => {
                None
            }
        }
    }

    pub(crate) fn drain_mut(&mut self) -> Option<&mut Drain> {
        match self {
            Self::Draining(drain) | Self::Terminating(Some(drain)) => Some(drain),
            Self::Waiting | Self::Kept(_) | Self::Terminating(None) | Self::Terminated | Self::Vanished => {
                None
            }
        }
    }

    /// Whether its drain or its termination has begun, however healthy a stale reading shows it.
    pub(crate) fn is_being_removed(&self) -> bool {
        matches!(self, Self::Draining(_) | Self::Kept(_) | Self::Terminating(_) | Self::Terminated)
    }

    /// Whether we have asked for its termination, with any answer but a refusal.
    pub(crate) fn termination_was_requested(&self) -> bool {
        matches!(self, Self::Terminating(_) | Self::Terminated)
    }

    pub(crate) fn is_kept(&self) -> bool {
        matches!(self, Self::Kept(_))
    }

    pub(crate) fn is_terminated(&self) -> bool {
        matches!(self, Self::Terminated)
    }

    /// Whether it is gone, by our doing or not.
    pub(crate) fn is_gone(&self) -> bool {
        matches!(self, Self::Terminated | Self::Vanished)
    }

    pub(crate) fn begin_drain(&mut self, drain: Drain) {
        match self {
            Self::Waiting | Self::Vanished | Self::Draining(_) | Self::Kept(_) => {
                *self = Self::Draining(drain.into())
            }
            Self::Terminating(own) => *own = Some(drain.into()),
            Self::Terminated => {}
        }
    }

    /// Forgets the drain, so that the instance must pass every check again before its next one.
    pub(crate) fn cancel_drain(&mut self) {
        match self {
            Self::Draining(_) | Self::Kept(_) => *self = Self::Waiting,
            Self::Terminating(drain) => *drain = None,
            Self::Waiting | Self::Terminated | Self::Vanished => {}
        }
    }

    pub(crate) fn keep(&mut self) {
        *self = match std::mem::take(self) {
            Self::Draining(drain) => Self::Kept(drain),
            other => other,
        };
    }

    /// Makes a kept instance go through its drain again. Its pods are listed afresh, since some may have come.
    pub(crate) fn resume_drain(&mut self) {
        *self = match std::mem::take(self) {
            Self::Kept(drain) => Self::Draining(Drain { initial_pods: None, ..*drain }.into()),
            other => other,
        };
    }

    pub(crate) fn begin_termination(&mut self) {
        *self = match std::mem::take(self) {
            Self::Waiting | Self::Vanished => Self::Terminating(None),
            Self::Draining(drain) | Self::Kept(drain) => Self::Terminating(Some(drain)),
            later @ (Self::Terminating(_) | Self::Terminated) => later,
        };
    }

    /// Goes back to where it was before [`Phase::begin_termination`].
    pub(crate) fn cancel_termination(&mut self) {
        if let Self::Terminating(drain) = self {
            *self = drain.take().map_or(Self::Waiting, Self::Draining);
        }
    }
}
