//! Whole rolls in which nothing goes wrong.

use std::{collections::BTreeSet, fs};

use kops_lab::{ApiState, Budget, Lab, Object};
use serde_json::json;

use super::support::*;
use crate::plugin::{Launch, kubectl, roll};

#[test]
fn nine_nodes_are_previewed_and_then_replaced_safely() {
    let lab = Lab::builder().control_plane(3).workers("nodes-a", 3).workers("nodes-b", 3).start();
    lab.deploy("web", 6, Budget::MaxUnavailable(1));
    lab.deploy("db", 3, Budget::MinAvailable(2));
    let groups = [&CONTROL_PLANE[..], &["nodes-a", "nodes-b"]].concat();
    let old = instances(&lab, &groups);
    groups.iter().for_each(|group| lab.outdate(group));
    let annotation = json!({"metadata": {"annotations": {"kops.k8s.io/needs-update": ""}}});
    lab.patch(&node_path(&old[0]), annotation);
    lab.recorder().expect_control_plane_first();

    let preview = kubectl(&lab, "kops-rolling-update cluster").run().exits(0);
    let rows: Vec<_> =
        preview.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(rows[0], "NAME STATUS NEEDUPDATE READY MIN TARGET MAX NODES");
    assert_eq!(rows[1], "control-plane-us-east-1a NeedsUpdate 1 0 1 1 1 1");
    assert_eq!(rows[5], "nodes-b NeedsUpdate 3 0 3 3 3 3");
    assert_eq!(rows.last().unwrap(), "Must specify --yes to rolling-update.");
    for id in &old {
        let row = rows.iter().find(|row| row.contains(&format!("{id} {id}"))).unwrap();
        assert!(row.contains("launch template version 1, now 2"), "{row}");
        assert_eq!(row.contains("annotated kops.k8s.io/needs-update"), *id == old[0], "{row}");
    }
    let plan = kubectl(&lab, "kops-rolling-update --exit-code -o json").run().exits(1).json();
    let planned = plan["groups"].each().flat_map(|group| group["instances"].each());
    assert_eq!(sorted(planned.filter(|it| it["needsUpdate"] == true).map(|it| it["id"].text())), old);
    assert_nothing_changed(&lab);

    let rolled = roll(&lab, "-o json").run().exits(0);
    assert_replaced(&lab, &groups, &old);
    let events = rolled.events();
    assert!(events.iter().all(|event| event["time"].text().parse::<jiff::Timestamp>().is_ok()));
    let last = events.last().unwrap();
    assert_eq!(
        json!([last["event"], last["outcome"], last["replaced"], last["remaining"]]),
        json!(["finished", "done", 9, 0])
    );
    for kind in ["cordoned", "terminated", "replaced"] {
        assert_eq!(instances_with_event(&rolled, kind), old, "{kind}");
    }
    for reason in ["RollingUpdateDraining", "RollingUpdateTerminated"] {
        let recorded = lab.list(&format!("/api/v1/events?fieldSelector=reason%3D{reason}"));
        // Events are not retried, so one that is sent while a control-plane node terminates is lost.
        let nodes = sorted(recorded.iter().map(|event| event["involvedObject"]["name"].text()));
        assert!(!nodes.is_empty() && nodes.iter().all(|node| old.contains(node)), "{reason}: {nodes:?}");
    }

    let writes = || lab.front().writes().len() + lab.aws().with(|world| world.writes().len());
    let before = writes();
    roll(&lab, "").run().exits(0).prints("No rolling-update required.");
    assert_eq!(writes(), before);
    kubectl(&lab, "kops-rolling-update --exit-code").run().exits(0);
    lab.front().set_api(ApiState::Refuse);
    kubectl(&lab, "kops-rolling-update --exit-code").run().exits(2).says("--cloudonly");
}

#[test]
fn worker_groups_roll_together_after_the_control_plane_and_within_the_cap_on_drains() {
    let workers = ["nodes-a", "nodes-b", "nodes-c"];
    let lab =
        workers.iter().fold(Lab::builder().control_plane(3), |lab, group| lab.workers(group, 6)).start();
    lab.deploy("web", 18, Budget::MaxUnavailable(3));
    let groups = [CONTROL_PLANE, workers].concat();
    let old = instances(&lab, &groups);
    groups.iter().for_each(|group| lab.outdate(group));
    lab.recorder().expect_control_plane_first();

    let rolled = roll(&lab, "--max-parallel-groups 3 --max-surge 2 -o json").run().exits(0);
    assert_replaced(&lab, &groups, &old);
    assert!((1..=2).contains(&lab.recorder().most_evicting_at_once()));
    let events = rolled.events();
    let of_workers = events.iter().filter(|event| workers.iter().any(|group| event["group"] == *group));
    let overlapping = of_workers.take_while(|event| event["event"] != "group-finished");
    let detached = overlapping.filter(|event| event["event"] == "detached");
    assert_eq!(BTreeSet::from_iter(detached.map(|event| event["group"].text())), workers.into());
}

#[test]
fn a_lone_control_plane_node_is_replaced_and_hooks_get_the_names() {
    let lab = Lab::builder().workers("nodes", 1).outdated().start();
    let groups = [CONTROL_PLANE[0], "nodes"];
    let (old, in_order) = (instances(&lab, &groups), groups.map(|group| lab.instances(group).remove(0)));
    lab.recorder().expect_control_plane_first();

    let hook = r#"echo "$KOPS_HOOK $KOPS_CLUSTER_NAME $KOPS_INSTANCE_GROUP $KOPS_INSTANCE_ID $KOPS_NODE_NAME" >>~/hooks"#;
    let mut command = roll(&lab, "");
    command.args(["--before-drain", hook, "--after-replace", hook]);
    command.run().exits(0).says("Rolling update completed: 2 instance(s) replaced");

    assert_replaced(&lab, &groups, &old);
    let expected = groups.iter().zip(in_order).flat_map(|(group, id)| {
        ["before-drain", "after-replace"].map(|hook| format!("{hook} {} {group} {id} {id}\n", Lab::CLUSTER))
    });
    assert_eq!(fs::read_to_string(lab.home().join("hooks")).unwrap(), expected.collect::<String>());
}
