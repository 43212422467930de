//! Reads a cluster and makes the plan. It changes nothing.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, future::join_all, stream};
use jiff::Timestamp;
use kops_etcd::member;
use kops_model::{Fault, FaultKind, GroupName, InstanceId, KubeView, Role, Skipped, Snapshot, spec::Specs};

use crate::{Plan, Policy, plan::UnknownName, world::World};

/// The cloud is asked about instance refreshes group by group. A preview with more groups than this
/// leaves the question to the run itself, so that it stays a handful of calls on any cluster.
const PREVIEWED_REFRESHES: usize = 6;
/// Likewise for termination protection, which is read instance by instance.
const PREVIEWED_PROTECTIONS: usize = 20;
/// How many such reads are under way at once. EC2 allows an account about 20 a second.
const PROTECTIONS_AT_ONCE: usize = 4;

/// The check that a plan lists as skipped when the Lease may not be read.
pub const LOCK_CHECK: &str = "another roll";

/// Why no plan could be made.
#[derive(Debug, thiserror::Error)]
pub enum SurveyError {
    /// The cloud could not be read.
    #[error(transparent)]
    Cloud(Fault),
    /// Kubernetes could not be read.
    #[error("{0}{advice}", advice = way_out(.0))]
    Kubernetes(Fault),
    /// The selection names something that does not exist.
    #[error(transparent)]
    Unknown(#[from] UnknownName),
    /// The cloud has nothing under this name.
    #[error("found no Auto Scaling group of the cluster {0}; check the name, the region and the AWS account")]
    NoGroups(String),
    /// The API belongs to another cluster than the instances do.
    #[error(
        "the Kubernetes API belongs to another cluster: none of its Nodes is an instance of {0}; check --context"
    )]
    OtherCluster(String),
    /// The API has no Node by which to tell which cluster it belongs to.
    #[error(
        "the Kubernetes API has no Nodes, so nothing shows that it belongs to {0}; check --context, or use --cloudonly"
    )]
    NoNodes(String),
}

/// Skipping the drain is for an API that is down, and no remedy for missing rights or credentials.
fn way_out(fault: &Fault) -> &'static str {
    let advice = "\nUnable to reach the kubernetes API. If it is down, a roll with --cloudonly goes ahead without draining.";
    if fault.may_pass() { advice } else { "" }
}

/// Makes the plan for `policy`. `acting` says that it will be carried out, and so must be complete.
pub async fn survey(
    world: &impl World,
    specs: Arc<Specs>,
    policy: Policy,
    acting: bool,
    now: Timestamp,
) -> Result<Plan, SurveyError> {
    let kubernetes = async {
        if policy.cloud_only {
            return Ok((None, Ok(None)));
        }
        let (nodes, mut lease) = futures::join!(world.nodes(), world.lease());
        let kube = KubeView { nodes: nodes.map_err(SurveyError::Kubernetes)?, ..KubeView::default() };
        if lease.as_ref().is_err_and(Fault::may_pass) {
            lease = world.lease().await;
        }
        Ok((Some(kube), lease))
    };
    let (fleet, (kube, lease)) =
        futures::try_join!(async { world.fleet().await.map_err(SurveyError::Cloud) }, kubernetes)?;
    let mut snapshot = Snapshot::join(specs, Some(&fleet), kube, now);
    let name = || snapshot.specs.cluster.name.clone();
    if snapshot.groups.iter().all(|group| group.pool.is_none()) {
        return Err(SurveyError::NoGroups(name()));
    }
    if snapshot.is_of_two_clusters() {
        return Err(SurveyError::OtherCluster(name()));
    }
    // Every instance would count as never joined, and go undrained.
    if snapshot.kube.as_ref().is_some_and(|kube| kube.nodes.is_empty()) {
        return Err(SurveyError::NoNodes(name()));
    }
    let mut skipped = Vec::new();
    let lease = match lease {
        // A run then fails its check of rights, so only a preview goes on without the Lease.
        Err(fault) if fault.kind == FaultKind::Denied => optional(Err(fault), LOCK_CHECK, &mut skipped),
        lease => lease.map_err(SurveyError::Kubernetes)?,
    };
    let mut plan = Plan::new(&snapshot, lease, policy)?;
    let mut refreshes = Vec::new();
    if plan.groups.iter().any(|group| group.open) {
        let details = in_kubernetes(world, &plan, &mut snapshot, &mut skipped).await;
        details.map_err(SurveyError::Kubernetes)?;
        refreshes = in_cloud(world, &mut plan, &mut snapshot, acting, &mut skipped)
            .await
            .map_err(SurveyError::Cloud)?;
    }
    plan.look_ahead(&snapshot, &refreshes);
    skipped.sort();
    skipped.dedup_by(|a, b| a.check == b.check);
    plan.skipped = skipped;
    Ok(plan)
}

/// The result of a read that only adds a check. However it failed, the check is listed as skipped.
fn optional<T>(result: Result<T, Fault>, check: &str, skipped: &mut Vec<Skipped>) -> Option<T> {
    result.map_err(|fault| skipped.push(Skipped::new(check, fault))).ok()
}

async fn in_kubernetes(
    world: &impl World,
    plan: &Plan,
    snapshot: &mut Snapshot,
    skipped: &mut Vec<Skipped>,
) -> Result<(), Fault> {
    if plan.policy.cloud_only {
        return Ok(());
    }
    let view = world.view().await?;
    if view.budgets.is_none() {
        skipped.push(Skipped::new(
            "disruption budgets",
            "they could not be listed; evictions still honour them",
        ));
    }
    snapshot.kube = Some(view);
    let probes = member::probe_all(snapshot, async |node, pod| world.probe(node, pod).await).await;
    snapshot.kube = snapshot.kube.take().map(|kube| KubeView { probes, ..kube });
    skipped.extend(member::closed_proxy_note(snapshot));
    Ok(())
}

async fn in_cloud(
    world: &impl World,
    plan: &mut Plan,
    snapshot: &mut Snapshot,
    acting: bool,
    skipped: &mut Vec<Skipped>,
) -> Result<Vec<(GroupName, String)>, Fault> {
    let rolled = plan.groups.iter().filter(|group| group.to_replace() > 0);
    let mut pools: Vec<_> = rolled
        .filter_map(|group| Some((group.name.clone(), snapshot.group(&group.name)?.pool.clone()?)))
        .collect();
    let mut balancers: Vec<_> = pools.iter().flat_map(|(_, pool)| pool.balancers.clone()).collect();
    balancers.retain(|_| !plan.policy.cloud_only);
    balancers.sort();
    balancers.dedup();
    if !acting && pools.len() > PREVIEWED_REFRESHES {
        pools.clear();
        skipped.push(Skipped::new(
            "instance refreshes",
            "with this many groups, they are checked only with --yes",
        ));
    }
    let control_plane = plan.groups.iter().any(|g| g.open && g.role == Role::ControlPlane);
    let replaces_member = plan.groups.iter().any(|g| g.to_replace() > 0 && g.role == Role::ControlPlane);
    let mut instances: Vec<_> = plan.going(snapshot).map(|(_, instance)| instance.id.clone()).collect();
    if !acting && instances.len() > PREVIEWED_PROTECTIONS {
        instances.clear();
        let reason = "with this many instances, it is checked only with --yes";
        skipped.push(Skipped::new("termination protection", reason));
    }
    let (targets, refreshes, stored, restores, (protection, protection_fault)) = futures::join!(
        join_all(balancers.iter().map(|balancer| world.targets(balancer))),
        join_all(pools.iter().map(|(_, pool)| world.active_refresh(&pool.name))),
        async { if control_plane { world.stored_etcd().await } else { Ok(None) } },
        async { if replaces_member { world.queued_restores().await } else { Ok(Vec::new()) } },
        read_protection(world, instances),
    );
    for (balancer, targets) in balancers.into_iter().zip(targets) {
        let needed = acting && plan.policy.fail_on_drain_error;
        let targets = if needed { Some(targets?) } else { optional(targets, "load balancers", skipped) };
        snapshot.targets.extend(targets.map(|targets| (balancer, targets)));
    }
    plan.etcd = optional(stored, "etcd's backups, version and manifests", skipped).flatten();
    match restores {
        // The replacement would need the store too, so one that is failing is worth waiting for.
        Err(fault) if fault.may_pass() && acting && !plan.policy.cloud_only => {
            plan.restores_unreadable = Some(fault)
        }
        restores => {
            plan.queued_restores = optional(restores, "queued etcd restores", skipped).unwrap_or_default()
        }
    }
    plan.termination_protection = protection;
    if let Some(fault) = protection_fault {
        plan.protection_is_unreadable = !fault.may_pass();
        let reason = format!("{fault}; a protected instance then stops the roll when its turn comes");
        skipped.push(Skipped::new("termination protection", reason));
    }
    let mut active = Vec::new();
    for ((group, _), refresh) in pools.into_iter().zip(refreshes) {
        active.extend(
            optional(refresh, "instance refreshes", skipped).flatten().map(|refresh| (group, refresh)),
        );
    }
    Ok(active)
}

/// Whether each instance is protected from termination. It stops at the first fault, since the other
/// reads would most likely meet the same one.
async fn read_protection(
    world: &impl World,
    instances: Vec<InstanceId>,
) -> (BTreeMap<InstanceId, bool>, Option<Fault>) {
    let read = async |id: InstanceId| {
        world.is_protected_from_termination(&id).await.map(|protected| (id, protected))
    };
    let mut answers = stream::iter(instances).map(read).buffered(PROTECTIONS_AT_ONCE);
    let mut known = BTreeMap::new();
    while let Some(answer) = answers.next().await {
        match answer {
            Ok((id, protected)) => _ = known.insert(id, protected),
            Err(fault) => return (known, Some(fault)),
        }
    }
    (known, None)
}
