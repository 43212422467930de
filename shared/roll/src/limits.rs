//! How many of a group's instances may be extra, and how many missing.

use kops_model::{
    Role, Standing,
    cloud::{Capabilities, Surge},
    snapshot::Group,
    spec::{Amount, RollingUpdate},
};
use serde::Serialize;

use crate::policy::Policy;

/// One group's limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    /// How many old instances may still run after their replacements have been launched.
    pub max_surge: usize,
    /// How far below its desired size the group's ready, schedulable nodes may be taken.
    pub max_unavailable: usize,
    /// How many of its nodes may be between cordon and termination.
    pub max_draining: usize,
    /// If false, its nodes are tainted and nothing more.
    pub drain_and_terminate: bool,
}

/// A flag wins over the group's spec, and that wins over the cluster's.
pub(crate) fn effective_settings(group: &Group, cluster: &RollingUpdate, policy: &Policy) -> RollingUpdate {
    policy.overrides.or(&group.spec.spec.rolling_update).or(cluster)
}

impl Limits {
    /// The limits of `group`, of which `selected` instances besides warm ones are to be replaced.
    pub(crate) fn new(
        group: &Group,
        cluster: &RollingUpdate,
        selected: usize,
        policy: &Policy,
        cloud: Capabilities,
    ) -> Self {
        let settings = effective_settings(group, cluster, policy);
        let size = group.instances.iter().filter(|instance| instance.standing != Standing::Leaving).count();
        let is_control_plane = group.role() == Role::ControlPlane;
        let can_surge = cloud.surge != Surge::Unsupported
            && !is_control_plane
            && !group.spec.is_karpenter()
            && !policy.cloud_only;
        let surge = match settings.max_surge.unwrap_or(Amount::Count(cloud.default_max_surge)) {
            _ if !can_surge => 0,
            Amount::Count(count) => count as usize,
            Amount::Percent(share) => (size * share as usize).div_ceil(100),
        };
        // Warm and detached instances must not raise the share of real capacity that may be missing.
        let capacity = group.pool.as_ref().map_or(size, |pool| pool.desired.min(size));
        let max_unavailable = match settings.max_unavailable.unwrap_or(Amount::Count(0)) {
            _ if is_control_plane => 1,
            // With neither a surge nor an unavailable node, no instance could ever go.
            Amount::Count(0) if surge == 0 => 1,
            Amount::Count(count) => count as usize,
            Amount::Percent(share) => (capacity * share as usize / 100).max(1),
        };
        let max_surge = surge.min(selected);
        Self {
            max_surge,
            max_unavailable,
            max_draining: (max_surge + max_unavailable).max(1),
            drain_and_terminate: settings.drain_and_terminate.unwrap_or(true),
        }
    }

    /// These limits while instances go one by one: with `--interactive`, or until a new instance is healthy.
    pub fn one_at_a_time(self) -> Self {
        Self { max_surge: self.max_surge.min(1), max_draining: 1, ..self }
    }
}

#[cfg(test)]
mod tests {
    use kops_model::fixture::Example;

    use super::*;

    fn limits_in(example: &Example, selected: usize, settings: [&str; 2], policy: &Policy) -> Limits {
        let [max_surge, max_unavailable] = settings.map(|text| text.parse().ok());
        let cluster = RollingUpdate { max_surge, max_unavailable, drain_and_terminate: None };
        Limits::new(&example.snapshot().groups[0], &cluster, selected, policy, example.fleet.capabilities)
    }

    fn limits(role: Role, size: usize, selected: usize, settings: [&str; 2], policy: &Policy) -> Limits {
        limits_in(&Example::default().group("g", role, size), selected, settings, policy)
    }

    fn detached_and_draining(limits: Limits) -> (usize, usize) {
        (limits.max_surge, limits.max_draining)
    }

    #[test]
    fn workers_surge_and_drain_as_in_kops() {
        for (case, size, selected, settings, expected) in [
            ("defaults", 3, 3, ["", ""], (1, 1)),
            ("no surge", 3, 3, ["0", ""], (0, 1)),
            ("surge rounds up", 10, 10, ["25%", ""], (3, 3)),
            ("unavailable rounds down", 10, 10, ["", "25%"], (1, 3)),
            ("surge is capped by the selection", 10, 2, ["5", "1"], (2, 3)),
            ("0% unavailable is 1", 4, 4, ["2", "0%"], (2, 3)),
        ] {
            let limits = limits(Role::Node, size, selected, settings, &Policy::default());
            assert_eq!(detached_and_draining(limits), expected, "{case}");
        }
    }

    #[test]
    fn the_control_plane_never_surges_and_goes_one_by_one() {
        for settings in [["2", ""], ["", "3"]] {
            assert_eq!(
                detached_and_draining(limits(Role::ControlPlane, 1, 1, settings, &Policy::default())),
                (0, 1)
            );
        }
    }

    #[test]
    fn a_surge_that_cannot_happen_adds_no_drains() {
        let cloud_only = Policy { cloud_only: true, ..Policy::default() };
        assert_eq!(detached_and_draining(limits(Role::Node, 6, 6, ["2", ""], &cloud_only)), (0, 1));

        let mut karpenter = Example::default().group("g", Role::Node, 6);
        let mut no_surge = karpenter.clone();
        karpenter.specs.groups[0].spec.manager = Some("Karpenter".into());
        no_surge.fleet.capabilities.surge = Surge::Unsupported;
        for example in [karpenter, no_surge] {
            assert_eq!(detached_and_draining(limits_in(&example, 6, ["2", ""], &Policy::default())), (0, 1));
        }
    }

    #[test]
    fn the_cloud_sets_the_default_surge() {
        let mut example = Example::default().group("g", Role::Node, 3);
        example.fleet.capabilities.default_max_surge = 0;
        let limits = limits_in(&example, 3, ["", ""], &Policy::default());
        assert_eq!((limits.max_surge, limits.max_unavailable), (0, 1));
    }

    #[test]
    fn an_interactive_roll_goes_one_at_a_time() {
        let limits = limits(Role::Node, 6, 6, ["3", "2"], &Policy::default());
        assert_eq!(detached_and_draining(limits.one_at_a_time()), (1, 1));
    }
}
