//! Reads a cluster and makes the plan, with its blockers and warnings. It changes nothing.

mod abort;
mod blockers;
mod error;
mod etcd;
mod forecast;
mod rights;
mod rollback;
mod steering;
mod warnings;

use std::sync::Arc;

use futures::future::join_all;
use jiff::Timestamp;
use kops_etcd::member_health;
use kops_model::{
    Fault, FaultKind, KubeView, Skipped,
    cloud::Surge,
    lease::AnnotatedLease,
    snapshot::Snapshot,
    spec::{Amount, Specs},
};
use kops_provider::{Depth, GroupWork, Reading};

pub use self::error::PlanError;
use self::forecast::Forecast;
pub(crate) use self::{
    rights::verify_rights,
    rollback::{budget_that_holds, way_out},
};
use crate::{
    blocker::{Blocker, Kind},
    clients::{Clients, Cluster, Leases},
    limits::effective_settings,
    plan::Plan,
    policy::Policy,
    record::Record,
    steering::{Progress, Request, Steering, Task},
};

/// The check that a plan lists as skipped when the Lease may not be read.
pub const LOCK_CHECK: &str = "another roll";

/// Makes the plan for `policy`. A plan that will be carried out needs [`Depth::Complete`].
pub async fn make_plan(
    clients: Clients<'_, impl Cluster + Leases>,
    specs: Arc<Specs>,
    policy: Policy,
    depth: Depth,
    now: Timestamp,
) -> Result<Plan, PlanError> {
    let mut plan = make_steered_plan(clients, specs, policy, Steering::default(), depth, now).await?;
    plan.is_steered = false;
    Ok(plan)
}

/// Like [`make_plan`], with `steering`. The run of this plan can also be paused and stopped through the Lease.
pub async fn make_steered_plan(
    clients: Clients<'_, impl Cluster + Leases>,
    specs: Arc<Specs>,
    mut policy: Policy,
    steering: Steering,
    depth: Depth,
    now: Timestamp,
) -> Result<Plan, PlanError> {
    if steering.rollback {
        policy = rollback::policy(policy);
    }
    let read_fleet = async { clients.cloud.fleet(Reading::Repeated).await.map_err(PlanError::Cloud) };
    let (fleet, (kube, lease)) = futures::try_join!(read_fleet, read_nodes_and_lease(clients.kube, &policy))?;
    let mut snapshot = Snapshot::new(specs, Some(&fleet), kube, now);
    error::check_identity(&snapshot, fleet.capabilities)?;
    let mut skipped = Vec::from_iter(snapshot.skipped_outdated_check());
    let lease = match lease {
        // A run then fails its check of rights, so only a preview goes on without the Lease.
        Err(fault) if fault.kind == FaultKind::Denied => or_skip(Err(fault), LOCK_CHECK, &mut skipped),
        lease => lease.map_err(PlanError::Kubernetes)?,
    };
    let request = lease.as_ref().and_then(|it| it.request.as_deref()).map(Request::parse);
    let progress = lease.as_ref().and_then(|it| Progress::parse(it.progress.as_deref()?));
    let lease = lease.map(|annotated| annotated.lease);
    if let Some(earlier) = lease.as_ref().and_then(|lease| Record::parse(lease.record.as_deref()?)) {
        earlier.correct_reasons(&mut snapshot);
    }
    let mut plan = Plan::select_steered(&snapshot, fleet.capabilities, lease, policy, steering)?;
    (plan.is_steered, plan.request, plan.progress) = (true, request, progress);
    let mut found = Vec::new();
    if plan.groups.iter().any(|group| group.open) {
        if !plan.policy.cloud_only {
            read_workloads(clients.kube, &mut snapshot, &mut skipped).await.map_err(PlanError::Kubernetes)?;
        }
        // A rollback launches and terminates nothing, so nothing in the cloud or the store can block it.
        if plan.task() != Task::Rollback {
            let checked = check_cloud_and_store(clients, &mut plan, &mut snapshot, depth, &mut skipped).await;
            found = checked.map_err(PlanError::Cloud)?;
        }
    }
    if plan.task() != Task::Rollback {
        let etcd = etcd::check(clients, &plan, &snapshot, depth).await;
        // The etcd migration selects exact instances, and has shown its own order.
        if !plan.policy.selection.exact {
            etcd.order_members(&mut plan);
        }
        found.extend(etcd.blockers);
        skipped.extend(etcd.skipped);
    }
    skipped.extend(skipped_surge(&plan, &snapshot));
    let mut forecast = Forecast::default();
    if plan.task() != Task::Rollback {
        forecast = forecast::make(clients, &mut plan, &snapshot, depth).await;
    }
    found.extend(forecast.blockers);
    skipped.extend(forecast.skipped);
    add_blockers_and_warnings(&mut plan, &snapshot, found);
    plan.warnings.extend(forecast.warnings);
    plan.warnings.sort();
    skipped.sort();
    skipped.dedup_by(|a, b| a.check == b.check);
    plan.skipped = skipped;
    Ok(plan)
}

/// Adds to `plan` the blockers that were `found` in the cloud and the store, and what `snapshot` shows.
pub(crate) fn add_blockers_and_warnings(plan: &mut Plan, snapshot: &Snapshot, mut found: Vec<Blocker>) {
    if plan.task() == Task::Rollback {
        return rollback::add_blockers_and_warnings(plan, snapshot);
    }
    let kept = if plan.policy.is_abort() { abort::keep_needed_instances(plan, snapshot) } else { Vec::new() };
    plan.warnings = warnings::find(plan, snapshot);
    plan.warnings.extend(kept);
    plan.warnings.extend(steering::warnings(plan));
    found.extend(steering::rolled_back(plan, snapshot));
    found.extend(blockers::find(plan, snapshot));
    found.sort();
    found.dedup();
    plan.set_blockers(found);
    let mut ignored: Vec<Kind> = plan.policy.ignored.iter().map(|kind| (*kind).into()).collect();
    if !plan.policy.fail_on_drain_error {
        ignored.extend([Kind::Budget, Kind::TwoBudgets]);
    }
    plan.ignore_blockers(&ignored);
}

/// What the plan will do in each group, for the provider's checks.
pub(crate) fn work_in_groups<'a>(plan: &Plan, snapshot: &'a Snapshot) -> Vec<GroupWork<'a>> {
    let work = plan.groups_to_replace().filter_map(|planned| {
        let group = snapshot.group(&planned.name)?;
        let selected = group.instances.iter().filter(|instance| plan.is_selected(instance)).collect();
        Some(GroupWork::new(group, selected, planned.limits.max_unavailable > 0))
    });
    work.collect()
}

/// The result of a read that only adds a check. If the read failed, the check is listed as skipped.
fn or_skip<T>(result: Result<T, Fault>, check: &str, skipped: &mut Vec<Skipped>) -> Option<T> {
    result.map_err(|fault| skipped.push(Skipped::new(check, fault))).ok()
}

/// A Lease that cannot be read is for the caller to judge, once it knows that this is the right cluster.
async fn read_nodes_and_lease(
    kube: &(impl Cluster + Leases),
    policy: &Policy,
) -> Result<(Option<KubeView>, Result<Option<AnnotatedLease>, Fault>), PlanError> {
    if policy.cloud_only {
        return Ok((None, Ok(None)));
    }
    let (nodes, mut lease) = futures::join!(kube.nodes(), kube.annotated_lease());
    let view = KubeView { nodes: nodes.map_err(PlanError::Kubernetes)?, ..KubeView::default() };
    if lease.as_ref().is_err_and(Fault::may_pass) {
        lease = kube.annotated_lease().await;
    }
    Ok((Some(view), lease))
}

/// Adds pods, budgets and the health of the API servers to `snapshot`.
async fn read_workloads(
    kube: &impl Cluster,
    snapshot: &mut Snapshot,
    skipped: &mut Vec<Skipped>,
) -> Result<(), Fault> {
    let view = kube.view().await?;
    if view.budgets.is_none() {
        let reason = "they could not be listed; evictions still honour them";
        skipped.push(Skipped::new("disruption budgets", reason));
    }
    snapshot.kube = Some(view);
    let probes = member_health::probe_all(snapshot, async |node, pod| kube.probe(node, pod).await).await;
    if let Some(view) = &mut snapshot.kube {
        view.probes = probes;
    }
    skipped.extend(member_health::closed_proxy_note(snapshot));
    Ok(())
}

/// Adds the load balancers to `snapshot` and the stored etcd to `plan`. Returns the blockers that the
/// provider and the store name.
async fn check_cloud_and_store(
    clients: Clients<'_, impl Cluster>,
    plan: &mut Plan,
    snapshot: &mut Snapshot,
    depth: Depth,
    skipped: &mut Vec<Skipped>,
) -> Result<Vec<Blocker>, Fault> {
    let (policy, work) = (&plan.policy, work_in_groups(plan, snapshot));
    let mut balancers = Vec::new();
    if !policy.cloud_only {
        balancers.extend(work.iter().flat_map(|work| work.group.balancers()).cloned());
        balancers.sort();
        balancers.dedup();
    }
    let (backends, competing_updates, etcd, obstacles) = futures::join!(
        join_all(
            balancers.iter().map(|balancer| async { clients.load_balancers()?.backends(balancer).await })
        ),
        clients.cloud.competing_updates(&work, depth),
        async { if plan.rolls_control_plane() { clients.store.etcd().await } else { Ok(None) } },
        clients.cloud.obstacles(&work, depth),
    );

    let will_run = depth == Depth::Complete;
    for (balancer, backends) in balancers.into_iter().zip(backends) {
        match backends {
            Ok(backends) => _ = snapshot.backends.insert(balancer, backends),
            Err(fault) if will_run && policy.fail_on_drain_error => return Err(fault),
            Err(fault) => skipped.push(Skipped::new("load balancers", fault)),
        }
    }
    let mut found = Vec::new();
    for findings in [competing_updates, obstacles] {
        found.extend(findings.obstacles.into_iter().map(Blocker::from));
        skipped.extend(findings.skipped);
    }
    plan.etcd = or_skip(etcd, "etcd's backups, version and manifests", skipped).flatten();
    Ok(found)
}

/// Says so if a group asks for a surge on a cloud that has none.
fn skipped_surge(plan: &Plan, snapshot: &Snapshot) -> Option<Skipped> {
    if plan.cloud.surge != Surge::Unsupported {
        return None;
    }
    let asks_for_surge = |(group, _)| {
        let settings = effective_settings(group, &plan.specs.cluster.spec.rolling_update, &plan.policy);
        !matches!(settings.max_surge, None | Some(Amount::Count(0) | Amount::Percent(0)))
    };
    let reason = "this cloud cannot launch a replacement first, so maxSurge does not apply";
    plan.instances_to_replace(snapshot).any(asks_for_surge).then(|| Skipped::new("surge", reason))
}
