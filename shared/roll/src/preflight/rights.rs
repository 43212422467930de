//! Checks, before a run's first change, that it will be allowed to make the rest.

use futures::future::try_join_all;
use kops_model::{Fault, FaultKind, lease};
use kops_provider::Provider;

use crate::{
    clients::{Clients, Cluster, Right},
    plan::Plan,
};

/// Fails if an access review or a dry run shows that the run lacks a right which it needs.
pub(crate) async fn verify_rights(clients: Clients<'_, impl Cluster>, plan: &Plan) -> Result<(), Fault> {
    let in_kubernetes =
        try_join_all(kubernetes_rights(plan).into_iter().map(|right| review(clients.kube, right)));
    futures::try_join!(in_kubernetes, dry_run_in_cloud(clients.cloud, plan))?;
    Ok(())
}

fn kubernetes_rights(plan: &Plan) -> Vec<Right> {
    if plan.policy.cloud_only {
        return Vec::new();
    }
    let core = |verb, resource| Right { verb, group: "", resource, namespace: None, name: None };
    let on_lease = |verb, name| Right {
        verb,
        group: "coordination.k8s.io",
        resource: "leases",
        namespace: Some(lease::NAMESPACE),
        name,
    };
    let mut rights = vec![
        core("patch", "nodes"),
        core("create", "pods/eviction"),
        on_lease("get", Some(lease::NAME)),
        on_lease("update", Some(lease::NAME)),
    ];
    if plan.lease.is_none() {
        rights.push(on_lease("create", None));
    }
    if plan.cloud.reuses_names {
        rights.push(core("delete", "nodes"));
    }
    rights
}

async fn review(kube: &impl Cluster, right: Right) -> Result<(), Fault> {
    // If the review itself fails, the first request that needs the right will tell.
    if kube.allowed(right).await.unwrap_or(true) {
        return Ok(());
    }
    let place =
        right.namespace.map_or("every namespace".into(), |namespace| format!("namespace {namespace}"));
    let step = format!("prove the right to {} {} in {place}", right.verb, right.resource);
    Err(Fault::new(FaultKind::Denied, step, "Kubernetes denies it to these credentials"))
}

async fn dry_run_in_cloud(cloud: &dyn Provider, plan: &Plan) -> Result<(), Fault> {
    if plan.steering.rollback {
        return Ok(());
    }
    if let Some(instance) = plan.groups_to_replace().flat_map(|group| group.selected()).next() {
        only_denials(cloud.check_may_remove(&instance.id).await)?;
    }
    let surging_groups = plan.groups_to_replace().filter(|group| group.limits.max_surge > 0);
    if let Some(instance) = surging_groups.flat_map(|group| group.selected()).next()
        && let Some(surges) = cloud.surges()
    {
        only_denials(surges.check_may_mark(&instance.id).await)?;
    }
    Ok(())
}

/// A dry run that fails for another reason than our rights is no reason to stop.
fn only_denials(dry_run: Result<(), Fault>) -> Result<(), Fault> {
    match dry_run {
        Err(fault) if matches!(fault.kind, FaultKind::Denied | FaultKind::Credentials) => Err(fault),
        _ => Ok(()),
    }
}
