//! Soaks, rollbacks, pauses and limits.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use kops_lab::{Budget, EventKind, Lab, Object};
use serde_json::{Value, json};

use super::support::*;
use crate::plugin::{Ended, Launch, Running, column, kubectl, roll};

fn status(lab: &Lab) -> Value {
    kubectl(lab, "kops-rolling-update status -o json").run().exits(0).json()
}

fn rollback(lab: &Lab, args: &str) -> Ended {
    kubectl(lab, &format!("kops-rolling-update rollback --yes --min-ready 300ms {args}")).run()
}

/// The names in validate's warnings of one type.
fn warned_of(lab: &Lab, kind: &str) -> Vec<String> {
    let report = kubectl(lab, "kops-validate -o json").run().json();
    sorted(report["warnings"].each().filter(|it| it["type"] == kind).map(|it| it["name"].text()))
}

fn wait_until_it_says(lab: &Lab, running: &Running, text: &str) {
    lab.wait_until(text, Lab::TIMEOUT * 2, || running.so_far("stderr").contains(text));
}

fn names(list: &Value) -> Vec<String> {
    sorted(list.each().map(Object::text))
}

fn last_event(ended: &Ended) -> Value {
    ended.events().pop().unwrap()
}

fn instances_ever(lab: &Lab) -> usize {
    lab.aws().with(|world| world.instances.len())
}

#[track_caller]
fn assert_nothing_is_half_done(lab: &Lab, replaced: usize, size: usize) {
    lab.recorder().assert_no_violations();
    assert_eq!((terminated(lab).len(), lab.instances("nodes").len()), (replaced, size));
    assert_eq!((lab.recorder().leftovers(), lock_holder(lab)), (vec![], None));
}

#[test]
fn an_image_that_breaks_the_app_during_the_soak_is_rolled_back_and_reverted() {
    let lab = Lab::builder().workers("nodes", 2).target_group("nodes", Duration::from_millis(300)).start();
    deploy_one_per_node(&lab, "web", 2);
    let old = lab.instances("nodes");
    lab.outdate("nodes");
    kubectl(&lab, "kops-rolling-update --soak 30m").run().exits(0).prints("1.0 instance-hours");

    let soaking = roll(&lab, "--soak 30m").start();
    wait_until_it_says(&lab, &soaking, "soaking for 30m");
    let (new, launched) = (lab.instances("nodes"), instances_ever(&lab));
    lab.wait_until("the Lease tells of the soak", Lab::TIMEOUT, || {
        status(&lab)["progress"]["waitingFor"] == json!(["its soak of 30m to end (nodes)"])
    });
    let running = status(&lab);
    assert_eq!((names(&running["keptInstances"]), &running["progress"]["drained"]), (old.clone(), &json!(2)));
    assert!(running["progress"]["secondsLeft"].as_u64().is_some_and(|left| (1500..=1800).contains(&left)));
    assert_eq!((warned_of(&lab, "Kept"), warned_of(&lab, "Roll")), (old.clone(), vec!["running".into()]));

    lab.fleet().set_failure_on_new_nodes("web", Some("CrashLoopBackOff"));
    wait_until_it_says(&lab, &soaking, "CrashLoopBackOff");
    kubectl(&lab, "kops-rolling-update rollback").run().exits(0).prints("is ended first");
    rollback(&lab, "").exits(0).says("2 old node(s) are back in service").says("kops update cluster");
    soaking.wait().exits(1).says("to take it back");

    let pods = lab.pods("web");
    assert!(pods.iter().all(Object::is_ready));
    assert_eq!(sorted(pods.iter().map(Object::node_name)), old);
    assert_eq!((terminated(&lab).len(), instances_ever(&lab)), (0, launched));
    let rolled_back = status(&lab);
    assert_eq!(
        (&rolled_back["state"], names(&rolled_back["rejectedInstances"])),
        (&json!("rolled-back"), new.clone())
    );
    assert_eq!(warned_of(&lab, "Kept"), old);
    roll(&lab, "").run().exits(1).says("blocked by rolled-back nodes");
    abort(&lab, "").run().exits(1).says("blocked by rolled-back nodes");
    lab.recorder().assert_no_violations();

    lab.fleet().set_failure_on_new_nodes("web", None);
    lab.outdate("nodes");
    lab.recorder().restart();
    roll(&lab, "").run().exits(0);
    assert_eq!(sorted(&lab.recorder().nodes(EventKind::Terminated)[..2]), new);
    assert_nothing_is_half_done(&lab, 4, 2);
    let done = status(&lab);
    assert_eq!(
        json!([done["state"], done["lastResult"]["outcome"], done["keptInstances"]]),
        json!(["idle", "done", []])
    );
}

#[test]
fn a_failed_check_rolls_back_and_the_way_out_of_a_budget_works() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.deploy("web", 2, Budget::MinAvailable(1));
    let old = lab.instances("nodes");
    lab.outdate("nodes");
    let (broken, summary) = (lab.home().join("broken"), lab.home().join("summary.md"));
    let mut command =
        roll(&lab, &format!("--soak 20s --rollback-on-failure -o json --summary {}", summary.display()));
    command.args([
        "--check",
        &format!("[ $KOPS_HOOK/$KOPS_INSTANCE_GROUP = check/nodes ] && [ ! -e {} ]", broken.display()),
    ]);
    let soaking = command.start();
    wait_until_it_says(&lab, &soaking, "soaking for 20s");
    fs::write(&broken, "").unwrap();

    let failed = soaking.wait().exits(1).says("the check failed for nodes");
    assert_eq!(failed.events().iter().filter(|event| event["event"] == "finished").count(), 1);
    assert_eq!(
        json!([last_event(&failed)["outcome"], last_event(&failed)["rolledBack"]]),
        json!(["failed", true])
    );
    assert!(lab.pods("web").iter().all(|pod| pod.is_ready() && old.iter().any(|id| id == pod.node_name())));
    assert_eq!(terminated(&lab), [""; 0]);
    lab.recorder().assert_no_violations();
    let report = fs::read_to_string(summary).unwrap();
    for part in [": failed", "the check failed", &format!("| {} |", old[0]), "still running", "taken back"] {
        assert!(report.contains(part), "{part:?} is not in:\n{report}");
    }

    // The operator tries again, and this time every replica crashes.
    lab.outdate("nodes");
    let soaking = roll(&lab, "--soak 30m").start();
    wait_until_it_says(&lab, &soaking, "soaking for 30m");
    lab.fleet().set_failure_on_new_nodes("web", Some("CrashLoopBackOff"));
    let budget = "/apis/policy/v1/namespaces/default/poddisruptionbudgets/web";
    lab.wait_until("the budget has noticed", Lab::TIMEOUT, || {
        lab.get(budget)["status"]["currentHealthy"] == 0
    });
    let held = rollback(&lab, "--drain-timeout 3s").exits(1).says("budget default/web to let go of pod");
    let way_out = held.stderr.lines().find_map(|line| line.split_once("with: kubectl ")).unwrap().1;
    kubectl(&lab, way_out).run().exits(0);
    rollback(&lab, "").exits(0);
    assert!(lab.pods("web").iter().all(|pod| pod.is_ready() && old.iter().any(|id| id == pod.node_name())));
}

#[test]
fn a_soak_that_passes_ends_the_old_instances_and_hooks_name_the_new_ones() {
    let lab = Lab::builder().workers("nodes", 2).start();
    let old = lab.instances("nodes");
    let launched = SystemTime::now() - Duration::from_hours(31 * 24);
    lab.aws()
        .with(|world| old.iter().for_each(|id| world.instances.get_mut(id).unwrap().launched = launched));
    kubectl(&lab, "kops-rolling-update --ig nodes --older-than 32d --exit-code").run().exits(0);
    let pairs = lab.home().join("pairs");
    let mut command = roll(&lab, "--ig nodes --older-than 30d --soak 3s --max-surge 0 -o json");
    command.args([
        "--after-replace",
        &format!("echo $KOPS_INSTANCE_ID $KOPS_NEW_NODE_NAME >>{}", pairs.display()),
    ]);

    let events = command.run().exits(0).events();

    let kinds = ["kept", "soaking", "terminated"];
    let order: Vec<_> =
        events.iter().map(|event| event["event"].text()).filter(|it| kinds.contains(it)).collect();
    assert_eq!(order, ["kept", "kept", "soaking", "terminated", "terminated"]);
    let replaced: Vec<_> = events.iter().filter(|event| event["event"] == "replaced").collect();
    assert_eq!(sorted(replaced.iter().map(|event| event["newInstance"].text())), lab.instances("nodes"));
    let lines = replaced.iter().map(|it| format!("{} {}\n", it["instance"].text(), it["newNode"].text()));
    assert_eq!(fs::read_to_string(pairs).unwrap(), lines.collect::<String>());
    assert_replaced(&lab, &["nodes"], &old);
}

#[test]
fn a_second_process_with_only_the_lease_pauses_resumes_and_stops_a_roll() {
    let lab = Lab::builder().workers("nodes", 3).start();
    lab.outdate("nodes");
    let kubeconfig = kubeconfig_with_the_rights_of_kops(&lab);
    let ask = |args: &str| {
        let mut command = kubectl(&lab, &format!("kops-rolling-update {args}"));
        command.env("KUBECONFIG", &kubeconfig);
        command.run()
    };
    ask("pause --yes").exits(1).says("no roll is running");
    // Each request arrives while a replacement is on its way.
    let detached = |running: &Running| running.so_far("stderr").matches(" detached").count();
    lab.fleet().block_group_from_joining("nodes", true);
    let running = roll(&lab, "").start();
    lab.wait_until("one is detached", Lab::TIMEOUT, || detached(&running) == 1);
    assert!(
        lab.get(LEASE)["metadata"]["annotations"]["kops-plugins/roll"].text().starts_with(r#"{"version":1,"#)
    );

    ask("pause").exits(0).prints("Must specify --yes to pause.");
    assert_eq!(status(&lab)["request"], Value::Null);
    ask("pause --yes").exits(0).prints("is paused").prints("surging");
    lab.fleet().block_group_from_joining("nodes", false);
    wait_until_it_says(&lab, &running, "waiting for the roll to be resumed");
    lab.wait_until("the Lease tells of it", Lab::TIMEOUT, || status(&lab)["progress"]["replaced"] == 1);
    kubectl(&lab, "kops-rolling-update status").run().exits(0).prints("is paused").prints("1 of 3 replaced");
    assert_eq!((detached(&running), terminated(&lab).len()), (1, 1));

    lab.fleet().block_group_from_joining("nodes", true);
    ask("resume --yes").exits(0).prints("goes on");
    lab.wait_until("the next is detached", Lab::TIMEOUT, || detached(&running) == 2);
    ask("stop --yes").exits(0).prints("ends once");
    ask("resume --yes").exits(1).says("already stopping");
    lab.fleet().block_group_from_joining("nodes", false);

    running.wait().exits(3).says("2 instance(s) replaced, 1 left");
    assert_nothing_is_half_done(&lab, 2, 3);
    let stopped = status(&lab);
    assert_eq!(
        json!([stopped["state"], stopped["request"], stopped["lastResult"]["outcome"]]),
        json!(["stopped", null, "stopped"])
    );
}

#[test]
fn limits_leave_nothing_half_done_and_further_runs_finish_the_roll() {
    let lab = Lab::builder().workers("nodes", 5).start();
    let (old, summary) = (lab.instances("nodes"), lab.home().join("summary.md"));
    let forced = |args: &str| roll(&lab, &format!("--force --ig nodes -o json {args}")).run();
    forced("--until 2020-01-01T00:00:00Z").exits(2).says("has passed");
    forced("--summary /nonexistent/summary.md").exits(2).says("could not create the summary");
    assert_nothing_changed(&lab);

    // The first instance outlasts the window, and is finished all the same.
    let mut command = roll(&lab, "--force --ig nodes -o json --until 8s");
    command.args(["--before-drain", "sleep 8"]);
    assert_eq!(last_event(&command.run().exits(0))["outcome"], "partial");
    assert_nothing_is_half_done(&lab, 1, 5);

    let first = forced(&format!("--limit 2 --max-surge 3 --summary {}", summary.display())).exits(0);
    assert!(column(&first.events()[0]["warnings"], "kind").contains(&"limit"));
    let finished = last_event(&first);
    assert_eq!(
        json!([finished["outcome"], finished["replaced"], finished["remaining"]]),
        json!(["partial", 2, 2])
    );
    assert_nothing_is_half_done(&lab, 3, 5);
    let report = fs::read_to_string(summary).unwrap();
    let (done, left) = report.split_once("### What is left").unwrap();
    assert_eq!(
        (done.matches("| terminated |").count(), left.matches("- nodes: ").count()),
        (2, 2),
        "{report}"
    );

    assert_eq!(last_event(&forced("--limit 2").exits(0))["outcome"], "done");
    assert_replaced(&lab, &["nodes"], &old);
    assert_eq!(status(&lab)["state"], "idle");
}
