//! Whose turn it is to evict. `--max-draining` limits that, across the groups that are being rolled.

use kops_model::snapshot::{Group, Instance};

use super::Context;
use crate::{
    plan::max_evicting_nodes,
    wait::{WaitFor, WaitKind},
};

impl<'a> Context<'a> {
    /// Whether `instance` is cordoned and leaves its load balancers before its turn. In a wide surge the old
    /// nodes then wait out the deregistration delay together. Any other drain has its turn from its cordon on.
    pub(crate) fn leaves_balancers_early(&self, group: &'a Group, instance: &Instance) -> bool {
        let most = max_evicting_nodes(&self.plan.groups, &self.plan.policy);
        self.surge_has_started(instance)
            && self.deregisters(group)
            && self.balancers(group).next().is_some()
            && self.plan.group(group.name()).is_some_and(|planned| planned.limits.max_draining > most)
    }

    pub(crate) fn check_turn_is_free(&self) -> Result<(), WaitFor> {
        let evicting = self.state.drains().filter(|(id, drain)| {
            drain.empty_since.is_none()
                && self.snapshot.instance(id).is_some_and(|(group, instance)| {
                    self.state.is_rolling(group.name())
                        && (drain.has_begun_to_evict() || !self.leaves_balancers_early(group, instance))
                })
        });
        if evicting.count() >= max_evicting_nodes(&self.plan.groups, &self.plan.policy) {
            return Err(WaitFor::new(WaitKind::Turn, "another drain (--max-draining)"));
        }
        Ok(())
    }

    /// Checks that the workloads can afford the loss of the pods on `instance`.
    pub(crate) fn check_workloads_allow_drain(
        &self,
        instance: &Instance,
        is_healthy: bool,
    ) -> Result<(), WaitFor> {
        self.check_workloads_recovered()?;
        let message = instance
            .node_name()
            .filter(|_| is_healthy)
            .and_then(|node| self.state.critical.waiting_for(node));
        WaitFor::check_none(message.map(|message| WaitFor::new(WaitKind::Workload, message)))
    }
}
