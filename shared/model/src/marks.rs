//! The marks that a roll puts on a Node, and the annotation that records which of them are ours.
//!
//! A mark and its record are written in one patch, so a crash never leaves one without the other. A mark
//! that someone else had set is never recorded, and so never removed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use crate::node::EXCLUDE_LABEL;
use crate::node::{Node, Taint};

/// The annotation that lists our marks: `{"version":1,"marks":["cordon"]}`.
pub const RECORD: &str = "kops-plugins/marks";
/// kOps' taint for a Node that is about to be replaced.
pub const TAINT: &str = "kops.k8s.io/scheduled-for-update";
/// The annotation that keeps cluster-autoscaler from removing a Node.
pub const NO_SCALE_DOWN: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

const VERSION: u32 = 1;

/// One thing that a roll does to a Node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mark {
    /// The taint [`TAINT`], which makes the scheduler prefer other Nodes.
    Taint,
    /// `spec.unschedulable`, as `kubectl cordon` sets it.
    Cordon,
    /// The label [`EXCLUDE_LABEL`].
    Exclude,
    /// The annotation [`NO_SCALE_DOWN`].
    NoScaleDown,
    /// The drain has begun. This mark exists only in the record. The cordon cannot tell that, because
    /// someone else may have set it.
    Drain,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    marks: BTreeSet<Mark>,
}

/// What the [`RECORD`] annotation of a Node holds.
enum RecordState {
    Absent,
    /// It is malformed, or a later release wrote it.
    Unreadable,
    Marks(BTreeSet<Mark>),
}

/// A change to a Node. It serializes as a merge patch that applies only to the version it was made from.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodePatch {
    /// The version of the Node from which the patch was made. The server refuses it for any other.
    pub resource_version: String,
    /// Labels to set, or with `None` to remove.
    pub labels: BTreeMap<String, Option<String>>,
    /// Annotations to set, or with `None` to remove.
    pub annotations: BTreeMap<String, Option<String>>,
    /// The whole new list of taints.
    pub taints: Option<Vec<Taint>>,
    /// The new cordon state.
    pub unschedulable: Option<bool>,
}

impl NodePatch {
    /// The body of the request.
    pub fn to_json(&self) -> serde_json::Value {
        let mut patch = serde_json::json!({"spec": {}, "metadata": {
            "resourceVersion": self.resource_version, "labels": self.labels, "annotations": self.annotations,
        }});
        if let Some(taints) = &self.taints {
            patch["spec"]["taints"] = serde_json::json!(taints);
        }
        if let Some(unschedulable) = self.unschedulable {
            patch["spec"]["unschedulable"] = unschedulable.into();
        }
        patch
    }

    /// Changes `node` as the API server would.
    pub fn apply(&self, node: &mut Node) {
        for (changes, map) in [(&self.labels, &mut node.labels), (&self.annotations, &mut node.annotations)] {
            for (key, value) in changes {
                match value {
                    Some(value) => map.insert(key.clone(), value.clone()),
                    None => map.remove(key),
                };
            }
        }
        if let Some(taints) = &self.taints {
            node.taints.clone_from(taints);
        }
        node.unschedulable = self.unschedulable.unwrap_or(node.unschedulable);
    }
}

impl Node {
    fn record(&self) -> RecordState {
        let Some(text) = self.annotations.get(RECORD) else { return RecordState::Absent };
        match serde_json::from_str(text) {
            Ok(Record { version: VERSION, marks }) => RecordState::Marks(marks),
            _ => RecordState::Unreadable,
        }
    }

    /// The marks that a roll has recorded on this Node.
    pub fn marks(&self) -> BTreeSet<Mark> {
        match self.record() {
            RecordState::Marks(marks) => marks,
            RecordState::Absent | RecordState::Unreadable => BTreeSet::new(),
        }
    }

    /// Whether this release cannot read the Node's record. The caller must then leave the record as it is.
    pub fn has_unreadable_marks(&self) -> bool {
        matches!(self.record(), RecordState::Unreadable)
    }

    /// The former name of [`Self::has_mark`].
    #[deprecated(note = "use `has_mark`")]
    pub fn bears(&self, mark: Mark) -> bool {
        self.has_mark(mark)
    }

    /// Whether `mark` is in effect, whoever set it. [`Self::marks`] lists only those that a roll set.
    pub fn has_mark(&self, mark: Mark) -> bool {
        match mark {
            Mark::Taint => self.has_taint(TAINT),
            Mark::Cordon => self.unschedulable,
            Mark::Exclude => self.labels.contains_key(EXCLUDE_LABEL),
            Mark::NoScaleDown => self.annotations.contains_key(NO_SCALE_DOWN),
            Mark::Drain => self.marks().contains(&Mark::Drain),
        }
    }

    /// The patch that sets and records those of `marks` that are not in effect, if there are any.
    pub fn marking(&self, marks: &[Mark]) -> Option<NodePatch> {
        let added: BTreeSet<_> = marks.iter().copied().filter(|mark| !self.has_mark(*mark)).collect();
        if added.is_empty() {
            return None;
        }
        Some(self.patch(&added, true, &self.marks() | &added))
    }

    /// The patch that removes every recorded mark, if there are any.
    pub fn unmarking(&self) -> Option<NodePatch> {
        let mut ours = self.marks();
        if ours.is_empty() {
            return None;
        }
        // Karpenter and the termination handler put their own name in the label when they take a Node
        // over, and rely on the cordon that they found.
        let label_is_taken_over = ours.contains(&Mark::Exclude)
            && self.labels.get(EXCLUDE_LABEL).is_some_and(|value| !value.is_empty());
        if label_is_taken_over {
            ours.remove(&Mark::Exclude);
        }
        if label_is_taken_over || self.removed_by().is_some() {
            ours.remove(&Mark::Cordon);
        }
        Some(self.patch(&ours, false, BTreeSet::new()))
    }

    /// The patch that sets or removes kOps' taint and records nothing, if it would change anything.
    pub fn tainting(&self, on: bool) -> Option<NodePatch> {
        if self.has_mark(Mark::Taint) == on {
            return None;
        }
        Some(self.patch(&[Mark::Taint].into(), on, self.marks()))
    }

    /// The patch that turns the marks in `changed` on or off, and makes `recorded` the new record.
    fn patch(&self, changed: &BTreeSet<Mark>, on: bool, recorded: BTreeSet<Mark>) -> NodePatch {
        let mut patch = NodePatch { resource_version: self.resource_version.clone(), ..NodePatch::default() };
        for mark in changed {
            match mark {
                Mark::Taint => {
                    let others = self.taints.iter().filter(|taint| taint.key != TAINT).cloned();
                    let ours =
                        Taint { key: TAINT.into(), effect: "PreferNoSchedule".into(), ..Taint::default() };
                    patch.taints = Some(others.chain(on.then_some(ours)).collect());
                }
                Mark::Cordon => patch.unschedulable = Some(on),
                Mark::Exclude => _ = patch.labels.insert(EXCLUDE_LABEL.into(), on.then(String::new)),
                Mark::NoScaleDown => {
                    _ = patch.annotations.insert(NO_SCALE_DOWN.into(), on.then(|| "true".into()))
                }
                Mark::Drain => {}
            }
        }
        let record = if recorded.is_empty() {
            None
        } else {
            serde_json::to_string(&Record { version: VERSION, marks: recorded }).ok()
        };
        patch.annotations.insert(RECORD.into(), record);
        patch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: [Mark; 5] = [Mark::Taint, Mark::Cordon, Mark::Exclude, Mark::NoScaleDown, Mark::Drain];

    fn marked(mut node: Node) -> Node {
        node.marking(&ALL).unwrap().apply(&mut node);
        node
    }

    fn unmarked(mut node: Node) -> Node {
        node.unmarking().unwrap().apply(&mut node);
        node
    }

    #[test]
    fn version_1_of_the_record_is_written_and_read() {
        let node = marked(Node::default());
        let stored = r#"{"version":1,"marks":["taint","cordon","exclude","no-scale-down","drain"]}"#;
        assert_eq!(node.annotations[RECORD], stored);
        assert_eq!(node.marks(), ALL.into());
        assert_eq!(unmarked(node), Node::default());
    }

    #[test]
    fn marks_that_were_already_there_stay() {
        let mut theirs = Node { unschedulable: true, ..Node::default() };
        theirs.labels.insert(EXCLUDE_LABEL.into(), String::new());
        theirs.annotations.insert(NO_SCALE_DOWN.into(), "true".into());
        theirs.taints.push(Taint { key: "gpu".into(), effect: "NoSchedule".into(), ..Taint::default() });
        assert_eq!(unmarked(marked(theirs.clone())), theirs);
    }

    #[test]
    fn a_node_that_another_controller_took_over_stays_out_of_service() {
        let mut node = marked(Node::default());
        node.labels.insert(EXCLUDE_LABEL.into(), "aws-node-termination-handler".into());
        let node = unmarked(node);
        assert!(node.unschedulable && node.has_mark(Mark::Exclude) && !node.has_mark(Mark::Taint));
    }

    #[test]
    fn a_record_of_a_later_version_is_left_alone() {
        let mut node = Node::default();
        node.annotations.insert(RECORD.into(), r#"{"version":2,"marks":["cordon"]}"#.into());
        assert!(node.has_unreadable_marks());
        assert_eq!(node.unmarking(), None);
    }
}
