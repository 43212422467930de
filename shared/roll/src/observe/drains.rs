//! Follows each drain: its cordon, the pods that it found, and the moment at which the last one left.

use kops_model::{
    Standing,
    marks::Mark,
    snapshot::{Group, Instance, Snapshot},
};
use tokio::time::Instant;

use super::Freshness;
use crate::{
    context::Context,
    event::{Event, Subject},
    plan::Plan,
    policy::WorkloadWait,
    state::{Drain, GivenUp, Phase, RollState},
    workloads::long_running_owner,
};

impl RollState {
    pub(super) fn observe_drains(
        &mut self,
        snapshot: &Snapshot,
        freshness: Freshness,
        plan: &Plan,
        now: Instant,
    ) -> Vec<Event> {
        let mut events = Vec::new();
        for (group, instance) in plan.instances_to_replace(snapshot) {
            if instance.standing == Standing::Warm {
                continue;
            }
            self.observe_cordon(group, instance, freshness);
            if self.drain(&instance.id).is_some_and(|drain| drain.initial_pods.is_none()) {
                self.record_initial_pods(snapshot, plan, group, instance);
            }
            let Some(drain) = self.drain(&instance.id) else { continue };
            let is_empty =
                Context { snapshot, state: self, plan, now }.pods_to_wait_for(instance, drain).is_empty();
            let Some(drain) = self.drain_mut(&instance.id) else { continue };
            if !is_empty {
                drain.empty_since = None;
            } else if drain.empty_since.is_none() {
                drain.empty_since = Some(now);
                if drain.had_node {
                    events.push(Event::Drained(Subject::new(group, instance)));
                }
            }
        }
        events
    }

    /// Begins or cancels a drain because of a cordon that this run did not set or lift.
    fn observe_cordon(&mut self, group: &Group, instance: &Instance, freshness: Freshness) {
        let Some(node) = &instance.node else { return };
        let (is_consistent, has_drain_mark) =
            (freshness == Freshness::Consistent, node.has_mark(Mark::Drain));
        let phase = &mut self.instance_mut(&instance.id).phase;
        // A cached Node without our mark may just be older than our cordon.
        let was_uncordoned = !node.unschedulable && (is_consistent || has_drain_mark);
        if let Phase::Draining(drain) | Phase::Kept(drain) | Phase::Terminating(Some(drain)) = &phase {
            let has_joined_since = !drain.had_node;
            if (was_uncordoned || has_joined_since) && !drain.gave_up(&GivenUp::Cordon) {
                phase.cancel_drain();
            }
        } else if is_consistent && has_drain_mark && node.unschedulable && !phase.is_terminated() {
            // An earlier run began this drain, or the reply to our cordon was lost.
            phase.begin_drain(Drain { had_node: true, adopted: true, ..Drain::default() });
            if let Some(group) = self.groups.get_mut(group.name()) {
                group.skip_health_checks = false;
            }
        }
    }

    /// The first reading after a cordon always has that Node's pods from a consistent read.
    fn record_initial_pods(&mut self, snapshot: &Snapshot, plan: &Plan, group: &Group, instance: &Instance) {
        let node = instance.node_name();
        let pods: Vec<_> =
            snapshot.pods().filter(|pod| node.is_some() && pod.node.as_ref() == node).collect();
        if let Some(drain) = self.drain_mut(&instance.id) {
            drain.initial_pods = Some(pods.iter().map(|pod| pod.uid.clone()).collect());
        }
        if plan.policy.wait_for_workloads == WorkloadWait::None {
            return;
        }
        let trial = self.trials.entry(group.name().clone()).or_default();
        for pod in pods.into_iter().filter(|pod| pod.ready) {
            self.new_nodes.moved.add(pod);
            if !trial.passed && !pod.stays_with_node() {
                trial.workloads.extend(long_running_owner(pod).cloned());
            }
        }
        if !trial.workloads.is_empty() && node.is_some() {
            trial.instance = Some(instance.id.clone());
        }
    }
}
