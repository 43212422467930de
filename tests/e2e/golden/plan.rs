//! The roll's plan, `status` and `abort`'s preview, on frozen labs.

use std::time::Duration;

use kops_lab::{
    ApiState, EtcdFault, Lab, Role,
    aws::{Launch, Version},
};
use serde_json::{Value, json};

use super::transcript::Transcript;
use crate::{
    access::Environment,
    plugin::kubectl,
    roll::support::{CONTROL_PLANE, LEASE, add_classic_balancer, assert_nothing_changed, node_path},
    validate::set_condition,
};

const FORMATS: [&str; 3] = ["table", "json", "yaml"];

/// Runs a pod on a group's first Node. Its Node and its container are added to `spec`.
fn add_pod(lab: &Lab, group: &str, name: &str, mut spec: Value) {
    spec["nodeName"] = json!(lab.instances(group)[0]);
    spec["containers"] = json!([{"name": "main", "image": "registry.test/app:1"}]);
    let metadata = json!({"name": name, "labels": {"app": name}});
    lab.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    lab.patch(&format!("/api/v1/namespaces/default/pods/{name}/status"), json!({"status": status}));
}

/// Adds a budget that needs the only pod of `app`, with the status that its controller would write.
fn add_budget(lab: &Lab, name: &str, app: &str) {
    let budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": app}}});
    lab.post(budgets, json!({"metadata": {"name": name}, "spec": spec}));
    let status = json!({
        "observedGeneration": 1, "expectedPods": 1, "currentHealthy": 1, "desiredHealthy": 1,
        "disruptionsAllowed": 0,
    });
    lab.patch(&format!("{budgets}/{name}/status"), json!({"status": status}));
}

#[test]
fn a_plan_without_blockers_prints_its_golden_output() {
    let builder = Lab::builder().workers("nodes", 3).workers("legacy", 1).workers("mixed", 1);
    let lab = &builder.workers("deleted", 1).group("bastions", Role::Bastion, 1).frozen(2).start();
    let plan = |args: &str| kubectl(lab, &format!("kops-rolling-update {args}"));
    let mut transcript = Transcript::new();

    transcript.heading("Nothing to do");
    transcript.run_formats(&FORMATS, || plan(""));
    transcript.run(plan("--yes"));
    transcript.run(plan("--yes -o json"));

    transcript.heading("One outdated group");
    lab.outdate("nodes");
    transcript.run_formats(&FORMATS, || plan("--ig nodes"));
    transcript.run(plan("--exit-code --max-surge 50% --max-unavailable 1"));

    transcript.heading("Every reason to replace an instance, and every kind of instance");
    let workers = lab.instances("nodes");
    let [nodes, legacy, mixed, deleted] = ["nodes", "legacy", "mixed", "deleted"].map(|group| lab.asg(group));
    let annotations = json!({"kops.k8s.io/needs-update": "", "karpenter.sh/do-not-disrupt": "true"});
    lab.patch(&node_path(&workers[0]), json!({"metadata": {"annotations": annotations}}));
    add_pod(lab, "nodes", "scratch", json!({"volumes": [{"name": "data", "emptyDir": {}}]}));
    lab.add_warm_node("nodes");
    lab.add_warm_node("mixed");
    add_karpenter_group(lab);
    lab.store().edit("instancegroup/legacy", |group| {
        group["spec"]["rollingUpdate"] = json!({"drainAndTerminate": false});
    });
    lab.aws().with(|world| {
        // No replacement may launch, since its id and state would depend on timing.
        world.group(&nodes).launch_error = Some("no capacity".into());
        world.instance(&workers[0]).protected = true;
        world.instance(&workers[1]).lifecycle = "Standby".into();
        world.timing.stale = Duration::ZERO;
        world.detach(&workers[2]);
        world.group(&nodes).desired = 1;
        world.group(&legacy).launch = Launch::Configuration("legacy-2".into());
        world.group(&mixed).launch = Launch::Mixed(Version::Number(1));
        world.outdate(&mixed);
        world.group(&deleted).status = Some("Delete in progress".into());
    });
    for group in [CONTROL_PLANE[0], "bastions"] {
        lab.outdate(group);
    }
    transcript.run_formats(&FORMATS, || plan(""));
    transcript.run(plan("--instance-group-roles node"));
    transcript.run(plan(&format!("--instance {}", workers[0])));
    transcript.run(plan("--force"));
    transcript.run_formats(&FORMATS[..2], || plan("--cloudonly"));
    transcript.heading("Without a state store");
    transcript.run(plan("").without("KOPS_STATE_STORE"));

    transcript.heading("Optional reads are denied");
    let optional = ["autoscaling:DescribeInstanceRefreshes", "ec2:DescribeInstanceAttribute"];
    lab.aws().with(|world| world.faults.denied = optional.map(String::from).into());
    transcript.run(plan("--ig nodes"));
    lab.aws().with(|world| world.faults.denied.clear());

    transcript.heading("Selections that name nothing");
    transcript.run(plan("--ig node"));
    transcript.run(plan("--instance i-0ffffffffffffffff"));

    transcript.heading("The API is down");
    lab.front().set_api(ApiState::Refuse);
    transcript.run(plan(""));
    transcript.assert_matches("plan");
    assert_nothing_changed(lab);
}

fn add_karpenter_group(lab: &Lab) {
    let (store, path) = (lab.store(), "instancegroup/karpenter");
    store.write(path, &store.read("instancegroup/nodes").unwrap().replace("nodes", "karpenter"));
    store.edit(path, |group| group["spec"]["manager"] = json!("Karpenter"));
    lab.aws().with(|world| {
        let template = world.add_karpenter_template(Lab::CLUSTER, "karpenter");
        world.add_karpenter_instance(Lab::CLUSTER, "karpenter");
        world.outdate(&template);
    });
}

#[test]
fn a_plan_with_blockers_prints_its_golden_output() {
    let builder = Lab::builder().control_plane(3).workers("nodes", 2).workers("web", 1).workers("old", 1);
    let lab = &builder.target_group("web", Duration::ZERO).etcd_manifests().frozen(1).start();
    let plan = |args: &str| kubectl(lab, &format!("kops-rolling-update {args}"));
    let mut transcript = Transcript::new();

    add_classic_balancer(lab, "old");
    let [control_plane, web] = [CONTROL_PLANE[0], "web"].map(|group| lab.asg(group));
    let (protected, workers) = (lab.instances("old").remove(0), lab.instances("nodes"));
    for group in [CONTROL_PLANE[0], "web", "old"] {
        lab.outdate(group);
    }
    lab.aws().with(|world| {
        let all = ["Launch", "Terminate", "HealthCheck", "ReplaceUnhealthy", "AddToLoadBalancer"];
        world.group(&control_plane).suspended = all.map(String::from).into();
        world.group(&web).suspended = all.map(String::from).into();
        world.group(&web).refresh_status = Some("InProgress".into());
        world.instance(&protected).disable_api_termination = true;
    });
    lab.patch(
        &node_path(&workers[0]),
        json!({"metadata": {"annotations": {"kops.k8s.io/needs-update": ""}}}),
    );
    lab.patch(&node_path(&workers[1]), json!({"spec": {"unschedulable": true}}));
    set_condition(lab, &workers[1], "Ready", "False");
    add_pod(lab, "web", "lone", json!({}));
    add_budget(lab, "lone", "lone");
    add_pod(lab, "old", "shared", json!({}));
    add_budget(lab, "first", "shared");
    add_budget(lab, "second", "shared");
    lab.fleet().set_etcd_fault(&lab.instances(CONTROL_PLANE[1])[0], Some(EtcdFault::Hidden));
    let restore = json!({"restoreBackup": {"backup": "2024-12-15T00:00:00Z-000001"}});
    lab.store()
        .write("backups/etcd/main/control/2024-12-17T19:33:20Z-000000/_command.json", &restore.to_string());
    let later = json!({"kops-plugins/marks": r#"{"version":99}"#});
    lab.patch(&node_path(&protected), json!({"metadata": {"annotations": later}}));

    transcript.run_formats(&FORMATS, || plan(""));
    transcript.run(plan("--yes"));
    transcript.run(plan("--yes -o json --ig web"));
    transcript.run(plan("--cloudonly"));
    transcript.heading("The same cluster's etcd");
    transcript.run_formats(&FORMATS[..2], || kubectl(lab, "kops-etcd-manager status"));
    transcript.heading("Without a surge, and with termination protection that may not be read");
    lab.aws().with(|world| world.faults.denied.insert("ec2:DescribeInstanceAttribute".into()));
    transcript.run(plan("--ig web --max-surge 0 --max-unavailable 1"));
    transcript.heading("Load balancers may not be read");
    lab.aws().with(|world| world.faults.denied = ["elasticloadbalancing:*".to_owned()].into());
    transcript.run(plan("--ig web,old"));
    transcript.assert_matches("plan-blocked");
    assert_nothing_changed(lab);
}

#[test]
fn status_and_the_preview_of_abort_print_their_golden_output() {
    let lab = &Lab::builder().workers("nodes", 2).frozen(1).start();
    let mut transcript = Transcript::new();
    let mut record = |title: &str| {
        transcript.heading(title);
        transcript.run_formats(&FORMATS, || kubectl(lab, "kops-rolling-update status --exit-code"));
        transcript.run_formats(&FORMATS[..2], || kubectl(lab, "kops-rolling-update abort"));
        transcript.run(kubectl(lab, "kops-rolling-update"));
    };
    record("No roll");

    let (asg, workers) = (lab.asg("nodes"), lab.instances("nodes"));
    lab.outdate("nodes");
    lab.aws().with(|world| {
        world.group(&asg).launch_error = Some("no capacity".into());
        world.timing.stale = Duration::ZERO;
        world.detach(&workers[0]);
    });
    let taint = json!({"key": "kops.k8s.io/scheduled-for-update", "effect": "PreferNoSchedule"});
    for (node, marks) in workers.iter().zip([vec!["taint", "cordon", "drain"], vec!["taint"]]) {
        let annotations = json!({"kops-plugins/marks": json!({"version": 1, "marks": marks}).to_string()});
        let spec = json!({"taints": [taint], "unschedulable": marks.contains(&"cordon")});
        lab.patch(&node_path(node), json!({"metadata": {"annotations": annotations}, "spec": spec}));
    }
    let began = "2024-01-01T00:00:00Z";
    let roll = json!({
        "version": 1, "began": began, "groups": ["nodes"], "forced": {"began": began, "instances": workers},
    });
    // A renewal in the future keeps the lock fresh, however long the commands take.
    lab.apply(json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {
            "name": "kops-rolling-update", "namespace": "kube-system",
            "annotations": {"kops-plugins/roll": roll.to_string()},
        },
        "spec": {"holderIdentity": "alice@laptop", "renewTime": "2100-01-01T00:00:00.000000Z"},
    }));
    record("A running roll");
    lab.patch(LEASE, json!({"spec": {"renewTime": "2024-01-01T00:10:00.000000Z"}}));
    record("An abandoned roll");
    lab.patch(LEASE, json!({"spec": {"holderIdentity": null}}));
    record("A stopped roll");
    transcript.assert_matches("status");
}
