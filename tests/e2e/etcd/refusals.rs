//! Each unmet requirement that keeps a migration from starting.

use std::time::Duration;

use kops_lab::{EtcdFault, Lab, Object, Store};
use serde_json::{Value, json};

use super::{etcd, files, migrate, node, remove};
use crate::{
    plugin::{Ended, Launch, kubectl, roll},
    roll::support::{CONTROL_PLANE, assert_nothing_changed, node_path, only_blocker},
};

/// The last group to be migrated, so that the tests show that all groups are checked before the first starts.
const GROUP: &str = CONTROL_PLANE[2];

/// Asserts that the migration refuses after `break_it`, and then restores the store and the launch templates.
#[track_caller]
fn assert_refused(lab: &Lab, cause: &str, break_it: impl FnOnce()) {
    let original = lab.aws().with(|world| (world.buckets.clone(), world.templates.clone()));
    break_it();
    let before = files(lab);
    migrate(lab, "").run().exits(1).says(cause).says("Nothing was changed.").prints("\nFIRST\n");
    assert_eq!(files(lab), before);
    assert_nothing_changed(lab);
    lab.aws().with(|world| (world.buckets, world.templates) = original);
}

fn edit_manifest(lab: &Lab, old: &str, new: &str) {
    let path = Store::manifest_path("events", GROUP);
    lab.store().write(&path, &lab.store().read(&path).unwrap().replace(old, new));
}

fn edit_config(lab: &Lab, pointer: &str, value: Value) {
    lab.store().edit(&Store::node_config_path(GROUP), |config| *config.pointer_mut(pointer).unwrap() = value);
    lab.store().sync_user_data(GROUP);
}

#[test]
fn the_preview_shows_the_diff_and_no_secret() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let plan = etcd(lab, "migrate").run().exits(0).prints("Must specify --yes to migrate.");
    let plan =
        plan.prints("\n-  initContainers:\n").prints("\n+      reference: registry.k8s.io/etcd:v3.5.23\n");
    assert_eq!(
        plan.stdout.lines().filter(|line| line.starts_with("containerd")).count(),
        1,
        "{}",
        plan.stdout
    );
    let json = etcd(lab, "migrate -o json --exit-code").run().exits(1);
    assert_eq!(json.json()["ready"], true);
    assert!(![plan.stdout, plan.stderr, json.stdout].concat().contains(Store::ETCD_SECRET));
}

#[test]
fn each_unmet_requirement_is_named_and_nothing_is_written() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().start();
    let (store, last) = (lab.store(), node(lab, GROUP));
    for (old, new, cause) in [
        ("v3.0.20250917", "v3.0.20241012", "etcd-manager v3.0.20241012 is too old"),
        ("v3.0.20250917", "ours", "does not tell its age"),
        ("etcd:v3.5.23", "etcd:v3.5.23-1", "the live pod has not run registry.k8s.io/etcd:v3.5.23-1"),
        ("etcd-v3.5.21", "etcd-v3.5.20", &format!("running etcd of events on {GROUP}: 3.5.21 is not in")),
        ("etcd-v3.5.7", "etcd-v3.5.8", &format!("etcd for a restore of events on {GROUP}: 3.5.7 is not in")),
    ] {
        assert_refused(lab, cause, || edit_manifest(lab, old, new));
    }
    for (pointer, value, need, found) in [
        ("/KubernetesVersion", json!("1.31.9"), "kubelet", "1.31.9"),
        ("/containerdConfig/version", json!("1.7.28"), "containerd", "1.7.28"),
    ] {
        let cause = format!("{need} of next in {GROUP}: {found}");
        assert_refused(lab, &cause, || edit_config(lab, pointer, value));
    }
    for (gates, found) in [(json!({}), "off by default"), (json!({"ImageVolume": "false"}), "set to false")] {
        let cause = format!("ImageVolume gate of node {last}: {found}");
        assert_refused(lab, &cause, || edit_config(lab, "/KubeletConfig/featureGates", gates));
    }
    let status = format!("{}/status", node_path(&last));
    let info = lab.node(&last).unwrap()["status"]["nodeInfo"].take();
    for (field, value, cause) in [
        ("containerRuntimeVersion", "containerd://1.7.28", format!("containerd of node {last}: 1.7.28")),
        ("kubeletVersion", "v1.31.9", format!("kubelet of node {last}: 1.31.9")),
    ] {
        assert_refused(lab, &cause, || {
            _ = lab.patch(&status, json!({"status": {"nodeInfo": {field: value}}}))
        });
        lab.patch(&status, json!({"status": {"nodeInfo": info}}));
    }

    assert_refused(lab, "3.5.25 is not in the manifest", || {
        store.edit("config", |config| config["spec"]["etcdClusters"][0]["version"] = json!("3.5.25"));
    });
    assert_refused(lab, "3.6.5 is not in the manifest", || {
        store.write("backups/etcd/main/control/etcd-cluster-spec", r#"{"etcdVersion": "3.6.5"}"#);
    });
    assert_refused(lab, &format!("member serves of {last}"), || {
        lab.fleet().set_etcd_fault(&last, Some(EtcdFault::Hidden));
    });
    lab.fleet().set_etcd_fault(&last, None);
    assert_refused(lab, "one is pending", || {
        store.write("backups/etcd/main/control/2026-01-01T00:00:00Z/_command.json", "{}");
    });
    assert_refused(lab, "user data does not match", || {
        store.edit(&Store::node_config_path(GROUP), |config| config["ntpUnmanaged"] = json!(true));
    });
    assert_refused(lab, "its instance is outdated", || lab.outdate(GROUP));
    lab.aws().with(|world| world.faults.denied.insert("s3:GetObjectAcl".into()));
    assert_refused(lab, "allow s3:GetObjectAcl, or set KOPS_STATE_S3_ACL", || {});
    let mut with_canned_acl = etcd(lab, "migrate");
    with_canned_acl.env("KOPS_STATE_S3_ACL", "bucket-owner-full-control");
    with_canned_acl.run().exits(0).prints("Must specify --yes to migrate.");
    lab.aws().with(|world| world.faults.denied.clear());
    assert_refused(lab, "the newest backup is 31m", || age_backups(lab));
    etcd(lab, "migrate").run().exits(0).prints("Must specify --yes to migrate.");
}

fn age_backups(lab: &Lab) {
    remove(lab, "backups/etcd/main/2");
    lab.store().back_up("main", Duration::from_mins(31), "3.5.21");
}

fn plan_roll(lab: &Lab) -> Ended {
    kubectl(lab, &format!("kops-rolling-update --ig {GROUP} --force -o json")).run().exits(0)
}

#[test]
fn a_rolling_update_warns_of_a_stale_backup() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().frozen(1).start();
    let stale = || {
        let plan = plan_roll(lab).json();
        let stale = plan["warnings"].each().filter(|warning| warning["kind"] == "stale-backup");
        stale.map(|warning| warning["name"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(stale(), [""; 0]);
    age_backups(lab);
    assert_eq!(stale(), ["etcd main"]);
}

#[test]
fn a_rolling_update_is_blocked_by_a_manifest_that_the_next_node_could_not_run() {
    let lab = &Lab::builder().control_plane(3).etcd_manifests().frozen(1).start();
    let store = lab.store();
    let (path, file) = (Store::manifest_path("main", GROUP), lab.home().join("main.yaml"));
    std::fs::write(&file, store.read(&path).unwrap()).unwrap();
    store.write(&path, &etcd(lab, &format!("migrate -f {}", file.display())).run().exits(0).stdout);
    assert_eq!(plan_roll(lab).json()["blockers"], json!([]));
    edit_config(lab, "/containerdConfig/version", json!("1.7.28"));
    assert_eq!(only_blocker(&plan_roll(lab))["kind"], "etcd-manifest");
    roll(lab, &format!("--ig {GROUP} --force")).run().exits(1).says("containerd: 1.7.28");
    assert_nothing_changed(lab);
}
