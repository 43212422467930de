//! Finds, before a roll starts, what would stop it part of the way through.

use std::{collections::BTreeMap, fmt::Display};

use kops_etcd::{member_health, needs};
use kops_model::{
    Role, Standing,
    cloud::{BackendState, Balancer},
    duration, lease,
    marks::{self, Mark},
    pod::Phase,
    snapshot::{Group, Instance, Snapshot},
};
use kops_provider::{Obstacle, ObstacleKind};

use super::warnings::pods_to_evict;
use crate::{
    blocker::{Blocker, Kind},
    lock::TAKEOVER,
    plan::{GroupPlan, Plan, has_only_api_server},
};

/// The blockers that need no request beyond those for `snapshot`.
pub(super) fn find(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    let mut found = other_rolls(plan, snapshot);
    for planned in plan.groups_to_replace() {
        let Some(group) = snapshot.group(&planned.name) else { continue };
        found.extend(unusable_etcd_manifest(plan, group));
        if !plan.policy.cloud_only && group.role() != Role::Bastion {
            found.extend(cordoned_nodes(plan, snapshot, group, planned));
            found.extend(group.balancers().iter().filter_map(|it| last_backend(plan, snapshot, group, it)));
        }
    }
    if !plan.policy.cloud_only {
        found.extend(budgets(plan, snapshot));
        found.extend(etcd_members_down(plan, snapshot));
    }
    found
}

impl From<Obstacle> for Blocker {
    fn from(obstacle: Obstacle) -> Self {
        let kind = match obstacle.kind {
            ObstacleKind::CompetingUpdate => Kind::InstanceRefresh,
            ObstacleKind::TerminationProtection => Kind::TerminationProtection,
            ObstacleKind::NoRefill => Kind::Refill,
            _ => Kind::Suspended,
        };
        Self::new(kind, obstacle.name, obstacle.message)
    }
}

fn other_rolls(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    let unreadable = |name: &dyn Display, annotation| {
        let message =
            format!("its annotation {annotation} is damaged or from a later release; upgrade, or remove it");
        Blocker::new(Kind::LaterRelease, name, message)
    };
    let nodes = snapshot.instances().filter_map(|(_, instance)| instance.node.as_ref());
    let mut found: Vec<_> = nodes
        .filter(|node| node.has_unreadable_marks())
        .map(|node| unreadable(&node.name, marks::RECORD))
        .collect();
    let Some(lock) = &plan.lease else { return found };
    if lock.record.is_some() && plan.earlier().is_none() {
        found.push(unreadable(&format!("Lease {}", lease::NAME), lease::RECORD));
    }
    if let (Some(holder), Some(renewed)) = (&lock.holder, lock.renewed)
        && duration::since(renewed, snapshot.taken) < TAKEOVER
        && (plan.steering.stage.is_none() || *holder != plan.policy.holder)
    {
        let message = "it has the lock, and renewed it just now; wait for it to end".to_owned();
        found.push(Blocker::new(Kind::Running, holder, message));
    }
    found
}

fn unusable_etcd_manifest(plan: &Plan, group: &Group) -> Option<Blocker> {
    let stored = plan.etcd.as_ref()?.groups.iter().find(|stored| stored.name == *group.name())?;
    let why = needs::why_next_instance_cannot_start(group, stored)?;
    Some(Blocker::new(Kind::EtcdManifest, group.name(), why))
}

/// Nodes that are not selected and cannot take pods use up the group's `maxUnavailable`.
fn cordoned_nodes(plan: &Plan, snapshot: &Snapshot, group: &Group, planned: &GroupPlan) -> Option<Blocker> {
    let (mut unusable, mut has_bad_replacement) = (Vec::new(), false);
    for instance in group.attached().filter(|instance| !plan.is_selected(instance)) {
        let Some(node) = instance.node.as_ref().filter(|node| node.removed_by().is_none()) else { continue };
        if node.unschedulable && !node.marks().contains(&Mark::Cordon) {
            unusable.push(format!("{} cordoned", node.name));
        } else if let Some(taint) = plan.blocking_taint(snapshot, group, instance)
            // Such taints usually clear by themselves, so the roll waits for them.
            && !taint.key.starts_with("node.kubernetes.io/")
            && !is_booting(plan, snapshot, instance)
        {
            unusable.push(format!("{} tainted {taint}", node.name));
        } else {
            continue;
        }
        has_bad_replacement |= plan.launched_during_roll(instance);
    }
    let needed = unusable.len() + usize::from(planned.limits.max_surge == 0);
    let drains_a_node = planned.selected().any(|instance| instance.standing != Standing::Warm);
    if !drains_a_node
        || unusable.is_empty()
        || group.pool.is_none()
        || needed <= planned.limits.max_unavailable
    {
        return None;
    }
    let remedy = if has_bad_replacement {
        "mend the change that the roll brought in, or that node".to_owned()
    } else {
        format!("uncordon or untaint, or pass --max-unavailable {needed}")
    };
    let message = format!("with {}, the group cannot spare another node; {remedy}", unusable.join(", "));
    Some(Blocker::new(Kind::Cordoned, group.name(), message))
}

/// A selected instance that is the only healthy backend of `balancer`, with no second one on its way.
fn last_backend(plan: &Plan, snapshot: &Snapshot, group: &Group, balancer: &Balancer) -> Option<Blocker> {
    let backends = snapshot.backends_of(balancer).ok()?;
    let mut healthy = backends.iter().filter(|it| it.state == BackendState::Healthy).map(|it| &it.id);
    let id = healthy.next()?;
    let is_selected_here = plan.selected.contains(id) && group.instances.iter().any(|it| it.id == *id);
    if healthy.any(|other| other != id) || !is_selected_here || has_only_api_server(snapshot, group) {
        return None;
    }
    let others = || group.attached().filter(|other| other.id != *id);
    // A replacement that an earlier run asked for may be about to become healthy.
    let replacement_is_due = plan.earlier_runs().is_some()
        && (others().any(|other| is_booting(plan, snapshot, other))
            || group.attached().count() < group.desired());
    // Another selected instance serves nothing, so it can go first, and its replacement will serve.
    let another_can_go_first = others().any(|other| plan.is_selected(other));
    if replacement_is_due || another_can_go_first {
        return None;
    }
    let message =
        format!("it is the last healthy target of {balancer}, which would serve nothing; add another");
    Some(Blocker::new(Kind::LastTarget, id, message))
}

pub(super) fn is_booting(plan: &Plan, snapshot: &Snapshot, instance: &Instance) -> bool {
    instance.launched.is_some_and(|at| duration::since(at, snapshot.taken) < plan.policy.validation_timeout)
}

/// One blocker for each budget that can never allow an eviction, and for each set of overlapping budgets.
fn budgets(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    let mut blocked_pods = BTreeMap::<_, Vec<_>>::new();
    for (node, pod) in pods_to_evict(plan, snapshot) {
        // Kubernetes evicts a pending pod whatever its budget says. A drain does not wait for a dead node's pods.
        if pod.phase == Phase::Pending || node.ready_status() == "Unknown" {
            continue;
        }
        // If budgets could not be listed, the plan says so, and each eviction still honours them.
        let Ok(budgets) = snapshot.budgets_covering(pod) else { continue };
        let kind = match budgets[..] {
            [budget] if budget.never_releases(pod) && !pod.has_custom_controller() => Kind::Budget,
            [_, _, ..] => Kind::TwoBudgets,
            _ => continue,
        };
        let names: Vec<_> = budgets.iter().map(ToString::to_string).collect();
        blocked_pods.entry((kind, names.join(" and "))).or_default().push(pod);
    }
    let blockers = blocked_pods.into_iter().map(|((kind, budgets), pods)| {
        let first = pods[0];
        let more = if pods.len() > 1 { format!(" and {} more", pods.len() - 1) } else { String::new() };
        let message = if kind == Kind::Budget {
            format!("budget {budgets} can never allow the eviction of pod {first}{more}; add a replica or relax the budget")
        } else {
            format!("budgets {budgets} both cover pod {first}{more}, which Kubernetes then refuses to evict; narrow one")
        };
        Blocker::new(kind, first, message)
    });
    blockers.collect()
}

fn etcd_members_down(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    if plan.instances_to_replace(snapshot).all(|(group, _)| group.role() == Role::Bastion) {
        return Vec::new();
    }
    let is_replaced =
        |group: &Group| plan.group(group.name()).is_some_and(|planned| planned.to_replace() > 0);
    // The roll waits for a member whose instance is still on its way.
    let is_starting = |group: &Group| {
        let was_rolled = plan.earlier_runs().is_some() && plan.record.groups.contains(group.name());
        let mut unselected = group.attached().filter(|instance| !plan.is_selected(instance));
        !is_replaced(group)
            && group.desired() > 0
            && (was_rolled || unselected.all(|instance| is_booting(plan, snapshot, instance)))
    };
    let down: Vec<_> = member_health::groups(snapshot)
        .filter(|group| !is_starting(group))
        .filter_map(|group| Some((group, member_health::why_group_down(snapshot, group)?)))
        .collect();
    // Replacing the only member that is down may well be the cure.
    if let [(group, _)] = down[..]
        && is_replaced(group)
    {
        return Vec::new();
    }
    let blockers = down.iter().map(|(group, why)| {
        let node = group.instances.iter().find_map(Instance::node_name);
        let place = node.map(|node| format!(" on {node}")).unwrap_or_default();
        let message = format!("the etcd member{place} is not serving: {why}; mend or replace it first");
        Blocker::new(Kind::Etcd, group.name(), message)
    });
    blockers.collect()
}
