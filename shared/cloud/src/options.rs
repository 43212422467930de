//! What a cloud is told about the cluster that it connects to.

use futures::future::BoxFuture;
use kops_model::{Fault, FaultKind, spec::Specs};

use crate::sessions::Sessions;

/// The arguments of [`Cloud::connect`](crate::Cloud::connect).
pub struct ConnectOptions<'a> {
    pub(crate) specs: &'a Specs,
    pub(crate) sessions: &'a Sessions,
    alternative: &'a str,
    pub(crate) provider_ids: BoxFuture<'a, Vec<String>>,
}

impl<'a> ConnectOptions<'a> {
    /// `alternative` tells the user what still works without the cloud. `provider_ids` gives those of the
    /// cluster's Nodes, and is awaited only if nothing else says where the cluster is.
    pub fn new(
        specs: &'a Specs,
        sessions: &'a Sessions,
        alternative: &'a str,
        provider_ids: BoxFuture<'a, Vec<String>>,
    ) -> Self {
        Self { specs, sessions, alternative, provider_ids }
    }

    pub(crate) fn rejected(&self, cause: String) -> Fault {
        Fault::new(FaultKind::Rejected, format!("reach the cloud of {}", self.specs.cluster.name), cause)
    }

    pub(crate) fn rejected_with_alternative(&self, cause: &str) -> Fault {
        self.rejected(format!("{cause}; {}", self.alternative))
    }
}
