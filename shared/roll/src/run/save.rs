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
        if outcome == Outcome::Done {
            plan.record_when_done(record)
        } else if plan.policy.is_abort() {
            // A second abort needs the baseline to judge the instances that this one has kept.
            record.without_force().to_annotation()
        } else if self.has_written.get() || record.owed_hooks != plan.record.owed_hooks {
            record.to_annotation()
        } else {
            plan.stored_record()
        }
    }

    fn record(&self) -> Record {
        let (plan, state) = (self.plan, &self.state);
        let mut record = plan.record.clone();
        if self.last_reading.is_some() {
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
            if instance.phase.is_being_removed() && plan.cloud.reuses_names {
                record.draining.insert(id.clone());
            }
        }
        let still_exists =
            |id: &InstanceId| plan.initial_instances.contains(id) && !state.phase(id).is_terminated();
        record.surging.retain(still_exists);
        record.draining.retain(still_exists);
        record
    }
}
