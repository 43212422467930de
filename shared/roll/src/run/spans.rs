//! The trace of a roll: a span for each action, and one for each drain, from its cordon to its termination.

use std::collections::BTreeMap;

use kops_model::InstanceId;
use tracing::{Span, field::Empty, info_span};

use crate::{
    decide::Action,
    event::{Event, Subject},
};

/// The spans of the drains that are under way.
#[derive(Default)]
pub(super) struct Spans(BTreeMap<InstanceId, Span>);

/// What an action is a part of.
enum Scope<'a> {
    Group,
    Instance(&'a Subject),
    Drain(&'a Subject),
}

impl Spans {
    /// Opens the span of `action`, inside that of its drain if it is part of one.
    pub(super) fn open(&mut self, action: &Action) -> Span {
        let (name, scope) = match action {
            Action::BeginGroup(_) => ("begin group", Scope::Group),
            Action::Taint(subject) => ("taint", Scope::Instance(subject)),
            Action::DisableScaleDown(subject) => ("shield", Scope::Instance(subject)),
            Action::RemoveInheritedMarks(subject) => ("unmark", Scope::Instance(subject)),
            Action::MarkForSurge(subject) => ("tag", Scope::Instance(subject)),
            Action::StartSurge(subject) => ("detach", Scope::Instance(subject)),
            Action::DeregisterEarly(subject, ..) => ("deregister", Scope::Instance(subject)),
            Action::RunBeforeDrainHook(subject) => ("before drain", Scope::Instance(subject)),
            Action::Cordon(subject) => ("cordon", Scope::Drain(subject)),
            Action::Deregister(subject, ..) => ("deregister", Scope::Drain(subject)),
            Action::Evict(subject, _) => ("evict", Scope::Drain(subject)),
            Action::EvictOwnPod(subject, _) => ("hand over", Scope::Drain(subject)),
            Action::RunCheck { .. } => ("check", Scope::Group),
            Action::Keep(subject) | Action::SetAside(subject) => {
                self.0.remove(&subject.instance);
                ("keep", Scope::Instance(subject))
            }
            Action::BeginSoak(_) => ("begin soak", Scope::Group),
            Action::PassSoak(_) => ("pass soak", Scope::Group),
            Action::Release(subject) => ("release", Scope::Instance(subject)),
            Action::DeleteNode(subject) => ("delete node", Scope::Drain(subject)),
            Action::Terminate { subject, .. } => {
                self.0.remove(&subject.instance);
                ("terminate", Scope::Instance(subject))
            }
            Action::Refill(_) => ("refill", Scope::Group),
            Action::ReportReplaced(subject) => ("replaced", Scope::Instance(subject)),
            Action::FinishGroup(_) => ("finish group", Scope::Group),
        };
        let span = |name: &str, subject: Option<&Subject>, parent: Option<&Span>| {
            info_span!(
                parent: parent.and_then(Span::id),
                "step",
                otel.name = name,
                group = action.group().as_str(),
                instance = subject.map(|subject| subject.instance.as_str()),
                node = subject.and_then(|subject| subject.node.as_ref()).map(|node| node.as_str()),
                error = Empty,
            )
        };
        match scope {
            Scope::Group => span(name, None, None),
            Scope::Instance(subject) => span(name, Some(subject), None),
            Scope::Drain(subject) => {
                let drain = self
                    .0
                    .entry(subject.instance.clone())
                    .or_insert_with(|| span("drain", Some(subject), None));
                span(name, Some(subject), Some(drain))
            }
        }
    }

    /// Ends the drain of an instance that a reading has shown to be gone.
    pub(super) fn observe(&mut self, event: &Event) {
        if let Event::Terminated(subject) | Event::Vanished(subject) = event {
            self.0.remove(&subject.instance);
        }
    }

    /// Ends the drains that the roll leaves unfinished.
    pub(super) fn abandon(&mut self) {
        for drain in std::mem::take(&mut self.0).into_values() {
            drain.record("error", "the roll ended before the drain did");
        }
    }
}
