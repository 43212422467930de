//! What the Lease remembers of an unfinished roll.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use kops_model::{
    GroupName, InstanceId, Standing, duration,
    snapshot::{Instance, Reason, Snapshot},
};
use serde::{Deserialize, Serialize};

use crate::event::Subject;

/// A record has the lowest version that can hold it, so that the first release can still finish a plain roll.
const PLAIN_VERSION: u32 = 1;
const STEERED_VERSION: u32 = 2;

/// How far the cloud's clock may be from ours.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(30);

/// The facts about an unfinished roll that cannot be read off Nodes and instances.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// When the first of its runs began.
    pub began: Timestamp,
    /// Its groups. One whose last instance is gone may still be waiting for the replacement.
    pub groups: BTreeSet<GroupName>,
    /// The values of `--instance`, which a rerun must accept although some are gone.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub chosen: BTreeSet<String>,
    /// Set for a forced roll.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forced: Option<Forced>,
    /// The instances that were terminated, or were about to be, and whose `--after-replace` has not passed.
    #[serde(default, rename = "owedHooks", skip_serializing_if = "Vec::is_empty")]
    pub(crate) owed_hooks: Vec<Subject>,
    /// The groups that are in the roll only for instances which were named.
    #[serde(default, rename = "namedOnly", skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) named_only: BTreeSet<GroupName>,
    /// The revisions of workloads that were last moved, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) moved: Vec<String>,
    /// The revisions that were last seen failing on new nodes.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) failing: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Baseline::is_empty")]
    pub(crate) baseline: Baseline,
    /// The instances that are marked for a surge, on a cloud that cannot keep such a mark.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) surging: BTreeSet<InstanceId>,
    /// The instances whose drain has begun, on a cloud that reuses names. There the Node is deleted just
    /// before the instance, and takes the marks of the drain with it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) draining: BTreeSet<InstanceId>,
    /// The instances that `chosen` meant, on a cloud that reuses names.
    #[serde(default, rename = "chosenIds", skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) chosen_ids: BTreeSet<InstanceId>,
    #[serde(default, skip_serializing_if = "Steered::is_empty")]
    pub(crate) steered: Steered,
}

/// What a soak, a rollback or a limit leaves for later runs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Steered {
    /// The length of the roll's soak.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) soak_seconds: Option<u64>,
    /// Whether the roll has a `--check`. Its command is not stored, since a Lease is no place for one to run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_check: bool,
    /// The groups whose soak has passed.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) soaked: BTreeSet<GroupName>,
    /// The old instances that a soak or a failed check has kept. Each is listed until it is gone, also if it serves again.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) kept: BTreeMap<InstanceId, GroupName>,
    /// The groups that a rollback took back, and that no roll has worked on since.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) rolled_back: BTreeSet<GroupName>,
    /// The new instances that a rollback turned down. They keep their marks until they are gone.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) rejected: BTreeMap<InstanceId, GroupName>,
    /// The roll ended at `--limit` or `--until`, and the record holds only what it had selected.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) partial: bool,
}

impl Steered {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn soak(&self) -> Option<Duration> {
        self.soak_seconds.map(|seconds| Duration::from_secs(seconds.min(u32::MAX.into())))
    }

    /// Whether a soak has kept the instance, or a rollback has turned it down.
    pub(crate) fn has_set_aside(&self, id: &InstanceId) -> bool {
        self.kept.contains_key(id) || self.rejected.contains_key(id)
    }

    pub(crate) fn has_set_aside_any_of(&self, group: &GroupName) -> bool {
        self.kept.values().chain(self.rejected.values()).any(|of| of == group)
    }
}

/// How the cluster was before the roll changed it. Every run of the roll measures harm against this. If a
/// rerun measured against the cluster as it found it, it would accept the harm that stopped the last run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Baseline {
    /// When the youngest instance was launched. Any that is younger is one of the roll's replacements.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) last_launch: Option<Timestamp>,
    /// For each workload that was unhealthy, how many of its pods were unready.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) unready_pods: BTreeMap<String, usize>,
    /// For each group, the keys of the taints that all its old nodes had and its spec does not ask for.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) taints: BTreeMap<GroupName, BTreeSet<String>>,
    /// For each load balancer that was read, how many nodes were healthy in it.
    #[serde(rename = "healthyTargets", skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) healthy_backends: BTreeMap<String, HealthyBackends>,
}

/// How many nodes of the groups behind a load balancer are healthy in it when nothing is wrong.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum HealthyBackends {
    /// Every node.
    All,
    /// Only this many, as where just the nodes with an ingress pod pass the health check.
    Only(usize),
}

impl Baseline {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The start of a forced roll.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Forced {
    /// When `--force` was first passed.
    pub began: Timestamp,
    /// Every instance that the cluster had then. These are the ones to replace, however far the clocks are apart.
    pub instances: BTreeSet<InstanceId>,
}

impl Record {
    pub(crate) fn new(began: Timestamp) -> Self {
        Self {
            version: PLAIN_VERSION,
            began,
            groups: BTreeSet::new(),
            chosen: BTreeSet::new(),
            forced: None,
            owed_hooks: Vec::new(),
            named_only: BTreeSet::new(),
            moved: Vec::new(),
            failing: BTreeSet::new(),
            baseline: Baseline::default(),
            surging: BTreeSet::new(),
            draining: BTreeSet::new(),
            chosen_ids: BTreeSet::new(),
            steered: Steered::default(),
        }
    }

    /// A record that starts at `began`, and has of this one only what `--force` and `--instance` selected.
    pub(crate) fn only_selection(&self, began: Timestamp) -> Self {
        let Self { forced, chosen, chosen_ids, .. } = self.clone();
        Self { forced, chosen, chosen_ids, ..Self::new(began) }
    }

    /// Whether a soak or a failed check has kept the instance.
    pub fn keeps(&self, id: &InstanceId) -> bool {
        self.steered.kept.contains_key(id)
    }

    /// Whether a rollback has turned the instance down.
    pub fn rejects(&self, id: &InstanceId) -> bool {
        self.steered.rejected.contains_key(id)
    }

    /// Whether the roll was taken back, and no roll has gone on since.
    pub fn is_rolled_back(&self) -> bool {
        !self.steered.rolled_back.is_empty()
    }

    /// Whether the first release began this roll. It kept no baseline.
    pub(crate) fn is_of_first_release(&self) -> bool {
        self.baseline.last_launch.is_none()
    }

    /// Whether an instance with this launch time is younger than the roll.
    pub(crate) fn is_during_roll(&self, launched: Timestamp) -> bool {
        duration::since(launched, self.began) < MAX_CLOCK_SKEW
            && launched > self.baseline.last_launch.unwrap_or(self.began)
    }

    /// Whether `--force` asked for this instance to be replaced.
    pub(crate) fn forces(&self, id: &InstanceId) -> bool {
        self.forced.as_ref().is_some_and(|forced| forced.instances.contains(id))
    }

    /// Corrects the reasons in `snapshot` by what only this record knows.
    pub(crate) fn correct_reasons(&self, snapshot: &mut Snapshot) {
        let reuses_names = snapshot.cloud.is_some_and(|cloud| cloud.reuses_names);
        for instance in snapshot.groups.iter_mut().flat_map(|group| &mut group.instances) {
            if instance.standing == Standing::Leaving {
                continue;
            }
            if self.has_deleted_node_of(instance) {
                instance.reasons.push(Reason::HalfDrained);
            }
            // The cloud has recreated a machine that was being drained, and the new one has its Node.
            let is_new = instance.launched > self.baseline.last_launch;
            let marks_are_its_own =
                self.draining.contains(&instance.id) || self.steered.rejected.contains_key(&instance.id);
            if reuses_names && is_new && !marks_are_its_own {
                instance.reasons.retain(|reason| *reason != Reason::HalfDrained);
            }
            if self.surging.contains(&instance.id) && !instance.is_marked_for_surge() {
                instance.reasons.push(Reason::Detached);
            }
        }
    }

    /// Whether a run drained `instance` and deleted its Node, and then did not get to terminate it.
    pub(crate) fn has_deleted_node_of(&self, instance: &Instance) -> bool {
        instance.node.is_none() && self.draining.contains(&instance.id)
    }

    pub(crate) fn without_force(self) -> Self {
        Self { forced: None, ..self }
    }

    /// Drops everything about the groups that are `finished`.
    pub(crate) fn forget_groups(&mut self, finished: impl Fn(&GroupName) -> bool) {
        self.groups.retain(|name| !finished(name));
        self.owed_hooks.retain(|owed| !finished(&owed.group));
        self.baseline.taints.retain(|name, _| !finished(name));
        self.named_only.retain(|name| !finished(name));
        self.steered.soaked.retain(|name| !finished(name));
        self.steered.rolled_back.retain(|name| !finished(name));
        self.steered.kept.retain(|_, name| !finished(name));
        self.steered.rejected.retain(|_, name| !finished(name));
        // However the roll was finished, the next `--force` must start afresh.
        if self.groups.is_empty() {
            self.forced = None;
        }
    }

    /// Reads the Lease's annotation. `None` if it is damaged or of a later version.
    pub fn parse(text: &str) -> Option<Self> {
        let record: Self = serde_json::from_str(text).ok()?;
        matches!(record.version, PLAIN_VERSION | STEERED_VERSION).then_some(record)
    }

    /// The annotation's value, or `None` if there is nothing to remember.
    pub(crate) fn to_annotation(&self) -> Option<String> {
        if self.groups.is_empty() && self.forced.is_none() && !self.steered.partial {
            return None;
        }
        let version = if self.steered.is_empty() { PLAIN_VERSION } else { STEERED_VERSION };
        serde_json::to_string(&Self { version, ..self.clone() }).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = concat!(
        r#"{"version":1,"began":"2026-01-02T03:04:05Z","groups":["nodes"],"chosen":["i-1"],"#,
        r#""forced":{"began":"2026-01-02T03:04:05Z","instances":["i-1","i-2"]}}"#
    );

    #[test]
    fn version_1_is_read_and_written_whole() {
        assert_eq!(Record::parse(VERSION_1).unwrap().to_annotation().unwrap(), VERSION_1);
    }

    #[test]
    fn version_2_is_read_and_written_whole_and_only_while_it_is_needed() {
        let version_2 = concat!(
            r#"{"version":2,"began":"2026-01-02T03:04:05Z","groups":["a","b"],"steered":{"soakSeconds":60,"hasCheck":true,"#,
            r#""soaked":["a"],"kept":{"i-1":"b"},"rolledBack":["b"],"rejected":{"i-2":"b"},"partial":true}}"#
        );
        let mut record = Record::parse(version_2).unwrap();
        assert_eq!(record.to_annotation().unwrap(), version_2);
        record.steered = Steered::default();
        assert!(record.to_annotation().unwrap().starts_with(r#"{"version":1,"#));
    }

    #[test]
    fn a_later_version_is_not_guessed_at() {
        assert_eq!(Record::parse(&VERSION_1.replace(":1,", ":3,")), None);
    }
}
