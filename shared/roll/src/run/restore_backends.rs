//! Puts the instances that survive a run back into their load balancers.

use std::time::Duration;

use futures::future::join_all;
use kops_model::{
    Standing,
    cloud::{BackendState, Balancer, Membership},
    snapshot::{Group, Instance},
};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Run, retry::retry_until};
use crate::{
    clients::{Cluster, Leases},
    frontend::Frontend,
    state::{CLOUD_LAG, RegistrationPhase},
};

/// How long we wait for the deregistration that follows a detach.
const DETACH_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// Returns a note for each instance that is or may be left out, with the command that puts it back.
    pub(super) async fn restore_backends(
        &self,
        instances: &[(&Group, &Instance)],
        deadline: Instant,
    ) -> Vec<String> {
        if self.plan.policy.cloud_only {
            return Vec::new();
        }
        let restores = instances.iter().flat_map(|(group, instance)| {
            group.balancers().iter().map(move |balancer| self.restore_backend(balancer, instance, deadline))
        });
        join_all(restores).await.into_iter().flatten().collect()
    }

    async fn restore_backend(
        &self,
        balancer: &Balancer,
        instance: &Instance,
        deadline: Instant,
    ) -> Option<String> {
        let (balancers, id) = (self.clients.cloud.load_balancers()?, &instance.id);
        let mut registration = self.state.registration(id, balancer);
        let someone_else_took_it_out = instance.standing == Standing::Standby
            || instance.node.as_ref().is_some_and(|node| node.removed_by().is_some());
        if someone_else_took_it_out || registration.was_out_before_roll() {
            return None;
        }

        // The cloud deregisters an instance some time after its detach. That would undo a registration
        // which we made too early, so we first wait for it to show.
        let mut detach_is_pending = match registration.phase {
            RegistrationPhase::Detaching => true,
            RegistrationPhase::Untouched => instance.membership == Membership::Detaching,
            RegistrationPhase::Deregistering
            | RegistrationPhase::Out
            | RegistrationPhase::Registering(_)
            | RegistrationPhase::Back => false,
        };
        let drain = self.state.drain(id);
        // If the drain has deregistered the instance too, no reading can show the cloud's own deregistration.
        // All we can do is to give that its time.
        if self.plan.surge_detaches()
            && drain.is_some()
            && let Some(detached_at) = self.state.surge(id).requested()
        {
            sleep_until(detached_at + CLOUD_LAG).await;
        }
        let give_up = Instant::now() + DETACH_TIMEOUT;
        let reading = loop {
            let reading = retry_until(give_up, || balancers.backends(balancer)).await;
            let Ok(backends) = &reading else { break reading };
            registration.record_ports(id, backends);
            detach_is_pending &= registration.is_on_all_ports(id, backends);
            if !detach_is_pending || Instant::now() >= give_up {
                break reading;
            }
            sleep(POLL_INTERVAL).await;
        };

        let current = reading.unwrap_or_default();
        let backends = registration.backends_to_restore(id, &current);
        let command = balancers.register_command(balancer, &backends);
        match retry_until(deadline, || self.write(balancers.register(balancer, &backends))).await {
            Ok(()) if detach_is_pending => Some(format!(
                "{id} may yet be taken out of {balancer} by its detach. If it is, run: {command}"
            )),
            Ok(()) => None,
            Err(fault) => {
                // If deregistering was denied too, the instance never left.
                let is_healthy = current.iter().any(|it| it.id == *id && it.state == BackendState::Healthy);
                let we_deregistered = registration.left_early
                    || drain.is_some_and(|drain| drain.deregistered.contains_key(balancer));
                if is_healthy && !detach_is_pending && !we_deregistered {
                    return None;
                }
                Some(format!("{id} is out of {balancer}, since we {fault}. Run: {command}"))
            }
        }
    }
}
