//! Puts the surviving nodes back in service, however a run ends, and says what is left.

use std::time::Duration;

use futures::{StreamExt, future::join_all, stream};
use kops_model::{
    Fault, InstanceId, KubeView, Standing,
    cloud::{Membership, Power},
    marks::{self, Mark},
    node::Node,
    snapshot::{Group, Instance, Reason, Snapshot},
};
use kops_provider::Reading;
use tokio::time::{Instant, sleep, timeout};

use super::{Run, nodes::NodeEvent, retry::retry_until};
use crate::{
    clients::{Cluster, Leases},
    event::{Outcome, Subject},
    frontend::Frontend,
    record::{Record, Steered},
    state::{CLOUD_LAG, Phase},
    steering::Task,
};

/// How long the cleanup as a whole waits for requests to stop failing.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(25);
/// How long it waits for the cloud before it uses the last reading instead. Whoever sent a signal may
/// kill us soon, and the cordons must be gone by then.
const CLOUD_READ_TIMEOUT: Duration = Duration::from_secs(2);
const CONCURRENT_PATCHES: usize = 32;

/// What the cleanup has to say.
#[derive(Default)]
pub(super) struct CleanupReport {
    /// Whether something that should have been put back was not.
    pub(super) is_incomplete: bool,
    pub(super) notes: Vec<String>,
}

impl CleanupReport {
    fn left_behind(&mut self, note: String) {
        self.is_incomplete = true;
        self.notes.push(note);
    }
}

type Survivor<'a> = (&'a Group, &'a Instance);

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// `error` is why the run failed, if it did.
    pub(super) async fn clean_up(&self, outcome: Outcome, error: Option<&str>) -> CleanupReport {
        let (mut report, deadline) = (CleanupReport::default(), Instant::now() + CLEANUP_TIMEOUT);
        let snapshot = match self.read_for_cleanup(deadline).await {
            Ok(snapshot) => snapshot,
            Err(fault) => {
                report.left_behind(format!(
                    "Nodes may still be cordoned and out of their load balancers, since we {fault}. \
                     `abort --yes` puts them back."
                ));
                return report;
            }
        };
        let mut survivors = self.find_survivors(&snapshot, &mut report);
        let steered = self.steered_at_end(outcome);
        self.note_kept(&survivors, &steered, &mut report);
        survivors.retain(|(_, instance)| !self.stays_set_aside(instance, &steered));
        let mut out_of_balancers = survivors.clone();
        out_of_balancers.retain(|(_, instance)| self.was_drained(instance) || self.may_be_detached(instance));
        let mut to_unmark = survivors.clone();
        if self.plan.cloud.reuses_names {
            // The cloud may recreate such a machine, and the new one would inherit the Node with its marks.
            to_unmark.extend(snapshot.instances().filter(|(_, instance)| {
                instance.standing == Standing::Leaving
                    && !self.state.phase(&instance.id).termination_was_requested()
            }));
        }
        let (unmarked, still_out) = futures::join!(
            self.unmark_nodes(&to_unmark, deadline, &mut report),
            self.restore_backends(&out_of_balancers, deadline)
        );
        for note in still_out {
            report.left_behind(note);
        }
        if let Some(error) = error {
            let drained = survivors.iter().filter(|(_, instance)| self.was_drained(instance));
            let subjects: Vec<_> = drained.map(|(group, instance)| Subject::new(group, instance)).collect();
            join_all(subjects.iter().map(|it| self.record_event(&snapshot, it, NodeEvent::Failed(error))))
                .await;
        }
        // The note on kept instances has named them, and a rollback leaves the old ones detached on purpose.
        survivors.retain(|(_, it)| self.plan.policy.is_abort() || !steered.kept.contains_key(&it.id));
        if !self.plan.steering.rollback {
            self.clean_up_surges(&survivors, deadline, &mut report).await;
        }

        let terminated =
            self.state.instances().filter(|(_, instance)| instance.phase.is_terminated()).count();
        let is_unfinished =
            error.is_some() || self.plan.policy.is_abort() || terminated < self.plan.to_replace();
        if unmarked > 0 && is_unfinished && !self.plan.steering.rollback {
            report.notes.insert(0, format!("Removed the roll's marks from {unmarked} node(s)."));
        }
        report
    }

    /// What the record will say of soaks and rollbacks after a run that ends with `outcome`.
    fn steered_at_end(&self, outcome: Outcome) -> Steered {
        let record = self.final_record(outcome).as_deref().and_then(Record::parse);
        record.map(|record| record.steered).unwrap_or_default()
    }

    /// Whether `instance` keeps its marks and stays out of its load balancers.
    ///
    /// What a rollback has turned down always does. A kept instance goes back into service unless we know that
    /// its group does not need it: after a stop, which waits for the replacements, or if the run left it alone.
    fn stays_set_aside(&self, instance: &Instance, steered: &Steered) -> bool {
        let (plan, id) = (self.plan, &instance.id);
        steered.rejected.contains_key(id)
            || plan.task() == Task::Roll
                && steered.kept.contains_key(id)
                && (!plan.is_selected(instance) || self.has_wound_down && self.state.phase(id).is_kept())
    }

    fn note_kept(&self, survivors: &[Survivor<'_>], steered: &Steered, report: &mut CleanupReport) {
        let kept =
            survivors.iter().map(|(_, instance)| &instance.id).filter(|id| steered.kept.contains_key(*id));
        let kept: Vec<_> = kept.map(InstanceId::as_str).collect();
        if !kept.is_empty() && self.plan.task() == Task::Roll {
            report.notes.push(format!(
                "{} old instance(s) are kept as a way back: {}.",
                kept.len(),
                kept.join(", ")
            ));
        }
    }

    /// The instances that go on running. Reports those that are neither surely gone nor fit to go on.
    fn find_survivors<'a>(&self, snapshot: &'a Snapshot, report: &mut CleanupReport) -> Vec<Survivor<'a>> {
        let mut survivors = Vec::new();
        for (group, instance) in snapshot.instances() {
            let id = &instance.id;
            match self.state.phase(id) {
                Phase::Terminated => {
                    if let Some(holder) = &instance.termination_held_by
                        && instance.power == Power::Running
                    {
                        let state = &instance.state;
                        report.notes.push(format!(
                            "{id} is drained and still running: {holder} holds it in {state}."
                        ));
                    }
                }
                _ if instance.standing == Standing::Leaving => {}
                Phase::Terminating(_) => {
                    report.left_behind(format!(
                        "{id} is drained and may be terminating, so it stays cordoned."
                    ));
                }
                _ if self.has_lost_its_node(instance) => report.left_behind(format!(
                    "{id} is drained and its Node is deleted. Run again, or `abort --yes`, to replace it."
                )),
                Phase::Waiting | Phase::Draining(_) | Phase::Kept(_) | Phase::Vanished => {
                    survivors.push((group, instance))
                }
            }
        }
        survivors
    }

    /// Whether this roll has deleted its Node. A kubelet does not register again while it runs.
    fn has_lost_its_node(&self, instance: &Instance) -> bool {
        let had_node = self.state.drain(&instance.id).is_some_and(|drain| drain.had_node);
        self.plan.cloud.reuses_names && had_node && instance.node.is_none()
            || self.plan.record.has_deleted_node_of(instance)
    }

    pub(super) fn was_drained(&self, instance: &Instance) -> bool {
        self.state.drain(&instance.id).is_some()
            || self.state.phase(&instance.id).is_kept()
            || self.plan.record.keeps(&instance.id)
            || instance.node.as_ref().is_some_and(|node| node.has_mark(Mark::Drain))
    }

    fn has_surge(&self, instance: &Instance) -> bool {
        instance.standing == Standing::Detached || self.state.surge(&instance.id).has_started()
    }

    pub(super) fn may_be_detached(&self, instance: &Instance) -> bool {
        self.plan.surge_detaches()
            && (self.has_surge(instance) || self.state.surge(&instance.id).requested().is_some())
    }

    /// Reports the instances that run beside their replacements. An abort also removes the marks of surges
    /// that never started.
    async fn clean_up_surges(
        &self,
        survivors: &[Survivor<'_>],
        deadline: Instant,
        report: &mut CleanupReport,
    ) {
        let is_abort = self.plan.policy.is_abort();
        let mut only_marked = Vec::new();
        for (group, instance) in survivors {
            let (id, group) = (&instance.id, group.name());
            if self.has_surge(instance) {
                let note =
                    format!("{id} is detached from {group} and still running; the next roll replaces it.");
                // A pool that has grown may recreate the old machine by itself. The new one is not selected,
                // so the group stays too large although this run has done all that it planned.
                let was_recreated = self.plan.cloud.reuses_names && !self.plan.initial_instances.contains(id);
                if is_abort || was_recreated { report.left_behind(note) } else { report.notes.push(note) }
            } else if is_abort && instance.is_marked_for_surge() {
                only_marked.push(id);
            }
        }
        if !only_marked.is_empty() {
            self.remove_surge_marks(&only_marked, deadline, report).await;
        }
    }

    /// Puts back the nodes that an earlier run half drained and that this one leaves alone. Their groups
    /// may need them before they can spare another node.
    pub(super) async fn restore_unselected_nodes(&self) {
        let plan = self.plan;
        let any_may_be_half_drained = plan.instances().any(|it| {
            !it.selected && it.needs_update && it.node.as_ref().is_some_and(|node| plan.marked.contains(node))
        });
        if plan.to_replace() == 0 || !any_may_be_half_drained {
            return;
        }
        // Whatever fails here is tried again, and reported, by the cleanup at the end.
        let deadline = Instant::now() + CLEANUP_TIMEOUT;
        let Ok(snapshot) = self.read_for_cleanup(deadline).await else { return };
        let half_drained: Vec<_> = (snapshot.instances())
            .filter(|(_, instance)| {
                instance.reasons.contains(&Reason::HalfDrained)
                    && !plan.is_selected(instance)
                    && (plan.policy.is_abort() || !plan.record.steered.has_set_aside(&instance.id))
            })
            .collect();
        // The marks go last, since they tell that cleanup that a node may be out of its load balancers.
        if self.restore_backends(&half_drained, deadline).await.is_empty() {
            self.unmark_nodes(&half_drained, deadline, &mut CleanupReport::default()).await;
        }
    }

    /// Current Nodes, with the cloud as it is or else as it was last seen.
    pub(super) async fn read_for_cleanup(&self, deadline: Instant) -> Result<Snapshot, Fault> {
        let (cloud, plan) = (self.clients.cloud, self.plan);
        let read_nodes = async {
            if plan.policy.cloud_only {
                return Ok(None);
            }
            let nodes = retry_until(deadline, || self.clients.kube.nodes()).await?;
            Ok::<_, Fault>(Some(KubeView { nodes, ..KubeView::default() }))
        };
        let quickest = Reading::Poll { watched: &Default::default(), marked: &Default::default() };
        let (fleet, kube) = futures::join!(timeout(CLOUD_READ_TIMEOUT, cloud.fleet(quickest)), read_nodes);
        let (kube, now) = (kube?, self.frontend.wall_clock());
        let fleet = match fleet {
            Ok(Ok(fleet)) => fleet,
            _ => match self.reader.join_last_poll(plan, kube.clone(), now) {
                Some(snapshot) => return Ok(snapshot),
                None => retry_until(deadline, || cloud.fleet(Reading::Repeated)).await?,
            },
        };
        Ok(Snapshot::new(plan.specs.clone(), Some(&fleet), kube, now))
    }

    /// Removes our marks, from cordoned Nodes first. Returns how many Nodes had some and now have none.
    pub(super) async fn unmark_nodes(
        &self,
        survivors: &[Survivor<'_>],
        deadline: Instant,
        report: &mut CleanupReport,
    ) -> usize {
        let mut marked = Vec::new();
        for (group, instance) in survivors {
            marked.extend(instance.node.as_deref().filter(|node| self.plan.has_marks_to_remove(group, node)));
        }
        marked.sort_by_key(|node| !node.unschedulable);
        let patches = stream::iter(&marked).map(|node| {
            // kOps keeps no record of its marks. The taint can only be a roll's, but a cordon may be anyone's.
            let is_from_kops = node.marks().is_empty();
            let change = if is_from_kops { |node: &Node| node.tainting(false) } else { Node::unmarking };
            retry_until(deadline, move || self.patch_node(Node::clone(node), change))
        });
        let results: Vec<_> = patches.buffered(CONCURRENT_PATCHES).collect().await;
        let mut unmarked = 0;
        for (node, result) in marked.into_iter().zip(results) {
            let (name, label) = (&node.name, marks::EXCLUDE_LABEL);
            match result {
                Ok(changed) => unmarked += usize::from(changed),
                Err(fault) => report.left_behind(format!(
                    "Node {name} keeps its marks, since we {fault}. `abort --yes` removes them."
                )),
            }
            if node.marks().is_empty() && node.unschedulable {
                report.notes.push(format!(
                    "{name} is cordoned. If kOps did that, run: kubectl uncordon {name}; kubectl label node {name} {label}-"
                ));
            }
        }
        unmarked
    }

    /// Without its mark a detached instance could never be found again. So a second reading, late enough
    /// to show any detach, must still have the instance in its pool.
    async fn remove_surge_marks(&self, ids: &[&InstanceId], deadline: Instant, report: &mut CleanupReport) {
        let Some(surges) = self.clients.cloud.surges() else { return };
        sleep(CLOUD_LAG).await;
        let fleet = retry_until(deadline, || self.clients.cloud.fleet(Reading::Repeated)).await;
        for id in ids {
            let mut machines = fleet.iter().flat_map(|fleet| &fleet.groups).flat_map(|group| &group.machines);
            let is_in_pool = machines.any(|it| {
                it.id == **id && it.standing == Standing::InService && it.membership == Membership::Listed
            });
            if !is_in_pool || retry_until(deadline, || self.write(surges.unmark(id))).await.is_err() {
                report.left_behind(format!("{id} keeps its detach tag, so the next roll replaces it."));
            }
        }
    }
}
