//! Updates the run's state from a reading of the cluster.

mod balancers;
mod drains;
mod health;
mod instances;
mod soaks;

use std::{collections::BTreeSet, time::Duration};

use kops_model::{Standing, snapshot::Snapshot};
use tokio::time::Instant;

use crate::{
    event::Event,
    plan::Plan,
    state::{Readings, RollState},
    workloads::{CriticalWorkloads, NewNodes, UnreadyAllowance},
};

/// If reads fail for longer than this, an instance may have been unhealthy unseen, so `--min-ready` starts again.
const MAX_READING_GAP: Duration = Duration::from_secs(5);

/// How up to date a reading is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freshness {
    /// Kubernetes comes from the watch cache, and the cloud from its last poll. Good enough for waiting.
    Cached,
    /// The cloud, the Nodes, and the pods that matter have all been read just now.
    Consistent,
}

impl RollState {
    /// Takes in a reading, and returns the events that it shows to have happened.
    pub(crate) fn observe(
        &mut self,
        snapshot: &Snapshot,
        freshness: Freshness,
        plan: &Plan,
        now: Instant,
    ) -> Vec<Event> {
        match self.readings {
            None => self.initialize(snapshot, plan, now),
            Some(readings) if readings.interrupted && now > readings.latest + MAX_READING_GAP => {
                self.health.clear()
            }
            Some(_) => {}
        }
        let has_gap = self.readings.is_some_and(|readings| readings.interrupted);
        let first = self.readings.map_or(now, |readings| readings.first);
        self.readings = Some(Readings { first, latest: now, interrupted: false });

        self.observe_health(snapshot, plan, now);
        self.evicted.observe(snapshot, now);
        self.observe_surges(snapshot, plan, now);
        let mut events = self.observe_departures(snapshot, plan, now);
        events.extend(self.observe_drains(snapshot, freshness, plan, now));
        self.observe_beginnings(plan);
        self.observe_workloads(snapshot, plan, now);
        for group in &snapshot.groups {
            if self.is_rolling(group.name()) {
                self.observe_balancers(snapshot, group, plan, now);
                self.observe_replacements(snapshot, group, plan, now);
                self.observe_soak(snapshot, group, plan, now, has_gap);
            }
        }
        events
    }

    /// Takes over what an earlier run left, or else notes how the cluster is before the roll.
    fn initialize(&mut self, snapshot: &Snapshot, plan: &Plan, now: Instant) {
        let record = &plan.record;
        self.balancers.usually_healthy = record.baseline.healthy_backends.clone();
        for id in record.surging.intersection(&plan.selected) {
            self.instance_mut(id).surge.mark();
        }
        // An abort may follow a roll by kOps, so pods that fail already may be that roll's doing.
        self.allowance = if plan.is_resumed || plan.policy.is_abort() {
            UnreadyAllowance::saved(&record.baseline.unready_pods)
        } else {
            UnreadyAllowance::before_the_roll(snapshot)
        };
        self.new_nodes = NewNodes::resume(snapshot, plan, now);
        let Some(earlier_runs) = plan.earlier_runs() else { return };
        self.evicted.resume(snapshot, &earlier_runs, plan.policy.wait_for_workloads, now);
        self.evicted.allow_unready(&self.allowance);
        // We cannot tell whether the earlier runs finished their trials, so what they moved is on trial again.
        let moved =
            snapshot.pods().filter(|pod| !pod.stays_with_node() && self.new_nodes.moved.contains(pod));
        let moved: BTreeSet<_> = moved.filter_map(|pod| pod.traits.owner.clone()).collect();
        for group in plan.groups_to_replace() {
            self.trials.entry(group.name.clone()).or_default().workloads = moved.clone();
        }
    }

    fn observe_workloads(&mut self, snapshot: &Snapshot, plan: &Plan, now: Instant) {
        let mut old_nodes = BTreeSet::new();
        for (group, instance) in snapshot.instances() {
            let is_new = plan.launched_during_roll(instance) || plan.has_new_config(group, instance);
            // Containers also fail on a node that is shutting down. That must not raise their allowance.
            let is_shutting_down = instance.standing == Standing::Leaving
                || self.phase(&instance.id).termination_was_requested();
            if !is_new && !is_shutting_down {
                old_nodes.extend(instance.node_name());
            }
        }
        self.allowance.observe(snapshot, |node| old_nodes.contains(node), now);
        let on_trial = self.trials.values().flat_map(|trial| &trial.workloads).collect();
        self.new_nodes.observe(snapshot, plan, &self.allowance, &on_trial, now);
        self.critical = CriticalWorkloads::of(snapshot, &self.allowance);
    }
}
