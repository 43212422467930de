//! Terminates an instance, through the compute service or through its pool.
//!
//! The compute service stops it at once and honours its termination protection, but its pool learns of
//! that only from a health check. The pool launches the replacement at once and runs its lifecycle
//! hooks, but ignores the protection.

use std::time::Duration;

use kops_model::{Fault, FaultKind, Group, Instance, InstanceId, Role, Snapshot, Standing};
use tokio::time::{Instant, timeout};

use super::Run;
use crate::{
    event::{Event, Subject},
    lock::write_before,
    world::{Operator, World},
};

/// The protection is read after the proof, so it must not take long.
const PROTECTION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Route {
    Compute,
    /// Through the pool, or if that refuses through the compute service.
    Pool,
    /// Through the pool, since its health checks are suspended and it would never replace the instance.
    PoolOnly,
}

impl<W: World, O: Operator> Run<'_, W, O> {
    /// `with_hooks` says that the instance is cleanly drained, so that lifecycle hooks should run. Without
    /// it the instance stops at once, even where its pool has to be asked too.
    pub(super) async fn terminate(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
        with_hooks: bool,
    ) -> Result<(), Fault> {
        let id = &subject.instance;
        let found = snapshot.instances().find(|(_, instance)| instance.id == *id);
        let route = match found {
            Some((group, instance)) => self.route(group, instance, with_hooks).await?,
            None => Route::Compute,
        };
        let deadline = self.clear_to_write()?;
        self.observer.expect_change();
        let first_try = self.memory.ending.insert(id.clone());
        let result = write_before(deadline, self.terminate_by(route, id, with_hooks)).await;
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

    async fn route(&self, group: &Group, instance: &Instance, with_hooks: bool) -> Result<Route, Fault> {
        let id = &instance.id;
        let standby = instance.standing == Standing::Standby;
        let pooled = group.pool.is_some()
            && (instance.standing.is_attached() || standby)
            && !self.memory.detached.contains(id)
            && group.role() != Role::ControlPlane;
        let checks_suspended =
            !standby && (group.suspends("HealthCheck") || group.suspends("ReplaceUnhealthy"));
        // A pool never checks the health of an instance in standby, and would list it for ever.
        if !pooled || !(with_hooks || checks_suspended || standby) {
            return Ok(Route::Compute);
        }
        let slow = || {
            Fault::new(FaultKind::Transient, format!("read the termination protection of {id}"), "no answer")
        };
        let protected = timeout(PROTECTION_TIMEOUT, self.world.is_protected_from_termination(id)).await;
        match protected.unwrap_or_else(|_| Err(slow())) {
            Ok(false) if checks_suspended => Ok(Route::PoolOnly),
            Ok(false) => Ok(Route::Pool),
            Err(fault) if checks_suspended => Err(health_checks_are_suspended(fault)),
            Ok(true) | Err(_) => Ok(Route::Compute),
        }
    }

    async fn terminate_by(&self, route: Route, id: &InstanceId, with_hooks: bool) -> Result<(), Fault> {
        if route == Route::Compute {
            return self.world.terminate(id).await;
        }
        match self.world.terminate_in_pool(id).await {
            Ok(()) if with_hooks => Ok(()),
            Ok(()) => {
                if let Err(fault) = self.world.terminate(id).await {
                    self.warn(format!("{fault}; its group terminates it once any lifecycle hook has ended"));
                }
                Ok(())
            }
            Err(fault) if fault.may_pass() || fault.kind == FaultKind::Credentials => Err(fault),
            Err(fault) if route == Route::PoolOnly && fault.kind != FaultKind::NotFound => {
                Err(health_checks_are_suspended(fault))
            }
            Err(_) => self.world.terminate(id).await,
        }
    }
}

fn health_checks_are_suspended(fault: Fault) -> Fault {
    let cause = format!(
        "{}. Its group's health checks are suspended, so it would not replace an instance that is terminated \
         any other way; allow this call, or resume HealthCheck and ReplaceUnhealthy",
        fault.cause
    );
    Fault { cause, ..fault }
}
