//! How lifecycle hooks and termination protection affect the termination of an instance.

use std::time::{Duration, SystemTime};

use kops_lab::{EtcdFault, Lab, Object, aws::EndedBy};
use serde_json::json;

use super::support::*;
use crate::plugin::{Launch, kubectl, roll};

/// Who ended an instance, and whether it has stopped running.
fn termination_of(lab: &Lab, id: &str) -> (Option<EndedBy>, bool) {
    let instance = lab.aws().with(|world| world.instance(id).clone());
    (instance.ended.as_ref().map(|ending| ending.by), instance.is_gone())
}

/// Two workers, of which the one returned is outdated.
fn one_outdated_worker() -> (Lab, String) {
    let lab = Lab::builder().workers("nodes", 2).start();
    let id = lab.instances("nodes").remove(0);
    lab.patch(&node_path(&id), json!({"metadata": {"annotations": {"kops.k8s.io/needs-update": ""}}}));
    lab.recorder().allow_unavailable(1);
    (lab, id)
}

#[test]
fn cloudonly_leaves_no_instance_running_in_the_termination_hook() {
    let lab = Lab::builder().workers("nodes", 2).outdated().start();
    let old = instances(&lab, &[CONTROL_PLANE[0], "nodes"]);

    roll(&lab, &format!("--cloudonly {WITHOUT_SURGE}")).run().exits(0);

    old.iter().for_each(|id| assert_eq!(termination_of(&lab, id), (Some(EndedBy::Ec2Call), true)));
}

#[test]
fn a_worker_that_never_joined_is_not_left_running_in_the_termination_hook() {
    let lab = Lab::builder().workers("nodes", 2).never_joined("nodes").start();
    let absent = lab.instances("nodes").remove(0);

    roll(&lab, &format!("--instance {absent}")).run().exits(0);

    assert_eq!(termination_of(&lab, &absent), (Some(EndedBy::Ec2Call), true));
}

#[test]
fn a_drained_worker_goes_through_its_hook_and_the_summary_names_one_that_still_holds_it() {
    let (lab, id) = one_outdated_worker();
    let asg = lab.asg("nodes");
    lab.aws().with(|world| {
        world.group(&asg).termination_hook = Some(("ship-logs".into(), Duration::from_mins(30)))
    });

    let rolled = roll(&lab, &format!("{WITHOUT_SURGE} -o json")).run().exits(0);

    assert_eq!(termination_of(&lab, &id), (Some(EndedBy::AutoScalingCall), false));
    let notes = rolled.events().pop().unwrap()["notes"].take();
    assert!(notes.each().any(|note| note.text().contains(&id) && note.text().contains("hook")), "{notes}");
    lab.recorder().assert_no_violations();
}

#[test]
fn termination_protection_blocks_the_roll() {
    let (lab, id) = one_outdated_worker();
    lab.aws().with(|world| world.instance(&id).disable_api_termination = true);

    let blocker = only_blocker(&kubectl(&lab, "kops-rolling-update -o json").run().exits(0));
    assert_eq!(json!([blocker["kind"], blocker["name"]]), json!(["termination-protection", id]));
    roll(&lab, WITHOUT_SURGE).run().exits(1).says("termination-protection");
    assert_nothing_changed(&lab);
}

#[test]
fn termination_protection_that_may_not_be_read_still_protects() {
    let (lab, id) = one_outdated_worker();
    lab.aws().with(|world| {
        world.instance(&id).disable_api_termination = true;
        world.faults.denied.insert("ec2:DescribeInstanceAttribute".into());
    });

    roll(&lab, WITHOUT_SURGE).run().exits(1).says("disableApiTermination");

    assert_eq!(termination_of(&lab, &id), (None, false));
    assert_eq!(lab.recorder().leftovers(), [""; 0]);
}

#[test]
fn cloudonly_replaces_one_of_two_dead_etcd_members_without_waiting_for_the_other() {
    let lab = Lab::builder().control_plane(3).start();
    let dead =
        [CONTROL_PLANE[0], CONTROL_PLANE[1]].map(|group| (lab.asg(group), lab.instances(group).remove(0)));
    for (asg, id) in &dead {
        lab.fleet().set_etcd_fault(id, Some(EtcdFault::Visible));
        // Both have just launched, so the roll cannot tell that they will never come up.
        lab.aws().with(|world| {
            world.instance(id).launched = SystemTime::now();
            let own = world.volumes.values_mut().filter(|volume| volume.asg == *asg);
            own.for_each(|volume| (volume.attached_to, volume.stuck) = (None, true));
        });
    }
    let [(asg, id), _] = dead;
    // Its successor can attach the volumes.
    lab.aws().before_call(Box::new(move |call, world| {
        if call.is_write() && call.action.starts_with("Terminate") {
            world.volumes.values_mut().for_each(|volume| volume.stuck = volume.stuck && volume.asg != asg);
        }
    }));

    roll(&lab, &format!("--cloudonly --instance {id} --timeout 60s")).run().exits(0);

    assert_eq!(terminated(&lab), [id]);
}
