//! The events and the result of a steered run. [`Event`] and [`Summary`] cannot grow, so these stand beside them.

use std::collections::BTreeMap;

use kops_model::{GroupName, InstanceId, NodeName};
use serde::{Serialize, Serializer};

use crate::event::{Event, Outcome, Subject, Summary};

/// An old instance, and the one that takes its place.
///
/// A cloud does not say which launch stands for which instance. They are paired in the order of launch.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Replacement {
    /// The old instance.
    #[serde(flatten)]
    pub old: Subject,
    /// Absent while none is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_instance: Option<InstanceId>,
    /// Absent while that has no Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_node: Option<NodeName>,
}

impl Replacement {
    /// The replacement of `old` by `new`.
    pub fn new(old: Subject, new: Option<Subject>) -> Self {
        let (new_instance, new_node) = new.map_or((None, None), |new| (Some(new.instance), new.node));
        Self { old, new_instance, new_node }
    }

    /// The new instance, if it is known.
    pub fn new_subject(&self) -> Option<Subject> {
        let (group, node) = (self.old.group.clone(), self.new_node.clone());
        Some(Subject { group, instance: self.new_instance.clone()?, node })
    }
}

/// Something that happened, and that an [`Event`] cannot tell in full.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum DetailedEvent {
    /// An instance that we terminated has a ready replacement.
    Replaced(Replacement),
    /// An instance is drained, and stays until its group's soak is over.
    Kept(Replacement),
    /// A group must now be healthy for this long.
    Soaking { group: GroupName, seconds: u64 },
    /// The check passed for a group.
    Checked { group: GroupName },
    /// The roll begins nothing new until it is resumed.
    Paused { by: String },
    /// The pause is over.
    Resumed,
    /// The roll begins nothing new, and ends once what is in flight has finished.
    Stopping { reason: String },
    /// A rollback holds the lock, and has found this many new instances.
    RollingBack { cluster: String, instances: usize },
    /// A rollback has put an old node back into service.
    Restored(Subject),
    /// The run ended. It is always the last event.
    Finished(Box<Report>),
}

impl DetailedEvent {
    /// The same with less detail, if an [`Event`] can tell it at all.
    pub fn to_event(&self) -> Option<Event> {
        match self {
            Self::Replaced(replacement) => Some(Event::Replaced(replacement.old.clone())),
            Self::Finished(report) => Some(Event::Finished(report.summary.clone())),
            _ => None,
        }
    }
}

/// The end of a run, in full.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// Its outcome is `Done` for a partial roll too.
    pub summary: Summary,
    /// Whether `--limit` or `--until` ended it with instances left.
    pub is_partial: bool,
    /// Whether it failed, and `--rollback-on-failure` then took it back in full.
    pub was_rolled_back: bool,
    /// Whether a `rollback` from another process has ended it.
    pub was_interrupted: bool,
    /// The instances that it terminated and saw replaced, or drained and kept.
    pub replacements: Vec<Replacement>,
    /// The selected instances that still run. For a rollback, those that are still in service.
    pub left: Vec<Subject>,
}

impl From<Summary> for Report {
    fn from(summary: Summary) -> Self {
        Self {
            summary,
            is_partial: false,
            was_rolled_back: false,
            was_interrupted: false,
            replacements: Vec::new(),
            left: Vec::new(),
        }
    }
}

impl Report {
    /// The word for how it ended, as scripts see it.
    pub fn outcome(&self) -> &'static str {
        match self.summary.outcome {
            Outcome::Done if self.is_partial => "partial",
            Outcome::Done => "done",
            Outcome::Refused => "refused",
            Outcome::Error => "error",
            Outcome::Failed => "failed",
            Outcome::Stopped => "stopped",
            Outcome::HandedOver => "handed-over",
        }
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields<'a> {
            outcome: &'a str,
            #[serde(skip_serializing_if = "Option::is_none")]
            error: &'a Option<String>,
            replaced: usize,
            remaining: usize,
            notes: &'a [String],
            seconds: f64,
            seconds_by_cause: &'a BTreeMap<&'static str, f64>,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            rolled_back: bool,
        }
        let Summary { error, replaced, remaining, notes, seconds, seconds_by_cause, .. } = &self.summary;
        let fields = Fields {
            outcome: self.outcome(),
            error,
            replaced: *replaced,
            remaining: *remaining,
            notes,
            seconds: *seconds,
            seconds_by_cause,
            rolled_back: self.was_rolled_back,
        };
        fields.serialize(to)
    }
}
