//! Keeps drained instances, and begins and ends a group's soak.

use kops_model::{GroupName, duration, snapshot::Snapshot};
use tokio::time::Instant;

use super::{EarlyExit, Run, execute::ActionError};
use crate::{
    clients::{Cluster, Leases},
    event::Subject,
    frontend::Frontend,
    report::DetailedEvent,
    state::Soak,
};

/// Each restart gives a soak its whole time again, so without this limit it might never end.
const MAX_SOAK_RESTARTS: u32 = 4;

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    pub(super) async fn keep(&mut self, snapshot: &Snapshot, subject: &Subject) -> Result<(), ActionError> {
        let replacement = self.name_replacement(snapshot, subject);
        self.state.record_kept(subject, self.plan, Instant::now());
        self.timers.forget_drain(&subject.instance);
        self.estimate.replaced(&subject.group, self.began.elapsed());
        self.remember(&replacement);
        let saved = self.save_record(snapshot).await;
        self.frontend.emit_detailed(DetailedEvent::Kept(replacement));
        saved?;
        Ok(self.prompt().await?)
    }

    pub(super) fn begin_soak(&mut self, snapshot: &Snapshot, name: &GroupName) {
        let context = self.context(snapshot, Instant::now());
        let ready_nodes = snapshot.group(name).map_or(0, |group| context.count_ready_new_members(group));
        self.state.group_mut(name).soak = Some(Soak::new(snapshot.taken, ready_nodes));
        self.timers.restart_for_group(name);
        let seconds = self.plan.soak().unwrap_or_default().as_secs();
        self.frontend.emit_detailed(DetailedEvent::Soaking { group: name.clone(), seconds });
    }

    pub(super) fn pass_soak(&mut self, name: &GroupName) {
        self.state.group_mut(name).soak.iter_mut().for_each(|soak| soak.has_passed = true);
    }

    /// Fails once a group has stopped being healthy too often for its soak.
    pub(super) fn check_soaks_are_steady(&self) -> Result<(), EarlyExit> {
        let mut soaks =
            self.state.groups.iter().filter_map(|(name, group)| Some((name, group.soak.as_ref()?)));
        let Some((name, soak)) = soaks.find(|(_, soak)| soak.restarts > MAX_SOAK_RESTARTS) else {
            return Ok(());
        };
        Err(EarlyExit::Failed(format!(
            "{name} did not stay healthy for {} in {} tries; the last time, it had to wait for {}",
            duration::show(self.plan.soak().unwrap_or_default()),
            soak.restarts,
            soak.last_problem
        )))
    }
}
