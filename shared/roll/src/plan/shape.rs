//! The order in which groups go, and the peaks that a run can reach.

use kops_model::{GroupName, Role, Standing};
use serde::Serialize;

use super::GroupPlan;
use crate::policy::Policy;

/// The outline of a run.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shape {
    /// The groups that roll together, in order. A worker group starts as soon as a place is free.
    pub waves: Vec<Vec<GroupName>>,
    /// The most instances that run beyond the groups' sizes.
    pub most_extra_instances: usize,
    /// The most nodes that evict pods at once.
    pub most_draining: usize,
}

/// How many groups of a role roll together.
pub(crate) fn groups_at_once(role: Role, policy: &Policy) -> usize {
    match role {
        _ if policy.interactive => 1,
        Role::Bastion => usize::MAX,
        Role::Node => policy.max_parallel_groups.max(1),
        _ => 1,
    }
}

impl Shape {
    pub(super) fn of(groups: &[GroupPlan], policy: &Policy, soaks: bool) -> Self {
        let mut rolled: Vec<_> = groups.iter().filter(|group| group.to_replace() > 0).collect();
        rolled.sort_by_key(|group| group.role);
        let limits =
            |group: &GroupPlan| if policy.interactive { group.limits.one_at_a_time() } else { group.limits };
        let mut shape = Self::default();
        for peers in rolled.chunk_by(|a, b| a.role == b.role) {
            let width = groups_at_once(peers[0].role, policy);
            shape.waves.extend(
                peers.chunks(width).map(|wave| wave.iter().map(|group| group.name.clone()).collect()),
            );
            // The most that groups which roll together can add up to.
            let peak = |of: &dyn Fn(&GroupPlan) -> usize| {
                let mut values: Vec<_> = peers.iter().map(|group| of(group)).collect();
                values.sort_unstable();
                values.iter().rev().take(width).sum::<usize>()
            };
            let extra = |group: &GroupPlan| {
                if soaks && group.can_keep() {
                    group.selected().filter(|instance| instance.standing != Standing::Warm).count()
                } else {
                    limits(group).max_surge
                }
            };
            shape.most_extra_instances = shape.most_extra_instances.max(peak(&extra));
            if peers[0].role != Role::Bastion && !policy.cloud_only {
                let draining = peak(&|group| limits(group).max_draining.min(group.to_replace()));
                shape.most_draining =
                    shape.most_draining.max(draining.min(max_evicting_nodes(groups, policy)));
            }
        }
        shape
    }
}

/// How many nodes may evict at once across the cluster. By default that is no more than a serial roll
/// would reach.
pub(crate) fn max_evicting_nodes(groups: &[GroupPlan], policy: &Policy) -> usize {
    let draining = groups.iter().filter(|group| group.to_replace() > 0 && group.role != Role::Bastion);
    policy.max_draining.or(draining.map(|group| group.limits.max_draining).max()).unwrap_or(1).max(1)
}
