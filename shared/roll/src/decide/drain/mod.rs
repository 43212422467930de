//! Takes one instance from its cordon to its termination.

mod balancers;
mod evictions;
mod rollback;

use std::time::Duration;

use kops_model::{
    Role, Standing,
    marks::Mark,
    snapshot::{Group, Instance},
};

use super::action::Action;
use crate::{
    context::Context,
    event::Subject,
    state::{Checked, Drain, GivenUp},
    wait::{Wait, WaitFor, WaitKind},
    workloads::Placement,
};

/// One drain in one reading.
pub(super) struct DrainStep<'a> {
    pub(super) context: Context<'a>,
    pub(super) group: &'a Group,
    pub(super) instance: &'a Instance,
    pub(super) drain: &'a Drain,
}

impl DrainStep<'_> {
    /// The drain's next action, or what it waits for. Every reading goes through these stages from the top,
    /// so a drain pauses as soon as an earlier check stops holding.
    ///
    /// `replacements_still_ready` is the group's verdict on the replacements that it has had so far.
    pub(super) fn next(&self, replacements_still_ready: &Result<(), WaitFor>) -> Result<Action, Wait> {
        let (context, group, instance) = (self.context, self.group, self.instance);
        let health_wait = |reason| self.health_wait(reason);
        let can_be_put_back = context.is_working(group, instance) && !self.drain.node_is_deleted;

        // A rollback that did not finish has left this node in the load balancers of Services.
        if self.drain.adopted
            && instance.node.as_ref().is_some_and(|node| !node.has_mark(Mark::Exclude))
            && context.plan.record.rejects(&instance.id)
        {
            return Ok(Action::Cordon(self.subject()));
        }

        // 1. Go no further while the new nodes are in doubt, since this node may be needed again.
        if can_be_put_back {
            context.check_no_failure_on_new_nodes().map_err(health_wait)?;
            if !context.plan.surge_detaches() && context.surge_awaits_start(group, instance) {
                // The pool has been shrunk since we grew it, so the replacement must be launched again.
                return Ok(Action::StartSurge(self.subject()));
            }
            if context.surge_has_started(instance)
                && let Err(reason) = replacements_still_ready
            {
                return Err(health_wait(WaitFor::new(WaitKind::Boot, &reason.message)));
            }
        }

        // 2. Leave the load balancers. Some go on sending new connections to a draining backend, so the
        //    pods stay until that has ended. A dead node's pods serve nothing, and need not wait.
        if let Some(action) = self.next_deregistration()? {
            return Ok(action);
        }
        if self.has_live_kubelet() {
            self.check_out_of_balancers()?;
        }

        // 3. Evict the pods.
        if self.drain.initial_pods.is_none() {
            return Err(self.wait(WaitFor::new(WaitKind::Margin, "the list of its pods"), None));
        }
        let pods = context.pods_to_wait_for(instance, self.drain);
        if !pods.is_empty() {
            return self.next_evictions(&pods).map_err(|reason| match reason.kind {
                WaitKind::Workload => health_wait(reason),
                WaitKind::Turn => self.wait(reason, None),
                _ => self.wait(reason, context.plan.policy.drain_timeout),
            });
        }

        // 4. Wait until nothing needs the node any more.
        self.check_out_of_balancers()?;
        self.check_post_drain_delay()?;
        self.check_volumes_detached()?;
        if can_be_put_back && !self.drain.gave_up(&GivenUp::Workloads) {
            self.check_workloads_can_do_without_it().map_err(health_wait)?;
        }
        if group.role() == Role::ControlPlane && !context.is_cloud_only_with_interval(Role::ControlPlane) {
            context.check_control_plane_for_termination(group).map_err(health_wait)?;
        }

        // 5. Run the hooks. If an earlier run began the drain, we do not know that its hook ran, so it runs now.
        if context.before_drain_hook_is_due(instance) {
            return Ok(Action::RunBeforeDrainHook(self.subject()));
        }
        if can_be_put_back && self.check_is_due() {
            return Ok(Action::RunCheck { group: group.name().clone(), after_drain: true });
        }

        // 6. Keep it for the soak, or terminate it.
        if self.is_to_be_kept() {
            return self.keep();
        }
        if self.replacement_gets_its_node_name() && !self.drain.node_is_deleted {
            return Ok(Action::DeleteNode(self.subject()));
        }
        Ok(Action::Terminate {
            subject: self.subject(),
            graceful: can_be_put_back && self.may_shut_down_slowly(),
        })
    }

    /// With a surge the new node is there already, so the group's first check runs while this one can
    /// still be put back.
    fn check_is_due(&self) -> bool {
        let context = self.context;
        context.plan.steering.check
            && context.surge_has_started(self.instance)
            && context.state.groups.get(self.group.name()).is_some_and(|it| it.checked < Checked::AfterDrain)
    }

    fn is_to_be_kept(&self) -> bool {
        let (context, name) = (self.context, self.group.name());
        context.plan.keeps(name, self.instance)
            && !context.state.soak_has_passed(name)
            && self.has_live_kubelet()
            && !self.drain.node_is_deleted
            && matches!(self.instance.standing, Standing::InService | Standing::Detached)
    }

    /// A node that was not schedulable is drained without a surge. It needs one now, or its group stays short.
    fn keep(&self) -> Result<Action, Wait> {
        let (context, instance) = (self.context, self.instance);
        if context.surge_has_started(instance) {
            Ok(Action::Keep(self.subject()))
        } else if !context.state.surge(&instance.id).is_reserved() {
            Ok(Action::MarkForSurge(self.subject()))
        } else if context.plan.surge_detaches() && !instance.is_marked_for_surge() {
            Err(self
                .health_wait(WaitFor::new(WaitKind::Launch, format!("the tag on {} to show", instance.id))))
        } else {
            Ok(Action::StartSurge(self.subject()))
        }
    }

    /// Such a replacement must not inherit the cordoned Node, and kops-controller would turn it away while
    /// a Ready Node has its name.
    fn replacement_gets_its_node_name(&self) -> bool {
        let context = self.context;
        context.plan.cloud.reuses_names
            && self.instance.node.is_some()
            && !context.surge_has_started(self.instance)
    }

    /// A pool may run its own shutdown steps on a member, which keeps that member running for a while. That
    /// is harmless only for a fully drained worker. A control-plane instance would hold on to etcd's volumes.
    fn may_shut_down_slowly(&self) -> bool {
        let is_pool_member = self.group.pool.is_some()
            && self.instance.standing == Standing::InService
            && !self.context.surge_has_started(self.instance);
        is_pool_member && self.drain.given_up.is_empty() && self.group.role() != Role::ControlPlane
    }

    fn subject(&self) -> Subject {
        Subject::new(self.group, self.instance)
    }

    fn has_live_kubelet(&self) -> bool {
        self.instance.node.is_some() && !self.context.kubelet_timed_out(self.instance)
    }

    /// A wait of this drain, which times out after `limit`.
    fn wait(&self, WaitFor { kind, message }: WaitFor, limit: Option<Duration>) -> Wait {
        Wait {
            group: Some(self.group.name().clone()),
            instance: Some(self.instance.id.clone()),
            kind,
            message,
            limit,
        }
    }

    /// A wait of this drain that `--validation-timeout` limits.
    fn health_wait(&self, reason: WaitFor) -> Wait {
        Wait {
            instance: Some(self.instance.id.clone()),
            ..self.context.health_wait(Some(self.group), reason)
        }
    }

    fn check_post_drain_delay(&self) -> Result<(), Wait> {
        let delay =
            if self.has_live_kubelet() { self.context.plan.policy.post_drain_delay } else { Duration::ZERO };
        if self.drain.empty_since.is_none_or(|since| self.context.now < since + delay) {
            return Err(self.wait(WaitFor::new(WaitKind::Margin, "the post-drain delay"), None));
        }
        Ok(())
    }

    fn check_volumes_detached(&self) -> Result<(), Wait> {
        if let Some(volume) = self.instance.node.as_ref().and_then(|node| node.volumes.first())
            && self.has_live_kubelet()
            && !self.drain.gave_up(&GivenUp::Volumes)
        {
            let reason = WaitFor::new(WaitKind::Volumes, format!("volume {volume} to detach"));
            return Err(self.wait(reason, Some(self.context.plan.policy.volume_timeout)));
        }
        Ok(())
    }

    /// Checks that the evicted pods have found other nodes, and that those on trial are ready there.
    fn check_workloads_can_do_without_it(&self) -> Result<(), WaitFor> {
        let state = self.context.state;
        for workload in state.trials.get(self.group.name()).iter().flat_map(|trial| &trial.workloads) {
            if state.evicted.placement_of(workload) == Placement::Undecided {
                return Err(WaitFor::new(WaitKind::Workload, format!("{workload} to be scheduled again")));
            }
        }
        self.context.check_room_for_evicted_pods(self.group, self.drain)?;
        self.context.check_trial(self.group)
    }
}
