mod dead_pods;
mod usable;

use std::sync::Arc;

use kops_model::{
    Probe, Role, Standing,
    cloud::Power,
    fixture::{self, Example},
    node::Condition,
    pod::{Critical, Phase, Workload},
    snapshot::Snapshot,
};

use super::*;

fn check(snapshot: &Snapshot, max_unready: usize) -> Report {
    check_with(snapshot, &FollowUp::default(), max_unready)
}

fn cluster() -> Example {
    Example::default().control_plane(1).group("nodes", Role::Node, 3)
}

fn failures(cluster: &Example) -> Vec<String> {
    check(&cluster.snapshot(), 0)
        .failures
        .iter()
        .map(|f| format!("{} {}: {}", f.kind, f.name, f.summary()))
        .collect()
}

fn add_pending_agent(cluster: &mut Example, node: &str) {
    let mut pod = fixture::pod("agent", "agent-1", node);
    let template = Arc::make_mut(&mut pod.traits);
    template.critical = Some(Critical::Node);
    template.owner = Some(Workload { kind: "DaemonSet".into(), ..Workload::default() });
    pod.phase = Phase::Pending;
    pod.trouble = Some("ImagePullBackOff".into());
    cluster.kube.pods.push(pod.into());
}

#[test]
fn a_healthy_cluster_has_only_nodes() {
    let report = check(&cluster().snapshot(), 0);
    assert_eq!(report.nodes.len(), 4);
    assert_eq!(report, Report { nodes: report.nodes.clone(), ..Report::default() });
}

#[test]
fn a_short_group_shows_the_launch_error_while_the_api_is_down() {
    let mut cluster = cluster();
    cluster.pool("nodes").desired = 5;
    let mut snapshot = Snapshot::new(cluster.specs.into(), Some(&cluster.fleet), None, Example::now());
    snapshot.launch_errors.insert("nodes".into(), "no spot capacity".into());
    let summaries: Vec<_> = check(&snapshot, 0).failures.iter().map(Failure::summary).collect();
    let short = r#"InstanceGroup "nodes" did not have enough nodes 3 vs 5"#;
    assert_eq!(summaries, [format!("{short} (its latest launch failed: no spot capacity)")]);
}

#[test]
fn warm_standby_and_leaving_instances_are_not_capacity() {
    for standing in [Standing::Warm, Standing::Leaving, Standing::Standby] {
        let mut cluster = cluster();
        cluster.machine("nodes-0").standing = standing;
        let short = r#"InstanceGroup nodes: InstanceGroup "nodes" did not have enough nodes 2 vs 3"#;
        assert_eq!(failures(&cluster), [short], "{standing:?}");
    }
}

#[test]
fn the_node_of_a_stopped_warm_instance_is_shown_as_warm_and_fails_nothing() {
    let mut cluster = cluster();
    cluster.add_instance("nodes", "warm");
    cluster.machine("warm").standing = Standing::Warm;
    cluster.machine("warm").power = Power::Stopped;
    cluster.set_ready("warm", "Unknown");
    add_pending_agent(&mut cluster, "warm");
    let report = check(&cluster.snapshot(), 0);
    assert_eq!(report.failures, []);
    assert!(report.nodes.iter().any(|node| node.name.as_str() == "warm" && node.warm));
}

#[test]
fn a_machine_that_has_not_joined_says_for_how_long() {
    let mut cluster = cluster();
    cluster.remove_node("nodes-1");
    let expected =
        r#"Machine nodes-1: machine "nodes-1" has not yet joined cluster (up for 1h without joining)"#;
    assert_eq!(failures(&cluster), [expected]);
}

#[test]
fn a_node_without_network_is_not_ready() {
    let mut cluster = cluster();
    let down = Condition { kind: "NetworkUnavailable".into(), status: "True".into(), ..Condition::default() };
    cluster.node("nodes-0").conditions.push(down);
    assert_eq!(failures(&cluster), [r#"Node nodes-0: node "nodes-0" of role "node" is not ready"#]);
}

#[test]
fn a_node_critical_pod_fails_with_its_reason_and_its_nodes_group() {
    let mut cluster = cluster();
    add_pending_agent(&mut cluster, "nodes-0");
    let expected = r#"Pod default/agent-1: system-node-critical pod "agent-1" is pending (ImagePullBackOff)"#;
    assert_eq!(failures(&cluster), [expected]);
    assert_eq!(check(&cluster.snapshot(), 0).failures[0].group(), Some(&"nodes".into()));
}

#[test]
fn unready_workers_are_tolerated_up_to_the_limit_and_not_at_all_above_it() {
    let mut cluster = cluster();
    cluster.set_ready("nodes-0", "False");
    cluster.remove_node("nodes-1");
    add_pending_agent(&mut cluster, "nodes-0");
    assert_eq!(check(&cluster.snapshot(), 1).failures.len(), 3);
    let report = check(&cluster.snapshot(), 2);
    assert_eq!(report.failures, []);
    assert_eq!(report.warnings[0].message, "Tolerating 2 non-ready worker node(s): nodes-0, nodes-1");
}

#[test]
fn etcd_fails_when_its_api_server_says_so_or_its_group_is_scaled_to_zero() {
    let mut cluster = Example::default().control_plane(3);
    cluster.kube.probes.insert("cp0-0".into(), Probe::Failed("[-]etcd failed".into()));
    cluster.pool("cp1").desired = 0;
    cluster.in_cloud("cp1").machines.clear();
    let report = check(&cluster.snapshot(), 0);
    let found: Vec<_> = report.failures.iter().map(|failure| (failure.kind, failure.name.as_str())).collect();
    assert_eq!(found, [("Etcd", "cp0-0"), ("Etcd", "cp1")]);
}

#[test]
fn warnings_leave_the_verdict_alone() {
    let mut cluster = cluster().outdated();
    cluster.node("cp0-0").unschedulable = true;
    let pressure = Condition { kind: "DiskPressure".into(), status: "True".into(), ..Condition::default() };
    cluster.node("nodes-1").conditions.push(pressure);
    cluster.add_instance("nodes", "old");
    cluster.detach("old");
    cluster.kube.nodes.push(fixture::node("ghost", "nodes", Role::Node).into());
    let report = check(&cluster.snapshot(), 0);
    assert_eq!(report.failures, []);
    let kinds: Vec<_> = report.warnings.iter().map(|warning| warning.kind).collect();
    assert_eq!(kinds, ["Cordoned", "Leftover", "NoInstance", "Outdated", "Outdated", "Pressure"]);
}

#[test]
fn an_api_with_no_nodes_is_not_healthy_without_the_cloud() {
    let snapshot = Snapshot::new(Arc::default(), None, Some(Default::default()), Example::now());
    assert_eq!(check(&snapshot, 0).failures.len(), 1);
}

#[test]
fn the_dns_failure_names_the_placeholder_and_who_should_replace_it() {
    let mut cluster = Cluster::named("a.test");
    for component in ["dns-controller", "external-dns"] {
        let failure = dns_failure(&cluster, [203, 0, 113, 123].into());
        assert_eq!((failure.kind, failure.name.as_str()), ("dns", "apiserver"));
        assert!(failure.message.starts_with("Validation Failed\n\n"));
        assert!(failure.message.contains("203.0.113.123") && failure.message.contains(component));
        cluster.spec.external_dns.provider = Some("external-dns".into());
    }
}

fn without_cloud(cluster: &Example) -> Snapshot {
    Snapshot::new(cluster.specs.clone().into(), None, Some(cluster.kube.clone()), Example::now())
}

#[test]
fn tolerating_an_azure_worker_does_not_forgive_the_control_plane() {
    let mut cluster = cluster();
    for (node, set) in [("cp0-0", "cp0"), ("nodes-0", "nodes")] {
        cluster.node(node).provider_id =
            format!("azure:///x/virtualMachineScaleSets/{set}/virtualMachines/0");
        cluster.set_ready(node, "False");
    }
    let failures = check(&without_cloud(&cluster), 1).failures;
    let summaries: Vec<_> = failures.iter().map(Failure::summary).collect();
    assert_eq!(summaries, [r#"node "cp0-0" of role "control-plane" is not ready"#]);
}

#[test]
fn without_the_cloud_or_group_labels_only_a_missing_member_fails() {
    let mut cluster = Example::default().control_plane(3).group("nodes", Role::Node, 1);
    for node in &mut cluster.kube.nodes {
        Arc::make_mut(node).labels.remove(kops_model::node::GROUP_LABEL);
    }
    assert_eq!(check(&without_cloud(&cluster), 0).failures, []);
    cluster.remove_node("cp1-0");
    let failures = check(&without_cloud(&cluster), 0).failures;
    let summaries: Vec<_> = failures.iter().map(Failure::summary).collect();
    assert_eq!(summaries, [r#"etcd member of InstanceGroup "cp1" has no node"#]);
}
