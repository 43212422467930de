//! Reads the cluster for a roll, as cheaply as the moment allows.
//!
//! A cached reading takes Kubernetes from the watch cache, and asks the cloud only when a poll is due.
//! A consistent one reads afresh all that a disruption depends on, and what changes fastest last.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use kops_etcd::member_health;
use kops_model::{
    Fault, FaultKind, InstanceId, KubeView, NodeName, Probe, Role,
    cloud::{Backend, Balancer, Fleet},
    marks::Mark,
    snapshot::Snapshot,
};
use kops_provider::Reading;
use tokio::time::Instant;

use crate::{
    clients::{Clients, Cluster},
    observe::Freshness,
    plan::Plan,
    state::RollState,
    wait::{Wait, WaitKind},
};

/// After a change the cloud is polled at this interval. The interval then doubles with each poll, up to
/// [`MAX_POLL_WHILE_WAITING`] while we wait for something in the cloud, and up to [`MAX_POLL`] otherwise.
const MIN_POLL: Duration = Duration::from_millis(200);
const MAX_POLL_WHILE_WAITING: Duration = Duration::from_secs(2);
const MAX_POLL: Duration = Duration::from_secs(15);
/// Polls ask for the groups that are being rolled and the control plane. This often they ask for all,
/// and sooner if a Node belongs to no known instance.
const WHOLE_POLL_INTERVAL: Duration = Duration::from_mins(1);
/// How often the API servers are probed while we wait for the control plane. Otherwise it is [`MAX_POLL`].
const PROBE_INTERVAL_WHILE_WAITING: Duration = Duration::from_secs(1);

/// Keeps what cannot be watched, and polls it when that is due.
#[derive(Default)]
pub(super) struct Reader {
    cloud: CloudPoll,
    probes: ProbePoll,
    /// The load balancers that we may not read, where the flags let us go on without them.
    pub(super) unreadable_balancers: BTreeSet<Balancer>,
    /// The Nodes of the last reading that belong to no known instance.
    unmatched_nodes: BTreeSet<NodeName>,
}

#[derive(Default)]
struct CloudPoll {
    fleet: Option<Fleet>,
    backends: BTreeMap<Balancer, Vec<Backend>>,
    etcd_volumes: Option<BTreeSet<InstanceId>>,
    /// Absent if the next reading must poll.
    polled_at: Option<Instant>,
    whole_fleet_polled_at: Option<Instant>,
    polls_since_change: u32,
    is_waited_for: bool,
}

#[derive(Default)]
struct ProbePoll {
    answers: BTreeMap<NodeName, Probe>,
    heartbeats: BTreeMap<NodeName, String>,
    polled_at: Option<Instant>,
    is_waited_for: bool,
}

impl CloudPoll {
    fn due_at(&self) -> Option<Instant> {
        let longest = if self.is_waited_for { MAX_POLL_WHILE_WAITING } else { MAX_POLL };
        Some(self.polled_at? + (MIN_POLL * (1 << self.polls_since_change.min(8)) / 2).min(longest))
    }
}

impl ProbePoll {
    fn due_at(&self) -> Option<Instant> {
        Some(self.polled_at? + if self.is_waited_for { PROBE_INTERVAL_WHILE_WAITING } else { MAX_POLL })
    }
}

impl Reader {
    /// Notes that the cloud is about to change, so that the next reading polls it.
    pub(super) fn expect_change(&mut self) {
        self.cloud.polled_at = None;
        self.cloud.polls_since_change = 0;
    }

    /// Polls more often for what is being waited for.
    pub(super) fn set_pace(&mut self, waits: &[Wait], plan: &Plan) {
        self.probes.is_waited_for = waits.iter().any(|wait| {
            let group = wait.group.as_ref().and_then(|name| plan.group(name));
            wait.kind == WaitKind::ControlPlane || group.is_some_and(|group| group.role == Role::ControlPlane)
        });
        self.cloud.is_waited_for = plan.policy.cloud_only
            || waits.iter().any(|wait| matches!(wait.kind, WaitKind::Launch | WaitKind::LoadBalancer));
    }

    /// When a reading would next learn something that the watch cache cannot tell.
    pub(super) fn next_poll(&self, now: Instant) -> Instant {
        let cloud = self.cloud.due_at().unwrap_or(now);
        self.probes.due_at().map_or(cloud, |probes| probes.min(cloud))
    }

    /// The last poll of the cloud, joined with `kube`. `None` before the first poll.
    pub(super) fn join_last_poll(
        &self,
        plan: &Plan,
        kube: Option<KubeView>,
        taken: Timestamp,
    ) -> Option<Snapshot> {
        let mut snapshot = Snapshot::new(plan.specs.clone(), Some(self.cloud.fleet.as_ref()?), kube, taken);
        snapshot.backends = self.cloud.backends.clone();
        snapshot.etcd_volumes = self.cloud.etcd_volumes.clone();
        Some(snapshot)
    }

    pub(super) async fn read(
        &mut self,
        clients: Clients<'_, impl Cluster>,
        plan: &Plan,
        state: &RollState,
        freshness: Freshness,
        clock: impl Fn() -> Timestamp,
    ) -> Result<Snapshot, Fault> {
        let (kube, is_consistent) = (clients.kube, freshness == Freshness::Consistent);
        let is_due = |due_at: Option<Instant>| is_consistent || due_at.is_none_or(|at| at <= Instant::now());
        if is_due(self.cloud.due_at()) {
            self.poll_cloud(clients, plan, state, freshness).await?;
        }
        let view = if plan.policy.cloud_only { None } else { Some(read_view(kube, freshness).await?) };
        let not_polled = || Fault::new(FaultKind::Transient, "read the cloud", "it has not answered yet");
        let mut snapshot = self.join_last_poll(plan, view, clock()).ok_or_else(not_polled)?;
        if plan.policy.cloud_only {
            return Ok(snapshot);
        }
        if is_consistent && snapshot.is_of_two_clusters() {
            let cause = "no Node is an instance of this cluster";
            return Err(Fault::new(FaultKind::Transient, "match Nodes to instances", cause));
        }
        // A Node without an instance is usually a replacement that has joined since the last poll.
        let unmatched: BTreeSet<_> = snapshot.unmatched_nodes.iter().map(|node| node.name.clone()).collect();
        if unmatched != self.unmatched_nodes {
            if !unmatched.is_subset(&self.unmatched_nodes) {
                self.cloud.whole_fleet_polled_at = None;
            }
            self.unmatched_nodes = unmatched;
            self.expect_change();
        }
        let has_new_api_server = || {
            member_health::probe_candidates(&snapshot)
                .iter()
                .any(|(node, _)| !self.probes.answers.contains_key(node))
        };
        if is_due(self.probes.due_at()) || has_new_api_server() {
            let answers =
                member_health::probe_all(&snapshot, async |node, pod| kube.probe(node, pod).await).await;
            self.probes.heartbeats = read_heartbeats(kube, plan, &snapshot).await;
            self.probes.answers = answers;
            self.probes.polled_at = Some(Instant::now());
        }
        let nodes = nodes_to_list_pods_of(&snapshot, plan, state, freshness);
        let fresh_pods = try_join_all(nodes.map(|node| kube.pods_on(node))).await?.concat();
        if let Some(view) = &mut snapshot.kube {
            // A pod that is gone stays for as long as the cache has it. Such a cache is behind, and cannot
            // yet show how the pod's successor fares, so the drain had better wait.
            let uids: BTreeSet<_> = fresh_pods.iter().map(|pod| &pod.uid).collect();
            view.pods.retain(|pod| !uids.contains(&pod.uid));
            view.pods.extend(fresh_pods);
            view.probes = self.probes.answers.clone();
            view.heartbeats = self.probes.heartbeats.clone();
        }
        Ok(snapshot)
    }

    async fn poll_cloud(
        &mut self,
        clients: Clients<'_, impl Cluster>,
        plan: &Plan,
        state: &RollState,
        freshness: Freshness,
    ) -> Result<(), Fault> {
        let watched: &BTreeSet<_> =
            &state.groups.keys().filter(|name| state.is_rolling(name)).cloned().collect();
        let marked =
            &state.instances().filter(|(_, it)| it.surge.is_reserved()).map(|(id, _)| id.clone()).collect();
        let reading = Reading::Poll { watched, marked };
        let interval = if self.unmatched_nodes.is_empty() { WHOLE_POLL_INTERVAL } else { MAX_POLL };
        let rest_is_recent = self.cloud.whole_fleet_polled_at.is_some_and(|at| at.elapsed() < interval);
        let fleet = if freshness == Freshness::Cached && rest_is_recent && !watched.is_empty() {
            let serving_api = plan
                .specs
                .groups
                .iter()
                .filter(|it| matches!(it.spec.role, Role::ControlPlane | Role::ApiServer));
            let awaited = watched.iter().chain(serving_api.map(|group| &group.name)).cloned().collect();
            clients.cloud.poll_groups(reading, &awaited).await?
        } else {
            let fleet = clients.cloud.fleet(reading).await?;
            self.cloud.whole_fleet_polled_at = Some(Instant::now());
            fleet
        };
        if !plan.policy.cloud_only {
            let rolling = fleet.groups.iter().filter(|group| watched.contains(&group.spec.name));
            let balancers = rolling.flat_map(|group| &group.pool).flat_map(|pool| &pool.balancers).collect();
            self.poll_balancers(clients, plan, balancers).await?;
        } else if plan.rolls_control_plane()
            // If this fails, the last answer stays. That lacks the new instances, so it lets no member go.
            && let Ok(holders) = clients.cloud.etcd_volume_holders().await
        {
            self.cloud.etcd_volumes = Some(holders);
        }
        self.cloud.fleet = Some(fleet);
        self.cloud.polled_at = Some(Instant::now());
        self.cloud.polls_since_change += 1;
        Ok(())
    }

    async fn poll_balancers(
        &mut self,
        clients: Clients<'_, impl Cluster>,
        plan: &Plan,
        mut balancers: BTreeSet<&Balancer>,
    ) -> Result<(), Fault> {
        balancers.retain(|balancer| !self.unreadable_balancers.contains(balancer));
        let reads = balancers.iter().map(|balancer| async move {
            match clients.load_balancers()?.backends(balancer).await {
                Ok(backends) => Ok(Some(backends)),
                // The plan has said that load balancers are skipped.
                Err(fault) if fault.kind == FaultKind::Denied && !plan.policy.fail_on_drain_error => Ok(None),
                Err(fault) => Err(fault),
            }
        });
        let readings = try_join_all(reads).await?;
        self.cloud.backends.clear();
        for (balancer, reading) in balancers.into_iter().cloned().zip(readings) {
            match reading {
                Some(backends) => _ = self.cloud.backends.insert(balancer, backends),
                None => _ = self.unreadable_balancers.insert(balancer),
            }
        }
        Ok(())
    }
}

/// The watch cache. For a consistent reading, its Nodes and control-plane pods are replaced by fresh lists.
async fn read_view(kube: &impl Cluster, freshness: Freshness) -> Result<KubeView, Fault> {
    let mut view = kube.view().await?;
    if freshness == Freshness::Consistent {
        let (nodes, fresh_pods) = futures::try_join!(kube.nodes(), kube.control_plane_pods())?;
        let shows_etcd_health =
            |app: &str| app == member_health::API_SERVER || app.starts_with(member_health::MANAGER_PREFIX);
        view.pods.retain(|pod| {
            !pod.system_app()
                .is_some_and(|app| shows_etcd_health(app) || fresh_pods.iter().any(|it| it.uid == pod.uid))
        });
        view.pods.extend(fresh_pods);
        view.nodes = nodes;
    }
    Ok(view)
}

/// The draining Nodes whose pods this reading must get from the API server.
fn nodes_to_list_pods_of<'a>(
    snapshot: &'a Snapshot,
    plan: &'a Plan,
    state: &'a RollState,
    freshness: Freshness,
) -> impl Iterator<Item = &'a NodeName> {
    let is_consistent = freshness == Freshness::Consistent;
    plan.instances_to_replace(snapshot).filter_map(move |(_, instance)| {
        let node = instance.node.as_ref()?;
        let is_needed = match state.drain(&instance.id) {
            Some(drain) => is_consistent || drain.initial_pods.is_none(),
            // This reading is about to adopt an earlier run's drain.
            None => is_consistent && node.has_mark(Mark::Drain) && !state.phase(&instance.id).is_kept(),
        };
        is_needed.then_some(&node.name)
    })
}

/// The Leases of the selected Nodes whose kubelets are silent. If one cannot be read, we go by the Node's
/// condition alone, which Kubernetes derives from the same Lease.
async fn read_heartbeats(
    kube: &impl Cluster,
    plan: &Plan,
    snapshot: &Snapshot,
) -> BTreeMap<NodeName, String> {
    let nodes = plan.instances_to_replace(snapshot).filter_map(|(_, instance)| instance.node.as_ref());
    let silent = nodes.filter(|node| node.ready_status() == "Unknown");
    let reads =
        silent.map(|node| async move { Some((node.name.clone(), kube.heartbeat(&node.name).await.ok()??)) });
    join_all(reads).await.into_iter().flatten().collect()
}
