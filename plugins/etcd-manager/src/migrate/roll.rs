//! What the migration uses of the roll: the replacement of control-plane nodes, and its lock.

use std::{cell::RefCell, collections::BTreeSet};

use jiff::Timestamp;
use kops_cli::{
    Stop, output,
    progress::{self, Progress},
};
use kops_model::{Fault, GroupName, InstanceId};
use kops_roll::{Answer, Depth, Frontend, Hook, PlanError, Selection, event::Subject};
pub(super) use kops_roll::{
    HeldLock, Leases, Policy,
    event::{Event, Outcome, Summary},
};

use super::{
    flags::Flags,
    interrupt::{self, Interrupt, Interrupts},
};
pub(super) use crate::lock::{LockError, with_lock};
use crate::sources::Sources;

/// What one roll replaces. It replaces one node at a time, and also waits for a listed group that has
/// no instance in the list.
pub(super) struct RollRequest {
    pub(super) groups: BTreeSet<GroupName>,
    pub(super) instances: BTreeSet<InstanceId>,
    pub(super) purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The roll runs the [`RollHooks`] around each replacement.
    Migrate,
    /// The roll replaces a failed instance, and runs no hook. With `cloud_only` it takes no lock and does
    /// not drain.
    Revert { cloud_only: bool },
}

/// What the roll has done to an instance that it replaces, or has seen happen to it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum InstanceEvent {
    Drained,
    Terminated,
    /// It went away without our terminating it.
    Vanished,
}

/// The migration's part in a roll. The roll holds the lock while a hook runs, and drops the hook at a
/// signal, at `--timeout`, or when the lock is lost. An error fails the roll.
pub(super) trait RollHooks {
    /// Runs when every other member serves, just before the group's node is cordoned.
    async fn before_drain(&self, group: &GroupName) -> Result<(), String>;
    /// Runs once the group's new node is ready.
    async fn after_replace(&self, group: &GroupName) -> Result<(), String>;
    fn on_instance(&self, instance: &InstanceId, event: InstanceEvent);
}

/// Runs rolls and shows their events.
pub(super) trait Roller {
    /// The waits, and the one name under which this run takes the lock.
    fn policy(&self) -> &Policy;
    async fn roll(&self, request: &RollRequest, hooks: &impl RollHooks) -> Summary;
    fn emit(&self, event: Event);
}

pub(super) struct LiveRoller<'a> {
    flags: &'a Flags,
    sources: &'a Sources,
    stop: &'a Stop,
    interrupts: &'a Interrupts,
    policy: Policy,
    /// The progress display of the latest roll.
    progress: RefCell<Option<Progress>>,
}

impl<'a> LiveRoller<'a> {
    pub(super) fn new(
        flags: &'a Flags,
        sources: &'a Sources,
        stop: &'a Stop,
        interrupts: &'a Interrupts,
    ) -> Self {
        Self { flags, sources, stop, interrupts, policy: flags.waits.policy(), progress: RefCell::default() }
    }

    async fn make_plan(
        &self,
        request: &RollRequest,
    ) -> Result<(kops_cluster::Live, kops_roll::Plan), PlanError> {
        let mut policy = self.policy.clone();
        policy.selection = Selection {
            groups: request.groups.clone(),
            instances: request.instances.iter().map(ToString::to_string).collect(),
            exact: true,
            ..Selection::default()
        };
        policy.overrides.drain_and_terminate = Some(true);
        match request.purpose {
            Purpose::Migrate => (policy.before_drain, policy.after_replace) = (true, true),
            Purpose::Revert { cloud_only } => policy.cloud_only = cloud_only,
        }
        let live = self.sources.connection.open_for_roll(policy.cloud_only).await?;
        let mut plan = kops_roll::make_plan(
            live.clients(),
            live.specs.clone(),
            policy,
            Depth::Complete,
            Timestamp::now(),
        )
        .await?;
        plan.ignore_blockers(self.flags.waits.ignored_blockers());
        // A revert replaces a node that the migration has just launched, and often while the API is failing.
        if matches!(request.purpose, Purpose::Revert { .. }) {
            plan.ignore_blockers(&[kops_roll::blocker::Kind::LocalVolume]);
        }
        Ok((live, plan))
    }
}

impl Roller for LiveRoller<'_> {
    fn policy(&self) -> &Policy {
        &self.policy
    }

    async fn roll(&self, request: &RollRequest, hooks: &impl RollHooks) -> Summary {
        // Boxing keeps the nesting of futures within the compiler's recursion limit.
        let (live, plan) = match self.interrupts.race(Box::pin(self.make_plan(request))).await {
            Ok(Ok(planned)) => planned,
            Ok(Err(error)) => return Summary::untouched(Outcome::Error, Some(error.to_string()), 0),
            Err(Interrupt::Stopped) => return Summary::untouched(Outcome::Stopped, None, 0),
            Err(timeout) => {
                return Summary::untouched(Outcome::Failed, Some(interrupt::describe(timeout)), 0);
            }
        };
        self.progress.replace(Some(Progress::new(&plan)));
        let frontend = RollFrontend { roller: self, hooks };
        Box::pin(kops_roll::run_plan(live.clients(), &frontend, &plan, self.interrupts.began)).await
    }

    fn emit(&self, event: Event) {
        // A migration may take several rolls, and has one `finished` event of its own.
        if !matches!(event, Event::Finished(_)) {
            output::stream(self.flags.output, &event);
        }
        if let Some(progress) = &mut *self.progress.borrow_mut() {
            progress.show(&event);
        }
    }
}

/// Passes a roll's calls on to the hooks, and its events on to the display.
struct RollFrontend<'a, H> {
    roller: &'a LiveRoller<'a>,
    hooks: &'a H,
}

impl<H: RollHooks> Frontend for RollFrontend<'_, H> {
    fn wall_clock(&self) -> Timestamp {
        Timestamp::now()
    }

    fn emit(&self, event: Event) {
        match &event {
            Event::Drained(old) => self.hooks.on_instance(&old.instance, InstanceEvent::Drained),
            Event::Terminated(old) => self.hooks.on_instance(&old.instance, InstanceEvent::Terminated),
            Event::Vanished(old) => self.hooks.on_instance(&old.instance, InstanceEvent::Vanished),
            _ => {}
        }
        self.roller.emit(event);
    }

    async fn stopped(&self) {
        progress::stopping(self.roller.stop).await;
    }

    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String> {
        match hook {
            Hook::BeforeDrain => self.hooks.before_drain(&subject.group).await,
            Hook::AfterReplace => self.hooks.after_replace(&subject.group).await,
        }
    }

    fn hook_needs_lock(&self, hook: Hook) -> bool {
        hook == Hook::BeforeDrain
    }

    fn after_replace_is_owed(&self) -> bool {
        false
    }

    fn hook_name(&self, hook: Hook) -> &'static str {
        match hook {
            Hook::BeforeDrain => "write-manifests",
            Hook::AfterReplace => "prove-etcd",
        }
    }

    async fn ask(&self) -> Answer {
        Answer::Yes
    }
}

/// Who holds the roll's lock during a write to the store.
#[derive(Clone, Copy)]
pub(super) enum Lock<'a, 'b> {
    /// The writer took it through [`with_lock`], so the write is made only while it is surely ours.
    Held(&'a HeldLock<'b>),
    /// The writer is a hook. Its roll holds the lock, and drops the hook if the lock is lost.
    HeldByRoll,
    /// This run could not reach or take the Lease, so nothing guards the write.
    Unreachable,
}

pub(super) async fn write_under(
    lock: Lock<'_, '_>,
    request: impl Future<Output = Result<(), Fault>>,
) -> Result<(), Fault> {
    match lock {
        Lock::Held(lock) => lock.write(request).await,
        Lock::HeldByRoll | Lock::Unreachable => request.await,
    }
}
