//! AWS: the clients for one cluster. Each module adds the calls about one kind of resource.

mod api_access;
mod balancer_lookup;
mod balancers;
mod cache;
pub(crate) mod client;
mod connect;
mod fleet;
mod hosts;
mod instance_list;
mod instances;
mod inventory;
mod karpenter;
mod own_groups;
mod provider;
mod scaling_groups;
mod template_versions;
mod templates;
#[cfg(test)]
pub(crate) mod tests;
mod user_data;
mod weights;

use std::sync::{Arc, Mutex, OnceLock};

use aws_config::SdkConfig;
use kops_model::{Fault, spec::Specs, variable};

pub(crate) use self::api_access::api_access;
use self::{
    cache::Cache,
    client::{
        Session,
        ec2::{Ec2, Query},
    },
    own_groups::OwnGroups,
};
use crate::MAX_CONCURRENT_CALLS;

/// The tag whose value is the name of the cluster that a resource belongs to.
const CLUSTER_TAG: &str = "KubernetesCluster";
/// The tag whose value is the name of an instance group.
const GROUP_TAG: &str = "kops.k8s.io/instancegroup";

/// One cluster's resources on AWS. Clones share clients and caches.
#[derive(Debug, Clone)]
pub struct Aws(pub(crate) Arc<Clients>);

/// The clients for one cluster, and what they have cached.
#[derive(Debug)]
pub(crate) struct Clients {
    cluster: String,
    own_groups: OwnGroups,
    session: Session,
    ec2: Ec2,
    scaling: aws_sdk_autoscaling::Client,
    cache: Mutex<Cache>,
    config: SdkConfig,
    elb: OnceLock<aws_sdk_elasticloadbalancing::Client>,
    elbv2: OnceLock<aws_sdk_elasticloadbalancingv2::Client>,
}

impl Aws {
    /// Clients for `cluster` in `region`, which act as `KOPS_AWS_ROLE_ARN` if that is set. Makes no call.
    pub(crate) async fn for_name(session: &Session, cluster: &str, region: &str) -> Result<Self, Fault> {
        Self::open(session, cluster, region, OwnGroups::by_name(cluster)).await
    }

    /// Like [`Aws::for_name`]. The specs say which scaling groups are the cluster's, so that an unrelated group
    /// with its tag cannot fail a read.
    async fn for_specs(session: &Session, specs: &Specs, region: &str) -> Result<Self, Fault> {
        Self::open(session, &specs.cluster.name, region, OwnGroups::by_specs(specs)).await
    }

    async fn open(
        session: &Session,
        cluster: &str,
        region: &str,
        own_groups: OwnGroups,
    ) -> Result<Self, Fault> {
        let session = match variable::text("KOPS_AWS_ROLE_ARN") {
            Some(arn) => session.assume_role(&arn, region).await,
            None => session.clone(),
        };
        let config = session.config(region);
        Ok(Self(Arc::new(Clients {
            cluster: cluster.to_owned(),
            ec2: Ec2::new(&session, region)?,
            scaling: aws_sdk_autoscaling::Client::new(&config),
            cache: Mutex::default(),
            elb: OnceLock::new(),
            elbv2: OnceLock::new(),
            own_groups,
            session,
            config,
        })))
    }
}

impl Clients {
    /// A query for only those resources that have the cluster's tag.
    fn cluster_query(&self, action: &'static str) -> Query {
        Query::new(action).filter(&format!("tag:{CLUSTER_TAG}"), &[&self.cluster])
    }

    fn elb(&self) -> &aws_sdk_elasticloadbalancing::Client {
        self.elb.get_or_init(|| aws_sdk_elasticloadbalancing::Client::new(&self.config))
    }

    fn elbv2(&self) -> &aws_sdk_elasticloadbalancingv2::Client {
        self.elbv2.get_or_init(|| aws_sdk_elasticloadbalancingv2::Client::new(&self.config))
    }
}
