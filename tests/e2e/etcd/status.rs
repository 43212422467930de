//! `status` and `backups`.

use std::time::Duration;

use kops_lab::{ApiState, EtcdFault, Lab, Object};
use serde_json::json;

use super::{etcd, node, remove};
use crate::{
    plugin::{Ended, Launch},
    roll::support::{CONTROL_PLANE, assert_nothing_changed},
};

#[track_caller]
fn assert_row(ended: &Ended, row: &str) {
    let mut rows = ended.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    assert!(rows.any(|line| line.starts_with(row)), "no row {row:?} in:\n{}", ended.stdout);
}

#[test]
fn status_tells_which_members_serve() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    let second = node(&lab, CONTROL_PLANE[1]);
    let table = etcd(&lab, "status").run().exits(0).prints("etcd is sound");
    assert_row(&table, "main 3 of 3 2 1 3.5.21 ");
    assert_row(&table, &format!("events 1b {second} yes init-containers init-containers v3.0.20250917"));
    assert!(lab.front().requests().iter().any(|it| it.path.ends_with("/events?limit=1") && it.status == 200));
    let status = etcd(&lab, "status -o json").run().exits(0).json();
    let main = &status["clusters"][1];
    assert_eq!(
        json!([status["healthy"], main["name"], main["quorum"], main["canLose"], main["pendingRestore"]]),
        json!([true, "main", 2, 1, false])
    );
    let own = &main["members"][1];
    assert!(own["dbBytes"].as_u64() >= own["dbBytesInUse"].as_u64().max(Some(1)) && own["raftLag"].is_u64());
    let member = json!({
        "name": "1b", "group": CONTROL_PLANE[1], "node": second, "healthy": true,
        "layout": "init-containers", "nodeLayout": "init-containers", "managerVersion": "v3.0.20250917",
        "leader": true, "raftLag": own["raftLag"], "quotaBytes": 1_u64 << 32,
        "dbBytes": own["dbBytes"], "dbBytesInUse": own["dbBytesInUse"],
    });
    assert_eq!(*own, member);

    lab.fleet().set_etcd_fault(&second, Some(EtcdFault::Hidden));
    assert!(lab.pods_on(&second).iter().all(Object::is_ready));
    let down = etcd(&lab, "status").run().exits(1).says(&format!("member 1b on {second} is not serving"));
    assert_row(&down, "main 2 of 3 2 0 ");
    assert_nothing_changed(&lab);
}

#[test]
fn with_the_api_down_status_shows_what_the_store_knows_and_exits_2() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().frozen(1).start();
    lab.front().set_api(ApiState::Refuse);
    let blind = etcd(&lab, "status").run().exits(2);
    assert_row(&blind, "main unknown 2 unknown 3.5.21 ");
    assert_row(&blind, "main 1b unknown unknown init-containers unknown v3.0.20250917");
    assert_eq!(etcd(&lab, "status -o json").run().exits(2).json()["healthy"], false);
    etcd(&lab, "migrate").run().exits(2).says("--rollback");
}

#[test]
fn old_and_partial_backups_and_a_queued_restore_are_reported() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().frozen(1).start();
    remove(&lab, "backups/etcd/main/2");
    let old = lab.store().back_up("main", Duration::from_hours(2), "3.5.21");
    let partial = lab.store().back_up("main", Duration::ZERO, "3.5.21");
    remove(&lab, &format!("backups/etcd/main/{partial}/_etcd_backup.meta"));
    let command = "backups/etcd/main/control/2026-01-01T00:00:00Z/_command.json";
    lab.store().write(command, &json!({"restoreBackup": {"backup": old}}).to_string());
    let url = format!("{}/{}", lab.store().url(), super::key(command));
    let queued = etcd(&lab, "status").run().prints("blocks any roll of the control plane");
    assert_row(&queued, &format!("main {old} {url}"));
    let stale = etcd(&lab, "status -o json").run().exits(1).says("etcd main: the newest backup is 2h");
    let main = &stale.json()["clusters"][1];
    assert_eq!(
        json!([main["lastBackupName"], main["backupStale"], main["pendingRestore"]]),
        json!([old, true, true])
    );
    assert_eq!(main["queuedRestores"], json!([{"backup": old, "url": url}]));

    assert_row(&etcd(&lab, "backups").run().exits(0), &format!("main {old} 2h"));
    let listed = etcd(&lab, "backups -o json").run().exits(0).json();
    let listed = listed["clusters"][1]["backups"].each().map(|it| json!([it["name"], it["complete"]]));
    assert_eq!(listed.collect::<Vec<_>>(), [json!([old, true]), json!([partial, false])]);
    assert_nothing_changed(&lab);
}
