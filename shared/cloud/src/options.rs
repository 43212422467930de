//! What a cloud is told about the cluster that it connects to.

use std::sync::Arc;

use futures::future::BoxFuture;
use kops_model::{
    Fault, FaultKind,
    spec::{SpecDocuments, Specs},
};
use kops_provider::Refiller;

use crate::sessions::Sessions;

/// The arguments of [`Cloud::connect`](crate::Cloud::connect).
pub struct ConnectOptions<'a> {
    pub(crate) specs: &'a Specs,
    pub(crate) sessions: &'a Sessions,
    alternative: &'a str,
    pub(crate) provider_ids: BoxFuture<'a, Vec<String>>,
    /// Gives the specs whole. Only the clouds that need more than `specs` pay for parsing them again.
    pub(crate) documents: &'a (dyn Fn() -> SpecDocuments + Sync),
    pub(crate) refiller: Option<Arc<dyn Refiller>>,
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
        Self {
            specs,
            sessions,
            alternative,
            provider_ids,
            documents: &SpecDocuments::default,
            refiller: None,
        }
    }

    /// Sets where the whole specs come from. Every cloud but AWS needs them.
    pub fn with_documents(self, documents: &'a (dyn Fn() -> SpecDocuments + Sync)) -> Self {
        Self { documents, ..self }
    }

    /// Sets what creates machines where the cloud does not. Without it, nothing is removed there.
    pub fn with_refiller(self, refiller: Option<Arc<dyn Refiller>>) -> Self {
        Self { refiller, ..self }
    }

    pub(crate) fn rejected(&self, cause: String) -> Fault {
        Fault::new(FaultKind::Rejected, format!("reach the cloud of {}", self.specs.cluster.name), cause)
    }

    pub(crate) fn rejected_with_alternative(&self, cause: &str) -> Fault {
        self.rejected(format!("{cause}; {}", self.alternative))
    }
}
