//! The writes of a roll: growing a managed instance group, shrinking it, and recreating an instance in place.

use std::time::Duration;

use kops_model::{Fault, FaultKind, InstanceId, Standing};
use kops_provider::{PendingRemoval, Removal};
use serde_json::{Value, json};

use super::{
    Gce,
    api::{ManagedGroup, Member},
    machines::surging,
    names,
};
use crate::{
    json, locked,
    rest::{Request, segment},
};

/// How long we wait for GCE to accept a write. With the write itself, it fits into what the lock allows.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(6);
const RIGHT: &str = "compute.instanceGroupManagers.update";

/// The member that has the instance `id` itself, and not its namesake, unless that is already on its way out.
fn living<'a>(members: &'a [Member], id: &InstanceId) -> Option<&'a Member> {
    members.iter().find(|member| {
        member.id.as_ref().is_some_and(|number| names::instance_id(member.name(), number) == *id)
            && member.stays()
            && member.current_action != "RECREATING"
    })
}

/// A random UUID.
fn request_id() -> String {
    let hex = |digits| String::from_iter(std::iter::repeat_with(|| fastrand::digit(16)).take(digits));
    format!("{}-{}-4{}-8{}-{}", hex(8), hex(4), hex(3), hex(3), hex(12))
}

impl Gce {
    fn group_of(&self, id: &InstanceId) -> Result<ManagedGroup, Fault> {
        let group = locked(&self.cache).placements.get(names::name_in(id)).and_then(|it| it.group.clone());
        group.ok_or_else(|| Fault::new(FaultKind::NotFound, format!("find {id}"), "no reading has listed it"))
    }

    /// GCE has no dry runs. Deleting no per-instance configs needs the same right as our writes.
    pub(super) async fn probe_right_to_replace(&self, id: &InstanceId) -> Result<(), Fault> {
        let group = self.group_of(id)?;
        let step = format!("prove the right to change {} ({RIGHT})", group.name);
        let request = Request::post(step, self.group_path(&group, "deletePerInstanceConfigs"));
        self.api.write(&request.json(&json!({"names": []}))).await.map(drop)
    }

    pub(super) async fn grow(&self, id: &InstanceId) -> Result<(), Fault> {
        let (group, step) = (self.group_of(id)?, format!("launch the replacement of {id} ({RIGHT})"));
        let members = self.members(&group).await?;
        let Some(old) = living(&members, id) else {
            return Err(Fault::new(FaultKind::Rejected, step, "it is being deleted or recreated"));
        };
        if surging(&group, members.iter()).contains(old.name()) {
            return Ok(());
        }
        let body = json!({"instances": [{"name": names::surge(&group.base_instance_name, old.name())}]});
        self.change(&group, "createInstances", step, body).await
    }

    /// GCE's calls take a name, which the successor has too. So this first looks who has the name now.
    pub(super) async fn prepare_to_remove<'a>(
        &'a self,
        removal: Removal<'a>,
    ) -> Result<PendingRemoval<'a>, Fault> {
        let id = &removal.instance.id;
        let group = self.group_of(id)?;
        let members = self.members(&group).await?;
        let Some(member) = living(&members, id) else { return Ok(Box::pin(async { Ok(None) })) };
        let has_surge = surging(&group, members.iter()).contains(member.name());
        if !has_surge && (removal.surged || removal.instance.standing == Standing::Detached) {
            let cause = "someone has removed the instance that was launched in its place";
            return Err(Fault::new(FaultKind::Conflict, format!("delete {id}"), cause));
        }
        let (verb, method) =
            if has_surge { ("delete", "deleteInstances") } else { ("recreate", "recreateInstances") };
        let body = json!({"instances": [format!("zones/{}/instances/{}", group.zone(), member.name())]});
        Ok(Box::pin(async move {
            self.change(&group, method, format!("{verb} {id} ({RIGHT})"), body).await.map(|()| None)
        }))
    }

    /// Makes a write, and waits until GCE has scheduled it. Until its outcome is known, a repeat has the same
    /// `requestId`, so that a first request which was only late cannot act a second time.
    async fn change(
        &self,
        group: &ManagedGroup,
        method: &str,
        step: String,
        body: Value,
    ) -> Result<(), Fault> {
        let id = locked(&self.cache).open_requests.entry(step.clone()).or_insert_with(request_id).clone();
        let request =
            Request::post(&step, self.group_path(group, method)).query("requestId", &id).json(&body);
        let operation = self.api.write(&request).await?.json()?;
        let operation = tokio::time::timeout(OPERATION_TIMEOUT, self.finished(group, operation)).await;
        let operation =
            operation.map_err(|_| request.fault(FaultKind::Transient, "its operation is still running"))?;
        // Whatever keeps us from reading the operation, the write may have taken effect.
        let operation = operation.map_err(|fault| Fault { kind: FaultKind::Transient, ..fault })?;
        locked(&self.cache).open_requests.remove(&step);
        let Some(error) = json::items(&operation["error"]["errors"]).next() else { return Ok(()) };
        let may_pass = operation["httpErrorStatusCode"].as_u64().is_some_and(|status| status >= 500)
            || matches!(
                json::text(&error["code"]),
                Some("RESOURCE_NOT_READY" | "RESOURCE_OPERATION_RATE_EXCEEDED")
            );
        Err(request
            .fault(if may_pass { FaultKind::Transient } else { FaultKind::Rejected }, describe_error(error)))
    }

    async fn finished(&self, group: &ManagedGroup, mut operation: Value) -> Result<Value, Fault> {
        let name = json::scalar(&operation["name"]).unwrap_or_default();
        let path = self.path(&format!("zones/{}/operations/{}/wait", segment(group.zone()), segment(&name)));
        let wait = Request::post(format!("wait for {name} (compute.zoneOperations.get)"), path);
        let mut pause = Duration::ZERO;
        while operation["status"] != "DONE" {
            tokio::time::sleep(std::mem::replace(&mut pause, Duration::from_millis(250))).await;
            operation = self.api.read_json(&wait).await?;
        }
        Ok(operation)
    }
}

/// An error of an operation or a launch.
pub(super) fn describe_error(error: &Value) -> String {
    Vec::from_iter([&error["code"], &error["message"]].into_iter().filter_map(json::text)).join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_instance_that_was_drained_can_be_removed_by_its_name() {
        let is_living = |number: Option<&str>, action: &str| {
            let (id, current_action) = (number.map(Into::into), action.into());
            let members =
                [Member { instance: "zones/z/instances/a".into(), id, current_action, ..Member::default() }];
            living(&members, &"a@1".into()).is_some()
        };
        assert!(is_living(Some("1"), "NONE"));
        assert!(!is_living(Some("2"), "NONE"));
        assert!(
            !is_living(None, "RECREATING")
                && !is_living(Some("1"), "RECREATING")
                && !is_living(Some("1"), "DELETING")
        );
    }
}
