//! The commands that only read, on each cloud.

use std::{fs, time::Duration};

use kops_lab::{
    ApiState, Lab, Object, Sshd,
    clouds::{CloudKind, SECRET, State},
};
use serde_json::{Value, json};

use super::{CONTROL_PLANE, on_each_cloud, small};
use crate::{
    access::Environment,
    plugin::{Launch, column, kubectl},
    roll::support::sorted,
};

on_each_cloud!(every_plugin_reads_the_cluster);
fn every_plugin_reads_the_cluster(kind: CloudKind) {
    let lab = &small(kind).etcd_manifests().frozen(1).start();
    lab.cloud().with(|world| world.throttle_every = Some(4));
    let report = kubectl(lab, "kops-validate -o json").run().exits(0).json();
    assert_eq!(report["nodes"].each().len(), 3);
    lab.cloud().with(|world| world.throttle_every = None);

    kubectl(lab, "kops-validate").with("KUBECONFIG", "/dev/null").run().exits(0).says("minted in memory");
    kubectl(lab, "kops-validate upgrade --kops 1.35").run().prints("kops-rolling-update reconcile");
    kubectl(lab, "kops-etcd-manager status").run().exits(0);
    kubectl(lab, "kops-etcd-manager backups --verify").run().exits(0);
    kubectl(lab, "kops-rolling-update --exit-code").run().exits(0);

    lab.outdate("nodes");
    let plan = kubectl(lab, "kops-rolling-update -o json").run().exits(0).json();
    let workers = &plan["groups"][1];
    assert_eq!(sorted(column(&workers["instances"], "node")), lab.instances("nodes"));
    assert!(
        workers["maxSurge"] == 0 && workers["instances"].each().all(|it| it["selected"] == true),
        "{workers}"
    );
    assert_eq!(plan["blockers"], json!([]));

    dumps(lab, kind);
    names_the_causes(lab, kind);
}

fn dumps(lab: &Lab, kind: CloudKind) {
    let listing = kubectl(lab, "kops-toolbox dump -o json").run().exits(0);
    assert!(!listing.stdout.contains(SECRET), "{}", listing.stdout);
    let (listing, id) = (listing.json(), kind.id_of(&lab.instances(CONTROL_PLANE)[0]));
    assert_eq!((listing["instances"].each().len(), listing["resources"].each().len()), (3, 3));
    assert!(
        listing["instances"].each().any(|it| it["name"] == id && it["roles"] == json!(["control-plane"])),
        "{listing}"
    );

    let (sshd, folder) = (Sshd::start(), lab.home().join("dump"));
    sshd.put("/etc/hosts", "127.0.0.1 localhost\n");
    let (dir, config, key) = (folder.display(), sshd.client_config(&[]), sshd.key());
    kubectl(
        lab,
        &format!(
            "kops-toolbox dump --dir {dir} --ssh-config {} --private-key {}",
            config.display(),
            key.display()
        ),
    )
    .run()
    .exits(0);
    for node in lab.instances("nodes") {
        assert_eq!(fs::read_to_string(folder.join(node).join("etchosts")).unwrap(), "127.0.0.1 localhost\n");
    }
    let index: Value = serde_json::from_slice(&fs::read(folder.join("index.json")).unwrap()).unwrap();
    let of_cloud: Vec<_> =
        index["items"].each().filter(|item| item["path"].text().starts_with("cloud/")).collect();
    assert!(of_cloud.len() >= 5 && of_cloud.iter().all(|item| item["status"] == "ok"), "{of_cloud:#?}");
    for item in of_cloud {
        assert!(!fs::read_to_string(folder.join(item["path"].text())).unwrap().contains(SECRET), "{item}");
    }
}

fn names_the_causes(lab: &Lab, kind: CloudKind) {
    let name = lab.instances(CONTROL_PLANE).remove(0);
    lab.cloud().with(|world| world.servers.iter_mut().find(|it| it.name == name).unwrap().state = State::Off);
    lab.front().set_api(ApiState::Refuse);
    kubectl(lab, "kops-validate").run().exits(2).says("not attached").says("are stopped. Start them");

    lab.cloud().with(|world| world.denied.push("GET /".into()));
    let denial = if kind == CloudKind::Hetzner { "token_readonly" } else { "HTTP 403" };
    kubectl(lab, "kops-validate").run().exits(2).says(denial);
}

#[test]
fn a_project_without_the_cluster_s_servers_is_not_taken_for_an_empty_cluster() {
    let lab = &small(CloudKind::Hetzner).frozen(1).start();
    kubectl(lab, "kops-validate").with("HCLOUD_TOKEN", "").run().exits(2).says("set HCLOUD_TOKEN");
    lab.cloud().with(|world| world.servers.clear());
    kubectl(lab, "kops-rolling-update --yes")
        .run()
        .exits(2)
        .says("check the name, the region and the project");
    assert_eq!(lab.cloud().with(|world| world.kops_runs.len()), 0);
}

#[test]
fn on_hetzner_a_waiting_command_leaves_calls_to_the_controllers() {
    let lab = &small(CloudKind::Hetzner).frozen(1).start();
    lab.cloud().with(|world| {
        (world.calls_per_hour, world.page_size) = (3600, 1);
        world.servers.pop();
    });
    kubectl(lab, "kops-validate --wait 20s --interval 100ms").run().exits(1);
    let calls = lab.cloud().with(|world| world.calls.clone());
    let after_the_burst = calls.last().unwrap().at - calls[0].at;
    assert!(
        calls.len() > 20 && Duration::from_secs(calls.len() as u64 - 21) <= after_the_burst,
        "{} calls",
        calls.len()
    );
}

#[test]
fn openstack_credentials_come_from_clouds_yaml_or_from_kops_file() {
    let lab = &small(CloudKind::OpenStack).frozen(1).start();
    let validate = || {
        let mut command = kubectl(lab, "kops-validate");
        lab.env()
            .into_keys()
            .filter(|name| name.starts_with("OS_"))
            .for_each(|name| _ = command.env_remove(name));
        command
    };
    validate().run().exits(2).says("set OS_AUTH_URL");
    let (url, yaml, ini) =
        (&lab.env()["OS_AUTH_URL"], lab.home().join("clouds.yaml"), lab.home().join("ini"));
    let auth =
        json!({"auth_url": url, "application_credential_id": "a", "application_credential_secret": SECRET});
    fs::write(&yaml, json!({"clouds": {"lab": {"auth": auth}}}).to_string()).unwrap();
    let from_yaml = |cloud| validate().with("OS_CLIENT_CONFIG_FILE", &yaml).with("OS_CLOUD", cloud);
    from_yaml("lob").run().exits(2).says("it has no cloud \"lob\"");
    from_yaml("lab").run().exits(2).says("set OS_REGION_NAME");
    from_yaml("lab").with("OS_REGION_NAME", "lab-east1").run().exits(0);

    for (password, code) in [(SECRET, 0), ("wrong", 2)] {
        let default =
            format!("identity={url}\nuser=lab\npassword={password}\ndomain_name=Default\ntenant_name=lab");
        fs::write(&ini, format!("[Default]\n{default}\n[Global]\nregion=lab-east1\n")).unwrap();
        let run = validate().with("OPENSTACK_CREDENTIAL_FILE", &ini).run().exits(code);
        assert_eq!(run.stderr.contains("could not log in to Keystone"), code == 2, "{}", run.stderr);
    }
}
