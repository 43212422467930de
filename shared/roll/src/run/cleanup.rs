//! Puts surviving nodes back in service, however a run ends, and says what is left.

use std::time::Duration;

use futures::{StreamExt, future::join_all, stream};
use kops_model::{
    Fault, Group, Instance, InstanceId, KubeView, NodeName, Reason, Snapshot, Standing,
    fleet::Power,
    marks::{self, Mark},
    node::Node,
};
use tokio::time::{Instant, sleep, timeout};

use super::Run;
use crate::{
    event::Subject,
    memory::CLOUD_LAG,
    world::{Operator, World},
};

/// How long the cleanup as a whole waits for requests to stop failing.
const PATIENCE: Duration = Duration::from_secs(25);
/// How long it waits for the cloud before it makes do with the last reading. Whoever sent a signal may
/// kill us soon, and the cordons must be gone by then.
const CLOUD_PATIENCE: Duration = Duration::from_secs(2);
const PATCHES_AT_ONCE: usize = 32;

/// What the cleanup has to say.
#[derive(Default)]
pub(super) struct Tidied {
    /// Whether something that should have been put back was not.
    pub(super) incomplete: bool,
    pub(super) notes: Vec<String>,
}

impl Tidied {
    fn miss(&mut self, note: String) {
        self.incomplete = true;
        self.notes.push(note);
    }
}

/// Repeats `request` until `deadline` while it fails in a way that may pass.
pub(super) async fn insist<T>(
    deadline: Instant,
    mut request: impl AsyncFnMut() -> Result<T, Fault>,
) -> Result<T, Fault> {
    let mut tries = 0;
    loop {
        tries += 1;
        match request().await {
            Err(fault) if fault.may_pass() && (tries < 2 || Instant::now() < deadline) => {
                sleep(Duration::from_millis(500)).await
            }
            result => return result,
        }
    }
}

impl<W: World, O: Operator> Run<'_, W, O> {
    pub(super) async fn tidy(&self, error: Option<&str>) -> Tidied {
        let (mut tidied, deadline) = (Tidied::default(), Instant::now() + PATIENCE);
        let snapshot = match self.read_for_cleanup(deadline).await {
            Ok(snapshot) => snapshot,
            Err(fault) => {
                tidied.miss(format!(
                    "Nodes may still be cordoned and out of their load balancers, since we {fault}. \
                     `abort --yes` puts them back."
                ));
                return tidied;
            }
        };
        let memory = &self.memory;
        let mut survivors = Vec::new();
        for (group, instance) in snapshot.instances() {
            let id = &instance.id;
            if memory.ended.contains(id) {
                tidied.notes.extend(held_by_hook(group, instance));
            } else if instance.standing != Standing::Leaving && memory.ending.contains(id) {
                tidied.miss(format!("{id} is drained and may be terminating, so it stays cordoned."));
            } else if instance.standing != Standing::Leaving {
                survivors.push((group, instance));
            }
        }
        let is_drained = |instance: &Instance| {
            memory.drains.contains_key(&instance.id)
                || instance.node.as_ref().is_some_and(|node| node.bears(Mark::Drain))
        };
        let is_detached = |instance: &Instance| {
            instance.standing == Standing::Detached || memory.detached.contains(&instance.id)
        };
        let mut taken_out = survivors.clone();
        taken_out.retain(|(_, i)| is_drained(i) || is_detached(i) || memory.detaching.contains_key(&i.id));

        let (restored, still_out) = futures::join!(
            self.unmark_all(&survivors, deadline, &mut tidied),
            self.restore_targets(&taken_out, deadline)
        );
        still_out.into_iter().for_each(|note| tidied.miss(note));
        if let Some(error) = error {
            let drained = survivors.iter().filter(|(_, instance)| is_drained(instance));
            let subjects: Vec<_> = drained.map(|(group, instance)| Subject::of(group, instance)).collect();
            join_all(
                subjects.iter().map(|it| self.announce(&snapshot, it, "RollingUpdateFailed", error, true)),
            )
            .await;
        }

        let abort = self.plan.policy.selection.abort;
        let mut stale_tags = Vec::new();
        for (group, instance) in survivors {
            let id = &instance.id;
            if is_detached(instance) {
                let note = format!(
                    "{id} is detached from {} and still running; the next roll replaces it.",
                    group.name()
                );
                if abort { tidied.miss(note) } else { tidied.notes.push(note) }
            } else if abort && instance.reasons.contains(&Reason::Detached) {
                stale_tags.push(id);
            }
        }
        if !stale_tags.is_empty() {
            self.untag(&stale_tags, deadline, &mut tidied).await;
        }
        if restored > 0 && (error.is_some() || abort || memory.ended.len() < self.plan.to_replace()) {
            tidied.notes.insert(0, format!("Removed the roll's marks from {restored} node(s)."));
        }
        tidied
    }

    /// Puts back the nodes that an earlier run half drained and that this one leaves alone. Their groups
    /// may need them before they can spare another node.
    pub(super) async fn restore_unselected(&self) {
        let plan = self.plan;
        let is_marked = |node: &NodeName| plan.marked.contains(node);
        if plan.to_replace() == 0
            || !plan
                .instances()
                .any(|i| !i.selected && i.needs_update && i.node.as_ref().is_some_and(is_marked))
        {
            return;
        }
        // Whatever fails here is tried again, and reported, by the cleanup at the end.
        let deadline = Instant::now() + PATIENCE;
        let Ok(snapshot) = self.read_for_cleanup(deadline).await else { return };
        let half_drained = snapshot.instances().filter(|(_, instance)| {
            instance.reasons.contains(&Reason::HalfDrained) && !plan.targets.contains(&instance.id)
        });
        let half_drained: Vec<_> = half_drained.collect();
        // The mark is how the cleanup knows that a node may be out of its load balancers.
        if self.restore_targets(&half_drained, deadline).await.is_empty() {
            self.unmark_all(&half_drained, deadline, &mut Tidied::default()).await;
        }
    }

    /// Current Nodes, with the cloud as it is or else as it was last seen.
    async fn read_for_cleanup(&self, deadline: Instant) -> Result<Snapshot, Fault> {
        let (world, plan) = (self.world, self.plan);
        let kube = async {
            if plan.policy.cloud_only {
                return Ok(None);
            }
            let nodes = insist(deadline, async || world.nodes().await).await?;
            Ok::<_, Fault>(Some(KubeView { nodes, ..KubeView::default() }))
        };
        let no_pools = Default::default();
        let (fleet, kube) = futures::join!(timeout(CLOUD_PATIENCE, world.fleet_watching(&no_pools)), kube);
        let (kube, now) = (kube?, self.operator.wall_clock());
        let fleet = match fleet {
            Ok(Ok(fleet)) => fleet,
            _ => match self.observer.recall(plan, kube.clone(), now) {
                Some(snapshot) => return Ok(snapshot),
                None => insist(deadline, async || world.fleet().await).await?,
            },
        };
        Ok(Snapshot::join(plan.specs.clone(), Some(&fleet), kube, now))
    }

    /// Removes our marks, cordons first. Returns how many Nodes had some and now have none.
    async fn unmark_all(
        &self,
        survivors: &[(&Group, &Instance)],
        deadline: Instant,
        tidied: &mut Tidied,
    ) -> usize {
        let nodes =
            survivors.iter().filter_map(|(group, instance)| Some((*group, instance.node.as_deref()?)));
        let mut marked: Vec<_> = nodes
            .filter(|(group, node)| !node.marks().is_empty() || self.plan.untaints(group, node))
            .collect();
        marked.sort_by_key(|(_, node)| !node.unschedulable);
        let unmark = async |node: &Node| {
            // kOps keeps no record of its marks. The taint can only be a roll's, but a cordon may be anyone's.
            let change =
                if node.marks().is_empty() { |node: &Node| node.tainting(false) } else { Node::unmarking };
            insist(deadline, async || self.patch_from(node.clone(), change).await).await
        };
        let patches = stream::iter(&marked).map(|(_, node)| unmark(node));
        let results: Vec<_> = patches.buffered(PATCHES_AT_ONCE).collect().await;
        let mut restored = 0;
        for ((_, node), result) in marked.into_iter().zip(results) {
            let (name, label) = (&node.name, marks::EXCLUDE_LABEL);
            match result {
                Ok(changed) => restored += usize::from(changed),
                Err(fault) => tidied.miss(format!(
                    "Node {name} keeps its marks, since we {fault}. `abort --yes` removes them."
                )),
            }
            if node.marks().is_empty() && node.unschedulable {
                tidied.notes.push(format!(
                    "{name} is cordoned. If kOps did that, run: kubectl uncordon {name}; kubectl label node {name} {label}-"
                ));
            }
        }
        restored
    }

    /// Removes the tag from instances that a run tagged and did not get to detach. Without its tag a
    /// detached instance could not be found again, so a second, later reading must show it in its pool.
    async fn untag(&self, ids: &[&InstanceId], deadline: Instant, tidied: &mut Tidied) {
        let world = self.world;
        sleep(CLOUD_LAG).await;
        let fleet = insist(deadline, async || world.fleet().await).await;
        for id in ids {
            let is_attached = fleet.as_ref().is_ok_and(|fleet| {
                let mut members = fleet.pools.iter().flat_map(|pool| &pool.members);
                members.any(|member| member.id == **id && member.lifecycle == "InService")
            });
            if !is_attached
                || insist(deadline, async || self.write(world.untag_detached(id)).await).await.is_err()
            {
                tidied.miss(format!("{id} keeps its detach tag, so the next roll replaces it."));
            }
        }
    }
}

/// The note for an instance that we terminated and that a lifecycle hook keeps running.
fn held_by_hook(group: &Group, instance: &Instance) -> Option<String> {
    if instance.power != Power::Running || instance.lifecycle != "Terminating:Wait" {
        return None;
    }
    let hooks = group.pool.iter().flat_map(|pool| &pool.termination_hooks);
    let names: String = hooks.map(|hook| format!(" {hook}")).collect();
    Some(format!(
        "{} is drained and still running: lifecycle hook{names} holds it in Terminating:Wait.",
        instance.id
    ))
}
