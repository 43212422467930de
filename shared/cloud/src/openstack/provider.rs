//! OpenStack as a [`Provider`].

use std::collections::BTreeSet;

use kops_model::{
    Fault, InstanceId,
    cloud::{Capabilities, Fleet},
    snapshot::Group,
};
use kops_provider::{
    Depth, Diagnostics, Findings, GroupWork, LoadBalancers, PendingRemoval, Provider, Reading, Removal,
    async_trait,
};

use super::OpenStack;
use crate::{console_text, etcd_volumes::Holders, json, locked, server_groups::CAPABILITIES};

#[async_trait(?Send)]
impl Provider for OpenStack {
    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    async fn fleet(&self, reading: Reading<'_>) -> Result<Fleet, Fault> {
        let servers = self.servers().await?;
        let mut pools = self.pools_by_group(&servers, !matches!(reading, Reading::Fresh)).await;
        let mut fleet = self.groups.fleet(servers.iter().map(|it| (it.group(), self.machine(it))).collect());
        for group in &mut fleet.groups {
            if let (Some(pool), Some(balancers)) = (&mut group.pool, pools.remove(&group.spec.name)) {
                pool.balancers = balancers;
            }
        }
        Ok(fleet)
    }

    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        let mut holders = Holders::default();
        for volume in self.volumes().await? {
            let keys = volume["metadata"].as_object().into_iter().flatten();
            for etcd in keys.filter_map(|(key, _)| key.strip_prefix("k8s.io/etcd/")) {
                let servers =
                    json::items(&volume["attachments"]).filter_map(|it| json::text(&it["server_id"]));
                holders.add(etcd, servers.map(InstanceId::from));
            }
        }
        Ok(holders.of_all())
    }

    async fn obstacles(&self, work: &[GroupWork<'_>], _: Depth) -> Findings {
        self.groups.obstacles(work).await
    }

    async fn check_may_remove(&self, id: &InstanceId) -> Result<(), Fault> {
        self.groups.prove_refill(id).await
    }

    async fn prepare_removal<'a>(&'a self, removal: Removal<'a>) -> Result<PendingRemoval<'a>, Fault> {
        let id = &removal.instance.id;
        self.groups.require_proven_refill(id).await?;
        Ok(Box::pin(async move { self.delete(id).await.map(|()| None) }))
    }

    async fn refill(&self, group: &Group) -> Result<(), Fault> {
        self.groups.refill(group).await
    }

    fn load_balancers(&self) -> Option<&dyn LoadBalancers> {
        Some(self)
    }

    fn diagnostics(&self) -> Option<&dyn Diagnostics> {
        Some(self)
    }
}

#[async_trait(?Send)]
impl Diagnostics for OpenStack {
    async fn launch_error(&self, group: &Group) -> Result<Option<String>, Fault> {
        let servers = locked(&self.servers);
        let mut own = servers.iter().filter(|server| server.group() == *group.name());
        Ok(own.find_map(|server| Some(console_text::tail(server.launch_error()?).replace('\n', " "))))
    }

    async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault> {
        Ok(console_text::tail(&self.console_output(id).await?))
    }

    async fn console(&self, id: &InstanceId) -> Result<String, Fault> {
        Ok(console_text::printable(&self.console_output(id).await?))
    }
}
