//! The three sources of one cluster, each opened when it is first needed and at most once.
//!
//! An `async fn` is compiled again in each crate that awaits it. So the work of opening a source is in
//! functions that return a boxed future, which are compiled only here.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use futures::future::BoxFuture;
use kops_cloud::{Cloud, ConnectOptions, Inventory, Sessions};
use kops_kube::Client;
use kops_model::{
    Contact, Fault, FaultKind, Skipped,
    spec::{Cluster, Specs},
};
use kops_provider::{Provider, Refiller};
use kops_store::{SpecFiles, Store};
use tokio::sync::OnceCell;

use crate::{EtcdAccess, Located, certificates::CaExpiries};

/// A cluster's store, cloud and API. A failure to open one is remembered; to try again, make another.
pub struct Connection {
    pub(crate) located: Arc<Located>,
    sessions: Sessions,
    store: OnceCell<Result<Option<Store>, Fault>>,
    specs: OnceCell<Result<Arc<Specs>, Fault>>,
    /// Set once the specs have been read from a store.
    pub(crate) spec_files: OnceLock<SpecFiles>,
    cloud: OnceCell<Result<Cloud, Fault>>,
    provider: OnceCell<Result<Arc<dyn Provider + Send + Sync>, Fault>>,
    client: OnceCell<Result<Client, Fault>>,
    /// Set when the API's name resolves to kOps' placeholder.
    pub(crate) placeholder: OnceLock<IpAddr>,
    /// The latest client that was made, even if it then proved unusable.
    pub(crate) last_tried: Mutex<Option<Client>>,
    pub(crate) etcd_access: OnceCell<EtcdAccess>,
    pub(crate) ca_expiries: OnceCell<CaExpiries>,
    /// Whether validation may read the CAs in the store.
    pub(crate) reads_keys: bool,
    alternative: &'static str,
    refiller: Option<Arc<dyn Refiller>>,
}

/// The value in `cell`. Only the first caller awaits `open`.
async fn once<T>(
    cell: &OnceCell<Result<T, Fault>>,
    open: impl Future<Output = Result<T, Fault>>,
) -> Result<&T, Fault> {
    cell.get_or_init(|| open).await.as_ref().map_err(Fault::clone)
}

impl Connection {
    /// Prepares to reach a cluster. It makes no request.
    pub fn new(located: Arc<Located>) -> Self {
        let (sessions, store, specs, spec_files, cloud, provider, client, placeholder) = Default::default();
        let (last_tried, etcd_access, ca_expiries) = Default::default();
        let alternative = "`kubectl kops-validate --no-cloud` still works";
        Self {
            located,
            sessions,
            store,
            specs,
            spec_files,
            cloud,
            provider,
            client,
            placeholder,
            last_tried,
            etcd_access,
            ca_expiries,
            reads_keys: true,
            alternative,
            refiller: None,
        }
    }

    /// Sets the advice that the user gets if the cluster's cloud or store is not supported.
    pub fn with_alternative(self, alternative: &'static str) -> Self {
        Self { alternative, ..self }
    }

    /// Sets what creates machines where the cloud does not.
    pub fn with_refiller(self, refiller: Arc<dyn Refiller>) -> Self {
        Self { refiller: Some(refiller), ..self }
    }

    /// Keeps validation from reading the CAs in the store. It then skips their expiry, and does not ask etcd itself.
    pub fn without_keys(self) -> Self {
        Self { reads_keys: false, ..self }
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
        once(&self.specs, self.read_specs()).await.cloned()
    }

    fn read_specs(&self) -> BoxFuture<'_, Result<Arc<Specs>, Fault>> {
        Box::pin(async {
            let Some(store) = self.store().await? else { return Ok(self.bare_specs()) };
            let (specs, files) = store.specs_and_files(&self.located.name).await?;
            _ = self.spec_files.set(files);
            Ok(Arc::new(specs))
        })
    }

    pub(crate) fn bare_specs(&self) -> Arc<Specs> {
        Arc::new(Specs { cluster: Cluster::named(&self.located.name), groups: Vec::new() })
    }

    /// The checks that are skipped because there is no state store, if there is none.
    pub fn skipped_without_store(&self) -> Option<Skipped> {
        let reason = "there is none, so groups come from tags and labels; missing groups and the specs' settings are unknown";
        self.located.store.is_none().then(|| Skipped::new("state store", reason))
    }

    /// The cluster's cloud. Fails for one that has no provider.
    pub async fn cloud(&self) -> Result<&dyn Provider, Fault> {
        Ok(&**self.shared_cloud().await?)
    }

    pub(crate) async fn shared_cloud(&self) -> Result<&Arc<dyn Provider + Send + Sync>, Fault> {
        once(&self.provider, async { Ok(self.cloud_clients().await?.provider(self.specs().await?)) }).await
    }

    /// What a dump needs of the cluster's cloud. Fails if the cloud does not have that part.
    pub async fn inventory(&self) -> Result<&dyn Inventory, Fault> {
        self.cloud_clients().await?.inventory().ok_or_else(|| {
            let step = format!("list the cloud resources of {}", self.located.name);
            Fault::new(FaultKind::Rejected, step, "that is not supported on its cloud")
        })
    }

    /// The clients behind [`Connection::cloud`], for a question that only one cloud can answer.
    pub async fn cloud_clients(&self) -> Result<&Cloud, Fault> {
        once(&self.cloud, self.connect_to_cloud()).await
    }

    fn connect_to_cloud(&self) -> BoxFuture<'_, Result<Cloud, Fault>> {
        Box::pin(async {
            let specs = self.specs().await?;
            let provider_ids = Box::pin(async { self.provider_ids().await.unwrap_or_default() });
            let documents = || self.spec_files.get().map(SpecFiles::documents).unwrap_or_default();
            let options = ConnectOptions::new(&specs, &self.sessions, self.alternative, provider_ids);
            Cloud::connect(options.with_documents(&documents).with_refiller(self.refiller.clone())).await
        })
    }

    /// The provider ids of the Nodes, which tell a cloud where a cluster without a store is.
    async fn provider_ids(&self) -> Result<Vec<String>, Fault> {
        // With a store, finding the API may need the cloud, and each would wait for the other.
        if self.located.store.is_some() {
            return Ok(Vec::new());
        }
        let client = once(&self.client, self.with_probe_history(self.existing_credentials())).await?;
        Ok(client.nodes().await?.iter().map(|node| node.provider_id.to_string()).collect())
    }

    /// The Kubernetes API.
    pub async fn client(&self) -> Result<&Client, Fault> {
        once(&self.client, self.connect_to_api()).await
    }

    /// How the latest attempt to connect to the API ended, if one was made.
    pub(crate) fn contact(&self) -> Option<Contact> {
        self.last_tried.lock().unwrap_or_else(PoisonError::into_inner).as_ref()?.contact()
    }

    fn connect_to_api(&self) -> BoxFuture<'_, Result<Client, Fault>> {
        Box::pin(self.with_probe_history(self.choose_credentials()))
    }

    async fn with_probe_history(
        &self,
        client: impl Future<Output = Result<Client, Fault>>,
    ) -> Result<Client, Fault> {
        Ok(client.await?.with_probe_history(self.located.probes.clone()))
    }
}
