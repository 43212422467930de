//! Decisions on built snapshots.

use std::{sync::Arc, time::Duration};

use kops_model::{
    Probe,
    budget::{Budget, BudgetStatus, Selector},
    fixture::{self, Example},
    pod::Pod,
};
use tokio::time::Instant;

use super::*;
use crate::{
    observe::Freshness,
    plan::Plan,
    policy::Policy,
    preflight,
    state::{Drain, RollState},
};

fn plan_for(cluster: &Example) -> Plan {
    Plan::select(&cluster.snapshot(), cluster.fleet.capabilities, None, Policy::default()).unwrap()
}

/// The decision for `cluster` once it has been unchanged for a minute, and its first group has begun
/// and is tainted. `planned` is the cluster as it was when the plan was made.
fn decision(planned: &Example, cluster: &Example) -> Decision {
    let (plan, snapshot) = (&plan_for(planned), &cluster.snapshot());
    let (mut state, began) = (RollState::default(), Instant::now());
    for (_, instance) in snapshot.instances() {
        state.instance_mut(&instance.id).node_is_prepared = true;
    }
    state.observe(snapshot, Freshness::Consistent, plan, began);
    if let [Action::BeginGroup(group)] =
        &decide(Context { snapshot, state: &state, plan, now: began }).actions[..]
    {
        state.group_mut(group);
    }
    let now = began + Duration::from_mins(1);
    state.observe(snapshot, Freshness::Consistent, plan, now);
    decide(Context { snapshot, state: &state, plan, now })
}

fn workers() -> Example {
    Example::default().group("nodes", Role::Node, 2).outdated().control_plane(1)
}

#[test]
fn a_current_cluster_needs_nothing() {
    let cluster = Example::default().control_plane(1).group("nodes", Role::Node, 2);
    assert_eq!(decision(&cluster, &cluster), Decision::default());
}

#[test]
fn a_worker_roll_begins_with_a_surge() {
    let actions = decision(&workers(), &workers()).actions;
    assert!(
        matches!(&actions[..], [Action::MarkForSurge(subject)] if subject.instance.as_str() == "nodes-0"),
        "{actions:?}"
    );
}

#[test]
fn a_detached_worker_is_cordoned_only_once_its_replacement_is_ready() {
    let mut cluster = workers();
    cluster.detach("nodes-0");
    assert_eq!(decision(&workers(), &cluster).waits[0].kind, WaitKind::Launch);
    cluster.add_instance("nodes", "nodes-2");
    cluster.set_ready("nodes-2", "False");
    assert_eq!(decision(&workers(), &cluster).waits[0].kind, WaitKind::Boot);
    cluster.set_ready("nodes-2", "True");
    let actions = decision(&workers(), &cluster).actions;
    assert!(
        matches!(&actions[..], [Action::Cordon(subject)] if subject.instance.as_str() == "nodes-0"),
        "{actions:?}"
    );
}

#[test]
fn a_worker_waits_for_an_etcd_member_that_does_not_serve() {
    let mut cluster = workers();
    cluster.kube.probes.insert("cp0-0".into(), Probe::Failed("etcd".into()));
    let next = decision(&workers(), &cluster);
    assert!(next.actions.is_empty() && next.waits[0].kind == WaitKind::ControlPlane, "{next:?}");
}

#[test]
fn the_member_that_is_down_is_the_first_to_go() {
    let mut cluster = Example::default().control_plane(3).outdated();
    cluster.kube.probes.insert("cp1-0".into(), Probe::Failed("etcd".into()));
    let actions = decision(&cluster, &cluster).actions;
    assert!(
        matches!(&actions[..], [Action::Cordon(subject)] if subject.group.as_str() == "cp1"),
        "{actions:?}"
    );
}

#[test]
fn a_broken_agent_on_a_control_plane_node_is_no_etcd_failure() {
    let mut cluster = workers();
    cluster.kube.pods.push(Pod { ready: false, ..fixture::static_pod("log-agent", "cp0-0") }.into());
    assert!(matches!(decision(&workers(), &cluster).actions[..], [Action::MarkForSurge(_)]));
}

#[test]
fn a_new_control_plane_node_without_a_scheduler_is_not_ready() {
    let planned = Example::default().control_plane(1).outdated();
    let mut cluster = planned.clone();
    cluster.in_cloud("cp0").machines.clear();
    cluster.add_instance("cp0", "cp0-1");
    assert!(matches!(decision(&planned, &cluster).actions[..], [Action::FinishGroup(_)]));
    cluster.kube.pods.retain(|pod| pod.name != "kube-scheduler-cp0-1");
    assert_eq!(decision(&planned, &cluster).waits[0].message, "cp0-1, which has no kube-scheduler pod");
}

#[test]
fn a_ready_node_does_not_vouch_for_a_machine_that_has_just_been_given_its_name() {
    let mut planned = Example::default().group("nodes", Role::Node, 1).outdated();
    planned.fleet.capabilities.reuses_names = true;
    let mut cluster = planned.clone();
    cluster.in_cloud("nodes").machines.clear();
    cluster.add_instance("nodes", "nodes-1");
    for (age, is_finished) in [(Duration::from_secs(59), false), (Duration::from_secs(60), true)] {
        cluster.machine("nodes-1").launched = Example::now() - age;
        let actions = decision(&planned, &cluster).actions;
        assert_eq!(matches!(actions[..], [Action::FinishGroup(_)]), is_finished, "{actions:?}");
    }
}

/// A pod on `nodes-0` under a budget that counts one healthy pod and allows `allowed` disruptions.
fn guarded(cluster: &mut Example, owner: &str, allowed: i32) -> Arc<Pod> {
    let mut pod = fixture::pod("db", "db-1", "nodes-0");
    let traits = Arc::make_mut(&mut pod.traits);
    traits.tolerates_cordon = true;
    traits.owner.iter_mut().for_each(|workload| workload.kind = owner.into());
    let status = BudgetStatus {
        disruptions_allowed: allowed,
        current_healthy: 1,
        desired_healthy: 1 - allowed,
        expected_pods: 1,
    };
    let selector = Some(Selector::default());
    cluster.kube.budgets = Some(vec![
        Budget { namespace: "default".into(), selector, status: Some(status), ..Budget::default() }.into(),
    ]);
    cluster.kube.pods.push(pod.into());
    cluster.kube.pods[cluster.kube.pods.len() - 1].clone()
}

#[test]
fn a_pod_that_came_back_ends_with_its_node_only_if_its_budget_can_afford_it() {
    for (allowed, awaited) in [(1, 0), (0, 1)] {
        let mut cluster = workers();
        let evicted_owners =
            guarded(&mut cluster, "Deployment", allowed).traits.owner.clone().into_iter().collect();
        let snapshot = cluster.snapshot();
        let plan = plan_for(&cluster);
        let context =
            Context { snapshot: &snapshot, state: &RollState::default(), plan: &plan, now: Instant::now() };
        let drain = Drain { initial_pods: Some(Default::default()), evicted_owners, ..Drain::default() };
        assert_eq!(context.pods_to_wait_for(&snapshot.groups[1].instances[0], &drain).len(), awaited);
    }
}

#[test]
fn pods_that_came_back_to_two_nodes_share_what_their_budget_allows() {
    let mut cluster = workers();
    let first = guarded(&mut cluster, "Deployment", 1);
    cluster
        .kube
        .pods
        .push(Pod { traits: first.traits.clone(), ..fixture::pod("db", "db-2", "nodes-1") }.into());
    let drain = || Drain {
        initial_pods: Some(Default::default()),
        evicted_owners: first.traits.owner.clone().into_iter().collect(),
        ..Drain::default()
    };
    let (snapshot, mut state) = (cluster.snapshot(), RollState::default());
    for id in ["nodes-0", "nodes-1"] {
        state.instance_mut(&id.into()).phase.begin_drain(drain());
    }
    let plan = plan_for(&cluster);
    let context = Context { snapshot: &snapshot, state: &state, plan: &plan, now: Instant::now() };
    let awaited = snapshot.groups[1]
        .instances
        .iter()
        .map(|instance| context.pods_to_wait_for(instance, &drain()).len());
    assert_eq!(awaited.collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn a_budget_at_zero_blocks_unless_an_operator_may_raise_it() {
    for (owner, blockers, warnings) in [("Deployment", 1, 0), ("PostgresCluster", 0, 1)] {
        let mut cluster = workers();
        guarded(&mut cluster, owner, 0);
        let mut plan = plan_for(&cluster);
        preflight::add_blockers_and_warnings(&mut plan, &cluster.snapshot(), Vec::new());
        let managed = plan.warnings.iter().filter(|warning| warning.kind == "managed-budget").count();
        assert_eq!((plan.blockers.len(), managed), (blockers, warnings));
    }
}
