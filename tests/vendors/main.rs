//! Checks the simulated clouds, and our clients, against what the vendors wrote: their Python clients,
//! Google's discovery documents, an emulator of Cloud Storage, and real Keystone and Swift.
//!
//! The first run installs about 400 MB from PyPI, so only `cargo vendors` runs these.

#![allow(clippy::unwrap_used, reason = "a helper's panic is its test's failure")]

#[path = "../e2e/plugin.rs"]
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
mod plugin;

use std::{
    fs,
    net::{TcpListener, TcpStream},
    path::Path,
    process::Command,
};

use kops_lab::{
    Lab,
    clouds::{CloudKind, SECRET},
    tools,
};
use plugin::{Launch, Running, kubectl, roll};
use serde_json::{Value, json};

/// Runs a script of this folder, with nothing but the lab's environment.
fn python(lab: &Lab, script: &str, args: &[&str]) -> Command {
    let mut command = Command::new(tools::vendors_python().unwrap());
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/vendors").join(script)).args(args);
    command.env_clear().envs(lab.env()).env("PYTHONDONTWRITEBYTECODE", "1").current_dir(lab.home());
    command
}

fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

fn serve(lab: &Lab, command: Command, port: &str) -> Running {
    let mut server = command.start();
    lab.wait_until("the server listens", Lab::TIMEOUT * 2, || {
        assert!(!server.has_ended(), "{}", server.so_far("stderr"));
        TcpStream::connect(format!("127.0.0.1:{port}")).is_ok()
    });
    server
}

#[test]
fn each_vendor_s_client_lists_pages_and_deletes() {
    for kind in CloudKind::ALL {
        let lab = &Lab::builder().cloud(kind).workers("nodes", 5).frozen(1).start();
        let before = lab.instances("nodes");
        let seen = python(lab, "clients.py", &[kind.name(), &before[0]]).run().exits(0).json();
        assert_eq!(seen, json!(before), "{kind:?}");
        assert_eq!(lab.instances("nodes"), before[1..], "{kind:?}");
        let later_pages =
            lab.cloud().with(|world| ["pageToken=", "marker=", "page=2"].map(|it| world.count(it)));
        assert_ne!(later_pages, [0; 3], "{kind:?}");
    }
}

#[test]
fn our_requests_and_the_simulator_s_replies_fit_google_s_discovery_documents() {
    let lab = &Lab::builder().cloud(CloudKind::Gce).workers("nodes", 3).etcd_manifests().start();
    lab.outdate("nodes");
    roll(lab, "--max-surge 1 --limit 1").run().exits(0);
    let (dir, config) = (lab.home().join("dump"), lab.no_ssh());
    kubectl(lab, &format!("kops-toolbox dump --dir {} --ssh-config {}", dir.display(), config.display()))
        .run();
    use_the_store(|args| kubectl(lab, args));
    lab.cloud().with(|world| world.group("nodes").launch_error = Some("no stock".into()));
    roll(lab, "--validation-timeout 3s").run().exits(1).says("no stock");

    let calls = lab.cloud().with(|world| world.calls.clone()).into_iter().filter(|call| !call.is("/token"));
    let calls = calls.map(|it| json!({"method": it.method, "path": it.path, "request": it.request, "status": it.status, "reply": it.reply}));
    fs::write(lab.home().join("calls.json"), Value::from_iter(calls).to_string()).unwrap();
    let mut checked = python(lab, "discovery.py", &["calls.json"]).run().exits(0);
    for method in
        ["createInstances", "deleteInstances", "recreateInstances", "zoneOperations.wait", "objects.insert"]
    {
        checked = checked.prints(method);
    }
}

/// Lists, reads whole and in ranges, writes and deletes.
fn use_the_store(kubectl: impl Fn(&str) -> Command) {
    let backups = kubectl("kops-etcd-manager backups --etcd main --verify -o json").run().exits(0).json();
    let name = backups["clusters"][0]["backups"][0]["name"].as_str().unwrap();
    kubectl(&format!("kops-etcd-manager restore {name} --etcd main --yes")).run().exits(0);
    kubectl("kops-etcd-manager restore --cancel").run().prints(name);
    kubectl("kops-etcd-manager restore --cancel --yes").run().exits(0);
    assert!(!kubectl("kops-etcd-manager restore --cancel").run().stdout.contains(name));
}

#[test]
fn a_store_is_used_in_the_emulator_of_cloud_storage() {
    let lab = &Lab::builder().cloud(CloudKind::Gce).workers("nodes", 1).etcd_manifests().frozen(1).start();
    let port = free_port();
    let _emulator = serve(lab, python(lab, "stores.py", &["emulator", &port]), &port);
    let with_emulator = |mut command: Command| {
        command.env("STORAGE_EMULATOR_HOST", format!("127.0.0.1:{port}"));
        command
    };
    with_emulator(python(lab, "stores.py", &["fill-gcs", "../state"])).run().exits(0);
    with_emulator(kubectl(lab, "kops-validate")).run().exits(0);
    use_the_store(|args| with_emulator(kubectl(lab, args)));
    assert_eq!(lab.cloud().with(|world| world.count("/storage/")), 0);
}

#[test]
fn a_store_is_used_in_real_swift_behind_real_keystone() {
    let lab =
        &Lab::builder().cloud(CloudKind::OpenStack).workers("nodes", 1).etcd_manifests().frozen(1).start();
    let (keystone, swift) = (free_port(), free_port());
    let with_keystone = |mut command: Command| {
        command.env("OS_AUTH_URL", format!("http://127.0.0.1:{keystone}"));
        command
    };
    let _keystone = serve(lab, with_keystone(python(lab, "keystone_server.py", &[&keystone])), &keystone);
    let _swift = serve(lab, with_keystone(python(lab, "swift_server.py", &[&swift])), &swift);
    let credential =
        with_keystone(python(lab, "stores.py", &["fill-swift", "../state", &swift])).run().exits(0).json();
    use_the_store(|args| with_keystone(kubectl(lab, args)));

    let mut backups = with_keystone(kubectl(lab, "kops-etcd-manager backups"));
    backups.env("OS_PASSWORD", format!("not {SECRET}"));
    backups.run().exits(2).says("log in to Keystone").says("HTTP 401");
    let mut backups = with_keystone(kubectl(lab, "kops-etcd-manager backups"));
    backups.env_remove("OS_PASSWORD").env("OS_APPLICATION_CREDENTIAL_ID", credential["id"].as_str().unwrap());
    backups.env("OS_APPLICATION_CREDENTIAL_SECRET", credential["secret"].as_str().unwrap());
    backups.run().exits(0);
    assert_eq!(lab.cloud().with(|world| world.calls.len()), 0);
}
