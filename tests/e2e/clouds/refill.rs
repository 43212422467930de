//! Where only kOps can create a server, none is deleted until its replacement is sure to come.

use std::fs;

use kops_lab::{Lab, Object, clouds::CloudKind};
use serde_json::json;

use super::{on_each_cloud, removals, small};
use crate::{
    plugin::{Launch, kubectl, roll},
    roll::support::{assert_replaced, only_blocker},
};

fn applies(lab: &Lab) -> usize {
    lab.cloud().with(|world| world.kops_runs.iter().filter(|run| run.contains("--yes")).count())
}

on_each_cloud!(nothing_is_deleted_without_proof: openstack OpenStack, hetzner Hetzner);
fn nothing_is_deleted_without_proof(kind: CloudKind) {
    let lab = &small(kind).etcd_manifests().frozen(1).start();
    lab.outdate("nodes");
    let is_blocked = |args: &str, by: &str, text: &str| {
        let blocker =
            only_blocker(&kubectl(lab, &format!("kops-rolling-update -o json {args}")).run().exits(0));
        assert!(blocker["kind"] == by && blocker["message"].text().contains(text), "{blocker}");
        roll(lab, args).run().exits(1).says(text);
    };
    is_blocked("--kops-binary /no/kops", "refill", "could not start /no/kops");
    lab.cloud().with(|world| world.kops_error = Some("kops version older than last used".into()));
    is_blocked("", "refill", "older than last used");
    lab.cloud()
        .with(|world| (world.kops_error, world.pending_changes) = (None, vec!["ManagedFile/addons".into()]));
    is_blocked("", "refill", "would also change ManagedFile/addons");
    roll(lab, "--ignore-blocker refill").run().exits(2);
    roll(lab, "--refill-command false").run().says("--refill-command failed").says("Nothing was changed");

    lab.cloud().with(|world| {
        world.pending_changes.clear();
        world.servers[1].protected = true;
    });
    is_blocked("", "termination-protection", "; run `");
    lab.cloud().with(|world| world.servers[1].protected = false);
    for (field, wrong) in [("image", "ubuntu-42.04"), ("machineType", "meduim")] {
        let mut value = json!(wrong);
        let mut swap = || {
            lab.store().edit("instancegroup/nodes", |it| std::mem::swap(&mut it["spec"][field], &mut value))
        };
        swap();
        is_blocked("", "refill", wrong);
        swap();
    }
    lab.store().edit("instancegroup/nodes", |group| group["spec"]["minSize"] = json!(1));
    is_blocked("", "suspended", "it would shrink");

    kubectl(lab, "kops-etcd-manager migrate --yes")
        .run()
        .exits(1)
        .says("would overwrite the migrated manifests");
    assert_eq!((removals(lab), applies(lab)), (0, 0));
}

#[test]
fn an_edit_during_the_roll_stops_it_and_is_not_applied() {
    let lab = &small(CloudKind::Hetzner).start();
    lab.outdate("nodes");
    let (reached, go_on) = (lab.home().join("reached"), lab.home().join("go-on"));
    let hook = format!("touch {}; until [ -e {} ]; do sleep 0.1; done", reached.display(), go_on.display());
    let mut command = roll(lab, "");
    command.args(["--before-drain", &hook]);
    let running = command.start();
    lab.wait_until("the hook runs", Lab::TIMEOUT, || reached.exists());
    lab.store().edit("config", |cluster| cluster["spec"]["sshAccess"] = json!(["127.0.0.0/8"]));
    fs::write(go_on, "").unwrap();

    running.wait().exits(1).says("the specs have been edited");
    assert_eq!((removals(lab), applies(lab)), (0, 0));
    assert_eq!(lab.recorder().leftovers(), [""; 0]);
}

#[test]
fn after_a_failed_refill_the_next_run_refills_first_and_a_command_can_do_it() {
    let lab = &small(CloudKind::Hetzner).start();
    lab.outdate("nodes");
    let old = lab.instances("nodes");
    lab.cloud().with(|world| world.group("nodes").launch_error = Some("resource_unavailable".into()));
    roll(lab, "").run().exits(1).says("resource_unavailable").says("short of a server");
    assert_eq!((removals(lab), lab.instances("nodes").len()), (1, 1));

    lab.cloud().with(|world| world.group("nodes").launch_error = None);
    let refill = r#"[ "$KOPS_INSTANCE_GROUP" = nodes ] && kops --name="$KOPS_CLUSTER_NAME" --create-kube-config=false --yes"#;
    let mut command = roll(lab, "--kops-binary /no/kops");
    command.args(["--refill-command", refill]);
    command.run().exits(0);
    assert_replaced(lab, &["nodes"], &old);
}

#[test]
fn reconcile_applies_what_is_pending_and_then_rolls() {
    let lab = &small(CloudKind::Hetzner).start();
    lab.outdate("nodes");
    let old = lab.instances("nodes");
    lab.cloud().with(|world| world.pending_changes = vec!["ManagedFile/addons".into()]);
    let args = "kops-rolling-update reconcile --yes --min-ready=300ms --post-drain-delay=100ms";
    kubectl(lab, args).run().exits(0);
    assert_replaced(lab, &["nodes"], &old);
    assert!(lab.cloud().with(|world| world.kops_runs.iter().all(|run| !run.contains("--instance-group"))));
}

#[test]
fn on_openstack_a_server_in_error_that_runs_is_not_left_to_kops() {
    let lab = &small(CloudKind::OpenStack).start();
    lab.outdate("nodes");
    let name = lab.instances("nodes").remove(1);
    lab.cloud().with(|world| world.servers[2].is_in_error = true);
    roll(lab, "").run().exits(1).says("kOps would delete it without a drain");
    roll(lab, &format!("--instance {name}")).run().exits(0);
    assert_eq!((removals(lab), lab.cloud().with(|world| world.violations.len())), (1, 0));
}

#[test]
fn a_refill_that_creates_nothing_ends_the_roll() {
    let lab = &small(CloudKind::OpenStack).start();
    lab.outdate("nodes");
    roll(lab, "--refill-command true --node-interval 1m").run().exits(1).says("created no server");
    assert_eq!(removals(lab), 1);
}
