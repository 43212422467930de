//! Nodes, over a real SSH server and without one. Every address is on loopback.

use std::{
    collections::BTreeMap,
    fs,
    net::TcpListener,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use kops_lab::{ApiState, Lab, Sshd};
use serde_json::{Value, json};

use super::files_in;
use crate::{
    access::account::{Account, CLUSTER},
    labs::small_frozen_lab,
    plugin::{self, Launch},
};

const MARKER: &str = "hunter2marker";

/// An SSH server that stands in for the nodes, and the folder that their dump goes to.
struct NodeDump {
    sshd: Sshd,
    dir: PathBuf,
}

impl NodeDump {
    fn new() -> Self {
        let sshd = Sshd::start();
        sshd.put("/etc/hosts", "127.0.0.1 localhost\n");
        sshd.put("/tools/journalctl", "from the journal\n");
        sshd.put("/tools/systemctl", "kubelet.service loaded active running\n");
        Self { dir: sshd.path("/out/bundle"), sshd }
    }

    /// Starts a fresh dump's command line. Hosts in `ports` lead to other servers of the test.
    fn args(&self, ports: &[(&str, u16)], more: &str) -> String {
        _ = fs::remove_dir_all(&self.dir);
        let (dir, config, key) = (&self.dir, self.sshd.client_config(ports), self.sshd.key());
        let [dir, config, key] = [dir, &config, &key].map(|path| path.display().to_string());
        format!("kops-toolbox dump --dir {dir} --ssh-config {config} --private-key {key} {more}")
    }

    #[track_caller]
    fn read(&self, node: &str, file: &str) -> String {
        let text = fs::read_to_string(self.dir.join(node).join(file));
        text.unwrap_or_else(|error| {
            panic!("{node}/{file}: {error}\n{:#?}\n{}", self.index(), self.sshd.log())
        })
    }

    /// Each item's status and error, by path.
    fn index(&self) -> BTreeMap<String, String> {
        let index: Value = serde_json::from_slice(&fs::read(self.dir.join("index.json")).unwrap()).unwrap();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let entry = |item: &Value| (text(&item["path"]), text(&item["status"]) + " " + &text(&item["error"]));
        index["items"].as_array().unwrap().iter().map(entry).collect()
    }

    #[track_caller]
    fn assert_recorded(&self, node: &str, file: &str, status: &str, cause: &str) {
        let (index, path) = (self.index(), format!("{node}/{file}"));
        let outcome = index.get(path.trim_end_matches('/'));
        assert!(
            outcome.is_some_and(|it| it.starts_with(status) && it.contains(cause)),
            "{path} in {index:#?}"
        );
    }

    fn gzip(&self, path: &str) {
        assert!(Command::new("gzip").arg(self.sshd.path(path)).status().unwrap().success());
    }
}

/// An account with this many instances, and their addresses.
fn account(size: usize) -> (Account, Vec<String>) {
    let account = Account::new();
    account.add_group("more", size - 2);
    let addresses =
        account.aws.with(|world| world.instances.values().map(|it| it.private_ip.to_string()).collect());
    (account, addresses)
}

#[test]
fn a_node_gives_kops_files_with_errors_apart_and_the_journal_last() {
    let (dump, (account, nodes)) = (NodeDump::new(), account(2));
    let copied = [
        ("/var/log/kern.log", "var_log_kern.log"),
        ("/var/log/etcd.log.1", "etcd.log.1"),
        ("/var/log/aws-routed-eni/ipamd.log", "aws-routed-eni_ipamd.log"),
        ("/var/log/pods/kube-system_dns-controller-a_b/main/0.log", "dns-controller.log"),
        ("/etc/containerd/certs.d/hosts.toml", "containerd/certs.d/hosts.toml"),
        ("/var/lib/kubelet/kubelet.conf", "kubelet.conf"),
        ("/tools/iptables", "iptables-nat.log"),
    ];
    copied.iter().for_each(|(path, _)| dump.sshd.put(path, path));
    dump.sshd.put("/var/log/auth.log", "not wanted");
    dump.sshd.put("/tools/ip.error", "netlink is closed\n");
    dump.sshd.put("/tools/ss", "Total: 3\n");
    dump.sshd.put("/tools/ss.error", "half way\n");
    account
        .kubectl(&dump.args(&[], "--cloud-resources=false --since 1h"))
        .run()
        .exits(0)
        .says("Visited 2 of 2");

    for node in &nodes {
        copied.iter().for_each(|(path, file)| assert_eq!(dump.read(node, file), *path));
        for extract in ["kern.log", "kubelet.log", "journal.log"] {
            assert_eq!(dump.read(node, extract), "from the journal\n");
            dump.assert_recorded(node, extract, "ok", "");
        }
        assert_eq!(dump.read(node, "netstat.log"), "Total: 3\n");
        dump.assert_recorded(node, "netstat.log", "failed", "half way");
        dump.assert_recorded(node, "ip-link.log", "failed", "netlink is closed");
        dump.assert_recorded(node, "nftables-ruleset.log", "skipped", "lacks");
        for absent in ["auth.log", "docker.log", "ip-link.log", "nftables-ruleset.log"] {
            assert!(!dump.dir.join(node).join(absent).exists(), "{absent}");
        }
    }
    let calls = fs::read_to_string(dump.sshd.path("/calls")).unwrap();
    assert!(calls.ends_with("--since=-3600s --output=short-precise\n"), "{calls}");
    assert_eq!(dump.sshd.log().matches("Accepted publickey").count(), 2);
}

#[test]
fn many_nodes_share_one_login_to_the_bastion() {
    let (dump, (account, nodes)) = (NodeDump::new(), account(14));
    let (found, named) = (dump.sshd.bastion(), dump.sshd.bastion());
    account.aws.with(|world| {
        let arn = world.add_api_balancer(CLUSTER, "127.0.0.2");
        world.api_balancers.get_mut(&arn).unwrap().tags.insert("Name".into(), format!("bastion.{CLUSTER}"));
    });
    let flag = format!("--bastion [::1]:{} --max-nodes 2", named.port());
    for (bastion, args, count) in [(&found, "", 14), (&named, &flag, 2)] {
        account.kubectl(&dump.args(&[("127.0.0.2", found.port())], args)).run().exits(0);
        assert_eq!(
            nodes.iter().filter(|node| dump.dir.join(node).join("journal.log").exists()).count(),
            count,
            "{:#?}",
            dump.index()
        );
        let log = bastion.log();
        assert_eq!(log.matches("Accepted publickey").count(), 1, "{log}");
        assert_eq!(log.matches("server_request_direct_tcpip").count(), count, "{log}");
    }
}

#[test]
fn a_silent_node_costs_only_itself() {
    let (dump, (account, nodes)) = (NodeDump::new(), account(5));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let ports = [(&*nodes[0], silent.local_addr().unwrap().port())];
    account.kubectl(&dump.args(&ports, "--node-dump-timeout 30s --strict")).run().exits(1).says("partial");
    dump.assert_recorded(&nodes[0], "ssh", "failed", "no answer within 15s");
    assert!(dump.read(&nodes[0], "console.log").contains("Booting Linux"));
    nodes[1..].iter().for_each(|node| dump.assert_recorded(node, "journal.log", "ok", ""));
}

#[test]
fn an_interrupted_dump_keeps_the_small_files_and_records_what_it_missed() {
    let (dump, (account, mut nodes)) = (NodeDump::new(), account(2));
    nodes.sort();
    dump.sshd.put("/journal-delay", "45");
    let running = account.kubectl(&dump.args(&[], "--parallel 1")).start();
    let began = Instant::now();
    while !fs::read(dump.dir.join(&nodes[0]).join("etchosts")).is_ok_and(|text| !text.is_empty()) {
        assert!(began.elapsed() < Lab::TIMEOUT, "{}", running.so_far("stderr"));
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -INT {}", running.child.id())])
            .status()
            .unwrap()
            .success()
    );
    assert_ne!(running.wait().says("it was stopped").code, Some(0));
    dump.assert_recorded(&nodes[0], "etchosts", "ok", "");
    dump.assert_recorded(&nodes[0], "", "failed", "stopped");
    dump.assert_recorded(&nodes[1], "", "failed", "before this node's turn");
}

#[test]
fn a_node_that_runs_out_of_time_keeps_its_small_files_and_is_recorded() {
    let (dump, (account, mut nodes)) = (NodeDump::new(), account(2));
    nodes.sort();
    dump.sshd.put("/journal-delay", "45");
    account.kubectl(&dump.args(&[], "--max-nodes 1 --node-dump-timeout 15s")).run().exits(0).says("partial");
    dump.assert_recorded(&nodes[0], "etchosts", "ok", "");
    dump.assert_recorded(&nodes[0], "", "truncated", "--node-dump-timeout 15s");
}

/// Dumps one node, and returns its name. No file may hold the marker.
fn dump_one_node(dump: &NodeDump) -> String {
    let (account, nodes) = account(2);
    account.kubectl(&dump.args(&[], "--max-nodes 1 --max-file-size 200k")).run().exits(0);
    for file in files_in(dump.dir.parent().unwrap()) {
        assert!(!fs::read_to_string(&file).unwrap().contains(MARKER), "{}", file.display());
    }
    nodes.into_iter().min().unwrap()
}

#[test]
fn no_secret_from_a_node_is_saved() {
    let dump = NodeDump::new();
    let (sshd, secret) = (&dump.sshd, format!("login password={MARKER}\n"));
    // In a file of nothing but secrets, nearly every read ends in the middle of one.
    sshd.put("/var/log/etcd.log", secret.repeat(5000));
    sshd.put("/tools/journalctl", &secret);
    sshd.put("/tools/ip.error", &secret);
    sshd.put("/etc/containerd/config.toml", format!("  auth = \"{MARKER}\"\n"));
    for rotated in ["/var/log/etcd.log.1", "/var/log/etcd.log.2"] {
        sshd.put(rotated, &secret);
        dump.gzip(rotated);
    }
    fs::rename(sshd.path("/var/log/etcd.log.2.gz"), sshd.path("/var/log/etcd.log.2")).unwrap();
    sshd.put("/var/log/etcd.log.3.xz", &secret);

    let node = &dump_one_node(&dump);

    assert_eq!(dump.read(node, "etcd.log"), "login password=REDACTED\n".repeat(5000));
    assert_eq!(dump.read(node, "etcd.log.1"), "login password=REDACTED\n");
    for file in ["etcd.log.2", "etcd.log.3.xz"] {
        dump.assert_recorded(node, file, "skipped", "compressed");
    }
}

#[test]
fn a_large_log_keeps_its_end_without_the_rest_of_a_key_that_was_cut() {
    let dump = NodeDump::new();
    let key = format!("{}\n", MARKER.repeat(5)).repeat(20);
    let after: String = (0..19_950).map(|line| format!("line{line:05}\n")).collect();
    let large = format!("-----BEGIN PRIVATE KEY-----\n{key}-----END PRIVATE KEY-----\n{after}");
    dump.sshd.put("/var/log/kube-apiserver.log", &large);
    dump.sshd.put("/var/log/kube-proxy.log", format!("{after}{after}x"));
    dump.sshd.put("/var/log/kube-proxy.log.1", &large);
    dump.gzip("/var/log/kube-proxy.log.1");

    let node = &dump_one_node(&dump);

    for file in ["kube-apiserver.log", "kube-proxy.log.1"] {
        assert!(dump.read(node, file) == after, "{file}");
        dump.assert_recorded(node, file, "truncated", "only its end");
    }
    let cut = dump.read(node, "kube-proxy.log");
    assert!(cut.starts_with("line19901\n") && cut.ends_with("line19949\nx"), "{}", &cut[..20]);
}

#[test]
fn an_odd_file_name_runs_no_command_and_stays_in_the_node_s_folder() {
    let dump = NodeDump::new();
    for name in [";echo >made", " $(echo >made) *", "/..\\../x", "\n1 ..", "\x1b'\""] {
        dump.sshd.put(&format!("/var/log/glbc.log{name}"), "odd\n");
    }

    let node = &dump_one_node(&dump);

    let files = files_in(dump.dir.parent().unwrap());
    let odd: Vec<_> = files.iter().filter(|file| fs::read(file).unwrap() == b"odd\n").collect();
    assert!(odd.len() == 4 && odd.iter().all(|file| file.parent() == Some(&dump.dir.join(node))), "{odd:?}");
    assert!(!dump.sshd.path("/made").exists());
}

#[test]
fn unusable_ssh_flags_are_refused_by_name() {
    let (dump, (account, _)) = (NodeDump::new(), account(2));
    for (args, cause) in [("--ssh-user=a;b", "--ssh-user"), ("--bastion=a:b", "--bastion")] {
        account.kubectl(&dump.args(&[], args)).run().exits(2).says(cause);
    }
    let args = dump.args(&[], "--max-nodes 0");
    let at_home = args.replace(dump.sshd.key().to_str().unwrap(), "~/key");
    account.kubectl(&at_home).run().exits(2).says("could not read --private-key ~/key");
    account.write("key", "");
    account.kubectl(&at_home).run().exits(0).says("leaves out 2 node(s)");
    fs::remove_file(dump.sshd.client_config(&[])).unwrap();
    account.kubectl(&args).run().exits(2).says("could not read --ssh-config");
}

fn address(lab: &Lab, id: &str) -> String {
    lab.aws().with(|world| world.instance(id).private_ip.to_string())
}

#[test]
fn the_control_plane_is_visited_first_and_then_the_nodes_in_trouble() {
    let lab = Lab::builder().workers("nodes", 4).never_joined("nodes").frozen(1).start();
    let dump = NodeDump::new();
    let (control, workers) = (&lab.instances("control-plane-us-east-1a")[0], lab.instances("nodes"));
    // This Node is named after a DNS name, so only its providerID leads to its instance.
    let mut unready = lab.node(&workers[3]).unwrap();
    lab.delete(&format!("/api/v1/nodes/{}", workers[3]));
    unready["metadata"] = json!({"name": "zz.internal"});
    unready["status"]["conditions"] = json!([{"type": "Ready", "status": "False"}]);
    lab.post("/api/v1/nodes", unready);
    let command = |args: &str| plugin::kubectl(&lab, &dump.args(&[], args));

    let order = [control, &address(&lab, &workers[0]), "zz.internal", &workers[1], &workers[2]];
    for (most, visited) in [(0, 1), (2, 2), (3, 3)] {
        let note = format!("leaves out {} node(s)", 5 - visited);
        command(&format!("--max-nodes {most}")).run().exits(0).says(&note);
        dump.assert_recorded("nodes", "left-out", "skipped", &note);
        let seen: Vec<_> =
            order.into_iter().filter(|node| dump.dir.join(node).join("journal.log").exists()).collect();
        assert_eq!(seen, order[..visited]);
    }
    assert!(dump.read(order[1], "console.log").contains(&workers[0]));
    assert!(!dump.dir.join(control).join("console.log").exists());
}

#[test]
fn without_ssh_the_logs_come_through_the_api_server() {
    let (lab, dump) = (small_frozen_lab(), NodeDump::new());
    let control = &lab.instances("control-plane-us-east-1a")[0];
    let listing = r#"<a href="auth.log">a</a> <a href="etcd.log">b</a> <a href="etcd.log.1.gz">c</a> <a href="etcd.log/../x">d</a>"#;
    let log = format!("token={MARKER}\n");
    let served: [(_, &[u8]); 4] = [
        ("configz", b"{}"),
        ("logs/", listing.as_bytes()),
        ("logs/etcd.log", log.as_bytes()),
        ("logs/etcd.log.1.gz", b"\x1f\x8b\x08"),
    ];
    served.into_iter().for_each(|(path, body)| lab.front().serve_from_node(control, path, body));
    let mut without_ssh = plugin::kubectl(&lab, &dump.args(&[], "--max-nodes 0"));
    without_ssh.env("PATH", plugin::folder());
    let without_key = plugin::kubectl(&lab, &dump.args(&[], "--max-nodes 0").replace("/key ", "/host "));
    for (command, cause) in [(without_ssh, "could not run ssh"), (without_key, "Permission denied")] {
        _ = fs::remove_dir_all(&dump.dir);
        command.run().exits(0).says("partial");
        dump.assert_recorded(control, "ssh", "failed", cause);
        assert_eq!(dump.read(control, "etcd.log"), "token=REDACTED\n");
        assert_eq!(dump.read(control, "configz.json"), "{}");
        assert!(dump.read(control, "console.log").contains(control));
        dump.assert_recorded(control, "etcd.log.1.gz", "skipped", "compressed");
        assert_eq!(files_in(&dump.dir.join(control)).len(), 3);
    }
}

#[test]
fn with_the_api_down_every_instance_is_visited_by_its_address() {
    let (lab, dump) = (small_frozen_lab(), NodeDump::new());
    let (control, workers) = (&lab.instances("control-plane-us-east-1a")[0], lab.instances("nodes"));
    lab.front().set_api(ApiState::Refuse);
    plugin::kubectl(&lab, &dump.args(&[], "")).run().exits(0).says("partial").prints(control);
    dump.assert_recorded("nodes", "registered", "failed", "refused");
    workers
        .iter()
        .chain([control])
        .for_each(|id| dump.assert_recorded(&address(&lab, id), "journal.log", "ok", ""));
}
