//! `kops-validate upgrade`.

use kops_lab::{ApiState, Lab};
use serde_json::json;

use super::transcript::Transcript;
use crate::{access::account::Account, plugin::kubectl, roll::support::node_path};

const FORMATS: [&str; 4] = ["table", "json", "yaml", "markdown"];

const SPEC: &str = "\
apiVersion: kops.k8s.io/v1alpha2
kind: Cluster
metadata: {name: a.example.test}
spec:
  cloudProvider: aws
  kubernetesVersion: 1.34.3
  api: {loadBalancer: {class: Classic, type: Public}}
  iam: {legacy: false}
  containerd: {version: 1.7.28}
  cloudControllerManager: {image: 'registry.k8s.io/provider-aws/cloud-controller-manager:v1.32.0'}
---
apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata: {name: nodes, labels: {kops.k8s.io/cluster: a.example.test}}
spec: {role: Node, image: 099720109477/ubuntu/images/hvm-ssd/ubuntu-focal-20.04-amd64-server-20240607}
";

#[test]
fn the_upgrade_check_of_a_file_prints_its_golden_output() {
    let account = Account::new();
    let file = account.write("cluster.yaml", SPEC);
    let upgrade =
        |args: &str| account.kubectl(&format!("kops-validate upgrade -f {} {args}", file.display()));
    let mut transcript = Transcript::new();
    transcript.mask_path(file.parent().unwrap(), "<HOME>");

    transcript.run_formats(&FORMATS, || upgrade("--kops 1.37"));
    transcript.run(upgrade("--kops 1.34 --ignore cloud-controller-pinned"));
    transcript.run(upgrade("--kops 1.99"));
    transcript.assert_matches("upgrade-file");
}

#[test]
fn the_upgrade_check_of_a_live_cluster_prints_its_golden_output() {
    let lab = &Lab::builder().workers("nodes", 2).frozen(1).start();
    let upgrade = |args: &str| kubectl(lab, &format!("kops-validate upgrade {args}"));
    let set_next_kubelet = |version: &str| {
        lab.store()
            .write("igconfig/node/nodes/nodeupconfig.yaml", &format!("KubernetesVersion: {version}\n"));
    };
    let mut transcript = Transcript::new();

    transcript.heading("A healthy cluster");
    set_next_kubelet("1.34.3");
    transcript.run_formats(&FORMATS[..2], || upgrade("--kops 1.35 --kubernetes 1.35"));

    transcript.heading("Findings from the store, the cloud and the API");
    set_next_kubelet("1.35.0");
    lab.outdate("nodes");
    lab.store()
        .edit("config", |cluster| cluster["spec"]["api"] = json!({"loadBalancer": {"class": "Network"}}));
    lab.aws().with(|world| world.add_api_balancer(Lab::CLUSTER, "127.0.0.1"));
    for (group, info) in [
        ("nodes", json!({"kubeletVersion": "v1.31.9"})),
        ("control-plane-us-east-1a", json!({"containerRuntimeVersion": "containerd://1.7.28"})),
    ] {
        let status = format!("{}/status", node_path(&lab.instances(group)[0]));
        lab.patch(&status, json!({"status": {"nodeInfo": info}}));
    }
    transcript.run_formats(&FORMATS, || upgrade("--kops 1.37 --kubernetes 1.35"));

    transcript.heading("The cloud may not be read");
    lab.aws().with(|world| world.faults.denied.insert("elasticloadbalancing:*".into()));
    transcript.run(upgrade("--kops 1.35"));
    lab.aws().with(|world| world.faults.denied.clear());

    transcript.heading("The API is down");
    lab.front().set_api(ApiState::Refuse);
    transcript.run(upgrade("--kops 1.35"));
    transcript.assert_matches("upgrade-live");
}
