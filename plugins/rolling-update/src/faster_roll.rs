//! Tells the operator when a wide surge would save much time, and what it would cost.

use kops_model::{
    Role,
    cloud::{Capabilities, Surge},
    spec::Specs,
};
use kops_roll::{Plan, plan::GroupPlan};

/// With a wide surge a group waits for its canary, and then for all the rest.
const BOOTS_WHEN_WIDE: usize = 2;
const MIN_BOOTS_SAVED: usize = 5;

/// How many boots a group waits for one after another. The canary always boots alone.
fn boots(instances: usize, at_once: usize) -> usize {
    instances.min(1) + instances.saturating_sub(1).div_ceil(at_once.max(1))
}

pub(crate) fn tip(plan: &Plan, cloud: Capabilities, specs: &Specs) -> Option<String> {
    let policy = &plan.policy;
    let has_chosen_pace =
        policy.interactive || policy.max_parallel_groups > 1 || policy.overrides.max_surge.is_some();
    if cloud.surge == Surge::Unsupported || policy.cloud_only || policy.selection.abort || has_chosen_pace {
        return None;
    }
    let is_karpenter =
        |group: &GroupPlan| specs.groups.iter().any(|it| it.name == group.name && it.is_karpenter());
    let (mut now, mut wide, mut extra) = (0, 0, 0);
    for group in plan.groups.iter().filter(|group| group.role == Role::Node && !is_karpenter(group)) {
        let count = group.to_replace();
        now += boots(count, group.limits.max_surge + group.limits.max_unavailable);
        (wide, extra) = (wide + count.min(BOOTS_WHEN_WIDE), extra.max(count));
    }
    (now >= wide + MIN_BOOTS_SAVED).then(|| {
        format!(
            "Tip: the workers' roll waits for {now} boots, one after another. With `--max-surge 100% --max-draining 1` \
             it waits for {wide}, drains one node at a time, and runs up to {extra} extra instances meanwhile."
        )
    })
}
