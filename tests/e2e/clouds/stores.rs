//! Writes to `gs://` and `swift://` stores.

use kops_lab::{Lab, Store, clouds::CloudKind};

use super::{CONTROL_PLANE, on_each_cloud, small};
use crate::plugin::{Launch, SHORT_DELAYS, kubectl};

on_each_cloud!(a_restore_is_queued_and_cancelled: gce Gce, openstack OpenStack);
fn a_restore_is_queued_and_cancelled(kind: CloudKind) {
    let lab = &small(kind).etcd_manifests().frozen(1).start();
    let backups = kubectl(lab, "kops-etcd-manager backups --etcd main -o json").run().exits(0).json();
    let name = backups["clusters"][0]["backups"][0]["name"].as_str().unwrap();
    kubectl(lab, &format!("kops-etcd-manager restore {name} --etcd main --yes")).run().exits(0);
    kubectl(lab, "kops-etcd-manager status").run().prints("QUEUED RESTORES");
    kubectl(lab, "kops-etcd-manager restore --cancel --yes").run().exits(0);
    assert!(!kubectl(lab, "kops-etcd-manager status").run().exits(0).stdout.contains("QUEUED RESTORES"));
}

#[test]
fn on_gce_a_migration_writes_conditionally_and_keeps_the_acl() {
    let lab = &small(CloudKind::Gce).etcd_manifests().start();
    let path = Store::manifest_path("main", CONTROL_PLANE);
    let (object, before) = (format!("{}/{path}", Lab::CLUSTER), lab.store().read(&path));
    let acl = lab.cloud().with(|world| world.acl(&object));
    let migrate = || {
        kubectl(lab, &format!("kops-etcd-manager migrate --yes --allow-downtime {}", SHORT_DELAYS.join(" ")))
    };

    lab.cloud().with(|world| world.denied = vec!["/acl".into()]);
    migrate().run().exits(1).prints("storage.objects.getIamPolicy");
    assert_eq!(lab.store().read(&path), before);

    lab.cloud().with(|world| world.denied.clear());
    migrate().run().exits(0);
    assert_ne!(lab.store().read(&path), before);
    assert_eq!(lab.fleet().manifest(&lab.instances(CONTROL_PLANE)[0], "main"), lab.store().read(&path));
    lab.cloud().with(|world| {
        assert_eq!(world.count("ifGenerationMatch"), 2);
        assert!(
            world.acls.contains_key(&object) && world.acls.values().all(|written| *written == acl),
            "{:?}",
            world.acls
        );
    });
}
