//! How AWS behaves: what its states mean, what stops a replacement, and which call removes an instance.
//!
//! The calls themselves are behind [`Api`], so the roll's simulator runs this same code.

mod api;
mod fleet;
mod launches;
mod load_balancers;
mod names;
mod obstacles;
mod removal;
mod template_version;

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use kops_model::{
    Fault, GroupName, InstanceId,
    cloud::{Capabilities, Fleet, Surge},
    snapshot::Group,
    spec::Specs,
};

pub(crate) use self::obstacles::{instance_refresh, suspended_processes};
pub use self::{
    api::{Api, Ec2Instance, KarpenterTemplate, Launch, Listing, LoadBalancer, Member, ScalingGroup},
    fleet::{interpret, scaling_group_of},
    names::{DETACHED_TAG, region_of_cluster, region_of_zone, scaling_group_name},
    template_version::TemplateVersion,
};
use crate::{
    Depth, Diagnostics, Findings, GroupWork, LaunchComparison, LaunchQuery, LoadBalancers, PendingRemoval,
    Provider, Reading, Removal, Surges, UserDataSource,
};

/// How AWS replaces machines.
pub const CAPABILITIES: Capabilities = {
    let mut capabilities = Capabilities::new("Auto Scaling group", "the AWS account");
    capabilities.surge = Surge::Detach;
    capabilities.default_max_surge = 1;
    capabilities
};

/// One cluster on AWS.
pub struct AwsProvider<A> {
    api: A,
    specs: Arc<Specs>,
}

impl<A: Api> AwsProvider<A> {
    /// The provider for the cluster of `specs`, which makes its calls through `api`.
    pub fn new(api: A, specs: Arc<Specs>) -> Self {
        Self { api, specs }
    }
}

#[async_trait(?Send)]
impl<A: Api> Provider for AwsProvider<A> {
    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    async fn fleet(&self, reading: Reading<'_>) -> Result<Fleet, Fault> {
        fleet::read(&self.api, &self.specs, reading, None).await
    }

    async fn poll_groups(&self, reading: Reading<'_>, awaited: &BTreeSet<GroupName>) -> Result<Fleet, Fault> {
        fleet::read(&self.api, &self.specs, reading, Some(awaited)).await
    }

    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        self.api.etcd_volume_holders().await
    }

    async fn user_data(&self, group: &Group) -> Result<Option<String>, Fault> {
        match scaling_group_of(group).and_then(|scaling| scaling.launch.as_ref()) {
            Some(launch) => self.api.user_data(launch).await.map(Some),
            None => Ok(None),
        }
    }

    fn user_data_source(&self) -> UserDataSource {
        UserDataSource {
            noun: "launch template",
            remedy_if_denied: "allow ec2:DescribeLaunchTemplateVersions",
        }
    }

    async fn competing_updates(&self, work: &[GroupWork<'_>], depth: Depth) -> Findings {
        obstacles::find_instance_refreshes(&self.api, work, depth).await
    }

    async fn obstacles(&self, work: &[GroupWork<'_>], depth: Depth) -> Findings {
        obstacles::find(&self.api, work, depth).await
    }

    async fn compare_launches(&self, groups: &[LaunchQuery<'_>], depth: Depth) -> LaunchComparison {
        launches::compare(&self.api, groups, depth).await
    }

    async fn check_may_remove(&self, id: &InstanceId) -> Result<(), Fault> {
        self.api.dry_run_terminate(id).await
    }

    async fn prepare_removal<'a>(&'a self, removal: Removal<'a>) -> Result<PendingRemoval<'a>, Fault> {
        removal::prepare(&self.api, removal).await
    }

    fn surges(&self) -> Option<&dyn Surges> {
        Some(self)
    }

    fn load_balancers(&self) -> Option<&dyn LoadBalancers> {
        Some(self)
    }

    fn diagnostics(&self) -> Option<&dyn Diagnostics> {
        Some(self)
    }
}

/// The same tag and the same calls as kOps, so that either tool can finish what the other began.
#[async_trait(?Send)]
impl<A: Api> Surges for AwsProvider<A> {
    async fn start(&self, group: &Group, id: &InstanceId) -> Result<(), Fault> {
        self.api.detach(&group.pool_name, id).await
    }

    async fn check_may_mark(&self, id: &InstanceId) -> Result<(), Fault> {
        self.api.dry_run_tag(id).await
    }

    async fn mark(&self, group: &Group, id: &InstanceId) -> Result<(), Fault> {
        self.api.tag_detached(id, &group.pool_name).await
    }

    async fn unmark(&self, id: &InstanceId) -> Result<(), Fault> {
        self.api.untag_detached(id).await
    }
}

#[async_trait(?Send)]
impl<A: Api> Diagnostics for AwsProvider<A> {
    async fn launch_error(&self, group: &Group) -> Result<Option<String>, Fault> {
        self.api.launch_error(&group.pool_name).await
    }

    async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault> {
        self.api.console_tail(id).await
    }

    async fn console(&self, id: &InstanceId) -> Result<String, Fault> {
        self.api.console(id).await
    }
}
