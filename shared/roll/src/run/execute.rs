//! Carries out one action, and records it in the run's state.

use kops_model::{
    Fault, FaultKind,
    cloud::{Backend, Balancer},
    snapshot::{Group, Instance, Snapshot},
};
use tokio::time::Instant;
use tracing::Instrument;

use super::{EarlyExit, Run};
use crate::{
    clients::{Cluster, Leases},
    decide::Action,
    event::{Event, Subject},
    frontend::Frontend,
    state::{GivenUp, RegistrationPhase},
};

/// Why an action did not complete.
pub(super) enum ActionError {
    /// A request failed. The roll reads the cluster and decides again, unless the fault is a lasting one.
    Fault(Fault),
    Exit(EarlyExit),
}

impl From<Fault> for ActionError {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<EarlyExit> for ActionError {
    fn from(exit: EarlyExit) -> Self {
        Self::Exit(exit)
    }
}

/// Looks `subject` up in the reading that its action was decided on.
pub(super) fn find<'a>(
    snapshot: &'a Snapshot,
    subject: &Subject,
) -> Result<(&'a Group, &'a Instance), Fault> {
    let missing =
        || Fault::new(FaultKind::Conflict, format!("find {subject}"), "the latest reading lacks it");
    snapshot.instance(&subject.instance).ok_or_else(missing)
}

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// `snapshot` is the reading that `action` was decided on.
    pub(super) async fn execute(&mut self, snapshot: &Snapshot, action: &Action) -> Result<(), ActionError> {
        let span = self.spans.open(action);
        let result = self.dispatch(snapshot, action).instrument(span.clone()).await;
        match &result {
            Ok(()) if action.needs_consistent_read() || matches!(action, Action::ReportReplaced(_)) => {
                self.timers.restart_for_group(action.group());
            }
            Err(ActionError::Fault(fault)) => _ = span.record("error", format!("could not {}", fault.step)),
            Err(ActionError::Exit(EarlyExit::Failed(why))) => _ = span.record("error", why.as_str()),
            Ok(()) | Err(ActionError::Exit(_)) => {}
        }
        result
    }

    async fn dispatch(&mut self, snapshot: &Snapshot, action: &Action) -> Result<(), ActionError> {
        if let Action::MarkForSurge(subject) | Action::RunBeforeDrainHook(subject) | Action::Cordon(subject) =
            action
        {
            self.state.record_beginning(&subject.instance, Instant::now());
        }
        match action {
            Action::BeginGroup(group) => {
                self.state.group_mut(group);
                self.estimate.begin(group, self.began.elapsed());
                self.reader.expect_change();
                let instances = self.plan.group(group).map_or(0, |group| group.to_replace());
                self.frontend.emit(Event::GroupStarted { group: group.clone(), instances });
            }
            Action::Taint(subject) => self.taint(subject).await?,
            Action::DisableScaleDown(subject) => self.disable_scale_down(subject).await?,
            Action::RemoveInheritedMarks(subject) => self.remove_inherited_marks(subject).await?,
            Action::MarkForSurge(subject) => self.mark_for_surge(snapshot, subject).await?,
            Action::StartSurge(subject) => self.start_surge(snapshot, subject).await?,
            Action::RunBeforeDrainHook(subject) => self.before_drain(snapshot, subject).await?,
            Action::Cordon(subject) => self.cordon(snapshot, subject).await?,
            Action::Deregister(subject, balancer, backends)
            | Action::DeregisterEarly(subject, balancer, backends) => {
                self.deregister(subject, balancer, backends).await?
            }
            Action::Evict(subject, pods) => self.evict(snapshot, subject, pods).await?,
            Action::EvictOwnPod(_, pod) => {
                self.evict_own_pod(pod).await?;
                return Err(EarlyExit::HandedOver.into());
            }
            Action::RunCheck { group, after_drain } => self.check(group, *after_drain).await?,
            Action::Keep(subject) => self.keep(snapshot, subject).await?,
            Action::SetAside(subject) => self.set_aside(subject).await?,
            Action::BeginSoak(group) => self.begin_soak(snapshot, group),
            Action::PassSoak(group) => self.pass_soak(group),
            Action::Release(subject) => self.state.instance_mut(&subject.instance).phase.resume_drain(),
            Action::DeleteNode(subject) => self.delete_node(snapshot, subject).await?,
            Action::Terminate { subject, graceful } => self.terminate(snapshot, subject, *graceful).await?,
            Action::Refill(group) => self.refill(snapshot, group).await?,
            Action::ReportReplaced(subject) => self.report_replaced(snapshot, subject).await?,
            Action::FinishGroup(group) => {
                self.state.group_mut(group).finished = true;
                self.estimate.finish(group);
                if self.state.ending.is_none() || self.is_done_with(group) {
                    self.frontend.emit(Event::GroupFinished { group: group.clone() });
                }
            }
        }
        Ok(())
    }

    async fn deregister(
        &mut self,
        subject: &Subject,
        balancer: &Balancer,
        backends: &[Backend],
    ) -> Result<(), Fault> {
        let id = &subject.instance;
        self.reader.expect_change();
        if self.state.registration(id, balancer).phase != RegistrationPhase::Detaching {
            self.state.set_registration(id, balancer, RegistrationPhase::Deregistering);
        }
        match self.write(self.clients.load_balancers()?.deregister(balancer, backends)).await {
            Ok(()) => {
                match self.state.drain_mut(id) {
                    Some(drain) => _ = drain.deregistered.insert(balancer.clone(), Instant::now()),
                    None => self.state.registration_mut(id, balancer).left_early = true,
                }
                self.frontend
                    .emit(Event::Deregistered { subject: subject.clone(), balancer: balancer.to_string() });
                Ok(())
            }
            Err(fault) => self.go_on_without(GivenUp::Balancers, subject, fault),
        }
    }

    /// With `--fail-on-drain-error=false`, turns a refusal into a warning. Otherwise fails with `fault`.
    pub(super) fn tolerate(&self, fault: Fault) -> Result<(), Fault> {
        if self.plan.policy.fail_on_drain_error
            || !matches!(fault.kind, FaultKind::Denied | FaultKind::Rejected)
        {
            return Err(fault);
        }
        self.warn(format!("{fault}; going on"));
        Ok(())
    }

    /// Like [`Self::tolerate`], and gives up on that `part` of the drain.
    pub(super) fn go_on_without(
        &mut self,
        part: GivenUp,
        subject: &Subject,
        fault: Fault,
    ) -> Result<(), Fault> {
        self.tolerate(fault)?;
        if let Some(drain) = self.state.drain_mut(&subject.instance) {
            drain.given_up.insert(part);
        }
        Ok(())
    }
}
