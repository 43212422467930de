//! The released entry points, which take a [`World`].

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use kops_etcd::{restore::QueuedRestore, stored::Stored};
use kops_model::{Fault, InstanceId, cloud::Backend, spec::Specs};
use kops_provider::{
    Depth, async_trait,
    aws::{Api, AwsProvider, Launch, Listing, LoadBalancer},
};
use tokio::time::Instant;

use super::world::{Cloud, World};
use crate::{
    clients::{Clients, StateStore, not_offered},
    event::Summary,
    frontend::Frontend,
    plan::{Plan, UnknownName},
    policy::Policy,
    preflight::{PlanError, make_plan, verify_rights},
    run::run_plan,
};

/// Why no plan could be made.
#[derive(Debug, thiserror::Error)]
#[deprecated(note = "use `PlanError`")]
pub enum SurveyError {
    /// The cloud could not be read.
    #[error(transparent)]
    Cloud(Fault),
    /// Kubernetes could not be read.
    #[error("{}", PlanError::Kubernetes(.0.clone()))]
    Kubernetes(Fault),
    /// The selection names something that does not exist.
    #[error(transparent)]
    Unknown(#[from] UnknownName),
    /// The cloud has nothing under this name.
    #[error("{}", PlanError::NoGroups { cluster: .0.clone(), cloud: kops_provider::aws::CAPABILITIES })]
    NoGroups(String),
    /// The API belongs to another cluster than the instances do.
    #[error("{}", PlanError::OtherCluster(.0.clone()))]
    OtherCluster(String),
    /// The API has no Node by which to tell which cluster it belongs to.
    #[error("{}", PlanError::NoNodes(.0.clone()))]
    NoNodes(String),
}

impl From<PlanError> for SurveyError {
    fn from(error: PlanError) -> Self {
        match error {
            PlanError::Cloud(fault) => Self::Cloud(fault),
            PlanError::Kubernetes(fault) => Self::Kubernetes(fault),
            PlanError::Unknown(name) => Self::Unknown(name),
            PlanError::NoGroups { cluster, .. } => Self::NoGroups(cluster),
            PlanError::OtherCluster(cluster) => Self::OtherCluster(cluster),
            PlanError::NoNodes(cluster) => Self::NoNodes(cluster),
        }
    }
}

/// Makes the plan for `policy`. `acting` says that it will be carried out, and so must be complete.
#[deprecated(note = "use `make_plan`")]
pub async fn survey(
    world: &impl World,
    specs: Arc<Specs>,
    policy: Policy,
    acting: bool,
    now: Timestamp,
) -> Result<Plan, SurveyError> {
    let (cloud, store) = (AwsProvider::new(Adapter(world), specs.clone()), Adapter(world));
    let depth = if acting { Depth::Complete } else { Depth::Preview };
    Ok(make_plan(Clients::new(&cloud, &store, world), specs, policy, depth, now).await?)
}

/// Checks the rights that the run needs, as far as that can be done without using them.
#[deprecated(note = "`run_plan` checks them itself")]
pub async fn check_rights(world: &impl World, plan: &Plan) -> Result<(), Fault> {
    let (cloud, store) = (AwsProvider::new(Adapter(world), plan.specs.clone()), Adapter(world));
    verify_rights(Clients::new(&cloud, &store, world), plan).await
}

/// Carries out `plan`, unless it has blockers. The summary is also emitted, as the last event.
#[deprecated(note = "use `run_plan`")]
pub async fn run(world: &impl World, operator: &impl Frontend, plan: &Plan) -> Summary {
    let (cloud, store) = (AwsProvider::new(Adapter(world), plan.specs.clone()), Adapter(world));
    run_plan(Clients::new(&cloud, &store, world), operator, plan, Instant::now()).await
}

/// Presents a released [`Cloud`] as the calls of the AWS provider, and as the state store.
struct Adapter<'a, C>(&'a C);

#[async_trait(?Send)]
impl<C: Cloud> StateStore for Adapter<'_, C> {
    async fn etcd(&self) -> Result<Option<Stored>, Fault> {
        self.0.stored_etcd().await
    }

    async fn queued_restores(&self) -> Result<Vec<QueuedRestore>, Fault> {
        self.0.queued_restores().await
    }
}

impl<C: Cloud> Api for Adapter<'_, C> {
    async fn list(&self) -> Result<Listing, Fault> {
        Ok(self.0.fleet().await?.into())
    }

    async fn list_again(&self, watched: Option<&BTreeSet<String>>) -> Result<Listing, Fault> {
        match watched {
            Some(watched) => Ok(self.0.fleet_watching(watched).await?.into()),
            None => self.list().await,
        }
    }

    async fn user_data(&self, _: &Launch) -> Result<String, Fault> {
        Err(not_offered("read the user data"))
    }

    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        self.0.etcd_volume_holders().await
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

    async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault> {
        self.0.is_protected_from_termination(id).await
    }

    async fn dry_run_terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.may_terminate(id).await
    }

    async fn dry_run_tag(&self, id: &InstanceId) -> Result<(), Fault> {
        self.0.may_tag(id).await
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
        self.0.terminate_in_pool(id).await
    }

    async fn targets(&self, balancer: &LoadBalancer) -> Result<Vec<Backend>, Fault> {
        self.0.targets(&balancer.clone().into()).await
    }

    async fn deregister(&self, balancer: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault> {
        self.0.deregister(&balancer.clone().into(), targets).await
    }

    async fn register(&self, balancer: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault> {
        self.0.register_targets(&balancer.clone().into(), targets).await
    }
}
