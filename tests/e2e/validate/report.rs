//! What a cluster that passes looks like, with and without warnings.

use kops_lab::Lab;
use serde_json::{Value, json};

use super::{column, set_condition, validate};
use crate::roll::support::assert_nothing_changed;

fn lab() -> Lab {
    Lab::builder().workers("nodes", 2).frozen(1).start()
}

/// Each Node's name and role, by name.
fn nodes(lab: &Lab) -> Vec<(String, &'static str)> {
    let of = |group, role| lab.instances(group).into_iter().map(move |id| (id, role));
    let mut nodes: Vec<_> =
        of("control-plane-us-east-1a", "control-plane").chain(of("nodes", "node")).collect();
    nodes.sort();
    nodes
}

#[test]
fn the_table_is_that_of_kops() {
    let lab = &lab();
    let row = |(name, role)| format!("{name}\t{role}{}True\n", if role == "node" { "\t\t" } else { "\t" });
    let rows: String = nodes(lab).into_iter().map(row).collect();
    let expected = format!(
        "Validating cluster lab.example.test\n\n\
         INSTANCE GROUPS\n\
         NAME\t\t\t\tROLE\t\tMACHINETYPE\tMIN\tMAX\tSUBNETS\n\
         control-plane-us-east-1a\tControlPlane\tt3.medium\t1\t1\tus-east-1a\n\
         nodes\t\t\t\tNode\t\tt3.medium\t2\t2\tus-east-1a\n\n\
         NODE STATUS\n\
         NAME\t\t\tROLE\t\tREADY\n{rows}\n\
         Your cluster lab.example.test is ready\n"
    );
    for args in ["", "cluster", "cluster lab.example.test --output table --no-cloud=false --logtostderr"] {
        let run = validate(lab, args).exits(0);
        assert_eq!((run.stdout.as_str(), run.stderr.as_str()), (expected.as_str(), ""), "{args}");
    }
}

#[test]
fn json_and_yaml_hold_only_the_nodes() {
    let lab = &lab();
    let entry = |(name, role)| json!({"name": name, "zone": "us-east-1a", "role": role, "hostname": name, "status": "True"});
    let expected = json!({"nodes": nodes(lab).into_iter().map(entry).collect::<Vec<_>>()});
    assert_eq!(validate(lab, "-o json").exits(0).json(), expected);
    assert_eq!(serde_yaml::from_str::<Value>(&validate(lab, "-oyaml").exits(0).stdout).unwrap(), expected);
}

#[test]
fn a_stopped_warm_instance_is_shown_as_warm_and_is_no_failed_worker() {
    let lab = &lab();
    let warm = lab.add_warm_node("nodes");
    validate(lab, "").exits(0).prints(&format!("{warm}\tnode\t\tUnknown (warm)\n"));

    let asg = lab.asg("nodes");
    lab.aws().with(|world| {
        world.group(&asg).suspended.insert("Launch".into());
        world.group(&asg).desired = 3;
    });
    let report = validate(lab, "-o json").exits(1).json();
    assert_eq!(
        column(&report["failures"], "message"),
        [r#"InstanceGroup "nodes" did not have enough nodes 2 vs 3"#]
    );
}

#[test]
fn each_warning_is_listed_and_none_fails_the_cluster() {
    let lab = &lab();
    let (first, second) = (&lab.instances("control-plane-us-east-1a")[0], &lab.instances("nodes")[0]);
    let taint = json!({"key": "kops.k8s.io/scheduled-for-update", "effect": "PreferNoSchedule"});
    lab.outdate("nodes");
    lab.patch(&format!("/api/v1/nodes/{first}"), json!({"spec": {"unschedulable": true}}));
    lab.patch(&format!("/api/v1/nodes/{second}"), json!({"spec": {"taints": [taint]}}));
    set_condition(lab, second, "DiskPressure", "True");
    lab.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "ghost"}}));

    let report = validate(lab, "-o json").exits(0).json();
    let warnings = &report["warnings"];
    assert_eq!(
        column(warnings, "type"),
        ["Cordoned", "Leftover", "NoInstance", "Outdated", "Pressure", "Roll"]
    );
    assert_eq!(column(warnings, "name"), [first, second, "ghost", "nodes", second, "abandoned"]);
    validate(lab, "").exits(0).prints("\nWARNINGS\n").prints("Your cluster lab.example.test is ready\n");
    assert_nothing_changed(lab);
}
