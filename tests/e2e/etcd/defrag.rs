//! A real alarm on a real quorum, `defrag`, and what only the members themselves can tell.

use std::{
    fs::{self, File},
    sync::{Arc, Mutex},
};

use kops_lab::Lab;
use serde_json::{Value, json};

use super::{etcd, node, remove};
use crate::{
    plugin::{Ended, Launch, column, kubectl, roll},
    roll::support::{CONTROL_PLANE, interrupt, terminated},
};

fn etcdctl(lab: &Lab, args: &str) -> Ended {
    let mut command = lab.etcdctl();
    command.args(args.split_whitespace());
    command.run()
}

/// Writes a megabyte to one key over and over, until its history makes etcd raise its alarm.
fn fill(lab: &Lab) {
    let path = lab.home().join("value");
    fs::write(&path, "x".repeat(1 << 20)).unwrap();
    let is_refused = |_| {
        let output =
            lab.etcdctl().args(["put", "history"]).stdin(File::open(&path).unwrap()).output().unwrap();
        String::from_utf8_lossy(&output.stderr).contains("database space exceeded")
    };
    assert!((0..200).any(is_refused));
    etcdctl(lab, "alarm list").exits(0).prints("NOSPACE");
}

/// Makes the member with this index the leader.
fn move_leader(lab: &Lab, index: usize) {
    let endpoints: Vec<_> =
        lab.quorum().endpoints().iter().map(|address| format!("http://{address}")).collect();
    let with_endpoints = |endpoints: &str, args: &[&str]| {
        let mut command = lab.etcdctl();
        command.env("ETCDCTL_ENDPOINTS", endpoints).args(args);
        command.run().exits(0)
    };
    let status = with_endpoints(&endpoints[index], &["endpoint", "status", "-w", "json"]).json();
    let id = status[0]["Status"]["header"]["member_id"].as_u64().unwrap();
    if status[0]["Status"]["leader"] != id {
        let mut command = lab.etcdctl();
        command.env_clear().args(["--endpoints", &endpoints.join(","), "move-leader", &format!("{id:x}")]);
        command.run().exits(0);
    }
}

fn defragmented(run: &Ended, etcd: &str) -> Vec<String> {
    let lead = format!("Defragmenting etcd {etcd} on ");
    run.stderr.lines().filter_map(|line| Some(line.split_once(&lead)?.1.split_once(',')?.0.into())).collect()
}

#[test]
fn a_full_etcd_is_named_by_all_three_commands_and_defrag_mends_it() {
    let lab = Lab::builder().real_quorum().workers("nodes", 1).etcd_manifests().outdated().start();
    move_leader(&lab, 0);
    fill(&lab);
    kubectl(&lab, "get --raw /readyz").run().exits(0);

    const FULL: &str = "etcd main is full";
    let status = etcd(&lab, "status -o json").run().exits(1).says("is full").json();
    assert_eq!(status["clusters"][1]["alarms"], json!(["NOSPACE"]));
    kubectl(&lab, "kops-validate").run().exits(1).prints(FULL);
    roll(&lab, "").run().exits(1).prints(FULL);
    let workers_only = roll(&lab, "--instance-group nodes --validation-timeout 3s").run();
    assert!(workers_only.code != Some(0) && (workers_only.stdout + &workers_only.stderr).contains("NOSPACE"));
    // Without the store we may not ask the members, and the Leases tell once they are overdue.
    lab.wait_until("validate sees it through the API", Lab::TIMEOUT, || {
        let run = kubectl(&lab, "kops-validate --no-cloud").run();
        run.code == Some(1) && run.stdout.contains("etcd main has stored no write for")
    });
    etcd(&lab, "defrag").run().exits(0).prints("Nothing was changed");
    etcdctl(&lab, "alarm list").prints("NOSPACE");

    let run = etcd(&lab, "defrag --yes").run().exits(0);

    let leader_last = [1, 2, 0].map(|index| node(&lab, CONTROL_PLANE[index]));
    assert_eq!(defragmented(&run, "main"), leader_last);
    assert_eq!(etcdctl(&lab, "alarm list").exits(0).stdout, "");
    kubectl(&lab, "create configmap after").run().exits(0);
    kubectl(&lab, "kops-validate --wait 90s --interval 1s").run().exits(0);
    assert_eq!(terminated(&lab), [""; 0]);
}

#[test]
fn the_roll_takes_the_leader_last() {
    let lab = Lab::builder().real_quorum().outdated().start();
    move_leader(&lab, 0);
    let leader_last = [1, 2, 0].map(|index| node(&lab, CONTROL_PLANE[index]));

    roll(&lab, "").run().exits(0);

    assert_eq!(lab.recorder().nodes(kops_lab::EventKind::Terminated), leader_last);
}

#[test]
fn a_dead_member_of_events_is_seen_only_directly_and_stops_defrag_and_the_roll() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().frozen(1).start();
    let dead = node(&lab, CONTROL_PLANE[1]);
    lab.outdate(CONTROL_PLANE[0]);
    lab.front().close_port(&dead, 4002);

    etcd(&lab, "status").run().exits(1).says(&format!("etcd events: member 1b on {dead} is not serving"));
    let report = kubectl(&lab, "kops-validate -o json").run().exits(1).json();
    assert_eq!(column(&report["failures"], "name"), [&dead]);
    roll(&lab, "").run().exits(1).prints(&dead);
    roll(&lab, "--force").run().exits(1).prints("replace it alone");
    let alone = kubectl(&lab, &format!("kops-rolling-update --instance {dead} -o json")).run().json();
    assert_eq!(alone["blockers"], json!([]));
    let refused = etcd(&lab, "defrag --yes").run().exits(1).says("member 1b of etcd events is not serving");
    assert_eq!(defragmented(&refused, "main"), [""; 0]);

    remove(&lab, "pki/private/etcd-clients-ca/");
    let blind = etcd(&lab, "status -o json").run().exits(0).json();
    assert_eq!(
        (column(&blind["skipped"], "check"), &blind["clusters"][1]["alarms"]),
        (vec!["etcd's leader, size and alarms"], &Value::Null)
    );
    etcd(&lab, "defrag --yes").run().exits(2).says("no keyset etcd-clients-ca");
}

#[test]
fn defrag_needs_the_lock_and_waits_for_a_member_that_fails_meanwhile() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().frozen(1).start();
    let (front, last) = (lab.front().clone(), node(&lab, CONTROL_PLANE[2]));
    let has_lock = Arc::new(Mutex::new(false));
    lab.front().after_request(move |request| {
        let mut has_lock = has_lock.lock().unwrap();
        *has_lock |= request.is_write();
        if *has_lock {
            front.close_port(&last, 4001);
        }
    });
    let running = etcd(&lab, "defrag --yes").start();
    lab.wait_until("it waits", Lab::TIMEOUT, || {
        running.so_far("stderr").contains("Waiting, since member 1c")
    });

    roll(&lab, "--force").run().exits(1).prints("it has the lock");
    etcd(&lab, "defrag --yes --etcd events").run().exits(1).says("another roll holds the lock");
    interrupt(&running);
    assert_eq!(defragmented(&running.wait().exits(3), "main"), [""; 0]);
}
