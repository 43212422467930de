//! What happens when a wait runs out: the roll stops and names a way out, or gives that wait up.

use kops_model::duration;
use tokio::time::Instant;

use super::{Halt, Run};
use crate::{
    decide::{Wait, WaitKind},
    memory::GivenUp,
    world::{Operator, World},
};

/// That `wait` has run out, as a sentence.
pub(super) fn describe(wait: &Wait) -> String {
    let limit = duration::show(wait.limit.unwrap_or_default());
    let place = wait.group.as_ref().map(|group| format!("{group}: ")).unwrap_or_default();
    match &wait.instance {
        Some(id) => format!("{place}the drain of {id} waited {limit} for {}", wait.message),
        None => format!("{place}cluster did not validate within {limit}; still waiting for {}", wait.message),
    }
}

impl<W: World, O: Operator> Run<'_, W, O> {
    /// The first of `waits` that has lasted too long.
    pub(super) fn overdue<'a>(&self, waits: &'a [Wait]) -> Option<&'a Wait> {
        let for_workloads = waits.iter().find(|wait| wait.kind == WaitKind::Workload);
        if for_workloads.is_some() && self.memory.new_nodes.has_failed_for_good(self.plan, Instant::now()) {
            return for_workloads;
        }
        self.waits.overdue(waits)
    }

    /// Ends the run, or where the policy allows it gives `wait` up with a warning.
    pub(super) fn expire(&mut self, wait: &Wait) -> Result<(), Halt> {
        if let (WaitKind::Workload, Some(failure)) = (wait.kind, self.memory.new_nodes.failure()) {
            return Err(Halt::Failed(format!(
                "{failure}, so no further old node is given up.\n\
                 To move its pods back, cordon the new nodes and delete those pods. After you revert or mend \
                 the change, the next roll replaces the new nodes first. If they are not to blame, pass \
                 --wait-for-workloads none."
            )));
        }
        let policy = &self.plan.policy;
        let group = wait.group.as_ref().and_then(|name| self.memory.groups.get(name));
        let part = match (&wait.instance, wait.kind) {
            (Some(_), WaitKind::Volumes) => Some(GivenUp::Volumes),
            (Some(_), WaitKind::Budget | WaitKind::Pods) => Some(GivenUp::Pods),
            (Some(_), WaitKind::LoadBalancer) => Some(GivenUp::Balancers),
            (Some(_), _) => Some(GivenUp::Workloads),
            (None, _) => None,
        };
        let may_give_up = match (&part, wait.kind) {
            (_, WaitKind::ControlPlane) => false,
            (Some(GivenUp::Volumes), _) => true,
            (Some(GivenUp::Pods | GivenUp::Balancers), _) => !policy.fail_on_drain_error,
            // What still holds after a waiver cannot be waived, such as a load balancer's last target.
            (None, _) if group.is_some_and(|group| group.waived) => false,
            _ => !policy.fail_on_validate_error,
        };
        if !may_give_up {
            let why = describe(wait) + &self.way_out(wait);
            let is_of_new_node =
                matches!(wait.kind, WaitKind::Launch | WaitKind::Boot | WaitKind::ControlPlane);
            return Err(if is_of_new_node || part.is_none() {
                Halt::Unhealthy(why)
            } else {
                Halt::Failed(why)
            });
        }
        if matches!(part, None | Some(GivenUp::Workloads)) {
            self.memory.workloads.forgive();
        }
        match (&wait.group, wait.instance.as_ref().and_then(|id| self.memory.drains.get_mut(id))) {
            (_, Some(drain)) => drain.given_up.extend(part),
            (Some(group), None) => self.memory.group(group).waived = true,
            (None, None) => self.memory.closing_waived = true,
        }
        self.waits.restart(wait);
        self.warn(format!("{}; going on", describe(wait)));
        Ok(())
    }

    /// What the operator can do about `wait`, on a line of its own, where running again would not help.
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
