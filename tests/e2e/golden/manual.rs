//! The example that opens each plugin's page in the manual.

use std::{env, fs, path::Path};

use kops_lab::{Lab, Sshd};
use regex::Regex;

use crate::plugin::{Launch, kubectl};

/// Leaves out what differs between any two runs: times, sizes, etcd's lag, and the padding that follows them.
fn comparable(example: &str) -> String {
    let varying =
        Regex::new(r"(\d[\dhms.]* ?(s|m|ms|ago|[KM]iB)\b)+|(leader\s+\d+)|\d\d:\d\d:\d\d|\d{4}-\d\d-\d\d")
            .unwrap();
    Vec::from_iter(varying.replace_all(example, "#").split_whitespace()).join(" ")
}

/// Compares the first `console` block of `page` with what `kubectl ARGS` has printed.
#[track_caller]
fn assert_shows(page: &str, args: &str, output: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let (text, actual) = (fs::read_to_string(&path).unwrap(), format!("$ kubectl {args}\n{output}"));
    let (before, rest) = text.split_once("```console\n").unwrap();
    let (shown, after) = rest.split_once("```").unwrap();
    if comparable(shown) != comparable(&actual) {
        assert!(env::var_os("UPDATE_GOLDEN").is_some(), "{page} should show:\n{actual}");
        fs::write(path, format!("{before}```console\n{actual}```{after}")).unwrap();
    }
}

#[test]
fn each_plugin_s_page_opens_with_real_output() {
    let lab = &Lab::builder().workers("nodes", 2).etcd_manifests().tidy().start();
    let show = |page, args| assert_shows(page, args, &kubectl(lab, args).run().exits(0).stdout);
    show("validate.md", "kops-validate");
    show("etcd-manager.md", "kops-etcd-manager status");

    let (sshd, args) = (Sshd::start(), "kops-toolbox dump --archive dump.tar.gz");
    let mut dump = kubectl(lab, args);
    dump.current_dir(lab.home())
        .arg("--ssh-config")
        .arg(sshd.client_config(&[]))
        .arg("--private-key")
        .arg(sshd.key());
    assert_shows("dump.md", &format!("{args} > listing.yaml"), &dump.run().exits(0).stderr);

    lab.outdate("nodes");
    show("rolling-update.md", "kops-rolling-update");
}
