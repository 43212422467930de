//! Takes one step, and remembers it.

use std::time::Duration;

use kops_model::{
    Fault, FaultKind, NodeName, Snapshot,
    marks::{Mark, NodePatch},
    node::Node,
    pod::Eviction,
};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::{Halt, Run, interruptible};
use crate::{
    decide::{Reregistration, Step},
    event::{Event, Subject},
    lock::{self, Lock, write_before},
    memory::{CLOUD_LAG, Drain, GivenUp, TargetPhase},
    world::{Answer, Hook, Operator, World},
};

/// A kubelet writes to its Node too, so a conflict or two is ordinary.
const PATCH_TRIES: usize = 4;

/// Why a step did not complete.
enum Setback {
    Fault(Fault),
    Halt(Halt),
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<Halt> for Setback {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
}

impl<W: World, O: Operator> Run<'_, W, O> {
    /// Takes `step`. Returns the fault of a request that failed, after which the roll must look again.
    pub(super) async fn act(&mut self, snapshot: &Snapshot, step: &Step) -> Result<Option<Fault>, Halt> {
        let span = self.spans.step(step);
        match self.try_step(snapshot, step).instrument(span.clone()).await {
            Ok(()) => {
                if step.needs_proof() || matches!(step, Step::Replaced(_)) {
                    self.waits.progressed(step.group());
                }
                Ok(None)
            }
            Err(Setback::Fault(fault)) => {
                span.record("error", format!("could not {}", fault.step));
                Ok(Some(fault))
            }
            Err(Setback::Halt(halt)) => {
                if let Halt::Failed(why) = &halt {
                    span.record("error", why.as_str());
                }
                Err(halt)
            }
        }
    }

    /// Called just before each write: fails unless the lock is still surely ours, and returns the
    /// write's deadline.
    pub(super) fn clear_to_write(&self) -> Result<Instant, Fault> {
        let deadline = self.lock.map_or_else(|| Ok(lock::unlocked_write_deadline()), Lock::write_deadline)?;
        self.changed.set(true);
        Ok(deadline)
    }

    /// Makes one write within the lock's deadline.
    pub(super) async fn write<T>(&self, request: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        write_before(self.clear_to_write()?, request).await
    }

    async fn try_step(&mut self, snapshot: &Snapshot, step: &Step) -> Result<(), Setback> {
        let (world, operator, plan) = (self.world, self.operator, self.plan);
        let pool =
            snapshot.group(step.group()).and_then(|group| group.pool.as_ref()).map_or("", |pool| &pool.name);
        match step {
            Step::Begin(group) => {
                self.memory.group(group);
                self.observer.expect_change();
                let instances = plan.group(group).map_or(0, |group| group.to_replace());
                operator.emit(Event::GroupStarted { group: group.clone(), instances });
            }
            Step::Taint(subject) => {
                // Where tainting is the whole roll, the taint is its result and no mark to clean up.
                let lasting = plan.only_taints(&subject.group);
                let taint =
                    |node: &Node| if lasting { node.tainting(true) } else { node.marking(&[Mark::Taint]) };
                if self.mark(subject, taint).await? {
                    operator.emit(Event::Tainted(subject.clone()));
                }
            }
            Step::Shield(subject) => {
                _ = self.mark(subject, |node| node.marking(&[Mark::NoScaleDown])).await?
            }
            Step::Tag(subject) => {
                self.observer.expect_change();
                self.write(world.tag_detached(&subject.instance, pool)).await?;
                self.memory.tagged.insert(subject.instance.clone());
                let group = self.memory.group(&subject.group);
                (group.awaited, group.waived) = (None, false);
            }
            Step::Detach(subject) => self.detach(snapshot, pool, subject).await?,
            Step::BeforeDrain(subject) => {
                self.lock.map(Lock::write_deadline).transpose()?;
                self.hook(Hook::BeforeDrain, subject).await?;
                self.memory.hooked.insert(subject.instance.clone());
            }
            Step::Cordon(subject) => self.cordon(snapshot, subject).await?,
            Step::Deregister(subject, balancer, targets) => {
                self.observer.expect_change();
                if self.memory.registration(&subject.instance, balancer).phase != TargetPhase::Detaching {
                    self.memory.set_target_phase(&subject.instance, balancer, TargetPhase::Deregistering);
                }
                let result = self.write(world.deregister(balancer, targets)).await;
                if self.tolerate(result, subject, GivenUp::Balancers)?.is_some() {
                    self.drain(subject).deregistered.insert(balancer.clone(), Instant::now());
                    operator.emit(Event::Deregistered {
                        subject: subject.clone(),
                        balancer: balancer.to_string(),
                    });
                }
            }
            Step::Evict(subject, pods) => self.evict(snapshot, subject, pods).await?,
            Step::HandOver(_, pod) => {
                return Err(match self.write(world.evict(pod)).await? {
                    Eviction::Accepted | Eviction::Gone => Halt::HandedOver.into(),
                    Eviction::Refused(why) => {
                        Fault::new(FaultKind::Transient, format!("evict our own pod {pod}"), why).into()
                    }
                });
            }
            Step::Terminate { subject, through_pool } => {
                self.terminate(snapshot, subject, *through_pool).await?
            }
            Step::Replaced(subject) => self.replaced(subject).await?,
            Step::Finish(group) => {
                self.memory.group(group).finished = true;
                operator.emit(Event::GroupFinished { group: group.clone() });
            }
        }
        Ok(())
    }

    async fn detach(&mut self, snapshot: &Snapshot, pool: &str, subject: &Subject) -> Result<(), Fault> {
        let (id, deadline) = (&subject.instance, self.clear_to_write()?);
        self.observer.expect_change();
        let first_try = *self.memory.detaching.entry(id.clone()).or_insert_with(Instant::now);
        self.memory.group(&subject.group).awaited = None;
        let result = write_before(deadline, self.world.detach(pool, id)).await;
        if result.as_ref().err().is_none_or(Fault::may_pass) {
            for balancer in snapshot.group(&subject.group).into_iter().flat_map(|group| group.balancers()) {
                self.memory.set_target_phase(id, balancer, TargetPhase::Detaching);
            }
        }
        result.map_err(|fault| match fault.kind {
            // The instance may be on its way out, which our reading does not show yet.
            FaultKind::Rejected if first_try.elapsed() < CLOUD_LAG => {
                Fault { kind: FaultKind::Conflict, ..fault }
            }
            _ => fault,
        })?;
        self.memory.detached.insert(id.clone());
        self.memory.owe_replacement(&subject.group, self.plan, Instant::now());
        self.operator.emit(Event::Detached(subject.clone()));
        Ok(())
    }

    /// Puts a detached instance back into a load balancer. If that is refused the surge only gets narrower.
    pub(super) async fn register_again(&mut self, again: &Reregistration) -> Result<(), Fault> {
        let Reregistration { subject, balancer, targets } = again;
        let deadline = self.clear_to_write()?;
        self.observer.expect_change();
        if let Err(fault) = write_before(deadline, self.world.register_targets(balancer, targets)).await
            && fault.kind == FaultKind::Denied
        {
            self.memory.cannot_register = true;
            self.warn(format!("{fault}; the surge waits for replacements to fill {balancer}"));
            return Ok(());
        }
        // A request that failed may have taken effect. If it does not show, it is made again.
        self.memory.set_target_phase(&subject.instance, balancer, TargetPhase::Registering(Instant::now()));
        Ok(())
    }

    pub(super) fn drain(&mut self, subject: &Subject) -> &mut Drain {
        self.memory.drains.entry(subject.instance.clone()).or_default()
    }

    /// With `--fail-on-drain-error=false`, turns a lasting fault into a warning and gives up on `part`.
    pub(super) fn tolerate<T>(
        &mut self,
        result: Result<T, Fault>,
        subject: &Subject,
        part: GivenUp,
    ) -> Result<Option<T>, Fault> {
        match result {
            Err(fault) if self.may_ignore(&fault) => {
                self.warn(format!("{fault}; going on"));
                self.drain(subject).given_up.insert(part);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn may_ignore(&self, fault: &Fault) -> bool {
        !self.plan.policy.fail_on_drain_error && matches!(fault.kind, FaultKind::Denied | FaultKind::Rejected)
    }

    /// Reads a Node and applies the patch that `change` makes from it. Says whether there was one.
    async fn patch(
        &self,
        name: &NodeName,
        change: impl Fn(&Node) -> Option<NodePatch>,
    ) -> Result<bool, Fault> {
        match self.world.node(name).await? {
            Some(node) => self.patch_from(node, change).await,
            None => Ok(false),
        }
    }

    /// The same for a Node that has been read already. It is read again only if it has changed since.
    pub(super) async fn patch_from(
        &self,
        mut node: Node,
        change: impl Fn(&Node) -> Option<NodePatch>,
    ) -> Result<bool, Fault> {
        let mut tries = 0;
        loop {
            let Some(patch) = change(&node) else { return Ok(false) };
            tries += 1;
            match self.write(self.world.patch_node(&node.name, &patch)).await {
                Err(fault) if fault.kind == FaultKind::Conflict && tries < PATCH_TRIES => {}
                Err(fault) if fault.kind == FaultKind::NotFound => return Ok(false),
                result => return result.map(|()| true),
            }
            let Some(changed) = self.world.node(&node.name).await? else { return Ok(false) };
            node = changed;
        }
    }

    async fn mark(
        &mut self,
        subject: &Subject,
        change: impl Fn(&Node) -> Option<NodePatch>,
    ) -> Result<bool, Fault> {
        let Some(node) = &subject.node else { return Ok(false) };
        let patched = match self.patch(node, change).await {
            Err(fault) if self.may_ignore(&fault) => {
                self.warn(format!("{fault}; going on"));
                false
            }
            result => result?,
        };
        self.memory.marked.insert(node.clone());
        Ok(patched)
    }

    async fn cordon(&mut self, snapshot: &Snapshot, subject: &Subject) -> Result<(), Fault> {
        if let Some(node) = &subject.node {
            let result =
                self.patch(node, |node| node.marking(&[Mark::Cordon, Mark::Exclude, Mark::Drain])).await;
            if self.tolerate(result, subject, GivenUp::Cordon)?.is_some() {
                self.operator.emit(Event::Cordoned(subject.clone()));
            }
            self.announce(
                snapshot,
                subject,
                "RollingUpdateDraining",
                "Draining the node to replace its instance",
                false,
            )
            .await;
        }
        self.drain(subject).had_node = subject.node.is_some();
        self.memory.group(&subject.group).waived = false;
        Ok(())
    }

    async fn replaced(&mut self, subject: &Subject) -> Result<(), Setback> {
        let (operator, plan) = (self.operator, self.plan);
        let overdue = self.memory.overdue_hooks.contains(subject);
        if plan.policy.after_replace {
            self.lock.map(Lock::write_deadline).transpose()?;
        }
        if overdue {
            self.memory.overdue_hooks.retain(|other| other != subject);
            self.memory.closing_waived = false;
        } else {
            self.memory.group(&subject.group).unreported.retain(|other| other != subject);
            operator.emit(Event::Replaced(subject.clone()));
        }
        if plan.policy.after_replace {
            self.hook(Hook::AfterReplace, subject).await?;
            self.memory.owed_hooks.retain(|owed| owed.instance != subject.instance);
        }
        let more = self.memory.ended.len() + self.memory.vanished.len() < plan.to_replace();
        if plan.policy.interactive && !self.memory.stop_asking && more && !overdue {
            self.waits.pause();
            match interruptible(operator, plan, self.began, operator.ask()).await? {
                Answer::Yes => {}
                Answer::Always => self.memory.stop_asking = true,
                Answer::No => return Err(Halt::Stopped.into()),
            }
        }
        Ok(())
    }

    /// Runs a hook. It may change the cluster, so it is ended if the lock is lost.
    async fn hook(&mut self, hook: Hook, subject: &Subject) -> Result<(), Halt> {
        let name = self.operator.hook_name(hook);
        self.operator.emit(Event::Hook { hook: name, subject: subject.clone() });
        self.waits.pause();
        let lock_lost = async {
            let may_go_on = |lock: &Lock<W, O>| match self.operator.hook_needs_lock(hook) {
                true => lock.write_deadline().is_ok(),
                false => lock.lost_to().is_none(),
            };
            while self.lock.is_none_or(may_go_on) {
                sleep(Duration::from_secs(1)).await;
            }
        };
        let run = async {
            tokio::select! {
                result = self.operator.run_hook(hook, subject) => result,
                () = lock_lost => Err("the lock could not be kept".into()),
            }
        };
        let result = interruptible(self.operator, self.plan, self.began, run).await?;
        result.map_err(|why| Halt::Failed(format!("the {name} hook failed for {subject}: {why}")))
    }

    /// Records a Kubernetes Event on the subject's Node. It is a courtesy, so a failure stops nothing.
    pub(super) async fn announce(
        &self,
        snapshot: &Snapshot,
        subject: &Subject,
        reason: &str,
        message: &str,
        warning: bool,
    ) {
        let node =
            snapshot.instances().find(|(_, i)| i.id == subject.instance).and_then(|(_, i)| i.node.as_ref());
        let (Some(node), true) = (node, self.records_events.get()) else { return };
        let message = format!("{message} ({})", self.plan.policy.holder);
        if let Err(fault) = self.world.record_event(node, reason, &message, warning).await
            && fault.kind == FaultKind::Denied
            && self.records_events.replace(false)
        {
            self.warn(format!("no Kubernetes Events are recorded: {fault}"));
        }
    }
}
