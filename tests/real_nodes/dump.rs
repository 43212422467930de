//! A dump of real nodes.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use kops_lab::{Lab, Object};
use serde_json::Value;

use crate::{
    app::{deploy_script, real_lab},
    plugin::{Launch, kubectl},
};

const MARKER: &str = "marker-7c1f9a3e";

fn read_all(dir: &Path) -> BTreeMap<PathBuf, String> {
    let read = |path: PathBuf| match path.is_dir() {
        true => read_all(&path),
        false => BTreeMap::from([(path.clone(), fs::read_to_string(path).unwrap())]),
    };
    fs::read_dir(dir).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

/// Makes a dump, checks that the marker is nowhere in it, and returns a way to read its files.
fn dump(lab: &Lab, name: &str, flags: &str) -> impl Fn(&str) -> String + use<> {
    let dir = lab.home().join(name);
    kubectl(lab, &format!("kops-toolbox dump --dir {} {flags}", dir.display())).run().exits(0);
    let files = read_all(&dir);
    for (path, text) in &files {
        assert!(!text.contains(MARKER), "{} has the marker", path.display());
    }
    let index: Value = serde_json::from_str(&files[&dir.join("index.json")]).unwrap();
    let problems: Vec<_> =
        index["items"].each().filter(|it| it["status"] != "ok").map(Value::to_string).collect();
    move |path| {
        files.get(&dir.join(path)).unwrap_or_else(|| panic!("no {path}:\n{}", problems.join("\n"))).clone()
    }
}

#[track_caller]
fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}

pub fn the_dump_has_real_logs_and_redacts_them() {
    let lab = real_lab().workers("nodes", 1).start();
    let node = &lab.instances("nodes")[0];
    // The pod reads the marker from its node, so that only its log has it. Its first container fails.
    let line = format!("connecting with password={MARKER}");
    lab.real_nodes().run(
        node,
        &format!("echo '{line}' | tee /var/log/line /var/log/cloud-init-output.log | systemd-cat"),
    );
    let script = "cat /var/log/line; mkdir /var/log/ran || exec sleep 9999; echo first run; exit 1";
    deploy_script(&lab, "talker", 1, script, |_| {});
    lab.wait_until("it runs for the second time", Lab::TIMEOUT, || {
        let pod = &lab.pods("talker")[0];
        pod.is_ready() && pod["status"]["containerStatuses"][0]["restartCount"] == 1
    });
    let pod = format!("cluster-info/default/{}", lab.pods("talker")[0].name());

    let key = lab.real_nodes().ssh_key();
    let config = lab.home().join("ssh-config");
    fs::write(&config, "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nIdentityAgent none\n")
        .unwrap();
    let flags = format!("--k8s-resources --private-key {} --ssh-config {}", key.display(), config.display());
    let read = dump(&lab, "over-ssh", &flags);
    let redacted = "connecting with password=";
    assert_has(&read(&format!("{pod}/talker.log")), redacted);
    assert_has(&read(&format!("{pod}/talker.previous.log")), "first run");
    for (file, wanted) in [
        ("cloud-init-output.log", redacted),
        ("journal.log", redacted),
        ("kubelet.log", "Successfully registered node"),
        ("containerd.log", "RunPodSandbox"),
        ("kube-proxy.log", "nftables"),
        ("nftables-ruleset.log", "table ip kube-proxy"),
        ("ip-routes.log", "default via"),
        ("kubelet.conf", "KubeletConfiguration"),
    ] {
        assert_has(&read(&format!("{node}/{file}")), wanted);
    }
    let index: Value = serde_json::from_str(&read("index.json")).unwrap();
    let failed: Vec<_> = index["items"].each().filter(|item| item["status"] == "failed").collect();
    assert!(failed.is_empty(), "{failed:#?}");

    // On Debian only root has `sysctl` on its PATH.
    lab.real_nodes().run(node, "echo >/etc/sudoers");
    assert_has(&dump(&lab, "without-sudo", &flags)(&format!("{node}/sysctls")), "net.ipv4.ip_forward = 1");

    let read = dump(&lab, "through-the-api", &format!("--ssh-config {}", lab.no_ssh().display()));
    assert_has(&read(&format!("{node}/cloud-init-output.log")), redacted);
    assert_has(&read(&format!("{node}/kube-proxy.log")), "nftables");
    assert_has(&read(&format!("{node}/configz.json")), "kubeletconfig");
}
