//! OpenStack as a [`Provider`].

use std::collections::BTreeSet;

use kops_model::{
    Fault, FaultKind, InstanceId,
    cloud::{Capabilities, Fleet},
    snapshot::Group,
};
use kops_provider::{
    Depth, Diagnostics, Findings, GroupWork, LoadBalancers, Obstacle, ObstacleKind, PendingRemoval, Provider,
    Reading, Removal, async_trait,
};

use super::OpenStack;
use crate::{console_text, etcd_volumes::Holders, json, locked, server_groups::CAPABILITIES};

impl OpenStack {
    /// Goes by the last list of servers. `deleted_first` will be gone before the refill.
    fn why_a_refill_would_harm(&self, deleted_first: Option<&InstanceId>) -> Option<String> {
        let servers = locked(&self.servers);
        let id = servers.iter().find(|it| it.is_endangered() && Some(&it.id()) != deleted_first)?.id();
        Some(format!(
            "{id} is in ERROR and still runs, and kOps would delete it without a drain; replace it alone with \
             --instance, or run `openstack server set --state active {id}`"
        ))
    }
}

#[async_trait(?Send)]
impl Provider for OpenStack {
    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    async fn fleet(&self, reading: Reading<'_>) -> Result<Fleet, Fault> {
        let servers = self.servers().await?;
        let mut pools = self.pools_by_group(&servers, !matches!(reading, Reading::Fresh)).await;
        // One that never started is no machine. Its group is short, and the refill makes it again.
        let launched = servers.iter().filter(|server| server.launch_error().is_none());
        let mut fleet = self.groups.fleet(launched.map(|it| (it.group(), self.machine(it))).collect());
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
        let mut findings = self.groups.obstacles(work, async |spec| self.what_is_missing(spec).await).await;
        let selected = Vec::from_iter(work.iter().flat_map(|work| &work.selected));
        let spared = if let [only] = selected[..] { Some(&only.id) } else { None };
        if let (Some(message), false) = (self.why_a_refill_would_harm(spared), selected.is_empty()) {
            findings.obstacles.push(Obstacle::new(ObstacleKind::NoRefill, self.cluster(), message));
        }
        findings
    }

    async fn check_may_remove(&self, id: &InstanceId) -> Result<(), Fault> {
        self.groups.prove_refill(id).await
    }

    async fn prepare_removal<'a>(&'a self, removal: Removal<'a>) -> Result<PendingRemoval<'a>, Fault> {
        let id = &removal.instance.id;
        if let Some(cause) = self.why_a_refill_would_harm(Some(id)) {
            return Err(Fault::new(FaultKind::Rejected, format!("delete {id}"), cause));
        }
        self.groups.require_proven_refill(id).await?;
        Ok(Box::pin(async move { self.delete(id).await.map(|()| None) }))
    }

    async fn refill(&self, group: &Group) -> Result<(), Fault> {
        self.servers().await?;
        if let Some(cause) = self.why_a_refill_would_harm(None) {
            return Err(Fault::new(FaultKind::Rejected, format!("refill {}", group.name()), cause));
        }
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
