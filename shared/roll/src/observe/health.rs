//! Works out each instance's health, and keeps the time since which it has been so.

use std::{sync::Arc, time::Duration};

use kops_etcd::member_health;
use kops_model::{
    Role, Standing,
    cloud::Power,
    duration,
    node::Taint,
    pod::Pod,
    snapshot::{Group, Instance, Snapshot},
};
use tokio::time::Instant;

use crate::{
    plan::Plan,
    state::{Health, HealthStatus, RollState, Silence},
};

/// How long a control-plane instance gets to start etcd when neither Kubernetes nor its volumes can be seen.
const ASSUMED_ETCD_START: Duration = Duration::from_mins(5);
/// A Node stays Ready for up to this long after its machine has died. Kubernetes' default for
/// `--node-monitor-grace-period` is 50 s, and the controller checks every 5 s.
const NODE_MONITOR_GRACE: Duration = Duration::from_mins(1);

impl RollState {
    pub(super) fn observe_health(&mut self, snapshot: &Snapshot, plan: &Plan, now: Instant) {
        let pods = snapshot.pods_by_node();
        let previous = std::mem::take(&mut self.health);
        for (group, instance) in snapshot.instances() {
            let before = previous.get(&instance.id);
            let pods = instance.node_name().and_then(|node| pods.get(node)).map_or(&[][..], Vec::as_slice);
            let taint = plan.blocking_taint(snapshot, group, instance);
            let problem = problem(snapshot, group, instance, pods)
                .or_else(|| problem_as_replacement(plan, instance, taint));
            let mut health = Health {
                status: match problem {
                    Some(problem) => HealthStatus::Unhealthy(problem),
                    None => HealthStatus::HealthySince(before.and_then(Health::healthy_since).unwrap_or(now)),
                },
                has_blocking_taint: taint.is_some(),
                etcd_serving_since: None,
                silence: silence(snapshot, instance, before.and_then(|before| before.silence.as_ref()), now),
            };
            if group.role() == Role::ControlPlane && serves_etcd(snapshot, group, instance) {
                health.etcd_serving_since = before.and_then(|before| before.etcd_serving_since).or(Some(now));
            }
            self.health.insert(instance.id.clone(), health);
        }
    }
}

fn silence(
    snapshot: &Snapshot,
    instance: &Instance,
    before: Option<&Silence>,
    now: Instant,
) -> Option<Silence> {
    let node = instance.node.as_ref().filter(|node| node.ready_status() == "Unknown")?;
    let last_heartbeat = snapshot.kube.as_ref().and_then(|kube| kube.heartbeats.get(&node.name)).cloned();
    match before {
        Some(before) if before.last_heartbeat == last_heartbeat => Some(before.clone()),
        _ => Some(Silence { since: now, last_heartbeat }),
    }
}

/// What is wrong with `instance`, in words that can follow its name. `pods` are those on its Node.
fn problem(snapshot: &Snapshot, group: &Group, instance: &Instance, pods: &[&Arc<Pod>]) -> Option<String> {
    match instance.power {
        Power::Running => {}
        Power::Pending => return Some("is starting".into()),
        Power::Stopped => return Some("is stopped".into()),
        Power::ShuttingDown => return Some("is terminating".into()),
    }
    if !matches!(instance.standing, Standing::InService | Standing::Detached) {
        return Some(format!("is in state {}", instance.state));
    }
    match group.role() {
        Role::Bastion => None,
        Role::ControlPlane if snapshot.kube.is_none() => problem_with_etcd_volumes(snapshot, instance),
        _ if snapshot.kube.is_none() => None,
        _ => problem_in_kubernetes(snapshot, group, instance, pods),
    }
}

/// Whether the etcd members on a control-plane instance serve, as far as that can be seen.
fn serves_etcd(snapshot: &Snapshot, group: &Group, instance: &Instance) -> bool {
    match snapshot.kube {
        Some(_) => {
            !node_may_be_left_over(snapshot, instance)
                && member_health::why_down(snapshot, group, instance).is_none()
        }
        None => problem(snapshot, group, instance, &[]).is_none(),
    }
}

/// Where the cloud recreates a machine under its old name, the old Node is matched to the new instance. It
/// looks Ready until Kubernetes notices that its kubelet is gone.
fn node_may_be_left_over(snapshot: &Snapshot, instance: &Instance) -> bool {
    snapshot.cloud.is_some_and(|cloud| cloud.reuses_names)
        && is_younger_than(NODE_MONITOR_GRACE, snapshot, instance)
}

fn is_younger_than(age: Duration, snapshot: &Snapshot, instance: &Instance) -> bool {
    instance.launched.is_none_or(|at| duration::since(at, snapshot.taken) < age)
}

fn problem_with_etcd_volumes(snapshot: &Snapshot, instance: &Instance) -> Option<String> {
    match &snapshot.etcd_volumes {
        Some(holders) if !holders.contains(&instance.id) => Some("has not attached its etcd volumes".into()),
        None if is_younger_than(ASSUMED_ETCD_START, snapshot, instance) => {
            Some("has had less than 5m to start etcd".into())
        }
        _ => None,
    }
}

fn problem_in_kubernetes(
    snapshot: &Snapshot,
    group: &Group,
    instance: &Instance,
    pods: &[&Arc<Pod>],
) -> Option<String> {
    let because = |reason: Option<&str>| reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
    let Some(node) = &instance.node else { return Some("has not joined".into()) };
    if !node.is_ready() {
        return Some(format!("is not ready{}", because(node.why_unready().as_deref())));
    }
    if node_may_be_left_over(snapshot, instance) {
        return Some(
            "was launched less than 1m ago, so its Node may be that of the machine before it".into(),
        );
    }
    if group.role() == Role::ControlPlane {
        if let Some(down) = member_health::why_down(snapshot, group, instance) {
            return Some(format!("has an etcd member that is not serving: {down}"));
        }
        let is_missing = |app: &&str| pods.iter().all(|pod| pod.system_app() != Some(app));
        if let Some(app) = member_health::STATIC_PODS.into_iter().find(is_missing) {
            return Some(format!("has no {app} pod"));
        }
    }
    // Only DaemonSet and static pods say something about the node. A broken Deployment would otherwise
    // make each node that it lands on look unhealthy.
    let mut critical = pods.iter().filter(|pod| pod.traits.critical.is_some() && pod.stays_with_node());
    let down = critical.find(|pod| pod.is_active() && !pod.ready)?;
    Some(format!("has a critical pod that is not ready: {down}{}", because(down.trouble.as_deref())))
}

/// Why a replacement whose Node is Ready cannot take pods. An older Node like that stays healthy and only
/// does not count as capacity, so that `--max-unavailable` can make up for it.
fn problem_as_replacement(
    plan: &Plan,
    instance: &Instance,
    blocking_taint: Option<&Taint>,
) -> Option<String> {
    if !plan.launched_during_roll(instance) || plan.is_selected(instance) {
        return None;
    }
    let node = instance.node.as_ref()?;
    if let Some(controller) = node.removed_by() {
        return Some(format!("is being removed by {controller}"));
    }
    if node.unschedulable {
        return Some("is cordoned".into());
    }
    blocking_taint.map(|taint| format!("cannot take pods because of its taint {taint}"))
}
