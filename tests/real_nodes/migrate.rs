//! The move to image volumes, on real kubelets. etcd is real, and etcd-manager is a script that starts it.

use std::fs;

use kops_lab::{Lab, Object, Store};
use serde_json::{Value, json};

use crate::{
    app::{CONTROL_PLANE, real_lab},
    plugin::{Launch, kubectl},
};

fn etcd_pod(lab: &Lab, node: &str) -> Value {
    lab.find(&format!("/api/v1/namespaces/kube-system/pods/etcd-manager-main-{node}")).unwrap_or_default()
}

pub fn etcd_starts_from_image_volumes_with_containerd_2_1() {
    let lab = real_lab().control_plane(3).start();
    kubectl(&lab, "kops-etcd-manager migrate --yes --min-ready 2s")
        .run()
        .exits(0)
        .says("3 instance(s) replaced");

    lab.recorder().assert_no_violations();
    for group in ["a", "b", "c"].map(|zone| format!("control-plane-us-east-1{zone}")) {
        let node = &lab.instances(&group)[0];
        assert!(lab.fleet().serves(node));
        assert!(etcd_pod(&lab, node)["spec"]["initContainers"].is_null());
        // Both clusters' etcd run from a read-only mount of the image.
        let mounts = lab
            .real_nodes()
            .run(node, "for p in $(pgrep -x etcd); do grep etcd-v3.5.21 /proc/$p/mounts; done");
        assert_eq!(mounts.lines().filter(|mount| mount.contains(" overlay ro,")).count(), 2, "{mounts}");
    }
    let status = kubectl(&lab, "kops-etcd-manager status -o json").run().exits(0).json();
    for member in status["clusters"].each().flat_map(|cluster| cluster["members"].each()) {
        assert_eq!(
            json!([member["layout"], member["nodeLayout"]]),
            json!(["image-volumes", "image-volumes"])
        );
    }
}

pub fn containerd_1_7_is_refused_and_could_not_have_run_etcd() {
    let edit = |config: &mut Value| config["containerdConfig"]["version"] = json!("1.7.24");
    assert_refused_rightly(edit, "containerd", "1.7.24", "failed to generate spec");
}

pub fn a_closed_gate_is_refused_and_could_not_have_run_etcd() {
    let edit = |config: &mut Value| config["KubeletConfig"]["featureGates"] = json!({});
    assert_refused_rightly(edit, "ImageVolume gate", "off by default", "no volume plugin matched");
}

/// Boots the control-plane node from an edited configuration. `migrate` must refuse it for this `need`
/// alone, and the manifest that it would have written must really fail there, with `kubelet_error`.
fn assert_refused_rightly(edit: fn(&mut Value), need: &str, found: &str, kubelet_error: &str) {
    let lab = real_lab().workers("nodes", 1).start();
    lab.store().edit(&Store::node_config_path(CONTROL_PLANE), edit);
    lab.store().sync_user_data(CONTROL_PLANE);
    kubectl(
        &lab,
        &format!("kops-rolling-update --yes --force --min-ready 1s --instance-group {CONTROL_PLANE}"),
    )
    .run()
    .exits(0);
    let node = &lab.instances(CONTROL_PLANE)[0];

    let writes = || lab.aws().with(|world| world.writes().len()) + lab.front().writes().len();
    let before = writes();
    kubectl(&lab, "kops-etcd-manager migrate --yes --allow-downtime").run().exits(1).prints(found);
    assert_eq!(writes(), before);
    let plan = kubectl(&lab, "kops-etcd-manager migrate --allow-downtime -o json").run().json();
    let unmet: Vec<_> = plan["groups"][0]["checks"].each().filter(|check| check["status"] != "met").collect();
    assert!(unmet.iter().all(|check| check["need"] == need), "{unmet:#?}");
    assert!(
        unmet.iter().any(|it| it["of"].text().contains(node) && it["found"].text().contains(found)),
        "{unmet:#?}"
    );

    let file = lab.home().join("manifest.yaml");
    fs::write(&file, lab.store().read(&Store::manifest_path("main", CONTROL_PLANE)).unwrap()).unwrap();
    let migrated =
        kubectl(&lab, &format!("kops-etcd-manager migrate -f {}", file.display())).run().exits(0).stdout;
    fs::write(lab.real_nodes().logs(node).join("migrated.yaml"), migrated).unwrap();
    lab.real_nodes().run(node, "cp /var/log/migrated.yaml /etc/kubernetes/manifests/etcd-main.yaml");
    lab.wait_until("the kubelet fails to start it", Lab::TIMEOUT, || {
        let log = lab.real_nodes().run(node, "journalctl --unit kubelet --output cat");
        log.lines().any(|line| line.contains("etcd-manager-main") && line.contains(kubelet_error))
    });
    lab.wait_until("the old etcd has stopped", Lab::TIMEOUT, || !lab.fleet().serves(node));
}
