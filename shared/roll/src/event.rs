//! What a roll reports. Progress bars, plain lines and JSON Lines are views of this one stream.

use std::{collections::BTreeMap, fmt};

use kops_model::{
    GroupName, InstanceId, NodeName,
    snapshot::{Group, Instance},
};
use serde::{Deserialize, Serialize};

use crate::wait::WaitKind;

/// The instance that an action or an event is about.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    /// The instance group that it is in.
    pub group: GroupName,
    /// The cloud's id for it.
    pub instance: InstanceId,
    /// Absent if it has no Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
}

impl Subject {
    pub(crate) fn new(group: &Group, instance: &Instance) -> Self {
        Self {
            group: group.name().clone(),
            instance: instance.id.clone(),
            node: instance.node_name().cloned(),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.node {
            Some(node) if node.as_str() != self.instance.as_str() => write!(f, "{} ({node})", self.instance),
            _ => self.instance.fmt(f),
        }
    }
}

/// Something that happened.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Event {
    /// The run holds the lock and will replace this many instances.
    Started { cluster: String, instances: usize },
    /// Work on a group began.
    GroupStarted { group: GroupName, instances: usize },
    /// A node was tainted.
    Tainted(Subject),
    /// A surge began: the instance's replacement is being launched while it still runs.
    Detached(Subject),
    /// A hook began.
    Hook {
        hook: &'static str,
        #[serde(flatten)]
        subject: Subject,
    },
    /// A node was cordoned, and its drain began.
    Cordoned(Subject),
    /// An instance began to leave a load balancer.
    Deregistered {
        #[serde(flatten)]
        subject: Subject,
        balancer: String,
    },
    /// A pod's eviction was accepted.
    Evicted {
        #[serde(flatten)]
        subject: Subject,
        pod: String,
    },
    /// A node's last pod left.
    Drained(Subject),
    /// An instance was terminated.
    Terminated(Subject),
    /// A selected instance went away by itself.
    Vanished(Subject),
    /// An instance that we terminated has a ready replacement.
    Replaced(Subject),
    /// A group is done.
    GroupFinished { group: GroupName },
    /// The roll began to wait for something else than before.
    Waiting {
        #[serde(skip_serializing_if = "Option::is_none")]
        group: Option<GroupName>,
        #[serde(skip_serializing_if = "Option::is_none")]
        instance: Option<InstanceId>,
        #[serde(rename = "for")]
        kind: WaitKind,
        message: String,
    },
    /// Something went wrong or was given up, and the roll goes on.
    Warning { message: String },
    /// The run ended. It is always the last event.
    Finished(Summary),
}

/// How a run ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// Every selected instance was replaced, or there was none.
    Done,
    /// A blocker or another run kept it from starting.
    Refused,
    /// It could not find something out, and changed nothing.
    Error,
    /// A change failed, or a wait ran out.
    Failed,
    /// The operator stopped it.
    Stopped,
    /// It evicted its own pod, and the next one will go on.
    HandedOver,
}

/// The end of a run.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// How it ended.
    pub outcome: Outcome,
    /// Why, unless it is done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// How many selected instances are gone and have a ready replacement.
    pub replaced: usize,
    /// How many are still there, or have no ready replacement yet.
    pub remaining: usize,
    /// What state the cluster is left in, and any command that is needed to mend it.
    pub notes: Vec<String>,
    /// How long it took.
    pub seconds: f64,
    /// Where that time went. Waits that overlap share it.
    pub seconds_by_cause: BTreeMap<&'static str, f64>,
    /// Whether another run has taken the cluster over.
    #[serde(skip)]
    pub lock_lost: bool,
}

impl Summary {
    /// The summary of a run that ended before its first change.
    pub fn untouched(outcome: Outcome, error: Option<String>, remaining: usize) -> Self {
        let (notes, seconds_by_cause) = Default::default();
        Self {
            outcome,
            error,
            replaced: 0,
            remaining,
            notes,
            seconds: 0.0,
            seconds_by_cause,
            lock_lost: false,
        }
    }
}
