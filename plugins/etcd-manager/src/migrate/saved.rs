//! The saved originals, which are also all that a migration remembers.
//!
//! They live under `backups/`, the one place where extra files do not make `kops delete cluster` refuse,
//! and beside the folder of etcd's own backups.

use futures::future::join_all;
use jiff::Timestamp;
use kops_model::{Fault, FaultKind, GroupName};
use serde::{Deserialize, Serialize};

use crate::sources::Sources;

const FOLDER: &str = "backups/kops-plugins/etcd-manifests";
const FORMAT_VERSION: u32 = 1;

/// One manifest, before and after.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Saved {
    format_version: u32,
    pub(super) saved: Timestamp,
    pub(super) group: GroupName,
    /// Where the manifest is.
    pub(super) url: String,
    pub(super) original: String,
    pub(super) migrated: String,
    /// Whether a node has served etcd with the migrated one.
    pub(super) proven: bool,
}

impl Saved {
    pub(super) fn new(group: GroupName, url: String, original: String, migrated: String) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            saved: Timestamp::now(),
            group,
            url,
            original,
            migrated,
            proven: false,
        }
    }

    pub(super) fn as_proven(&self) -> Self {
        Self { proven: true, ..self.clone() }
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Head {
            format_version: u32,
        }
        match serde_json::from_slice::<Head>(bytes).map_err(|error| error.to_string())?.format_version {
            FORMAT_VERSION => serde_json::from_slice(bytes).map_err(|error| error.to_string()),
            other => Err(format!("its format version {other} is from a later release; upgrade kops-plugins")),
        }
    }

    /// Every saved manifest, by name.
    pub(super) async fn all(sources: &Sources) -> Result<Vec<Self>, Fault> {
        Self::each(sources).await?.into_iter().collect()
    }

    /// Every saved manifest, or why it cannot be read.
    pub(super) async fn each(sources: &Sources) -> Result<Vec<Result<Self, Fault>>, Fault> {
        let base = sources.store.config_base(&sources.specs.cluster)?;
        let names = base.list(FOLDER).await?.into_iter().filter(|name| name.ends_with(".json"));
        let read = names.map(async |name| {
            let path = format!("{FOLDER}/{name}");
            let broken =
                |cause| Fault::new(FaultKind::Rejected, format!("read {}/{path}", base.url()), cause);
            base.read(&path).await?.map(|bytes| Self::parse(&bytes).map_err(broken)).transpose()
        });
        Ok(join_all(read).await.into_iter().filter_map(Result::transpose).collect())
    }

    /// Stores it with its manifest's encryption and ACL, since a manifest can hold credentials.
    pub(super) async fn store(&self, sources: &Sources) -> Result<(), Fault> {
        let base = sources.store.config_base(&sources.specs.cluster)?;
        let url = format!("{}/{FOLDER}/{}.json", base.url(), self.url.rsplit('/').next().unwrap_or_default());
        let bytes = serde_json::to_vec_pretty(self)
            .map_err(|error| Fault::caused_by(FaultKind::Rejected, format!("write {url}"), &error))?;
        sources.store.write_like(&url, &self.url, &bytes).await
    }

    /// Puts the migrated manifest in place of the original, and of nothing else.
    pub(super) async fn apply(&self, sources: &Sources) -> Result<(), Fault> {
        sources.store.swap(&self.url, self.original.as_bytes(), self.migrated.as_bytes()).await
    }

    /// Puts the original in place of the migrated manifest, and of nothing else.
    pub(super) async fn restore(&self, sources: &Sources) -> Result<(), Fault> {
        sources.store.swap(&self.url, self.migrated.as_bytes(), self.original.as_bytes()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"formatVersion":1,"saved":"2026-01-02T03:04:05Z","group":"cp","url":"s3://b/m.yaml","original":"a\r\n","migrated":"b\r\n","proven":true}"#;

    #[test]
    fn version_1_is_read_whole_and_a_later_one_is_refused() {
        assert_eq!(serde_json::to_string(&Saved::parse(VERSION_1.as_bytes()).unwrap()).unwrap(), VERSION_1);
        assert!(
            Saved::parse(VERSION_1.replace(":1,", ":2,").as_bytes()).unwrap_err().contains("later release")
        );
    }
}
