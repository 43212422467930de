//! What can go wrong between a process and the simulated world.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kops_model::FaultKind;
use kops_roll::Answer;

use crate::world::{Ms, World};

/// A kind of request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Op {
    ReadCloud,
    /// A read of the cloud or the store that only adds a check.
    ReadExtra,
    ReadProtection,
    Tag,
    Untag,
    /// Starts a surge, by a detach or by growing the pool.
    Detach,
    Deregister,
    Register,
    Terminate,
    TerminateInPool,
    Refill,
    /// This and all below go to Kubernetes.
    ReadCluster,
    /// A request to Kubernetes that the roll can do without.
    AskExtra,
    Taint,
    DisableScaleDown,
    Cordon,
    Unmark,
    Evict,
    DeleteNode,
    ReadLease,
    PutLease,
}

/// What befalls one request.
pub enum Mishap {
    /// The process dies, and the request never arrives.
    CrashDuring,
    /// The request takes effect, and the process dies.
    CrashAfter,
    LostReply,
    /// A write waits this long before it is sent, or the answer to a read takes this long.
    Stall(Ms),
    /// The operator asks for a stop.
    Stop,
    /// The world changes just after it.
    Then(Box<dyn FnOnce(&mut World)>),
}

#[derive(Default)]
pub struct Faults {
    /// Each waits for a request of its kind, after letting this many pass.
    pub mishaps: Vec<(Op, usize, Mishap)>,
    /// Of a hundred requests, how many are throttled, fail, or lose their reply.
    pub throttled: u32,
    pub failing: u32,
    pub lost: u32,
    pub denied: BTreeSet<Op>,
    pub unreachable: BTreeSet<Op>,
    pub api_down_until: Ms,
    /// The instance for which `--before-drain` fails.
    pub failing_hook: Option<&'static str>,
    /// How many more runs of `--after-replace` fail.
    pub failing_after_replace: usize,
    /// From when on `--check` fails.
    pub check_fails_from: Option<Ms>,
    /// How long a hook takes, if not the usual time.
    pub hook_time: Option<Ms>,
    pub answers: VecDeque<Answer>,
    /// When each run was first told of a lasting failure.
    pub told_no: BTreeMap<usize, Ms>,
    /// The faults that have struck.
    pub struck: BTreeSet<String>,
}

impl World {
    pub fn on(&mut self, op: Op, skip: usize, mishap: Mishap) {
        self.faults.mishaps.push((op, skip, mishap));
    }

    pub fn strike(&mut self, fault: impl Into<String>) {
        self.faults.struck.insert(fault.into());
    }

    pub fn mishap(&mut self, op: Op) -> Option<Mishap> {
        let mishaps = &mut self.faults.mishaps;
        let due =
            mishaps.iter().position(|(on, skip, _)| *on == op && *skip == 0).map(|at| mishaps.remove(at).2);
        mishaps
            .iter_mut()
            .filter(|(on, ..)| *on == op)
            .for_each(|(_, skip, _)| *skip = skip.saturating_sub(1));
        due
    }

    pub fn refusal(&mut self, op: Op) -> Option<(FaultKind, &'static str)> {
        let in_cluster = op >= Op::ReadCluster;
        let (kind, cause) = if in_cluster && !self.api_is_up() || self.faults.unreachable.contains(&op) {
            (FaultKind::Transient, "outage")
        } else if !in_cluster && self.rng.u32(..100) < self.faults.throttled {
            (FaultKind::Transient, "throttling")
        } else if self.rng.u32(..100) < self.faults.failing {
            (FaultKind::Transient, "server error")
        } else if self.faults.denied.contains(&op) {
            (FaultKind::Denied, "denial")
        } else {
            return None;
        };
        self.strike(cause);
        Some((kind, cause))
    }
}
