//! Stores and clouds other than AWS' own.

use serde_json::json;

use crate::{
    access::{
        Environment,
        account::{Account, BUCKET, REGION},
    },
    labs::small_frozen_lab,
    plugin::{Launch, kubectl},
};

#[test]
fn each_s3_compatible_scheme_is_read_at_s3_endpoint() {
    let account = Account::new();
    let expected = account.preview("").run().exits(0).json();
    for scheme in ["do", "hos", "scw", "linode"] {
        let preview = || account.preview(&format!("--state {scheme}://{BUCKET}"));
        preview().run().exits(2).says(&format!("{scheme}:// needs S3_ENDPOINT"));
        let command = preview().with("S3_ENDPOINT", account.aws.url()).with("S3_REGION", REGION);
        let run = command.with("S3_ACCESS_KEY_ID", "LOCAL").with("S3_SECRET_ACCESS_KEY", "dummy").run();
        assert_eq!(run.exits(0).json(), expected);
    }
}

#[test]
fn each_command_names_another_cloud_and_what_still_works() {
    let lab = &small_frozen_lab();
    lab.store().edit("config", |cluster| cluster["spec"]["cloudProvider"] = json!("gce"));
    // The lab's groups have subnets, and not the zones that GCE needs.
    let upgrade = "kops-validate upgrade --kops 1.35 --ignore gce-group-zones";
    kubectl(lab, upgrade).run().exits(0).prints("kops reconcile cluster lab.example.test --yes");
    kubectl(lab, &format!("{upgrade} --state gs://state")).run().exits(2).says("gs:// stores").says("`-f`");
    for (store, named) in [("gs://state".into(), "gs:// stores"), (lab.store().url(), "runs on gce")] {
        let run = |args: &str| kubectl(lab, args).with("KOPS_STATE_STORE", &store).run();
        for (args, alternative) in [
            ("kops-validate", "--no-cloud"),
            ("kops-rolling-update", "`kops rolling-update cluster`"),
            ("kops-etcd-manager status", "`migrate -f`"),
        ] {
            run(args).exits(2).says(named).says(alternative);
        }
        run("kops-toolbox dump").says(named).says("`--dir DIR --k8s-resources`");
        run("kops-validate --no-cloud").exits(0);
    }
    let (folder, config) = (lab.home().join("dump"), lab.no_ssh());
    let (dir, config) = (folder.display(), config.display());
    kubectl(lab, &format!("kops-toolbox dump --k8s-resources --dir {dir} --ssh-config {config}"))
        .run()
        .exits(0)
        .says("runs on gce");
    assert!(folder.join("cluster-info").is_dir());
}
