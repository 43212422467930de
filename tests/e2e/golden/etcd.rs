//! `kops-etcd-manager`.

use kops_lab::{ApiState, Lab, Store};
use serde_json::json;

use super::transcript::Transcript;
use crate::{
    access::account::Account,
    etcd::{etcd, migrate, remove},
    plugin::Launch,
    roll::support::CONTROL_PLANE,
};

const FORMATS: [&str; 3] = ["table", "json", "yaml"];

#[test]
fn the_rewrite_of_a_manifest_file_prints_its_golden_output() {
    let account = Account::new();
    let rewrite = |text: &str, args: &str| {
        let file = account.write("main.yaml", text);
        let mut command = account.kubectl(&format!("kops-etcd-manager migrate -f main.yaml {args}"));
        command.current_dir(file.parent().unwrap());
        command
    };
    let original = Store::etcd_manifest("s3://bucket/c", "main", "a");
    let mut transcript = Transcript::new();

    let migrated = transcript.run(rewrite(&original, "")).stdout;
    transcript.run(rewrite(&migrated, "--to init-containers --kops 1.35.0"));
    transcript.run(rewrite(&migrated, "--to init-containers --kops 1.37.0"));
    transcript.run(rewrite(&original.replace("20250917", "20241012"), ""));
    transcript.assert_matches("etcd-file");
}

#[test]
fn etcd_status_backups_and_previews_print_their_golden_output() {
    let lab = &Lab::builder().workers("nodes", 1).etcd_manifests().start();
    let (store, group) = (lab.store(), CONTROL_PLANE[0]);
    let mut transcript = Transcript::new();

    transcript.mask(r"(<TIME>-000001\t)\d\w+\t", "$1<AGE>\t");

    transcript.heading("A healthy cluster");
    for args in ["status", "backups", "migrate --allow-downtime", "migrate --rollback"] {
        transcript.run_formats(&FORMATS, || etcd(lab, args));
    }

    transcript.heading("Needs that are not met");
    let original = lab.aws().with(|world| world.buckets.clone());
    store.edit(&Store::node_config_path(group), |config| {
        config["containerdConfig"]["version"] = json!("1.7.28");
        config["KubeletConfig"]["featureGates"] = json!({});
    });
    remove(lab, "backups/etcd/events/2");
    let restore = json!({"restoreBackup": {"backup": "2024-12-15T00:00:00Z-000001"}});
    store.write("backups/etcd/main/control/2024-12-17T19:33:20Z-000000/_command.json", &restore.to_string());
    for args in ["status", "migrate"] {
        transcript.run_formats(&FORMATS[..2], || etcd(lab, args));
    }
    transcript.run(migrate(lab, ""));

    transcript.heading("Launch templates and ACLs may not be read");
    lab.aws().with(|world| {
        world.buckets = original;
        world.faults.denied =
            ["ec2:DescribeLaunchTemplateVersions", "s3:GetObjectAcl"].map(String::from).into();
    });
    transcript.run(etcd(lab, "migrate --allow-downtime"));
    lab.aws().with(|world| world.faults.denied.clear());

    transcript.heading("The API is down");
    lab.front().set_api(ApiState::Refuse);
    transcript.run_formats(&FORMATS[..2], || etcd(lab, "status"));
    transcript.run(etcd(lab, "migrate"));
    lab.front().set_api(ApiState::Up);

    transcript.heading("After a migration");
    migrate(lab, "--allow-downtime --timeout 2m").run().exits(0);
    for args in ["status", "migrate --allow-downtime"] {
        transcript.run(etcd(lab, args));
    }
    transcript.run_formats(&FORMATS, || etcd(lab, "migrate --rollback"));
    transcript.run(etcd(lab, "migrate --rollback --yes"));
    transcript.assert_matches("etcd");
}
