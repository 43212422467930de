//! Whether a group is healthy enough for its soak to count.

use std::{collections::BTreeSet, time::Duration};

use kops_model::{
    Role, duration,
    pod::Pod,
    snapshot::{Group, Instance},
};

use super::Context;
use crate::{
    policy::WorkloadWait,
    state::Soak,
    wait::{WaitFor, WaitKind},
};

/// How long a pod that is created during a soak may take to become ready.
const MAX_START_TIME: Duration = Duration::from_mins(2);
/// How long after a soak's start a pod may still be the successor of an evicted one.
const RECREATION_LAG: Duration = Duration::from_secs(10);

impl<'a> Context<'a> {
    /// The group's members that the roll does not replace.
    fn new_members(self, group: &'a Group) -> impl Iterator<Item = &'a Instance> {
        self.members(group).filter(move |instance| !self.plan.is_selected(instance))
    }

    pub(crate) fn count_ready_new_members(&self, group: &'a Group) -> usize {
        self.new_members(group).filter(|instance| self.can_take_over(group, instance)).count()
    }

    /// Checks that the group's new nodes, and the workloads that were moved to them, are healthy.
    pub(crate) fn check_soaks_well(&self, group: &'a Group, soak: &Soak) -> Result<(), WaitFor> {
        self.check_no_failure_on_new_nodes()?;
        if self.state.groups.get(group.name()).is_some_and(|state| state.skip_health_checks) {
            return Ok(());
        }
        self.check_new_members_stay_ready(group, soak)?;
        if self.plan.policy.cloud_only {
            return Ok(());
        }
        if group.role() == Role::ControlPlane {
            self.check_all_etcd_members()?;
        }
        self.check_workloads_recovered()?;
        if let Some(message) = self.state.critical.worse() {
            return Err(WaitFor::new(WaitKind::Workload, message));
        }
        self.check_moved_pods_have_started(group, soak)
    }

    fn check_new_members_stay_ready(&self, group: &'a Group, soak: &Soak) -> Result<(), WaitFor> {
        let check = |instance| {
            self.check_min_ready(group, instance)?;
            if self.plan.policy.cloud_only {
                Ok(())
            } else {
                self.check_healthy_in_balancers(group, instance)
            }
        };
        let results: Vec<_> = self.new_members(group).map(check).collect();
        // The group may have been scaled down since the soak began.
        let old_members = self.members(group).count() - results.len();
        let needed = soak.ready_nodes.min(group.desired().saturating_sub(old_members));
        if results.iter().filter(|result| result.is_ok()).count() >= needed {
            return Ok(());
        }
        WaitFor::check_none(results.into_iter().filter_map(Result::err))?;
        Err(self.wait_for_launch(group))
    }

    /// A pod that hangs never fails, and after the group's first drain nothing else waits for it.
    fn check_moved_pods_have_started(&self, group: &Group, soak: &Soak) -> Result<(), WaitFor> {
        if self.plan.policy.wait_for_workloads == WorkloadWait::None {
            return Ok(());
        }
        let new = group.instances.iter().filter(|instance| self.plan.has_new_config(group, instance));
        let new_nodes: BTreeSet<_> = new.filter_map(Instance::node_name).collect();
        let should_be_ready = |pod: &Pod| {
            pod.node.as_ref().is_some_and(|node| new_nodes.contains(node))
                && (duration::since(soak.began, pod.created) < RECREATION_LAG
                    || duration::since(pod.created, self.snapshot.taken) > MAX_START_TIME)
                && self.state.new_nodes.moved.contains(pod)
        };
        self.check_pods_are_ready(&should_be_ready, &self.state.allowance)
    }
}
