//! Finds the pods that have no other Node while theirs is drained.
//!
//! It tries each drain on the cluster as it is now, with requests, selectors and taints. Rules between pods
//! and host ports are left out. They only take room away, so leaving them out raises no false alarm.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use kops_model::{
    NodeName, Role,
    node::Node,
    scheduling::{Resources, Scheduling},
};

use super::{Forecast, places::Places, pods::MovingPod};
use crate::{plan::GroupPlan, preflight::warnings::is_add_on};

/// A pod whose successor must wait for the replacement of its node.
pub(super) struct Stranded<'a> {
    pub(super) moving: &'a MovingPod<'a>,
    /// Whether that replacement is up before the drain.
    pub(super) has_surge: bool,
}

/// The Nodes that take pods, with what is left on each.
struct Room<'a> {
    free: Vec<(&'a Node, Resources)>,
    /// Where the last pod with the same needs went. Starting there keeps the search short on a large cluster.
    last_used: BTreeMap<usize, usize>,
}

/// Returns the stranded pods, and warns of each group that has no surge and strands some.
pub(super) fn find_stranded<'a>(
    places: &Places<'_>,
    scheduling: &Scheduling,
    moving: &'a [MovingPod<'a>],
    forecast: &mut Forecast,
) -> Vec<Stranded<'a>> {
    let mut by_node = BTreeMap::<&NodeName, Vec<_>>::new();
    // A pod that tolerates the cordon can go back to its node. One on an unready node does not serve now.
    for pod in moving.iter().filter(|it| !it.pod.traits.tolerates_cordon && it.from.is_ready()) {
        by_node.entry(&pod.from.name).or_default().push(pod);
    }
    let (mut room, mut stranded) = (Room::new(places, scheduling), Vec::new());
    for planned in places.plan.groups_to_replace() {
        // Karpenter launches a node as soon as a pod is pending.
        if places.snapshot.group(&planned.name).is_none_or(|group| group.spec.is_karpenter()) {
            continue;
        }
        let nodes = planned.selected().filter_map(|instance| by_node.get(instance.node.as_ref()?));
        let nodes: Vec<_> = nodes.map(Vec::as_slice).collect();
        if planned.limits.max_surge > 0 {
            let alone = nodes.concat().into_iter().filter(|pod| !room.has_other_node_for(pod));
            stranded.extend(alone.map(|moving| Stranded { moving, has_surge: true }));
        } else {
            let left = room.first_shortage(nodes, planned.limits.max_unavailable.max(1));
            warn(planned, &left, &room, forecast);
            stranded.extend(left.into_iter().map(|moving| Stranded { moving, has_surge: false }));
        }
    }
    stranded
}

impl<'a> Room<'a> {
    fn new(places: &Places<'a>, scheduling: &Scheduling) -> Self {
        let mut left = scheduling.allocatable.clone();
        for (pod, needs) in scheduling.pods.iter().filter(|(pod, _)| pod.is_active()) {
            if let Some(free) = pod.node.as_ref().and_then(|name| left.get_mut(name)) {
                free.subtract(&needs.requests);
            }
        }
        let free = places.open.iter().map(|node| (*node, left.remove(&node.name).unwrap_or_default()));
        Self { free: free.collect(), last_used: BTreeMap::new() }
    }

    fn find(&mut self, pod: &MovingPod<'_>, suits: &dyn Fn(&Node, &Resources) -> bool) -> Option<usize> {
        let start = self.last_used.entry(pod.needs_id()).or_default();
        let mut order = (*start..self.free.len()).chain(0..*start);
        *start = order.find(|at| suits(self.free[*at].0, &self.free[*at].1))?;
        Some(*start)
    }

    fn has_other_node_for(&mut self, pod: &MovingPod<'_>) -> bool {
        self.find(pod, &|node, _| node.name != pod.from.name && pod.may_run_on(node)).is_some()
    }

    /// Drains `nodes`, given by their pods, `at_once` at a time. Returns the pods that are left over by the
    /// first drains that leave any. The fullest nodes are tried together, since the roll may take them so.
    fn first_shortage<'p>(
        &mut self,
        mut nodes: Vec<&[&'p MovingPod<'p>]>,
        at_once: usize,
    ) -> Vec<&'p MovingPod<'p>> {
        nodes.sort_by_cached_key(|pods| {
            Reverse(pods.iter().map(|pod| size(pod)).fold(0, i64::saturating_add))
        });
        let mut shortages = nodes.chunks(at_once).map(|together| self.left_over(together));
        shortages.find(|left| !left.is_empty()).unwrap_or_default()
    }

    /// Places the pods of `nodes` on the other Nodes, largest first, and returns those that do not fit. The
    /// room is given back afterwards, as the replacements will do.
    fn left_over<'p>(&mut self, nodes: &[&[&'p MovingPod<'p>]]) -> Vec<&'p MovingPod<'p>> {
        let cordoned: BTreeSet<_> = nodes.iter().map(|pods| &pods[0].from.name).collect();
        // The room only shrinks, so what did not fit once is not tried again.
        let mut did_not_fit = BTreeSet::new();
        let mut pods = nodes.concat();
        pods.sort_by_cached_key(|pod| Reverse(size(pod)));
        let (mut placed, mut left) = (Vec::new(), Vec::new());
        for pod in pods {
            let requests = &pod.needs.requests;
            let suits = |node: &Node, free: &Resources| {
                free.lacks(requests).is_none() && pod.may_run_on(node) && !cordoned.contains(&node.name)
            };
            let place = if did_not_fit.contains(&pod.needs_id()) { None } else { self.find(pod, &suits) };
            match place {
                Some(at) => {
                    self.free[at].1.subtract(requests);
                    placed.push((at, requests));
                }
                None => {
                    did_not_fit.insert(pod.needs_id());
                    left.push(pod);
                }
            }
        }
        for (at, requests) in placed {
            self.free[at].1.add(requests);
        }
        left
    }

    /// Why `pod` was left over, in a few words.
    fn why_not(&self, pod: &MovingPod<'_>) -> String {
        let others =
            || self.free.iter().filter(|(node, _)| node.name != pod.from.name && pod.may_run_on(node));
        let lacking = others().map(|(_, free)| free.lacks(&pod.needs.requests));
        match lacking.collect::<Option<Vec<_>>>().as_deref() {
            Some([]) => "no other node suits it".into(),
            Some([resource, ..]) => format!("too little {resource} is free"),
            None => "the pods that move with it take the room".into(),
        }
    }
}

/// One number to order pods by. A core counts as much as 4 GiB, which is how most machines are built.
fn size(pod: &MovingPod<'_>) -> i64 {
    pod.needs.requests.get("cpu").saturating_add(pod.needs.requests.get("memory") >> 32)
}

fn warn(planned: &GroupPlan, left: &[&MovingPod<'_>], room: &Room<'_>, forecast: &mut Forecast) {
    // kOps puts some add-ons on the control plane, and nobody can give that a surge.
    let is_control_plane = planned.role == Role::ControlPlane;
    let mut left = left.iter().filter(|it| !(is_control_plane && is_add_on(it.pod)));
    let Some(first) = left.next() else { return };
    let more = match left.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    let remedy = if is_control_plane { "add a node" } else { "add a node, or use --max-surge" };
    let message = format!(
        "while {} is replaced, pod {}{more} may stay Pending: {}; {remedy}",
        first.from.name,
        first.pod,
        room.why_not(first)
    );
    forecast.warn("no-room", &planned.name, message);
}
