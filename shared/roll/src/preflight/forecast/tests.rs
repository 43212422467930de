//! What is foreseen of the drains of built clusters.

use std::sync::Arc;

use kops_model::{
    Role,
    budget::{Budget, BudgetStatus},
    fixture::{self, Example},
    node::Taint,
    pod::{Phase, Pod},
    scheduling::{NodeRequirement, PodNeeds, Resources},
    spec::{Amount, Subnet},
};
use serde_json::json;

use super::*;
use crate::policy::Policy;

const ZONE: &str = "topology.kubernetes.io/zone";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// The outdated group `old` in zone `a`, and the up-to-date group `new` in zone `b`. A Node has two cores.
struct Case {
    cluster: Example,
    needs: BTreeMap<String, PodNeeds>,
    volumes: Vec<BoundVolume>,
    details: Details,
    policy: Policy,
}

fn cpu(amount: &str) -> Resources {
    Resources::parse(&[("cpu".into(), amount.into())].into())
}

fn requires(key: &str, value: &str) -> NodeRequirement {
    NodeRequirement::default().with_labels([(key.into(), value.into())].into())
}

impl Case {
    fn new(old: usize, new: usize) -> Self {
        let mut cluster =
            Example::default().group("old", Role::Node, old).outdated().group("new", Role::Node, new);
        let mut details = Details::new();
        for (at, (group, zone, size)) in [("old", "a", old), ("new", "b", new)].into_iter().enumerate() {
            cluster.specs.cluster.spec.subnets.push(Subnet { name: zone.into(), zone: Some(zone.into()) });
            cluster.specs.groups[at].spec.subnets.push(zone.into());
            details.insert(group.into(), GroupDetails::default());
            for name in (0..size).map(|n| format!("{group}-{n}")) {
                cluster
                    .node(&name)
                    .labels
                    .extend([(ZONE.into(), zone.into()), (HOSTNAME.into(), name.clone())]);
            }
        }
        Self { cluster, needs: BTreeMap::new(), volumes: Vec::new(), details, policy: Policy::default() }
    }

    fn without_surge(mut self) -> Self {
        self.policy.overrides.max_surge = Some(Amount::Count(0));
        self
    }

    /// Adds a ready pod of the Deployment `app`.
    fn pod(&mut self, name: &str, node: &str) -> &mut PodNeeds {
        self.cluster.kube.pods.push(fixture::pod("app", name, node).into());
        self.needs.entry(name.into()).or_default()
    }

    /// Adds a volume whose claim is `default/data`.
    fn volume(&mut self, is_node_path: bool, nodes: NodeRequirement) -> &mut BoundVolume {
        let mut volume = BoundVolume::default();
        (volume.name, volume.claim) = ("pv".into(), "default/data".into());
        (volume.is_node_path, volume.nodes) = (is_node_path, nodes);
        self.volumes = vec![volume];
        &mut self.volumes[0]
    }

    fn pod_with_claim(&mut self, name: &str, node: &str) {
        self.pod(name, node).claims.push("default/data".into());
    }

    /// Covers every pod with a budget that expects `expected` of them, and lets one be unhealthy.
    fn budget(&mut self, expected: i32) -> &mut Budget {
        let healthy =
            self.cluster.kube.pods.iter().filter(|pod| pod.ready && !pod.terminating).count() as i32;
        let status = BudgetStatus {
            disruptions_allowed: (healthy - expected + 1).max(0),
            current_healthy: healthy,
            desired_healthy: expected - 1,
            expected_pods: expected,
        };
        let budget = Budget {
            namespace: "default".into(),
            name: "app".into(),
            selector: Some(Default::default()),
            status: Some(status),
            ..Budget::default()
        };
        Arc::make_mut(&mut self.cluster.kube.budgets.insert(vec![budget.into()])[0])
    }

    /// One line for each blocker and warning.
    fn foresee(&self) -> Vec<String> {
        let snapshot = self.cluster.snapshot();
        let plan =
            Plan::select(&snapshot, self.cluster.fleet.capabilities, None, self.policy.clone()).unwrap();
        let mut scheduling = Scheduling::default();
        let needs = |pod: &Pod| Arc::new(self.needs.get(&pod.name).cloned().unwrap_or_default());
        scheduling.pods = snapshot.pods().map(|pod| (pod.clone(), needs(pod))).collect();
        scheduling.allocatable = snapshot.nodes().map(|node| (node.name.clone(), cpu("2"))).collect();
        let mut forecast = Forecast::default();
        foresee_drains(&plan, &snapshot, &self.details, &scheduling, &self.volumes, &mut forecast);
        let blockers = forecast.blockers.iter().map(|it| format!("blocker {}: {}", it.name, it.message));
        blockers
            .chain(forecast.warnings.iter().map(|it| format!("{} {}: {}", it.kind, it.name, it.message)))
            .collect()
    }

    #[track_caller]
    fn finds_nothing(&self) {
        assert_eq!(self.foresee(), [""; 0]);
    }

    /// There is one finding. It begins with `start`, and has `text`.
    #[track_caller]
    fn finds(&self, start: &str, text: &str) {
        let found = self.foresee();
        assert!(matches!(&found[..], [it] if it.starts_with(start) && it.contains(text)), "{found:#?}");
    }
}

#[test]
fn a_local_volume_on_a_replaced_node_blocks_whether_or_not_a_pod_runs() {
    let mut case = Case::new(2, 1);
    case.volume(true, requires(HOSTNAME, "old-1"));
    case.finds("blocker PersistentVolumeClaim default/data", "on old-1");
    case.pod_with_claim("db", "old-1");
    case.finds("blocker", "on old-1");
    case.policy.selection.instances.insert("old-0".into());
    case.finds_nothing();
}

#[test]
fn a_driver_that_names_the_node_has_a_local_volume_and_one_that_names_a_zone_has_not() {
    let mut case = Case::new(1, 1);
    case.cluster.node("old-0").labels.insert("topology.lvm.io/node".into(), "old-0".into());
    case.pod_with_claim("db", "old-0");
    case.volume(false, requires("topology.lvm.io/node", "old-0"));
    case.finds("blocker", "on old-0");
    case.volume(false, requires(ZONE, "a"));
    case.finds_nothing();
}

#[test]
fn a_path_that_the_nodes_may_share_is_only_a_warning() {
    let mut case = Case::new(2, 1);
    case.volume(true, NodeRequirement::default());
    case.finds("local-volume", "unless they share");
    case.pod_with_claim("db", "old-0");
    case.finds("blocker", "on old-0");
    case.volumes[0].is_for_many_nodes = true;
    case.finds("local-volume", "unless they share");
    case.volume(true, requires(ZONE, "a"));
    case.finds("blocker", "on old-0");
    case.volume(true, NodeRequirement::default());
    case.pod_with_claim("reader", "new-0");
    case.finds("local-volume", "unless they share");
    case.cluster.pod("reader").phase = kops_model::pod::Phase::Succeeded;
    case.finds("blocker", "on old-0");
}

#[test]
fn a_shared_path_does_not_block_because_its_zone_has_one_node() {
    let mut case = Case::new(1, 1);
    case.volume(true, requires(ZONE, "a")).is_for_many_nodes = true;
    case.finds("local-volume", "unless they share");
}

#[test]
fn a_volume_with_a_copy_on_each_of_two_nodes_is_lost_only_with_both() {
    let mut case = Case::new(2, 1);
    let terms = serde_json::json!({"nodeSelectorTerms": [
        {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": ["old-0", "old-1"]}]},
    ]});
    case.volume(false, serde_json::from_value(terms).unwrap());
    case.finds("blocker", "on old-0");
    case.policy.selection.instances.insert("old-0".into());
    case.finds_nothing();
}

#[test]
fn scratch_space_and_a_daemons_path_are_no_loss() {
    let mut case = Case::new(1, 1);
    case.volume(true, requires(HOSTNAME, "old-0")).claim = "default/job-scratch".into();
    case.pod("job", "old-0").ephemeral_volumes.push("scratch".into());
    case.finds_nothing();

    case.volume(true, NodeRequirement::default());
    case.pod_with_claim("logs", "old-0");
    Arc::make_mut(&mut case.cluster.pod("logs").traits).owner.as_mut().unwrap().kind = "DaemonSet".into();
    case.finds_nothing();
}

#[test]
fn a_volume_needs_a_node_in_its_zone_after_the_roll() {
    let mut case = Case::new(1, 1);
    case.volume(false, requires(ZONE, "a"));
    case.pod_with_claim("db", "old-0");
    case.cluster.specs.groups[0].spec.subnets = vec!["b".into()];
    case.finds("volume-zone PersistentVolumeClaim default/data", "zone=a for this volume");
    case.cluster.specs.groups[0].spec.subnets = vec!["a".into(), "b".into()];
    case.finds("volume-zone", "old may launch its replacement in another zone");

    case.cluster.node("new-0").labels.insert(ZONE.into(), "a".into());
    case.finds_nothing();
    let taint = Taint { key: "dedicated".into(), effect: "NoSchedule".into(), ..Taint::default() };
    case.cluster.node("new-0").taints.push(taint);
    case.finds("volume-zone", "another zone");
    case.cluster.pool("old").desired = 2;
    case.finds_nothing();
}

#[test]
fn a_pod_that_names_its_node_is_pinned_unless_the_name_comes_back() {
    let mut case = Case::new(2, 1);
    for name in ["web-1", "web-2"] {
        case.pod(name, "old-0").nodes = requires(HOSTNAME, "old-0");
    }
    case.finds("pinned Deployment default/app", "kubernetes.io/hostname=old-0");
    case.cluster.fleet.capabilities.reuses_names = true;
    case.finds_nothing();
}

#[test]
fn a_label_that_was_set_by_hand_pins_a_pod() {
    let with_label = |key: &str| {
        let mut case = Case::new(1, 0);
        case.cluster.node("old-0").labels.insert(key.into(), "x".into());
        case.pod("web", "old-0").nodes = requires(key, "x");
        case
    };
    with_label("node-role.kubernetes.io/ingress").finds("pinned", "would stay Pending");
    with_label("feature.node.kubernetes.io/cpu").finds_nothing();

    let mut case = with_label("disk");
    case.finds("pinned", "disk=x");
    case.details.get_mut("new").unwrap().node_labels.insert("disk".into(), "x".into());
    case.finds("pinned", "would stay Pending");
    case.cluster.pool("new").max = 3;
    case.finds("pinned", "until new grows");
    case.details.get_mut("old").unwrap().node_labels.insert("disk".into(), "x".into());
    case.finds_nothing();
    case.details.clear();
    case.finds_nothing();
}

#[test]
fn a_pod_that_selects_the_old_machine_type_is_pinned() {
    let (mut case, key) = (Case::new(1, 0), "node.kubernetes.io/instance-type");
    case.cluster.node("old-0").labels.insert(key.into(), "small".into());
    case.pod("web", "old-0").nodes = requires(key, "small");
    case.cluster.specs.groups[0].spec.machine_type = Some("large".into());
    case.finds("pinned", "instance-type=small");
    case.details.get_mut("old").unwrap().has_mixed_types = true;
    case.finds_nothing();
}

#[test]
fn without_a_surge_the_other_nodes_must_have_room() {
    let mut case = Case::new(2, 0);
    case.pod("big", "old-0").requests = cpu("1500m");
    case.pod("small", "old-1").requests = cpu("600m");
    case.finds_nothing();
    case = case.without_surge();
    case.finds("no-room old", "while old-0 is replaced, pod default/big may stay Pending: too little cpu");
    case.needs.get_mut("small").unwrap().requests = cpu("500m");
    case.finds_nothing();
    case.cluster.node("old-1").unschedulable = true;
    case.finds("no-room", "no other node suits it");
    case.cluster.specs.groups[0].spec.manager = Some("Karpenter".into());
    case.finds_nothing();
}

#[test]
fn nodes_that_are_drained_together_share_the_room() {
    let mut case = Case::new(2, 1).without_surge();
    case.pod("one", "old-0").requests = cpu("1500m");
    case.pod("two", "old-1").requests = cpu("1500m");
    case.finds_nothing();
    case.policy.overrides.max_unavailable = Some(Amount::Count(2));
    case.finds("no-room", "take the room");
}

#[test]
fn a_toleration_opens_a_tainted_node() {
    let mut case = Case::new(1, 1).without_surge();
    let taint = Taint { key: "gpu".into(), effect: "NoSchedule".into(), ..Taint::default() };
    case.cluster.node("new-0").taints.push(taint);
    case.pod("web", "old-0");
    case.finds("no-room", "no other node suits it");
    let toleration = serde_json::from_value(json!({"key": "gpu", "operator": "Exists"})).unwrap();
    case.needs.get_mut("web").unwrap().tolerations.push(toleration);
    case.finds_nothing();
}

/// A ready pod that the roll evicts, and an unready one on a Node that stays.
fn with_unready_replica(edit: impl FnOnce(&mut Pod)) -> Case {
    let mut case = Case::new(1, 1);
    case.pod("good", "old-0");
    case.pod("bad", "new-0");
    case.cluster.pod("bad").ready = false;
    edit(case.cluster.pod("bad"));
    case.budget(2);
    case
}

#[test]
fn a_shut_budget_names_the_pod_that_keeps_it_shut() {
    let start = "shut-budget PodDisruptionBudget default/app";
    let crashes =
        |pod: &mut Pod| (pod.trouble, pod.created) = (Some("CrashLoopBackOff".into()), Example::now());
    with_unready_replica(crashes).finds(start, "pod default/bad is not ready (CrashLoopBackOff)");
    let fits_nowhere = |pod: &mut Pod| {
        (pod.node, pod.phase, pod.unschedulable, pod.created) = (None, Phase::Pending, true, Example::now());
    };
    with_unready_replica(fits_nowhere).finds(start, "pod default/bad is Pending");
    with_unready_replica(|_| {}).finds(start, "pod default/bad is not ready;");

    let mut case = Case::new(1, 1);
    case.pod("good", "old-0");
    case.budget(2);
    case.finds(start, "only 1 of its 2 pods exist");
}

#[test]
fn a_budget_that_opens_by_itself_is_a_wait() {
    with_unready_replica(|pod| pod.created = Example::now()).finds("budget-wait", "pod default/bad");
    with_unready_replica(|pod| pod.terminating = true).finds("budget-wait", "is being deleted");
    let mut case = with_unready_replica(|_| {});
    case.budget(2).status = None;
    case.finds("budget-wait", "yet to count");

    let mut case = with_unready_replica(|pod| pod.terminating = true);
    case.pod("successor", "new-0");
    let successor = case.cluster.pod("successor");
    (successor.ready, successor.trouble) = (false, Some("ErrImagePull".into()));
    case.finds("shut-budget", "ErrImagePull");
}

#[test]
fn a_pod_on_a_broken_node_keeps_a_budget_shut_unless_that_node_is_replaced() {
    let mut case = with_unready_replica(|pod| pod.terminating = true);
    case.cluster.set_ready("new-0", "Unknown");
    case.finds("shut-budget", "default/bad is being deleted");
    case.policy.selection.force = true;
    case.finds("budget-wait", "default/bad is being deleted");
}

#[test]
fn a_shut_budget_that_refuses_none_of_the_evictions_is_no_warning() {
    let mut case = with_unready_replica(|pod| pod.node = Some("old-0".into()));
    case.cluster.pod("good").node = Some("new-0".into());
    case.finds_nothing();
    case.budget(3);
    case.finds("shut-budget", "default/bad");
    case.budget(3).always_allow_unready = true;
    case.finds_nothing();
}

#[test]
fn a_budget_shuts_during_the_drain_of_the_only_node() {
    let mut case = Case::new(1, 0);
    case.pod("dns-1", "old-0");
    case.pod("dns-2", "old-0");
    case.budget(2);
    case.finds("budget-wait", "2 of its pods are on old-0, and it lets 1 go at a time");
    let found = case.without_surge().foresee();
    assert!(found[0].starts_with("no-room") && found[1].starts_with("shut-budget"), "{found:#?}");

    let mut case = Case::new(1, 1).without_surge();
    case.pod("dns-1", "old-0");
    case.pod("dns-2", "old-0");
    case.budget(2);
    case.finds_nothing();
}

#[test]
fn a_budget_that_lets_the_stranded_pods_go_or_is_a_blocker_is_no_warning() {
    let mut case = Case::new(1, 0);
    case.pod("only", "old-0");
    case.budget(1);
    case.finds_nothing();
    let needs_all =
        BudgetStatus { disruptions_allowed: 0, current_healthy: 1, desired_healthy: 1, expected_pods: 1 };
    case.budget(1).status = Some(needs_all);
    case.finds_nothing();
}

#[test]
fn a_pod_that_tolerates_the_cordon_needs_no_other_node() {
    let mut case = Case::new(1, 0).without_surge();
    case.pod("web", "old-0");
    case.finds("no-room", "default/web");
    Arc::make_mut(&mut case.cluster.pod("web").traits).tolerates_cordon = true;
    case.finds_nothing();
}

#[test]
fn a_new_control_plane_node_in_the_zone_is_no_place_for_a_workers_pod() {
    let mut case = Case::new(1, 1);
    case.cluster = case.cluster.control_plane(1).outdated();
    let key = "node-role.kubernetes.io/control-plane".into();
    case.cluster.node("cp0-0").taints.push(Taint { key, effect: "NoSchedule".into(), ..Taint::default() });
    case.cluster.specs.groups[0].spec.subnets = vec!["b".into()];
    case.cluster.specs.groups[2].spec.subnets = vec!["a".into()];
    case.volume(false, requires(ZONE, "a"));
    case.pod_with_claim("db", "old-0");
    case.finds("volume-zone", "would stay Pending");
}
