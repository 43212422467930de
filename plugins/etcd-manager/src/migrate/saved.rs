//! The saved originals. They are also the only record of a migration's progress.

use jiff::Timestamp;
use kops_model::GroupName;
use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u32 = 1;

/// One manifest before and after its migration. It is saved in the store before the manifest is written.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ManifestRecord {
    format_version: u32,
    #[serde(rename = "saved")]
    pub(super) saved_at: Timestamp,
    pub(super) group: GroupName,
    /// The URL of the manifest itself.
    pub(super) url: String,
    pub(super) original: String,
    pub(super) migrated: String,
    /// Whether a node has served etcd with the migrated manifest.
    #[serde(rename = "proven")]
    pub(super) verified: bool,
}

impl ManifestRecord {
    pub(super) fn new(
        group: GroupName,
        url: String,
        original: String,
        migrated: String,
        saved_at: Timestamp,
    ) -> Self {
        Self { format_version: FORMAT_VERSION, saved_at, group, url, original, migrated, verified: false }
    }

    pub(super) fn to_verified(&self) -> Self {
        Self { verified: true, ..self.clone() }
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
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
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"formatVersion":1,"saved":"2026-01-02T03:04:05Z","group":"cp","url":"s3://b/m.yaml","original":"a\r\n","migrated":"b\r\n","proven":true}"#;

    #[test]
    fn version_1_is_read_whole_and_a_later_one_is_refused() {
        let saved = ManifestRecord::parse(VERSION_1.as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&saved).unwrap(), VERSION_1);
        let later = VERSION_1.replace(":1,", ":2,");
        assert!(ManifestRecord::parse(later.as_bytes()).unwrap_err().contains("later release"));
    }
}
