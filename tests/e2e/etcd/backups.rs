//! Damaged backups, lost control files, `backups --verify` and `restore`.

use std::{fs, time::Duration};

use kops_lab::{ApiState, Lab, Object, Store};
use serde_json::{Value, json};

use super::{etcd, files, remove};
use crate::{
    plugin::{Launch, column, kubectl, roll},
    roll::support::assert_nothing_changed,
};

const VERSION: &str = "3.5.21";

fn lab() -> Lab {
    Lab::builder().control_plane(3).etcd_manifests().outdated().frozen(1).start()
}

/// What the lab's etcd sends when it is asked for a snapshot.
fn real_snapshot(lab: &Lab) -> Vec<u8> {
    let (path, mut etcdctl) = (lab.home().join("snapshot.db"), lab.etcdctl());
    etcdctl.args(["snapshot", "save"]).arg(&path);
    etcdctl.run().exits(0);
    fs::read(path).unwrap()
}

fn newest(listing: &Value) -> &Value {
    listing["clusters"][0]["backups"].each().last().unwrap()
}

fn blockers(lab: &Lab) -> Vec<String> {
    let plan = kubectl(lab, "kops-rolling-update -o json").run().json();
    column(&plan["blockers"], "kind").into_iter().map(Into::into).collect()
}

#[test]
fn a_snapshot_that_is_text_is_not_complete() {
    let lab = lab();
    for (age, text) in [(20, "not a snapshot".to_owned()), (10, "not a snapshot".repeat(100))] {
        let name = lab.store().back_up_file("main", Duration::from_secs(age), VERSION, text.as_bytes());
        let status = etcd(&lab, "status -o json").run().exits(1).says("is not complete").json();
        assert!(status["problems"].to_string().contains(&name));
        assert_ne!(status["clusters"][1]["lastBackupName"], name);
        let listing = etcd(&lab, "backups --etcd main -o json").run().exits(0).json();
        assert_eq!(json!([newest(&listing)["name"], newest(&listing)["complete"]]), json!([name, false]));
    }
}

#[test]
fn a_real_snapshot_verifies_and_damaged_ones_are_refused() {
    let lab = lab();
    let snapshot = real_snapshot(&lab);
    let sound = Store::gzip(&snapshot);
    let flip = |bytes: &[u8]| {
        let mut flipped = bytes.to_vec();
        flipped[bytes.len() / 2] ^= 1;
        flipped
    };
    let damaged = [
        (sound[..sound.len() - 1000].to_vec(), "cut short"),
        (flip(&sound), "gzip"),
        (Store::gzip(&flip(&snapshot)), "does not match etcd's checksum"),
        (Store::gzip(&snapshot[..snapshot.len() - 32]), "lacks etcd's checksum"),
    ];
    for ((file, why), age) in damaged.into_iter().zip([50, 40, 30, 20]) {
        let name = lab.store().back_up_file("main", Duration::from_secs(age), VERSION, &file);
        let listing = etcd(&lab, "backups --verify --etcd main -o json").run().exits(1).says(why).json();
        assert_eq!(
            json!([newest(&listing)["verified"], newest(&listing)["complete"]]),
            json!([false, false])
        );
        etcd(&lab, &format!("restore {name} --yes")).run().exits(1).says(why);
    }
    let name = lab.store().back_up_file("main", Duration::ZERO, VERSION, &sound);
    let listing = etcd(&lab, "backups --verify --etcd main -o json").run().exits(0).json();
    assert_eq!(json!([newest(&listing)["name"], newest(&listing)["verified"]]), json!([name, true]));
    etcd(&lab, "status").run().exits(0);
    let last_two = etcd(&lab, "backups --verify --last 2 --etcd main -o json").run().exits(1).json();
    assert_eq!(last_two["clusters"][0]["backups"].each().count(), 2);

    remove(&lab, &format!("backups/etcd/main/{name}/_etcd_backup.meta"));
    etcd(&lab, &format!("restore {name} --yes")).run().exits(1).says("is not finished");
    let too_old = lab.store().back_up("main", Duration::from_hours(1), "3.4.13");
    etcd(&lab, &format!("restore {too_old} --yes")).run().exits(1).says("it has no etcd 3.4");
    etcd(&lab, "restore ../main --yes").run().exits(2).says("has no backup");
    assert_nothing_changed(&lab);
}

#[test]
fn a_restore_is_queued_from_the_store_alone_and_blocks_the_roll_until_it_is_cancelled() {
    let lab = lab();
    let name = lab.store().back_up("main", Duration::from_hours(3), VERSION);
    let other = lab.store().back_up("main", Duration::from_hours(4), VERSION);
    let commands =
        || Vec::from_iter(files(&lab).into_iter().filter(|(path, _)| path.ends_with("_command.json")));
    lab.front().set_api(ApiState::Refuse);
    let foreign = lab.store().back_up("main", Duration::from_hours(5), "3.3.10");
    etcd(&lab, &format!("restore {foreign} --yes")).run().exits(1).says("cannot restore");
    etcd(&lab, &format!("restore {name}")).run().exits(0).prints("which is 3h").prints("Nothing was changed");
    assert_nothing_changed(&lab);

    for _ in 0..2 {
        etcd(&lab, &format!("restore {name} --yes")).run().exits(0).prints("2. Restart etcd-manager");
    }
    etcd(&lab, &format!("restore {other} --yes")).run().exits(1).says("already queued");
    let [(path, command)] = &commands()[..] else { panic!("{:?}", commands()) };
    let command: Value = serde_json::from_str(command).unwrap();
    let queued_at = jiff::Timestamp::from_nanosecond(command["timestamp"].text().parse().unwrap()).unwrap();
    assert_eq!(*path, format!("backups/etcd/main/control/{queued_at:.0}-000000/_command.json"));
    let spec = json!({"memberCount": 3, "etcdVersion": VERSION});
    assert_eq!(command["restoreBackup"], json!({"backup": name, "clusterSpec": spec}));

    lab.front().set_api(ApiState::Up);
    assert_eq!(blockers(&lab), ["queued-restore"]);
    etcd(&lab, "restore --cancel").run().exits(0).prints(&name);
    etcd(&lab, "restore --cancel --etcd events --yes").run().exits(0).prints("No restore is queued");
    assert_eq!(commands().len(), 1);
    etcd(&lab, "restore --cancel --yes").run().exits(0).prints("Cancelled");
    assert_eq!((commands(), blockers(&lab)), (vec![], vec![]));
}

#[test]
fn lost_control_files_are_named_and_block_a_roll_of_the_control_plane() {
    let lab = lab();
    let name = lab.store().back_up("main", Duration::ZERO, VERSION);
    remove(&lab, "backups/etcd/main/control/");
    let status = etcd(&lab, "status").run().exits(1).says("Do not run `kops update cluster`");
    status.prints("control/etcd-cluster-created and control/etcd-cluster-spec");
    roll(&lab, "--cloudonly").run().exits(1).prints("etcd-control-files");
    etcd(&lab, &format!("restore {name} --yes")).run().exits(1).says("lacks control/etcd-cluster-created");
    assert_nothing_changed(&lab);

    lab.store().write("backups/etcd/main/control/etcd-cluster-created", "{}");
    etcd(&lab, "status").run().exits(1).says("`kops update cluster --yes` writes it again");
}
