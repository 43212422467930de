//! Turns a scaling group's desired capacity into a number of instances.

use aws_sdk_autoscaling::types::{AutoScalingGroup, Instance};

/// How many instances `group` should have.
///
/// If its instance types have weights, its desired capacity is in units. The result is then the number
/// of instances that it has, plus as many of its lightest type as would make up the missing units. That is
/// exact for a full group. For a short group it may be too high, which is the safe side: counted in the
/// heaviest type, four missing light instances could look like one, and a roll would exceed `maxUnavailable`.
pub(super) fn desired_instances(group: &AutoScalingGroup) -> usize {
    let desired = usize::try_from(group.desired_capacity().unwrap_or_default()).unwrap_or_default();
    let template = group.mixed_instances_policy().and_then(|policy| policy.launch_template());
    let types = template.map_or(&[][..], |template| template.overrides());
    let of_types = types.iter().map(|it| weight(it.weighted_capacity()));
    let of_instances = group.instances().iter().map(|it| weight(it.weighted_capacity()));
    let weights: Vec<_> = of_types.chain(of_instances).flatten().collect();
    let Some(lightest) = weights.iter().min() else { return desired };
    if weights.iter().all(|weight| *weight == 1) {
        return desired;
    }
    let attached: Vec<_> = group.instances().iter().filter(|it| is_capacity(it)).collect();
    let units: usize = attached.iter().map(|it| weight(it.weighted_capacity()).unwrap_or(1)).sum();
    attached.len() + desired.saturating_sub(units).div_ceil(*lightest)
}

fn weight(text: Option<&str>) -> Option<usize> {
    text?.parse().ok().filter(|weight| *weight > 0)
}

/// Whether an instance counts towards the desired capacity.
fn is_capacity(instance: &Instance) -> bool {
    let state = instance.lifecycle_state().map_or("", |state| state.as_str());
    state == "InService" || state.starts_with("Pending")
}

#[cfg(test)]
mod tests {
    use aws_sdk_autoscaling::types::{LaunchTemplate, LaunchTemplateOverrides, MixedInstancesPolicy};

    use super::*;

    /// A group whose types weigh 2 and 4, with instances of these states and weights.
    fn weighted(desired: i32, instances: &[(&str, &str)]) -> usize {
        let weighing = |weight| LaunchTemplateOverrides::builder().weighted_capacity(weight).build();
        let template = LaunchTemplate::builder().overrides(weighing("2")).overrides(weighing("4")).build();
        let instances = instances.iter().map(|&(state, weight)| {
            Instance::builder().lifecycle_state(state.into()).weighted_capacity(weight).build()
        });
        let group = AutoScalingGroup::builder()
            .desired_capacity(desired)
            .mixed_instances_policy(MixedInstancesPolicy::builder().launch_template(template).build());
        desired_instances(&group.set_instances(Some(instances.collect())).build())
    }

    #[test]
    fn a_whole_group_wants_the_instances_that_it_has() {
        assert_eq!(weighted(8, &[("InService", "4"), ("Pending:Wait", "4")]), 2);
        assert_eq!(weighted(5, &[("InService", "4"), ("InService", "2"), ("Standby", "4")]), 2);
        assert_eq!(desired_instances(&AutoScalingGroup::builder().desired_capacity(3).build()), 3);
    }

    #[test]
    fn each_missing_light_instance_is_counted() {
        assert_eq!(weighted(8, &[("InService", "2"), ("InService", "2"), ("Terminating", "2")]), 4);
        assert_eq!(weighted(7, &[]), 4);
    }
}
