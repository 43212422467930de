//! Nodes that are Ready and take no pods.

use kops_model::{
    marks::{EXCLUDE_LABEL, Mark},
    node::{GROUP_LABEL, Taint},
    spec::InstanceGroup,
};

use super::*;

const NONE: [&str; 0] = [];

fn taint(cluster: &mut Example, node: &str, key: &str) {
    cluster.node(node).taints.push(Taint {
        key: key.into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    });
}

fn failing(snapshot: &Snapshot) -> Vec<String> {
    check(snapshot, 0).failures.into_iter().map(|failure| failure.name).collect()
}

fn warnings(cluster: &Example) -> Vec<&'static str> {
    check(&cluster.snapshot(), 0).warnings.iter().map(|warning| warning.kind).collect()
}

#[test]
fn a_cordon_fails_when_it_leaves_the_group_short_unless_it_is_tolerated() {
    let mut cluster = cluster();
    cluster.node("nodes-0").unschedulable = true;
    let message = r#"node "nodes-0" of role "node" cannot take pods: it is cordoned"#;
    assert_eq!(failures(&cluster), [format!("Node nodes-0: {message} (2 of its group's 3 nodes can)")]);
    assert_eq!(failing(&without_cloud(&cluster)), ["nodes-0"]);
    assert_eq!(check(&cluster.snapshot(), 1).failures, []);

    cluster.set_ready("nodes-1", "False");
    assert_eq!(check(&cluster.snapshot(), 1).failures.len(), 2, "both count towards the limit");
    cluster.set_ready("nodes-1", "True");
    cluster.add_instance("nodes", "spare");
    assert_eq!(failures(&cluster), NONE);
}

#[test]
fn a_node_that_is_meant_to_go_is_only_a_warning() {
    let mut cluster = cluster();
    taint(&mut cluster, "nodes-0", "ToBeDeletedByClusterAutoscaler");
    taint(&mut cluster, "nodes-1", "karpenter.sh/disrupted");
    cluster.node("nodes-2").unschedulable = true;
    cluster.node("nodes-2").labels.insert(EXCLUDE_LABEL.into(), "aws-node-termination-handler".into());
    assert_eq!(failures(&cluster), NONE);
    assert_eq!(warnings(&cluster), ["Cordoned", "Tainted", "Tainted"]);
    assert!(nodes_that_may_be_dedicated(&cluster.snapshot()).is_empty());
}

#[test]
fn a_node_that_a_roll_drains_fails_only_while_it_counts_towards_its_group() {
    let mut cluster = cluster();
    let node = cluster.node("nodes-0");
    node.marking(&[Mark::Cordon, Mark::Drain]).unwrap().apply(node);
    assert_eq!(failing(&cluster.snapshot()), ["nodes-0"]);
    cluster.detach("nodes-0");
    cluster.add_instance("nodes", "new");
    assert_eq!(failing(&cluster.snapshot()), NONE);
    assert_eq!(failing(&without_cloud(&cluster)), NONE);
}

#[test]
fn a_taint_that_marks_a_fault_fails_any_node_whatever_runs_there() {
    let mut cluster = cluster();
    taint(&mut cluster, "cp0-0", "node.cloudprovider.kubernetes.io/uninitialized");
    taint(&mut cluster, "nodes-0", "node.kubernetes.io/disk-pressure");
    taint(&mut cluster, "nodes-1", "node.kubernetes.io/memory-pressure");
    cluster.kube.pods.push(fixture::pod("web", "web-1", "nodes-0").into());
    assert_eq!(failing(&cluster.snapshot()), ["cp0-0", "nodes-0"]);
    assert!(failures(&cluster)[1].contains("it has the taint node.kubernetes.io/disk-pressure:NoSchedule"));
    assert_eq!(check(&cluster.snapshot(), 5).failures.len(), 1, "the control plane is never tolerated");
    cluster.specs.groups.clear();
    assert_eq!(failing(&cluster.snapshot()), ["cp0-0", "nodes-0"]);
}

#[test]
fn a_hand_set_taint_fails_a_worker_that_runs_no_workload() {
    let mut cluster = cluster();
    taint(&mut cluster, "nodes-0", "team");
    taint(&mut cluster, "cp0-0", "team");
    let mut daemon = fixture::pod("agent", "agent-1", "nodes-0");
    Arc::make_mut(&mut daemon.traits).owner =
        Some(Workload { kind: "DaemonSet".into(), ..Workload::default() });
    cluster.kube.pods.push(daemon.into());
    assert_eq!(failing(&cluster.snapshot()), ["nodes-0"]);

    let suspects = nodes_that_may_be_dedicated(&cluster.snapshot());
    assert_eq!(suspects, ["nodes-0".into()].into());
    let unread = FollowUp { unread_nodes: suspects, ..FollowUp::default() };
    assert_eq!(check_with(&cluster.snapshot(), &unread, 0).failures, [], "nothing is proven");

    cluster.kube.pods.push(fixture::pod("web", "web-1", "nodes-0").into());
    assert_eq!(failures(&cluster), NONE);
    assert_eq!(warnings(&cluster), ["Tainted", "Tainted"]);
}

#[test]
fn a_taint_that_is_or_may_be_in_the_spec_is_fine() {
    let mut cluster = cluster().group("other", Role::Node, 0);
    taint(&mut cluster, "nodes-0", "team");
    assert_eq!(failing(&without_cloud(&cluster)), ["nodes-0"]);

    let mut unlabelled = cluster.clone();
    unlabelled.node("nodes-0").labels.remove(GROUP_LABEL);
    assert_eq!(failing(&without_cloud(&unlabelled)), NONE);

    let spec = "apiVersion: kops.k8s.io/v1alpha2\nkind: InstanceGroup\nspec: {role: Node, taints: ['team:NoSchedule']}";
    cluster.specs.groups[1] = InstanceGroup::parse(spec.as_bytes(), "nodes").unwrap();
    assert_eq!((failures(&cluster).len(), warnings(&cluster).len()), (0, 0));
    cluster.specs.groups.clear();
    assert_eq!(failures(&cluster), NONE);
}
