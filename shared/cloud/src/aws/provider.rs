//! Gives the AWS provider its calls.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kops_model::{Fault, GroupName, InstanceId, cloud::Backend, spec::Specs};
use kops_provider::{
    Provider,
    aws::{Api, AwsProvider, Launch, Listing, LoadBalancer, TemplateVersion},
};

use super::{Aws, Clients};

impl Aws {
    /// The provider for the cluster of `specs`.
    pub fn provider(&self, specs: Arc<Specs>) -> Arc<dyn Provider + Send + Sync> {
        Arc::new(AwsProvider::new(Calls(self.0.clone()), specs))
    }
}

/// A trait is implemented in one block, so this forwards to the modules that make the calls.
struct Calls(Arc<Clients>);

impl Api for Calls {
    async fn list(&self) -> Result<Listing, Fault> {
        self.0.list().await
    }

    async fn list_again(&self, watched: Option<&BTreeSet<String>>) -> Result<Listing, Fault> {
        self.0.list_again(watched).await
    }

    async fn list_awaited(
        &self,
        watched: &BTreeSet<String>,
        awaited: &BTreeSet<GroupName>,
    ) -> Result<Listing, Fault> {
        self.0.list_awaited(watched, awaited).await
    }

    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        self.0.etcd_volume_holders().await
    }

    async fn user_data(&self, launch: &Launch) -> Result<String, Fault> {
        self.0.user_data(launch).await
    }

    async fn template_versions(
        &self,
        id: &str,
        versions: &[&str],
    ) -> Result<Option<Vec<TemplateVersion>>, Fault> {
        self.0.read_template_versions(id, versions).await.map(Some)
    }

    async fn image_names(&self, ids: &[&str]) -> Result<BTreeMap<String, String>, Fault> {
        self.0.image_names(ids).await
    }

    async fn launch_error(&self, group: &str) -> Result<Option<String>, Fault> {
        self.0.launch_error(group).await
    }

    async fn active_refresh(&self, group: &str) -> Result<Option<String>, Fault> {
        self.0.active_refresh(group).await
    }

    async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault> {
        self.0.console_tail(id).await
    }

    async fn console(&self, id: &InstanceId) -> Result<String, Fault> {
        self.0.printable_console(id).await
    }

    async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault> {
        self.0.is_protected_from_termination(id).await
    }

    async fn dry_run_terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.dry_run_terminate(id).await
    }

    async fn dry_run_tag(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.dry_run_tag(id).await
    }

    async fn tag_detached(&self, id: &InstanceId, group: &str) -> Result<(), Fault> {
        self.0.tag_detached(id, group).await
    }

    async fn untag_detached(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.untag_detached(id).await
    }

    async fn detach(&self, group: &str, id: &InstanceId) -> Result<(), Fault> {
        self.0.detach(group, id).await
    }

    async fn terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.terminate(id).await
    }

    async fn terminate_in_group(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.terminate_in_group(id).await
    }

    async fn targets(&self, balancer: &LoadBalancer) -> Result<Vec<Backend>, Fault> {
        self.0.targets(balancer).await
    }

    async fn deregister(&self, balancer: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault> {
        self.0.deregister(balancer, targets).await
    }

    async fn register(&self, balancer: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault> {
        self.0.register(balancer, targets).await
    }
}
