//! Released items that the product no longer uses.

#![allow(deprecated, reason = "this module exists for the deprecated types")]

use std::{net::IpAddr, sync::OnceLock};

use kops_cloud::{Aws, Cloud};
use kops_model::{Fault, FaultKind, Skipped, Snapshot};
use kops_provider::aws;

use crate::{ClusterReading, Connection};

/// What could be read of a cluster. With any error, it can prove a failure and never health.
#[derive(Debug)]
#[deprecated(note = "use `ClusterReading`")]
pub struct Inspection {
    /// What was read.
    pub snapshot: Snapshot,
    /// The sources that failed.
    pub errors: Vec<Fault>,
    /// The checks that cannot be made.
    pub skipped: Vec<Skipped>,
    /// The placeholder that the API's name resolves to, if it does.
    pub placeholder: Option<IpAddr>,
}

impl Connection {
    /// The cluster's cloud. Fails for one that is not AWS.
    #[deprecated(note = "use `Connection::cloud`")]
    pub async fn aws(&self) -> Result<&Aws, Fault> {
        match self.cloud_clients().await? {
            Cloud::Aws(aws) => Ok(aws),
            _ => Err(Fault::new(FaultKind::Rejected, "reach AWS", "the cluster runs on another cloud")),
        }
    }

    /// Reads a cluster on AWS. Fails where no verdict could be trusted.
    #[deprecated(note = "use `Connection::read`")]
    pub async fn inspect(&self) -> Result<Inspection, Fault> {
        let fleet = OnceLock::new();
        let read_fleet = async {
            let (specs, listed) = (self.specs().await?, self.aws().await?.fleet().await);
            Ok(listed.map(|listed| aws::interpret(&specs, &fleet.get_or_init(|| listed).clone().into())))
        };
        let ClusterReading { snapshot, errors, skipped, placeholder } =
            Box::pin(self.read_with(read_fleet)).await?;
        let mut old = Snapshot::join(snapshot.specs, fleet.get(), snapshot.kube, snapshot.taken);
        old.launch_errors = snapshot.launch_errors;
        Ok(Inspection { snapshot: old, errors, skipped, placeholder })
    }
}
