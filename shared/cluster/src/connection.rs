//! The three sources of one cluster, each opened when it is first needed and at most once.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use kops_cloud::{Aws, Session, Sessions};
use kops_kube::Client;
use kops_model::{
    Fault, FaultKind, Skipped,
    spec::{Cluster, Specs, region_of_zone},
};
use kops_store::Store;
use tokio::sync::OnceCell;

use crate::Located;

/// A cluster's store, cloud and API. A failure to open one is remembered; to try again, make another.
pub struct Connection {
    pub(crate) located: Arc<Located>,
    sessions: Sessions,
    store: OnceCell<Result<Option<Store>, Fault>>,
    specs: OnceCell<Result<Arc<Specs>, Fault>>,
    aws: OnceCell<Result<Aws, Fault>>,
    client: OnceCell<Result<Client, Fault>>,
    /// Set when the API's name resolves to kOps' placeholder.
    pub(crate) placeholder: OnceLock<IpAddr>,
    alternative: &'static str,
}

async fn once<T>(
    cell: &OnceCell<Result<T, Fault>>,
    open: impl Future<Output = Result<T, Fault>>,
) -> Result<&T, Fault> {
    cell.get_or_init(|| open).await.as_ref().map_err(Fault::clone)
}

impl Connection {
    /// Prepares to reach a cluster. It makes no request.
    pub fn new(located: Arc<Located>) -> Self {
        let (sessions, store, specs, aws, client, placeholder) = Default::default();
        let alternative = "`kubectl kops-validate --no-cloud` still works";
        Self { located, sessions, store, specs, aws, client, placeholder, alternative }
    }

    /// Sets what the user is told still works, should the cluster have a cloud or store that we lack.
    pub fn with_alternative(self, alternative: &'static str) -> Self {
        Self { alternative, ..self }
    }

    /// The state store, if there is one.
    pub async fn store(&self) -> Result<Option<&Store>, Fault> {
        let open = async {
            let Some(url) = &self.located.store else { return Ok(None) };
            tracing::info!("State store: {url}");
            match Store::new(url, &self.sessions) {
                Err(fault) if !Store::supports(url) => {
                    Err(Fault { cause: format!("{}; {}", fault.cause, self.alternative), ..fault })
                }
                opened => opened.map(Some),
            }
        };
        once(&self.store, open).await.map(Option::as_ref)
    }

    /// The stored specs. Without a store, only the cluster's name.
    pub async fn specs(&self) -> Result<Arc<Specs>, Fault> {
        let read = async {
            match self.store().await? {
                Some(store) => store.specs(&self.located.name).await.map(Arc::new),
                None => Ok(self.bare_specs()),
            }
        };
        once(&self.specs, Box::pin(read)).await.cloned()
    }

    pub(crate) fn bare_specs(&self) -> Arc<Specs> {
        Arc::new(Specs { cluster: Cluster::named(&self.located.name), groups: Vec::new() })
    }

    /// What goes unchecked for want of a state store.
    pub fn skipped_without_store(&self) -> Option<Skipped> {
        let reason = "there is none, so groups come from tags and labels; missing groups and the specs' settings are unknown";
        self.located.store.is_none().then(|| Skipped::new("state store", reason))
    }

    /// The cluster's cloud. Fails for one that is not AWS.
    pub async fn aws(&self) -> Result<&Aws, Fault> {
        let open = async {
            let specs = self.specs().await?;
            let refuse = |cause| {
                Fault::new(FaultKind::Rejected, format!("reach the cloud of {}", self.located.name), cause)
            };
            if let Some(cloud) = specs.cluster.cloud().filter(|cloud| *cloud != "aws") {
                return Err(refuse(format!(
                    "it runs on {cloud}, and only AWS is supported; {}",
                    self.alternative
                )));
            }
            let session = &Session::shared(&self.sessions).await?;
            let stored = specs.cluster.region().map_err(|error| refuse(error.to_string()))?;
            let region = match stored.or(session.region().map(str::to_owned)) {
                Some(region) => Some(region),
                // With a store the API may be reached by way of the cloud, which would be a circle.
                None if self.located.store.is_none() => self.region_of_nodes().await,
                None => None,
            };
            let region = region.ok_or_else(|| {
                refuse(format!("its AWS region is unknown, so set AWS_REGION; {}", self.alternative))
            })?;
            tracing::info!("AWS region: {region}");
            Aws::for_specs(session, &specs, &region).await
        };
        once(&self.aws, Box::pin(open)).await
    }

    async fn region_of_nodes(&self) -> Option<String> {
        let open = self.remembering_probes(self.existing_credentials());
        let client = once(&self.client, Box::pin(open)).await.ok()?;
        let nodes = client.nodes().await.ok()?;
        nodes.iter().find_map(|node| {
            Some(region_of_zone(node.provider_id.strip_prefix("aws:///")?.split('/').next()?))
        })
    }

    /// The Kubernetes API.
    pub async fn client(&self) -> Result<&Client, Fault> {
        once(&self.client, Box::pin(self.remembering_probes(self.choose_credentials()))).await
    }

    async fn remembering_probes(
        &self,
        client: impl Future<Output = Result<Client, Fault>>,
    ) -> Result<Client, Fault> {
        Ok(client.await?.with_probe_history(self.located.probes.clone()))
    }
}
