//! The less common kinds of group and of roll.

use kops_lab::{ApiState, Lab, Object, Role};
use serde_json::json;

use super::support::*;
use crate::plugin::{Launch, roll};

/// Denies every AWS action that kOps does not need, and returns a kubeconfig with its rights and the Lease.
fn grant_only_kops_rights(lab: &Lab) -> std::path::PathBuf {
    lab.aws().before_call(Box::new(|call, world| {
        if !KOPS_ACTIONS.contains(&call.iam_action().as_str()) {
            world.faults.denied.insert(call.iam_action());
        }
    }));
    kubeconfig_with_the_rights_of_kops(lab)
}

fn add_karpenter_node(lab: &Lab) -> String {
    let (store, path) = (lab.store(), "instancegroup/karpenter");
    store.write(path, &store.read("instancegroup/nodes").unwrap().replace("nodes", "karpenter"));
    store.edit(path, |group| group["spec"]["manager"] = json!("Karpenter"));
    let id = lab.aws().with(|world| world.add_karpenter_instance(Lab::CLUSTER, "karpenter"));
    lab.wait_until("it has joined", Lab::TIMEOUT, || lab.pods_on(&id).iter().any(Object::is_ready));
    id
}

#[test]
fn force_replaces_every_kind_of_instance_with_only_the_rights_of_kops_and_a_lease() {
    let lab = Lab::builder().workers("nodes", 2).group("bastions", Role::Bastion, 1).start();
    add_classic_balancer(&lab, "nodes");
    let groups = [CONTROL_PLANE[0], "nodes", "bastions"];
    let attached = instances(&lab, &groups);
    let old = sorted([&attached[..], &[lab.add_warm_node("nodes"), add_karpenter_node(&lab)]].concat());
    let kubeconfig = grant_only_kops_rights(&lab);
    lab.recorder().restart();

    let mut command = roll(&lab, "--force");
    command.env("KUBECONFIG", kubeconfig);
    command.run().exits(0).prints("disruption budgets").prints("instance refreshes");

    lab.recorder().assert_no_violations();
    assert_eq!(terminated(&lab), old);
    assert_eq!(instances(&lab, &groups).len(), attached.len());
    assert_eq!(lab.recorder().leftovers(), [""; 0]);
    assert!(
        lab.front().requests().iter().all(|request| request.user == "system:serviceaccount:default:kops")
    );
    lab.aws().with(|world| {
        assert!(world.balancer("nodes").lowest_healthy >= 1);
        assert_eq!(world.balancer("nodes").healthy(), 2);
    });
}

#[test]
fn cloudonly_rolls_with_the_api_down_and_one_etcd_member_at_a_time() {
    let lab = Lab::builder().control_plane(3).workers("nodes", 1).outdated().start();
    let groups = [&CONTROL_PLANE[..], &["nodes"]].concat();
    let old = instances(&lab, &groups);
    lab.front().set_api(ApiState::Refuse);
    let (ended, endings) = std::sync::mpsc::channel();
    lab.aws().before_call(Box::new(move |call, world| {
        if call.is_write() && call.action.starts_with("Terminate") {
            let holders = world.volumes.values().map(|volume| volume.attached_to.as_ref());
            _ = ended
                .send(holders.filter(|id| id.is_none_or(|id| !world.instances[id].is_running())).count());
        }
    }));

    roll(&lab, "").run().exits(2).says("--cloudonly");
    assert_nothing_changed(&lab);
    roll(&lab, "--cloudonly").run().exits(0);

    assert_eq!(terminated(&lab), old);
    assert_eq!(instances(&lab, &groups).len(), old.len());
    let loose_volumes: Vec<_> = endings.try_iter().take(CONTROL_PLANE.len()).collect();
    assert_eq!(loose_volumes, [0, 0, 0]);
}

#[test]
fn only_the_warm_pool_of_the_group_that_rolls_is_polled() {
    let lab = Lab::builder().workers("rolled", 2).workers("idle", 1).start();
    ["rolled", "idle"].iter().for_each(|group| drop(lab.add_warm_node(group)));
    lab.outdate("rolled");

    roll(&lab, "").run().exits(0);

    let (idle, calls) = (lab.asg("idle"), lab.aws().with(|world| world.calls.clone()));
    let reads = calls.iter().filter(|call| call.action == "DescribeWarmPool" && call.mentions(&idle)).count();
    assert!(reads <= 2, "the idle pool was read {reads} times");
}
