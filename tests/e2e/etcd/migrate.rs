//! Migrations that run: to their end, into a failure, and through a crash.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
};

use kops_lab::{
    ApiState, EtcdFault, Lab, Object, Store,
    aws::{Call, World},
};
use serde_json::json;

use super::{SAVED, etcd, files, key, kops_files, migrate, node, remove};
use crate::{plugin::Launch, roll::support::*};

fn manifests(groups: &[&str]) -> Vec<String> {
    sorted(groups.iter().flat_map(|group| ["main", "events"].map(|etcd| Store::manifest_path(etcd, group))))
}

/// Changes the account just before the first write that is `wanted`.
pub(super) fn once_before(
    lab: &Lab,
    wanted: impl Fn(&Call) -> bool + Send + Sync + 'static,
    act: impl Fn(&mut World) + Send + Sync + 'static,
) {
    let due = AtomicBool::new(true);
    lab.aws().before_call(Box::new(move |call, world| {
        if call.is_write() && wanted(call) && due.swap(false, Ordering::SeqCst) {
            act(world);
        }
    }));
}

/// The group's node serves etcd from the manifests in the store, and those have or lack image volumes.
#[track_caller]
pub(super) fn assert_runs(lab: &Lab, group: &str, image_volumes: bool) {
    let node = node(lab, group);
    assert!(lab.fleet().serves(&node));
    for etcd in ["main", "events"] {
        let stored = lab.store().read(&Store::manifest_path(etcd, group)).unwrap();
        assert_eq!(stored.contains("reference: registry.k8s.io/etcd:v3.5.23"), image_volumes, "{stored}");
        assert_eq!(lab.fleet().manifest(&node, etcd), Some(stored));
    }
}

#[test]
fn three_members_move_one_at_a_time_and_a_rollback_needs_no_api() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    let grants = [("FULL_CONTROL", "owner"), ("FULL_CONTROL", "other-account"), ("READ", "auditor")];
    let grants = BTreeSet::from(grants.map(|(right, who)| (right.to_owned(), who.to_owned())));
    let protection = (Some("aws:kms".to_owned()), Some("key-1".to_owned()), grants);
    lab.aws().with(|world| {
        for path in manifests(&CONTROL_PLANE) {
            let object = world.buckets.get_mut(Store::BUCKET).unwrap().objects.get_mut(&key(&path)).unwrap();
            (object.encryption, object.kms_key, object.grants) = protection.clone();
        }
    });
    let (before, old) = (files(&lab), instances(&lab, &CONTROL_PLANE));
    let assert_only_ours_written_and_protected = || {
        let saved = |path: &String| format!("{SAVED}/{}.json", path.rsplit('/').next().unwrap());
        let ours = manifests(&CONTROL_PLANE).into_iter().flat_map(|path| [key(&saved(&path)), key(&path)]);
        lab.aws().with(|world| {
            let puts = world.writes().into_iter().filter(|call| call.service == "s3");
            let written: BTreeSet<_> = puts.map(|call| call.params["Key"].clone()).collect();
            assert_eq!(written, ours.collect());
            for object in written.iter().map(|key| world.object(Store::BUCKET, key).unwrap().clone()) {
                assert_eq!((object.encryption, object.kms_key, object.grants), protection);
            }
        });
    };

    let run = migrate(&lab, "").run().exits(0).says("Migration completed: 3 instance(s) replaced");
    assert!(!(run.stdout + &run.stderr).contains(Store::ETCD_SECRET));
    assert_replaced(&lab, &CONTROL_PLANE, &old);
    CONTROL_PLANE.iter().for_each(|group| assert_runs(&lab, group, true));
    assert_only_ours_written_and_protected();
    let member = &etcd(&lab, "status -o json").run().exits(0).json()["clusters"][0]["members"][2];
    assert_eq!(json!([member["layout"], member["nodeLayout"]]), json!(["image-volumes", "image-volumes"]));

    let writes = || lab.aws().with(|world| world.writes().len());
    let so_far = writes();
    migrate(&lab, "").run().exits(0).prints("Every member already uses image volumes.");
    let last = node(&lab, CONTROL_PLANE[2]);
    lab.fleet().set_etcd_fault(&last, Some(EtcdFault::Hidden));
    migrate(&lab, "").run().exits(1).says(&format!("member serves of {last}"));
    etcd(&lab, "migrate --exit-code").run().exits(1).prints("but a need is not met");
    lab.front().set_api(ApiState::Refuse);
    etcd(&lab, "migrate --rollback").run().exits(0).prints("Must specify --yes to roll back.");
    assert_eq!(writes(), so_far);

    let path = Store::manifest_path("main", CONTROL_PLANE[1]);
    let put_body = |text: &str| {
        lab.aws().with(|world| {
            world.buckets.get_mut(Store::BUCKET).unwrap().objects.get_mut(&key(&path)).unwrap().body =
                text.into();
        });
    };
    let migrated = lab.store().read(&path).unwrap();
    let theirs = migrated.replace("20250917", "20260707");
    put_body(&theirs);
    lab.store().write(&format!("{SAVED}/a-damaged.json"), "{");
    let partial = etcd(&lab, "migrate --rollback --yes").run().exits(1).says("a-damaged.json");
    partial.says("refusing to overwrite").says(&path);
    remove(&lab, &format!("{SAVED}/a-damaged.json"));
    let mut expected = before.clone();
    expected.insert(path.clone(), theirs);
    assert_eq!(kops_files(&lab), expected);
    put_body(&migrated);
    etcd(&lab, "migrate --rollback --yes").run().exits(0).prints(CONTROL_PLANE[1]);
    assert_eq!(kops_files(&lab), before);
    assert_only_ours_written_and_protected();
}

#[test]
fn a_first_node_without_etcd_is_rolled_back_and_the_others_are_untouched() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    lab.fleet().set_etcd_fault_of_image_volumes(Some(EtcdFault::Hidden));
    let (before, others) = (files(&lab), instances(&lab, &CONTROL_PLANE[1..]));

    let run = migrate(&lab, "--validation-timeout 20s").run().exits(1);
    let run = run.says(&format!("Restored the original manifests of {}", CONTROL_PLANE[0]));
    let run = run.says("it runs the original manifests").says("would start that group over");
    assert!(!run.stderr.contains("go on from here"), "{}", run.stderr);
    assert_eq!(kops_files(&lab), before);
    assert_runs(&lab, CONTROL_PLANE[0], false);
    assert_eq!(instances(&lab, &CONTROL_PLANE[1..]), others);
    assert_eq!(terminated(&lab).len(), 2);
    assert_eq!((lab.recorder().leftovers(), lock_holder(&lab)), (vec![], None));
    etcd(&lab, "status").run().exits(0);
}

#[test]
fn a_killed_migration_that_broke_etcd_is_undone_by_the_next_run_though_another_group_fails_a_check() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    lab.fleet().set_etcd_fault_of_image_volumes(Some(EtcdFault::Hidden));
    let (before, others) = (files(&lab), instances(&lab, &CONTROL_PLANE[1..]));
    let barrier = WriteBarrier::install(&lab);
    let mut running = migrate(&lab, "").start();
    barrier.on_write(|write| write.is("TerminateInstances"), || running.child.kill().unwrap());
    running.wait();
    clear_dead_holder(&lab);
    lab.outdate(CONTROL_PLANE[2]);
    lab.wait_until("its node has joined", Lab::TIMEOUT, || {
        lab.instances(CONTROL_PLANE[0]).first().is_some_and(|id| lab.node(id).is_some())
    });
    migrate(&lab, "--validation-timeout 15s").run().exits(1).says("it runs the original manifests");
    assert_eq!(kops_files(&lab), before);
    assert_runs(&lab, CONTROL_PLANE[0], false);
    assert_eq!(instances(&lab, &CONTROL_PLANE[1..]), others);
}

#[test]
fn manifests_that_kops_puts_back_before_the_new_node_boots_are_noticed() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    let (a, before) = (CONTROL_PLANE[0], kops_files(&lab));
    let originals: Vec<_> = manifests(&[a]).iter().map(|path| (key(path), before[path].clone())).collect();
    once_before(
        &lab,
        |call| call.action == "TerminateInstances",
        move |world| {
            originals.iter().for_each(|(key, text)| world.put_object(Store::BUCKET, key, text.clone()));
        },
    );
    migrate(&lab, "").run().exits(1).says("has kOps rewritten them?");
    assert_eq!(terminated(&lab).len(), 1);
}

#[test]
fn a_containerd_that_kops_pins_while_the_first_group_rolls_stops_the_second() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    let ([a, b, _], before) = (CONTROL_PLANE, kops_files(&lab));
    let config = Store::node_config_path(b);
    let (target, pinned) = (key(&config), before[&config].replace("2.1.4", "1.7.28"));
    once_before(
        &lab,
        |call| call.action == "TerminateInstances",
        move |world| {
            world.put_object(Store::BUCKET, &target, pinned.clone());
        },
    );
    migrate(&lab, "").run().exits(1).says(&format!("containerd of next in {b}: 1.7.28"));
    assert_eq!(terminated(&lab).len(), 1);
    assert_runs(&lab, a, true);
    assert_runs(&lab, b, false);
}

#[test]
fn a_group_whose_instance_the_cloud_replaces_just_before_its_turn_does_not_count_as_migrated() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    let [_, b, c] = CONTROL_PLANE;
    // The second write of a saved manifest records that its group is done.
    let (saved_manifest, third) = (key(&format!("{SAVED}/main-{b}.yaml.json")), node(&lab, c));
    let saves = AtomicUsize::new(0);
    let marks_group_done =
        move |call: &Call| call.mentions(&saved_manifest) && saves.fetch_add(1, Ordering::SeqCst) == 1;
    once_before(&lab, marks_group_done, move |world| world.lose(&third));
    migrate(&lab, "").run().exits(1).says(&format!("{c} is not migrated"));
    assert_runs(&lab, c, false);
}

#[test]
fn a_manifest_that_someone_edits_during_the_run_is_not_overwritten() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    let mut expected = files(&lab);
    // The edit comes after the plugin's last read, so only a conditional write can notice it.
    let path = Store::manifest_path("main", CONTROL_PLANE[0]);
    let edited = format!("# reviewed\n{}", expected[&path]);
    expected.insert(path.clone(), edited.clone());
    let (target, named) = (key(&path), key(&path));
    once_before(
        &lab,
        move |call| call.mentions(&named),
        move |world| {
            world.put_object(Store::BUCKET, &target, edited.clone());
        },
    );
    migrate(&lab, "").run().exits(1).says(&path).says("someone else has changed it");
    assert_eq!(kops_files(&lab), expected);
    assert_eq!(terminated(&lab), [""; 0]);
    let puts = lab.aws().with(|world| world.writes()).into_iter().filter(|call| call.mentions(&key(&path)));
    assert_eq!(
        puts.map(|call| (call.params.contains_key("If-Match"), call.status)).collect::<BTreeSet<_>>(),
        [(true, 412)].into()
    );
}

#[test]
fn a_migration_that_is_killed_twice_resumes_and_can_be_rolled_back() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    let (expected, old) = (files(&lab), instances(&lab, &CONTROL_PLANE));
    let path = Store::manifest_path("main", CONTROL_PLANE[0]);
    let barrier = WriteBarrier::install(&lab);
    let mut running = migrate(&lab, "").start();
    let is_last_manifest = |write: &Write| matches!(write, Write::Aws(call) if call.mentions(&key(&path)));
    barrier.on_write(is_last_manifest, || running.child.kill().unwrap());
    assert_eq!(running.wait().code, None);
    assert_ne!(kops_files(&lab), expected);
    assert_eq!(terminated(&lab), [""; 0]);
    assert_eq!(etcd(&lab, "migrate -o json").run().exits(0).json()["groups"][0]["stage"], "begun");

    // The next run is killed during the drain, and rolled back. The run after that must write the manifests
    // again before it terminates the cordoned node.
    clear_dead_holder(&lab);
    let first = node(&lab, CONTROL_PLANE[0]);
    let (barrier, mut running) = (WriteBarrier::install(&lab), migrate(&lab, "").start());
    let is_cordoned = || lab.node(&first).is_some_and(|node| node.is_cordoned());
    barrier.on_write(|_| is_cordoned(), || running.child.kill().unwrap());
    running.wait();
    etcd(&lab, "migrate --rollback --yes").run().exits(0);

    clear_dead_holder(&lab);
    let events = migrate(&lab, "-o json").run().exits(0).events();
    let finished: Vec<_> = events.iter().filter(|event| event["event"] == "finished").collect();
    assert_eq!(finished.iter().map(|event| &event["replaced"]).collect::<Vec<_>>(), [3]);
    assert_replaced(&lab, &CONTROL_PLANE, &old);
    CONTROL_PLANE.iter().for_each(|group| assert_runs(&lab, group, true));
    etcd(&lab, "migrate --rollback --yes").run().exits(0);
    assert_eq!(kops_files(&lab), expected);
}

#[test]
fn a_resumed_run_that_is_blocked_after_a_replacement_still_reports_the_replacement() {
    let lab = Lab::builder().control_plane(3).etcd_manifests().start();
    let last = key(&Store::manifest_path("main", CONTROL_PLANE[0]));
    let (barrier, mut running) = (WriteBarrier::install(&lab), migrate(&lab, "").start());
    barrier.on_write(
        |write| matches!(write, Write::Aws(call) if call.mentions(&last)),
        || running.child.kill().unwrap(),
    );
    running.wait();
    clear_dead_holder(&lab);
    let blocked = lab.asg(CONTROL_PLANE[2]);
    lab.aws().with(|world| world.group(&blocked).suspended.insert("Launch".into()));

    let run = migrate(&lab, "").run().exits(1).says("blocked by suspended");
    run.says("1 instance(s) replaced, 2 left");
}
