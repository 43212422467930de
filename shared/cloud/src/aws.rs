//! The clients for one cluster. What they are asked is in the modules named for the things asked about.

use std::sync::{Arc, Mutex, OnceLock};

use aws_config::SdkConfig;
use kops_model::{Fault, spec::Specs, variable};

use crate::{Session, ec2::Ec2, fleet::Memory, owned::Owned};

/// The tag whose value is the name of the cluster that a resource belongs to.
pub(crate) const CLUSTER_TAG: &str = "KubernetesCluster";
/// The tag whose value is the name of an instance group.
pub(crate) const GROUP_TAG: &str = "kops.k8s.io/instancegroup";

/// One cluster's resources on AWS. Clones share clients and caches.
#[derive(Debug, Clone)]
pub struct Aws(pub(crate) Arc<Clients>);

#[derive(Debug)]
pub(crate) struct Clients {
    pub(crate) cluster: String,
    pub(crate) owned: Owned,
    pub(crate) session: Session,
    pub(crate) ec2: Ec2,
    pub(crate) scaling: aws_sdk_autoscaling::Client,
    pub(crate) memory: Mutex<Memory>,
    config: SdkConfig,
    elb: OnceLock<aws_sdk_elasticloadbalancing::Client>,
    elbv2: OnceLock<aws_sdk_elasticloadbalancingv2::Client>,
}

impl Aws {
    /// Clients for `cluster` in `region`, which act as `KOPS_AWS_ROLE_ARN` if that is set. Makes no call.
    pub async fn new(session: &Session, cluster: &str, region: &str) -> Result<Self, Fault> {
        Self::open(session, cluster, region, Owned::by_name(cluster)).await
    }

    /// Like [`Aws::new`]. The specs say which scaling groups are the cluster's, so that no other one with
    /// its tag can fail a reading.
    pub async fn for_specs(session: &Session, specs: &Specs, region: &str) -> Result<Self, Fault> {
        Self::open(session, &specs.cluster.name, region, Owned::by_specs(specs)).await
    }

    async fn open(session: &Session, cluster: &str, region: &str, owned: Owned) -> Result<Self, Fault> {
        let session = match variable::text("KOPS_AWS_ROLE_ARN") {
            Some(arn) => session.assuming(&arn, region).await,
            None => session.clone(),
        };
        let config = session.config(region);
        Ok(Self(Arc::new(Clients {
            cluster: cluster.to_owned(),
            ec2: Ec2::new(&session, region)?,
            scaling: aws_sdk_autoscaling::Client::new(&config),
            memory: Mutex::default(),
            elb: OnceLock::new(),
            elbv2: OnceLock::new(),
            owned,
            session,
            config,
        })))
    }

    pub(crate) fn elb(&self) -> &aws_sdk_elasticloadbalancing::Client {
        self.0.elb.get_or_init(|| aws_sdk_elasticloadbalancing::Client::new(&self.0.config))
    }

    pub(crate) fn elbv2(&self) -> &aws_sdk_elasticloadbalancingv2::Client {
        self.0.elbv2.get_or_init(|| aws_sdk_elasticloadbalancingv2::Client::new(&self.0.config))
    }
}
