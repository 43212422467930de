//! Finds the budgets that a drain will have to wait for. Those that can never open are blockers, and are
//! found elsewhere.

use std::{collections::BTreeMap, time::Duration};

use kops_model::{
    budget::Budget,
    duration,
    pod::{Phase, Pod},
    snapshot::Snapshot,
};

use super::{Forecast, room::Stranded};
use crate::{
    plan::Plan,
    preflight::warnings::{drained_nodes, note_if_add_on, pods_to_evict},
};

/// The kind of warning for a budget that stays shut until someone acts.
const SHUT: &str = "shut-budget";
/// The kind for one that opens by itself.
const WAIT: &str = "budget-wait";

/// A pod that is not ready is taken to be starting until it is this old.
const START_TIME: Duration = Duration::from_mins(5);

/// Warns of each budget that would refuse one of the plan's evictions now.
pub(super) fn warn_of_shut_budgets(plan: &Plan, snapshot: &Snapshot, forecast: &mut Forecast) {
    // A drain does not wait for a dead node's pods.
    let awaited = pods_to_evict(plan, snapshot).filter(|(node, _)| node.ready_status() != "Unknown");
    let awaited: Vec<&Pod> = awaited.map(|(_, pod)| &**pod).collect();
    let drained = drained_nodes(plan, snapshot);
    let unready: Vec<_> = snapshot.nodes().filter(|node| !node.is_ready()).map(|node| &node.name).collect();
    let budgets = snapshot.kube.iter().flat_map(|kube| kube.budgets.iter().flatten());
    for budget in budgets.filter(|budget| !budget.is_open()) {
        let is_held = |pod: &&&Pod| budget.covers(pod) && refuses(budget, pod) && !budget.never_releases(pod);
        if !awaited.iter().filter(is_held).any(|pod| only_budget(snapshot, pod).is_some()) {
            continue;
        }
        let covered: Vec<&Pod> = snapshot
            .pods()
            .map(|pod| &**pod)
            .filter(|pod| budget.covers(pod) && !pod.is_finished())
            .collect();
        let recovers = |pod: &Pod| match pod.node.as_ref().filter(|name| unready.contains(name)) {
            // A pod on a broken Node gets a successor only if the roll takes it away.
            Some(node) => drained.contains_key(node) && (pod.terminating || !refuses(budget, pod)),
            None => pod.terminating || is_starting(pod, snapshot),
        };
        let (kind, cause) = cause(budget, &covered, &recovers);
        let outcome = match kind {
            SHUT => "unless that is mended, a drain waits until --drain-timeout",
            _ => "a drain waits for it to open",
        };
        forecast.warn(kind, &name(budget), format!("it allows no eviction now, because {cause}; {outcome}"));
    }
}

fn is_starting(pod: &Pod, snapshot: &Snapshot) -> bool {
    !pod.unschedulable && !pod.is_failing() && duration::since(pod.created, snapshot.taken) < START_TIME
}

/// Whether a budget that is not open refuses to let `pod` go, by the rules of Kubernetes' eviction API.
fn refuses(budget: &Budget, pod: &Pod) -> bool {
    let is_met =
        budget.status.is_some_and(|it| it.desired_healthy > 0 && it.current_healthy >= it.desired_healthy);
    pod.phase != Phase::Pending && (pod.ready || !(budget.always_allow_unready || is_met))
}

/// The kind of warning for a budget that is not open, and why it is not.
fn cause(budget: &Budget, covered: &[&Pod], recovers: &dyn Fn(&Pod) -> bool) -> (&'static str, String) {
    let Some(status) = budget.status else { return (WAIT, "Kubernetes has yet to count its pods".into()) };
    let unhealthy: Vec<_> = covered.iter().copied().filter(|pod| !pod.ready || pod.terminating).collect();
    let (recovering, stuck): (Vec<&Pod>, Vec<&Pod>) = unhealthy.iter().partition(|pod| recovers(pod));
    // A pod that is being deleted and its successor are one replica.
    let successors = usize::min(
        recovering.iter().filter(|pod| pod.terminating).count(),
        covered.len().saturating_sub(status.expected_pods.unsigned_abs() as usize),
    );
    let soon_healthy = covered.len() - stuck.len() - successors;
    let opens = soon_healthy > status.desired_healthy.unsigned_abs() as usize;
    let describe = |pods: &[&Pod]| {
        let more = if pods.len() > 1 {
            format!(", and {} more are not ready", pods.len() - 1)
        } else {
            String::new()
        };
        format!("pod {} {}{more}", pods[0], state(pods[0]))
    };
    match (opens, recovering.is_empty(), stuck.is_empty()) {
        (true, false, _) => (WAIT, describe(&recovering)),
        (true, true, _) => (WAIT, "Kubernetes has yet to count a recent change".into()),
        (false, _, false) => (SHUT, describe(&stuck)),
        (false, _, true) => {
            (SHUT, format!("only {} of its {} pods exist", covered.len(), status.expected_pods))
        }
    }
}

fn state(pod: &Pod) -> String {
    let state = match pod.phase {
        _ if pod.terminating => return "is being deleted".into(),
        Phase::Pending => "is Pending",
        _ => "is not ready",
    };
    match &pod.trouble {
        Some(trouble) => format!("{state} ({trouble})"),
        None => state.into(),
    }
}

/// Warns of each budget that is open now, and that shuts during a drain because the pods which were evicted
/// first have no other Node.
pub(super) fn warn_of_stranded_pods(snapshot: &Snapshot, stranded: &[Stranded<'_>], forecast: &mut Forecast) {
    let mut by_budget_and_node = BTreeMap::<_, (&Budget, &Stranded<'_>, i32)>::new();
    for it in stranded.iter().filter(|it| it.moving.pod.ready) {
        if let Some(budget) = only_budget(snapshot, it.moving.pod).filter(|budget| budget.is_open()) {
            let key = (&budget.namespace, &budget.name, &it.moving.from.name);
            by_budget_and_node.entry(key).or_insert((budget, it, 0)).2 += 1;
        }
    }
    for (budget, first, count) in by_budget_and_node.into_values() {
        let allowed = budget.status.map_or(0, |status| status.disruptions_allowed);
        if count <= allowed {
            continue;
        }
        let pods = format!("{count} of its pods are on {}, and it lets {allowed} go", first.moving.from.name);
        if first.has_surge {
            let message = format!("{pods} at a time; the drain waits for each to be ready on the new node");
            forecast.warn(WAIT, &name(budget), note_if_add_on(first.moving.pod, &message));
        } else {
            let message = format!(
                "{pods}; no other node can take them, so the drain waits until --drain-timeout; \
                 add a node, relax the budget, or pass --fail-on-drain-error=false"
            );
            forecast.warn(SHUT, &name(budget), message);
        }
    }
}

/// The budget of `pod`, if it has exactly one. Two are a blocker.
fn only_budget<'a>(snapshot: &'a Snapshot, pod: &Pod) -> Option<&'a Budget> {
    match snapshot.budgets_covering(pod).ok()?[..] {
        [budget] => Some(budget),
        _ => None,
    }
}

fn name(budget: &Budget) -> String {
    format!("PodDisruptionBudget {budget}")
}
