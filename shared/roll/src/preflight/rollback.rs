//! The settings of a rollback, and what its plan warns of.

use std::collections::BTreeMap;

use kops_model::{
    budget::Budget,
    marks::Mark,
    pod::{Phase, Pod},
    snapshot::{Group, Instance, Snapshot},
};

use super::{blockers, warnings};
use crate::{
    blocker::Kind,
    plan::{Plan, Warning, is_new},
    policy::{Policy, WorkloadWait},
};

/// Of a roll's `policy`, what a rollback keeps. It drains every new node at once, so each workload's ready
/// pods must leave one at a time.
pub(super) fn policy(policy: Policy) -> Policy {
    let Policy {
        overrides, min_ready, drain_timeout, validation_timeout, dead_after, own_pod, holder, ..
    } = policy;
    Policy {
        overrides,
        min_ready,
        drain_timeout,
        validation_timeout,
        dead_after,
        own_pod,
        holder,
        wait_for_workloads: WorkloadWait::Ready,
        ..Policy::default()
    }
}

/// Only another roll blocks a rollback. Whatever else would stop it, it still does what it can.
pub(super) fn add_blockers_and_warnings(plan: &mut Plan, snapshot: &Snapshot) {
    let mut found = blockers::find(plan, snapshot);
    found.retain(|blocker| matches!(blocker.kind, Kind::Running | Kind::LaterRelease));
    plan.set_blockers(found);

    let mut found = warnings::find(plan, snapshot);
    found.retain(|warning| matches!(warning.kind, "bare-pod" | "empty-dir" | "single-replica"));
    found.extend(snapshot.groups.iter().filter_map(|group| lack_of_room(plan, group)));
    let mut held = BTreeMap::<_, Vec<_>>::new();
    for (_, pod) in warnings::pods_to_evict(plan, snapshot) {
        if let Some(budget) = budget_that_holds(snapshot, pod) {
            held.entry(budget.to_string()).or_default().push(&**pod);
        }
    }
    found.extend(held.into_iter().map(|(name, pods)| Warning {
        kind: "budget",
        name,
        message: format!("it holds {} pod(s) that are not ready; {}", pods.len(), way_out(&pods)),
    }));
    found.sort();
    plan.warnings = found;
}

fn lack_of_room(plan: &Plan, group: &Group) -> Option<Warning> {
    let planned = plan.group(group.name()).filter(|_| plan.record.groups.contains(group.name()))?;
    let can_serve = |instance: &&Instance| {
        instance
            .node
            .iter()
            .any(|node| node.is_ready() && (!node.unschedulable || node.marks().contains(&Mark::Cordon)))
    };
    let (new, old): (Vec<_>, Vec<_>) =
        group.instances.iter().filter(can_serve).partition(|instance| is_new(&plan.record, instance));
    let needed = if planned.open {
        plan.nodes_to_leave_in_service(group).saturating_sub(old.len())
    } else {
        new.len()
    };
    let staying = needed.min(new.len());
    (staying > 0).then(|| Warning {
        kind: "no-room",
        name: group.name().to_string(),
        message: format!("{staying} new node(s) stay in service, since {} old one(s) are left", old.len()),
    })
}

/// The budget that refuses to let `pod` go although it is not ready. By default Kubernetes evicts such a
/// pod only while the budget has all the healthy pods that it asks for.
pub(crate) fn budget_that_holds<'a>(snapshot: &'a Snapshot, pod: &Pod) -> Option<&'a Budget> {
    let is_short = |budget: &&Budget| {
        !budget.always_allow_unready
            && budget.status.is_some_and(|it| it.current_healthy < it.desired_healthy)
    };
    let is_guarded = !pod.ready && pod.is_active() && pod.phase != Phase::Pending;
    snapshot.budgets_covering(pod).ok().filter(|_| is_guarded)?.into_iter().find(is_short)
}

/// How to move `pods`, which one budget holds. A deletion does not ask the budget.
pub(crate) fn way_out(pods: &[&Pod]) -> String {
    let names: Vec<_> = pods.iter().map(|pod| pod.name.as_str()).collect();
    let namespace = pods.first().map_or("", |pod| &pod.traits.namespace);
    format!("move them off the cordoned nodes with: kubectl delete pod -n {namespace} {}", names.join(" "))
}
