//! Brings the memory up to date with a reading.

use std::{collections::BTreeSet, time::Duration};

use kops_model::{Group, Instance, Reason, Role, Snapshot, Standing};
use tokio::time::Instant;

use super::{
    Health, Memory,
    health::{ailment, serves},
};
use crate::{
    Plan,
    critical::CriticalWorkloads,
    decide::Scene,
    event::{Event, Subject},
    new_nodes::{Excuses, NewNodes},
    usable,
};

/// The longest gap between two readings across which health still counts as unbroken.
const BLINK: Duration = Duration::from_secs(5);

impl Memory {
    /// Takes in a reading, and returns what it shows to have happened. `consistent` says that its Nodes
    /// came from the API server and not from a cache.
    pub fn observe(
        &mut self,
        snapshot: &Snapshot,
        consistent: bool,
        plan: &Plan,
        now: Instant,
    ) -> Vec<Event> {
        match self.observed.replace(now) {
            None => self.begin(snapshot, plan, now),
            Some(last) if self.blind && now > last + BLINK => {
                self.health.clear();
                self.serving.clear();
                self.silent.clear();
            }
            Some(_) => {}
        }
        self.began.get_or_insert(now);
        self.blind = false;
        self.observe_health(snapshot, plan, now);
        self.workloads.observe(snapshot, now);
        let mut events = self.observe_departures(snapshot, plan, now);
        events.extend(self.observe_drains(snapshot, consistent, plan, now));
        self.observe_workloads(snapshot, plan, now);
        for group in &snapshot.groups {
            if self.is_active(group.name()) {
                self.observe_targets(snapshot, group, plan, now);
                let awaited = still_awaited(&Scene { snapshot, memory: self, plan, now }, group);
                self.group(group.name()).awaited = awaited;
            }
        }
        events
    }

    /// Takes over what an earlier run left, or else notes how the cluster is before the roll.
    fn begin(&mut self, snapshot: &Snapshot, plan: &Plan, now: Instant) {
        self.healthy_targets = plan.record.baseline.healthy_targets.clone();
        // An abort may follow a roll by kOps, so what it finds failing may be that roll's doing.
        self.excuses = match plan.is_resumed || plan.policy.selection.abort {
            true => Excuses::saved(&plan.record.baseline.unready_pods),
            false => Excuses::before_the_roll(snapshot),
        };
        self.new_nodes = NewNodes::resume(snapshot, plan, now);
        let Some(active) = plan.resumes() else { return };
        self.workloads.resume(snapshot, &active, plan.policy.wait_for_workloads, now);
        self.workloads.excuse(&self.excuses);
        let moved =
            snapshot.pods().filter(|pod| !pod.stays_with_node() && self.new_nodes.moved.contains(pod));
        let moved: BTreeSet<_> = moved.filter_map(|pod| pod.traits.owner.clone()).collect();
        for group in plan.groups.iter().filter(|group| group.to_replace() > 0) {
            self.trials.entry(group.name.clone()).or_default().workloads = moved.clone();
        }
    }

    fn observe_workloads(&mut self, snapshot: &Snapshot, plan: &Plan, now: Instant) {
        // Containers also fail on a node that is shutting down, which excuses nothing.
        let old = snapshot.instances().filter(|(group, instance)| {
            let is_new = plan.launched(instance) || plan.is_new(group, instance);
            !is_new && instance.standing != Standing::Leaving && !self.ending.contains(&instance.id)
        });
        let old: BTreeSet<_> = old.filter_map(|(_, instance)| Some(&instance.node.as_ref()?.name)).collect();
        self.excuses.observe(snapshot, |node| old.contains(node), now);
        let on_trial = self.trials.values().flat_map(|trial| &trial.workloads).collect();
        self.new_nodes.observe(snapshot, plan, &self.excuses, &on_trial, now);
        self.critical = CriticalWorkloads::of(snapshot, &self.excuses);
    }

    /// Why a Node that Kubernetes calls ready is no good as a replacement. Other Nodes that cannot take
    /// pods are only left out of their group's capacity, so that `--max-unavailable` can make up for them.
    fn observe_usability(
        &mut self,
        snapshot: &Snapshot,
        plan: &Plan,
        group: &Group,
        instance: &Instance,
    ) -> Option<String> {
        let taint = usable::blocking_taint(snapshot, plan, group, instance);
        if taint.is_some() {
            self.tainted.insert(instance.id.clone());
        }
        if !plan.launched(instance) || plan.targets.contains(&instance.id) {
            return None;
        }
        let node = instance.node.as_ref()?;
        if let Some(controller) = node.removed_by() {
            return Some(format!("is being removed by {controller}"));
        }
        if node.unschedulable {
            return Some("is cordoned".into());
        }
        taint.map(|taint| format!("cannot take pods because of its taint {taint}"))
    }

    fn observe_health(&mut self, snapshot: &Snapshot, plan: &Plan, now: Instant) {
        self.tainted.clear();
        let pods = snapshot.pods_by_node();
        let (mut health, mut silent) = (std::mem::take(&mut self.health), std::mem::take(&mut self.silent));
        let members = snapshot.instances().filter(|(group, _)| group.role() == Role::ControlPlane);
        let serving = members.filter(|(group, instance)| serves(snapshot, group, instance));
        self.serving =
            serving.map(|(_, i)| (i.id.clone(), self.serving.get(&i.id).copied().unwrap_or(now))).collect();
        for (group, instance) in snapshot.instances() {
            let on_node = instance.node.as_ref().and_then(|node| pods.get(&node.name));
            let unusable = self.observe_usability(snapshot, plan, group, instance);
            let ailment = ailment(snapshot, group, instance, on_node.map_or(&[], Vec::as_slice)).or(unusable);
            let state = match (ailment, health.remove(&instance.id)) {
                (Some(ailment), _) => Health::Ailing(ailment),
                (None, Some(Health::Since(since))) => Health::Since(since),
                (None, _) => Health::Since(now),
            };
            self.health.insert(instance.id.clone(), state);
            if let Some(node) = instance.node.as_ref().filter(|node| node.ready_status() == "Unknown") {
                let beat = snapshot.kube.as_ref().and_then(|kube| kube.heartbeats.get(&node.name)).cloned();
                let unchanged = silent.remove(&instance.id).filter(|(_, last)| *last == beat);
                self.silent.insert(instance.id.clone(), unchanged.unwrap_or((now, beat)));
            }
        }
    }

    fn observe_departures(&mut self, snapshot: &Snapshot, plan: &Plan, now: Instant) -> Vec<Event> {
        let mut present = BTreeSet::new();
        for (_, instance) in plan.going(snapshot) {
            present.insert(&instance.id);
            self.vanished.remove(&instance.id);
            if instance.reasons.contains(&Reason::Detached) {
                self.tagged.insert(instance.id.clone());
            }
            if instance.standing == Standing::Detached {
                self.detached.insert(instance.id.clone());
            }
        }
        let mut events = Vec::new();
        for group in plan.groups.iter().filter(|group| group.limits.drain_and_terminate) {
            for gone in group.selected().filter(|instance| !present.contains(&instance.id)) {
                let subject =
                    Subject { group: group.name.clone(), instance: gone.id.clone(), node: gone.node.clone() };
                if self.ended.contains(&gone.id) {
                } else if self.ending.contains(&gone.id) {
                    // The reply to our request was lost.
                    self.end(&subject, plan, now);
                    events.push(Event::Terminated(subject));
                } else if self.vanished.insert(gone.id.clone()) {
                    self.drains.remove(&gone.id);
                    self.groups.get_mut(&group.name).into_iter().for_each(|group| group.awaited = None);
                    // It may have been the last run that terminated it, just before it died.
                    self.overdue_hooks
                        .extend(self.owed_hooks.iter().find(|owed| owed.instance == gone.id).cloned());
                    events.push(Event::Vanished(subject));
                }
            }
        }
        events
    }
}

/// The new value of [`super::GroupMemory::awaited`].
fn still_awaited(scene: &Scene, group: &Group) -> Option<BTreeSet<kops_model::InstanceId>> {
    let staying: Vec<_> = scene.staying(group).collect();
    let newcomers = || staying.iter().filter(|instance| !scene.is_target(instance));
    let unready: BTreeSet<_> =
        newcomers().filter(|i| scene.why_unproven(group, i).is_some()).map(|i| i.id.clone()).collect();
    if let Some(awaited) = scene.memory.groups.get(group.name()).and_then(|memory| memory.awaited.as_ref()) {
        let lost_one = awaited.iter().any(|id| staying.iter().all(|instance| &instance.id != id));
        // One that is lost is awaited afresh, unless it was beyond what our removals called for.
        let arrived =
            newcomers().filter(|i| !scene.plan.known.contains(&i.id) && !unready.contains(&i.id)).count();
        let selected = scene.plan.group(group.name()).into_iter().flat_map(|plan| plan.selected());
        let removed =
            selected.filter(|i| i.standing.is_attached() && staying.iter().all(|s| s.id != i.id)).count();
        if !lost_one || arrived >= removed.max(1) {
            return Some(awaited & &unready);
        }
    }
    (staying.len() >= group.target()).then_some(unready)
}
