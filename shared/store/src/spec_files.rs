//! The stored specs as text, for the few questions that the parsed ones cannot answer.

use std::collections::BTreeMap;

use kops_model::{
    Fault, FaultKind, GroupName, Role,
    spec::{Cluster, GroupDetails, SpecDocuments, UnappliedEdits},
    yaml,
};
use serde_json::Value;

use crate::Store;

/// The Cluster with its defaults, as `kops update cluster` last stored it.
const APPLIED_SPEC: &str = "cluster-completed.spec";

/// The files of a Cluster and its InstanceGroups. They are parsed again only when they are asked.
#[derive(Clone)]
pub struct SpecFiles {
    pub(crate) cluster: Vec<u8>,
    pub(crate) groups: Vec<(GroupName, Role, Vec<u8>)>,
}

impl SpecFiles {
    /// The files, parsed.
    pub fn documents(&self) -> SpecDocuments {
        let mut documents = SpecDocuments::default();
        documents.cluster = document(&self.cluster).unwrap_or_default();
        let groups = self.groups.iter().map(|(name, _, bytes)| Some((name.clone(), document(bytes).ok()?)));
        documents.groups.extend(groups.flatten());
        documents
    }

    /// The further fields of each group.
    pub fn group_details(&self) -> BTreeMap<GroupName, GroupDetails> {
        let mut details = BTreeMap::new();
        let Ok(cluster) = document(&self.cluster) else { return details };
        for (name, role, bytes) in &self.groups {
            if let Ok(group) = document(bytes) {
                details.insert(name.clone(), GroupDetails::read(&cluster, &group, *role));
            }
        }
        details
    }
}

impl Store {
    /// The edits of the Cluster in `files` that have not been applied. Fails if the store does not have the
    /// applied one.
    pub async fn unapplied_edits(
        &self,
        cluster: &Cluster,
        files: &SpecFiles,
    ) -> Result<Option<UnappliedEdits>, Fault> {
        let missing =
            || Fault::new(FaultKind::NotFound, format!("read {APPLIED_SPEC}"), "the store has none");
        let applied =
            self.config_base(cluster)?.read_first(&[APPLIED_SPEC], document).await?.ok_or_else(missing)?;
        let stored = document(&files.cluster)
            .map_err(|error| self.invalid_file(&format!("{}/config", cluster.name), error))?;
        Ok(UnappliedEdits::find(&stored, &applied))
    }
}

/// The first document that has a spec.
fn document(bytes: &[u8]) -> Result<Value, String> {
    let documents = yaml::documents(bytes).map_err(|error| error.to_string())?;
    documents.into_iter().find(|it| it["spec"].is_object()).ok_or_else(|| "it has no spec".into())
}
