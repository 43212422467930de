//! The views of a roll's events: bars on a terminal, timestamped lines elsewhere, and a stream for scripts.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use indicatif::ProgressBar;
use kops_model::{GroupName, InstanceId, duration::show};
use kops_roll::{
    Plan,
    event::{Event, Outcome, Subject, Summary},
    report::{DetailedEvent, Replacement},
    steering::Estimate,
};
use serde::Serialize;

use crate::{Error, Exit, Stop, output::Format, terminal};

/// The first event of a stream.
#[derive(Serialize)]
#[serde(tag = "event", rename = "planned")]
pub struct Planned<'a, P> {
    /// Its fields stand beside `event` in the JSON.
    #[serde(flatten)]
    pub plan: &'a P,
}

/// Prints one event for scripts. A roll must not stop half way because its output is not being taken.
pub fn stream(format: Format, event: &impl Serialize) {
    crate::output::stream(format, event);
}

/// Ends the stream of a run that `error` kept from starting.
pub fn stream_failure(format: Format, error: &Error) {
    let outcome = if error.exit == Exit::Stopped { Outcome::Stopped } else { Outcome::Error };
    stream(format, &Event::Finished(Summary::untouched(outcome, Some(error.message.clone()), 0)));
}

/// Resolves once a stop has been asked for, and says what follows from that.
pub async fn stopping(stop: &Stop) {
    stop.requested().await;
    terminal::say_once("Stopping, and putting the surviving nodes back. A second interrupt stops at once.");
}

/// The exit code and error of a run.
pub fn exit(summary: Summary) -> Result<Exit, Error> {
    let exit = match summary.outcome {
        Outcome::Done => Exit::Yes,
        Outcome::Refused | Outcome::Failed => Exit::No,
        Outcome::Error => Exit::Unknown,
        Outcome::Stopped | Outcome::HandedOver => Exit::Stopped,
    };
    summary.error.map_or(Ok(exit), |error| Err(Error::new(exit, error)))
}

/// Progress for people.
pub struct Progress {
    began: Instant,
    estimate: Estimate,
    overall: Option<ProgressBar>,
    groups: BTreeMap<GroupName, ProgressBar>,
    instances: BTreeMap<InstanceId, ProgressBar>,
    /// The instances that count as done: replaced, kept, or gone by themselves.
    done: BTreeSet<InstanceId>,
    /// Those that the bars have counted, which they do as soon as one is terminated.
    in_bars: BTreeSet<InstanceId>,
    total: usize,
}

impl Progress {
    /// Progress through `plan`.
    pub fn new(plan: &Plan) -> Self {
        let (overall, groups, instances) = Default::default();
        Self {
            began: Instant::now(),
            estimate: Estimate::new(plan),
            overall,
            groups,
            instances,
            done: BTreeSet::new(),
            in_bars: BTreeSet::new(),
            total: plan.to_replace(),
        }
    }

    /// Shows one event.
    pub fn show(&mut self, event: &Event) {
        match event {
            Event::GroupStarted { group, .. } => self.estimate.begin(group, self.began.elapsed()),
            Event::Replaced(subject) => self.count_as_done(subject),
            Event::GroupFinished { group } => self.estimate.finish(group),
            Event::Vanished(subject) => _ = self.done.insert(subject.instance.clone()),
            _ => {}
        }
        // With bars, what they show needs no line of its own.
        let in_a_bar = terminal::draws_bars() && self.draw(event);
        if !in_a_bar && let Some(line) = self.line(event) {
            terminal::log(&terminal::one_line(&line));
        }
    }

    /// Shows one detailed event.
    pub fn show_detailed(&mut self, event: &DetailedEvent) {
        let line = match event {
            DetailedEvent::Replaced(replacement) => {
                self.count_as_done(&replacement.old);
                self.replaced_line(replacement)
            }
            DetailedEvent::Kept(replacement @ Replacement { old, .. }) => {
                self.advance_bars(old);
                self.count_as_done(old);
                let successor = replacement.new_subject().map(|new| format!("; {new} has taken over"));
                format!(
                    "{}: {old} kept for the soak{} ({})",
                    old.group,
                    successor.unwrap_or_default(),
                    self.counts()
                )
            }
            DetailedEvent::Soaking { group, seconds } => {
                self.estimate.soaking(group, self.began.elapsed());
                format!("{group}: soaking for {}", show(Duration::from_secs(*seconds)))
            }
            DetailedEvent::Checked { group } => format!("{group}: the check passed"),
            DetailedEvent::Paused { by } => {
                format!("Paused by {by}. What is in flight finishes, and nothing new begins")
            }
            DetailedEvent::Resumed => "Resumed".into(),
            DetailedEvent::Stopping { reason } => format!("Beginning no further instance, since {reason}"),
            DetailedEvent::RollingBack { cluster, instances } => {
                format!("Taking back the roll of {cluster}: {instances} new instance(s)")
            }
            DetailedEvent::Restored(subject) => format!("{}: {subject} is back in service", subject.group),
            other => return other.to_event().iter().for_each(|event| self.show(event)),
        };
        if matches!(event, DetailedEvent::RollingBack { .. }) {
            (self.instances, self.groups, self.overall) = Default::default();
        }
        self.overall.iter().for_each(|bar| bar.set_message(self.time_left()));
        terminal::log(&terminal::one_line(&line));
    }

    fn count_as_done(&mut self, subject: &Subject) {
        if self.done.insert(subject.instance.clone()) {
            self.estimate.replaced(&subject.group, self.began.elapsed());
        }
    }

    fn time_left(&self) -> String {
        let left = self.estimate.time_left(self.began.elapsed());
        left.map(|left| format!("about {} left", kops_model::duration::show_measured(left)))
            .unwrap_or_default()
    }

    fn counts(&self) -> String {
        let counts = format!("{} of {}, {}", self.done.len(), self.total, self.time_left());
        counts.trim_end_matches([',', ' ']).into()
    }

    fn replaced_line(&self, replacement: &Replacement) -> String {
        let by = replacement.new_subject().map(|new| format!(" by {new}")).unwrap_or_default();
        format!("{}: {} replaced{by} ({})", replacement.old.group, replacement.old, self.counts())
    }

    /// An instance that was kept has been counted then, and not again at its termination.
    fn advance_bars(&mut self, subject: &Subject) {
        self.instances.remove(&subject.instance);
        if self.in_bars.insert(subject.instance.clone()) {
            for bar in [self.groups.get(&subject.group), self.overall.as_ref()].into_iter().flatten() {
                bar.inc(1);
            }
        }
    }

    fn line(&self, event: &Event) -> Option<String> {
        let about = |subject: &Subject, what: &str| format!("{}: {subject} {what}", subject.group);
        Some(match event {
            Event::Started { cluster, instances } => {
                format!("Rolling {cluster}: {instances} instance(s) to replace")
            }
            Event::GroupStarted { group, instances } => {
                format!("{group}: {instances} instance(s) to replace")
            }
            Event::Tainted(subject) => about(subject, "tainted"),
            Event::Detached(subject) => about(subject, "detached, so that its replacement launches"),
            Event::Hook { hook, subject } => about(subject, &format!("running the {hook} hook")),
            Event::Cordoned(subject) => about(subject, "cordoned"),
            Event::Deregistered { subject, balancer } => about(subject, &format!("leaving {balancer}")),
            Event::Evicted { subject, pod } => about(subject, &format!("evicting pod {pod}")),
            Event::Drained(subject) => about(subject, "drained"),
            Event::Terminated(subject) => about(subject, "terminated"),
            Event::Vanished(subject) => about(subject, "went away by itself"),
            Event::Replaced(subject) => self.replaced_line(&Replacement::new(subject.clone(), None)),
            Event::GroupFinished { group } => format!("{group}: done"),
            Event::Waiting { group, instance, message, .. } => {
                let group = group.as_ref().map(|group| format!("{group}: ")).unwrap_or_default();
                let instance = instance.as_ref().map(|id| format!("{id} ")).unwrap_or_default();
                format!("{group}{instance}waiting for {message}")
            }
            Event::Warning { message } => format!("Warning: {message}"),
            Event::Finished(_) => return None,
        })
    }

    /// Updates the bars. Says whether they show all that the event has to tell.
    fn draw(&mut self, event: &Event) -> bool {
        let mut shown = true;
        match event {
            Event::Started { instances, .. } => {
                self.overall = Some(terminal::bar(
                    "{spinner} {pos}/{len} instances in {elapsed}  {wide_msg}",
                    *instances,
                    None,
                ));
                shown = false;
            }
            Event::GroupStarted { group, instances } => {
                let bar = terminal::bar("  {prefix} [{bar:10}] {pos}/{len}  {wide_msg}", *instances, None);
                self.groups.insert(group.clone(), bar.with_prefix(terminal::one_line(group.as_str())));
            }
            Event::Tainted(_) => {}
            Event::Detached(subject) => {
                self.set_status(subject, "detached; serving until its replacement is ready")
            }
            Event::Cordoned(subject) => self.set_status(subject, "cordoned"),
            Event::Deregistered { subject, balancer } => {
                self.set_status(subject, &format!("leaving {balancer}"))
            }
            Event::Evicted { subject, pod } => self.set_status(subject, &format!("evicting pod {pod}")),
            Event::Drained(subject) => self.set_status(subject, "drained"),
            Event::Terminated(subject) | Event::Vanished(subject) => {
                self.advance_bars(subject);
                shown = matches!(event, Event::Terminated(_));
            }
            Event::Waiting { group, instance, message, .. } => {
                let of_group = || group.as_ref().and_then(|group| self.groups.get(group));
                let bar = instance
                    .as_ref()
                    .and_then(|id| self.instances.get(id))
                    .or_else(of_group)
                    .or(self.overall.as_ref());
                bar.inspect(|bar| bar.set_message(format!("waiting for {}", terminal::one_line(message))));
                return bar.is_some();
            }
            Event::GroupFinished { group } => {
                self.groups.remove(group);
                shown = false;
            }
            Event::Finished(_) => (self.instances, self.groups, self.overall) = Default::default(),
            Event::Hook { .. } | Event::Replaced(_) | Event::Warning { .. } => shown = false,
        }
        if let Some(bar) = &self.overall {
            bar.set_message(self.time_left());
        }
        shown
    }

    fn set_status(&mut self, subject: &Subject, message: &str) {
        let group = self.groups.get(&subject.group);
        group.inspect(|bar| bar.set_message(""));
        let new = || {
            terminal::bar("    {prefix}  {wide_msg}", 0, group)
                .with_prefix(terminal::one_line(&subject.to_string()))
        };
        self.instances
            .entry(subject.instance.clone())
            .or_insert_with(new)
            .set_message(terminal::one_line(message));
    }
}

/// What state the cluster is in, where the time went, and what to run next.
pub fn closing(summary: &Summary, completed: &str) -> Vec<String> {
    let advice = "Once the cause is dealt with, run the same command again to go on from here.";
    closing_with_advice(summary, completed, advice)
}

/// Like [`closing`], with `after_failure` as the last line if the run failed.
pub fn closing_with_advice(summary: &Summary, completed: &str, after_failure: &str) -> Vec<String> {
    let seconds = |seconds: f64| show(Duration::from_secs_f64(seconds));
    let (done, left, took) = (summary.replaced, summary.remaining, seconds(summary.seconds));
    let mut lines = vec![match summary.outcome {
        Outcome::Done => format!("{completed}: {done} instance(s) replaced in {took}."),
        Outcome::Refused | Outcome::Error => "Nothing was changed.".into(),
        Outcome::Failed => format!("The roll failed after {took}: {done} instance(s) replaced, {left} left."),
        Outcome::Stopped | Outcome::HandedOver => {
            format!("Stopped after {took}: {done} instance(s) replaced, {left} left.")
        }
    }];
    let mut causes: Vec<_> = summary.seconds_by_cause.iter().filter(|(_, spent)| **spent >= 1.0).collect();
    causes.sort_by(|a, b| b.1.total_cmp(a.1));
    let causes: Vec<_> = causes
        .iter()
        .map(|(cause, spent)| {
            format!("{} {}", cause.replace("loadBalancers", "load balancers"), seconds(**spent))
        })
        .collect();
    if !causes.is_empty() {
        lines.push(format!("Time went to: {}.", causes.join(", ")));
    }
    lines.extend(summary.notes.iter().cloned());
    match summary.outcome {
        Outcome::Failed => lines.push(after_failure.into()),
        Outcome::Stopped => lines.push("Run the same command again to go on from here.".into()),
        Outcome::Done | Outcome::Refused | Outcome::Error | Outcome::HandedOver => {}
    }
    lines
}
