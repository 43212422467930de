//! Follows the operator's requests, `--limit` and `--until`. None of them cuts short what is in flight.

use std::time::Duration;

use kops_model::{GroupName, duration};
use tokio::time::Instant;

use super::Run;
use crate::{
    clients::{Cluster, Leases},
    frontend::Frontend,
    lock::Lock,
    plan::Plan,
    report::DetailedEvent,
    state::Ending,
    steering::{Ask, Request, Task},
};

/// What becomes of a request that a run finds when it takes the lock. One that was sent to a series holds
/// for each of its rolls.
pub(super) fn request_at_start(plan: &Plan, request: Request) -> Option<Request> {
    if plan.steering.stage.is_some() { Some(request) } else { request_for_next_run(plan, request) }
}

/// A pause holds until it is withdrawn. A stop was meant for the run before, so whoever runs the command
/// again wants the roll to go on. But a Job starts its next pod by itself, so that one pauses.
fn request_for_next_run(plan: &Plan, request: Request) -> Option<Request> {
    match request.ask {
        _ if !plan.is_steered => Some(request),
        _ if plan.task() != Task::Roll => None,
        Ask::Pause => Some(request),
        _ => plan.policy.own_pod.is_some().then(|| Request::new(Ask::Pause, request.by, request.at)),
    }
}

/// What becomes of a request when the run ends. Only a roll that `is_complete` has no use for a pause.
pub(super) fn request_at_end(plan: &Plan, is_complete: bool, request: Request) -> Option<Request> {
    if plan.is_steered && is_complete { None } else { request_for_next_run(plan, request) }
}

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// Brings the state's pause and ending up to date. This comes before each decision. Returns whether
    /// either has changed.
    pub(super) fn steer(&mut self) -> bool {
        let before = (self.state.is_paused, self.state.ending);
        let request = self.lock.and_then(Lock::request);
        let pause = request.as_ref().filter(|request| request.ask == Ask::Pause);
        let stop = request.as_ref().filter(|request| request.ask != Ask::Pause);
        match (pause, self.state.is_paused) {
            (Some(pause), false) => {
                self.frontend.emit_detailed(DetailedEvent::Paused { by: pause.by.clone() })
            }
            (None, true) if stop.is_none() => self.frontend.emit_detailed(DetailedEvent::Resumed),
            _ => {}
        }
        self.state.is_paused = pause.is_some();

        let ending = match (stop, self.state.ending) {
            (Some(stop), None | Some(Ending::Limit)) => {
                Some((Ending::Stop, format!("{} has asked for that", stop.by)))
            }
            (None, None) => self.reached_limit().map(|reason| (Ending::Limit, reason)),
            _ => None,
        };
        if let Some((ending, reason)) = ending {
            self.state.ending = Some(ending);
            self.frontend.emit_detailed(DetailedEvent::Stopping { reason });
        }
        before != (self.state.is_paused, self.state.ending)
    }

    /// Why `--limit` or `--until` lets no further instance begin, if that is so and there is one.
    fn reached_limit(&self) -> Option<String> {
        let (steering, state) = (&self.plan.steering, &self.state);
        if steering.limit.is_none() && steering.until.is_none() {
            return None;
        }
        let selected = self.plan.groups_to_replace().flat_map(|group| group.selected());
        let mut instances = selected.map(|planned| state.instance(&planned.id));
        instances.find(|instance| !instance.has_begun && !instance.phase.is_gone())?;

        // What an earlier run left in flight counts only once its group's turn has come. Otherwise it could use
        // up the limit of every run, while it waits for an earlier group.
        let groups = self.plan.groups_to_replace().filter(|group| state.groups.contains_key(&group.name));
        let begun =
            groups.flat_map(|group| group.selected()).filter(|it| state.instance(&it.id).has_begun).count();
        if let Some(limit) = steering.limit.filter(|limit| begun >= *limit) {
            return Some(format!("--limit {limit} is reached"));
        }
        let until = steering.until?;
        let now = Instant::now();
        let in_flight = state.instances().filter_map(|(_, instance)| Some(now - instance.in_flight_since?));
        let needed = in_flight.fold(state.slowest, Duration::max) + self.plan.soak().unwrap_or_default();
        (duration::since(self.frontend.wall_clock(), until) <= needed).then(|| match needed {
            Duration::ZERO => format!("{until:.0} has passed"),
            _ => format!(
                "another instance would take {} or more, and end after {until:.0}",
                duration::show(needed)
            ),
        })
    }

    /// Whether a finished group has nothing left for a later run: no old instance, and no soak.
    pub(super) fn is_done_with(&self, name: &GroupName) -> bool {
        let Some(planned) = self.plan.group(name).filter(|group| group.limits.drain_and_terminate) else {
            return true;
        };
        let is_soaked =
            self.plan.soak().is_none() || self.state.soak_has_passed(name) || planned.to_replace() == 0;
        is_soaked && planned.selected().all(|instance| self.state.phase(&instance.id).is_gone())
    }

    /// Whether a pause, a stop or a limit has left work for a later run.
    pub(super) fn has_left_work(&self) -> bool {
        let mut groups = self.plan.groups.iter().filter(|group| group.open);
        match self.state.ending {
            None => false,
            Some(Ending::Limit) => groups.any(|group| !self.is_done_with(&group.name)),
            Some(Ending::Stop) => {
                groups.any(|it| !self.state.is_finished(&it.name) || !self.is_done_with(&it.name))
            }
        }
    }
}
