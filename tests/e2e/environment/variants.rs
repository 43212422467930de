//! The forms that editors, shells and other tools give to the files that we read.

use std::{env, fs};

use kops_lab::{Lab, Store};
use serde_json::{Value, json};

use crate::{
    access::{
        Environment,
        account::{Account, BUCKET, CLUSTER, REGION},
    },
    labs::small_frozen_lab,
    plugin::{Ended, Launch, kubectl},
};

/// Each form of the YAML `clean` gives the same output, and the one with tabs is refused by its `name`.
/// A file that is edited in place may also be refused for being JSON.
#[track_caller]
fn assert_accepts_every_form(name: &str, clean: &str, run: impl Fn(&[u8]) -> Ended) {
    let expected = run(clean.as_bytes()).exits(0).stdout;
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let as_json = serde_json::to_string_pretty(&serde_yaml::from_str::<Value>(clean).unwrap()).unwrap();
    let forms: [(_, Vec<u8>); 8] = [
        ("CRLF", clean.replace('\n', "\r\n").into()),
        ("UTF-16", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("a byte order mark", windows.into()),
        ("no last newline", clean.trim_end().into()),
        ("comments", format!("# Größe\n\n{}# end\n", clean.replace(":\n", ":  # note\n")).into()),
        ("separators", format!("---\n{clean}---\n").into()),
        ("JSON with tabs", as_json.replace("  ", "\t").into()),
        ("JSON", as_json.into()),
    ];
    let results = forms.map(|(form, bytes)| (form, run(&bytes)));
    let is_right = |form: &str, run: &Ended| match run.code {
        Some(1) => form.starts_with("JSON") && run.stderr.contains("cannot be edited in place"),
        code => code == Some(0) && run.stdout == expected,
    };
    let wrong = Vec::from_iter(results.iter().filter(|(form, run)| !is_right(form, run)));
    assert!(wrong.is_empty(), "{wrong:#?}");
    run(format!("{clean}extra:\n\tkey: value\n").as_bytes()).exits(2).says(name).says("line");
}

#[test]
fn a_spec_may_be_in_any_form() {
    let account = Account::new();
    let path = account.write(&format!("store/{CLUSTER}/config"), "");
    let group =
        "apiVersion: kops.k8s.io/v1alpha2\nkind: InstanceGroup\nmetadata: {name: nodes}\nspec: {role: Node}";
    account.write(&format!("store/{CLUSTER}/instancegroup/nodes"), group);
    let clean = format!(
        "apiVersion: kops.k8s.io/v1alpha2\nkind: Cluster\nmetadata:\n  name: {CLUSTER}\nspec:\n  \
         cloudProvider: aws\n  subnets:\n  - name: a\n    zone: {REGION}a\n"
    );
    assert_accepts_every_form("config", &clean, |bytes| {
        fs::write(&path, bytes).unwrap();
        account.preview("").with("KOPS_STATE_STORE", path.ancestors().nth(2).unwrap()).run()
    });
}

#[test]
fn a_settings_file_may_be_in_any_form() {
    let account = Account::new();
    let path = account.write(".kops.yaml", "");
    assert_accepts_every_form(".kops.yaml", &format!("kops_state_store: s3://{BUCKET}\n"), |bytes| {
        fs::write(&path, bytes).unwrap();
        account.preview("").without("KOPS_STATE_STORE").run()
    });
}

/// The result keeps the form of the input, so it is compared as data.
#[test]
fn a_manifest_may_be_in_any_form() {
    let account = Account::new();
    let path = account.write("manifest.yaml", "");
    assert_accepts_every_form(
        "manifest.yaml",
        &Store::etcd_manifest("s3://bucket/c", "main", "a"),
        |bytes| {
            fs::write(&path, bytes).unwrap();
            let run = account.kubectl(&format!("kops-etcd-manager migrate -f {}", path.display())).run();
            Ended {
                stdout: kops_model::yaml::parse::<Value>(run.stdout.as_bytes()).unwrap().to_string(),
                ..run
            }
        },
    );
}

#[test]
fn a_kubeconfig_may_be_in_any_form_and_in_several_files() {
    let lab = &small_frozen_lab();
    let clean = fs::read_to_string(lab.kubeconfig()).unwrap();
    let validate = |paths| kubectl(lab, "kops-validate --use-kubeconfig").with("KUBECONFIG", paths).run();
    let write = |name: &str, bytes: &[u8]| {
        fs::write(lab.home().join(name), bytes).unwrap();
        lab.home().join(name)
    };
    assert_accepts_every_form("variant", &clean, |bytes| validate(write("variant", bytes).into_os_string()));

    let whole: Value = serde_yaml::from_str(&clean).unwrap();
    let part = |key: &str| write(key, json!({key: whole[key]}).to_string().as_bytes());
    let overridden = json!({"users": [{"name": Lab::CLUSTER, "user": {"token": "revoked"}}]}).to_string();
    let mut paths = vec![lab.home().join("absent"), "".into(), write("empty", b"")];
    paths.extend(["current-context", "contexts", "clusters", "users"].map(part));
    paths.push(write("overridden", overridden.as_bytes()));
    validate(env::join_paths(paths).unwrap()).exits(0);
}
