//! Three real etcd members, each with its own API server.

use std::{
    collections::BTreeSet,
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use kops_lab::{EtcdFault, Lab, Object};
use serde_json::json;

use crate::{
    etcd::{etcd, migrate},
    plugin::{Launch, column, kubectl, roll},
    roll::support::*,
};

const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

/// Runs `work` while a client keeps writing through the load balancer, and asserts that etcd has every
/// write that it confirmed. Returns the most writes that failed in a row.
fn while_writing(lab: &Lab, work: impl FnOnce()) -> usize {
    let (mut written, mut failures, mut most_failures) = (BTreeSet::new(), 0, 0);
    let (is_done, file) = (AtomicBool::new(false), lab.home().join("write.json"));
    thread::scope(|scope| {
        scope.spawn(|| {
            for name in
                (0..1000).map(|n| format!("write-{n}")).take_while(|_| !is_done.load(Ordering::SeqCst))
            {
                fs::write(&file, json!({"metadata": {"name": name}}).to_string()).unwrap();
                let args = format!("create --raw {CONFIG_MAPS} -f {} --request-timeout 10s", file.display());
                let write = kubectl(lab, &args).run();
                if write.code == Some(0) {
                    written.insert(name);
                    failures = 0;
                } else {
                    failures += 1;
                    most_failures = most_failures.max(failures);
                }
                thread::sleep(Duration::from_millis(500));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, Ordering::SeqCst);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
    let stored: BTreeSet<_> = lab.list(CONFIG_MAPS).iter().map(|it| it.name().to_owned()).collect();
    assert!(written.len() > 10 && written.is_subset(&stored), "{written:?}\n{stored:?}");
    eprintln!("{} writes, and at most {most_failures} failed in a row", written.len());
    most_failures
}

/// Kills a member's etcd. Its pods stay Ready, and its API server stays in the load balancer.
fn kill_member(lab: &Lab, group: &str) -> String {
    let node = lab.instances(group).remove(0);
    let before = lab.quorum().fewest_members();
    lab.fleet().set_etcd_fault(&node, Some(EtcdFault::Hidden));
    lab.wait_until("it is killed", Lab::TIMEOUT, || lab.quorum().fewest_members() < before);
    lab.wait_until("its API server has noticed", Lab::TIMEOUT, || lab.quorum().fails_readyz(&node));
    node
}

#[test]
fn a_control_plane_roll_keeps_quorum_while_a_client_writes() {
    let lab = Lab::builder().real_quorum().workers("nodes", 1).start();
    let old = instances(&lab, &CONTROL_PLANE);
    CONTROL_PLANE.iter().for_each(|group| lab.outdate(group));

    let failed_in_a_row = while_writing(&lab, || drop(roll(&lab, "").run().exits(0)));

    assert_eq!((lab.quorum().starts(), lab.quorum().fewest_members()), (vec![2, 2, 2], 2));
    // One write may go down with its API server, and the next meet an election or a server that is starting.
    assert!(failed_in_a_row <= 3);
    assert_replaced(&lab, &CONTROL_PLANE, &old);
}

#[test]
fn a_migration_keeps_quorum() {
    let lab = Lab::builder().real_quorum().etcd_manifests().start();
    let old = instances(&lab, &CONTROL_PLANE);

    migrate(&lab, "").run().exits(0).says("Migration completed: 3 instance(s) replaced");

    assert_eq!((lab.quorum().starts(), lab.quorum().fewest_members()), (vec![2, 2, 2], 2));
    assert_replaced(&lab, &CONTROL_PLANE, &old);
}

#[test]
fn with_one_member_dead_a_roll_takes_no_other_down() {
    let lab = Lab::builder().real_quorum().start();
    CONTROL_PLANE[..2].iter().for_each(|group| lab.outdate(group));
    let dead = kill_member(&lab, CONTROL_PLANE[2]);

    for server in 0..3 {
        lab.front().begin_at_server(server);
        roll(&lab, "").run().exits(1).prints(&dead);
    }
    roll(&lab, "--ignore-blocker etcd --validation-timeout 15s").run().exits(1).says(&dead);

    assert_eq!((lab.quorum().starts(), lab.quorum().fewest_members()), (vec![1, 1, 1], 2));
    assert_eq!(terminated(&lab), [""; 0]);
}

#[test]
fn a_dead_member_is_replaced_first_and_then_the_others() {
    let lab = Lab::builder().real_quorum().outdated().start();
    let old = instances(&lab, &CONTROL_PLANE);
    let dead = kill_member(&lab, CONTROL_PLANE[2]);

    roll(&lab, "").run().exits(0);

    assert_eq!(lab.recorder().nodes(kops_lab::EventKind::Terminated)[0], dead);
    assert_eq!((lab.quorum().starts(), lab.quorum().fewest_members()), (vec![2, 2, 2], 2));
    assert_replaced(&lab, &CONTROL_PLANE, &old);
}

#[test]
fn validate_and_status_name_a_dead_member_whichever_api_server_they_reach() {
    let lab = Lab::builder().real_quorum().etcd_manifests().start();
    let dead = kill_member(&lab, CONTROL_PLANE[1]);

    for server in 0..3 {
        lab.front().begin_at_server(server);
        let report = kubectl(&lab, "kops-validate -o json").run().exits(1).json();
        assert_eq!(
            json!([column(&report["failures"], "type"), column(&report["failures"], "name")]),
            json!([["Etcd"], [dead]]),
            "{report}"
        );
    }
    for server in 0..3 {
        lab.front().begin_at_server(server);
        etcd(&lab, "status").run().exits(1).says(&format!("member 1b on {dead} is not serving"));
    }
}

#[test]
fn without_quorum_cached_lists_do_not_make_validate_pass() {
    let lab = Lab::builder().real_quorum().workers("nodes", 1).etcd_manifests().start();
    kubectl(&lab, "kops-validate").run().exits(0);
    CONTROL_PLANE[..2].iter().for_each(|group| drop(kill_member(&lab, group)));
    let assert_cache_shows_all_ready = || {
        for path in ["nodes", "namespaces/kube-system/pods"] {
            let cached =
                kubectl(&lab, &format!("get --raw /api/v1/{path}?resourceVersion=0")).run().exits(0).json();
            assert!(cached["items"].each().count() >= 4 && cached["items"].each().all(Object::is_ready));
        }
    };

    assert_cache_shows_all_ready();
    let commands = [
        "kops-validate",
        "kops-validate --no-cloud",
        "kops-etcd-manager status",
        "kops-rolling-update --yes --force",
    ];
    for run in commands.map(|args| kubectl(&lab, args).start()) {
        run.wait().exits(2).says("no answer in");
    }
    assert_cache_shows_all_ready();
    assert_eq!(lab.aws().with(|world| world.writes().len()), 0);
}
