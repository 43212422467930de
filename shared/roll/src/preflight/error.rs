//! Why no plan could be made.

use kops_model::{Fault, cloud::Capabilities, snapshot::Snapshot};

use crate::plan::UnknownName;

/// Why no plan could be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The cloud or the state store could not be read.
    #[error(transparent)]
    Cloud(Fault),
    /// Kubernetes could not be read.
    #[error("{0}{advice}", advice = cloud_only_advice(.0))]
    Kubernetes(Fault),
    /// The selection names something that does not exist.
    #[error(transparent)]
    Unknown(#[from] UnknownName),
    /// The cloud has nothing of this cluster.
    #[error(
        "found no {} of the cluster {cluster}; check the name, the region and {}",
        .cloud.pool_noun,
        .cloud.account_noun
    )]
    #[allow(missing_docs, reason = "the message shows what the fields are")]
    NoGroups { cluster: String, cloud: Capabilities },
    /// The API belongs to another cluster than the instances do.
    #[error(
        "the Kubernetes API belongs to another cluster: none of its Nodes is an instance of {0}; check --context"
    )]
    OtherCluster(String),
    /// The API has no Node by which to tell which cluster it belongs to.
    #[error(
        "the Kubernetes API has no Nodes, so nothing shows that it belongs to {0}; check --context, or use --cloudonly"
    )]
    NoNodes(String),
}

/// `--cloudonly` helps when the API is down. It is no remedy for missing rights or credentials.
fn cloud_only_advice(fault: &Fault) -> &'static str {
    let advice = "\nUnable to reach the kubernetes API. If it is down, a roll with --cloudonly goes ahead without draining.";
    if fault.may_pass() { advice } else { "" }
}

/// Fails unless the cloud and the API are both those of the cluster. With the wrong API, every instance
/// would look as if it had never joined, and would be terminated without a drain.
pub(super) fn check_identity(snapshot: &Snapshot, cloud: Capabilities) -> Result<(), PlanError> {
    let cluster = snapshot.specs.cluster.name.clone();
    if snapshot.groups.iter().all(|group| group.pool.is_none()) {
        Err(PlanError::NoGroups { cluster, cloud })
    } else if snapshot.is_of_two_clusters() {
        Err(PlanError::OtherCluster(cluster))
    } else if snapshot.kube.as_ref().is_some_and(|kube| kube.nodes.is_empty()) {
        Err(PlanError::NoNodes(cluster))
    } else {
        Ok(())
    }
}
