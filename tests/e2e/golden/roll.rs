//! The log and the events of small serial rolls.

use std::time::Duration;

use kops_lab::Lab;
use serde_json::json;

use super::transcript::Transcript;
use crate::{
    plugin::roll,
    roll::support::{WITHOUT_SURGE, abort, add_classic_balancer},
};

/// Removes the add-ons' Deployments, whose pods have random names and land on any worker.
fn remove_add_ons(lab: &Lab) {
    for name in ["coredns", "coredns-autoscaler"] {
        lab.patch(
            &format!("/apis/apps/v1/namespaces/kube-system/deployments/{name}"),
            json!({"spec": {"replicas": 0}}),
        );
        lab.wait_until("its pods are gone", Lab::TIMEOUT, || lab.pods(name).is_empty());
    }
}

/// Puts a pod with a fixed name on a group's first Node.
fn add_pod(lab: &Lab, group: &str) {
    let containers = json!([{"name": "main", "image": "registry.test/app:1"}]);
    let spec = json!({"nodeName": lab.instances(group)[0], "containers": containers});
    lab.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": group}, "spec": spec}));
}

fn roll_transcript() -> Transcript {
    let mut transcript = Transcript::new();
    // Which waits a roll reports, and what it counts their time towards, depends on when it polls.
    transcript.mask(r#"(?m)^(<TIME> .* waiting for |.*"event":"waiting"|Time went to: ).*\n"#, "");
    transcript.mask(r#""secondsByCause":\{.*?\}"#, r#""secondsByCause":<CAUSES>"#);
    transcript.mask(r"(replaced in|failed after) \w+", "$1 <DURATION>");
    transcript
}

#[test]
fn a_roll_prints_its_golden_log_and_events() {
    let builder = Lab::builder().workers("text", 1).workers("json", 1).workers("web", 2);
    let lab = &builder.target_group("web", Duration::from_millis(300)).start();
    remove_add_ons(lab);
    add_classic_balancer(lab, "web");
    let mut transcript = roll_transcript();

    transcript.heading("One worker, with a surge and hooks");
    for (group, format) in [("text", "table"), ("json", "json")] {
        add_pod(lab, group);
        lab.outdate(group);
        transcript
            .run(roll(lab, &format!("--ig {group} -o {format} --before-drain true --after-replace true")));
    }

    transcript.heading("One worker behind load balancers, without a surge, which a lifecycle hook holds");
    let (asg, old) = (lab.asg("web"), lab.instances("web"));
    lab.aws().with(|world| {
        world.group(&asg).termination_hook = Some(("ship-logs".into(), Duration::from_hours(1)))
    });
    for (id, format) in old.iter().zip(["table", "json"]) {
        transcript.run(roll(lab, &format!("--instance {id} {WITHOUT_SURGE} -o {format}")));
        lab.aws().with(|world| world.complete_termination_hook(id));
        lab.wait_until("its Node is gone", Lab::TIMEOUT, || lab.node(id).is_none());
    }

    transcript.heading("A hook fails, and the detached worker may not be put back into its load balancers");
    let rights = ["RegisterTargets", "RegisterInstancesWithLoadBalancer"];
    lab.aws().with(|world| {
        world.faults.denied = rights.map(|right| format!("elasticloadbalancing:{right}")).into()
    });
    let id = &lab.instances("web")[0];
    transcript.run(roll(lab, &format!("--instance {id} --before-drain false --timeout 90s")));
    transcript.assert_matches("roll");
}

#[test]
fn a_roll_whose_replacement_fails_prints_its_golden_errors() {
    let lab = &Lab::builder().workers("broken", 1).start();
    remove_add_ons(lab);
    let asg = lab.asg("broken");
    lab.outdate("broken");
    lab.fleet().block_group_from_joining("broken", true);
    let mut transcript = roll_transcript();

    transcript.heading("The replacement cannot launch");
    lab.aws().with(|world| world.group(&asg).launch_error = Some("no capacity".into()));
    transcript.run(roll(lab, "--ig broken --validation-timeout 5s"));
    transcript.run(abort(lab, "--validation-timeout 5s"));

    transcript.heading("The replacement does not join");
    lab.aws().with(|world| world.group(&asg).launch_error = None);
    lab.wait_until("the replacement runs", Lab::TIMEOUT, || {
        lab.aws().with(|world| world.members(&asg).iter().any(|id| world.instances[id].is_running()))
    });
    transcript.run(roll(lab, "--ig broken --validation-timeout 3s"));
    transcript.assert_matches("roll-failed");
}
