//! Chooses the cloud that a cluster runs on. This is the only file that lists the clouds.
//!
//! A function that boxes a cloud's calls is never inlined. Inlined into another crate, it would have that
//! crate compile the clients again.

use std::sync::Arc;

use futures::future::BoxFuture;
use kops_model::{
    Fault,
    spec::{Cluster, Specs},
};
use kops_provider::Provider;

use crate::{
    api_access::{ApiAccess, ApiTls},
    aws::{self, Aws},
    gce::Gce,
    hetzner::Hetzner,
    inventory::Inventory,
    openstack::OpenStack,
    options::ConnectOptions,
};

/// The clients for one cluster's cloud. Clones share them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Cloud {
    /// Amazon Web Services.
    Aws(Aws),
    /// Google Compute Engine.
    Gce(Arc<Gce>),
    /// Hetzner Cloud.
    Hetzner(Arc<Hetzner>),
    /// OpenStack.
    OpenStack(Arc<OpenStack>),
}

/// kOps' name for the cloud of a cluster whose spec names none, or that has no store.
const DEFAULT_CLOUD: &str = "aws";

type Connect = for<'a> fn(ConnectOptions<'a>) -> BoxFuture<'a, Result<Cloud, Fault>>;

/// How to connect to the cloud that kOps calls `name`, if it is supported.
#[inline(never)]
fn connector(name: &str) -> Option<Connect> {
    match name {
        "aws" => Some(|options| Box::pin(async { Aws::connect(options).await.map(Cloud::Aws) })),
        "gce" => Some(|options| Box::pin(async move { Ok(Cloud::Gce(Gce::connect(&options)?.into())) })),
        "hetzner" => {
            Some(|options| Box::pin(async move { Ok(Cloud::Hetzner(Hetzner::connect(&options)?.into())) }))
        }
        "openstack" => Some(|options| {
            Box::pin(async move { Ok(Cloud::OpenStack(OpenStack::connect(&options)?.into())) })
        }),
        _ => None,
    }
}

impl Cloud {
    /// Whether the cloud that kOps calls `name` has a provider.
    pub fn supports(name: &str) -> bool {
        connector(name).is_some()
    }

    /// What the spec says about the way to the cluster's API. It needs no connection.
    pub fn api_access(cluster: &Cluster) -> ApiAccess {
        match cluster.cloud().unwrap_or(DEFAULT_CLOUD) {
            "aws" => aws::api_access(cluster),
            other => ApiAccess {
                cloud_knows_host: Self::supports(other) && cluster.spec.api.load_balancer.is_some(),
                tls: ApiTls::PassedThrough,
            },
        }
    }

    /// Makes clients for the cluster's cloud. Fails if that is not supported, or its settings cannot be used.
    pub async fn connect(options: ConnectOptions<'_>) -> Result<Self, Fault> {
        let name = options.specs.cluster.cloud().unwrap_or(DEFAULT_CLOUD);
        match connector(name) {
            Some(connect) => connect(options).await,
            None => Err(options.rejected_with_alternative(&format!(
                "it runs on {name}, and only AWS, GCE, Hetzner and OpenStack are supported"
            ))),
        }
    }

    /// The provider for the cluster of `specs`.
    pub fn provider(&self, specs: Arc<Specs>) -> Arc<dyn Provider + Send + Sync> {
        match self {
            Self::Aws(aws) => aws.provider(specs),
            Self::Gce(gce) => gce.clone(),
            Self::Hetzner(hetzner) => hetzner.clone(),
            Self::OpenStack(openstack) => openstack.clone(),
        }
    }

    /// The host name or address of the load balancer in front of the cluster's API, if it has one.
    #[inline(never)]
    pub fn api_host<'a>(&'a self, cluster: &'a Cluster) -> BoxFuture<'a, Result<Option<String>, Fault>> {
        match self {
            Self::Aws(aws) => Box::pin(aws.0.api_host(cluster)),
            Self::Gce(gce) => Box::pin(gce.api_host()),
            Self::Hetzner(hetzner) => Box::pin(hetzner.api_host()),
            Self::OpenStack(openstack) => Box::pin(openstack.api_host()),
        }
    }

    /// What a dump needs of this cloud, if it has that part.
    // This is not a part of the provider, because every plugin links all that its provider can do.
    pub fn inventory(&self) -> Option<&dyn Inventory> {
        match self {
            Self::Aws(aws) => Some(&*aws.0),
            Self::Gce(gce) => Some(&**gce),
            Self::Hetzner(hetzner) => Some(&**hetzner),
            Self::OpenStack(openstack) => Some(&**openstack),
        }
    }
}
