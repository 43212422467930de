//! Terminates an instance, through EC2 or through Auto Scaling.
//!
//! EC2 stops the instance at once and honours its termination protection, but its Auto Scaling group
//! learns of that only from a health check. Auto Scaling launches the replacement at once and runs the
//! group's lifecycle hooks, but ignores the protection.

use std::time::Duration;

use kops_model::{Fault, FaultKind, InstanceId, Role, Standing};
use tokio::time::timeout;

use super::{Api, scaling_group_of};
use crate::{PendingRemoval, Removal};

/// The caller's reading of the cluster ages while the protection is read, so that must be quick.
const PROTECTION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Route {
    Ec2,
    /// Through Auto Scaling, or through EC2 if that is refused.
    AutoScaling,
    /// The group's health checks are suspended, so it would never replace an instance that EC2 terminated.
    AutoScalingOnly,
}

pub(super) async fn prepare<'a>(
    api: &'a impl Api,
    removal: Removal<'a>,
) -> Result<PendingRemoval<'a>, Fault> {
    let route = choose_route(api, removal).await?;
    Ok(Box::pin(terminate(api, route, &removal.instance.id, removal.graceful)))
}

async fn choose_route(api: &impl Api, removal: Removal<'_>) -> Result<Route, Fault> {
    let Removal { group, instance, surged, graceful } = removal;
    let Some(scaling) = scaling_group_of(group) else { return Ok(Route::Ec2) };
    let in_standby = instance.standing == Standing::Standby;
    let is_member = (instance.standing.is_attached() || in_standby) && !surged;
    if !is_member || group.role() == Role::ControlPlane {
        return Ok(Route::Ec2);
    }
    let checks_are_suspended =
        !in_standby && ["HealthCheck", "ReplaceUnhealthy"].iter().any(|it| scaling.suspended.contains(*it));
    // A group never checks the health of an instance in standby, and would list it for ever.
    if !(graceful || checks_are_suspended || in_standby) {
        return Ok(Route::Ec2);
    }
    match is_protected(api, &instance.id).await {
        Ok(false) if checks_are_suspended => Ok(Route::AutoScalingOnly),
        Ok(false) => Ok(Route::AutoScaling),
        Err(fault) if checks_are_suspended => Err(explain_suspended_checks(fault)),
        // EC2 enforces the protection itself.
        Ok(true) | Err(_) => Ok(Route::Ec2),
    }
}

async fn is_protected(api: &impl Api, id: &InstanceId) -> Result<bool, Fault> {
    timeout(PROTECTION_TIMEOUT, api.is_protected_from_termination(id)).await.unwrap_or_else(|_| {
        Err(Fault::new(FaultKind::Transient, format!("read the termination protection of {id}"), "no answer"))
    })
}

async fn terminate(
    api: &impl Api,
    route: Route,
    id: &InstanceId,
    graceful: bool,
) -> Result<Option<String>, Fault> {
    if route == Route::Ec2 {
        return api.terminate(id).await.map(|()| None);
    }
    match api.terminate_in_group(id).await {
        Ok(()) if graceful => Ok(None),
        // A lifecycle hook would keep the instance running, so EC2 is asked to stop it at once.
        Ok(()) => {
            let warning =
                |fault| format!("{fault}; its group terminates it once any lifecycle hook has ended");
            Ok(api.terminate(id).await.err().map(warning))
        }
        Err(fault) if fault.may_pass() || fault.kind == FaultKind::Credentials => Err(fault),
        Err(fault) if route == Route::AutoScalingOnly && fault.kind != FaultKind::NotFound => {
            Err(explain_suspended_checks(fault))
        }
        Err(_) => api.terminate(id).await.map(|()| None),
    }
}

fn explain_suspended_checks(fault: Fault) -> Fault {
    let cause = format!(
        "{}. Its group's health checks are suspended, so it would not replace an instance that is terminated \
         any other way; allow this call, or resume HealthCheck and ReplaceUnhealthy",
        fault.cause
    );
    Fault { cause, ..fault }
}
