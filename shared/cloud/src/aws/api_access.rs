//! How a client reaches the Kubernetes API of a cluster on AWS.

use kops_model::{Fault, spec::Cluster};

use super::Clients;
use crate::{ApiAccess, ApiTls};

/// The port on which a network load balancer with a certificate of its own passes TLS through.
const PASSTHROUGH_PORT: u16 = 8443;

/// The class of the API's load balancer.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Classic,
    Network,
}

fn class(cluster: &Cluster) -> Option<Class> {
    match cluster.spec.api.load_balancer.as_ref()?.class.as_deref()? {
        "Classic" => Some(Class::Classic),
        "Network" => Some(Class::Network),
        _ => None,
    }
}

pub(crate) fn api_access(cluster: &Cluster) -> ApiAccess {
    let balancer = cluster.spec.api.load_balancer.as_ref();
    let certificate = balancer.and_then(|balancer| balancer.ssl_certificate.as_deref()).unwrap_or_default();
    let tls = match class(cluster) {
        _ if certificate.is_empty() => ApiTls::PassedThrough,
        Some(Class::Network) => ApiTls::PassedThroughOn(PASSTHROUGH_PORT),
        Some(Class::Classic) | None => ApiTls::Terminated,
    };
    ApiAccess { cloud_knows_host: class(cluster).is_some(), tls }
}

impl Clients {
    pub(crate) async fn api_host(&self, cluster: &Cluster) -> Result<Option<String>, Fault> {
        match class(cluster) {
            Some(class) => self.api_load_balancer(class == Class::Classic).await,
            None => Ok(None),
        }
    }
}
