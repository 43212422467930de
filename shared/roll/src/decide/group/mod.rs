//! One group's roll: which instance goes next, and whether it may go now.

mod balancers;
mod capacity;
mod soak;
mod surge;

use kops_model::{Role, Standing, snapshot::Group};

use super::{
    action::{Action, Decision},
    drain::DrainStep,
    marks,
    queue::{self, Availability, Candidate},
    refill,
};
use crate::{
    blocker::Kind,
    context::Context,
    event::Subject,
    limits::Limits,
    plan::max_evicting_nodes,
    policy::WorkloadWait,
    state::{Checked, GroupState},
    wait::{WaitFor, WaitKind},
};

pub(crate) use self::surge::Reregistration;
use self::{capacity::OldNodes, surge::SurgeStep};

/// One group in one reading.
pub(super) struct GroupRoll<'a> {
    context: Context<'a>,
    group: &'a Group,
    state: &'a GroupState,
    /// The plan's limits, or narrower ones while instances must go one at a time.
    limits: Limits,
    /// No instance with the new configuration is ready yet. Until one is, instances go one at a time, so
    /// that a bad image costs one node at most.
    awaits_canary: bool,
    /// The next instance may go without the checks of capacity, replacements and workloads.
    skip_health_checks: bool,
}

impl<'a> GroupRoll<'a> {
    /// `None` if the group has not begun.
    pub(super) fn new(context: Context<'a>, group: &'a Group) -> Option<Self> {
        let (planned, state) = (context.plan.group(group.name())?, context.state.groups.get(group.name())?);
        let is_cloud_only_with_interval = context.is_cloud_only_with_interval(group.role());
        let has_ready_canary = context.members(group).any(|instance| {
            context.plan.has_new_config(group, instance)
                && !context.state.has_blocking_taint(&instance.id)
                && context.can_take_over(group, instance)
        });
        // Karpenter, which has no pool, launches only for pods that lack room. A canary might never come.
        let awaits_canary = !has_ready_canary && group.pool.is_some() && !is_cloud_only_with_interval;
        let prompts = context.plan.policy.interactive && !context.state.stop_asking;
        let has_unreadable_balancer = context.balancers(group).count() < group.balancers().len();
        let awaits_check = context.plan.steering.check && state.checked < Checked::AfterDrain;
        let one_at_a_time = awaits_canary || awaits_check || prompts || has_unreadable_balancer;
        Some(Self {
            context,
            group,
            state,
            limits: if one_at_a_time { planned.limits.one_at_a_time() } else { planned.limits },
            awaits_canary,
            skip_health_checks: state.skip_health_checks || is_cloud_only_with_interval,
        })
    }

    /// Adds the next step of each drain in the group, and the group's own next step.
    pub(super) fn add_to(&self, decision: &mut Decision) {
        let (context, group) = (self.context, self.group);
        let marks = marks::due(context, group);
        if !self.limits.drain_and_terminate {
            if marks.is_empty() {
                decision.actions.push(Action::FinishGroup(group.name().clone()));
            }
            decision.actions.extend(marks);
            return;
        }

        let mut drains = 0;
        let replacements_still_ready = self.check_replacements_still_ready();
        for instance in context.remaining(group) {
            let Some(drain) = context.phase(instance).drain() else { continue };
            drains += 1;
            match (DrainStep { context, group, instance, drain }).next(&replacements_still_ready) {
                Ok(action) => decision.actions.push(action),
                Err(wait) => decision.waits.push(wait),
            }
        }

        // All selected nodes are tainted before the next one is drained, so that its pods avoid them.
        if !marks.is_empty() {
            decision.actions.extend(marks);
            return;
        }
        let next_action = self.next_action(drains);
        if next_action.is_err() {
            decision.actions.extend(self.next_early_deregistration());
        }
        match next_action {
            Ok(action) => decision.actions.push(action),
            // A drain that is under way has its own timeout, and its end may be what the group waits for.
            Err(_) if drains > 0 => {}
            Err(reason) => {
                // Another group's drain has its own timeout, and an interval or a soak ends by itself.
                let needs_no_timeout = reason.kind == WaitKind::Turn
                    || self.check_interval_has_passed().is_err()
                    || self.is_soaking();
                let mut wait = context.health_wait(Some(group), reason);
                if needs_no_timeout {
                    wait.limit = None;
                }
                decision.waits.push(wait);
            }
        }
    }

    /// The group's next action, besides those of the `drains` that are under way.
    fn next_action(&self, drains: usize) -> Result<Action, WaitFor> {
        let (context, group, policy) = (self.context, self.group, &self.context.plan.policy);
        self.check_interval_has_passed()?;
        if context.is_cloud_only_with_interval(group.role()) {
            // The interval is then the only check. It is the replacement's time to boot, so that must exist.
            refill::check_is_refilled(context, group)?;
        }
        if let Some(terminated) = self.state.awaiting_replacement.first() {
            match self.check_replacements_ready() {
                Ok(()) => return Ok(Action::ReportReplaced(terminated.clone())),
                // The hook or the prompt must come before the next instance goes.
                Err(reason) if policy.after_replace || policy.interactive => {
                    return self.wait_for_replacements(reason);
                }
                // With no hook and no prompt, the report can come later, and holds nothing up.
                Err(_) => {}
            }
        }
        if self.check_is_due() {
            return match self.check_replacements_ready() {
                Err(reason) => self.wait_for_replacements(reason),
                Ok(()) if drains > 0 => Err(WaitFor::new(WaitKind::Turn, "its drains")),
                Ok(()) => Ok(self.run_check()),
            };
        }
        let queue = queue::candidates(context, group);
        // The pool would start an outdated warm instance as the next replacement, so those go first.
        if let Some(warm) = context.remaining(group).find(|instance| instance.standing == Standing::Warm)
            && !(queue.is_empty() && context.state.begins_nothing())
        {
            return Ok(Action::Terminate { subject: Subject::new(group, warm), graceful: false });
        }
        if queue.is_empty() {
            return self.finish(drains);
        }
        if group.role() != Role::Bastion && !context.is_cloud_only_with_interval(group.role()) {
            context.check_control_plane_for(group)?;
        }
        self.check_pool_can_launch(&queue)?;
        let blocked_surge = match self.next_surge_step(&queue) {
            SurgeStep::Take(action) => return Ok(action),
            SurgeStep::Blocked(reason) => Some(reason),
            SurgeStep::Nothing => None,
        };
        self.begin_drain(&queue, blocked_surge, drains)
    }

    /// A surge that is half started must go on meanwhile, or the group would never reach its desired size.
    fn wait_for_replacements(&self, reason: WaitFor) -> Result<Action, WaitFor> {
        match self.continue_surge() {
            SurgeStep::Take(action) => Ok(action),
            SurgeStep::Blocked(surge_reason) => Err(surge_reason),
            SurgeStep::Nothing => Err(reason),
        }
    }

    fn finish(&self, drains: usize) -> Result<Action, WaitFor> {
        if drains > 0 {
            return Err(WaitFor::new(WaitKind::Turn, "its last drain"));
        }
        let (context, group) = (self.context, self.group);
        // The soak has its own view of health, in which a node that an autoscaler adds is no problem.
        if let Some(action) = self.continue_soak()? {
            return Ok(action);
        }
        self.check_replacements_ready()?;
        self.check_none_is_being_recreated()?;
        // The old nodes that this run leaves may have been short of capacity all along.
        if context.remaining(group).next().is_none() {
            let needed =
                if group.role() == Role::ControlPlane { group.desired() } else { self.min_available() };
            self.check_capacity(needed, OldNodes::CountIfHealthy)?;
        }
        if context.state.is_paused && context.state.ending.is_none() {
            return Err(WaitFor::resume());
        }
        Ok(self.begin_or_end_soak()?.unwrap_or_else(|| Action::FinishGroup(group.name().clone())))
    }

    /// A machine that goes without our asking comes back under its name, with the marks that we put on its
    /// Node. If the group were finished meanwhile, nothing would remove those.
    fn check_none_is_being_recreated(&self) -> Result<(), WaitFor> {
        if !self.context.plan.cloud.reuses_names || self.skip_health_checks {
            return Ok(());
        }
        let mut leaving =
            self.group.instances.iter().filter(|instance| instance.standing == Standing::Leaving);
        match leaving.find(|it| it.node.is_some() && !self.context.phase(it).termination_was_requested()) {
            Some(instance) => Err(WaitFor::new(WaitKind::Launch, format!("{} to be gone", instance.id))),
            None => Ok(()),
        }
    }

    /// Begins the drain of the first candidate that may go. If none may, fails with the first one's reason.
    fn begin_drain(
        &self,
        queue: &[Candidate<'a>],
        blocked_surge: Option<WaitFor>,
        drains: usize,
    ) -> Result<Action, WaitFor> {
        let mut first_reason = None;
        for &candidate in queue {
            // It waits for its surge if `maxSurge` has room for it, or if it is to be kept.
            let will_be_kept = candidate.availability.is_schedulable()
                && self.context.plan.keeps(self.group.name(), candidate.instance);
            if (blocked_surge.is_some() || will_be_kept) && self.wants_surge(candidate) {
                continue;
            }
            match self.check_may_drain(candidate, drains) {
                Ok(()) => {
                    let subject = Subject::new(self.group, candidate.instance);
                    let hook_is_due = self.context.before_drain_hook_is_due(candidate.instance);
                    return Ok(if hook_is_due {
                        Action::RunBeforeDrainHook(subject)
                    } else {
                        Action::Cordon(subject)
                    });
                }
                Err(reason) => first_reason = first_reason.or(Some(reason)),
            }
        }
        Err(first_reason.or(blocked_surge).unwrap_or_else(|| WaitFor::new(WaitKind::Turn, "its turn")))
    }

    /// The checks before a cordon that depend on the instance. [`Self::next_action`] has made those that are
    /// the same for the whole group.
    fn check_may_drain(&self, candidate: Candidate<'a>, drains: usize) -> Result<(), WaitFor> {
        let (context, group, Candidate { instance, availability }) = (self.context, self.group, candidate);
        if availability == Availability::Joining {
            return Err(WaitFor::new(WaitKind::Boot, format!("{}, which has not joined", instance.id)));
        }
        self.check_group_drain_limit(availability, drains)?;
        if context.is_working(group, instance) {
            context.check_no_failure_on_new_nodes()?;
            self.check_trial_allows_drain(drains)?;
        }
        self.check_group_can_spare(availability)?;
        context.check_may_leave_balancers(group, instance)?;
        self.check_is_not_needed_back(instance)?;

        // The remaining checks protect running pods. A dead node has none, and the workloads that we would
        // wait for may need its replacement.
        let Some(node) = instance.node_name() else { return Ok(()) };
        if availability == Availability::Dead {
            return Ok(());
        }
        // If this roll launched the instance and it is outdated again, it may be why workloads are unhealthy.
        if !self.skip_health_checks && !context.plan.launched_during_roll(instance) {
            context.check_workloads_recovered()?;
            if availability == Availability::Healthy
                && let Some(message) = context.state.critical.waiting_for(node)
            {
                return Err(WaitFor::new(WaitKind::Workload, message));
            }
        }
        self.check_cluster_drain_limit()
    }

    fn check_interval_has_passed(&self) -> Result<(), WaitFor> {
        if self.state.paused_until.is_some_and(|until| self.context.now < until) {
            return Err(WaitFor::new(WaitKind::Margin, "the interval to pass"));
        }
        Ok(())
    }

    fn check_pool_can_launch(&self, queue: &[Candidate]) -> Result<(), WaitFor> {
        if let Some(launcher) = self.group.suspended_launcher()
            && queue.iter().any(|candidate| candidate.instance.standing.is_attached())
            && !self.context.plan.policy.ignores(Kind::Suspended)
        {
            return Err(WaitFor::new(WaitKind::Launch, format!("the group's {launcher} to be resumed")));
        }
        Ok(())
    }

    /// Schedulable nodes drain up to `maxSurge + maxUnavailable` at once, and others one at a time.
    fn check_group_drain_limit(&self, availability: Availability, drains: usize) -> Result<(), WaitFor> {
        let (context, group) = (self.context, self.group);
        let is_at_limit = match availability {
            // A dead node does not wait for the drain of a live one. That drain may be held up by a budget
            // which counts the dead node's pods as missing until they are gone.
            Availability::Dead => context.remaining(group).any(|other| {
                context.phase(other).is_being_removed()
                    && Availability::of(context, group, other) == Availability::Dead
            }),
            Availability::Degraded | Availability::Healthy => drains >= self.limits.max_draining,
            Availability::Joining | Availability::Unavailable | Availability::RemovedByOthers => drains >= 1,
        };
        if is_at_limit { Err(WaitFor::new(WaitKind::Turn, "another drain in the group")) } else { Ok(()) }
    }

    /// `--max-draining` limits the nodes that are evicting pods, across the groups that are being rolled.
    fn check_cluster_drain_limit(&self) -> Result<(), WaitFor> {
        let Context { snapshot, state, plan, .. } = self.context;
        let evicting = state.drains().filter(|(id, drain)| {
            drain.empty_since.is_none()
                && snapshot.instance(id).is_some_and(|(group, _)| state.is_rolling(group.name()))
        });
        if evicting.count() >= max_evicting_nodes(&plan.groups, &plan.policy) {
            return Err(WaitFor::new(WaitKind::Turn, "a drain in another group (--max-draining)"));
        }
        Ok(())
    }

    /// No second working node is drained while the group's [`Trial`](crate::state::Trial) is under way.
    fn check_trial_allows_drain(&self, drains: usize) -> Result<(), WaitFor> {
        let context = self.context;
        let trial = context.state.trials.get(self.group.name());
        if context.plan.policy.wait_for_workloads == WorkloadWait::None
            || trial.is_some_and(|trial| trial.passed)
        {
            return Ok(());
        }
        let has_workloads_on_trial = trial.is_some_and(|trial| !trial.workloads.is_empty());
        // Until a drain's pods are listed, we do not know whether it has any to put on trial.
        let may_get_some = context.state.drains().any(|(_, drain)| drain.initial_pods.is_none());
        if drains > 0 && (has_workloads_on_trial || may_get_some) {
            return Err(WaitFor::new(WaitKind::Turn, "the group's first drain"));
        }
        if self.skip_health_checks { Ok(()) } else { context.check_trial(self.group) }
    }
}
