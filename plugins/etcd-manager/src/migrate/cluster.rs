//! The requests that a migration makes. A live cluster answers them, and so does the simulator.

use futures::future::{join_all, try_join_all};
use kops_model::{Fault, FaultKind, InstanceId, cloud::BackendState, snapshot::Group};
use kops_provider::UserDataSource;
use kops_store::UnreadableAcl;

use super::{roll::Leases, saved::ManifestRecord, side_effects::WritePermit};
use crate::{reading::Reading, sources::Sources};

/// `kops delete cluster` refuses if it finds unknown files anywhere except `backups/`.
const SAVED_FOLDER: &str = "backups/kops-plugins/etcd-manifests";

pub(super) trait Cluster: Leases {
    /// Logs in to the Kubernetes API.
    async fn connect(&self) -> Result<(), Fault>;
    /// Reads the store, the cloud and Kubernetes.
    async fn read(&self) -> Result<Reading, Fault>;
    /// The user data that the group's next instance gets, if the cloud has any for it.
    async fn user_data(&self, group: &Group) -> Result<Option<String>, Fault>;
    /// How messages describe where the user data comes from.
    async fn user_data_source(&self) -> Result<UserDataSource, Fault>;
    /// Whether `instance` is a backend of the group's load balancers, and unhealthy in each of them.
    async fn fails_health_checks(&self, group: &Group, instance: &InstanceId) -> Result<bool, Fault>;
    async fn read_manifest(&self, url: &str) -> Result<Option<Vec<u8>>, Fault>;
    /// The denial that would make a write to `url` lose its ACL, if there is one.
    async fn unreadable_acl(&self, url: &str) -> Result<Option<UnreadableAcl>, Fault>;
    /// Each saved manifest, or why it cannot be read, in the order of their file names.
    async fn read_saved(&self) -> Result<Vec<Result<ManifestRecord, Fault>>, Fault>;
    /// Stores `saved` with its manifest's encryption and ACL, since a manifest can hold credentials.
    async fn save(&self, saved: &ManifestRecord, permit: WritePermit) -> Result<(), Fault>;
    /// Replaces the manifest at `url` if it is `old`, and leaves it if it is `new`. Otherwise it fails
    /// with a conflict.
    async fn swap_manifest(&self, url: &str, old: &str, new: &str, permit: WritePermit) -> Result<(), Fault>;

    /// Puts the migrated manifest in place of the original.
    async fn write_migrated(&self, saved: &ManifestRecord, permit: WritePermit) -> Result<(), Fault> {
        self.swap_manifest(&saved.url, &saved.original, &saved.migrated, permit).await
    }

    /// Puts the original in place of the migrated manifest.
    async fn restore_original(&self, saved: &ManifestRecord, permit: WritePermit) -> Result<(), Fault> {
        self.swap_manifest(&saved.url, &saved.migrated, &saved.original, permit).await
    }
}

impl Cluster for Sources {
    async fn connect(&self) -> Result<(), Fault> {
        self.connection.client().await.map(drop)
    }

    async fn read(&self) -> Result<Reading, Fault> {
        Box::pin(Sources::read(self)).await
    }

    async fn user_data(&self, group: &Group) -> Result<Option<String>, Fault> {
        self.connection.cloud().await?.user_data(group).await
    }

    async fn user_data_source(&self) -> Result<UserDataSource, Fault> {
        Ok(self.connection.cloud().await?.user_data_source())
    }

    async fn fails_health_checks(&self, group: &Group, instance: &InstanceId) -> Result<bool, Fault> {
        let Some(balancers) = self.connection.cloud().await?.load_balancers() else { return Ok(false) };
        let backends = try_join_all(group.balancers().iter().map(|it| balancers.backends(it))).await?;
        let own: Vec<_> = backends.iter().flatten().filter(|backend| backend.id == *instance).collect();
        Ok(!own.is_empty() && own.iter().all(|backend| backend.state == BackendState::Unhealthy))
    }

    async fn read_manifest(&self, url: &str) -> Result<Option<Vec<u8>>, Fault> {
        self.store.read_url(url).await
    }

    async fn unreadable_acl(&self, url: &str) -> Result<Option<UnreadableAcl>, Fault> {
        self.store.unreadable_acl(url).await
    }

    async fn read_saved(&self) -> Result<Vec<Result<ManifestRecord, Fault>>, Fault> {
        let base = self.store.config_base(&self.specs.cluster)?;
        let names = base.list(SAVED_FOLDER).await?.into_iter().filter(|name| name.ends_with(".json"));
        let reads = names.map(async |name| {
            let path = format!("{SAVED_FOLDER}/{name}");
            let Some(bytes) = base.read(&path).await? else { return Ok(None) };
            let damaged =
                |cause| Fault::new(FaultKind::Rejected, format!("read {}/{path}", base.url()), cause);
            ManifestRecord::parse(&bytes).map(Some).map_err(damaged)
        });
        Ok(join_all(reads).await.into_iter().filter_map(Result::transpose).collect())
    }

    async fn save(&self, saved: &ManifestRecord, _: WritePermit) -> Result<(), Fault> {
        let base = self.store.config_base(&self.specs.cluster)?;
        let file_name = saved.url.rsplit('/').next().unwrap_or_default();
        let url = format!("{}/{SAVED_FOLDER}/{file_name}.json", base.url());
        let bytes = serde_json::to_vec_pretty(saved)
            .map_err(|error| Fault::caused_by(FaultKind::Rejected, format!("write {url}"), &error))?;
        self.store.write_like(&url, &saved.url, &bytes).await
    }

    async fn swap_manifest(&self, url: &str, old: &str, new: &str, _: WritePermit) -> Result<(), Fault> {
        self.store.swap(url, old.as_bytes(), new.as_bytes()).await
    }
}
