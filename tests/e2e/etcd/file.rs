//! `migrate -f`, with no cluster.

use std::{fs, process::Command};

use kops_lab::Store;
use tempfile::TempDir;

use crate::plugin::{Ended, Launch, folder};

fn original() -> String {
    Store::etcd_manifest("s3://bucket/c", "main", "a")
}

fn rewrite(text: &str, args: &str, env: &[(&str, &str)]) -> Ended {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("m.yaml"), text).unwrap();
    let mut command = Command::new(folder().join("kubectl-kops_etcd_manager"));
    command.env_clear().env("HOME", home.path()).env("AWS_EC2_METADATA_DISABLED", "true");
    command.envs(env.iter().copied()).current_dir(home.path());
    command.args(["migrate", "-f", "m.yaml"]).args(args.split_whitespace());
    command.run()
}

fn migrated() -> String {
    rewrite(&original(), "", &[]).exits(0).prints("  - image:\n      pullPolicy: IfNotPresent\n").stdout
}

#[test]
fn the_reverse_takes_its_utils_image_from_a_flag_the_base_url_or_the_store() {
    let migrated = migrated();
    let assert_uses = |image: &str, args: &str, env: &[(&str, &str)]| {
        let back = rewrite(&migrated, &format!("--to init-containers {args}"), env).exits(0);
        assert_eq!(back.stdout, original().replace("registry.k8s.io/kops/kops-utils-cp:1.34.1", image));
    };
    let built = [("KOPS_BASE_URL", "https://builds.example/kops/1.36.2+abc/")];
    assert_uses("own.example/cp:1", "--utils-image own.example/cp:1", &built);
    assert_uses("registry.k8s.io/kops/kops-utils-cp:1.35.0", "--kops 1.35.0", &built);
    assert_uses("registry.k8s.io/kops/kops-utils-cp:1.36.2-abc", "", &built);

    let store = TempDir::new().unwrap();
    let cluster = store.path().join("c.example");
    fs::create_dir_all(cluster.join("instancegroup")).unwrap();
    for (path, kind, spec) in [
        ("config", "Cluster", "{assets: {containerRegistry: own.example}}"),
        ("instancegroup/a", "InstanceGroup", "{role: Node}"),
    ] {
        let text = format!("apiVersion: kops.k8s.io/v1alpha2\nkind: {kind}\nspec: {spec}\n");
        fs::write(cluster.join(path), text).unwrap();
    }
    fs::write(cluster.join("kops-version.txt"), "1.34.3").unwrap();
    let args = format!("--state file://{} --name c.example", store.path().display());
    assert_uses("own.example/kops-kops-utils-cp:1.34.3", &args, &[]);
    assert_uses("own.example/kops-kops-utils-cp:1.36.2-abc", &args, &built);
}

#[test]
fn a_file_that_cannot_be_rewritten_prints_nothing_and_says_why() {
    for (text, args, code, cause) in [
        (original().replace("20250917", "20241012"), "", 1, "too old"),
        (original().replace("--symlink", "--hardlink"), "", 1, "init-etcd-symlinks-3-5-23"),
        ("a: [".into(), "", 2, "could not read m.yaml"),
        (migrated(), "--to init-containers", 2, "pass --utils-image or --kops"),
        (migrated(), "--to init-containers --kops 1.37.0", 2, "publishes no kops-utils-cp"),
    ] {
        assert_eq!(rewrite(&text, args, &[]).exits(code).says(cause).stdout, "");
    }
}
