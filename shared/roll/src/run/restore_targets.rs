//! Puts the instances that survive a run back into their load balancers.

use std::time::Duration;

use futures::future::join_all;
use kops_model::{
    Group, Instance, InstanceId, Standing,
    fleet::{Balancer, Target, TargetState},
};
use tokio::time::{Instant, sleep, sleep_until};

use super::{Run, cleanup::insist};
use crate::{
    memory::{CLOUD_LAG, TargetPhase},
    world::{Operator, World},
};

/// How long we wait for the deregistration that follows a detach.
const DETACH_PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_secs(1);

impl<W: World, O: Operator> Run<'_, W, O> {
    /// Returns a note, with the command that mends it, for each instance that is or may be out.
    pub(super) async fn restore_targets(
        &self,
        instances: &[(&Group, &Instance)],
        deadline: Instant,
    ) -> Vec<String> {
        if self.plan.policy.cloud_only {
            return Vec::new();
        }
        let pairs = instances
            .iter()
            .flat_map(|(group, instance)| group.balancers().iter().map(move |it| (it, *instance)));
        let notes =
            join_all(pairs.map(|(balancer, instance)| self.restore_target(balancer, instance, deadline)))
                .await;
        notes.into_iter().flatten().collect()
    }

    async fn restore_target(
        &self,
        balancer: &Balancer,
        instance: &Instance,
        deadline: Instant,
    ) -> Option<String> {
        let (world, id) = (self.world, &instance.id);
        let mut registration = self.memory.registration(id, balancer);
        let is_set_aside = instance.standing == Standing::Standby
            || instance.node.as_ref().is_some_and(|node| node.removed_by().is_some());
        if is_set_aside || registration.never_was_in() {
            return None;
        }
        // The cloud deregisters an instance some time after its detach, which would undo an earlier registration.
        let mut detach_is_pending = match registration.phase {
            TargetPhase::Detaching => true,
            TargetPhase::Untouched => instance.lifecycle == "Detaching",
            TargetPhase::Deregistering
            | TargetPhase::Out
            | TargetPhase::Registering(_)
            | TargetPhase::Back => false,
        };
        let we_deregistered =
            self.memory.drains.get(id).is_some_and(|drain| drain.deregistered.contains_key(balancer));
        // If its drain has deregistered it too, no reading can show the cloud's deregistration. So we
        // give that its time.
        if let (Some(detached), true) = (self.memory.detaching.get(id), self.memory.drains.contains_key(id)) {
            sleep_until(*detached + CLOUD_LAG).await;
        }
        let give_up = Instant::now() + DETACH_PATIENCE;
        let reading = loop {
            let reading = insist(give_up, async || world.targets(balancer).await).await;
            let Ok(targets) = &reading else { break reading };
            registration.note_ports(id, targets);
            detach_is_pending &= registration.is_on_all_ports(id, targets);
            if !detach_is_pending || Instant::now() >= give_up {
                break reading;
            }
            sleep(POLL).await;
        };
        let targets = registration.targets_to_restore(id, reading.as_deref().unwrap_or_default());
        let command = register_command(balancer, id, &targets);
        match insist(deadline, async || self.write(world.register_targets(balancer, &targets)).await).await {
            Ok(()) if detach_is_pending => Some(format!(
                "{id} may yet be taken out of {balancer} by its detach. If it is, run: {command}"
            )),
            Ok(()) => None,
            Err(fault) => {
                // Where deregistering was denied too, the instance never left.
                let is_healthy =
                    |all: &Vec<Target>| all.iter().any(|t| t.id == *id && t.state == TargetState::Healthy);
                let never_left =
                    reading.as_ref().is_ok_and(is_healthy) && !detach_is_pending && !we_deregistered;
                (!never_left).then(|| format!("{id} is out of {balancer}, since we {fault}. Run: {command}"))
            }
        }
    }
}

fn register_command(balancer: &Balancer, id: &InstanceId, targets: &[Target]) -> String {
    match balancer {
        Balancer::TargetGroup(arn) => {
            let port = |target: &Target| target.port.map(|port| format!(",Port={port}")).unwrap_or_default();
            let targets: String = targets.iter().map(|target| format!(" Id={id}{}", port(target))).collect();
            format!("aws elbv2 register-targets --target-group-arn {arn} --targets{targets}")
        }
        Balancer::Classic(name) => {
            format!(
                "aws elb register-instances-with-load-balancer --load-balancer-name {name} --instances {id}"
            )
        }
    }
}
