//! The released functions of a snapshot.

use std::sync::Arc;

use kops_model::{
    Group, GroupName, Instance, Snapshot,
    fleet::{Balancer, Target},
    lease::Lease,
    pod::Pod,
    snapshot,
    spec::RollingUpdate,
};
use kops_provider::aws::{self, LoadBalancer};
use tokio::time::Instant;

use crate::{
    blocker::Blocker,
    context::Context,
    decide::{Action, decide},
    event::{Event, Subject},
    limits::Limits,
    observe::Freshness,
    plan::{Plan, UnknownName},
    policy::Policy,
    preflight,
    state::RollState,
    wait::Wait,
};

/// What a run remembers between readings.
#[derive(Debug, Clone, Default)]
#[deprecated(note = "`run_plan` keeps its own state")]
pub struct Memory(RollState);

impl Memory {
    /// Takes in a reading, and returns what it shows to have happened. `consistent` says that its Nodes
    /// came from the API server and not from a cache.
    pub fn observe(
        &mut self,
        snapshot: &Snapshot,
        consistent: bool,
        plan: &Plan,
        now: Instant,
    ) -> Vec<Event> {
        let freshness = if consistent { Freshness::Consistent } else { Freshness::Cached };
        self.0.observe(&snapshot.into(), freshness, plan, now)
    }
}

/// A decision. With no steps and no waits, the roll is done.
#[derive(Debug, Clone, Default, PartialEq)]
#[deprecated(note = "`run_plan` makes its own decisions")]
pub struct Next {
    /// What may be done now.
    pub steps: Vec<Step>,
    /// What the rest is waiting for.
    pub waits: Vec<Wait>,
}

/// One thing to do. Each is safe to repeat.
#[derive(Debug, Clone, PartialEq)]
#[deprecated(note = "`run_plan` makes its own decisions")]
pub enum Step {
    /// Start on a group.
    Begin(GroupName),
    /// Taint a node that is to go, so that pods prefer others.
    Taint(Subject),
    /// Keep cluster-autoscaler from removing a replacement while it is still empty.
    Shield(Subject),
    /// Tag an instance, so that it can still be found once it is detached.
    Tag(Subject),
    /// Take an instance out of its group, which launches its replacement.
    Detach(Subject),
    /// Run the `--before-drain` hook.
    BeforeDrain(Subject),
    /// Cordon a node and begin its drain.
    Cordon(Subject),
    /// Take an instance out of a load balancer.
    Deregister(Subject, Balancer, Vec<Target>),
    /// Evict these pods, together.
    Evict(Subject, Vec<Arc<Pod>>),
    /// Evict our own pod and leave the rest to its successor.
    HandOver(Subject, Arc<Pod>),
    /// Terminate an instance.
    Terminate {
        /// The instance.
        subject: Subject,
        /// Whether to ask its scaling group, which runs its lifecycle hooks and need not wait to notice.
        through_pool: bool,
    },
    /// Report that an instance has been replaced, run the hook, and prompt.
    Replaced(Subject),
    /// Close a group.
    Finish(GroupName),
}

impl Step {
    /// Whether it may be taken only on a consistent reading that was made just now.
    pub fn needs_proof(&self) -> bool {
        use Step::{BeforeDrain, Cordon, Detach, Finish, HandOver, Tag, Terminate};
        matches!(
            self,
            Tag(_) | Detach(_) | BeforeDrain(_) | Cordon(_) | HandOver(..) | Terminate { .. } | Finish(_)
        )
    }

    /// The group that it works on.
    pub fn group(&self) -> &GroupName {
        use Step::*;
        match self {
            Begin(group) | Finish(group) => group,
            Taint(subject)
            | Shield(subject)
            | Tag(subject)
            | Detach(subject)
            | BeforeDrain(subject)
            | Cordon(subject)
            | Deregister(subject, ..)
            | Evict(subject, _)
            | HandOver(subject, _)
            | Terminate { subject, .. }
            | Replaced(subject) => &subject.group,
        }
    }

    /// `None` for the actions that the first release did not have.
    fn of(action: Action) -> Option<Self> {
        Some(match action {
            Action::BeginGroup(group) => Self::Begin(group),
            Action::Taint(subject) => Self::Taint(subject),
            Action::DisableScaleDown(subject) => Self::Shield(subject),
            Action::MarkForSurge(subject) => Self::Tag(subject),
            Action::StartSurge(subject) => Self::Detach(subject),
            Action::RunBeforeDrainHook(subject) => Self::BeforeDrain(subject),
            Action::Cordon(subject) => Self::Cordon(subject),
            Action::Deregister(subject, balancer, backends)
            | Action::DeregisterEarly(subject, balancer, backends) => {
                Self::Deregister(subject, LoadBalancer::from(&balancer).into(), backends)
            }
            Action::Evict(subject, pods) => Self::Evict(subject, pods),
            Action::EvictOwnPod(subject, pod) => Self::HandOver(subject, pod),
            Action::Terminate { subject, graceful } => Self::Terminate { subject, through_pool: graceful },
            Action::ReportReplaced(subject) => Self::Replaced(subject),
            Action::FinishGroup(group) => Self::Finish(group),
            Action::RemoveInheritedMarks(_) | Action::DeleteNode(_) | Action::Refill(_) => return None,
            // Only a steered plan leads to these.
            Action::RunCheck { .. }
            | Action::Keep(_)
            | Action::SetAside(_)
            | Action::BeginSoak(_)
            | Action::PassSoak(_)
            | Action::Release(_) => return None,
        })
    }
}

/// The steps that may be taken now, and what everything else waits for. `memory` must have observed `snapshot`.
#[deprecated(note = "`run_plan` makes its own decisions")]
pub fn next(snapshot: &Snapshot, memory: &Memory, plan: &Plan, now: Instant) -> Next {
    let decision = decide(Context { snapshot: &snapshot.into(), state: &memory.0, plan, now });
    Next { steps: decision.actions.into_iter().filter_map(Step::of).collect(), waits: decision.waits }
}

impl Plan {
    /// Selects instances. Blockers and warnings about them come from [`Plan::look_ahead`].
    #[deprecated(note = "use `make_plan`")]
    pub fn new(snapshot: &Snapshot, lease: Option<Lease>, policy: Policy) -> Result<Self, UnknownName> {
        Self::select(&snapshot.into(), aws::CAPABILITIES, lease, policy)
    }

    /// Finds what will block the selected instances, and what they will lose. `refreshes` are the
    /// groups that the cloud is replacing by itself, each with a description.
    #[deprecated(note = "use `make_plan`")]
    pub fn look_ahead(&mut self, snapshot: &Snapshot, refreshes: &[(GroupName, String)]) {
        let converted = snapshot::Snapshot::from(snapshot);
        let suspended = preflight::work_in_groups(self, &converted).into_iter().filter_map(|work| {
            let pool = snapshot.group(work.group.name())?.pool.as_ref()?;
            kops_provider::compat::suspended_processes(pool, &work)
        });
        let refreshing =
            refreshes.iter().map(|(group, it)| kops_provider::compat::instance_refresh(group, it));
        let found = refreshing.chain(suspended).map(Blocker::from).collect();
        preflight::add_blockers_and_warnings(self, &converted, found);
    }
}

impl Limits {
    /// The limits of `group`, of which `selected` instances besides warm ones are to be replaced.
    #[deprecated(note = "`make_plan` works out each group's limits")]
    pub fn of(group: &Group, cluster: &RollingUpdate, selected: usize, policy: &Policy) -> Self {
        Self::new(&group.into(), cluster, selected, policy, aws::CAPABILITIES)
    }
}

impl Subject {
    /// Names `instance` of `group`.
    #[deprecated(note = "set its fields")]
    pub fn of(group: &Group, instance: &Instance) -> Self {
        Self::new(&group.into(), &instance.into())
    }
}
