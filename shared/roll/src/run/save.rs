//! Keeps in the Lease what a rerun must know.

use kops_model::{Fault, InstanceId, snapshot::Snapshot};

use super::Run;
use crate::{
    clients::{Cluster, Leases},
    event::Outcome,
    frontend::Frontend,
    record::Record,
};

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// Stores the record if it has changed. This comes before each action, so that a crash during the
    /// action finds the record up to date.
    pub(super) async fn save_record(&mut self, snapshot: &Snapshot) -> Result<(), Fault> {
        let Some(lock) = self.lock else { return Ok(()) };
        self.owe_hooks_for_drains(snapshot);
        lock.save(self.record().to_annotation()).await
    }

    /// The record that stays in the Lease after the run.
    pub(super) fn final_record(&self, outcome: Outcome) -> Option<String> {
        let (plan, record) = (self.plan, self.record());
        if plan.steering.rollback {
            record.to_annotation()
        } else if outcome == Outcome::Done && self.has_left_work() {
            self.partial_record(record).to_annotation()
        } else if outcome == Outcome::Done {
            let rest = plan.record_when_done(record.clone())?;
            // Were the selection forgotten here, a rerun with `--force` would replace the control plane again.
            let keeps_selection = plan.next_stage_has_work && rest.groups.is_empty();
            if keeps_selection { unfinished_selection(&record) } else { rest }.to_annotation()
        } else if plan.policy.is_abort() {
            // A second abort needs the baseline to judge the instances that this one has kept.
            record.without_force().to_annotation()
        } else if self.has_written.get()
            || record.owed_hooks != plan.record.owed_hooks
            || record.steered != plan.record.steered
        {
            record.to_annotation()
        } else {
            plan.stored_record()
        }
    }

    /// What is left of `record` after a run that reached its limit. If nothing is half done, the next run
    /// may take the cluster as it finds it, and needs only what `--force` or `--instance` selected.
    fn partial_record(&self, record: Record) -> Record {
        let (plan, steered) = (self.plan, &record.steered);
        let has_loose_ends = self.state.instances().any(|(_, it)| it.has_begun && !it.phase.is_gone())
            || record
                .groups
                .iter()
                .any(|name| plan.group(name).is_none() || steered.has_set_aside_any_of(name))
            || !record.owed_hooks.is_empty();
        if has_loose_ends { record } else { unfinished_selection(&record) }
    }

    fn record(&self) -> Record {
        let (plan, state) = (self.plan, &self.state);
        let mut record = plan.record.clone();
        // A rollback judges by the roll's baseline, and must not change it.
        if self.last_reading.is_some() && !plan.steering.rollback {
            record.baseline.unready_pods = state.allowance.to_save();
            record.baseline.healthy_backends = state.balancers.usually_healthy.clone();
            record.moved = state.new_nodes.moved.latest();
            record.failing = state.new_nodes.failing_revisions();
        }
        if self.after_replace_is_owed() {
            record.owed_hooks = state.after_replace.owed.clone();
        }
        for (id, instance) in state.instances() {
            if instance.surge.is_reserved() && !plan.surge_detaches() {
                record.surging.insert(id.clone());
            }
            if instance.phase.is_being_removed() && plan.cloud.reuses_names && !plan.steering.rollback {
                record.draining.insert(id.clone());
            }
        }
        for group in &plan.groups {
            let kept = group.selected().filter(|instance| state.instance(&instance.id).was_kept);
            record.steered.kept.extend(kept.map(|instance| (instance.id.clone(), group.name.clone())));
            if state.soak_has_passed(&group.name) {
                record.steered.soaked.insert(group.name.clone());
            }
        }
        let still_exists =
            |id: &InstanceId| plan.initial_instances.contains(id) && !state.phase(id).is_terminated();
        record.surging.retain(still_exists);
        record.draining.retain(still_exists);
        record.steered.kept.retain(|id, _| still_exists(id));
        record.steered.rejected.retain(|id, _| still_exists(id));
        record
    }
}

/// A record of only what `--force` or `--instance` selected, for a later run to finish.
fn unfinished_selection(record: &Record) -> Record {
    let mut selection = record.only_selection(record.began);
    selection.steered.partial = selection.forced.is_some() || !selection.chosen.is_empty();
    selection
}
