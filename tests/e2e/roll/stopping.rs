//! Rolls that are stopped, killed or raced, and what the next command makes of them.

use std::{
    fs::{self, File},
    sync::{Mutex, mpsc},
    thread::sleep,
    time::{Duration, Instant},
};

use kops_lab::{Budget, Lab, Object, annotation};
use serde_json::{Value, json};

use super::support::*;
use crate::plugin::{Launch, kubectl, roll};

/// Starts a roll of `group`, and kills it before it hears that the `fatal` write was made.
#[track_caller]
fn kill_after(lab: &Lab, group: &str, fatal: impl FnMut(&Write) -> bool) {
    let barrier = WriteBarrier::install(lab);
    let mut running = roll(lab, &format!("--ig {group}")).start();
    barrier.on_write(fatal, || running.child.kill().unwrap());
    assert_eq!(running.wait().code, None);
}

fn any_cordoned(lab: &Lab, nodes: &[String]) -> bool {
    nodes.iter().filter_map(|name| lab.node(name)).any(|node| node.is_cordoned())
}

fn foreign_taint() -> Value {
    json!({"key": "theirs", "effect": "PreferNoSchedule"})
}

#[track_caller]
fn assert_foreign_taints_stay(lab: &Lab, nodes: &[String]) {
    for node in nodes.iter().map(|name| lab.node(name).unwrap()) {
        assert_eq!(node["spec"]["taints"].each().filter(|taint| **taint == foreign_taint()).count(), 1);
    }
}

#[test]
fn answering_no_removes_our_marks_and_leaves_those_of_others() {
    let lab = Lab::builder().workers("nodes", 3).start();
    lab.outdate("nodes");
    let old = lab.instances("nodes");
    for (index, node) in old.iter().enumerate() {
        lab.patch(
            &node_path(node),
            json!({"spec": {"taints": [foreign_taint()], "unschedulable": index > 0}}),
        );
    }
    lab.recorder().restart();

    let answers = lab.home().join("answers");
    fs::write(&answers, "n\n").unwrap();
    let mut asking = roll(&lab, "--interactive");
    asking.stdin(File::open(answers).unwrap());
    asking.run().exits(3).prints("Continue?").says("1 instance(s) replaced, 2 left");
    let gone = terminated(&lab);
    let survivors = sorted(old.iter().filter(|id| !gone.contains(id)));
    assert_eq!(survivors.len(), 2);
    assert_eq!(lab.recorder().leftovers(), [format!("{} has a cordon", survivors[1])]);
    assert_foreign_taints_stay(&lab, &survivors);
    assert_eq!(lock_holder(&lab), None);
    lab.recorder().assert_no_violations();
}

#[test]
fn ctrl_c_during_a_drain_removes_our_marks_and_leaves_those_of_others() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.outdate("nodes");
    let old = lab.instances("nodes");
    for node in &old {
        lab.patch(&node_path(node), json!({"spec": {"taints": [foreign_taint()]}}));
    }
    lab.deploy_with("slow", 2, Budget::None, |pod| {
        pod["metadata"]["annotations"][annotation::STOP_MS] = json!("600000");
        pod["spec"]["terminationGracePeriodSeconds"] = json!(600);
        let term = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": old});
        let required = json!({"nodeSelectorTerms": [{"matchExpressions": [term]}]});
        pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] = required;
        pod["spec"]["topologySpreadConstraints"][0]["whenUnsatisfiable"] = json!("DoNotSchedule");
    });
    lab.wait_for_deployment("slow");
    let barrier = WriteBarrier::install(&lab);
    let running = roll(&lab, "-o json").start();
    barrier.on_write(|write| write.is("/eviction"), || interrupt(&running));
    let stopped = running.wait().exits(3).says("Run the same command again");
    assert_eq!(stopped.events().last().unwrap()["outcome"], "stopped");
    let [drained] = &instances_with_event(&stopped, "cordoned")[..] else { panic!("{stopped:?}") };
    assert_eq!(lab.recorder().leftovers(), [format!("{drained} is detached and still runs")]);
    assert_foreign_taints_stay(&lab, &old);
    assert_eq!((terminated(&lab), lock_holder(&lab)), (vec![], None));
    lab.recorder().assert_no_violations();
}

#[test]
fn status_offers_no_command_that_could_widen_a_stopped_roll_or_hit_another_cluster() {
    let lab = Lab::builder().workers("nodes", 2).workers("other", 1).start();
    let answers = lab.home().join("answers");
    fs::write(&answers, "n\n").unwrap();
    let mut asking = roll(&lab, "--interactive --ig nodes --force");
    asking.stdin(File::open(answers).unwrap());
    asking.run().exits(3);

    let status = kubectl(&lab, "kops-rolling-update status").run().exits(0).prints("Forced").stdout;
    let commands = Vec::from_iter(status.lines().filter_map(|line| Some(line.split_once("kubectl ")?.1)));
    let [abort] = commands[..] else { panic!("{status}") };
    let mut abort = kubectl(&lab, abort);
    abort.env("KOPS_CLUSTER_NAME", "other.example.test");
    abort.run().exits(0).says("Abort completed: 0 instance(s)");
    kubectl(&lab, "kops-rolling-update status --exit-code").run().exits(0);
}

#[test]
fn a_second_run_finishes_a_roll_that_was_killed_after_any_kind_of_change() {
    let groups = ["taint", "detach", "cordon", "eviction", "termination"];
    let lab = groups.iter().fold(Lab::builder().group_labels(), |lab, group| lab.workers(group, 2)).start();
    for group in groups {
        lab.deploy_with(group, 2, Budget::MaxUnavailable(1), |pod| {
            pod["spec"]["nodeSelector"] = json!({"kops.k8s.io/instancegroup": group});
        });
        lab.wait_for_deployment(group);
        lab.outdate(group);
        lab.recorder().restart();
        let old = lab.instances(group);

        kill_after(&lab, group, |write| match group {
            "taint" => write.is("/nodes/"),
            "detach" => write.is("DetachInstances"),
            "cordon" => write.is("/nodes/") && any_cordoned(&lab, &old),
            "eviction" => write.is("/eviction"),
            _ => write.is("TerminateInstances"),
        });
        assert!(!lab.recorder().leftovers().is_empty(), "{group}");
        let holder = lock_holder(&lab).unwrap();
        let takes_over = group == "eviction";
        if !takes_over {
            clear_dead_holder(&lab);
        }

        let rerun = roll(&lab, &format!("--ig {group}")).run().exits(0);
        assert_eq!(rerun.stderr.contains(&format!("a sign of life from {holder}")), takes_over);
        assert_replaced(&lab, &[group], &old);
    }
}

#[test]
fn one_of_two_runs_acts_and_once_it_is_dead_abort_undoes_its_work() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.outdate("nodes");
    let old = lab.instances("nodes");
    let status = |code| -> Value {
        kubectl(&lab, "kops-rolling-update status --exit-code -o json").run().exits(code).json()
    };
    assert_eq!(status(0)["state"], "idle");

    // The winner waits for a replacement that cannot join, and so holds the lock for as long as it lives.
    lab.fleet().block_group_from_joining("nodes", true);
    let mut runs = vec![roll(&lab, "-o json").start(), roll(&lab, "-o json").start()];
    let mut first = None;
    lab.wait_until("one gives up", Lab::TIMEOUT, || {
        first = runs.iter_mut().position(|run| run.child.try_wait().unwrap().is_some());
        first.is_some()
    });
    let (loser, winner) = (runs.remove(first.unwrap()), runs.remove(0));
    let holder = lock_holder(&lab).unwrap();
    assert!(holder.contains(&format!("pid {},", winner.child.id())), "{holder}");
    let refused = loser.wait().exits(1).says(&holder).events();
    assert!(refused.iter().all(|event| ["planned", "waiting", "finished"].contains(&event["event"].text())));
    assert_eq!(refused.last().unwrap()["outcome"], "refused");

    lab.wait_until("it has detached", Lab::TIMEOUT, || {
        winner.so_far("stdout").contains(r#""event":"detached""#)
    });
    let running = status(1);
    assert_eq!(json!([running["state"], running["holder"]]), json!(["running", holder]));

    drop(winner);
    lab.patch(LEASE, json!({"spec": {"renewTime": "2025-01-01T00:00:00.000000Z"}}));
    let abandoned = status(1);
    assert_eq!(json!([abandoned["state"], abandoned["markedNodes"]]), json!(["abandoned", old]));
    let detached = sorted(abandoned["detachedInstances"].each().map(Object::text));
    assert_eq!(detached.len(), 1);
    kubectl(&lab, "kops-rolling-update status")
        .run()
        .exits(0)
        .prints("was abandoned")
        .prints(&format!("abort --name {} --yes", Lab::CLUSTER));

    clear_dead_holder(&lab);
    lab.fleet().block_group_from_joining("nodes", false);
    // An abort keeps the detached instance until its replacement can take pods.
    lab.wait_until("the replacement can take pods", Lab::TIMEOUT, || {
        let nodes = lab.ready_nodes("nodes");
        let is_tainted = |node: Value| node["spec"]["taints"].each().any(|t| t["effect"] == "NoSchedule");
        nodes.len() == 3 && !nodes.iter().filter_map(|name| lab.node(name)).any(is_tainted)
    });
    kubectl(&lab, "kops-rolling-update abort").run().exits(0).prints("Must specify --yes to abort.");
    abort(&lab, "").run().exits(0);
    lab.recorder().assert_no_violations();
    assert_eq!(terminated(&lab), detached);
    assert_eq!(lab.instances("nodes").len(), 2);
    assert_eq!(lab.recorder().leftovers(), [""; 0]);
    assert_eq!(status(0)["state"], "idle");
}

#[test]
fn a_stopped_roll_unmarks_many_nodes_at_once_and_the_cordoned_one_first() {
    let lab = Lab::builder().workers("nodes", 36).start();
    lab.outdate("nodes");
    // A detached node is drained first. It is the last by name, so that name order would free it last.
    let last = lab.instances("nodes").pop().unwrap();
    lab.aws().with(|world| world.detach(&last));
    lab.deploy_with("slow", 1, Budget::None, |pod| {
        pod["metadata"]["annotations"][annotation::STOP_MS] = json!("600000");
        pod["spec"]["terminationGracePeriodSeconds"] = json!(600);
        pod["spec"]["nodeName"] = json!(last);
    });
    lab.wait_for_deployment("slow");
    let running = roll(&lab, "").start();
    lab.wait_until("it drains", Lab::TIMEOUT, || lab.pods("slow").iter().any(Object::is_terminating));

    // No other node's patch is answered until the cordoned node's has come, and several more.
    let (cordoned, seen) = (last.clone(), Mutex::new(Vec::new()));
    let (sender, timed_out) = mpsc::channel();
    lab.front().after_request(move |request| {
        if !request.is_write() || !request.path.contains("/nodes/") {
            return;
        }
        seen.lock().unwrap().push(request.path.clone());
        let is_enough = |seen: &[String]| seen.len() >= 4 && seen.iter().any(|path| path.contains(&cordoned));
        let began = Instant::now();
        while !request.path.contains(&cordoned) && !is_enough(&seen.lock().unwrap()) {
            if began.elapsed() > Duration::from_secs(5) {
                return drop(sender.send(request.path.clone()));
            }
            sleep(Duration::from_millis(20));
        }
    });
    interrupt(&running);
    running.wait().exits(3);

    assert_eq!(Vec::from_iter(timed_out.try_iter()), [""; 0]);
    assert_eq!(lab.recorder().leftovers(), [format!("{last} is detached and still runs")]);
}
