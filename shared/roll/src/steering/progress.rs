//! What a run tells other machines through the Lease: how far it is, and in the end how it ended.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::event::Subject;

const VERSION: u32 = 1;

/// What a run is doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// It replaces instances.
    #[default]
    Roll,
    /// It gives a roll up.
    Abort,
    /// It takes a roll back.
    Rollback,
}

/// How far the latest run has come. It is only shown, and no decision rests on it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Progress {
    /// The name of the cluster, which the run has checked against the cloud.
    pub cluster: String,
    /// What the run is doing.
    pub task: Task,
    /// How many instances it has selected.
    pub total: usize,
    /// How many of them are gone and have a ready replacement.
    pub replaced: usize,
    /// How many of them are drained and still run.
    pub drained: usize,
    /// The first of the instances that it has begun and not finished.
    pub in_flight: Vec<InFlight>,
    /// Each completes the sentence "waiting for …".
    pub waiting_for: Vec<String>,
    /// Absent until the run has a pace to go by.
    pub seconds_left: Option<u64>,
    /// Set once the run has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<LastResult>,
}

/// An instance that a run has begun and not finished.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InFlight {
    /// Which instance.
    #[serde(flatten)]
    pub subject: Subject,
    /// `surging`, `draining` or `terminated`. A terminated instance lacks a ready replacement.
    pub phase: String,
}

/// How a run ended.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LastResult {
    /// What the run was doing.
    pub task: Task,
    /// As in the event `finished`.
    pub outcome: String,
    /// The first line of its error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// How many selected instances are gone and have a ready replacement.
    pub replaced: usize,
    /// How many are left.
    pub remaining: usize,
    /// How long it took.
    pub seconds: u64,
    /// When it ended.
    pub ended: Timestamp,
    /// Who ran it.
    pub holder: String,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    progress: Progress,
}

impl Progress {
    /// Reads the Lease's annotation. `None` if it is damaged or of a later version.
    pub fn parse(text: &str) -> Option<Self> {
        let stored: Stored = serde_json::from_str(text).ok()?;
        (stored.version == VERSION).then_some(stored.progress)
    }

    pub(crate) fn to_annotation(&self) -> Option<String> {
        serde_json::to_string(&Stored { version: VERSION, progress: self.clone() }).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = concat!(
        r#"{"version":1,"progress":{"cluster":"a.io","task":"roll","total":3,"replaced":1,"drained":0,"#,
        r#""inFlight":[{"group":"nodes","instance":"i-1","node":"a","phase":"draining"}],"#,
        r#""waitingFor":["pod a/b to stop"],"secondsLeft":90,"result":{"task":"roll","outcome":"failed","#,
        r#""error":"why","replaced":1,"remaining":2,"seconds":7,"ended":"2026-01-02T03:04:05Z","holder":"me"}}}"#
    );

    #[test]
    fn version_1_is_read_and_written_whole_and_a_later_one_is_not_guessed_at() {
        assert_eq!(Progress::parse(VERSION_1).unwrap().to_annotation().unwrap(), VERSION_1);
        assert_eq!(Progress::parse(&VERSION_1.replacen(":1,", ":2,", 1)), None);
    }
}
