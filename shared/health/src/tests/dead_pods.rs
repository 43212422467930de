//! Records of critical pods that will never run again.

use kops_model::pod::Pod;

use super::*;

/// Whether validation fails for a critical pod on `node` while its workload is not whole, and once it is.
fn fails(node: &str, change: impl FnOnce(&mut Pod)) -> [bool; 2] {
    let mut pod = fixture::pod("dns", "dns-1", node);
    Arc::make_mut(&mut pod.traits).critical = Some(Critical::Cluster);
    pod.unready_containers = vec!["main".into()];
    change(&mut pod);
    let mut cluster = cluster();
    cluster.kube.pods.push(pod.into());
    cluster.kube.nodes.push(fixture::node("ghost", "nodes", Role::Node).into());
    cluster.set_ready("ghost", "Unknown");
    let snapshot = cluster.snapshot();
    let whole = FollowUp { whole_workloads: owners_of_dead_pods(&snapshot), ..FollowUp::default() };
    [FollowUp::default(), whole].map(|follow_up| !check_with(&snapshot, &follow_up, 0).failures.is_empty())
}

#[test]
fn a_dead_pod_fails_until_its_workload_is_whole() {
    assert_eq!(fails("nodes-0", |pod| pod.phase = Phase::Failed), [true, false]);
    let rejected = |pod: &mut Pod| (pod.phase, pod.unready_containers) = (Phase::Failed, Vec::new());
    assert_eq!(fails("nodes-0", rejected), [true, false]);
    for node in ["deleted", "ghost"] {
        assert_eq!(fails(node, |pod| pod.phase = Phase::Unknown), [true, false]);
        let stuck = |pod: &mut Pod| (pod.terminating, pod.unready_containers) = (true, Vec::new());
        assert_eq!(fails(node, stuck), [true, false]);
    }
}

#[test]
fn a_pod_that_is_alive_or_has_no_owner_fails_regardless() {
    assert_eq!(fails("nodes-0", |_| {}), [true, true]);
    assert_eq!(fails("nodes-0", |pod| pod.phase = Phase::Unknown), [true, true]);
    let bare = |pod: &mut Pod| (pod.phase, Arc::make_mut(&mut pod.traits).owner) = (Phase::Failed, None);
    assert_eq!(fails("nodes-0", bare), [true, true]);
}

#[test]
fn a_static_pod_is_not_missed_once_its_node_is_gone() {
    let mirror = |pod: &mut Pod| pod.traits = fixture::static_pod("kube-proxy", "").traits;
    assert_eq!(fails("deleted", mirror), [false, false]);
    assert_eq!(fails("nodes-0", mirror), [true, true]);
}
