//! Finds the cluster's managed instance groups, and reads what is in them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use kops_model::{
    Fault, FaultKind, GroupName,
    cloud::{Fleet, FleetGroup, Pool},
    snapshot::Group,
};
use kops_provider::Reading;
use serde_json::Value;

use super::{
    Gce,
    api::{ManagedGroup, Member, Vm},
    machines::{Contents, Placement},
    names,
    provider::CAPABILITIES,
};
use crate::{MAX_CONCURRENT_CALLS, json, locked, rest::Request, server_groups::min_size};

/// What we need of an instance template.
#[derive(Debug)]
pub(super) struct Template {
    /// Only this says exactly whose it is. Names and labels have lost the dots.
    cluster: Option<String>,
    pub(super) user_data: Option<String>,
}

/// The value of a key in the metadata of an instance or a template.
pub(super) fn metadata<'a>(owner: &'a Value, key: &str) -> Option<&'a str> {
    json::items(&owner["metadata"]["items"])
        .find(|item| item["key"] == key)
        .and_then(|item| item["value"].as_str())
}

/// The managed instance groups of a group in a reading.
pub(super) fn managed_groups_of(group: &Group) -> &[ManagedGroup] {
    let data =
        group.pool.as_ref().and_then(|pool| pool.provider_data.as_ref()?.downcast_ref::<Vec<ManagedGroup>>());
    data.map_or(&[], Vec::as_slice)
}

impl Gce {
    pub(super) async fn read_fleet(&self, reading: Reading<'_>) -> Result<Fleet, Fault> {
        let managed = self.managed_groups().await?;
        let vms = self.vms_by_id(&managed).await?;
        let reads = managed.iter().map(|(name, group)| {
            let may_reuse = matches!(reading, Reading::Poll { watched, .. } if !watched.contains(name));
            self.contents(group, &vms, may_reuse)
        });
        let contents: Vec<_> = stream::iter(reads).buffered(MAX_CONCURRENT_CALLS).try_collect().await?;
        let groups = self.specs.groups.iter().map(|spec| {
            let pool_name = names::managed_group(self.cluster(), &spec.name, "<zone>");
            let (mut group, mut pool, mut parts) =
                (FleetGroup::new(spec.clone(), pool_name), Pool::default(), Vec::new());
            for ((_, part), contents) in
                managed.iter().zip(&contents).filter(|((name, _), _)| *name == spec.name)
            {
                pool.desired += contents.desired(part);
                group.machines.extend(contents.machines(&self.project, part));
                parts.push(part.clone());
            }
            if !parts.is_empty() {
                group.pool_name = Vec::from_iter(parts.iter().map(|part| part.name.as_str())).join(", ");
                pool.min = min_size(spec);
                pool.max = spec.spec.max_size.map_or(pool.min, |size| size as usize);
                pool.provider_data = Some(Arc::new(parts));
                group.pool = Some(pool);
            }
            group
        });
        Ok(Fleet::new(CAPABILITIES, groups.collect()))
    }

    /// The cluster's managed instance groups, each with its instance group.
    pub(super) async fn managed_groups(&self) -> Result<Vec<(GroupName, ManagedGroup)>, Fault> {
        let all: Vec<ManagedGroup> = self.list_in_region("instanceGroupManagers", |request| request).await?;
        let mut own = Vec::new();
        for managed in all {
            let mut groups = self.specs.groups.iter().map(|spec| &spec.name);
            let group = groups
                .find(|group| names::managed_group(self.cluster(), group, managed.zone()) == managed.name);
            if let Some(group) = group
                && self.template(&managed).await?.cluster.as_deref() == Some(self.cluster())
            {
                own.push((group.clone(), managed));
            }
        }
        Ok(own)
    }

    /// The template of the next instance of `group`.
    pub(super) async fn template(&self, group: &ManagedGroup) -> Result<Arc<Template>, Fault> {
        let cached = || locked(&self.cache).templates.get(group.template()).cloned();
        if let Some(template) = cached() {
            return Ok(template);
        }
        let request = self.list_templates().query("fields", "items(name,properties/metadata),nextPageToken");
        for template in self.list::<Value>(request.clone(), "items").await? {
            let value = |key| metadata(&template["properties"], key).map(str::to_owned);
            let cluster = value("cluster-name").map(|name| name.trim().to_owned());
            let parsed =
                Template { cluster, user_data: value("user-data").or_else(|| value("startup-script")) };
            locked(&self.cache)
                .templates
                .extend(json::scalar(&template["name"]).map(|name| (name, parsed.into())));
        }
        cached().ok_or_else(|| {
            let cause = format!("{} uses the template {}, which is not listed", group.name, group.template());
            request.fault(FaultKind::Transient, cause)
        })
    }

    pub(super) fn list_templates(&self) -> Request {
        let step =
            format!("list the instance templates of {} (compute.instanceTemplates.list)", self.cluster());
        Request::get(step, self.path("global/instanceTemplates"))
    }

    pub(super) async fn vms_by_id(
        &self,
        managed: &[(GroupName, ManagedGroup)],
    ) -> Result<BTreeMap<String, Vm>, Fault> {
        let zones: BTreeSet<_> = managed.iter().map(|(_, group)| group.zone()).collect();
        let lists = try_join_all(zones.into_iter().map(|zone| self.vms(zone))).await?;
        Ok(lists.into_iter().flatten().map(|vm| (vm.id.clone(), vm)).collect())
    }

    async fn contents(
        &self,
        group: &ManagedGroup,
        vms: &BTreeMap<String, Vm>,
        may_reuse: bool,
    ) -> Result<Contents, Fault> {
        let listed = |member: &Member| vms.get(member.id.as_ref()?).cloned();
        let is_unchanged = |members: &&Vec<Member>| {
            members.len() == group.target_size
                && members.iter().all(|it| it.current_action == "NONE" && listed(it).is_some())
        };
        let cached = locked(&self.cache).members.get(&group.name).filter(is_unchanged).cloned();
        let members = match cached {
            Some(members) if may_reuse && group.is_stable() => members,
            _ => self.members(group).await?,
        };
        let mut contents = Contents::default();
        for member in &members {
            // The list is older than the members, and lacks an instance whose label was removed.
            let vm = match listed(member) {
                None if member.id.is_some() => self.vm(group.zone(), member.name()).await?,
                vm => vm,
            };
            contents.0.push((member.clone(), vm.filter(|vm| Some(&vm.id) == member.id.as_ref())));
        }
        let mut cache = locked(&self.cache);
        let placement = Placement { zone: group.zone().into(), group: Some(group.clone()) };
        cache.placements.extend(members.iter().map(|member| (member.name().into(), placement.clone())));
        cache.members.insert(group.name.clone(), members);
        Ok(contents)
    }
}
