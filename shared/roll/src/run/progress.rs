//! Tells other machines, through the Lease, how far the run is and how it ended.

use jiff::Timestamp;

use super::Run;
use crate::{
    clients::{Cluster, Leases},
    frontend::Frontend,
    plan::Plan,
    report::Report,
    state::Phase,
    steering::{InFlight, LastResult, Progress},
    wait::Wait,
};

/// The Lease is written every few seconds, so it lists only so many instances and waits, of limited length.
const MAX_LISTED: usize = 20;
const MAX_MESSAGE_CHARS: usize = 500;

/// The progress of a run that has not begun. `None` if its plan is not steered.
pub(super) fn at_start(plan: &Plan) -> Option<Progress> {
    plan.is_steered.then(|| Progress {
        cluster: plan.cluster.clone(),
        task: plan.task(),
        total: plan.to_replace(),
        ..Progress::default()
    })
}

/// What the Lease tells once the run has ended. `cause` is the failure that a rollback follows.
pub(super) fn at_end(plan: &Plan, report: &Report, cause: Option<&str>, now: Timestamp) -> Option<Progress> {
    let summary = &report.summary;
    let result = LastResult {
        task: plan.task(),
        outcome: report.outcome().into(),
        error: summary.error.as_deref().or(cause).map(first_line),
        replaced: summary.replaced,
        remaining: summary.remaining,
        seconds: summary.seconds as u64,
        ended: now,
        holder: plan.policy.holder.clone(),
    };
    at_start(plan).map(|start| Progress { replaced: summary.replaced, result: Some(result), ..start })
}

pub(super) fn first_line(text: &str) -> String {
    text.chars().take_while(|c| *c != '\n').take(MAX_MESSAGE_CHARS).collect()
}

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    pub(super) fn publish_waits(&mut self, waits: &[Wait]) {
        let describe = |wait: &Wait| match (&wait.instance, &wait.group) {
            (Some(id), _) => format!("{} ({id})", wait.message),
            (None, Some(group)) => format!("{} ({group})", wait.message),
            (None, None) => wait.message.clone(),
        };
        let messages: Vec<_> = waits.iter().take(MAX_LISTED).map(describe).collect();
        self.publish_progress(&messages.iter().map(String::as_str).collect::<Vec<_>>());
    }

    /// The next renewal of the lock takes this along, so it costs no request.
    pub(super) fn publish_progress(&mut self, waiting_for: &[&str]) {
        let (Some(lock), Some(mut progress)) = (self.lock, at_start(self.plan)) else { return };
        let now = self.began.elapsed();
        for group in self.plan.groups_to_replace() {
            let Some(state) = self.state.groups.get(&group.name) else { continue };
            if let Some(soak) = &state.soak.as_ref().filter(|_| !state.finished) {
                self.estimate.soaking(&group.name, now.saturating_sub(soak.healthy_for));
            }
            for planned in group.selected() {
                let instance = self.state.instance(&planned.id);
                let phase = match instance.phase {
                    Phase::Waiting if instance.has_begun => "surging",
                    Phase::Draining(_) | Phase::Terminating(_) => "draining",
                    _ if state.awaiting_replacement.iter().any(|it| it.instance == planned.id) => {
                        "terminated"
                    }
                    _ => {
                        progress.replaced += usize::from(instance.phase.is_gone());
                        progress.drained += usize::from(instance.phase.is_kept());
                        continue;
                    }
                };
                progress.in_flight.push(InFlight { subject: group.subject(planned), phase: phase.into() });
            }
        }
        progress.in_flight.truncate(MAX_LISTED);
        progress.waiting_for = waiting_for.iter().map(|message| first_line(message)).collect();
        let time_left = self.estimate.time_left(now).filter(|_| !self.state.is_paused);
        progress.seconds_left = time_left.map(|left| left.as_secs());
        lock.set_progress(Some(progress));
    }
}
