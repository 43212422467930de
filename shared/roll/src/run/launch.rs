//! Has the cloud launch replacements: by a surge, or by a refill where it launches none by itself.

use kops_model::{Fault, FaultKind, GroupName, Role, cloud::Refill, snapshot::Snapshot};
use tokio::time::Instant;

use super::{
    EarlyExit, Run,
    execute::{ActionError, find},
};
use crate::{
    clients::{Cluster, Leases},
    decide::{Reregistration, groups_to_refill},
    event::{Event, Subject},
    frontend::Frontend,
    lock::write_before,
    state::{CLOUD_LAG, RegistrationPhase, Replacements, SurgePhase},
    wait::WaitKind,
};

/// Each surge restarts the timeouts, so without this limit we could fight an autoscaler for ever.
const MAX_SURGES_UNDONE: u32 = 3;

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// Where the cloud keeps no mark, the mark reaches the Lease with the record, before the next action.
    pub(super) async fn mark_for_surge(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
    ) -> Result<(), Fault> {
        if self.plan.surge_detaches() {
            let (group, instance) = find(snapshot, subject)?;
            self.reader.expect_change();
            self.write(self.clients.surges()?.mark(group, &instance.id)).await?;
        }
        self.state.instance_mut(&subject.instance).surge.mark();
        let group = self.state.group_mut(&subject.group);
        group.replacements = Replacements::Launching;
        group.skip_health_checks = false;
        Ok(())
    }

    pub(super) async fn start_surge(&mut self, snapshot: &Snapshot, subject: &Subject) -> Result<(), Fault> {
        let (id, (group, _), surges) = (&subject.instance, find(snapshot, subject)?, self.clients.surges()?);
        if self.state.instance(id).surges_undone >= MAX_SURGES_UNDONE {
            let cause = format!(
                "its group was grown {MAX_SURGES_UNDONE} times, and lost the new instance each time; \
                 check the quota and any autoscaler, or pass --max-surge 0"
            );
            return Err(Fault::new(
                FaultKind::Rejected,
                format!("launch the replacement of {subject}"),
                cause,
            ));
        }
        let deadline = self.begin_write()?;
        self.reader.expect_change();
        let first_attempt = self.state.surge(id).requested().unwrap_or_else(Instant::now);
        self.state.instance_mut(id).surge = SurgePhase::Requested(first_attempt);
        self.state.group_mut(&subject.group).replacements = Replacements::Launching;

        let result = write_before(deadline, surges.start(group, id)).await;
        let may_have_taken_effect = result.as_ref().err().is_none_or(Fault::may_pass);
        if may_have_taken_effect && self.plan.surge_detaches() {
            for balancer in group.balancers() {
                self.state.set_registration(id, balancer, RegistrationPhase::Detaching);
            }
        }
        if let Err(mut fault) = result {
            // The cloud may be terminating the instance, which a later reading will show. So a rejection
            // ends the run only if it goes on.
            if fault.kind == FaultKind::Rejected && first_attempt.elapsed() < CLOUD_LAG {
                fault.kind = FaultKind::Conflict;
            }
            return Err(fault);
        }
        self.state.instance_mut(id).surge.confirm(Instant::now());
        self.state.expect_replacement(&subject.group, self.plan, Instant::now());
        self.frontend.emit(Event::Detached(subject.clone()));
        Ok(())
    }

    /// Puts a detached instance back into a load balancer. If that is denied, the surge only gets narrower.
    pub(super) async fn register_again(&mut self, again: &Reregistration) -> Result<(), Fault> {
        let Reregistration { subject, balancer, backends } = again;
        let (balancers, deadline) = (self.clients.load_balancers()?, self.begin_write()?);
        self.reader.expect_change();
        if let Err(fault) = write_before(deadline, balancers.register(balancer, backends)).await
            && fault.kind == FaultKind::Denied
        {
            self.state.balancers.cannot_register = true;
            self.warn(format!("{fault}; the surge waits for replacements to fill {balancer}"));
            return Ok(());
        }
        // A request that failed may have taken effect. If it does not show, it is made again.
        self.state.set_registration(
            &subject.instance,
            balancer,
            RegistrationPhase::Registering(Instant::now()),
        );
        Ok(())
    }

    /// The API is down for as long as a control plane lacks its quorum, so the cloud's last poll must be
    /// enough to refill it.
    pub(super) async fn refill_control_plane_without_api(&mut self) -> Result<(), ActionError> {
        if self.plan.cloud.refill != Refill::OnRequest {
            return Ok(());
        }
        self.reader.expect_change();
        let Some(snapshot) = self.reader.join_last_poll(self.plan, None, self.frontend.wall_clock()) else {
            return Ok(());
        };
        let short = groups_to_refill(self.context(&snapshot, Instant::now()))
            .find(|it| it.role() == Role::ControlPlane);
        match short.map(|group| group.name().clone()) {
            Some(name) => self.refill(&snapshot, &name).await,
            None => Ok(()),
        }
    }

    /// A refill can take minutes, which is longer than any one write may. So it runs as a hook does, for as
    /// long as the lock is being renewed. That of a control-plane group goes on without renewals, since
    /// those may have to wait for it. It only brings the group back to its desired size.
    pub(super) async fn refill(&mut self, snapshot: &Snapshot, name: &GroupName) -> Result<(), ActionError> {
        let Some(group) = snapshot.group(name) else { return Ok(()) };
        let needs_lock = group.role() != Role::ControlPlane;
        if needs_lock {
            self.check_lock()?;
        } else if let Some(holder) = self.lock_lost_to() {
            return Err(EarlyExit::Failed(holder).into());
        }
        self.has_written.set(true);
        self.reader.expect_change();
        self.timers.pause();
        let message = "the cloud to launch the missing instances".into();
        self.frontend.emit(Event::Waiting {
            group: Some(name.clone()),
            instance: None,
            kind: WaitKind::Launch,
            message,
        });
        let failed = |cause| Err(Fault::new(FaultKind::Transient, format!("refill {name}"), cause));
        let refill = async {
            tokio::select! {
                biased;
                result = self.clients.cloud.refill(group) => result,
                () = self.until_lock_is_lost(needs_lock) => failed("the lock could not be kept"),
            }
        };
        self.interruptible(refill).await??;
        self.state.refills.insert(name.clone(), Instant::now());
        // As in kOps, an `--*-interval` is the replacement's time to boot, so it counts from here.
        if self.state.is_rolling(name) {
            self.state.expect_replacement(name, self.plan, Instant::now());
        }
        Ok(())
    }
}
