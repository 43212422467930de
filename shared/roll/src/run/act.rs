//! Takes one step, and remembers it.

use std::sync::Arc;

use futures::{StreamExt, stream};
use kops_model::{
    Fault, FaultKind, NodeName, Snapshot,
    marks::{Mark, NodePatch},
    node::Node,
    pod::{Eviction, Pod},
};
use tokio::time::Instant;
use tracing::Instrument;

use super::{Halt, Run, interruptible};
use crate::{
    decide::Step,
    event::{Event, Subject},
    lock::Lock,
    memory::{CLOUD_LAG, Drain, GivenUp},
    world::{Answer, Hook, Operator, World},
};

const EVICTIONS_AT_ONCE: usize = 16;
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

    /// Called just before each write: fails unless the lock is still surely ours.
    pub(super) fn clear_to_write(&mut self) -> Result<(), Fault> {
        self.lock.map(Lock::write_deadline).transpose()?;
        self.changed = true;
        Ok(())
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
                self.clear_to_write()?;
                self.observer.expect_change();
                world.tag_detached(&subject.instance, pool).await?;
                self.memory.tagged.insert(subject.instance.clone());
                let group = self.memory.group(&subject.group);
                (group.awaited, group.waived) = (None, false);
            }
            Step::Detach(subject) => {
                self.clear_to_write()?;
                self.observer.expect_change();
                let first_try =
                    *self.memory.detaching.entry(subject.instance.clone()).or_insert_with(Instant::now);
                self.memory.group(&subject.group).awaited = None;
                world.detach(pool, &subject.instance).await.map_err(|fault| match fault.kind {
                    // The instance may be on its way out, which our reading does not show yet.
                    FaultKind::Rejected if first_try.elapsed() < CLOUD_LAG => {
                        Fault { kind: FaultKind::Conflict, ..fault }
                    }
                    _ => fault,
                })?;
                self.memory.detached.insert(subject.instance.clone());
                self.memory.owe_replacement(&subject.group, plan, Instant::now());
                operator.emit(Event::Detached(subject.clone()));
            }
            Step::BeforeDrain(subject) => {
                self.lock.map(Lock::write_deadline).transpose()?;
                self.hook(Hook::BeforeDrain, subject).await?;
                self.memory.hooked.insert(subject.instance.clone());
            }
            Step::Cordon(subject) => self.cordon(snapshot, subject).await?,
            Step::Deregister(subject, balancer, targets) => {
                self.clear_to_write()?;
                self.observer.expect_change();
                let result = world.deregister(balancer, targets).await;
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
                self.clear_to_write()?;
                return Err(match world.evict(pod).await? {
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

    fn drain(&mut self, subject: &Subject) -> &mut Drain {
        self.memory.drains.entry(subject.instance.clone()).or_default()
    }

    /// With `--fail-on-drain-error=false`, turns a lasting fault into a warning and gives up on `part`.
    fn tolerate<T>(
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
    pub(super) async fn patch(
        &mut self,
        name: &NodeName,
        change: impl Fn(&Node) -> Option<NodePatch>,
    ) -> Result<bool, Fault> {
        let mut tries = 0;
        loop {
            let Some(patch) = self.world.node(name).await?.as_ref().and_then(&change) else {
                return Ok(false);
            };
            self.clear_to_write()?;
            tries += 1;
            match self.world.patch_node(name, &patch).await {
                Err(fault) if fault.kind == FaultKind::Conflict && tries < PATCH_TRIES => {}
                Err(fault) if fault.kind == FaultKind::NotFound => return Ok(false),
                result => return result.map(|()| true),
            }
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
        self.drain(subject).cordoned = subject.node.is_some();
        self.memory.group(&subject.group).waived = false;
        Ok(())
    }

    async fn evict(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
        pods: &[Arc<Pod>],
    ) -> Result<(), Fault> {
        self.clear_to_write()?;
        let (world, lock) = (self.world, self.lock);
        let evictions = pods.iter().map(|pod| async move {
            lock.map(Lock::write_deadline).transpose()?;
            world.evict(pod).await
        });
        let answers: Vec<_> = stream::iter(evictions).buffered(EVICTIONS_AT_ONCE).collect().await;
        let mut lasting = Ok(());
        for (pod, answer) in pods.iter().zip(answers) {
            let now = Instant::now();
            // A request whose reply was lost may have evicted the pod, so its workload is watched too.
            if answer.as_ref().is_err_and(Fault::may_pass) {
                self.memory.workloads.watch(snapshot, pod, self.plan.policy.wait_for_workloads, now);
            }
            match self.tolerate(answer, subject, GivenUp::Pod(pod.uid.clone())) {
                Ok(None) => {}
                Ok(Some(Eviction::Refused(why))) => {
                    _ = self.drain(subject).refusals.insert(pod.uid.clone(), (now, why))
                }
                Ok(Some(answer @ (Eviction::Accepted | Eviction::Gone))) => {
                    self.memory.workloads.evicted(snapshot, pod, self.plan.policy.wait_for_workloads, now);
                    let drain = self.drain(subject);
                    drain.refusals.remove(&pod.uid);
                    drain.evicted_owners.extend(pod.traits.owner.clone());
                    if answer == Eviction::Accepted {
                        self.operator.emit(Event::Evicted { subject: subject.clone(), pod: pod.to_string() });
                    }
                }
                Err(fault) if fault.may_pass() => {
                    _ = self.drain(subject).refusals.insert(pod.uid.clone(), (now, fault.cause))
                }
                Err(fault) => lasting = Err(fault),
            }
        }
        lasting
    }

    async fn terminate(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
        through_pool: bool,
    ) -> Result<(), Fault> {
        let id = &subject.instance;
        self.clear_to_write()?;
        self.observer.expect_change();
        let first_try = self.memory.ending.insert(id.clone());
        let mut result = if through_pool {
            self.world.terminate_in_pool(id).await
        } else {
            self.world.terminate(id).await
        };
        if through_pool
            && result.as_ref().is_err_and(|fault| !fault.may_pass() && fault.kind != FaultKind::Credentials)
        {
            self.clear_to_write()?;
            result = self.world.terminate(id).await;
        }
        if first_try && result.as_ref().is_err_and(|fault| !fault.may_pass()) {
            // It was refused outright, so the instance lives and its node is ours to restore.
            self.memory.ending.remove(id);
        }
        result?;
        self.memory.end(subject, self.plan, Instant::now());
        self.operator.emit(Event::Terminated(subject.clone()));
        self.announce(snapshot, subject, "RollingUpdateTerminated", "Terminated the node's instance", false)
            .await;
        Ok(())
    }

    async fn replaced(&mut self, subject: &Subject) -> Result<(), Halt> {
        let (operator, plan) = (self.operator, self.plan);
        self.memory.group(&subject.group).unreported.retain(|other| other != subject);
        operator.emit(Event::Replaced(subject.clone()));
        if plan.policy.after_replace {
            self.hook(Hook::AfterReplace, subject).await?;
        }
        let more = self.memory.ended.len() + self.memory.vanished.len() < plan.to_replace();
        if plan.policy.interactive && !self.memory.stop_asking && more {
            match interruptible(operator, plan, self.began, operator.ask()).await? {
                Answer::Yes => {}
                Answer::Always => self.memory.stop_asking = true,
                Answer::No => return Err(Halt::Stopped),
            }
        }
        Ok(())
    }

    async fn hook(&mut self, hook: Hook, subject: &Subject) -> Result<(), Halt> {
        let name = self.operator.hook_name(hook);
        self.operator.emit(Event::Hook { hook: name, subject: subject.clone() });
        let result =
            interruptible(self.operator, self.plan, self.began, self.operator.run_hook(hook, subject))
                .await?;
        result.map_err(|why| Halt::Failed(format!("the {name} hook failed for {subject}: {why}")))
    }

    /// Records a Kubernetes Event on the subject's Node. It is a courtesy, so a failure stops nothing.
    pub(super) async fn announce(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
        reason: &str,
        message: &str,
        warning: bool,
    ) {
        let node =
            snapshot.instances().find(|(_, i)| i.id == subject.instance).and_then(|(_, i)| i.node.as_ref());
        let Some(node) = node.filter(|_| self.records_events) else { return };
        let message = format!("{message} ({})", self.plan.policy.holder);
        if let Err(fault) = self.world.record_event(node, reason, &message, warning).await
            && fault.kind == FaultKind::Denied
        {
            self.records_events = false;
            self.warn(format!("no Kubernetes Events are recorded: {fault}"));
        }
    }
}
