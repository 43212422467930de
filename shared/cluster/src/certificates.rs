//! Reads when the CAs in the state store expire.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::{BoxFuture, join_all};
use jiff::Timestamp;
use kops_etcd::member_status::client_ca;
use kops_model::{Fault, Skipped, spec::Cluster};

use crate::Connection;

const CHECK: &str = "expiry of the CAs";

/// When each CA that could be read expires, and why another could not be.
#[derive(Clone, Default)]
pub(crate) struct CaExpiries {
    pub(crate) by_keyset: BTreeMap<String, Timestamp>,
    pub(crate) skipped: Option<Skipped>,
}

/// The keysets that are in use. A store may also hold others, which old releases of kOps have left.
fn keysets(cluster: &Cluster) -> BTreeSet<String> {
    let mut names = BTreeSet::from(["kubernetes-ca", "apiserver-aggregator-ca"].map(String::from));
    for etcd in &cluster.spec.etcd_clusters {
        let name = &etcd.name;
        names.extend([
            client_ca(name).into(),
            format!("etcd-manager-ca-{name}"),
            format!("etcd-peers-ca-{name}"),
        ]);
    }
    names
}

impl Connection {
    /// A store that is absent or cannot be read gives none. The cluster's reading reports that.
    pub(crate) async fn ca_expiries(&self) -> &CaExpiries {
        self.ca_expiries.get_or_init(|| self.read_ca_expiries()).await
    }

    fn read_ca_expiries(&self) -> BoxFuture<'_, CaExpiries> {
        Box::pin(async {
            let mut found = CaExpiries::default();
            let (Ok(Some(store)), Ok(specs)) = (self.store().await, self.specs().await) else { return found };
            if !self.reads_keys {
                found.skipped = Some(Skipped::new(CHECK, "this command reads no key from the store"));
                return found;
            }
            let cluster = &specs.cluster;
            let reads = keysets(cluster).into_iter().map(|name| async move {
                let ca = store.named_ca(cluster, &name).await?;
                Ok::<_, Fault>(
                    ca.and_then(|ca| Some((name, kops_kube::expiry_of_pem(ca.certificate_pem.as_bytes())?))),
                )
            });
            for result in join_all(reads).await {
                match result {
                    Ok(expiry) => found.by_keyset.extend(expiry),
                    Err(fault) => _ = found.skipped.get_or_insert(Skipped::new(CHECK, fault)),
                }
            }
            found
        })
    }
}
