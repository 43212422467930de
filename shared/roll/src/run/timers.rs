//! Times each wait, reports new ones, and adds up where the time went.

use std::{collections::BTreeMap, time::Duration};

use kops_model::{GroupName, InstanceId};
use tokio::time::Instant;

use crate::{
    event::Event,
    wait::{Wait, WaitKind},
};

/// Who waits: the whole roll, a group, or one drain.
type Waiter = (Option<GroupName>, Option<InstanceId>);

/// Waits that share a timer. Otherwise a node that flaps between two ways of not being ready, or a drain
/// that moves from pod to pod, would never time out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Health,
    Evictions,
    Own(WaitKind),
}

fn waiter_and_timer(wait: &Wait) -> (Waiter, Timer) {
    let timer = match wait.kind {
        _ if wait.instance.is_none() => Timer::Health,
        WaitKind::Budget | WaitKind::Pods => Timer::Evictions,
        kind => Timer::Own(kind),
    };
    ((wait.group.clone(), wait.instance.clone()), timer)
}

/// For each waiter, only the timer of its latest wait runs. None runs while the roll cannot read the cluster,
/// or while a hook or a prompt holds it up.
#[derive(Default)]
pub(super) struct WaitTimers {
    spent: BTreeMap<(Waiter, Timer), Duration>,
    running: BTreeMap<Waiter, Timer>,
    /// Up to when the running timers are counted. Absent while they are paused.
    counted_until: Option<Instant>,
    /// Since when the writes of each group, or with `None` the reads, have been failing.
    failing_since: BTreeMap<Option<GroupName>, Instant>,
    /// The message that each waiter last reported.
    reported: BTreeMap<Waiter, String>,
    /// When the last report was, and what was being waited for then.
    current: Option<(Instant, Vec<WaitKind>)>,
    pub(super) seconds_by_cause: BTreeMap<&'static str, f64>,
}

impl WaitTimers {
    /// Takes the waits of the latest decision, and returns the events for those that are new.
    pub(super) fn update(&mut self, waits: &[Wait], now: Instant) -> Vec<Event> {
        let elapsed = self.counted_until.replace(now).map_or(Duration::ZERO, |since| now - since);
        for (waiter, timer) in &self.running {
            *self.spent.entry((waiter.clone(), *timer)).or_default() += elapsed;
        }
        for wait in waits {
            let (waiter, timer) = waiter_and_timer(wait);
            if wait.limit.is_some() {
                self.running.insert(waiter, timer);
            } else {
                self.running.remove(&waiter);
                self.spent.remove(&(waiter, timer));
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
            if self.reported.insert((group.clone(), instance.clone()), message.clone()).as_ref()
                != Some(&message)
            {
                events.push(Event::Waiting { group, instance, kind, message });
            }
        }
        events
    }

    /// Stops every timer until the next update.
    pub(super) fn pause(&mut self) {
        self.counted_until = None;
    }

    /// The first of `waits` that has lasted too long.
    pub(super) fn overdue<'a>(&self, waits: &'a [Wait]) -> Option<&'a Wait> {
        waits.iter().find(|wait| {
            let spent = self.spent.get(&waiter_and_timer(wait)).copied().unwrap_or_default();
            wait.limit.is_some_and(|limit| spent > limit)
        })
    }

    /// Gives `wait` its full time again.
    pub(super) fn restart(&mut self, wait: &Wait) {
        self.spent.remove(&waiter_and_timer(wait));
    }

    /// Notes that a group has moved on, so that its next wait for health gets the full time.
    pub(super) fn restart_for_group(&mut self, group: &GroupName) {
        for waiter in [(Some(group.clone()), None), (None, None)] {
            self.reported.remove(&waiter);
            self.running.remove(&waiter);
            self.spent.remove(&(waiter, Timer::Health));
        }
    }

    /// Notes that a drain has evicted a pod, so that the wait for its successor gets the full time.
    pub(super) fn restart_after_eviction(&mut self, group: &GroupName, instance: &InstanceId) {
        self.spent.remove(&((Some(group.clone()), Some(instance.clone())), Timer::Own(WaitKind::Workload)));
    }

    /// Notes that a drain is over for now, so that it gets its full time if it is taken up again.
    pub(super) fn forget_drain(&mut self, instance: &InstanceId) {
        let is_other = |(_, id): &Waiter| id.as_ref() != Some(instance);
        self.running.retain(|waiter, _| is_other(waiter));
        self.spent.retain(|(waiter, _), _| is_other(waiter));
    }

    /// Notes a failed request of a group, or with `None` a failed read, and says for how long they have failed.
    pub(super) fn record_failure(&mut self, group: Option<GroupName>, now: Instant) -> Duration {
        now - *self.failing_since.entry(group).or_insert(now)
    }

    /// Notes that the requests of a group, or with `None` the reads, have stopped failing.
    pub(super) fn record_success(&mut self, group: Option<&GroupName>) {
        self.failing_since.remove(&group.cloned());
    }
}
