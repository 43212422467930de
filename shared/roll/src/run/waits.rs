//! Keeps the clocks of waits, reports new ones, and adds up where the time went.

use std::{collections::BTreeMap, time::Duration};

use kops_model::{GroupName, InstanceId};
use tokio::time::Instant;

use crate::{
    decide::{Wait, WaitKind},
    event::Event,
};

/// Who waits: the whole roll, a group, or one drain.
type Place = (Option<GroupName>, Option<InstanceId>);

/// Waits that share a clock. A node that flaps between two ways of not being ready, or a drain that
/// moves from pod to pod, does not get a fresh one each time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Health,
    Evictions,
    Own(WaitKind),
}

fn place_and_stage(wait: &Wait) -> (Place, Stage) {
    let stage = match wait.kind {
        _ if wait.instance.is_none() => Stage::Health,
        WaitKind::Budget | WaitKind::Pods => Stage::Evictions,
        kind => Stage::Own(kind),
    };
    ((wait.group.clone(), wait.instance.clone()), stage)
}

/// The clocks. Each place runs the clock of its latest wait, and none runs while the roll cannot see
/// the cluster or is held by a hook or a prompt.
#[derive(Default)]
pub(super) struct Waits {
    spent: BTreeMap<(Place, Stage), Duration>,
    running: BTreeMap<Place, Stage>,
    /// Up to when the running clocks are counted. Absent while they are paused.
    counted_until: Option<Instant>,
    /// Since when the writes of each group, or with `None` the reads, have been failing.
    failing_since: BTreeMap<Option<GroupName>, Instant>,
    told: BTreeMap<Place, String>,
    current: Option<(Instant, Vec<WaitKind>)>,
    pub(super) seconds_by_cause: BTreeMap<&'static str, f64>,
}

impl Waits {
    /// Takes the waits of the latest decision, and returns the events for those that are new.
    pub(super) fn update(&mut self, waits: &[Wait], now: Instant) -> Vec<Event> {
        let elapsed = self.counted_until.replace(now).map_or(Duration::ZERO, |since| now - since);
        for (place, stage) in &self.running {
            *self.spent.entry((place.clone(), *stage)).or_default() += elapsed;
        }
        for wait in waits {
            let (place, stage) = place_and_stage(wait);
            if wait.limit.is_some() {
                self.running.insert(place, stage);
            } else {
                self.running.remove(&place);
                self.spent.remove(&(place, stage));
            }
        }
        self.report(waits, now)
    }

    /// Adds the time since the last report to its causes, and returns the events for new waits.
    pub(super) fn report(&mut self, waits: &[Wait], now: Instant) -> Vec<Event> {
        if let Some((since, kinds)) =
            self.current.replace((now, waits.iter().map(|wait| wait.kind).collect()))
        {
            for kind in &kinds {
                *self.seconds_by_cause.entry(kind.cause()).or_default() +=
                    (now - since).as_secs_f64() / kinds.len() as f64;
            }
        }
        let mut events = Vec::new();
        for Wait { group, instance, kind, message, .. } in waits.iter().cloned() {
            if self.told.insert((group.clone(), instance.clone()), message.clone()).as_ref() != Some(&message)
            {
                events.push(Event::Waiting { group, instance, kind, message });
            }
        }
        events
    }

    /// Stops every clock until the next update.
    pub(super) fn pause(&mut self) {
        self.counted_until = None;
    }

    /// The first of `waits` that has lasted too long.
    pub(super) fn overdue<'a>(&self, waits: &'a [Wait]) -> Option<&'a Wait> {
        waits.iter().find(|wait| {
            wait.limit
                .zip(self.spent.get(&place_and_stage(wait)))
                .is_some_and(|(limit, spent)| *spent > limit)
        })
    }

    /// Gives `wait` its full time again.
    pub(super) fn restart(&mut self, wait: &Wait) {
        self.spent.remove(&place_and_stage(wait));
    }

    /// Notes that a group has moved on, so that its next wait for health gets the full time.
    pub(super) fn progressed(&mut self, group: &GroupName) {
        for place in [(Some(group.clone()), None), (None, None)] {
            self.told.remove(&place);
            self.running.remove(&place);
            self.spent.remove(&(place, Stage::Health));
        }
    }

    /// Notes that a drain has evicted a pod, so that the wait for its successor gets the full time.
    pub(super) fn evicted(&mut self, group: &GroupName, instance: &InstanceId) {
        self.spent.remove(&((Some(group.clone()), Some(instance.clone())), Stage::Own(WaitKind::Workload)));
    }

    /// Notes a failed request of a group, or with `None` a failed read, and says for how long they have failed.
    pub(super) fn failed(&mut self, group: Option<GroupName>, now: Instant) -> Duration {
        now - *self.failing_since.entry(group).or_insert(now)
    }

    /// Notes that the requests of a group, or with `None` the reads, have stopped failing.
    pub(super) fn recovered(&mut self, group: Option<&GroupName>) {
        self.failing_since.remove(&group.cloned());
    }
}
