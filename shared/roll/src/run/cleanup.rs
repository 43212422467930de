//! Puts surviving nodes back in service, however a run ends, and says what is left.

use std::time::Duration;

use kops_model::{
    Fault, Group, Instance, KubeView, Reason, Snapshot, Standing,
    fleet::{Balancer, TargetState},
    marks::{self, Mark},
    node::Node,
};
use tokio::time::{Instant, sleep};

use super::Run;
use crate::{
    event::Subject,
    memory::CLOUD_LAG,
    world::{Operator, World},
};

/// How long the cleanup as a whole waits for requests to stop failing.
const PATIENCE: Duration = Duration::from_secs(25);

pub(super) struct Tidied {
    /// Whether everything that should have been undone was.
    pub(super) complete: bool,
    pub(super) notes: Vec<String>,
    deadline: Instant,
}

impl Tidied {
    fn miss(&mut self, note: String) {
        self.complete = false;
        self.notes.push(note);
    }

    /// Repeats `request` while it fails in a way that may pass.
    async fn insist<T>(&self, mut request: impl AsyncFnMut() -> Result<T, Fault>) -> Result<T, Fault> {
        let mut tries = 0;
        loop {
            tries += 1;
            match request().await {
                Err(fault) if fault.may_pass() && (tries < 2 || Instant::now() < self.deadline) => {
                    sleep(Duration::from_millis(500)).await
                }
                result => return result,
            }
        }
    }
}

impl<W: World, O: Operator> Run<'_, W, O> {
    pub(super) async fn tidy(&mut self, error: Option<&str>) -> Tidied {
        let mut tidied = Tidied { complete: true, notes: Vec::new(), deadline: Instant::now() + PATIENCE };
        let snapshot = match self.read_for_cleanup(&tidied).await {
            Ok(snapshot) => snapshot,
            Err(fault) => {
                tidied.miss(format!(
                    "Marks may remain on nodes, since we {fault}. `abort --yes` removes them."
                ));
                return tidied;
            }
        };
        let abort = self.plan.policy.selection.abort;
        let (mut restored, mut stale_tags) = (0, Vec::new());
        for (group, instance) in
            snapshot.instances().filter(|(_, instance)| instance.standing != Standing::Leaving)
        {
            let id = &instance.id;
            if self.memory.ended.contains(id) {
                continue;
            }
            if self.memory.ending.contains(id) {
                tidied.miss(format!("{id} is drained and may be terminating, so it stays cordoned."));
                continue;
            }
            let drained = self.memory.drains.contains_key(id)
                || instance.node.as_ref().is_some_and(|node| node.bears(Mark::Drain));
            let detached = instance.standing == Standing::Detached || self.memory.detached.contains(id);
            if drained || detached || self.memory.detaching.contains_key(id) {
                self.register(group, instance, &mut tidied).await;
            }
            if let Some(error) = error.filter(|_| drained) {
                self.announce(&snapshot, &Subject::of(group, instance), "RollingUpdateFailed", error, true)
                    .await;
            }
            restored += usize::from(self.unmark(group, instance, &mut tidied).await);
            if detached {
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
            self.untag(&stale_tags, &mut tidied).await;
        }
        if restored > 0 && (error.is_some() || abort || self.memory.ended.len() < self.plan.to_replace()) {
            tidied.notes.insert(0, format!("Removed the roll's marks from {restored} node(s)."));
        }
        tidied
    }

    /// Current Nodes, with the cloud as it is or else as it was last seen.
    async fn read_for_cleanup(&self, tidied: &Tidied) -> Result<Snapshot, Fault> {
        let (world, plan) = (self.world, self.plan);
        let fleet = world.fleet().await;
        let mut kube = None;
        if !plan.policy.cloud_only {
            kube = Some(KubeView {
                nodes: tidied.insist(async || world.nodes().await).await?,
                ..KubeView::default()
            });
        }
        let now = self.operator.wall_clock();
        match fleet {
            Ok(fleet) => Ok(Snapshot::join(plan.specs.clone(), Some(&fleet), kube, now)),
            Err(fault) => self.observer.recall(plan, kube, now).ok_or(fault),
        }
    }

    /// Says whether the instance's Node had marks, and now has none.
    async fn unmark(&mut self, group: &Group, instance: &Instance, tidied: &mut Tidied) -> bool {
        let Some(node) = &instance.node else { return false };
        let mut result = Ok(false);
        if !node.marks().is_empty() {
            result = tidied.insist(async || self.patch(&node.name, Node::unmarking).await).await;
        } else if self.plan.untaints(group, node) {
            // kOps keeps no record of its marks. The taint can only be a roll's, but a cordon may be anyone's.
            result = tidied.insist(async || self.patch(&node.name, |node| node.tainting(false)).await).await;
            if node.unschedulable {
                let (name, label) = (&node.name, marks::EXCLUDE_LABEL);
                tidied.notes.push(format!(
                    "{name} is cordoned. If kOps did that, run: kubectl uncordon {name}; kubectl label node {name} {label}-"
                ));
            }
        }
        result.unwrap_or_else(|fault| {
            tidied.miss(format!(
                "Node {} keeps its marks, since we {fault}. `abort --yes` removes them.",
                node.name
            ));
            false
        })
    }

    async fn register(&mut self, group: &Group, instance: &Instance, tidied: &mut Tidied) {
        let (world, id) = (self.world, &instance.id);
        for balancer in group.balancers().iter().filter(|_| !self.plan.policy.cloud_only) {
            let result = tidied.insist(async || {
                self.clear_to_write()?;
                world.register(balancer, id).await
            });
            let Err(fault) = result.await else { continue };
            // Where deregistering was denied too, the instance never left.
            let targets = world.targets(balancer).await.unwrap_or_default();
            if !targets.iter().any(|target| &target.id == id && target.state == TargetState::Healthy) {
                let command = match balancer {
                    Balancer::TargetGroup(arn) => {
                        format!("aws elbv2 register-targets --target-group-arn {arn} --targets Id={id}")
                    }
                    Balancer::Classic(name) => {
                        format!(
                            "aws elb register-instances-with-load-balancer --load-balancer-name {name} --instances {id}"
                        )
                    }
                };
                tidied.miss(format!("{id} is out of {balancer}, since we {fault}. Run: {command}"));
            }
        }
    }

    /// Removes the tag from instances that a run tagged and did not get to detach. Without its tag a
    /// detached instance could not be found again, so a second, later reading must agree.
    async fn untag(&mut self, ids: &[&kops_model::InstanceId], tidied: &mut Tidied) {
        let world = self.world;
        sleep(CLOUD_LAG).await;
        let fleet = world.fleet().await.unwrap_or_default();
        let attached = fleet
            .pools
            .iter()
            .flat_map(|pool| &pool.members)
            .filter(|member| member.lifecycle == "InService");
        let attached: Vec<_> = attached.map(|member| &member.id).collect();
        for id in ids {
            let untag = async || {
                self.clear_to_write()?;
                world.untag_detached(id).await
            };
            if !attached.contains(id) || tidied.insist(untag).await.is_err() {
                tidied.miss(format!("{id} keeps its detach tag, so the next roll replaces it."));
            }
        }
    }
}
