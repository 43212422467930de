//! What only GCE has: a surge by growing and shrinking, and names that come back.

use std::time::Duration;

use kops_lab::{Budget, Lab, clouds::CloudKind};

use super::{removals, small};
use crate::{
    plugin::{Launch, kubectl, roll},
    roll::support::{assert_replaced, clear_dead_holder},
};

#[test]
fn a_surge_that_is_killed_is_found_again_and_leaves_the_size_as_it_was() {
    let lab = &Lab::builder().cloud(CloudKind::Gce).workers("nodes", 3).start();
    lab.deploy("web", 3, Budget::MaxUnavailable(1));
    lab.outdate("nodes");
    lab.recorder().allow_unavailable(0);
    let old = lab.instances("nodes");
    lab.cloud().with(|world| world.timing.start = Duration::from_secs(2));

    let first = roll(lab, "--max-surge 2").start();
    lab.wait_until("the group has grown", Lab::TIMEOUT, || {
        lab.cloud().with(|world| world.target_size("nodes")) > 3
    });
    drop(first);
    clear_dead_holder(lab);
    roll(lab, "--max-surge 2").run().exits(0);

    assert_replaced(lab, &["nodes"], &old);
    let calls = lab.cloud().with(|world| {
        ["createInstances", "deleteInstances", "recreateInstances"].map(|it| world.count(&format!("/{it}")))
    });
    assert_eq!((calls, lab.cloud().with(|world| world.target_size("nodes"))), ([3, 3, 0], 3));
}

/// The old machine is slow to go, and all that while its member shows the new template.
#[test]
fn a_forced_roll_recreates_each_name_once() {
    let lab = &small(CloudKind::Gce).start();
    lab.deploy("web", 2, Budget::MaxUnavailable(1));
    let names = lab.instances("nodes");
    lab.cloud().with(|world| world.timing.stop = Duration::from_secs(4));

    let first = roll(lab, "--force --ig nodes").start();
    lab.wait_until("a worker is being recreated", Lab::TIMEOUT, || removals(lab) == 1);
    drop(first);
    clear_dead_holder(lab);
    roll(lab, "--force --ig nodes").run().exits(0);

    assert_replaced(lab, &["nodes"], &names);
    assert_eq!((lab.instances("nodes"), removals(lab)), (names, 2));
}

#[test]
fn what_would_go_wrong_is_found_before_the_first_change() {
    let lab = &small(CloudKind::Gce).frozen(1).start();
    lab.outdate("nodes");
    lab.cloud().with(|world| world.updates_proactively = true);
    let plan = kubectl(lab, "kops-rolling-update -o json").run().exits(0).json();
    assert_eq!(plan["blockers"][0]["kind"], "instance-refresh");

    lab.cloud().with(|world| (world.updates_proactively, world.denied) = (false, vec!["/deletePer".into()]));
    roll(lab, "").run().says("compute.instanceGroupManagers.update").says("Nothing was changed");
    assert!(
        lab.front()
            .writes()
            .iter()
            .all(|write| write.path.contains("accessreviews") || write.path.contains("dryRun"))
    );

    lab.cloud().with(|world| world.unreachable_zone = Some("lab-east1-b".into()));
    kubectl(lab, "kops-validate").run().exits(2).says("in lab-east1-b");
    lab.cloud().with(|world| world.unreachable_zone = Some("other1-a".into()));
    kubectl(lab, "kops-validate").run().exits(0);
}
