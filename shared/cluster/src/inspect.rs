//! Takes one snapshot for validation, reading store, cloud and API at once.

use std::net::IpAddr;

use futures::future::join_all;
use jiff::Timestamp;
use kops_etcd::member_health;
use kops_model::{
    Fault, FaultKind, KubeView, Skipped,
    cloud::Fleet,
    snapshot::{Group, Snapshot},
};
use kops_provider::{Provider, Reading};

use crate::Connection;

/// What could be read of a cluster. With any error, it can prove a failure and never health.
#[derive(Debug)]
#[non_exhaustive]
pub struct ClusterReading {
    /// What was read.
    pub snapshot: Snapshot,
    /// The sources that failed.
    pub errors: Vec<Fault>,
    /// Of those, the error of the Kubernetes API.
    pub api_error: Option<Fault>,
    /// The checks that cannot be made.
    pub skipped: Vec<Skipped>,
    /// The placeholder that the API's name resolves to, if it does.
    pub placeholder: Option<IpAddr>,
}

impl Connection {
    /// Reads the cluster. Fails where no verdict could be trusted: a spec is missing or broken, or the
    /// sources describe different clusters.
    pub async fn read(&self) -> Result<ClusterReading, Fault> {
        self.read_with(async { Ok(self.cloud().await?.fleet(Reading::Fresh).await) }).await
    }

    /// `read_fleet` fails if the cloud cannot be opened. Its inner result is that of the read.
    pub(crate) async fn read_with(
        &self,
        read_fleet: impl Future<Output = Result<Result<Fleet, Fault>, Fault>>,
    ) -> Result<ClusterReading, Fault> {
        let no_cloud = self.located.request.no_cloud;
        let (mut errors, mut skipped) = (Vec::new(), Vec::from_iter(self.skipped_without_store()));
        let unusable = |fault: &Fault| matches!(fault.kind, FaultKind::NotFound | FaultKind::Rejected);
        let cloud = async {
            let specs = match self.specs().await {
                Err(fault) if unusable(&fault) => return Err(fault),
                Err(fault) => return Ok((self.bare_specs(), Some(Err(fault)))),
                Ok(specs) if no_cloud => return Ok((specs, None)),
                Ok(specs) => specs,
            };
            Ok((specs, Some(read_fleet.await?)))
        };
        let ((specs, fleet), kube) =
            futures::try_join!(cloud, async { Ok(self.read_api(&mut skipped).await) })?;
        let fleet = fleet.and_then(|fleet| fleet.map_err(|fault| errors.push(fault)).ok());
        let api_error = kube.as_ref().err().cloned();
        let kube = kube.map_err(|fault| errors.push(fault)).ok();
        errors.dedup();
        let mut snapshot = Snapshot::new(specs, fleet.as_ref(), kube, Timestamp::now());
        snapshot.check_identity()?;
        if no_cloud {
            skipped.push(Skipped::new(
                "cloud",
                "with --no-cloud, group sizes, unjoined machines and outdated instances are unknown",
            ));
        }
        if snapshot.kube.is_some() {
            let client = self.client().await?;
            let probes =
                member_health::probe_all(&snapshot, async |node, pod| client.probe(node, pod).await).await;
            snapshot.kube = snapshot.kube.map(|kube| KubeView { probes, ..kube });
        }
        if snapshot.cloud.is_some() {
            skipped.extend(explain_shortfalls(self.cloud().await?, &mut snapshot).await);
        }
        let placeholder = if snapshot.kube.is_none() { self.placeholder.get().copied() } else { None };
        Ok(ClusterReading { snapshot, errors, api_error, skipped, placeholder })
    }

    async fn read_api(&self, skipped: &mut Vec<Skipped>) -> Result<KubeView, Fault> {
        let client = self.client().await?;
        let workloads = async { Ok(client.readable_workloads().await) };
        let (nodes, pods, (empty_workloads, system_images, unread)) =
            futures::try_join!(client.nodes(), client.pods_for_validation(), workloads)?;
        if let Some(fault) = unread.first() {
            skipped.push(Skipped::new("critical workloads without pods", fault));
        }
        Ok(KubeView { nodes, pods, empty_workloads, system_images, ..KubeView::default() })
    }
}

/// Adds the launch errors of the groups that are short. Those groups fail with or without a cause, so a
/// call that fails costs only the cause.
async fn explain_shortfalls(cloud: &dyn Provider, snapshot: &mut Snapshot) -> Option<Skipped> {
    let short: Vec<_> =
        snapshot.groups.iter().filter(|group| group.attached().count() < group.desired()).collect();
    let Some(diagnostics) = cloud.diagnostics() else {
        if short.is_empty() {
            return None;
        }
        return Some(Skipped::new("launch errors", "this cloud does not report them"));
    };
    let ask = async |group: &Group| (group.name().clone(), diagnostics.launch_error(group).await);
    let answers = join_all(short.into_iter().map(ask)).await;
    let mut skipped = None;
    for (group, answer) in answers {
        match answer {
            Ok(error) => snapshot.launch_errors.extend(error.map(|error| (group, error))),
            Err(fault) => skipped = Some(Skipped::new("launch errors", fault)),
        }
    }
    skipped
}
