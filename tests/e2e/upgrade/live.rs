//! Findings from a live cluster: its store, its cloud and its API.

use kops_lab::{ApiState, Lab, Object};
use serde_json::{Value, json};

use super::with_id;
use crate::plugin::{Ended, Launch, kubectl};

const NEXT: &str = "--kops 1.35 --kubernetes 1.35";

fn upgrade(lab: &Lab, args: &str) -> Ended {
    kubectl(lab, &format!("kops-validate upgrade -o json {args}")).run()
}

/// The one finding with this id.
#[track_caller]
fn finding(run: &Ended, id: &str) -> Value {
    let report = run.json();
    let found = with_id(&report["findings"], id);
    assert_eq!(found.len(), 1, "{id} in {report:#}");
    found[0].clone()
}

fn skipped(run: &Ended) -> Vec<String> {
    run.json()["skipped"].each().map(|it| it["check"].text().to_owned()).collect()
}

/// The warnings of plain validation, which must pass.
fn warnings(lab: &Lab) -> Vec<String> {
    let report = kubectl(lab, "kops-validate -o json").run().exits(0).json();
    report["warnings"].each().map(|it| format!("{} {}", it["type"].text(), it["name"].text())).collect()
}

fn set_next_kubelet(lab: &Lab, version: &str) {
    lab.store().write("igconfig/node/nodes/nodeupconfig.yaml", &format!("KubernetesVersion: {version}\n"));
}

fn set_node_info(lab: &Lab, node: &str, field: &str, value: &str) {
    lab.patch(&format!("/api/v1/nodes/{node}/status"), json!({"status": {"nodeInfo": {field: value}}}));
}

fn healthy_lab() -> Lab {
    let lab = Lab::builder().workers("nodes", 2).frozen(1).start();
    set_next_kubelet(&lab, "1.34.3");
    lab
}

#[test]
fn a_healthy_cluster_passes_with_nothing_skipped() {
    let lab = &healthy_lab();
    // This API is deprecated, and no release removes it.
    lab.get("/api/v1/endpoints");
    let run = upgrade(lab, &format!("{NEXT} --fail-on warning --ignore control-plane-first")).exits(0);
    assert_eq!(run.json()["from"], json!({"kops": "1.34.1", "kubernetes": "1.34.3"}));
    assert_eq!((skipped(&run), warnings(lab)), (vec![], vec![]));

    let samples = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let flags = kops_kube::Overrides { kubeconfig: Some(lab.kubeconfig()), ..Default::default() };
        let config = kops_kube::Kubeconfig::load(&flags).unwrap();
        let client = kops_kube::Client::from_kubeconfig(&config, None, &flags).await.unwrap();
        client.metric("apiserver_requested_deprecated_apis").await.unwrap()
    });
    let sample = r#"{group="",removed_release="",resource="endpoints",subresource="",version="v1"} 1"#;
    assert!(samples.iter().any(|it| it.ends_with(sample)), "{samples:?}");
}

#[test]
fn a_group_that_would_launch_a_newer_kubelet_fails() {
    let lab = &healthy_lab();
    set_next_kubelet(lab, "1.35.0");
    let found = finding(&upgrade(lab, NEXT).exits(1), "next-instance-skew");
    assert_eq!((found["field"].text(), found["value"].text()), ("InstanceGroup/nodes next instance", "1.35"));
    assert!(found["remedy"].text().starts_with("Roll the control plane first"));
}

#[test]
fn old_kubelets_fail_before_the_step_that_leaves_them_behind() {
    let lab = &healthy_lab();
    let run = |version| {
        lab.instances("nodes").iter().for_each(|node| set_node_info(lab, node, "kubeletVersion", version))
    };
    run("v1.31.9");
    assert_eq!(finding(&upgrade(lab, NEXT).exits(1), "kubelet-skew")["value"], "1.31");
    assert_eq!(warnings(lab), [""; 0]);
    run("v1.30.9");
    assert_eq!(warnings(lab), ["Skew nodes"]);
}

#[test]
fn a_control_plane_node_on_an_old_containerd_is_named() {
    let lab = &healthy_lab();
    for file in ["config", "cluster-completed.spec"] {
        lab.store().edit(file, |cluster| cluster["spec"]["containerd"] = json!({"version": "2.1.4"}));
    }
    let nodes = lab.list("/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane");
    let node = nodes[0].name();
    set_node_info(lab, node, "containerRuntimeVersion", "containerd://1.7.28");
    let found = finding(&upgrade(lab, "--kops 1.37").exits(1), "image-volume-node");
    assert_eq!((found["severity"].text(), found["field"].text()), ("error", &*format!("Node/{node}")));
}

#[test]
fn a_mismatching_cloud_controller_shows_in_both_commands() {
    let lab = &healthy_lab();
    let path = "/apis/apps/v1/namespaces/kube-system/daemonsets/ccm";
    let image = "registry.k8s.io/provider-aws/cloud-controller-manager:v1.32.5";
    lab.apply(json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "ccm", "namespace": "kube-system"},
        "spec": {"selector": {"matchLabels": {"app": "ccm"}}, "template": {
            "metadata": {"labels": {"app": "ccm"}}, "spec": {"containers": [{"name": "ccm", "image": image}]},
        }},
    }));
    let found = finding(&upgrade(lab, NEXT).exits(1), "cloud-controller-running");
    assert!(found["value"] == image && found["remedy"].text().contains("v1.35.x"), "{found}");
    lab.wait_until("validation warns", Lab::TIMEOUT, || warnings(lab) == ["CloudController kube-system/ccm"]);

    lab.patch(path, json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "kops"}}}));
    upgrade(lab, NEXT).exits(0);
    lab.wait_until("kOps' own image is left alone", Lab::TIMEOUT, || warnings(lab).is_empty());
}

#[test]
fn a_load_balancer_without_a_security_group_is_found() {
    let lab = &healthy_lab();
    lab.store()
        .edit("config", |cluster| cluster["spec"]["api"] = json!({"loadBalancer": {"class": "Network"}}));
    for cluster in [Lab::CLUSTER, "other.example.test"] {
        lab.aws().with(|world| world.add_api_balancer(cluster, "127.0.0.1"));
    }
    assert_eq!(finding(&upgrade(lab, NEXT).exits(0), "nlb-leftover")["field"], "NLB api-lab-example-test");
}

#[test]
fn a_denied_right_skips_only_its_rules() {
    let lab = &healthy_lab();
    let kubeconfig = lab.service_account_kubeconfig("default", "powerless");
    let run =
        upgrade(lab, &format!("{NEXT} --kubeconfig {}", kubeconfig.display())).exits(0).prints("forbidden");
    let skipped = skipped(&run);
    let has = |id: &str| skipped.iter().any(|it| it == id);
    assert!(has("kubelet-skew") && has("removed-api") && !has("nlb-leftover"), "{skipped:?}");
}

#[test]
fn the_api_of_another_cluster_is_not_used() {
    let lab = &healthy_lab();
    for node in lab.list("/api/v1/nodes") {
        lab.delete(&format!("/api/v1/nodes/{}", node.name()));
    }
    let stranger = json!({
        "metadata": {"name": "stranger"}, "spec": {"providerID": "aws:///us-east-1a/i-0ffffffffffffffff"},
        "status": {"nodeInfo": {"kubeletVersion": "v1.20.0"}},
    });
    lab.post("/api/v1/nodes", stranger);
    let run = upgrade(lab, NEXT).exits(2).says("belongs to another cluster");
    assert!(skipped(&run).contains(&"kubelet-skew".into()));
}

#[test]
fn the_check_never_passes_with_the_api_down() {
    let lab = &healthy_lab();
    lab.front().set_api(ApiState::Refuse);
    upgrade(lab, NEXT).exits(2).says("the check is incomplete").says("refused");
    finding(&upgrade(lab, "--kops 1.33 --kubernetes 1.33").exits(1), "kops-downgrade");
}

#[test]
fn a_dump_s_folder_is_judged_with_its_groups() {
    let lab = &Lab::builder().workers("nodes", 1).frozen(1).start();
    lab.store().edit("instancegroup/nodes", |group| group["spec"]["sysctlParameters"] = json!(["broken"]));
    let folder = lab.home().join("bundle");
    let dump =
        format!("kops-toolbox dump --dir {} --ssh-config {}", folder.display(), lab.no_ssh().display());
    kubectl(lab, &dump).run().exits(0);

    let run = upgrade(lab, &format!("{NEXT} -f {}", folder.display())).exits(1);
    assert_eq!(finding(&run, "group-sysctl")["field"], "InstanceGroup/nodes spec.sysctlParameters[0]");
}
