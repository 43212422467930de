//! Follows the selected instances out of their groups, and their replacements in.

use std::collections::BTreeSet;

use kops_model::{
    InstanceId, Standing,
    snapshot::{Group, Snapshot},
};
use tokio::time::Instant;

use crate::{
    context::Context,
    event::{Event, Subject},
    plan::Plan,
    state::{CLOUD_LAG, InstanceState, Phase, Replacements, RollState, SurgePhase},
};

impl RollState {
    pub(super) fn observe_surges(&mut self, snapshot: &Snapshot, plan: &Plan, now: Instant) {
        for (_, instance) in plan.instances_to_replace(snapshot) {
            let InstanceState { surge, surges_undone, phase, .. } = self.instance_mut(&instance.id);
            if instance.is_marked_for_surge() {
                surge.mark();
            }
            if instance.standing == Standing::Detached {
                surge.confirm(now);
            } else if let SurgePhase::Started { confirmed, .. } = *surge
                && !plan.surge_detaches()
                && now > confirmed + CLOUD_LAG
            {
                // Someone has shrunk the pool that we grew, and that took the replacement away.
                *surge = SurgePhase::Marked;
                *surges_undone += 1;
                phase.resume_drain();
            }
        }
    }

    /// Finds the instances that an earlier run has begun.
    pub(super) fn observe_beginnings(&mut self, plan: &Plan) {
        for id in &plan.selected {
            // A kept instance that serves again is at rest, though it still has its surge.
            let is_surging = self.surge(id).is_reserved() && !plan.record.keeps(id);
            if is_surging || self.drain(id).is_some() {
                self.instance_mut(id).has_begun = true;
            }
        }
    }

    /// Finds the selected instances that are gone.
    pub(super) fn observe_departures(
        &mut self,
        snapshot: &Snapshot,
        plan: &Plan,
        now: Instant,
    ) -> Vec<Event> {
        let present: BTreeSet<_> =
            plan.instances_to_replace(snapshot).map(|(_, instance)| &instance.id).collect();
        let mut events = Vec::new();
        for group in plan.groups_to_replace() {
            for planned in group.selected() {
                let subject = || group.subject(planned);
                match (self.phase(&planned.id), present.contains(&planned.id)) {
                    // Only a stale reading lacked it.
                    (Phase::Vanished, true) => self.instance_mut(&planned.id).phase = Phase::Waiting,
                    (_, true) | (Phase::Terminated | Phase::Vanished, false) => {}
                    // Our request took effect, though its reply was lost.
                    (Phase::Terminating(_), false) => {
                        self.record_termination(&subject(), plan, now);
                        events.push(Event::Terminated(subject()));
                    }
                    (Phase::Waiting | Phase::Draining(_) | Phase::Kept(_), false) => {
                        self.record_vanished(&subject());
                        events.push(Event::Vanished(subject()));
                    }
                }
            }
        }
        events
    }

    fn record_vanished(&mut self, subject: &Subject) {
        let instance = self.instance_mut(&subject.instance);
        (instance.phase, instance.in_flight_since) = (Phase::Vanished, None);
        if let Some(group) = self.groups.get_mut(&subject.group) {
            group.replacements = Replacements::Launching;
        }
        // The last run may have terminated it just before that run died.
        let hooks = &mut self.after_replace;
        hooks.overdue.extend(hooks.owed.iter().find(|owed| owed.instance == subject.instance).cloned());
    }

    pub(super) fn observe_replacements(
        &mut self,
        snapshot: &Snapshot,
        group: &Group,
        plan: &Plan,
        now: Instant,
    ) {
        let replacements = replacements(&Context { snapshot, state: self, plan, now }, group);
        self.group_mut(group.name()).replacements = replacements;
    }
}

fn replacements<'a>(context: &Context<'a>, group: &'a Group) -> Replacements {
    let plan = context.plan;
    let members: Vec<_> = context.members(group).collect();
    let is_member = |id: &InstanceId| members.iter().any(|member| member.id == *id);
    let unselected = || members.iter().filter(|member| !plan.is_selected(member));
    let unready: BTreeSet<_> =
        unselected().filter(|it| !context.can_take_over(group, it)).map(|it| it.id.clone()).collect();

    if let Some(Replacements::Launched { unready: awaited }) =
        context.state.groups.get(group.name()).map(|it| &it.replacements)
    {
        // If an awaited instance is lost, we wait for the one that is launched in its place. That is not
        // needed if enough others are ready to make up for what we have removed.
        let selected = plan.group(group.name()).into_iter().flat_map(|plan| plan.selected());
        let removed = selected.filter(|it| it.standing.is_attached() && !is_member(&it.id)).count();
        let arrived = unselected()
            .filter(|it| !plan.initial_instances.contains(&it.id) && !unready.contains(&it.id))
            .count();
        if awaited.iter().all(is_member) || arrived >= removed.max(1) {
            return Replacements::Launched { unready: awaited & &unready };
        }
    }
    if members.len() >= group.desired() {
        Replacements::Launched { unready }
    } else {
        Replacements::Launching
    }
}
