//! GCE as a [`Provider`].

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kops_model::{
    Fault, FaultKind, InstanceId,
    cloud::{Capabilities, Fleet, Surge},
    duration,
    snapshot::Group,
};
use kops_provider::{
    Depth, Diagnostics, Findings, GroupWork, Obstacle, ObstacleKind, PendingRemoval, Provider, Reading,
    Removal, Surges, async_trait,
};
use serde_json::Value;

use super::{
    Gce,
    api::ManagedGroup,
    fleet::managed_groups_of,
    names::{self, last_segment},
    replace::describe_error,
};
use crate::{console_text, etcd_volumes::Holders, json, locked, rest::Request};

/// An older error says nothing of why a group is short now.
const LAUNCH_ERRORS_MATTER_FOR: Duration = Duration::from_hours(1);

pub(super) const CAPABILITIES: Capabilities = {
    let mut capabilities = Capabilities::new("managed instance group", "the project");
    (capabilities.surge, capabilities.reuses_names) = (Surge::GrowThenShrink, true);
    capabilities
};

#[async_trait(?Send)]
impl Provider for Gce {
    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    async fn fleet(&self, reading: Reading<'_>) -> Result<Fleet, Fault> {
        self.read_fleet(reading).await
    }

    /// A disk names its holder without the number. So the instances are read first: a disk of the old one
    /// is then never taken for its namesake's.
    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        let vms = self.vms_by_id(&self.managed_groups().await?).await?;
        let mut holders = Holders::default();
        for disk in self.disks().await? {
            let labels = disk["labels"].as_object().into_iter().flatten();
            for etcd in labels.filter_map(|(key, _)| key.strip_prefix("k8s-io-etcd-")) {
                let users: Vec<_> =
                    json::items(&disk["users"]).filter_map(json::text).map(last_segment).collect();
                let attached = vms.values().filter(|vm| users.contains(&vm.name.as_str()));
                holders.add(etcd, attached.map(|vm| names::instance_id(&vm.name, &vm.id)));
            }
        }
        Ok(holders.of_all())
    }

    async fn user_data(&self, group: &Group) -> Result<Option<String>, Fault> {
        let Some(managed) = managed_groups_of(group).first() else { return Ok(None) };
        Ok(self.template(managed).await?.user_data.clone())
    }

    async fn competing_updates(&self, work: &[GroupWork<'_>], _: Depth) -> Findings {
        let mut findings = Findings::default();
        for GroupWork { group, .. } in work {
            for managed in managed_groups_of(group).iter().filter(|managed| managed.is_updating_itself()) {
                let message = format!(
                    "GCE is updating {} by itself; wait, or run `gcloud compute instance-groups managed rolling-action stop-proactive-update`",
                    managed.name
                );
                findings.obstacles.push(Obstacle::new(ObstacleKind::CompetingUpdate, group.name(), message));
            }
        }
        findings
    }

    async fn check_may_remove(&self, id: &InstanceId) -> Result<(), Fault> {
        self.probe_right_to_replace(id).await
    }

    async fn prepare_removal<'a>(&'a self, removal: Removal<'a>) -> Result<PendingRemoval<'a>, Fault> {
        self.prepare_to_remove(removal).await
    }

    fn surges(&self) -> Option<&dyn Surges> {
        Some(self)
    }

    fn diagnostics(&self) -> Option<&dyn Diagnostics> {
        Some(self)
    }
}

#[async_trait(?Send)]
impl Surges for Gce {
    async fn start(&self, _: &Group, id: &InstanceId) -> Result<(), Fault> {
        self.grow(id).await
    }
}

#[async_trait(?Send)]
impl Diagnostics for Gce {
    async fn launch_error(&self, group: &Group) -> Result<Option<String>, Fault> {
        for managed in managed_groups_of(group) {
            if let Some(error) = self.launch_error_in(managed).await? {
                return Ok(Some(error));
            }
        }
        Ok(None)
    }

    async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault> {
        Ok(console_text::tail(&self.serial_port(id).await?))
    }

    async fn console(&self, id: &InstanceId) -> Result<String, Fault> {
        Ok(console_text::printable(&self.serial_port(id).await?))
    }
}

impl Gce {
    /// A member has its error only between two attempts, so the group's log is asked as well.
    async fn launch_error_in(&self, group: &ManagedGroup) -> Result<Option<String>, Fault> {
        let members = self.members(group).await?;
        let launching: Vec<_> = members.iter().filter(|it| it.current_action.contains("CREATING")).collect();
        let mut attempts =
            launching.iter().flat_map(|member| json::items(&member.last_attempt["errors"]["errors"]));
        match attempts.next() {
            Some(error) => return Ok(Some(describe_error(error))),
            None if launching.is_empty() => return Ok(None),
            None => {}
        }
        let step = format!("list the errors of {} (compute.instanceGroupManagers.get)", group.name);
        let logged: Vec<Value> =
            self.list(Request::get(step, self.group_path(group, "listErrors")), "items").await?;
        let dated =
            logged.iter().filter_map(|entry| Some((json::text(&entry["timestamp"])?.parse().ok()?, entry)));
        let recent =
            dated.filter(|(at, _)| duration::since(*at, Timestamp::now()) < LAUNCH_ERRORS_MATTER_FOR);
        Ok(recent.max_by_key(|(at, _)| *at).map(|(_, entry)| describe_error(&entry["error"])))
    }

    /// The output of the instance that has the name in `id`. GCE keeps its last megabyte.
    pub(super) async fn serial_port(&self, id: &InstanceId) -> Result<String, Fault> {
        let name = names::name_in(id);
        let step = format!("read the console of {name} (compute.instances.getSerialPortOutput)");
        let Some(zone) = locked(&self.cache).placements.get(name).map(|it| it.zone.clone()) else {
            return Err(Fault::new(FaultKind::NotFound, step, "no reading has listed it"));
        };
        let request = Request::get(step, format!("{}/serialPort", self.instance_path(&zone, name)));
        Ok(json::scalar(&self.api.read_json::<Value>(&request).await?["contents"]).unwrap_or_default())
    }
}
