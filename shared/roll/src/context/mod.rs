//! Answers questions about the cluster from the latest reading and the run's state together.
//!
//! A function named `check_*` succeeds if the roll may go on, and otherwise says what to wait for.

mod balancers;
mod control_plane;
mod pods;
mod soak;
mod workloads;

use std::time::Duration;

use kops_model::{
    Role, Standing, duration,
    snapshot::{Group, Instance, Snapshot},
};
use tokio::time::Instant;

use crate::{
    event::Subject,
    plan::Plan,
    state::{CLOUD_LAG, HealthStatus, Phase, RollState},
    wait::{Wait, WaitFor, WaitKind},
};

/// The longest that we wait for a healthy node to pass its load balancers' health checks too.
const MAX_BALANCER_WAIT: Duration = Duration::from_mins(5);

/// Everything that a decision may depend on.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) state: &'a RollState,
    pub(crate) plan: &'a Plan,
    pub(crate) now: Instant,
}

impl<'a> Context<'a> {
    pub(crate) fn phase(&self, instance: &Instance) -> &'a Phase {
        self.state.phase(&instance.id)
    }

    /// The group's selected instances that have been neither terminated nor kept yet.
    pub(crate) fn remaining(self, group: &'a Group) -> impl Iterator<Item = &'a Instance> {
        group.instances.iter().filter(move |instance| {
            self.plan.is_selected(instance)
                && instance.standing != Standing::Leaving
                && !self.phase(instance).is_terminated()
                && !self.phase(instance).is_kept()
        })
    }

    /// Whether the roll may work on `instance`. After a pause, a stop or a limit, it must have begun before.
    pub(crate) fn may_go_on_with(&self, instance: &Instance) -> bool {
        !self.state.begins_nothing() || self.state.instance(&instance.id).has_begun
    }

    /// The instances that count towards the group's desired size. Those that hold a surge slot, or that we have
    /// asked to terminate, do not, whatever a stale reading says.
    pub(crate) fn members(self, group: &'a Group) -> impl Iterator<Item = &'a Instance> {
        group.attached().filter(move |it| {
            !self.holds_surge_slot(group, it) && !self.phase(it).termination_was_requested()
        })
    }

    pub(crate) fn is_at_desired_size(&self, group: &'a Group) -> bool {
        self.members(group).count() >= group.desired()
    }

    /// Whether it counts against `maxSurge`: its surge has started, or it is marked and this run will start one.
    pub(crate) fn holds_surge_slot(&self, group: &Group, instance: &Instance) -> bool {
        let surge = self.state.surge(&instance.id);
        let group_surges = || self.plan.group(group.name()).is_some_and(|plan| plan.limits.max_surge > 0);
        surge.has_started() || surge.is_reserved() && group_surges()
    }

    pub(crate) fn surge_has_started(&self, instance: &Instance) -> bool {
        self.state.surge(&instance.id).has_started()
    }

    /// Whether it is marked for a surge, and the cloud is not known to be launching its replacement.
    pub(crate) fn surge_awaits_start(&self, group: &Group, instance: &Instance) -> bool {
        instance.standing == Standing::InService
            && self.holds_surge_slot(group, instance)
            && !self.surge_has_started(instance)
    }

    pub(crate) fn before_drain_hook_is_due(&self, instance: &Instance) -> bool {
        self.plan.policy.before_drain && !self.state.instance(&instance.id).before_drain_hook_ran
    }

    /// Whether its kubelet has been silent for so long that we no longer wait for its pods.
    pub(crate) fn kubelet_timed_out(&self, instance: &Instance) -> bool {
        let silence = self.state.health.get(&instance.id).and_then(|health| health.silence.as_ref());
        silence.is_some_and(|silence| self.now >= silence.since + self.plan.policy.dead_after)
    }

    /// Whether an old instance still does its job, so that losing it would cost the cluster something.
    pub(crate) fn is_working(&self, group: &Group, instance: &Instance) -> bool {
        instance.node.as_ref().is_some_and(|node| node.is_ready())
            && (group.role() != Role::ControlPlane || self.state.etcd_serving_since(&instance.id).is_some())
    }

    /// Whether it was launched so recently that it may still be about to join.
    pub(crate) fn is_recently_launched(&self, instance: &Instance) -> bool {
        let timeout = self.plan.policy.validation_timeout;
        instance.launched.is_none_or(|at| duration::since(at, self.snapshot.taken) <= timeout)
    }

    /// Whether the role's `--*-interval` takes the place of every health check, as with `--cloudonly` in kOps.
    pub(crate) fn is_cloud_only_with_interval(&self, role: Role) -> bool {
        self.plan.policy.cloud_only && self.plan.policy.interval(role).is_some()
    }

    /// Whether this run began so recently that an earlier run's last writes may not show yet.
    pub(crate) fn run_just_began(&self) -> bool {
        self.state.readings.is_none_or(|readings| self.now < readings.first + CLOUD_LAG)
    }

    /// Checks that `instance` has been healthy for `--min-ready`, and returns for how long it has been.
    fn check_min_ready(&self, group: &Group, instance: &Instance) -> Result<Duration, WaitFor> {
        let name = || Subject::new(group, instance);
        let min_ready = self.plan.min_ready(group.role());
        match self.state.health.get(&instance.id).map(|health| &health.status) {
            Some(HealthStatus::HealthySince(since)) if self.now >= *since + min_ready => {
                Ok(self.now - *since)
            }
            Some(HealthStatus::HealthySince(_)) | None => {
                let message = format!("{} to stay healthy for {}", name(), duration::show(min_ready));
                Err(WaitFor::new(WaitKind::Margin, message))
            }
            Some(HealthStatus::Unhealthy(problem)) => {
                let only_the_cloud_can_tell = instance.standing == Standing::Starting
                    || self.snapshot.kube.is_none()
                    || group.role() == Role::Bastion;
                let kind = if only_the_cloud_can_tell { WaitKind::Launch } else { WaitKind::Boot };
                Err(WaitFor::new(kind, format!("{}, which {problem}", name())))
            }
        }
    }

    /// Checks that `instance` can take over from an old one: it has been healthy for `--min-ready`, and
    /// its load balancers send it traffic. We wait for that traffic only for [`MAX_BALANCER_WAIT`] or half of
    /// `--validation-timeout`, since a balancer's own minimum is checked before each instance leaves it.
    pub(crate) fn check_can_take_over(&self, group: &'a Group, instance: &Instance) -> Result<(), WaitFor> {
        let healthy_for = self.check_min_ready(group, instance)?;
        let policy = &self.plan.policy;
        if policy.cloud_only || healthy_for >= MAX_BALANCER_WAIT.min(policy.validation_timeout / 2) {
            return Ok(());
        }
        self.check_healthy_in_balancers(group, instance)
    }

    pub(crate) fn can_take_over(&self, group: &'a Group, instance: &Instance) -> bool {
        self.check_can_take_over(group, instance).is_ok()
    }

    /// Whether `instance` was launched during this roll and is not itself going to be replaced.
    pub(crate) fn is_replacement(&self, instance: &Instance) -> bool {
        !self.plan.is_selected(instance) && self.plan.launched_during_roll(instance)
    }

    /// A wait of `group`, or with `None` of the whole roll, that `--validation-timeout` limits.
    pub(crate) fn health_wait(&self, group: Option<&Group>, reason: WaitFor) -> Wait {
        Wait {
            group: group.map(|group| group.name().clone()),
            instance: None,
            kind: reason.kind,
            message: reason.message,
            // The time for which a node must then stay healthy is added. That of the control plane is the longest.
            limit: Some(self.plan.policy.validation_timeout + self.plan.min_ready(Role::ControlPlane)),
        }
    }

    /// What to wait for in a group that lacks an instance.
    pub(crate) fn wait_for_launch(&self, group: &'a Group) -> WaitFor {
        let (members, desired) = (self.members(group).count(), group.desired());
        if members >= desired {
            return WaitFor::new(WaitKind::Launch, "a fresh reading of the group");
        }
        let mut message = format!("a replacement to launch ({members} of {desired} instances)");
        let held = group.instances.iter().find_map(|it| Some((it, it.termination_held_by.as_ref()?)));
        if let Some((instance, holder)) = held {
            message += &format!("; {holder} holds {} in {}", instance.id, instance.state);
        }
        WaitFor::new(WaitKind::Launch, message)
    }
}
