//! Counts the time for which a soaking group has been healthy.

use kops_model::snapshot::{Group, Snapshot};
use tokio::time::Instant;

use crate::{context::Context, plan::Plan, state::RollState};

impl RollState {
    /// Time counts only while we see the group and run its check. `has_gap` says that reads have failed
    /// since the last reading.
    pub(super) fn observe_soak(
        &mut self,
        snapshot: &Snapshot,
        group: &Group,
        plan: &Plan,
        now: Instant,
        has_gap: bool,
    ) {
        let Some(soak) = self.soak(group.name()).filter(|soak| !soak.has_passed) else { return };
        let health = Context { snapshot, state: self, plan, now }.check_soaks_well(group, soak);
        let is_paused = self.is_paused;
        let Some(soak) = &mut self.group_mut(group.name()).soak else { return };
        if is_paused || has_gap && health.is_ok() {
            soak.stop_clock();
        }
        match health {
            Err(problem) => soak.restart(problem.message),
            Ok(()) if is_paused => {}
            Ok(()) => soak.count_healthy_time(now),
        }
    }
}
