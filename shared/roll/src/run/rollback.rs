//! The parts of a rollback that lie outside the loop: putting the old nodes back, and saying what is left.

use std::{collections::BTreeMap, time::Duration};

use kops_model::{
    Role, Standing,
    snapshot::{Group, Instance, Snapshot},
};
use tokio::time::Instant;

use super::{EarlyExit, Run, cleanup::CleanupReport, retry::retry_until};
use crate::{
    clients::{Cluster, Leases},
    event::Subject,
    frontend::Frontend,
    plan::is_new,
    preflight::{budget_that_holds, way_out},
    report::DetailedEvent,
};

/// How long the requests that put the old nodes back may keep failing.
const RESTORE_TIMEOUT: Duration = Duration::from_mins(1);

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// The record comes first, so that no roll takes these nodes again even if we crash.
    pub(super) async fn restore_old_nodes(&mut self) -> Result<(), EarlyExit> {
        let (plan, deadline) = (self.plan, Instant::now() + RESTORE_TIMEOUT);
        let restore = async {
            if let Some(lock) = self.lock {
                retry_until(deadline, || lock.save(plan.record.to_annotation())).await?;
            }
            let snapshot = self.read_for_cleanup(deadline).await?;
            let old: Vec<_> = plan.restored.iter().filter_map(|it| snapshot.instance(&it.instance)).collect();
            let mut out_of_balancers = old.clone();
            out_of_balancers
                .retain(|(_, instance)| self.was_drained(instance) || self.may_be_detached(instance));
            // The marks go last, since they tell the next run that a node may be out of its load balancers.
            let notes = self.restore_backends(&out_of_balancers, deadline).await;
            let mut report = CleanupReport { notes, is_incomplete: false };
            self.unmark_nodes(&old, deadline, &mut report).await;
            for note in &report.notes {
                self.warn(note.clone());
            }
            for subject in plan.restored.iter().filter(|_| !report.is_incomplete) {
                self.frontend.emit_detailed(DetailedEvent::Restored(subject.clone()));
            }
            Ok::<_, kops_model::Fault>(())
        };
        self.interruptible(restore).await?.map_err(|fault| EarlyExit::Failed(fault.to_string()))?;
        for group in plan.groups_to_replace() {
            self.state.group_mut(&group.name);
        }
        Ok(())
    }

    /// Nothing replaces a detached instance, so a group that loses an old node stays short.
    fn note_on_shortage(&self, group: &Group) -> Option<String> {
        let is_ready =
            |it: &&Instance| it.standing != Standing::Leaving && it.node.iter().any(|node| node.is_ready());
        let (cordoned, serving): (Vec<_>, Vec<_>) = group
            .instances
            .iter()
            .filter(is_ready)
            .partition(|it| self.state.phase(&it.id).is_being_removed());
        let node = cordoned.first()?.node_name()?;
        (serving.len() < self.plan.nodes_to_leave_in_service(group)).then(|| {
            format!(
                "{} has only {} of {} nodes in service. If a new node is better than none: kubectl uncordon {node}",
                group.name(),
                serving.len(),
                group.desired()
            )
        })
    }

    /// The roll's new workers that are still in service, and notes on what the operator has to do.
    pub(super) fn left_by_rollback(&self, snapshot: &Snapshot) -> (Vec<Subject>, Vec<String>) {
        let (plan, mut left, mut notes) = (self.plan, Vec::new(), Vec::new());
        for group in snapshot.groups.iter().filter(|group| plan.record.groups.contains(group.name())) {
            let staying = group.instances.iter().filter(|instance| {
                instance.standing != Standing::Leaving
                    && is_new(&plan.record, instance)
                    && !self.state.phase(&instance.id).is_being_removed()
            });
            let (joined, not_joined): (Vec<_>, Vec<_>) =
                staying.map(|instance| Subject::new(group, instance)).partition(|it| it.node.is_some());
            let list =
                |all: &[Subject]| all.iter().map(|it| it.instance.as_str()).collect::<Vec<_>>().join(", ");
            if !joined.is_empty() {
                let why = if self.has_wound_down {
                    ", since no old node can take over. Only a roll replaces those"
                } else {
                    ""
                };
                notes.push(format!("{} still has {} in service{why}.", group.name(), list(&joined)));
            }
            if group.role() != Role::Bastion && !not_joined.is_empty() {
                notes.push(format!(
                    "If {} should join the cluster after all, run the rollback again.",
                    list(&not_joined)
                ));
            }
            notes.extend(self.note_on_shortage(group));
            if group.role() == Role::Node {
                left.extend(joined);
            }
        }
        let mut held = BTreeMap::<_, Vec<_>>::new();
        let context = self.context(snapshot, Instant::now());
        for (_, instance) in
            plan.instances_to_replace(snapshot).filter(|(_, it)| self.state.drain(&it.id).is_some())
        {
            for pod in
                context.pods_on(instance).filter(|pod| !pod.stays_with_node() && !context.is_evicted(pod))
            {
                if let Some(budget) = budget_that_holds(snapshot, pod) {
                    held.entry(budget.to_string()).or_default().push(&**pod);
                }
            }
        }
        for (budget, pods) in held {
            notes.push(format!(
                "Budget {budget} holds {} pod(s) that are not ready; {}",
                pods.len(),
                way_out(&pods)
            ));
        }
        (left, notes)
    }
}
