//! Asks the cloud about the control plane when the Kubernetes API is down.

use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use futures::future::{LocalBoxFuture, join_all};
use kops_etcd::member_health;
use kops_health::diagnosis::{self, Diagnosis, Evidence};
use kops_model::{Contact, Fault, FaultKind, Skipped, duration, snapshot::Snapshot};
use kops_provider::{Provider, unsupported};
use tokio::time::timeout;

use crate::{ClusterReading, Connection};

/// Someone is waiting, so what the cloud has not said by then is left out.
const TIMEOUT: Duration = Duration::from_secs(6);

impl Connection {
    /// Says why the API is down. `None` if it is not, as when it only refuses our credentials, or if the
    /// cloud was not read either.
    pub fn diagnose<'a>(&'a self, reading: &'a ClusterReading) -> LocalBoxFuture<'a, Option<Diagnosis>> {
        Box::pin(async {
            let (fault, contact) = (reading.api_error.as_ref()?, self.contact());
            let is_down = match contact {
                Some(Contact::Answered(Some(expires))) if expires <= reading.snapshot.taken => true,
                Some(Contact::Answered(_)) | None => fault.kind == FaultKind::Transient,
                Some(_) => true,
            };
            if !is_down || reading.snapshot.cloud.is_none() {
                return None;
            }
            let (mut snapshot, mut evidence) = (reading.snapshot.clone(), Evidence::default());
            (evidence.contact, evidence.has_placeholder) = (contact, reading.placeholder.is_some());
            read_control_plane(self.cloud().await.ok()?, &mut snapshot, &mut evidence).await;
            Some(diagnosis::diagnose(&snapshot, evidence))
        })
    }
}

/// Adds the etcd volumes and the backends to `snapshot`, and the consoles to `evidence`.
async fn read_control_plane(cloud: &dyn Provider, snapshot: &mut Snapshot, evidence: &mut Evidence) {
    let skipped = RefCell::new(Vec::new());
    let groups: Vec<_> = diagnosis::groups(snapshot).collect();
    let balancers: BTreeSet<_> = groups.iter().flat_map(|group| group.balancers()).collect();
    let backends = balancers.into_iter().map(async |balancer| {
        let read = async {
            cloud.load_balancers().ok_or_else(|| unsupported("read them"))?.backends(balancer).await
        };
        Some((balancer.clone(), or_skip("load balancers", read, &skipped).await?))
    });
    let running = groups.iter().flat_map(|group| &group.instances).filter(|it| member_health::is_live(it));
    let consoles = running.map(async |instance| {
        let read = async {
            cloud.diagnostics().ok_or_else(|| unsupported("read them"))?.console(&instance.id).await
        };
        Some((instance.id.clone(), or_skip("consoles", read, &skipped).await?))
    });
    let volumes = or_skip("etcd volumes", cloud.etcd_volume_holders(), &skipped);
    let (volumes, backends, consoles) = futures::join!(volumes, join_all(backends), join_all(consoles));
    snapshot.etcd_volumes = volumes;
    snapshot.backends.extend(backends.into_iter().flatten());
    evidence.consoles.extend(consoles.into_iter().flatten());
    evidence.skipped = skipped.into_inner();
    evidence.skipped.sort();
    evidence.skipped.dedup_by(|a, b| a.check == b.check);
}

async fn or_skip<T>(
    check: &str,
    read: impl Future<Output = Result<T, Fault>>,
    skipped: &RefCell<Vec<Skipped>>,
) -> Option<T> {
    let reason = match timeout(TIMEOUT, read).await {
        Ok(Ok(value)) => return Some(value),
        Ok(Err(fault)) => fault.to_string(),
        Err(_) => format!("the cloud gave no answer in {}", duration::show(TIMEOUT)),
    };
    skipped.borrow_mut().push(Skipped::new(check, reason));
    None
}
