//! What each plugin says about a cluster that it cannot use.

use std::process::Command;

use kops_lab::{Lab, Object};
use serde_json::{Value, json};

use super::transcript::Transcript;
use crate::{
    access::{Environment, account::empty_aws},
    plugin::kubectl,
};

const COMMANDS: [&str; 8] = [
    "kops-validate",
    "kops-validate upgrade --kops 1.35",
    "kops-rolling-update",
    "kops-rolling-update --cloudonly",
    "kops-rolling-update status",
    "kops-etcd-manager status",
    "kops-etcd-manager migrate",
    "kops-toolbox dump",
];

#[test]
fn a_cluster_that_cannot_be_used_gets_its_golden_errors() {
    let lab = &Lab::builder().workers("nodes", 1).etcd_manifests().frozen(1).start();
    let mut transcript = Transcript::new();
    let mut record = |title: &str, edit: &dyn Fn(Command) -> Command| {
        transcript.heading(title);
        for args in COMMANDS {
            transcript.run(edit(kubectl(lab, args)));
        }
    };

    record("An unsupported store", &|command| command.with("KOPS_STATE_STORE", "azureblob://state"));
    record("A cluster that the store does not have", &|command| {
        command.with("KOPS_CLUSTER_NAME", "lab.exmple.test")
    });

    let other_account = empty_aws();
    let in_other_account = |command: Command| {
        command.with("AWS_ENDPOINT_URL", other_account.url()).with("AWS_ENDPOINT_URL_S3", lab.aws().url())
    };
    record("A cluster that the cloud does not have", &in_other_account);
    record("The same, without a state store", &|command| {
        in_other_account(command).without("KOPS_STATE_STORE")
    });

    lab.aws().with(|world| world.faults.denied.insert("autoscaling:DescribeAutoScalingGroups".into()));
    record("A denied call", &|command| command);
    lab.aws().with(|world| world.faults.denied.clear());

    let edit_spec = |field: &str, value: Value| {
        for file in ["config", "cluster-completed.spec"] {
            lab.store().edit(file, |cluster| cluster["spec"][field] = value.clone());
        }
    };
    edit_spec("cloudProvider", json!("azure"));
    record("Another cloud", &|command| command);

    edit_spec("cloudProvider", json!("aws"));
    edit_spec("subnets", json!([]));
    for node in lab.list("/api/v1/nodes") {
        lab.delete(&format!("/api/v1/nodes/{}", node.name()));
    }
    record("An unknown region", &|command| command.without("AWS_REGION"));
    transcript.assert_matches("errors");
}
