//! Reads the cluster for a roll, as cheaply as the moment allows.
//!
//! A glance takes Kubernetes from the watch cache, and asks the cloud only when a poll is due. A proof
//! reads afresh whatever a disruption rests on, the fastest-moving things last.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use kops_etcd::member;
use kops_model::{
    Fault, FaultKind, InstanceId, KubeView, NodeName, Probe, Role, Snapshot, Unseen,
    fleet::{Balancer, Fleet, Target},
    marks::Mark,
};
use tokio::time::Instant;

use crate::{
    Memory, Plan,
    decide::{Wait, WaitKind},
    world::World,
};

/// The cloud is polled this soon after a change, and half as often each time after that, down to
/// [`ATTENTIVE`] while something in it is awaited and to [`IDLE`] otherwise.
const EAGER: Duration = Duration::from_millis(200);
const ATTENTIVE: Duration = Duration::from_secs(2);
const IDLE: Duration = Duration::from_secs(15);
const PROBE_OFTEN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Observer {
    fleet: Option<Fleet>,
    targets: BTreeMap<Balancer, Vec<Target>>,
    /// The load balancers that we may not read, where the policy lets us do without them.
    pub(super) denied_balancers: BTreeSet<Balancer>,
    etcd_volumes: Option<BTreeSet<InstanceId>>,
    polled: Option<Instant>,
    polls_since_change: u32,
    awaiting_cloud: bool,
    strays: BTreeSet<NodeName>,
    probes: BTreeMap<NodeName, Probe>,
    heartbeats: BTreeMap<NodeName, String>,
    probed: Option<Instant>,
    awaiting_members: bool,
}

impl Observer {
    /// Notes that the cloud has changed, so that the next look polls it.
    pub(super) fn expect_change(&mut self) {
        self.polled = None;
        self.polls_since_change = 0;
    }

    /// Sets the pace of the polls by what is awaited.
    pub(super) fn attend(&mut self, waits: &[Wait], plan: &Plan) {
        let of_members = |wait: &Wait| {
            let group = wait.group.as_ref().and_then(|name| plan.group(name));
            wait.kind == WaitKind::ControlPlane || group.is_some_and(|group| group.role == Role::ControlPlane)
        };
        self.awaiting_members = waits.iter().any(of_members);
        self.awaiting_cloud = plan.policy.cloud_only
            || waits.iter().any(|wait| matches!(wait.kind, WaitKind::Launch | WaitKind::LoadBalancer));
    }

    fn poll_due(&self) -> Option<Instant> {
        let slowest = if self.awaiting_cloud { ATTENTIVE } else { IDLE };
        Some(self.polled? + (EAGER * (1 << self.polls_since_change.min(8)) / 2).min(slowest))
    }

    fn probe_due(&self) -> Option<Instant> {
        Some(self.probed? + if self.awaiting_members { PROBE_OFTEN } else { IDLE })
    }

    /// When a look would next learn something that the watch cache cannot tell.
    pub(super) fn next_due(&self, now: Instant) -> Instant {
        self.probe_due().into_iter().fold(self.poll_due().unwrap_or(now), Instant::min)
    }

    /// The cloud's last reading joined with `kube`, for when a look is not to be had.
    pub(super) fn recall(&self, plan: &Plan, kube: Option<KubeView>, taken: Timestamp) -> Option<Snapshot> {
        let snapshot = Snapshot::join(plan.specs.clone(), Some(self.fleet.as_ref()?), kube, taken);
        Some(Snapshot { targets: self.targets.clone(), etcd_volumes: self.etcd_volumes.clone(), ..snapshot })
    }

    pub(super) async fn look(
        &mut self,
        world: &impl World,
        plan: &Plan,
        memory: &Memory,
        proof: bool,
        clock: impl Fn() -> Timestamp,
    ) -> Result<Snapshot, Fault> {
        let is_due = |due: Option<Instant>| proof || due.is_none_or(|due| due <= Instant::now());
        if self.fleet.is_none() || is_due(self.poll_due()) {
            self.poll_cloud(world, plan, memory).await?;
        }
        let unread = || Fault::new(FaultKind::Transient, "read the cloud", "it has not answered yet");
        if plan.policy.cloud_only {
            return self.recall(plan, None, clock()).ok_or_else(unread);
        }
        let mut view = world.view().await?;
        if proof {
            let (nodes, fresh) = futures::try_join!(world.nodes(), world.control_plane_pods())?;
            view.nodes = nodes;
            let is_static = |app: &str| app == member::API_SERVER || app.starts_with(member::MANAGER_PREFIX);
            view.pods.retain(|pod| {
                !pod.system_app().is_some_and(|app| is_static(app) || fresh.iter().any(|f| f.uid == pod.uid))
            });
            view.pods.extend(fresh);
        }
        let mut snapshot = self.recall(plan, Some(view), clock()).ok_or_else(unread)?;
        if proof && snapshot.is_of_two_clusters() {
            return Err(Fault::new(
                FaultKind::Transient,
                "match Nodes to instances",
                "no Node is an instance of this cluster",
            ));
        }
        let strays: BTreeSet<_> = snapshot.strays.iter().map(|node| node.name.clone()).collect();
        if strays != self.strays {
            self.strays = strays;
            self.expect_change();
        }
        let candidates = member::probe_candidates(&snapshot);
        if is_due(self.probe_due()) || candidates.iter().any(|(node, _)| !self.probes.contains_key(node)) {
            let probes = member::probe_all(&snapshot, async |node, pod| world.probe(node, pod).await).await;
            self.heartbeats = heartbeats(world, plan, &snapshot).await;
            self.probes = probes;
            self.probed = Some(Instant::now());
        }
        let draining = plan.going(&snapshot).filter_map(|(_, instance)| {
            let node = instance.node.as_ref()?;
            let needed = match memory.drains.get(&instance.id) {
                Some(drain) => proof || drain.first_pods.is_none(),
                None => proof && node.bears(Mark::Drain),
            };
            needed.then_some(&node.name)
        });
        let fresh: Vec<_> = try_join_all(draining.map(|node| world.pods_on(node))).await?.concat();
        if let Some(kube) = &mut snapshot.kube {
            // A pod that is gone stays for as long as the cache has it. Such a cache is behind, and
            // cannot yet show how the pod's successor fares.
            let uids: BTreeSet<_> = fresh.iter().map(|pod| &pod.uid).collect();
            kube.pods.retain(|pod| !uids.contains(&pod.uid));
            kube.pods.extend(fresh);
            kube.probes = self.probes.clone();
            kube.heartbeats = self.heartbeats.clone();
        }
        Ok(snapshot)
    }

    async fn poll_cloud(&mut self, world: &impl World, plan: &Plan, memory: &Memory) -> Result<(), Fault> {
        let active = plan.specs.groups.iter().filter(|group| memory.is_active(&group.name));
        let mut watched: BTreeSet<_> = active.map(|group| group.pool_name(&plan.cluster)).collect();
        // Without a state store, groups are known by the tags of their pools.
        let known = self.fleet.iter().flat_map(|fleet| &fleet.pools);
        let tagged = known.filter(|pool| pool.group.as_ref().is_some_and(|name| memory.is_active(name)));
        watched.extend(tagged.map(|pool| pool.name.clone()));
        let mut fleet = world.fleet_watching(&watched).await?;
        // A reading from before the tag, beside one from after the detach, would hide the instance.
        let pooled: BTreeSet<_> =
            fleet.pools.iter().flat_map(|pool| &pool.members).map(|member| &member.id).collect();
        for machine in
            fleet.machines.iter_mut().filter(|m| memory.tagged.contains(&m.id) && !pooled.contains(&m.id))
        {
            machine.detached_from.get_or_insert_default();
        }
        if !plan.policy.cloud_only {
            let active = fleet.pools.iter().filter(|pool| watched.contains(&pool.name));
            let mut balancers: BTreeSet<_> = active.flat_map(|pool| &pool.balancers).collect();
            balancers.retain(|balancer| !self.denied_balancers.contains(balancer));
            let read = balancers.iter().map(|balancer| async move {
                match world.targets(balancer).await {
                    // The plan has said that load balancers are skipped.
                    Err(fault) if fault.kind == FaultKind::Denied && !plan.policy.fail_on_drain_error => {
                        Ok(Err(Unseen))
                    }
                    other => other.map(Ok),
                }
            });
            let readings = try_join_all(read).await?;
            self.targets.clear();
            for (balancer, reading) in balancers.into_iter().cloned().zip(readings) {
                match reading {
                    Ok(targets) => _ = self.targets.insert(balancer, targets),
                    Err(Unseen) => _ = self.denied_balancers.insert(balancer),
                }
            }
        } else if plan.groups.iter().any(|group| group.open && group.role == Role::ControlPlane) {
            // Volumes only add a check. An older reading lacks the new instances, so it permits nothing.
            if let Ok(holders) = world.etcd_volume_holders().await {
                self.etcd_volumes = Some(holders);
            }
        }
        self.fleet = Some(fleet);
        self.polled = Some(Instant::now());
        self.polls_since_change += 1;
        Ok(())
    }
}

/// The Leases of the selected Nodes that have gone silent. Where they cannot be read, the node
/// controller's verdict on the same Leases stands alone.
async fn heartbeats(world: &impl World, plan: &Plan, snapshot: &Snapshot) -> BTreeMap<NodeName, String> {
    let nodes = plan.going(snapshot).filter_map(|(_, instance)| instance.node.as_ref());
    let silent = nodes.filter(|node| node.ready_status() == "Unknown");
    let read =
        silent.map(|node| async move { Some((node.name.clone(), world.heartbeat(&node.name).await.ok()??)) });
    join_all(read).await.into_iter().flatten().collect()
}
