//! Proves, before a run's first change, that it will be allowed to make the rest.

use futures::future::try_join_all;
use kops_model::{Fault, FaultKind, lease};

use crate::{
    Plan,
    world::{Right, World},
};

const fn right(verb: &'static str, resource: &'static str) -> Right {
    Right { verb, group: "", resource, namespace: None, name: None }
}

const fn lease_right(verb: &'static str, name: Option<&'static str>) -> Right {
    Right { verb, group: "coordination.k8s.io", resource: "leases", namespace: Some(lease::NAMESPACE), name }
}

/// A dry run that fails for another reason than our rights is no reason to stop.
fn only_refusals(dry_run: Result<(), Fault>) -> Result<(), Fault> {
    match dry_run {
        Err(fault) if matches!(fault.kind, FaultKind::Denied | FaultKind::Credentials) => Err(fault),
        _ => Ok(()),
    }
}

/// Proves the rights that the run needs, as far as they can be proved without using them.
pub async fn check_rights(world: &impl World, plan: &Plan) -> Result<(), Fault> {
    let mut rights = vec![
        right("patch", "nodes"),
        right("create", "pods/eviction"),
        lease_right("get", Some(lease::NAME)),
        lease_right("update", Some(lease::NAME)),
    ];
    rights.extend(plan.lease.is_none().then_some(lease_right("create", None)));
    rights.retain(|_| !plan.policy.cloud_only);
    let in_kubernetes = try_join_all(rights.into_iter().map(|right| async move {
        let place =
            right.namespace.map_or("every namespace".into(), |namespace| format!("namespace {namespace}"));
        let step = format!("prove the right to {} {} in {place}", right.verb, right.resource);
        let denied = Fault::new(FaultKind::Denied, step, "Kubernetes denies it to these credentials");
        match world.allowed(right).await {
            Ok(false) => Err(denied),
            // If the question itself fails, the first request that needs the right will tell.
            Ok(true) | Err(_) => Ok(()),
        }
    }));
    let rolled = || plan.groups.iter().filter(|group| group.to_replace() > 0);
    let in_cloud = async {
        if let Some(instance) = rolled().flat_map(|group| group.selected()).next() {
            only_refusals(world.may_terminate(&instance.id).await)?;
        }
        match rolled().filter(|group| group.limits.max_surge > 0).flat_map(|group| group.selected()).next() {
            Some(instance) => only_refusals(world.may_tag(&instance.id).await),
            None => Ok(()),
        }
    };
    futures::try_join!(in_kubernetes, in_cloud).map(drop)
}
