//! What one read of the cluster shows of a group whose node was replaced to load new manifests.
//!
//! A revert terminates a control-plane node, so a member counts as down only if nothing else explains
//! why it does not serve. Whatever could not be read, or may have another cause, is unknown.

use std::time::Duration;

use jiff::Timestamp;
use kops_etcd::member_health::{self, Down};
use kops_model::{
    FaultKind, GroupName, InstanceId, duration,
    snapshot::{Group, Instance},
};

use super::{
    cluster::Cluster,
    plan::{GroupPlan, Stage},
};
use crate::reading::Reading;

/// How far the clock that dated the saved manifests may be ahead of the cloud's.
const CLOCK_SKEW: Duration = Duration::from_mins(5);

/// Stricter than `MemberHealth`, which says only whether a member serves. This also asks whether the new
/// manifests are the cause.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum ReplacementStatus {
    /// It serves etcd from image volumes.
    Serving,
    /// Its node did not load the migrated manifests.
    OldLayout,
    /// It does not serve, and nothing else explains that. It may still be starting.
    Down(DownMember),
    /// The read says nothing about the new manifests, for this reason.
    Unknown(String),
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct DownMember {
    pub(super) instance: InstanceId,
    pub(super) why: String,
    /// The time since the instance's launch.
    pub(super) age: Duration,
    /// Whether the API went down with it, as it does with fewer than three members.
    pub(super) api_is_down: bool,
}

impl DownMember {
    /// Whether a later read shows the same instance down in the same way.
    pub(super) fn is_confirmed_by(&self, later: &ReplacementStatus) -> bool {
        let ReplacementStatus::Down(later) = later else { return false };
        later.instance == self.instance && later.api_is_down == self.api_is_down
    }
}

impl ReplacementStatus {
    pub(super) async fn read(cluster: &impl Cluster, plan: &GroupPlan) -> Self {
        let reading = match cluster.read().await {
            Ok(reading) => reading,
            Err(fault) => return Self::Unknown(fault.to_string()),
        };
        match down_by_load_balancers(cluster, &reading, plan).await {
            Some(down) => Self::Down(down),
            None => Self::of(&reading, plan),
        }
    }

    fn of(reading: &Reading, plan: &GroupPlan) -> Self {
        let snapshot = &reading.snapshot;
        let incomplete =
            || Self::Unknown(reading.errors.first().map_or("a pod is missing".into(), ToString::to_string));
        if snapshot.cloud.is_none() || snapshot.kube.is_none() {
            return incomplete();
        }
        let (group, instance) = match new_instance(reading, plan) {
            Ok(found) => found,
            Err(why) => return Self::Unknown(why),
        };
        if reading.runs_old_layout(&plan.name) {
            return Self::OldLayout;
        }
        let Some(down) = member_health::why_down(snapshot, group, instance) else {
            let has_all_pods =
                reading.pods_of(&plan.name).count() == member_health::clusters_of(snapshot, group).len();
            return if reading.errors.is_empty() && has_all_pods { Self::Serving } else { incomplete() };
        };
        let other_down = other_groups(reading, plan)
            .find(|other| member_health::why_group_down(snapshot, other).is_some());
        if let Some(other) = other_down {
            return Self::Unknown(format!(
                "{down}, and the member of {} does not serve either",
                other.name()
            ));
        }
        match down {
            Down::NoInstance | Down::NotAsked => Self::Unknown(down.to_string()),
            // A control-plane kubelet joins through the API server on its own node, which needs the etcd
            // member on that node. So a node that never joins also counts against the manifests.
            Down::NotJoined
            | Down::NodeUnready
            | Down::PodMissing(_)
            | Down::PodUnready(_)
            | Down::ProbeFailed(_) => Self::down_unless_too_old(reading, plan, instance, down.to_string()),
        }
    }

    fn down_unless_too_old(reading: &Reading, plan: &GroupPlan, instance: &Instance, why: String) -> Self {
        let launched = instance.launched.unwrap_or(reading.snapshot.taken);
        if predates_the_manifests(launched, plan) {
            return Self::Unknown(format!(
                "{why}, but {} was launched before they were written",
                instance.id
            ));
        }
        Self::Down(DownMember {
            instance: instance.id.clone(),
            why,
            age: duration::since(launched, reading.snapshot.taken),
            api_is_down: reading.snapshot.kube.is_none(),
        })
    }

    pub(super) fn describe(&self, name: &GroupName) -> String {
        match self {
            Self::Serving => format!("{name} serves etcd from image volumes"),
            Self::OldLayout => {
                format!("the node of {name} does not run the migrated manifests; has kOps rewritten them?")
            }
            Self::Down(down) => format!("the etcd member of {name} is not serving: {}", down.why),
            Self::Unknown(why) => {
                format!("whether {name} works with its new manifests cannot be seen: {why}")
            }
        }
    }
}

/// Whether the instance that the plan replaces is seen to run still, with the original manifests.
pub(super) fn old_instance_runs(reading: &Reading, plan: &GroupPlan) -> bool {
    let is_old_and_live = |instance: &Instance| {
        plan.instance_to_replace.as_ref() == Some(&instance.id) && member_health::is_live(instance)
    };
    reading.snapshot.cloud.is_some()
        && reading.instances_of(&plan.name).any(is_old_and_live)
        && reading.runs_old_layout(&plan.name)
}

/// A plan that has the old instance's id needs no clock. Without the id, only the launch time can tell
/// the old instance from a new one.
fn predates_the_manifests(launched: Timestamp, plan: &GroupPlan) -> bool {
    let written = plan.records().map(|record| record.saved_at).min();
    plan.stage == Stage::Begun
        && plan.instance_to_replace.is_none()
        && written.is_some_and(|written| duration::since(launched, written) > CLOCK_SKEW)
}

fn other_groups<'a>(reading: &'a Reading, plan: &GroupPlan) -> impl Iterator<Item = &'a Group> {
    member_health::groups(&reading.snapshot).filter(|group| *group.name() != plan.name)
}

fn live_instances(group: &Group) -> Vec<&Instance> {
    group.instances.iter().filter(|instance| member_health::is_live(instance)).collect()
}

/// The instance that has taken the old one's place, or why there is none.
fn new_instance<'a>(reading: &'a Reading, plan: &GroupPlan) -> Result<(&'a Group, &'a Instance), String> {
    let group = reading.snapshot.group(&plan.name).ok_or("its group is gone")?;
    match live_instances(group)[..] {
        [] => Err(match reading.snapshot.launch_errors.get(&plan.name) {
            Some(error) => format!("it has no running instance: {error}"),
            None => "it has no running instance".into(),
        }),
        [old] if plan.instance_to_replace.as_ref() == Some(&old.id) => {
            Err(format!("the cloud still lists its old instance {}", old.id))
        }
        [new] => Ok((group, new)),
        _ => Err("it has several running instances".into()),
    }
}

/// With fewer than three members, the API stops answering when this member fails. It also stops when our
/// route to it is lost. The health checks of the group's load balancers tell the two apart.
async fn down_by_load_balancers(
    cluster: &impl Cluster,
    reading: &Reading,
    plan: &GroupPlan,
) -> Option<DownMember> {
    let api_is_silent = reading.snapshot.kube.is_none()
        && reading.snapshot.cloud.is_some()
        && reading.errors.iter().all(|fault| fault.kind == FaultKind::Transient);
    let others: Vec<_> = other_groups(reading, plan).collect();
    let members = others.len() + 1;
    let quorum = members / 2 + 1;
    // If the others make a quorum, this member alone cannot have taken the API down.
    let others_have_quorum = others.len() >= quorum;
    if !api_is_silent || others_have_quorum || others.iter().any(|other| live_instances(other).is_empty()) {
        return None;
    }
    let (group, instance) = new_instance(reading, plan).ok()?;
    if cluster.fails_health_checks(group, &instance.id).await != Ok(true) {
        return None;
    }
    let why = "the API is down, and its instance fails the health checks of its load balancers".into();
    match ReplacementStatus::down_unless_too_old(reading, plan, instance, why) {
        ReplacementStatus::Down(down) => Some(down),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use kops_etcd::manifest::Layout;
    use kops_model::{Fault, Probe, cloud::Power, fixture::Example};

    use super::{
        super::{plan::Change, saved::ManifestRecord},
        *,
    };
    use crate::reading::LivePod;

    const MINUTE: Duration = Duration::from_mins(1);

    fn plan(old: Option<&str>) -> GroupPlan {
        let record =
            ManifestRecord::new("cp0".into(), String::new(), String::new(), String::new(), Timestamp::now());
        GroupPlan {
            name: "cp0".into(),
            stage: Stage::Begun,
            instance_to_replace: old.map(Into::into),
            checks: Vec::new(),
            manifests: vec![Change { url: String::new(), diff: String::new(), record }],
        }
    }

    /// Three members, of which the first runs image volumes.
    fn reading(change: impl FnOnce(&mut Example)) -> Reading {
        let mut cluster = Example::default().control_plane(3);
        change(&mut cluster);
        let snapshot = cluster.snapshot();
        let pod = LivePod {
            node: "cp0-0".into(),
            layout: Layout::ImageVolumes,
            manager_image: String::new(),
            images: Vec::new(),
        };
        let clusters = member_health::clusters_of(&snapshot, &snapshot.groups[0]);
        let pods = clusters.into_iter().map(|etcd| (("cp0".into(), etcd.into()), pod.clone())).collect();
        Reading { stored: Default::default(), snapshot, errors: Vec::new(), skipped: Vec::new(), pods }
    }

    fn fail(cluster: &mut Example, node: &str) {
        cluster.kube.probes.insert(node.into(), Probe::Failed("etcd".into()));
    }

    #[test]
    fn only_a_new_instance_that_alone_does_not_serve_is_down() {
        let (replaced, failing) = (plan(Some("old")), || reading(|cluster| fail(cluster, "cp0-0")));
        assert_eq!(ReplacementStatus::of(&reading(|_| {}), &replaced), ReplacementStatus::Serving);
        assert!(matches!(ReplacementStatus::of(&failing(), &replaced), ReplacementStatus::Down(_)));
        let not_joined = reading(|cluster| cluster.remove_node("cp0-0"));
        assert!(matches!(ReplacementStatus::of(&not_joined, &replaced), ReplacementStatus::Down(_)));

        let is_unknown = |reading: Reading, plan: &GroupPlan| {
            matches!(ReplacementStatus::of(&reading, plan), ReplacementStatus::Unknown(_))
        };
        assert!(is_unknown(failing(), &plan(Some("cp0-0"))));
        assert!(is_unknown(reading(|cluster| cluster.machine("cp0-0").power = Power::Pending), &replaced));
        assert!(is_unknown(reading(|cluster| cluster.add_instance("cp0", "second")), &replaced));
        assert!(is_unknown(
            reading(|cluster| ["cp0-0", "cp1-0"].iter().for_each(|n| fail(cluster, n))),
            &replaced
        ));
        let (mut no_api, mut no_cloud, mut no_events) = (failing(), failing(), reading(|_| {}));
        (no_api.snapshot.kube, no_cloud.snapshot.cloud) = (None, None);
        no_events.errors.push(Fault::new(FaultKind::Transient, "list events", "it timed out"));
        assert!([no_api, no_cloud, no_events].into_iter().all(|reading| is_unknown(reading, &replaced)));
    }

    #[test]
    fn an_instance_from_before_the_manifests_says_nothing_of_them() {
        let launched = |ago: Duration| {
            reading(|cluster| {
                fail(cluster, "cp0-0");
                cluster.machine("cp0-0").launched = Timestamp::now() - ago;
            })
        };
        assert!(matches!(
            ReplacementStatus::of(&launched(60 * MINUTE), &plan(None)),
            ReplacementStatus::Unknown(_)
        ));
        assert!(matches!(ReplacementStatus::of(&launched(MINUTE), &plan(None)), ReplacementStatus::Down(_)));
    }
}
