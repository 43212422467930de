//! Which steps a reconcile takes. That depends on the kOps, on the add-ons, and on how far an earlier run came.

use kops_model::{cloud::Refill, snapshot::Snapshot};
use kops_roll::Plan;
use kops_upgrade::{FIRST_KOPS_WITH_PRUNE, FIRST_KOPS_WITH_RECONCILE};
use serde::Serialize;

use super::machines;

/// From this minor on, kOps deletes the NodePool of each Karpenter group that an update leaves out.
const FIRST_KOPS_THAT_PRUNES_NODE_POOLS: u64 = 36;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Step {
    UpdateControlPlane,
    RollControlPlane,
    AwaitControlPlane,
    Update,
    Roll,
    Prune,
    Validate,
}

impl Step {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::UpdateControlPlane => "kOps updates the control plane",
            Self::RollControlPlane => "roll the control plane",
            Self::AwaitControlPlane => "wait until the old control plane is gone",
            Self::Update => "kOps updates all groups",
            Self::Roll => "roll the rest",
            Self::Prune => "kOps prunes what is no longer used",
            Self::Validate => "validate",
        }
    }
}

/// The steps of one run, and what the operator should know of them.
pub(super) struct Order {
    pub(super) steps: Vec<Step>,
    /// Whether only kOps' own look at the Nodes keeps the workers from getting ahead of the control plane.
    pub(super) relies_on_kops: bool,
    /// Whether cluster-autoscaler has no groups from the first update to the second.
    pub(super) pauses_autoscaler: bool,
    /// A control-plane instance that must be replaced before any worker, and that the plan leaves out.
    pub(super) left_behind: Option<String>,
    pub(super) warnings: Vec<String>,
}

impl Order {
    /// kOps writes its add-ons from the groups that an update covers. So an update of the control plane alone
    /// takes every group from cluster-autoscaler, and from Karpenter, which then terminates their instances.
    /// There the first update covers all groups where it can. So it does where kOps creates each server, since
    /// each of those runs covers all groups anyway.
    pub(super) fn of(check: &kops_upgrade::Report, snapshot: &Snapshot, foreseen: &Plan) -> Self {
        use Step::*;
        let (kops, from, to) = (check.to.kops.minor(), &check.from.kubernetes, &check.to.kubernetes);
        let control_plane_is_old =
            from.precedes(to) || machines::why_workers_must_wait(snapshot, to).is_some();
        let loses_node_pools = kops >= FIRST_KOPS_THAT_PRUNES_NODE_POOLS
            && snapshot.groups.iter().any(|group| group.spec.is_karpenter());
        let needs_whole_update =
            loses_node_pools || snapshot.cloud.is_some_and(|cloud| cloud.refill == Refill::OnRequest);
        let has_autoscaler = check.has_cluster_autoscaler();
        let mut steps = if kops < FIRST_KOPS_WITH_RECONCILE {
            vec![Update, RollControlPlane, AwaitControlPlane, Roll]
        } else if needs_whole_update || has_autoscaler && !control_plane_is_old {
            vec![Update, RollControlPlane, AwaitControlPlane, Update, Roll]
        } else {
            vec![UpdateControlPlane, RollControlPlane, AwaitControlPlane, Update, Roll]
        };
        steps.extend((kops >= FIRST_KOPS_WITH_PRUNE).then_some(Prune));
        steps.push(Validate);

        let pauses_autoscaler = has_autoscaler && steps[0] == UpdateControlPlane;
        let mut warnings = Vec::new();
        if pauses_autoscaler {
            warnings.push(
                "kOps takes every group from cluster-autoscaler until the control plane has been rolled"
                    .into(),
            );
        }
        if kops < FIRST_KOPS_WITH_RECONCILE && from.minor() < to.minor() {
            warnings.push(format!(
                "kOps {} updates all groups at once, so a worker that is launched before the control plane is rolled is ahead of it",
                check.to.kops
            ));
        }
        let replaced =
            foreseen.groups.iter().filter(|it| it.limits.drain_and_terminate).flat_map(|it| it.selected());
        let replaced: Vec<_> = replaced.map(|instance| &instance.id).collect();
        let left_behind =
            machines::old_control_plane(snapshot, from, to).find(|it| !replaced.contains(&&it.id));
        Self {
            steps,
            relies_on_kops: needs_whole_update && control_plane_is_old,
            pauses_autoscaler,
            left_behind: left_behind.map(|instance| instance.id.to_string()),
            warnings,
        }
    }
}
