//! Handles a wait that times out. The roll either stops and names a way out, or goes on without the thing.

use kops_model::duration;
use tokio::time::Instant;

use super::{EarlyExit, Run};
use crate::{
    clients::{Cluster, Leases},
    frontend::Frontend,
    state::GivenUp,
    wait::{Wait, WaitKind},
};

/// Says in a sentence that `wait` has timed out.
pub(super) fn describe(wait: &Wait) -> String {
    let limit = duration::show(wait.limit.unwrap_or_default());
    let place = wait.group.as_ref().map(|group| format!("{group}: ")).unwrap_or_default();
    match &wait.instance {
        Some(id) => format!("{place}the drain of {id} waited {limit} for {}", wait.message),
        None => format!("{place}cluster did not validate within {limit}; still waiting for {}", wait.message),
    }
}

/// The part of a drain that `wait` belongs to. `None` for a wait of a group or of the whole roll.
fn part_of_drain(wait: &Wait) -> Option<GivenUp> {
    wait.instance.as_ref()?;
    Some(match wait.kind {
        WaitKind::Volumes => GivenUp::Volumes,
        WaitKind::Budget | WaitKind::Pods => GivenUp::Pods,
        WaitKind::LoadBalancer => GivenUp::Balancers,
        _ => GivenUp::Workloads,
    })
}

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// The first of `waits` that has lasted too long.
    pub(super) fn overdue<'a>(&self, waits: &'a [Wait]) -> Option<&'a Wait> {
        if self.state.is_paused {
            return None;
        }
        let for_workloads = waits.iter().find(|wait| wait.kind == WaitKind::Workload);
        if for_workloads.is_some()
            && !self.plan.steering.rollback
            && self.state.new_nodes.has_failed_for_good(self.plan, Instant::now())
        {
            return for_workloads;
        }
        self.timers.overdue(waits)
    }

    /// Ends the run, or where the policy allows it gives `wait` up with a warning.
    pub(super) fn time_out(&mut self, wait: &Wait) -> Result<(), EarlyExit> {
        if self.plan.steering.rollback {
            return Err(EarlyExit::Failed(describe(wait)));
        }
        if let (WaitKind::Workload, Some(failure)) = (wait.kind, self.state.new_nodes.failure()) {
            return Err(EarlyExit::Failed(format!(
                "{failure}, so no further old node is given up.\n\
                 `rollback` moves its pods back to the old nodes. After you revert or mend \
                 the change, the next roll replaces the new nodes first. If they are not to blame, pass \
                 --wait-for-workloads none."
            )));
        }
        let part = part_of_drain(wait);
        if !self.may_give_up(wait, part.as_ref()) {
            let why = describe(wait) + &self.way_out(wait);
            let is_for_new_node =
                matches!(wait.kind, WaitKind::Launch | WaitKind::Boot | WaitKind::ControlPlane);
            return Err(if is_for_new_node || part.is_none() {
                EarlyExit::Unhealthy(why)
            } else {
                EarlyExit::Failed(why)
            });
        }
        if matches!(part, None | Some(GivenUp::Workloads)) {
            self.state.evicted.give_up();
        }
        if let Some(drain) = wait.instance.as_ref().and_then(|id| self.state.drain_mut(id)) {
            drain.given_up.extend(part);
        } else if let Some(group) = &wait.group {
            self.state.group_mut(group).skip_health_checks = true;
        } else {
            self.state.skip_cluster_checks = true;
        }
        self.timers.restart(wait);
        self.warn(format!("{}; going on", describe(wait)));
        Ok(())
    }

    fn may_give_up(&self, wait: &Wait, part: Option<&GivenUp>) -> bool {
        let policy = &self.plan.policy;
        let group = wait.group.as_ref().and_then(|name| self.state.groups.get(name));
        match part {
            _ if wait.kind == WaitKind::ControlPlane => false,
            Some(GivenUp::Volumes) => true,
            Some(GivenUp::Pods | GivenUp::Balancers) => !policy.fail_on_drain_error,
            // The group skips its health checks already, so this is one that cannot be skipped, such as
            // that for a load balancer's last backend.
            None if group.is_some_and(|group| group.skip_health_checks) => false,
            _ => !policy.fail_on_validate_error,
        }
    }

    /// What the user can do about `wait`, on a line of its own, where running again would not help.
    fn way_out(&self, wait: &Wait) -> String {
        let anyway = wait.instance.as_ref().map(|id| {
            format!(
                "To terminate the instance with the pods that are left, run again with \
                 --instance {id} --fail-on-drain-error=false --drain-timeout 1m."
            )
        });
        match (wait.kind, anyway) {
            (WaitKind::Budget, Some(anyway)) => {
                format!("\nLet that pod run elsewhere, add a replica, or relax what refuses it. {anyway}")
            }
            (WaitKind::Pods, Some(anyway)) => {
                format!("\nLook at that pod's grace period, finalizers and kubelet. {anyway}")
            }
            (WaitKind::LoadBalancer, Some(_)) => {
                "\nTo go on without the load balancer, pass --fail-on-drain-error=false.".into()
            }
            (WaitKind::LoadBalancer, None) => {
                "\nTo accept fewer healthy targets, pass --ignore-blocker last-target.".into()
            }
            (WaitKind::Workload, _) => {
                "\nTo go on without that workload, pass --wait-for-workloads none. A critical workload also \
                 takes --fail-on-validate-error=false."
                    .into()
            }
            (WaitKind::ControlPlane, _) if self.plan.policy.cloud_only => {
                "\nMend the member that is down, or replace it with --cloudonly --instance ID. Replacing any \
                 other first could cost etcd its quorum."
                    .into()
            }
            _ => String::new(),
        }
    }
}
