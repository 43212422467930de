//! Checks capacity: Nodes that can take pods, and healthy targets of load balancers.

use std::collections::BTreeMap;
use std::time::Instant;

use serde_json::Value;

use super::Checker;
use super::limits::{self, is_healthy};
use crate::aws::{Group, TargetState};
use crate::objects::{needs_eviction, role_label};
use crate::{Locked, Machine, Object, Role};

impl Checker {
    /// Whether it is Ready and uncordoned, with no hard taint but its role's and those of its group's spec.
    pub(super) fn takes_pods(&self, node: &Value, machine: &Machine) -> bool {
        // The controller lifts this one a moment after an uncordon.
        const CORDON: &str = "node.kubernetes.io/unschedulable";
        let is_in_spec = |key: &str| {
            let spec = self.stored(&format!("instancegroup/{}", machine.group));
            spec["spec"]["taints"].each().any(|taint| taint.text().split(['=', ':']).next() == Some(key))
        };
        let is_harmless = |taint: &Value| {
            let key = taint["key"].text();
            taint["effect"] == "PreferNoSchedule"
                || key == CORDON
                || key == role_label(machine.role)
                || is_in_spec(key)
        };
        node.is_ready() && !node.is_cordoned() && node["spec"]["taints"].each().all(is_harmless)
    }

    pub(super) fn serves_group(&self, node: &Value, group: &str) -> bool {
        let host = self.fleet.host(node.name());
        host.is_some_and(|host| host.machine.group == group && self.takes_pods(node, &host.machine))
    }

    pub(super) fn check_capacity(&self, machine: &Machine, action: &str, left: usize) {
        let Machine { id, group, .. } = machine;
        let Some(asg) = self.groups().into_iter().find(|asg| asg.instance_group == *group) else { return };
        let floor = asg.desired.saturating_sub(self.allowed_unavailable(&asg));
        if left < floor {
            self.add_violation(format!(
                "{id} was {action}, which left {group} with {left} of the required {floor} nodes in service"
            ));
        }
    }

    /// Traffic must leave a node before its pods do. A lone control-plane node cannot wait for that, since
    /// evictions need the API that it serves.
    pub(super) fn check_traffic_has_left(&self, node: &str, pod: &str) {
        let holders: Vec<_> = self.store.aws.with(|world| {
            let is_control_plane = world.instances.get(node).is_some_and(|it| it.role == Role::ControlPlane);
            let holders = world.balancers.iter().filter(|(_, balancer)| {
                let own = balancer.keys_of(node);
                let is_alone = balancer.targets.keys().all(|key| own.contains(key));
                own.iter().any(|key| balancer.targets[key].state != TargetState::Unused)
                    && !(is_control_plane && is_alone)
            });
            holders.map(|(key, _)| key.clone()).collect()
        });
        for balancer in holders {
            self.add_violation(format!("{pod} was evicted while {node} was in the load balancer {balancer}"));
        }
    }

    /// A violation for each call since `began` that left a load balancer with too few healthy targets.
    pub(super) fn balancer_violations(&self, began: Option<Instant>) -> Vec<String> {
        let (groups, mut found) = (self.groups(), Vec::new());
        let withdrawals = self.store.aws.with(|world| world.withdrawals.clone());
        for withdrawal in withdrawals.iter().filter(|withdrawal| Some(withdrawal.at) >= began) {
            let (id, key, left) = (&withdrawal.instance, &withdrawal.balancer, withdrawal.healthy_left);
            let behind = groups.iter().filter(|group| group.balancers().contains(key));
            let allowed_unavailable =
                behind.map(|group| self.allowed_unavailable(group)).max().unwrap_or(0).max(1);
            let floor = withdrawal.wanted.saturating_sub(allowed_unavailable);
            if left < floor {
                found.push(format!("without {id}, {key} had {left} of the required {floor} healthy targets"));
            }
        }
        found
    }

    /// How many Nodes of each group take pods. A surge beyond the group's size does not count.
    pub(super) fn usable_nodes(&self) -> BTreeMap<String, usize> {
        let usable = |group: &str| {
            self.nodes.matching(|node| self.is_alive(node.name()) && self.serves_group(node, group)).len()
        };
        let count = |asg: Group| {
            (format!("nodes of {}", asg.instance_group), usable(&asg.instance_group).min(asg.desired))
        };
        self.groups().into_iter().map(count).collect()
    }

    /// The ready pods of each app, and the healthy targets of each load balancer.
    pub(super) fn ready_pods_and_targets(&self) -> BTreeMap<String, usize> {
        let mut counts: BTreeMap<_, _> = self.store.aws.with(|world| {
            let count = |key: &String| world.healthy_instances(key).min(world.wanted_in(key));
            world.balancers.keys().map(|key| (format!("targets of {key}"), count(key))).collect()
        });
        for pod in
            self.pods.matching(|pod| needs_eviction(pod) && is_healthy(pod) && self.is_alive(pod.node_name()))
        {
            *counts.entry(format!("pods of {}", pod["metadata"]["labels"]["app"].text())).or_default() += 1;
        }
        counts
    }

    fn allowed_unavailable(&self, asg: &Group) -> usize {
        let spec = self.stored(&format!("instancegroup/{}", asg.instance_group));
        let by_spec = limits::max_unavailable(&self.stored("config"), &spec, asg.role, asg.desired);
        by_spec.max(self.rules.locked().unavailable.unwrap_or(0))
    }

    fn groups(&self) -> Vec<Group> {
        self.store.aws.with(|world| world.groups.values().cloned().collect())
    }

    fn stored(&self, path: &str) -> Value {
        self.store.document(path).unwrap_or_default()
    }
}
