//! What looks at the cluster show of a group whose node was replaced to load new manifests.
//!
//! Undoing a migration ends a control-plane node, so it takes evidence that this very member fails.
//! Whatever could not be read, and whatever something else may explain, is no evidence.

use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use kops_etcd::{
    manifest::Layout,
    member::{self, Down},
};
use kops_model::{FaultKind, Group, GroupName, Instance, InstanceId, duration, fleet::TargetState};
use tokio::time::Instant;

use super::plan::{GroupPlan, Stage};
use crate::sources::{Sources, View};

/// How long a member must be seen to fail without a break, unless `--validation-timeout` is shorter. It
/// lets a Node report in again after an outage of the API.
const CONFIRMATION: Duration = Duration::from_mins(1);
/// How far the clock that dated the saved manifests may be ahead of the cloud's.
const CLOCK_SKEW: Duration = Duration::from_mins(5);

/// What one look shows.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Finding {
    /// It serves etcd from image volumes.
    Serves,
    /// Its node did not load the migrated manifests.
    OldLayout,
    /// It does not serve, and nothing else explains that. It may still be starting.
    Down(DownMember),
    /// The look tells nothing about the new manifests, for this reason.
    Unclear(String),
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct DownMember {
    pub(super) instance: InstanceId,
    pub(super) why: String,
    /// The time since its launch.
    age: Duration,
    /// Whether the API went down with it, as it does with fewer than three members.
    pub(super) api_is_down: bool,
}

impl Finding {
    /// Looks at the cluster.
    pub(super) async fn look(sources: &Sources, plan: &GroupPlan) -> Self {
        let view = match sources.look().await {
            Ok(view) => view,
            Err(fault) => return Self::Unclear(fault.to_string()),
        };
        let finding = Self::of(&view, plan);
        match ask_balancers(sources, &view, plan).await {
            Some(down) => Self::Down(down),
            None => finding,
        }
    }

    fn of(view: &View, plan: &GroupPlan) -> Self {
        let snapshot = &view.snapshot;
        let unread = || view.errors.first().map_or("a pod is missing".into(), ToString::to_string);
        if !snapshot.cloud_seen || snapshot.kube.is_none() {
            return Self::Unclear(unread());
        }
        let (group, instance) = match new_instance(view, plan) {
            Ok(found) => found,
            Err(why) => return Self::Unclear(why),
        };
        let pods: Vec<_> = view.pods_of(&plan.name).collect();
        if pods.iter().any(|pod| pod.layout != Layout::ImageVolumes) {
            return Self::OldLayout;
        }
        let Some(down) = member::why_down(snapshot, group, instance) else {
            let all_read = view.errors.is_empty() && pods.len() == member::clusters_of(snapshot, group).len();
            return if all_read { Self::Serves } else { Self::Unclear(unread()) };
        };
        let other_down = others(view, plan).find(|other| member::why_group_down(snapshot, other).is_some());
        if let Some(other) = other_down {
            return Self::Unclear(format!(
                "{down}, and the member of {} does not serve either",
                other.name()
            ));
        }
        match down {
            Down::NoInstance | Down::NotAsked => Self::Unclear(down.to_string()),
            // A control-plane kubelet joins through the API server beside it, which needs its etcd member.
            Down::NotJoined
            | Down::NodeUnready
            | Down::PodMissing(_)
            | Down::PodUnready(_)
            | Down::ProbeFailed(_) => Self::down(view, plan, instance, down.to_string()),
        }
    }

    fn down(view: &View, plan: &GroupPlan, instance: &Instance, why: String) -> Self {
        let launched = instance.launched.unwrap_or(view.snapshot.taken);
        if predates_the_manifests(launched, plan) {
            return Self::Unclear(format!(
                "{why}, but {} was launched before they were written",
                instance.id
            ));
        }
        Self::Down(DownMember {
            instance: instance.id.clone(),
            why,
            age: duration::since(launched, view.snapshot.taken),
            api_is_down: view.snapshot.kube.is_none(),
        })
    }

    pub(super) fn about(&self, name: &GroupName) -> String {
        match self {
            Self::Serves => format!("{name} serves etcd from image volumes"),
            Self::OldLayout => {
                format!("the node of {name} does not run the migrated manifests; has kOps rewritten them?")
            }
            Self::Down(down) => format!("the etcd member of {name} is not serving: {}", down.why),
            Self::Unclear(why) => {
                format!("whether {name} works with its new manifests cannot be seen: {why}")
            }
        }
    }
}

/// A plan that met the old instance knows it by its id. Otherwise only its age gives it away.
fn predates_the_manifests(launched: Timestamp, plan: &GroupPlan) -> bool {
    let written = plan.manifests.iter().map(|change| change.saved.saved).min();
    plan.stage == Stage::Begun
        && plan.instance.is_none()
        && written.is_some_and(|written| duration::since(launched, written) > CLOCK_SKEW)
}

fn others<'a>(view: &'a View, plan: &GroupPlan) -> impl Iterator<Item = &'a Group> {
    member::groups(&view.snapshot).filter(|group| *group.name() != plan.name)
}

fn live_instances(group: &Group) -> Vec<&Instance> {
    group.instances.iter().filter(|instance| member::is_live(instance)).collect()
}

/// The instance that has taken the old one's place, or why there is none.
fn new_instance<'a>(view: &'a View, plan: &GroupPlan) -> Result<(&'a Group, &'a Instance), String> {
    let group = view.snapshot.group(&plan.name).ok_or("its group is gone")?;
    match live_instances(group)[..] {
        [] => Err(match view.snapshot.launch_errors.get(&plan.name) {
            Some(error) => format!("it has no running instance: {error}"),
            None => "it has no running instance".into(),
        }),
        [old] if plan.instance.as_ref() == Some(&old.id) => {
            Err(format!("the cloud still lists its old instance {}", old.id))
        }
        [new] => Ok((group, new)),
        _ => Err("it has several running instances".into()),
    }
}

/// With fewer than three members the API falls silent when this one fails, and just the same when our
/// route to it is lost. The cloud's own health checks tell the two apart, if the group has a load balancer.
async fn ask_balancers(sources: &Sources, view: &View, plan: &GroupPlan) -> Option<DownMember> {
    let api_is_silent = view.snapshot.kube.is_none()
        && view.snapshot.cloud_seen
        && view.errors.iter().all(|fault| fault.kind == FaultKind::Transient);
    let others: Vec<_> = others(view, plan).collect();
    if !api_is_silent || others.len() >= 2 || others.iter().any(|other| live_instances(other).is_empty()) {
        return None;
    }
    let (group, instance) = new_instance(view, plan).ok()?;
    let aws = sources.connection.aws().await.ok()?;
    let balancers = &group.pool.as_ref()?.balancers;
    let targets = try_join_all(balancers.iter().map(|balancer| aws.targets(balancer))).await.ok()?;
    let own: Vec<_> = targets.iter().flatten().filter(|target| target.id == instance.id).collect();
    if own.is_empty() || own.iter().any(|target| target.state != TargetState::Unhealthy) {
        return None;
    }
    let why = "the API is down, and its instance fails the health checks of its load balancers".into();
    match Finding::down(view, plan, instance, why) {
        Finding::Down(down) => Some(down),
        _ => None,
    }
}

/// Tells a member that has failed from one that is still starting.
pub(super) struct Watch {
    /// When the old instance went, or this run began to wait for the new one.
    since: Instant,
    validation_timeout: Duration,
    /// The instance that every look has shown to be down, and since when.
    down_since: Option<(InstanceId, Instant)>,
}

impl Watch {
    pub(super) fn new(since: Instant, validation_timeout: Duration) -> Self {
        Self { since, validation_timeout, down_since: None }
    }

    /// Takes one more look into account, and says whether the member has now failed.
    pub(super) fn has_failed(&mut self, finding: &Finding, now: Instant) -> bool {
        let Finding::Down(down) = finding else {
            self.down_since = None;
            return false;
        };
        let first_seen = match &self.down_since {
            Some((instance, first_seen)) if *instance == down.instance => *first_seen,
            _ => {
                self.down_since = Some((down.instance.clone(), now));
                return false;
            }
        };
        let down_for = now - first_seen;
        // The launch may have come late. Its time is from another clock, so it can only lengthen the wait.
        let had_its_time = self.is_overdue(now) && down.age.max(down_for) >= self.validation_timeout;
        had_its_time && down_for >= CONFIRMATION.min(self.validation_timeout)
    }

    /// Whether `--validation-timeout` has passed.
    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        now - self.since >= self.validation_timeout
    }
}

#[cfg(test)]
mod tests {
    use kops_model::{Fault, Probe, example::Example, fleet::Power};

    use super::{
        super::{plan::Change, saved::Saved},
        *,
    };
    use crate::sources::LivePod;

    const MINUTE: Duration = Duration::from_mins(1);

    fn plan(old: Option<&str>) -> GroupPlan {
        let saved = Saved::new("cp0".into(), String::new(), String::new(), String::new());
        GroupPlan {
            name: "cp0".into(),
            stage: Stage::Begun,
            instance: old.map(Into::into),
            checks: Vec::new(),
            manifests: vec![Change { url: String::new(), diff: String::new(), saved }],
        }
    }

    /// Three members, of which the first runs image volumes.
    fn view(change: impl FnOnce(&mut Example)) -> View {
        let mut cluster = Example::default().control_plane(3);
        change(&mut cluster);
        let snapshot = cluster.snapshot();
        let pod = LivePod {
            node: "cp0-0".into(),
            layout: Layout::ImageVolumes,
            manager_image: String::new(),
            images: Vec::new(),
        };
        let clusters = member::clusters_of(&snapshot, &snapshot.groups[0]);
        let pods = clusters.into_iter().map(|etcd| (("cp0".into(), etcd.into()), pod.clone())).collect();
        View { stored: Default::default(), snapshot, errors: Vec::new(), skipped: Vec::new(), pods }
    }

    fn fail(cluster: &mut Example, node: &str) {
        cluster.kube.probes.insert(node.into(), Probe::Failed("etcd".into()));
    }

    #[test]
    fn only_a_new_instance_that_alone_does_not_serve_is_down() {
        let (replaced, failing) = (plan(Some("old")), || view(|cluster| fail(cluster, "cp0-0")));
        assert_eq!(Finding::of(&view(|_| {}), &replaced), Finding::Serves);
        assert!(matches!(Finding::of(&failing(), &replaced), Finding::Down(_)));
        let not_joined = view(|cluster| cluster.remove_node("cp0-0"));
        assert!(matches!(Finding::of(&not_joined, &replaced), Finding::Down(_)));

        let is_unclear =
            |view: View, plan: &GroupPlan| matches!(Finding::of(&view, plan), Finding::Unclear(_));
        assert!(is_unclear(failing(), &plan(Some("cp0-0"))));
        assert!(is_unclear(view(|cluster| cluster.machine("cp0-0").power = Power::Pending), &replaced));
        assert!(is_unclear(view(|cluster| cluster.add_instance("cp0", "second")), &replaced));
        assert!(is_unclear(
            view(|cluster| ["cp0-0", "cp1-0"].iter().for_each(|n| fail(cluster, n))),
            &replaced
        ));
        let (mut no_api, mut no_cloud, mut no_events) = (failing(), failing(), view(|_| {}));
        (no_api.snapshot.kube, no_cloud.snapshot.cloud_seen) = (None, false);
        no_events.errors.push(Fault::new(FaultKind::Transient, "list events", "it timed out"));
        assert!([no_api, no_cloud, no_events].into_iter().all(|view| is_unclear(view, &replaced)));
    }

    #[test]
    fn an_instance_from_before_the_manifests_says_nothing_of_them() {
        let launched = |ago: Duration| {
            view(|cluster| {
                fail(cluster, "cp0-0");
                cluster.machine("cp0-0").launched = Timestamp::now() - ago;
            })
        };
        assert!(matches!(Finding::of(&launched(60 * MINUTE), &plan(None)), Finding::Unclear(_)));
        assert!(matches!(Finding::of(&launched(MINUTE), &plan(None)), Finding::Down(_)));
    }

    /// The minute at which the member counts as failed, with one look a minute and 15 minutes allowed.
    fn fails_at(look: impl Fn(u32) -> Finding) -> Option<u32> {
        let began = Instant::now();
        let mut watch = Watch::new(began, 15 * MINUTE);
        (0..60).find(|&minute| watch.has_failed(&look(minute), began + minute * MINUTE))
    }

    fn down(instance: &str, age: u32) -> Finding {
        let (instance, age) = (instance.into(), age * MINUTE);
        Finding::Down(DownMember { instance, why: String::new(), age, api_is_down: false })
    }

    #[test]
    fn a_member_fails_only_once_it_has_had_its_whole_time_and_is_seen_down_without_a_break() {
        let blind = || Finding::Unclear(String::new());
        assert_eq!(fails_at(|minute| down("a", minute)), Some(15));
        assert_eq!(fails_at(|minute| if minute < 10 { blind() } else { down("a", minute - 10) }), Some(25));
        assert_eq!(fails_at(|minute| if minute < 10 { down("a", minute) } else { down("b", 0) }), Some(25));
        assert_eq!(fails_at(|minute| if minute < 20 { blind() } else { down("a", minute) }), Some(21));
        assert_eq!(fails_at(|minute| if minute % 2 == 0 { blind() } else { down("a", minute) }), None);
        // Our clock is an hour ahead of the cloud's, and then far behind it.
        assert_eq!(fails_at(|minute| down("a", minute + 60)), Some(15));
        assert_eq!(fails_at(|_| down("a", 0)), Some(15));
    }
}
