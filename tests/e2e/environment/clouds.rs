//! S3-compatible stores, and the clouds that are not supported.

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
    let run = |args: &str, store: &str| kubectl(lab, args).with("KOPS_STATE_STORE", store).run();
    let names_what_works = |store: &str, named: &str| {
        for (args, alternative) in [
            ("kops-validate", "--no-cloud"),
            ("kops-rolling-update", "`kops rolling-update cluster`"),
            ("kops-etcd-manager status", "`migrate -f`"),
        ] {
            run(args, store).exits(2).says(named).says(alternative);
        }
        run("kops-toolbox dump", store).says(named).says("`--dir DIR --k8s-resources`");
        run("kops-validate --no-cloud", store).exits(0);
    };
    names_what_works("azureblob://state", "azureblob:// stores");
    for cloud in ["azure", "scaleway", "digitalocean"] {
        lab.store().edit("config", |cluster| cluster["spec"]["cloudProvider"] = json!(cloud));
        names_what_works(&lab.store().url(), &format!("runs on {cloud}"));
    }
    // The lab's subnets have no region.
    let upgrade = "kops-validate upgrade --kops 1.35 --ignore subnet-region";
    kubectl(lab, upgrade).run().exits(0).prints("kops reconcile cluster lab.example.test --yes");
    run(upgrade, "azureblob://state").exits(2).says("azureblob:// stores").says("`-f`");
    let (folder, config) = (lab.home().join("dump"), lab.no_ssh());
    let (dir, config) = (folder.display(), config.display());
    kubectl(lab, &format!("kops-toolbox dump --k8s-resources --dir {dir} --ssh-config {config}"))
        .run()
        .exits(0)
        .says("runs on digitalocean");
    assert!(folder.join("cluster-info").is_dir());
}
