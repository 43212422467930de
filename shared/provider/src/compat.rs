//! Converts between the released fleet types and the AWS provider's, for the `compat` of other crates.

#![doc(hidden)]
#![allow(deprecated, missing_docs, reason = "this module exists for the deprecated types")]

use kops_model::{GroupName, fleet as old};

use crate::{
    GroupWork, Obstacle,
    aws::{self, Ec2Instance, KarpenterTemplate, Launch, Listing, LoadBalancer, Member, ScalingGroup},
};

/// Implements `From` both ways between a released type and its successor, which have the same parts.
macro_rules! convert_both_ways {
    ($old:path, $new:path, |$value:ident: $from:ident| -> $to:ident $body:block) => {
        convert_both_ways!(@one $old, $new, $value, $from, $to, $body);
        convert_both_ways!(@one $new, $old, $value, $from, $to, $body);
    };
    (@one $source:path, $target:path, $value:ident, $from:ident, $to:ident, $body:block) => {
        impl From<$source> for $target {
            fn from($value: $source) -> Self {
                #[allow(unused_imports, reason = "a struct's fields are read without its name")]
                use {$source as $from, $target as $to};
                $body
            }
        }
    };
}

convert_both_ways!(old::Launch, Launch, |launch: Source| -> Target {
    match launch {
        Source::Template { id, version } => Target::Template { id, version },
        Source::Configuration(name) => Target::Configuration(name),
    }
});

convert_both_ways!(old::Balancer, LoadBalancer, |balancer: Source| -> Target {
    match balancer {
        Source::TargetGroup(arn) => Target::TargetGroup(arn),
        Source::Classic(name) => Target::Classic(name),
    }
});

convert_both_ways!(old::Member, Member, |member: Source| -> Target {
    let Source { id, lifecycle, launch, protected } = member;
    Target { id, lifecycle, launch: launch.map(Into::into), protected }
});

convert_both_ways!(old::Machine, Ec2Instance, |instance: Source| -> Target {
    let Source { id, power, launched, group, detached_from, karpenter } = instance;
    Target { id, power, launched, group, detached_from, karpenter }
});

fn convert_all<A: Into<B>, B>(items: Vec<A>) -> Vec<B> {
    items.into_iter().map(Into::into).collect()
}

impl From<old::Pool> for ScalingGroup {
    fn from(pool: old::Pool) -> Self {
        let old::Pool { name, group, role, min, max, target: desired, suspended, termination_hooks, .. } =
            pool;
        let (balancers, members) = (convert_all(pool.balancers), convert_all(pool.members));
        let launch = pool.launch.map(Into::into);
        Self {
            name,
            group,
            role,
            min,
            max,
            desired,
            launch,
            suspended,
            balancers,
            members,
            termination_hooks,
        }
    }
}

impl From<ScalingGroup> for old::Pool {
    fn from(scaling: ScalingGroup) -> Self {
        let ScalingGroup {
            name, group, role, min, max, desired: target, suspended, termination_hooks, ..
        } = scaling;
        let (balancers, members) = (convert_all(scaling.balancers), convert_all(scaling.members));
        let launch = scaling.launch.map(Into::into);
        Self { name, group, role, min, max, target, launch, suspended, balancers, members, termination_hooks }
    }
}

impl From<old::Fleet> for Listing {
    fn from(fleet: old::Fleet) -> Self {
        let (karpenter, scaling): (Vec<_>, Vec<_>) =
            fleet.pools.into_iter().partition(old::Pool::is_karpenter);
        let template = |pool: old::Pool| {
            let (group, launch) = (pool.group?, pool.launch?.into());
            Some(KarpenterTemplate { group, launch, members: convert_all(pool.members) })
        };
        Self {
            groups: convert_all(scaling),
            instances: convert_all(fleet.machines),
            karpenter_templates: karpenter.into_iter().filter_map(template).collect(),
        }
    }
}

impl From<Listing> for old::Fleet {
    fn from(listing: Listing) -> Self {
        let mut pools: Vec<old::Pool> = convert_all(listing.groups);
        for KarpenterTemplate { group, launch, members } in listing.karpenter_templates {
            pools.push(old::Pool::of_karpenter(group, launch.into(), convert_all(members)));
        }
        Self { pools, machines: convert_all(listing.instances) }
    }
}

pub fn instance_refresh(group: &GroupName, refresh: &str) -> Obstacle {
    aws::instance_refresh(group, refresh)
}

pub fn suspended_processes(pool: &old::Pool, work: &GroupWork<'_>) -> Option<Obstacle> {
    aws::suspended_processes(&pool.clone().into(), work, false)
}
